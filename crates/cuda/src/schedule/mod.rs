//! All that is decided before the GPU's memory is touched: the tasks, and where everything will lie.

use std::sync::Arc;

use forebay_device::{Footprint, Precision, StateLayout, StepSize};
use forebay_program::{PAGE, Program, Value};
pub use forebay_tasks::{
    ALIGNMENT, Cursor, Extent, Function, Fused, Kinds, Light, Planes, Tasks, Work, common_multiple, rounds,
};
use forebay_tasks::{MOST_DECODED, Sizes};

use crate::Gpu;
use crate::graphs::MOST_SHAPES;
use crate::params::{Place, RECORD, Tile};
use crate::staging::Rooms;

const MIB: usize = 1 << 20;

const SIZES: Sizes = Sizes { record: RECORD, tile: size_of::<Tile>() };

/// The driver rounds each of our few allocations up to 2 MiB.
const ROUNDING: usize = 8 * MIB;

/// The RAM that the driver may take. Most of it is for its compiler, at the first start.
pub const DRIVER_RAM: usize = 512 * MIB;

/// The driver's own memory on a GPU, which grows with the threads that it can hold.
pub fn context_bytes(gpu: &Gpu) -> usize {
    160 * MIB + 3 * MIB * gpu.multiprocessors()
}

/// A program, prepared for one GPU.
pub struct Schedule {
    pub(crate) program: Arc<Program>,
    pub(crate) layout: StateLayout,
    pub(crate) multiprocessors: usize,
    context_bytes: usize,
    bandwidth: Option<f64>,
    /// For any step.
    pub(crate) mixed: Tasks,
    /// For steps with one row from each sequence.
    pub(crate) decode: Tasks,
    pub(crate) kinds: Vec<Kinds>,
    pub(crate) constants: Constants,
}

/// The offsets of what never changes, in one allocation.
pub struct Constants {
    pub weights: Vec<Planes>,
    pub params: Vec<usize>,
    pub grids: usize,
    /// For each bank and kind, the slot of each expert once the bank is settled.
    pub tables: Vec<Vec<usize>>,
    pub bytes: usize,
}

/// The offsets of what the host prepares for a step. It is uploaded in one piece, and begins with the places.
pub struct Header {
    pub outputs: usize,
    pub starts: usize,
    pub inputs: Vec<(Value, usize)>,
    /// The addresses of each sequence's pages. Only this part's size depends on more than the rows.
    pub pages: usize,
}

impl Header {
    pub fn new(program: &Program, rows: usize) -> Self {
        let mut cursor = Cursor::default();
        cursor.take(rows * size_of::<Place>());
        let mut words = |width: usize| cursor.take(rows * width * size_of::<u32>());
        let (outputs, starts) = (words(1), words(1));
        let inputs = program.inputs.iter().map(|&(value, _)| (value, words(program.width(value)))).collect();
        Self { outputs, starts, inputs, pages: cursor.0 }
    }

    pub fn input(&self, value: Value) -> Option<usize> {
        self.inputs.iter().find_map(|&(input, offset)| (input == value).then_some(offset))
    }

    /// With the longest page tables.
    pub fn bytes(&self, size: StepSize) -> usize {
        let tables = size.sequences.min(size.rows) * size.context.div_ceil(PAGE) * size_of::<u64>();
        self.pages + tables.next_multiple_of(ALIGNMENT)
    }
}

impl Schedule {
    /// Allocates nothing on the GPU.
    pub fn new(gpu: &Gpu, program: Arc<Program>, precision: Precision) -> Arc<Self> {
        let kinds: Vec<_> = program.banks.iter().map(Kinds::new).collect();
        let mut cursor = Cursor::default();
        let grids = cursor.take(crate::kernels::grids().len());
        let params = program.params.iter().map(|it| cursor.take(it.width() * size_of::<f32>())).collect();
        let weights = program.weights.iter().map(|matrix| cursor.matrix(matrix)).collect();
        let tables = kinds.iter().map(|kinds| {
            kinds.layouts.iter().map(|_| cursor.take(kinds.kind_of.len() * size_of::<u64>())).collect()
        });
        Arc::new(Self {
            constants: Constants { weights, params, grids, tables: tables.collect(), bytes: cursor.0 },
            layout: StateLayout::new(&program, precision),
            multiprocessors: gpu.multiprocessors(),
            context_bytes: context_bytes(gpu),
            bandwidth: gpu.bandwidth(),
            mixed: Tasks::new(&program, &kinds, precision, false, SIZES),
            decode: Tasks::new(&program, &kinds, precision, true, SIZES),
            kinds,
            program,
        })
    }

    /// The nodes of all graphs that are kept. A task is one launch, or a few.
    fn graph_nodes(&self) -> usize {
        MOST_SHAPES * 2 * self.decode.tasks.len()
    }
}

impl Footprint for Schedule {
    fn bandwidth(&self) -> Option<f64> {
        self.bandwidth
    }

    fn weights(&self) -> usize {
        self.constants.bytes
    }

    fn slot(&self) -> usize {
        self.kinds.iter().map(|kinds| kinds.bytes).max().unwrap_or(0)
    }

    fn overhead(&self, pinned: usize) -> usize {
        // The GPU's page tables take 8 bytes for each 4 KiB of pinned RAM.
        self.context_bytes + ROUNDING + pinned.div_ceil(512) + self.graph_nodes() * 2048
    }

    fn scratch(&self, size: StepSize) -> usize {
        let decoded = size.rows.min(size.sequences).min(MOST_DECODED);
        let decode = self.decode.scratch.bytes(decoded, decoded.min(size.outputs));
        let values = self.mixed.scratch.bytes(size.rows, size.outputs).max(decode);
        let header = Header::new(&self.program, size.rows).bytes(size);
        header + crate::launch::workspace_bytes(self, size) + values.next_multiple_of(ALIGNMENT)
    }

    fn staging(&self, size: StepSize) -> usize {
        Rooms::new(self, size).bytes
    }

    fn host(&self) -> usize {
        DRIVER_RAM + self.graph_nodes() * 8192
    }
}
