//! A loaded model, and what can be asked of it.

use std::ops::ControlFlow;
use std::sync::Arc;

use forebay_experts::{Census, Counts, Source, Traffic};
use forebay_program::Program;
use forebay_state::{Pool, Sequence, Store};

use crate::fingerprint::fingerprint;
use crate::pipeline::Run;
use crate::plan::{Plan, Split};
use crate::stages::Stages;
use crate::{Error, Stage, Start};

/// Which of a feed's tokens yield logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    /// None.
    None,
    /// The last.
    Last,
    /// Each.
    All,
}

/// Tokens to append to a sequence.
pub struct Feed<'a> {
    /// The sequence.
    pub sequence: &'a mut Sequence,
    /// Any number, within the context.
    pub tokens: &'a [u32],
    /// Which yield logits.
    pub logits: Logits,
}

/// Follows a run, and may stop it. That breaks the sequences of the steps under way.
pub trait Observer {
    /// A row of logits of feed number `feed`. Rows come in order.
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()>;

    /// The share of the run that is done.
    fn progress(&mut self, _share: f64) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// One more token for a feed that has read all of its own, and shown their logits.
    fn further(&mut self, _feed: usize) -> Option<u32> {
        None
    }
}

impl<F: FnMut(usize, &[f32])> Observer for F {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        self(feed, row);
        ControlFlow::Continue(())
    }
}

/// A loaded model.
pub struct Engine {
    plan: Split,
    stages: Stages,
    source: Arc<dyn Source>,
    pool: Pool,
}

impl Engine {
    /// Starts a device for each stage, reads the weights that stay in memory, and tells `progress` the share that
    /// is done.
    ///
    /// # Panics
    /// If the devices are not those of the plan.
    pub fn load(
        plan: Split,
        source: Arc<dyn Source>,
        devices: Vec<Start>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, Error> {
        assert_eq!(devices.len(), plan.stages.len());
        let total: usize = plan.stages.iter().map(Stage::load_bytes).sum();
        let (mut stages, mut before) = (Vec::new(), 0);
        for (planned, start) in plan.stages.iter().zip(devices) {
            let mut progress = |bytes| progress(total.min(before + bytes) as f64 / total as f64);
            stages.push(Stage::load(planned, source.clone(), start, &mut progress)?);
            before += Stage::load_bytes(planned);
        }
        Ok(Self { pool: Pool::new(plan.state), stages: Stages(stages), plan, source })
    }

    /// The plan that it keeps to.
    pub fn plan(&self) -> &Split {
        &self.plan
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.plan.program
    }

    /// In the order of the plan's.
    pub fn stages(&self) -> &[Stage] {
        &self.stages.0
    }

    /// The hits and misses of the expert caches in RAM so far.
    pub fn counts(&self) -> Counts {
        self.stages().iter().map(Stage::counts).fold(Counts::default(), Counts::plus)
    }

    /// What the accelerators' caches have done so far, if there are any.
    pub fn traffic(&self) -> Option<Traffic> {
        self.stages().iter().filter_map(Stage::traffic).reduce(Traffic::plus)
    }

    /// Each bank's census, which stays current and which any thread may read.
    pub fn census(&self) -> Vec<Arc<Census>> {
        self.stages().iter().flat_map(Stage::census).cloned().collect()
    }

    /// The bytes read from the checkpoint so far.
    pub fn bytes_read(&self) -> u64 {
        self.source.bytes_read()
    }

    /// Fills the expert caches of the stages whose plans are `chosen`, waits for pinning, and tells `progress` the
    /// share that is done.
    pub fn preload(
        &mut self,
        chosen: &dyn Fn(&Plan) -> bool,
        progress: &mut dyn FnMut(f64),
    ) -> Result<(), Error> {
        let plans = || self.plan.plans();
        let slots = |plan: &Plan| plan.slots + plan.vram_slots();
        let (total, mut before): (usize, _) = (plans().filter(|plan| chosen(plan)).map(slots).sum(), 0);
        for (stage, plan) in self.stages.0.iter_mut().zip(plans()).filter(|(_, plan)| chosen(plan)) {
            stage.preload(&mut |full| progress((before + full) as f64 / total as f64))?;
            before += slots(plan);
        }
        Ok(())
    }

    /// The pool of state, for one who keeps state beside the sequences.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The devices, for copies of state between runs.
    pub fn device(&mut self) -> &mut dyn Store {
        &mut self.stages
    }

    /// A digest of all that can change a bit of state. It reads samples of every tensor.
    pub fn fingerprint(&self) -> Result<[u8; 16], Error> {
        fingerprint(&self.plan, &*self.source)
    }

    /// An empty sequence.
    pub fn start(&mut self) -> Result<Sequence, Error> {
        Ok(self.pool.start(&mut self.stages)?)
    }

    /// An independent copy of a sequence.
    pub fn fork(&mut self, from: &Sequence) -> Result<Sequence, Error> {
        Ok(self.pool.fork(&mut self.stages, from)?)
    }

    /// Appends tokens to sequences, in as few steps as keep the devices busy.
    ///
    /// Bad tokens are refused before any work. A later fault breaks the sequences of the steps under way.
    pub fn run(&mut self, feeds: &mut [Feed], observer: &mut dyn Observer) -> Result<(), Error> {
        Run::new(&self.plan, &self.pool, feeds, usize::MAX)?.finish(&mut self.stages.0, observer)
    }

    /// The same for feeds that go on by [`Observer::further`]. They form a batch for each device, and those take
    /// turns. For a single token each, that would be slower than [`Engine::run`].
    pub fn decode(&mut self, feeds: &mut [Feed], observer: &mut dyn Observer) -> Result<(), Error> {
        let together = feeds.len().div_ceil(self.plan.lanes);
        Run::new(&self.plan, &self.pool, feeds, together)?.finish(&mut self.stages.0, observer)
    }
}
