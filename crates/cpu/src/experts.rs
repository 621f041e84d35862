//! A wave of routed experts.

use forebay_device::reference::math::swiglu;
use forebay_device::{Assignment, HostExperts, Layer};
use forebay_program::Program;

use crate::matmul::{Lines, Product, multiply};
use crate::simd::Isa;
use crate::{Crew, Threads, each_row, float_room};

/// Choices whose hidden rows exist at one time. It bounds their memory, and keeps them in cache.
const MOST_CHOICES: usize = 256;

/// The buffer for hidden rows.
#[derive(Default)]
pub struct Experts {
    hidden: Vec<f32>,
}

/// The processor as an accelerator's helper, which computes some of its experts.
pub struct Helper {
    crew: Crew,
    experts: Experts,
}

impl Helper {
    /// One that works with these threads.
    pub fn new(crew: Crew) -> Self {
        Self { crew, experts: Experts::default() }
    }

    /// An upper bound of the memory that it uses, at any context.
    pub fn working_bytes(program: &Program, threads: usize, _context: usize) -> usize {
        let gates = program.banks.iter().map(|bank| &bank.experts[0].gate);
        let (inner, width) = gates.fold((0, 0), |most, gate| (gate.rows.max(most.0), gate.cols.max(most.1)));
        let local = crate::matmul::Scratch::bytes(inner.max(width));
        // A buffer that grows may leave its smaller self behind in the allocator.
        2 * (Experts::bytes(inner) + threads * local) + threads * crate::STACK
    }
}

impl HostExperts for Helper {
    fn run(&mut self, layer: &Layer, wave: &[Assignment], out: &mut [f32]) {
        let lines: Vec<_> = (0..).zip(wave.iter().flat_map(|it| &it.choices)).map(|(line, _)| line).collect();
        self.experts.run_into(self.crew.isa, &mut self.crew.threads(), layer, wave, &lines, out);
    }
}

/// Some of an expert's choices.
struct Share<'a> {
    assignment: &'a Assignment,
    /// Of the result, one for each choice.
    lines: &'a [u32],
    /// Of the input.
    rows: Vec<u32>,
}

impl Experts {
    /// An upper bound, for experts with this inner width.
    pub fn bytes(inner: usize) -> usize {
        MOST_CHOICES * 2 * inner * size_of::<f32>()
    }

    /// Writes the row of `out` for each choice in the wave.
    pub fn run(
        &mut self,
        isa: Isa,
        threads: &mut Threads,
        layer: &Layer,
        wave: &[Assignment],
        out: &mut [f32],
    ) {
        let lines: Vec<_> = wave.iter().flat_map(|assignment| &assignment.choices).copied().collect();
        self.run_into(isa, threads, layer, wave, &lines, out);
    }

    /// Writes the wave's choices, in order, to these lines of `out`.
    fn run_into(
        &mut self,
        isa: Isa,
        threads: &mut Threads,
        layer: &Layer,
        wave: &[Assignment],
        mut lines: &[u32],
        out: &mut [f32],
    ) {
        let mut seen = Vec::new();
        for &choice in lines {
            seen.resize(seen.len().max(choice as usize + 1), false);
            assert!(!std::mem::replace(&mut seen[choice as usize], true), "a choice has two experts");
        }
        let (mut shares, mut count) = (Vec::new(), 0);
        for assignment in wave {
            for choices in assignment.choices.chunks(MOST_CHOICES) {
                if count + choices.len() > MOST_CHOICES {
                    self.run_shares(isa, threads, layer, &std::mem::take(&mut shares), out);
                    count = 0;
                }
                let rows = choices.iter().map(|choice| choice / layer.used as u32).collect();
                let own;
                (own, lines) = lines.split_at(choices.len());
                shares.push(Share { assignment, lines: own, rows });
                count += choices.len();
            }
        }
        self.run_shares(isa, threads, layer, &shares, out);
    }

    fn run_shares(
        &mut self,
        isa: Isa,
        threads: &mut Threads,
        layer: &Layer,
        shares: &[Share],
        out: &mut [f32],
    ) {
        let Some(gate) = shares.first().map(|share| share.assignment.expert.view(0)) else { return };
        let (inner, width) = (gate.rows(), gate.cols());
        let (mut widening, mut narrowing, mut start) = (Vec::new(), Vec::new(), 0);
        for Share { assignment, lines, rows } in shares {
            let [gate, up, down] = [0, 1, 2].map(|index| assignment.expert.view(index));
            let (tokens, hidden) = (lines.len(), |start| Lines { start, stride: 2 * inner, lines: None });
            let inputs = Lines { start: 0, stride: width, lines: Some(rows) };
            let outputs = Lines { start: 0, stride: width, lines: Some(lines) };
            widening.push(Product { weight: gate, rows: 0..inner, tokens, inputs, outputs: hidden(start) });
            widening.push(Product {
                weight: up,
                rows: 0..inner,
                tokens,
                inputs,
                outputs: hidden(start + inner),
            });
            narrowing.push(Product { weight: down, rows: 0..width, tokens, inputs: hidden(start), outputs });
            start += tokens * 2 * inner;
        }
        let hidden = float_room(&mut self.hidden, start);
        // SAFETY: each choice has a hidden row of its own, half for the gate and half for up.
        unsafe { multiply(isa, threads, &widening, layer.round, layer.x, hidden) };
        each_row!(isa, threads, hidden, 2 * inner, |_, row| {
            let (gate, up) = row.split_at_mut(inner);
            for (gate, &mut up) in gate.iter_mut().zip(up) {
                *gate = swiglu(*gate, up, layer.limit);
            }
        });
        // SAFETY: `run_into` checked that no line occurs twice.
        unsafe { multiply(isa, threads, &narrowing, layer.round, hidden, out) };
    }
}
