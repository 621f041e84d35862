//! What differs between a device that computes from RAM and one with memory of its own.

use std::ops::Range;

use forebay_device::{Batch, Device};
use forebay_experts::{Cache, Vram, Wave};
use forebay_program::{BankId, Value};

use crate::Error;
use crate::plan::Plan;

pub enum Placement {
    Host {
        device: Box<dyn Device>,
        /// Slots whose memory the scratch has.
        lent: usize,
    },
    Accelerated(Box<Vram>),
}

/// Moves memory between the coldest slots and the scratch. A loan lasts until a step needs none.
fn lend(
    device: &mut dyn Device,
    cache: &mut Cache,
    plan: &Plan,
    lent: &mut usize,
    slots: usize,
) -> Result<(), Error> {
    if slots == 0 && *lent > 0 {
        device.release_scratch()?;
    }
    *lent = if slots == 0 { 0 } else { slots.max(*lent) };
    Ok(cache.begin_step(plan.slots - *lent)?)
}

impl Placement {
    pub fn device(&mut self) -> &mut dyn Device {
        match self {
            Self::Host { device, .. } => &mut **device,
            Self::Accelerated(vram) => vram.device(),
        }
    }

    /// Whether the device runs the whole program without the host.
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::Accelerated(vram) if vram.is_settled())
    }

    /// Tells `progress` how many slots are full.
    pub fn preload(
        &mut self,
        cache: &mut Cache,
        plan: &Plan,
        progress: &mut dyn FnMut(usize),
    ) -> Result<(), Error> {
        match self {
            Self::Host { device, lent } => {
                lend(&mut **device, cache, plan, lent, 0)?;
                Ok(cache.preload(progress)?)
            }
            Self::Accelerated(vram) => {
                let result = vram.preload(cache, progress);
                self.conclude(cache, result)
            }
        }
    }

    pub fn begin(&mut self, cache: &mut Cache, plan: &Plan, batch: Batch) -> Result<(), Error> {
        let borrowed = plan.borrowed_slots(batch.rows(), batch.outputs.len());
        match self {
            Self::Host { device, lent } => lend(&mut **device, cache, plan, lent, borrowed)?,
            Self::Accelerated(vram) => vram.begin_step(cache, batch.rows(), borrowed)?,
        }
        Ok(self.device().begin(batch)?)
    }

    /// Notes the ids that a later request of this step is sure to have.
    pub fn expect(&mut self, cache: &mut Cache, bank: BankId, ids: &[u32]) {
        match self {
            Self::Host { .. } => cache.expect(bank, ids),
            Self::Accelerated(vram) => vram.expect(cache, bank, ids),
        }
    }

    /// Follows the step's last [`Placement::expect`].
    pub fn start_uploads(&mut self, cache: &mut Cache) -> Result<(), Error> {
        match self {
            Self::Host { .. } => Ok(()),
            Self::Accelerated(vram) => Ok(vram.start_uploads(cache)?),
        }
    }

    /// Queues the nodes from a request up to its `Experts` op, and that op.
    pub fn request(
        &mut self,
        cache: &mut Cache,
        bank: BankId,
        ids: Value,
        nodes: Range<usize>,
        progress: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let device = match self {
            Self::Host { device, .. } => device,
            Self::Accelerated(vram) => return vram.request(cache, bank, ids, nodes, progress),
        };
        let mut fetch = cache.request(bank, bytemuck::cast_slice(device.read(ids)?));
        device.run(nodes.clone())?;
        loop {
            match fetch.wave()? {
                Wave::Ready(wave) => device.run_experts(nodes.end, wave)?,
                Wave::Starved => device.wait()?,
                Wave::Done => return Ok(()),
            }
            progress()?;
        }
    }

    /// Ends some work. Whatever happened, the device must give up its leases.
    pub fn conclude(&mut self, cache: &mut Cache, work: Result<(), Error>) -> Result<(), Error> {
        let Self::Accelerated(vram) = self else {
            return work.and(self.device().wait().map_err(Error::from));
        };
        vram.learn(cache);
        let waited = vram.device().wait();
        if waited.is_err() || matches!(work, Err(Error::Device(_))) {
            vram.forget(cache);
        }
        vram.start_pinning(cache);
        work.and(waited.map_err(Error::from))
    }
}
