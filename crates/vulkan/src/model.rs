//! A program's memory on the device, and where a step lies in it.

use std::sync::Arc;

use forebay_device::{Allotment, BlockId, Error, Footprint, PageId, StatePart, StepSize};
use forebay_program::{BankId, Op, Rows, Value};

use crate::driver::{Arena, Spot};
use crate::launch::sound_matrices;
use crate::params::WORD;
use crate::schedule::{ALIGNMENT, Extent, Tasks, table_bytes};
use crate::{Gpu, Schedule};

/// What stays the same from step to step.
pub struct Model {
    pub gpu: Arc<Gpu>,
    pub schedule: Arc<Schedule>,
    pub largest: StepSize,
    /// The shape of the cooperative matrices to use.
    pub matrices: Option<[usize; 3]>,
    /// The constants, and then each weight.
    fixed: Arena,
    /// The pages, and then the blocks.
    state: Arena,
    pages: usize,
    /// The scratch, and then the slots from the last to the first, so that a step can reach into those that it borrows.
    working: Arena,
    /// How far it can reach.
    scratch_bytes: usize,
}

/// One step of a model.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub model: &'a Model,
    pub schedule: &'a Schedule,
    pub tasks: &'a Tasks,
    pub extent: Extent,
}

impl Model {
    pub fn new(gpu: Arc<Gpu>, schedule: Arc<Schedule>, allotment: &Allotment) -> Result<Self, Error> {
        use std::iter::{once, repeat_n};
        let (Allotment { state, slots, largest, .. }, layout) = (allotment, &schedule.layout);
        let scratch = allotment.scratch.next_multiple_of(ALIGNMENT);
        let pools =
            repeat_n(layout.page_bytes(), state.pages).chain(repeat_n(layout.block_bytes(), state.blocks));
        let beside = gpu.adapter.most_allocated.saturating_sub(scratch) / schedule.slot().max(1);
        Ok(Self {
            matrices: sound_matrices(&gpu)?,
            fixed: Arena::new(
                &gpu,
                once(schedule.constants.bytes).chain(schedule.weights.iter().map(|it| it.1)),
            )?,
            state: Arena::new(&gpu, pools)?,
            pages: state.pages,
            working: Arena::new(&gpu, once(scratch).chain(repeat_n(schedule.slot(), *slots)))?,
            scratch_bytes: scratch + beside.min(*slots) * schedule.slot(),
            largest: *largest,
            schedule,
            gpu,
        })
    }

    pub fn constants(&self) -> Spot {
        self.fixed.pieces[0]
    }

    pub fn weight(&self, index: usize) -> Spot {
        self.fixed.pieces[1 + index]
    }

    pub fn scratch(&self) -> Spot {
        self.working.pieces[0]
    }

    pub fn slot(&self, index: usize) -> Spot {
        let slots = &self.working.pieces[1..];
        slots[slots.len() - 1 - index]
    }

    pub fn page(&self, page: PageId) -> Spot {
        self.state.pieces[..self.pages][page.0]
    }

    pub fn block(&self, block: BlockId) -> Spot {
        self.state.pieces[self.pages + block.0]
    }

    /// Some bytes of a page or a block.
    pub fn state(&self, part: StatePart, offset: usize, len: usize) -> Spot {
        assert!(offset + len <= self.schedule.layout.part_bytes(part));
        match part {
            StatePart::Page(page) => self.page(page) + offset,
            StatePart::Block(block) => self.block(block) + offset,
        }
    }

    /// The bank that a `Request` op asks for.
    pub fn requested(&self, node: usize) -> Option<BankId> {
        match self.schedule.program.nodes.get(node)?.op {
            Op::Request(_, bank) => Some(bank),
            _ => None,
        }
    }

    pub fn size(&self, extent: Extent) -> StepSize {
        StepSize { rows: extent.rows, outputs: extent.outputs, ..self.largest }
    }

    /// Whether a step stays within the memory.
    pub fn allows(&self, extent: Extent) -> bool {
        let most = self.largest;
        let within =
            extent.rows <= most.rows && extent.sequences <= most.sequences && extent.reach <= most.context;
        within
            && extent.outputs <= most.outputs
            && self.schedule.scratch(self.size(extent)) <= self.scratch_bytes
    }

    pub fn step(&self, extent: Extent) -> Step<'_> {
        Step { model: self, schedule: &self.schedule, tasks: self.schedule.tasks(extent.decode), extent }
    }
}

impl Step<'_> {
    /// The page tables lie before the frame, which holds the places, the inputs, the values and the workspace.
    pub fn table_bytes(&self) -> usize {
        table_bytes(self.extent.sequences, self.extent.reach)
    }

    pub fn frame(&self) -> Spot {
        self.model.scratch() + self.table_bytes()
    }

    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.extent.rows,
            Rows::Outputs => self.extent.outputs,
        }
    }

    /// The bytes of the frame that the host prepares.
    pub fn header_bytes(&self) -> usize {
        self.extent.rows * self.schedule.header_words * WORD
    }

    /// The byte of the frame at which the values of outputs begin.
    pub fn results(&self) -> usize {
        self.header_bytes() + self.tasks.scratch.bytes(self.extent.rows, 0)
    }

    pub fn workspace(&self) -> Spot {
        self.frame() + self.results() + self.tasks.scratch.bytes(0, self.extent.outputs)
    }

    /// The byte of the frame at which a value begins.
    pub fn offset(&self, value: Value) -> usize {
        let (rows, words) = self.schedule.locate(self.tasks, value);
        words * WORD * self.count(rows) + if rows == Rows::Outputs { self.results() } else { 0 }
    }

    pub fn spot(&self, value: Value) -> Spot {
        self.frame() + self.offset(value)
    }

    /// The entries of one of the program's values.
    pub fn len(&self, value: Value) -> usize {
        let shape = self.schedule.program.values[value.0];
        self.count(shape.rows) * shape.width
    }
}
