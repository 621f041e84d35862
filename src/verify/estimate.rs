//! How long the work will take: a guess from the headers, and then the pace so far.

use std::time::{Duration, Instant};

use forebay_program::{Op, Program, Source};

use super::setup::Setup;

// Multiply-adds a second in prefill. The plan has the rates of memory, and the clock corrects all by one factor.
const THREAD_PRODUCTS: f64 = 15e9;
const GPU_PRODUCTS: f64 = 2e12;

/// How much quicker products are with rounded inputs.
const ROUNDED: f64 = 4.0;

/// Seconds, by the rates above.
pub struct Forecast<'a> {
    pub program: &'a Program,
    pub setup: &'a Setup,
}

impl Forecast<'_> {
    /// Of the experts that some rows choose, if all are equally likely.
    fn expert_bytes(&self, rows: f64) -> f64 {
        let banks = self.program.banks.iter().map(|bank| {
            let count = bank.experts.len() as f64;
            count * (1.0 - (1.0 - bank.used as f64 / count).powf(rows)) * bank.experts[0].bytes() as f64
        });
        banks.sum()
    }

    /// The multiply-adds of a row at a position, with rounded ones counted for less.
    fn products(&self, position: usize) -> f64 {
        let Self { program, setup } = *self;
        let cost = |node: &forebay_program::Node| {
            let (matrix, times) = match &node.op {
                Op::MatMul { weight, .. } | Op::Transposed { weight, .. } => (&program.weights[weight.0], 1),
                Op::Experts { bank, .. } => {
                    (&program.banks[bank.0].experts[0].gate, 3 * program.banks[bank.0].used)
                }
                Op::Attend(attend) => {
                    let keys = attend.sources.iter().map(|source| entries(program, source, position));
                    let widths = program.width(attend.queries) + program.width(node.out);
                    return (keys.sum::<usize>() * widths) as f64;
                }
                _ => return 0.0,
            };
            let rounded = setup.fast && matrix.format.grouping().is_some();
            (matrix.rows * matrix.cols * times) as f64 / if rounded { ROUNDED } else { 1.0 }
        };
        program.nodes.iter().map(cost).sum()
    }

    /// Loading, with the first read of every expert if all stay.
    pub fn load(&self) -> f64 {
        let experts = if self.setup.cached >= 1.0 { self.expert_bytes(f64::INFINITY) } else { 0.0 };
        (self.program.weight_bytes() as f64 + experts) / self.setup.rates.disk
    }

    /// Rows around a position, in as many steps as the chunk needs.
    pub fn run(&self, rows: usize, position: usize) -> f64 {
        let rates = self.setup.rates;
        let (bytes, products) = match rates.vram {
            None => (rates.ram, THREAD_PRODUCTS * self.setup.threads as f64),
            Some(vram) => (vram, GPU_PRODUCTS),
        };
        let steps = rows.div_ceil(self.setup.chunk) as f64;
        let experts = self.expert_bytes(rows as f64 / steps);
        let moving = experts * (1.0 - self.setup.cached) / rates.disk
            + (experts + self.program.weight_bytes() as f64) / bytes;
        steps * moving + rows as f64 * self.products(position) / products
    }
}

/// The most entries of a source that a query sees after some positions.
pub fn entries(program: &Program, source: &Source, positions: usize) -> usize {
    match *source {
        Source::Window(recent) => positions.min(program.windows[recent.window.0].len),
        Source::Log { keys, selection, .. } => {
            let chosen = selection.map_or(usize::MAX, |it| program.width(it.ids) * it.block);
            chosen.min(positions / program.logs[keys.0].stride)
        }
    }
}

/// Work in forecast seconds, against the time that it really takes.
pub struct Clock {
    pub expected: f64,
    pub done: f64,
    started: Instant,
}

impl Clock {
    pub fn new() -> Self {
        Self { expected: 0.0, done: 0.0, started: Instant::now() }
    }

    pub fn start(&mut self) {
        self.started = Instant::now();
    }

    /// The share that is done and the time that is left, with `more` of the work in hand.
    pub fn outlook(&self, more: f64) -> (f64, Duration) {
        let share = ((self.done + more) / self.expected.max(f64::MIN_POSITIVE)).min(1.0);
        // The first moments say little about the pace.
        let whole = if share < 0.02 { self.expected } else { self.started.elapsed().as_secs_f64() / share };
        (share, Duration::from_secs_f64(whole * (1.0 - share)))
    }
}

/// To about two figures.
pub fn roughly(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds < 100.0 => format!("{} s", seconds.ceil()),
        seconds if seconds < 6000.0 => format!("{:.0} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}
