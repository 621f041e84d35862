//! Internal to Forebay: the device interface, leases and the scalar reference.

mod accelerator;
#[cfg(all(windows, target_env = "gnu"))]
mod mingw;
mod pages;
pub mod reference;
mod slot;
mod state;

use std::ops::Range;

pub use accelerator::{
    Accelerator, Allotment, Footprint, HostExperts, Layer, Pinner, StepSize, UNAFFORDABLE, VramAssignment,
    VramLease, VramSlot,
};
use forebay_program::Value;
pub use pages::{Memory, Pages};
pub use slot::{ALIGN, Filling, Lease, Part, Progress, Slot};
pub use state::{BlockId, PageId, StateLayout, StatePart, StateSize};

/// How much rounding the arithmetic allows. Within each, placement never changes a bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// Inputs of integer weights are rounded to 8 bits, and logs are stored in 16.
    #[default]
    Fast,
    /// Activations and state are f32.
    Exact,
}

/// Consecutive tokens of one sequence in a step.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Its rows in the step.
    pub rows: Range<usize>,
    /// The position of the first.
    pub position: usize,
    /// The sequence's pages, up to its last row. Those that the step writes are its alone.
    pub pages: Vec<PageId>,
    /// Its windows and cells. No other segment has the same.
    pub block: BlockId,
}

/// The rows of one step.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// They cover the rows in order.
    pub segments: Vec<Segment>,
    /// The rows whose logits are wanted.
    pub outputs: Vec<usize>,
}

impl Batch {
    /// The number of tokens.
    pub fn rows(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.rows.end)
    }

    /// The segment that holds a row, and the row's position in its sequence.
    #[inline]
    pub fn locate(&self, row: usize) -> (&Segment, usize) {
        let segment = &self.segments[self.segments.partition_point(|segment| segment.rows.end <= row)];
        (segment, segment.position + row - segment.rows.start)
    }
}

/// One expert and the rows that chose it.
pub struct Assignment {
    /// Its gate, up and down matrices. The device drops this only when it has finished reading.
    pub expert: Lease,
    /// Each is `row * used + rank`.
    pub choices: Vec<u32>,
}

/// What a device holds for as long as it runs a program.
pub struct Loaded {
    /// The program's weights, in order.
    pub weights: Lease,
    /// The program's params, in order.
    pub params: Vec<Vec<f32>>,
    /// The size of the state pools.
    pub state: StateSize,
}

/// A fault of a device. The step's results are void.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused memory that the plan had counted on.
    #[error("cannot allocate {bytes} bytes: {cause}; lower --ram, or raise the process's memory limit")]
    Allocation {
        /// The request.
        bytes: usize,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The system refused a thread.
    #[error("cannot start a thread: {0}; lower --threads")]
    Thread(std::io::Error),
    /// An accelerator refused memory that the plan had counted on.
    #[error(
        "{device} cannot allocate {bytes} bytes, with {free} of its {total} free; lower --vram, or close other programs that use it"
    )]
    OutOfVram {
        /// As `--device` spells it.
        device: String,
        /// The request.
        bytes: usize,
        /// What the driver reports now.
        free: usize,
        /// All of its memory.
        total: usize,
    },
    /// An accelerator's driver reported a fault.
    #[error("{device} failed: {cause}; check the GPU and its driver, or use --device cpu")]
    Driver {
        /// As `--device` spells it.
        device: String,
        /// What was asked of it, and its answer.
        cause: String,
    },
}

/// Runs one program.
///
/// Calls that queue work may return before it is done. Queued work takes effect in order, except
/// that the waves of one op may complete in any order.
pub trait Device: Send {
    /// Starts a step. Values of the previous step are lost.
    fn begin(&mut self, batch: Batch) -> Result<(), Error>;

    /// The rows of an input, to be filled before the step's first [`Device::run`].
    fn input(&mut self, value: Value) -> &mut [f32];

    /// Queues nodes, none of which is an `Experts` op.
    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error>;

    /// Queues a part of the `Experts` op at `node`. Each choice is in exactly one wave.
    fn run_experts(&mut self, node: usize, wave: Vec<Assignment>) -> Result<(), Error>;

    /// Waits for all queued work, and so ends all leases, even after a fault.
    fn wait(&mut self) -> Result<(), Error>;

    /// Waits, then shows a value. Ids are the bits of the entries.
    fn read(&mut self, value: Value) -> Result<&[f32], Error>;

    /// Waits, then says whether the device has seen that all logits are finite, which spares the host that.
    fn knows_logits_finite(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    /// Gives the memory of the last step's values back to the system.
    fn release_scratch(&mut self) -> Result<(), Error>;

    /// Queues a copy of a page of logs.
    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error>;

    /// Queues a copy of a block of windows and cells, or with no source, its zeroing.
    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error>;

    /// Between steps: waits, then copies out bytes of a page or a block, which lie as [`StateLayout`] says.
    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error>;

    /// The reverse of [`Device::read_state`].
    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error>;
}
