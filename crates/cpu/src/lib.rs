//! Internal to Forebay: the CPU back end.
//!
//! It interprets a program on a thread pool. Light ops run the scalar reference, compiled for the
//! processor's vectors. Products and attention have kernels of their own that give the same bits.
#![cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(unused, reason = "other processors have no vector kernels")
)]

/// A loop that is written out, so that its shifts and offsets are constants.
macro_rules! unrolled {
    (for $index:ident in [$($value:literal),*] $body:block) => {
        $({ let $index: usize = $value; $body })*
    };
}

mod attend;
mod crew;
mod experts;
mod limits;
mod matmul;
mod ops;
mod pool;
mod select;
mod simd;
mod staging;
mod step;
mod transposed;

use std::ops::Range;
use std::sync::Arc;

pub use crew::Crew;
pub use experts::Helper;
use forebay_device::{
    Assignment, Batch, BlockId, Device, Error, Lease, Loaded, PageId, Pages, Precision, StateLayout,
    StatePart,
};
use forebay_program::{Op, Program, Scratch, Value};
pub use limits::Limits;
pub use simd::Isa;

/// A thread's own buffers.
#[derive(Default)]
struct Local {
    matmul: matmul::Scratch,
    attend: attend::Scratch,
    transposed: transposed::Scratch,
    order: Vec<u32>,
    correction: Vec<f32>,
}

type Threads = pool::Pool<Local>;

/// What a thread touches of its stack.
const STACK: usize = 128 << 10;

/// The first `len` entries of a buffer that only grows.
#[inline(always)]
fn float_room(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len {
        buffer.resize(len, 0.0);
    }
    &mut buffer[..len]
}

/// Entries that a task of a light op writes. Less is not worth handing to another thread.
const LIGHT_TASK: usize = 16 << 10;

/// Runs `body` on each row of `out`, in parallel, compiled for the instruction set.
macro_rules! each_row {
    ($isa:expr, $threads:expr, $all:expr, $width:expr, |$row:pat_param, $out:ident| $body:expr) => {{
        let (len, width): (usize, usize) = ($all.len(), $width);
        let rows = $crate::LIGHT_TASK.div_ceil(width).min(64);
        let all = $crate::pool::Parted::new($all);
        $threads.run(len.div_ceil(rows * width), &|task, _| {
            // SAFETY: tasks differ in rows.
            let part = unsafe { all.part(task * rows * width..len.min((task + 1) * rows * width)) };
            let lines = (task * rows..).zip(part.chunks_exact_mut(width));
            $crate::simd::with_simd!(
                $isa,
                |s| $crate::simd::compiled_for!(
                    s,
                    for ($row, $out) in lines {
                        $body
                    }
                ),
                for ($row, $out) in lines {
                    $body
                }
            );
        });
    }};
}
use each_row;

/// The processor as a [`Device`]. Work is done by the time that each call returns.
pub struct Cpu {
    crew: Crew,
    model: step::Model,
    weights: Lease,
    batch: Batch,
    scratch: Pages,
    pages: Pages,
    blocks: Pages,
    experts: experts::Experts,
    selector: select::Selector,
}

impl Cpu {
    /// Reserves the state.
    pub fn new(
        program: Arc<Program>,
        loaded: Loaded,
        precision: Precision,
        crew: Crew,
    ) -> Result<Self, Error> {
        let layout = StateLayout::new(&program, precision);
        Ok(Self {
            crew,
            weights: loaded.weights,
            batch: Batch::default(),
            scratch: Pages::new(0)?,
            pages: Pages::new(loaded.state.pages * layout.page_bytes())?,
            blocks: Pages::new(loaded.state.blocks * layout.block_bytes())?,
            experts: experts::Experts::default(),
            selector: select::Selector::default(),
            model: step::Model { scratch: Scratch::new(&program), program, layout, params: loaded.params },
        })
    }

    /// An upper bound of the memory that kernels use beside the program's values and state.
    pub fn working_bytes(program: &Program, threads: usize, context: usize) -> usize {
        let experts = program.banks.iter().filter_map(|bank| bank.experts.first());
        let inner = experts.clone().map(|expert| expert.gate.rows).max().unwrap_or(0);
        let matrices = program.weights.iter().chain(experts.flat_map(|expert| expert.matrices()));
        let cols = matrices.map(|matrix| matrix.cols).max().unwrap_or(0);
        let (mut head, mut entries, mut staged) = (0, 0, 0);
        for node in &program.nodes {
            match &node.op {
                Op::Attend(op) => head = head.max(program.width(op.queries) / op.heads).max(op.value_width),
                Op::Select(op) => {
                    let log = program.logs[op.keys.0];
                    (head, entries) = (head.max(log.width), entries.max(context / log.stride));
                }
                Op::Transposed { weight, rows, .. } => {
                    staged = staged.max(transposed::Scratch::bytes(rows.len, program.weights[weight.0].cols));
                }
                _ => {}
            }
        }
        let local =
            matmul::Scratch::bytes(cols) + attend::Scratch::bytes(head) + select::Selector::bytes(entries);
        // A buffer that grows may leave its smaller self behind in the allocator.
        2 * (experts::Experts::bytes(inner) + threads * (local + staged)) + threads * STACK
    }

    fn state(&mut self, part: StatePart) -> &mut [u8] {
        let len = self.model.layout.part_bytes(part);
        match part {
            StatePart::Page(page) => &mut self.pages[page.0 * len..][..len],
            StatePart::Block(block) => &mut self.blocks[block.0 * len..][..len],
        }
    }
}

impl Device for Cpu {
    fn begin(&mut self, batch: Batch) -> Result<(), Error> {
        let mut blocks: Vec<_> = batch.segments.iter().map(|segment| segment.block.0).collect();
        blocks.sort_unstable();
        assert!(blocks.is_sorted_by(|a, b| a < b), "a sequence is in the batch twice");
        let tiled =
            batch.segments.iter().try_fold(0, |row, it| (it.rows.start == row).then_some(it.rows.end));
        assert!(
            tiled.is_some() && batch.segments.iter().all(|it| !it.rows.is_empty()),
            "segments must tile the rows"
        );

        let bytes = self.model.scratch.bytes(batch.rows(), batch.outputs.len());
        if self.scratch.len() < bytes {
            self.scratch = Pages::new(bytes)?;
        }
        self.batch = batch;
        Ok(())
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.scratch)[self.model.place(&self.batch, value)]
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        nodes.for_each(|node| self.run_node(node, &[]));
        Ok(())
    }

    fn run_experts(&mut self, node: usize, mut wave: Vec<Assignment>) -> Result<(), Error> {
        let program = &self.model.program;
        if let Op::Experts { bank, .. } = program.nodes[node].op
            && self.model.only_outputs_follow(node)
        {
            let mut wanted = vec![false; self.batch.rows()];
            self.batch.outputs.iter().for_each(|&row| wanted[row] = true);
            for assignment in &mut wave {
                assignment.choices.retain(|&choice| wanted[choice as usize / program.banks[bank.0].used]);
            }
        }
        self.run_node(node, &wave);
        Ok(())
    }

    fn wait(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        Ok(self.input(value))
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        self.scratch = Pages::new(0)?;
        Ok(())
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        let len = self.model.layout.page_bytes();
        self.pages.copy_within(from.0 * len..(from.0 + 1) * len, to.0 * len);
        Ok(())
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        let len = self.model.layout.block_bytes();
        match from {
            Some(from) => self.blocks.copy_within(from.0 * len..(from.0 + 1) * len, to.0 * len),
            None => self.state(StatePart::Block(to)).fill(0),
        }
        Ok(())
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(&self.state(part)[offset..][..out.len()]);
        Ok(())
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.state(part)[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}
