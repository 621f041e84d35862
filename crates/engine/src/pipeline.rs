//! Cuts feeds into steps, and moves those through the stages.
//!
//! The stages keep time together. In each beat every stage takes the step that the one before it has just finished,
//! and all compute at once. So a step's values go straight from one device's staging to the next one's.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use forebay_device::Batch;
use forebay_state::Pool;

use crate::inputs::Tokens;
use crate::plan::Split;
use crate::{Error, Feed, Logits, Observer, Stage};

/// How often the observer is asked while this thread waits for the others.
const POLL: Duration = Duration::from_millis(50);

/// The part of a feed that one step takes.
struct Piece {
    feed: usize,
    positions: Range<usize>,
    /// How many of its last tokens yield logits.
    outputs: usize,
}

struct Step {
    pieces: Vec<Piece>,
    batch: Batch,
}

/// One call of the engine.
pub struct Run<'a, 'b> {
    plan: &'a Split,
    pool: &'a Pool,
    feeds: &'a mut [Feed<'b>],
    /// For each feed, the tokens that no step has taken, or else one from [`Observer::further`].
    left: Vec<(&'b [u32], Option<u32>)>,
    total: usize,
    /// The most sequences in a step.
    together: usize,
}

/// Only an exponent of all ones carries into the sign.
fn is_finite(row: &[f32]) -> bool {
    row.iter().fold(0, |carries, x| carries | ((x.to_bits() & 0x7f80_0000) + 0x0080_0000)) >> 31 == 0
}

fn proceed(answer: ControlFlow<()>) -> Result<(), Error> {
    answer.continue_value().ok_or(Error::Stopped)
}

/// Runs the last job on this thread, and each other on a thread of its own. A failure stops them all.
fn beat(
    mut jobs: Vec<(&mut Stage, Vec<Tokens>)>,
    progress: &mut dyn FnMut(f64) -> Result<(), Error>,
) -> Result<(), Error> {
    let (stage, tokens) = jobs.pop().expect("a beat has work");
    if jobs.is_empty() {
        return stage.run(&tokens, progress);
    }
    let failed = &AtomicBool::new(false);
    let check = || if failed.load(Ordering::Relaxed) { Err(Error::Stopped) } else { Ok(()) };
    let note =
        |result: Result<(), Error>| result.inspect_err(|_| failed.store(true, Ordering::Relaxed)).err();
    thread::scope(|scope| {
        let ((report, reports), mut errors, mut reached) = (channel(), Vec::new(), 0.0);
        for (stage, tokens) in jobs {
            let report = report.clone();
            let work = move || _ = report.send(note(stage.run(&tokens, &mut |_| check())));
            let started = thread::Builder::new().name("stage".into()).spawn_scoped(scope, work);
            errors
                .extend(note(started.map(drop).map_err(|cause| forebay_device::Error::Thread(cause).into())));
        }
        drop(report);
        errors.extend(note(stage.run(&tokens, &mut |share| {
            reached = share;
            check().and_then(|()| progress(share))
        })));
        loop {
            match reports.recv_timeout(POLL) {
                Ok(error) => errors.extend(error),
                Err(RecvTimeoutError::Timeout) if errors.is_empty() => errors.extend(note(progress(reached))),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        // A device's fault outweighs any other, and every fault the stops that it caused.
        let order = |error: &Error| (!matches!(error, Error::Device(_)), matches!(error, Error::Stopped));
        errors.into_iter().min_by_key(order).map_or(Ok(()), Err)
    })
}

impl<'a, 'b> Run<'a, 'b> {
    /// Checks the tokens, and finds their pages.
    pub fn new(
        plan: &'a Split,
        pool: &'a Pool,
        feeds: &'a mut [Feed<'b>],
        together: usize,
    ) -> Result<Self, Error> {
        for feed in feeds.iter_mut() {
            plan.admit(feed.sequence.tokens().len(), feed.tokens)?;
            pool.reserve(feed.sequence, feed.tokens.len())?;
        }
        let left = feeds.iter().map(|feed| (feed.tokens, None)).collect();
        let total = feeds.iter().map(|feed| feed.tokens.len()).sum();
        Ok(Self { plan, pool, feeds, left, total, together: together.min(plan.sequences) })
    }

    pub fn finish(mut self, stages: &mut [Stage], observer: &mut dyn Observer) -> Result<(), Error> {
        let (rows, last) = (self.plan.rows_a_step(self.total), stages.len() - 1);
        let (mut steps, mut done): (Vec<Option<Step>>, _) = (stages.iter().map(|_| None).collect(), 0);
        loop {
            steps.rotate_right(1);
            steps[0] = self.next_step(rows);
            let busy: usize = steps.iter().flatten().map(|step| step.batch.rows()).sum();
            if busy == 0 {
                return Ok(());
            }
            // From the end, since beginning a step loses the results of the last.
            for (index, step) in steps.iter().enumerate().rev() {
                let Some(mut batch) = step.as_ref().map(|step| step.batch.clone()) else { continue };
                if index < last {
                    batch.outputs = (0..batch.rows()).collect();
                }
                let (before, rest) = stages.split_at_mut(index);
                rest[0].begin(batch, before.last_mut().map_or(Ok(&[][..]), Stage::results)?)?;
            }
            let all = (self.total * stages.len()) as f64;
            let jobs = stages.iter_mut().zip(&steps);
            let jobs = jobs.filter_map(|(stage, step)| Some((stage, self.tokens(step.as_ref()?)))).collect();
            beat(jobs, &mut |share| proceed(observer.progress((done as f64 + share * busy as f64) / all)))?;
            done += busy;
            if let Some(step) = steps[last].take() {
                self.conclude(&step.pieces, &mut stages[last], observer)?;
            }
        }
    }

    /// Takes a step's worth from the tokens that each feed has left.
    fn next_step(&mut self, rows: usize) -> Option<Step> {
        let (mut rows, mut outputs) = (rows.max(self.feeds.len().min(self.together)), self.plan.outputs());
        let mut step = Step { pieces: Vec::new(), batch: Batch::default() };
        for (index, (feed, (given, further))) in self.feeds.iter_mut().zip(&mut self.left).enumerate() {
            let left = if given.is_empty() { further.as_slice() } else { *given };
            let most = if feed.logits == Logits::All || outputs == 0 { outputs } else { rows };
            let count = left.len().min(rows).min(most);
            if count == 0 || step.pieces.len() == self.together {
                continue;
            }
            let wanted = match feed.logits {
                Logits::None => 0,
                Logits::Last => usize::from(count == left.len()),
                Logits::All => count,
            };
            let segment = feed.sequence.open(step.batch.rows(), &left[..count]);
            let positions = segment.position..segment.position + count;
            step.pieces.push(Piece { feed: index, positions, outputs: wanted });
            step.batch.outputs.extend(segment.rows.end - wanted..segment.rows.end);
            step.batch.segments.push(segment);
            (rows, outputs) = (rows - count, outputs - wanted);
            (*given, *further) = (given.get(count..).unwrap_or_default(), None);
        }
        (!step.pieces.is_empty()).then_some(step)
    }

    fn tokens(&self, step: &Step) -> Vec<Tokens<'_>> {
        let of = |piece: &Piece| {
            let all = self.feeds[piece.feed].sequence.opened();
            Tokens { before: &all[..piece.positions.start], new: &all[piece.positions.clone()] }
        };
        step.pieces.iter().map(of).collect()
    }

    /// Records a step that has passed the last stage, and shows its logits.
    fn conclude(
        &mut self,
        pieces: &[Piece],
        last: &mut Stage,
        observer: &mut dyn Observer,
    ) -> Result<(), Error> {
        let (finite, program) = (last.device().knows_logits_finite()?, &self.plan.program);
        let (mut logits, mut yielded) =
            (last.results()?.chunks_exact(program.width(program.logits)), Vec::new());
        for &Piece { feed, positions: Range { end, .. }, outputs } in pieces {
            for (position, row) in (end - outputs..end).zip(&mut logits) {
                if !finite && !is_finite(row) {
                    return Err(Error::NotFinite(position));
                }
                yielded.push((feed, row));
            }
        }
        pieces.iter().for_each(|piece| self.feeds[piece.feed].sequence.commit(piece.positions.len()));
        yielded.into_iter().try_for_each(|(feed, row)| proceed(observer.logits(feed, row)))?;
        for piece in pieces {
            let (sequence, (given, further)) =
                (&mut *self.feeds[piece.feed].sequence, &mut self.left[piece.feed]);
            if given.is_empty()
                && sequence.opened().len() == piece.positions.end
                && let Some(token) = observer.further(piece.feed)
            {
                self.plan.admit(piece.positions.end, &[token])?;
                self.pool.reserve(sequence, 1)?;
                (*further, self.total) = (Some(token), self.total + 1);
            }
        }
        Ok(())
    }
}
