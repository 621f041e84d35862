//! Runs a program's steps on a device, and brings in the experts that each layer asks for.

use std::ops::ControlFlow;
use std::sync::Arc;

use forebay_device::{Batch, Device, Loaded, Slot};
use forebay_experts::{Cache, Counts, Reader, Source, Wave};
use forebay_program::{Input, Op, Program};
use forebay_state::{Pool, Sequence};

use crate::Error;
use crate::inputs::{Inputs, Tokens, load_params};
use crate::plan::Plan;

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

fn proceed(answer: ControlFlow<()>) -> Result<(), Error> {
    answer.continue_value().ok_or(Error::Stopped)
}

/// A loaded model.
pub struct Engine {
    program: Arc<Program>,
    plan: Plan,
    device: Box<dyn Device>,
    source: Arc<dyn Source>,
    inputs: Inputs,
    cache: Cache,
    pool: Pool,
    /// Slots whose memory the scratch has.
    lent: usize,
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
        Ok(Self {
            device: device(Loaded { weights, params, state: plan.state })?,
            inputs: Inputs::load(&program, source.clone())?,
            cache: Cache::new(program.clone(), &source, plan.slots)?,
            pool: Pool::new(plan.state),
            lent: 0,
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
        self.device.name()
    }

    /// The expert cache's hits and misses so far.
    pub fn counts(&self) -> Counts {
        self.cache.counts()
    }

    /// The bytes read from the checkpoint so far.
    pub fn bytes_read(&self) -> u64 {
        self.source.bytes_read()
    }

    /// Fills the expert cache, and tells `progress` the share that is done.
    pub fn preload(&mut self, progress: &mut dyn FnMut(f64)) -> Result<(), Error> {
        self.lend(0)?;
        Ok(self.cache.preload(&mut |full| progress(full as f64 / self.plan.slots as f64))?)
    }

    /// An empty sequence.
    pub fn start(&mut self) -> Result<Sequence, Error> {
        Ok(self.pool.start(&mut *self.device)?)
    }

    /// An independent copy of a sequence.
    pub fn fork(&mut self, from: &Sequence) -> Result<Sequence, Error> {
        Ok(self.pool.fork(&mut *self.device, from)?)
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
            // Whatever happened, the device must give up its leases.
            result.and(self.device.wait().map_err(Error::from))?;
            done += rows;

            let mut logits = self.device.read(self.program.logits)?.chunks_exact(self.program.vocab);
            let mut yielded = Vec::new();
            for piece in &pieces {
                let end = feeds[piece.feed].sequence.tokens().len() + piece.tokens.len();
                for (position, row) in (end - piece.outputs..end).zip(&mut logits) {
                    if !row.iter().fold(true, |finite, x| finite & x.is_finite()) {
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
            if count > 0 {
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

    /// Moves memory between the coldest slots and the scratch. A loan lasts until a step needs none.
    fn lend(&mut self, slots: usize) -> Result<(), Error> {
        if slots == 0 && self.lent > 0 {
            self.device.release_scratch()?;
        }
        self.lent = if slots == 0 { 0 } else { slots.max(self.lent) };
        Ok(self.cache.begin_step(self.plan.slots - self.lent)?)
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
        self.lend(self.plan.borrowed_slots(batch.rows(), batch.outputs.len()))?;
        self.device.begin(batch)?;

        let tokens = |piece: &Piece<'_>| feeds[piece.feed].sequence.tokens();
        let tokens: Vec<_> =
            pieces.iter().map(|piece| Tokens { before: tokens(piece), new: piece.tokens }).collect();
        for (index, (value, input)) in self.program.inputs.iter().enumerate() {
            let rows = self.device.input(*value);
            self.inputs.fill(&self.program, index, &tokens, rows)?;
            if let Input::Routes(_, bank) = input {
                self.cache.expect(*bank, bytemuck::cast_slice(rows));
            }
        }

        let nodes = &self.program.nodes;
        let (mut next, mut request) = (0, 0);
        for (index, node) in nodes.iter().enumerate() {
            match node.op {
                Op::Request(..) => request = index,
                Op::Experts { ids, bank, .. } => {
                    self.device.run(next..request)?;
                    let mut fetch = self.cache.request(bank, bytemuck::cast_slice(self.device.read(ids)?));
                    self.device.run(request..index)?;
                    loop {
                        match fetch.wave()? {
                            Wave::Ready(wave) => self.device.run_experts(index, wave)?,
                            Wave::Starved => self.device.wait()?,
                            Wave::Done => break,
                        }
                        progress(index as f64 / nodes.len() as f64)?;
                    }
                    next = index + 1;
                }
                _ => {}
            }
        }
        Ok(self.device.run(next..nodes.len())?)
    }
}
