//! The page-locked RAM through which the host and the GPU exchange a step's rows.

use std::sync::Arc;

use bytemuck::Pod;
use forebay_device::{Error, StepSize};

use crate::Schedule;
use crate::driver::{Gpu, Pinned};
use crate::schedule::{Cursor, Header};

/// The most rows that the processor computes before they are sent.
const MOST_DELIVERED: usize = 256;

/// Offsets.
#[derive(Clone, Copy)]
pub struct Rooms {
    /// In turn: the header, the input of each layer's experts, and the logits.
    pub exchange: usize,
    pub ids: usize,
    /// Results of the processor, and the choice that each is for.
    pub delivered: usize,
    pub choices: usize,
    /// A word that says that some logit is not finite.
    pub flag: usize,
    /// How many results fit.
    pub deliveries: usize,
    pub bytes: usize,
}

impl Rooms {
    pub fn new(schedule: &Schedule, size: StepSize) -> Self {
        const WORD: usize = size_of::<f32>();
        let program = &schedule.program;
        let used = program.banks.iter().map(|bank| bank.used).max().unwrap_or(0);
        let width = program.banks.iter().map(|bank| bank.experts[0].gate.cols).max().unwrap_or(0);
        let rows = (size.rows * width).max(size.outputs * program.width(program.logits)) * WORD;
        let deliveries = MOST_DELIVERED.min(size.rows * used);
        let mut cursor = Cursor::default();
        Self {
            exchange: cursor.take(Header::new(program, size.rows).bytes(size).max(rows)),
            ids: cursor.take(size.rows * used * WORD),
            delivered: cursor.take(deliveries * width * WORD),
            choices: cursor.take(deliveries * WORD),
            flag: cursor.take(WORD),
            deliveries,
            bytes: cursor.0,
        }
    }
}

pub struct Staging {
    pub rooms: Rooms,
    pub memory: Pinned,
}

impl Staging {
    pub fn new(gpu: &Arc<Gpu>, rooms: Rooms) -> Result<Self, Error> {
        let memory = Pinned::new(gpu, rooms.bytes)?;
        // SAFETY: the memory is this long, and nothing else has it yet.
        unsafe { memory.pointer().write_bytes(0, rooms.bytes) };
        Ok(Self { rooms, memory })
    }

    /// What kernels call an offset.
    pub fn address(&self, offset: usize) -> u64 {
        self.memory.address() + offset as u64
    }

    /// # Safety
    /// While the result lives, neither queued work nor another result may use these bytes.
    #[expect(clippy::mut_from_ref, reason = "the GPU shares this memory, so no borrow could prove more")]
    pub unsafe fn items<T: Pod>(&self, offset: usize, count: usize) -> &mut [T] {
        let len = count * size_of::<T>();
        assert!(offset + len <= self.rooms.bytes, "the step is larger than the plan allows");
        // SAFETY: the range lies in initialised memory, and the caller vouches for the rest.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.memory.pointer().add(offset), len)
        })
    }
}
