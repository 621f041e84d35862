//! What a device with memory of its own adds to [`Device`].

use std::sync::Arc;
use std::time::Duration;

use forebay_format::View;
use forebay_program::{BankId, WeightId};

use crate::{Assignment, Device, Error, Lease, Memory};

/// Room for one expert in a device's memory that no work yet to be queued will read, and so the
/// only kind that can be filled.
pub struct VramSlot(usize);

/// The right to queue work that reads a filled [`VramSlot`].
///
/// Work that is already queued needs no lease, since a later upload is queued behind it.
///
/// ```compile_fail,E0308
/// # use forebay_device::{Accelerator, Lease, VramLease};
/// fn refill(device: &mut dyn Accelerator, expert: Lease, lease: VramLease) {
///     device.upload(expert, lease);
/// }
/// ```
#[derive(Clone)]
pub struct VramLease(Arc<VramSlot>);

impl VramSlot {
    /// For a device: its slots, which it hands out once.
    pub fn all(count: usize) -> Vec<Self> {
        (0..count).map(Self).collect()
    }

    /// Its place among the device's slots.
    pub fn index(&self) -> usize {
        self.0
    }

    /// For a device that has queued its filling.
    pub fn filled(self) -> VramLease {
        VramLease(Arc::new(self))
    }
}

impl VramLease {
    /// Its place among the device's slots.
    pub fn index(&self) -> usize {
        self.0.index()
    }

    /// Takes the slot back, if no other lease of it exists.
    pub fn into_slot(self) -> Result<VramSlot, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }
}

/// An expert in a device's memory, for all the choices of a request that name it.
pub struct VramAssignment {
    /// Its id in the bank.
    pub expert: usize,
    /// Where it is.
    pub slot: VramLease,
    /// How many choices name it.
    pub choices: usize,
}

/// A device that keeps weights, state and experts in memory of its own.
///
/// All that is queued takes effect in order. Uploads overlap whatever does not use their slots.
/// [`Device::run_experts`] computes its wave on the processor, through [`HostExperts`], while the
/// queue goes on, and gives the same bits as [`Accelerator::run_wave`].
pub trait Accelerator: Device {
    /// Copies rows of one of the program's weights, from `first_row`, which begins a tile of scales.
    /// Every row is loaded before the first step.
    fn load_weight(&mut self, weight: WeightId, first_row: usize, rows: View) -> Result<(), Error>;

    /// Its slots, the first time that it is called. A step whose [`Footprint::scratch`] is more than
    /// was set aside overwrites as many as it needs, from the last: those must be empty.
    fn take_slots(&mut self) -> Vec<VramSlot>;

    /// Queues a copy of an expert, whose lease is held until the copy is done. If the lease is not
    /// pinned, the call itself may take that long.
    fn upload(&mut self, expert: Lease, to: VramSlot) -> Result<VramLease, Error>;

    /// Queues a copy from one slot to another.
    fn relocate(&mut self, from: &VramLease, to: VramSlot) -> Result<VramLease, Error>;

    /// Queues a part of the `Experts` op at `node`. It starts once all its uploads are done.
    fn run_wave(&mut self, node: usize, wave: Vec<VramAssignment>) -> Result<(), Error>;

    /// Takes all experts of a bank for good, in the order of their ids. From then on the bank needs no
    /// host, and its `Request` and `Experts` ops go to [`Device::run`] like any other.
    fn settle(&mut self, bank: BankId, experts: Vec<VramLease>) -> Result<(), Error>;

    /// Ends the leases of finished uploads. With `wait`, it first waits for the oldest, if there is one.
    /// Returns how many are still queued.
    fn retire(&mut self, wait: bool) -> Result<usize, Error>;

    /// Page-locks memory for as long as it exists. The function may be called on any thread.
    fn pinner(&self) -> Pinner;

    /// The bytes a second that uploads were measured at.
    fn upload_rate(&self, pinned: bool) -> f64;

    /// How long waves have waited for their uploads, up to the last [`Device::wait`].
    fn stalled(&self) -> Duration;
}

/// See [`Accelerator::pinner`].
pub type Pinner = Box<dyn Fn(&Memory) -> Result<(), Error> + Send>;

/// What the waves of one `Experts` op have in common.
pub struct Layer<'a> {
    /// All rows of its input.
    pub x: &'a [f32],
    /// Experts for each row.
    pub used: usize,
    /// Of the SwiGLU.
    pub limit: f32,
    /// Whether integer formats round their inputs.
    pub round: bool,
}

/// The processor, as an accelerator's helper.
pub trait HostExperts: Send {
    /// Writes a row of `out` for each choice, in the order of the wave.
    fn run(&mut self, layer: &Layer, wave: &[Assignment], out: &mut [f32]);
}

/// More than any device has. A step that a device cannot run in any memory costs this, so that a shorter is chosen.
pub const UNAFFORDABLE: usize = 1 << 50;

/// The memory that an accelerator would use for one program, in bytes. State is as in
/// [`StateLayout`](crate::StateLayout).
pub trait Footprint: Send + Sync {
    /// In its memory: weights and params.
    fn weights(&self) -> usize;

    /// In its memory: a slot that can take any expert.
    fn slot(&self) -> usize;

    /// In its memory: the driver's context, code, tables and the rounding of allocations, with this much RAM
    /// page-locked.
    fn overhead(&self, pinned: usize) -> usize;

    /// In its memory: the values and buffers of a step. It never falls as an argument grows.
    fn scratch(&self, size: StepSize) -> usize;

    /// In page-locked RAM: the inputs and results of steps up to this size.
    fn staging(&self, size: StepSize) -> usize;

    /// In other RAM: the driver and its recordings.
    fn host(&self) -> usize;

    /// The most bytes that its memory moves in a second, if the driver says.
    fn bandwidth(&self) -> Option<f64> {
        None
    }
}

/// The extent of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepSize {
    /// Tokens.
    pub rows: usize,
    /// Rows of logits.
    pub outputs: usize,
    /// The most sequences in any step.
    pub sequences: usize,
    /// The most positions in any sequence.
    pub context: usize,
}

/// What the plan gives an accelerator.
#[derive(Clone, Debug)]
pub struct Allotment {
    /// The program's params, in order.
    pub params: Vec<Vec<f32>>,
    /// The size of the state pools.
    pub state: crate::StateSize,
    /// Slots for experts.
    pub slots: usize,
    /// Bytes of scratch beside the slots.
    pub scratch: usize,
    /// No step is larger.
    pub largest: StepSize,
}
