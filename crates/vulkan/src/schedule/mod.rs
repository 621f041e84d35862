//! All that is decided before the device's memory is touched: the tasks, and where everything will lie.

mod describe;

use std::collections::HashMap;
use std::sync::Arc;

pub use describe::Describer;
use forebay_device::{Footprint, Precision, StateLayout, StepSize, UNAFFORDABLE};
use forebay_program::{PAGE, Program, Rows, Value};
pub use forebay_tasks::{
    ALIGNMENT, Cursor, Extent, Function, Fused, Kinds, Light, Planes, Tasks, Work, rounds,
};
use forebay_tasks::{MOST_DECODED, Sizes};

use crate::Gpu;
use crate::params::{Place, RECORD, Tile, WORD};
use crate::uploads::RING;

const MIB: usize = 1 << 20;

const SIZES: Sizes = Sizes { record: RECORD, tile: size_of::<Tile>() };

/// Estimates of what a driver takes for itself, its compiler and the command buffers.
const DRIVER_VRAM: usize = 192 * MIB;
const DRIVER_RAM: usize = 512 * MIB;

/// A program, prepared for one device.
pub struct Schedule {
    pub(crate) program: Arc<Program>,
    pub(crate) layout: StateLayout,
    pub(crate) processors: usize,
    pub(crate) most_allocated: usize,
    total: usize,
    /// For any step, and for steps with one row from each sequence.
    lists: [Tasks; 2],
    pub(crate) kinds: Vec<Kinds>,
    /// Each weight's planes, from its own start, and its size.
    pub(crate) weights: Vec<(Planes, usize)>,
    pub(crate) constants: Constants,
    /// Where each input lies in the frame, and where the values begin, in words for each row. The places come first.
    inputs: HashMap<Value, usize>,
    pub(crate) header_words: usize,
}

/// The offsets of the small things that never change. The codebooks come first.
#[derive(Default)]
pub struct Constants {
    pub params: Vec<usize>,
    /// For each bank and kind, the slot of each expert once the bank is settled.
    pub tables: Vec<Vec<usize>>,
    /// The description of each task of both lists.
    pub tasks: [Vec<usize>; 2],
    pub bytes: usize,
}

/// The offsets in page-locked RAM. It begins with a step's header, which its logits replace.
#[derive(Clone, Copy)]
pub struct Rooms {
    pub ids: usize,
    /// A word that is 0 while all logits are finite.
    pub flag: usize,
    pub bytes: usize,
}

/// The room for the page tables of some sequences.
pub fn table_bytes(sequences: usize, positions: usize) -> usize {
    (sequences * positions.div_ceil(PAGE) * size_of::<u64>()).next_multiple_of(ALIGNMENT)
}

impl Schedule {
    /// Allocates nothing on the device.
    pub fn new(gpu: &Gpu, program: Arc<Program>, precision: Precision) -> Arc<Self> {
        let kinds: Vec<_> = program.banks.iter().map(Kinds::new).collect();
        let weights = program.weights.iter().map(|matrix| {
            let mut cursor = Cursor::default();
            (cursor.matrix(matrix), cursor.0)
        });
        let (mut inputs, mut words) = (HashMap::new(), size_of::<Place>() / WORD);
        for &(value, _) in &program.inputs {
            inputs.insert(value, words);
            words += program.width(value).next_multiple_of(4);
        }
        let mut schedule = Self {
            layout: StateLayout::new(&program, precision),
            processors: gpu.adapter.processors,
            most_allocated: gpu.adapter.most_allocated,
            total: gpu.adapter.total,
            lists: [false, true].map(|decode| Tasks::new(&program, &kinds, precision, decode, SIZES)),
            weights: weights.collect(),
            constants: Constants::default(),
            inputs,
            header_words: words.next_multiple_of(32),
            kinds,
            program,
        };
        let mut cursor = Cursor::default();
        cursor.take(crate::kernels::codebooks().len());
        schedule.constants.params =
            schedule.program.params.iter().map(|it| cursor.take(it.width() * WORD)).collect();
        let tables = schedule.kinds.iter().map(|kinds| {
            kinds.layouts.iter().map(|_| cursor.take(kinds.kind_of.len() * size_of::<u64>())).collect()
        });
        schedule.constants.tables = tables.collect();
        schedule.constants.tasks = [false, true]
            .map(|decode| schedule.describer(decode).all().map(|it| cursor.take(it.len())).collect());
        schedule.constants.bytes = cursor.0;
        Arc::new(schedule)
    }

    pub(crate) fn tasks(&self, decode: bool) -> &Tasks {
        &self.lists[usize::from(decode)]
    }

    pub(crate) fn describer(&self, decode: bool) -> Describer<'_> {
        Describer { schedule: self, tasks: self.tasks(decode) }
    }

    /// A value's rows, and for each of them the words that come before it among the values with such rows.
    pub(crate) fn locate(&self, tasks: &Tasks, value: Value) -> (Rows, usize) {
        let shape = tasks.shapes[value.0];
        let words = match (self.inputs.get(&value), shape.rows) {
            (Some(&words), _) => words,
            (None, Rows::Tokens) => self.header_words + tasks.scratch.place_of(shape, value, 1, 0).start,
            (None, Rows::Outputs) => tasks.scratch.place_of(shape, value, 0, 1).start,
        };
        (shape.rows, words)
    }

    /// The page tables, the places and the inputs.
    fn header_bytes(&self, size: StepSize) -> usize {
        table_bytes(size.sequences.min(size.rows), size.context) + size.rows * self.header_words * WORD
    }

    pub(crate) fn rooms(&self, size: StepSize) -> Rooms {
        let (program, mut cursor) = (&self.program, Cursor::default());
        let used = program.banks.iter().map(|bank| bank.used).max().unwrap_or(0);
        cursor.take(self.header_bytes(size).max(size.outputs * program.width(program.logits) * WORD));
        Rooms { ids: cursor.take(size.rows * used * WORD), flag: cursor.take(WORD), bytes: cursor.0 }
    }

    /// The size of each piece of the ring that bytes pass through if they are not imported.
    pub(crate) fn piece_bytes(&self) -> usize {
        self.weights.iter().map(|it| it.1).fold(self.slot(), usize::max).clamp(16 << 10, 4 * MIB)
    }
}

impl Footprint for Schedule {
    fn weights(&self) -> usize {
        self.constants.bytes + self.weights.iter().map(|it| it.1).sum::<usize>()
    }

    fn slot(&self) -> usize {
        self.kinds.iter().map(|kinds| kinds.bytes).max().unwrap_or(0)
    }

    fn overhead(&self, pinned: usize) -> usize {
        // Allocations are rounded up to 2 MiB at most, and page tables take 8 bytes for each 4 KiB of imported RAM.
        DRIVER_VRAM + (4 + self.total / self.most_allocated.max(1 << 30)) * 2 * MIB + pinned.div_ceil(512)
    }

    fn scratch(&self, size: StepSize) -> usize {
        let decoded = size.rows.min(size.sequences).min(MOST_DECODED);
        let decode = self.tasks(true).scratch.bytes(decoded, decoded.min(size.outputs));
        let values = self.tasks(false).scratch.bytes(size.rows, size.outputs).max(decode);
        let bytes = self.header_bytes(size) + values + crate::launch::workspace_bytes(self, size);
        // It may end in the middle of a slot that it borrows.
        let fits = bytes + ALIGNMENT + self.slot() <= self.most_allocated;
        bytes.next_multiple_of(ALIGNMENT) + if fits { 0 } else { UNAFFORDABLE }
    }

    fn staging(&self, size: StepSize) -> usize {
        self.rooms(size).bytes + RING * self.piece_bytes()
    }

    fn host(&self) -> usize {
        DRIVER_RAM
    }
}
