//! One device's part of a model: it runs steps, and brings in the experts that each layer asks for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_device::{Accelerator, Allotment, Batch, Device, Loaded, Slot};
use forebay_experts::{Cache, Census, Counts, ReadError, Reader, Source, Traffic, Vram, VramSettings};
use forebay_format::Extent;
use forebay_program::{Input, Op, Program};

use crate::inputs::{Inputs, Tokens, load_params};
use crate::placement::Placement;
use crate::plan::{Plan, Portion, StagePlan};
use crate::{Error, dense};

type Started<D> = Result<Box<D>, forebay_device::Error>;

/// Makes the device of a stage.
pub enum Start<'a> {
    /// One that computes from RAM.
    Host(Box<dyn FnOnce(Loaded) -> Started<dyn Device> + 'a>),
    /// One with memory of its own, for a plan from [`Plan::accelerated`].
    Accelerator(Box<dyn FnOnce(Allotment) -> Started<dyn Accelerator> + 'a>),
}

impl<'a> Start<'a> {
    /// A [`Start::Host`].
    pub fn host<D: Device + 'static>(
        start: impl FnOnce(Loaded) -> Result<D, forebay_device::Error> + 'a,
    ) -> Self {
        Self::Host(Box::new(|loaded| Ok(Box::new(start(loaded)?))))
    }

    /// A [`Start::Accelerator`].
    pub fn accelerator<D: Accelerator + 'static>(
        start: impl FnOnce(Allotment) -> Result<D, forebay_device::Error> + 'a,
    ) -> Self {
        Self::Accelerator(Box::new(|allotment| Ok(Box::new(start(allotment)?))))
    }
}

/// Counts what one stage reads of the source that all share.
struct Metered {
    source: Arc<dyn Source>,
    bytes: AtomicU64,
}

impl Source for Metered {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        self.source.read_aligned(extent, buffer)?;
        self.bytes.fetch_add(extent.len as u64, Ordering::Relaxed);
        Ok(())
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.source.read_small(extent)
    }

    fn try_small(&self, extent: Extent) -> Option<Vec<u8>> {
        self.source.try_small(extent)
    }

    fn bytes_read(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

/// Some neighbouring layers, loaded on one device.
pub struct Stage {
    pub(crate) portion: Arc<Portion>,
    plan: Plan,
    placement: Placement,
    source: Arc<dyn Source>,
    inputs: Inputs,
    cache: Cache,
}

/// Loads the weights that stay there, which are all of them if every expert fits.
fn load_accelerator(
    program: &Program,
    plan: &Plan,
    source: &Arc<dyn Source>,
    cache: &mut Cache,
    start: impl FnOnce(Allotment) -> Started<dyn Accelerator>,
    progress: &mut dyn FnMut(usize),
) -> Result<Vram, Error> {
    let vram = plan.vram.as_ref().expect("the plan is for an accelerator");
    let mut device = start(Allotment {
        params: load_params(program, &**source)?,
        state: plan.state,
        slots: vram.slots,
        scratch: vram.fixed.scratch + vram.prefill_scratch,
        largest: plan.largest_step(),
    })?;
    dense::load(program, source, &mut *device, progress)?;
    let settings = VramSettings {
        pinned_slots: vram.pinned_slots,
        unified: vram.card.unified,
        cpu_share: plan.settings.cpu_share,
        threads: plan.settings.threads,
    };
    let mut tier = Vram::new(device, cache, settings)?;
    if vram.settled {
        let weights = program.weight_bytes();
        tier.settle::<Error>(cache, &mut |full| progress(weights + full * vram.slot_bytes))?;
    }
    Ok(tier)
}

impl Stage {
    /// About how many bytes [`Stage::load`] reads.
    pub(crate) fn load_bytes(planned: &StagePlan) -> usize {
        let settled = planned.plan.vram.as_ref().filter(|vram| vram.settled);
        planned.portion.program.weight_bytes() + settled.map_or(0, |vram| vram.slots * vram.slot_bytes)
    }

    /// Tells `progress` the bytes so far.
    pub(crate) fn load(
        planned: &StagePlan,
        source: Arc<dyn Source>,
        start: Start,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self, Error> {
        let (StagePlan { portion, plan }, program) = (planned.clone(), &planned.portion.program);
        // The staging is made here, and the slots are first touched by threads that start here.
        let _near = plan.vram.as_ref().and_then(|vram| vram.card.node).map(forebay_host::prefer_node);
        let source: Arc<dyn Source> = Arc::new(Metered { source, bytes: AtomicU64::new(0) });
        let mut cache = Cache::new(program.clone(), &source, plan.slots)?;
        let placement = match start {
            Start::Host(start) => {
                let reader = Reader::new(&source).map_err(forebay_device::Error::Thread)?;
                let slot = Slot::new(Slot::bytes_for(&program.weights))?;
                let weights = reader.load(slot, &program.weights, progress)?;
                let params = load_params(program, &*source)?;
                Placement::Host { device: start(Loaded { weights, params, state: plan.state })?, lent: 0 }
            }
            Start::Accelerator(start) => {
                let tier = load_accelerator(program, &plan, &source, &mut cache, start, progress)?;
                Placement::Accelerated(Box::new(tier))
            }
        };
        let inputs = Inputs::load(program, source.clone(), plan.settings.threads)?;
        Ok(Self { portion, plan, placement, source, inputs, cache })
    }

    /// The hits and misses of its cache in RAM so far.
    pub fn counts(&self) -> Counts {
        self.cache.counts()
    }

    /// How long it has waited for experts from disk so far.
    pub fn stalled(&self) -> Duration {
        self.cache.stalled()
    }

    /// What the accelerator's cache has done so far, if there is one.
    pub fn traffic(&self) -> Option<Traffic> {
        match &self.placement {
            Placement::Host { .. } => None,
            Placement::Accelerated(vram) => Some(vram.traffic(&self.cache)),
        }
    }

    /// The bytes that it has read from the checkpoint so far.
    pub fn bytes_read(&self) -> u64 {
        self.source.bytes_read()
    }

    pub(crate) fn census(&self) -> &[Arc<Census>] {
        self.cache.census()
    }

    pub(crate) fn device(&mut self) -> &mut dyn Device {
        self.placement.device()
    }

    /// Tells `progress` how many slots are full.
    pub(crate) fn preload(&mut self, progress: &mut dyn FnMut(usize)) -> Result<(), Error> {
        self.placement.preload(&mut self.cache, &self.plan, progress)
    }

    /// Starts a step, with the [`Stage::results`] of the stage before.
    pub(crate) fn begin(&mut self, batch: Batch, carried: &[f32]) -> Result<(), Error> {
        let (program, width) = (&self.portion.program, carried.len() / batch.rows());
        if let Err(error) = self.placement.begin(&mut self.cache, &self.plan, batch) {
            return self.placement.conclude(&mut self.cache, Err(error));
        }
        for (value, input) in &program.inputs {
            if let Input::Carried(offset) = *input {
                let rows = self.placement.device().input(*value).chunks_exact_mut(program.width(*value));
                for (row, all) in rows.zip(carried.chunks_exact(width)) {
                    row.copy_from_slice(&all[offset..][..row.len()]);
                }
            }
        }
        Ok(())
    }

    /// Computes the step, and tells `progress` the share that is done.
    pub(crate) fn run(
        &mut self,
        tokens: &[Tokens],
        progress: &mut dyn FnMut(f64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let result = self.fill_inputs(tokens).and_then(|()| self.queue(progress));
        self.placement.conclude(&mut self.cache, result)
    }

    /// The last step's logits, or what it hands on.
    pub(crate) fn results(&mut self) -> Result<&[f32], Error> {
        Ok(self.placement.device().read(self.portion.program.logits)?)
    }

    fn fill_inputs(&mut self, tokens: &[Tokens]) -> Result<(), Error> {
        let Self { portion, placement, cache, inputs, .. } = self;
        let program = &portion.program;
        // Routes come first, so that their experts are on the way while the rest is filled.
        for (index, (value, input)) in program.inputs.iter().enumerate() {
            if let Input::Routes(_, bank) = input {
                let rows = placement.device().input(*value);
                inputs.fill(program, index, tokens, rows)?;
                let ids = bytemuck::cast_slice(rows).to_vec();
                placement.expect(cache, *bank, &ids);
            }
        }
        placement.start_uploads(cache)?;
        for (index, (value, input)) in program.inputs.iter().enumerate() {
            if !matches!(input, Input::Routes(..) | Input::Carried(_)) {
                inputs.fill(program, index, tokens, placement.device().input(*value))?;
            }
        }
        Ok(())
    }

    fn queue(&mut self, progress: &mut dyn FnMut(f64) -> Result<(), Error>) -> Result<(), Error> {
        let Self { portion, placement, cache, .. } = self;
        let nodes = &portion.program.nodes;
        if placement.is_settled() {
            progress(0.0)?;
            return Ok(placement.device().run(0..nodes.len())?);
        }
        let (mut next, mut request) = (0, 0);
        for (index, node) in nodes.iter().enumerate() {
            match node.op {
                Op::Request(..) => request = index,
                Op::Experts { ids, bank, .. } => {
                    placement.device().run(next..request)?;
                    let mut progress = || progress(index as f64 / nodes.len() as f64);
                    placement.request(cache, bank, ids, request..index, &mut progress)?;
                    next = index + 1;
                }
                _ => {}
            }
        }
        Ok(placement.device().run(next..nodes.len())?)
    }
}
