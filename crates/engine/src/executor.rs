//! Runs a program's steps on a device, and brings in the experts that each layer asks for.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use forebay_device::{Accelerator, Allotment, Batch, Device, Loaded, Slot};
use forebay_experts::{Cache, Census, Counts, Reader, Source, Traffic, Vram, VramSettings};
use forebay_program::{Input, Op, Program};
use forebay_state::{Pool, Sequence, Store};

use crate::fingerprint::fingerprint;
use crate::inputs::{Inputs, Tokens, load_params};
use crate::placement::Placement;
use crate::plan::Plan;
use crate::{Error, dense};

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

/// Follows a run, and may stop it.
pub trait Observer {
    /// A row of logits of feed number `feed`. Rows come in order.
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()>;

    /// The share of the run that is done. Stopping here breaks the sequences of the current step.
    fn progress(&mut self, _share: f64) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl<F: FnMut(usize, &[f32])> Observer for F {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        self(feed, row);
        ControlFlow::Continue(())
    }
}

/// Only an exponent of all ones carries into the sign.
fn is_finite(row: &[f32]) -> bool {
    row.iter().fold(0, |carries, x| carries | ((x.to_bits() & 0x7f80_0000) + 0x0080_0000)) >> 31 == 0
}

fn proceed(answer: ControlFlow<()>) -> Result<(), Error> {
    answer.continue_value().ok_or(Error::Stopped)
}

/// A loaded model.
pub struct Engine {
    program: Arc<Program>,
    plan: Plan,
    placement: Placement,
    source: Arc<dyn Source>,
    inputs: Inputs,
    cache: Cache,
    pool: Pool,
}

/// The part of a feed that one step takes.
struct Piece<'a> {
    feed: usize,
    tokens: &'a [u32],
    /// How many of its last tokens yield logits.
    outputs: usize,
}

impl Engine {
    /// Reads the weights that stay in memory, and tells `progress` the share that is done.
    pub fn load(
        program: Arc<Program>,
        plan: Plan,
        source: Arc<dyn Source>,
        device: impl FnOnce(Loaded) -> Result<Box<dyn Device>, forebay_device::Error>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, Error> {
        let bytes = Slot::bytes_for(&program.weights);
        let reader = Reader::new(&source).map_err(forebay_device::Error::Thread)?;
        let weights = reader
            .load(Slot::new(bytes)?, &program.weights, &mut |done| progress(done as f64 / bytes as f64))?;
        let params = load_params(&program, &*source)?;
        let device = device(Loaded { weights, params, state: plan.state })?;
        let cache = Cache::new(program.clone(), &source, plan.slots)?;
        Self::new(program, plan, source, Placement::Host { device, lent: 0 }, cache)
    }

    /// Loads an accelerator with the weights that stay there, which are all of them if every expert
    /// fits, and tells `progress` the share that is done.
    ///
    /// # Panics
    /// If the plan is not from [`Plan::accelerated`].
    pub fn load_accelerated(
        program: Arc<Program>,
        plan: Plan,
        source: Arc<dyn Source>,
        device: impl FnOnce(Allotment) -> Result<Box<dyn Accelerator>, forebay_device::Error>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Self, Error> {
        let vram = plan.vram.as_ref().expect("the plan is for an accelerator");
        let mut device = device(Allotment {
            params: load_params(&program, &*source)?,
            state: plan.state,
            slots: vram.slots,
            scratch: vram.fixed.scratch + vram.prefill_scratch,
            largest: plan.largest_step(),
        })?;
        let weights = program.weights.iter().map(|matrix| matrix.bytes()).sum::<usize>();
        let total = (weights + if vram.settled { vram.slots * vram.slot_bytes } else { 0 }) as f64;
        dense::load(&program, &source, &mut *device, &mut |done| progress(done as f64 / total))?;

        let mut cache = Cache::new(program.clone(), &source, plan.slots)?;
        let settings = VramSettings {
            pinned_slots: vram.pinned_slots,
            unified: vram.card.unified,
            cpu_share: plan.settings.cpu_share,
            threads: plan.settings.threads,
        };
        let mut tier = Vram::new(device, &mut cache, settings)?;
        if vram.settled {
            let mut progress = |full| progress((weights + full * vram.slot_bytes) as f64 / total);
            tier.settle::<Error>(&mut cache, &mut progress)?;
        }
        Self::new(program, plan, source, Placement::Accelerated(Box::new(tier)), cache)
    }

    fn new(
        program: Arc<Program>,
        plan: Plan,
        source: Arc<dyn Source>,
        placement: Placement,
        cache: Cache,
    ) -> Result<Self, Error> {
        Ok(Self {
            inputs: Inputs::load(&program, source.clone(), plan.settings.threads)?,
            pool: Pool::new(plan.state),
            placement,
            cache,
            program,
            plan,
            source,
        })
    }

    /// The plan that it keeps to.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        self.placement.name()
    }

    /// The hits and misses of the expert cache in RAM so far.
    pub fn counts(&self) -> Counts {
        self.cache.counts()
    }

    /// How long steps have waited for experts from disk so far.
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

    /// Each bank's census, which stays current and which any thread may read.
    pub fn census(&self) -> Vec<Arc<Census>> {
        self.cache.census().to_vec()
    }

    /// The bytes read from the checkpoint so far.
    pub fn bytes_read(&self) -> u64 {
        self.source.bytes_read()
    }

    /// Fills the expert caches, waits for pinning, and tells `progress` the share that is done.
    pub fn preload(&mut self, progress: &mut dyn FnMut(f64)) -> Result<(), Error> {
        let slots = self.plan.slots + self.plan.vram.as_ref().map_or(0, |vram| vram.slots);
        self.placement.preload(&mut self.cache, &self.plan, &mut |full| progress(full as f64 / slots as f64))
    }

    /// The pool of state, for one who keeps state beside the sequences.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The device, for copies of state between runs.
    pub fn device(&mut self) -> &mut dyn Store {
        &mut self.placement
    }

    /// A digest of all that can change a bit of state. It reads samples of every tensor.
    pub fn fingerprint(&self) -> Result<[u8; 16], Error> {
        fingerprint(&self.program, &self.plan, &*self.source)
    }

    /// An empty sequence.
    pub fn start(&mut self) -> Result<Sequence, Error> {
        Ok(self.pool.start(&mut self.placement)?)
    }

    /// An independent copy of a sequence.
    pub fn fork(&mut self, from: &Sequence) -> Result<Sequence, Error> {
        Ok(self.pool.fork(&mut self.placement, from)?)
    }

    /// Appends tokens to sequences, in as few steps as the plan allows.
    ///
    /// Bad tokens are refused before any work. A later fault breaks the sequences of its step.
    pub fn run(&mut self, feeds: &mut [Feed], observer: &mut dyn Observer) -> Result<(), Error> {
        for feed in feeds.iter_mut() {
            self.plan.admit(&self.program, feed.sequence.tokens().len(), feed.tokens)?;
            self.pool.reserve(feed.sequence, feed.tokens.len())?;
        }
        let total = feeds.iter().map(|feed| feed.tokens.len()).sum::<usize>() as f64;
        let (mut left, mut done): (Vec<_>, _) = (feeds.iter().map(|feed| feed.tokens).collect(), 0);
        while let pieces = self.next_pieces(feeds, &mut left)
            && !pieces.is_empty()
        {
            let rows: usize = pieces.iter().map(|piece| piece.tokens.len()).sum();
            let mut progress =
                |share: f64| proceed(observer.progress((done as f64 + share * rows as f64) / total));
            let result = self.step(feeds, &pieces, &mut progress);
            self.placement.conclude(&mut self.cache, result)?;
            done += rows;

            let finite = self.placement.device().knows_logits_finite()?;
            let logits = self.placement.device().read(self.program.logits)?;
            let mut logits = logits.chunks_exact(self.program.width(self.program.logits));
            let mut yielded = Vec::new();
            for piece in &pieces {
                let end = feeds[piece.feed].sequence.tokens().len() + piece.tokens.len();
                for (position, row) in (end - piece.outputs..end).zip(&mut logits) {
                    if !finite && !is_finite(row) {
                        return Err(Error::NotFinite(position));
                    }
                    yielded.push((piece.feed, row));
                }
            }
            pieces.iter().for_each(|piece| feeds[piece.feed].sequence.commit(piece.tokens));
            yielded.into_iter().try_for_each(|(feed, row)| proceed(observer.logits(feed, row)))?;
        }
        Ok(())
    }

    /// Takes a step's worth from the tokens that each feed has left.
    fn next_pieces<'a>(&self, feeds: &[Feed], left: &mut [&'a [u32]]) -> Vec<Piece<'a>> {
        let (mut rows, mut outputs) =
            (self.plan.chunk.max(feeds.len().min(self.plan.sequences)), self.plan.outputs);
        let mut pieces = Vec::new();
        for (index, (feed, left)) in feeds.iter().zip(left).enumerate() {
            let count = left.len().min(rows).min(if feed.logits == Logits::All || outputs == 0 {
                outputs
            } else {
                rows
            });
            if count > 0 && pieces.len() < self.plan.sequences {
                let tokens;
                (tokens, *left) = left.split_at(count);
                let wanted = match feed.logits {
                    Logits::None => 0,
                    Logits::Last => usize::from(left.is_empty()),
                    Logits::All => count,
                };
                pieces.push(Piece { feed: index, tokens, outputs: wanted });
                (rows, outputs) = (rows - count, outputs - wanted);
            }
        }
        pieces
    }

    fn step(
        &mut self,
        feeds: &mut [Feed],
        pieces: &[Piece],
        progress: &mut dyn FnMut(f64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut batch = Batch::default();
        for piece in pieces {
            let rows = batch.rows()..batch.rows() + piece.tokens.len();
            batch.outputs.extend(rows.end - piece.outputs..rows.end);
            batch.segments.push(feeds[piece.feed].sequence.open(rows));
        }
        let Self { program, plan, placement, cache, inputs, .. } = self;
        placement.begin(cache, plan, batch)?;

        let tokens = |piece: &Piece<'_>| feeds[piece.feed].sequence.tokens();
        let tokens: Vec<_> =
            pieces.iter().map(|piece| Tokens { before: tokens(piece), new: piece.tokens }).collect();
        // Routes come first, so that their experts are on the way while the rest is filled.
        for (index, (value, input)) in program.inputs.iter().enumerate() {
            if let Input::Routes(_, bank) = input {
                let rows = placement.device().input(*value);
                inputs.fill(program, index, &tokens, rows)?;
                let ids = bytemuck::cast_slice(rows).to_vec();
                placement.expect(cache, *bank, &ids);
            }
        }
        placement.start_uploads(cache)?;
        for (index, (value, input)) in program.inputs.iter().enumerate() {
            if !matches!(input, Input::Routes(..)) {
                inputs.fill(program, index, &tokens, placement.device().input(*value))?;
            }
        }

        let nodes = &program.nodes;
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
