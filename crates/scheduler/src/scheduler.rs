//! Which replies run: admission, preemption, snapshots and faults.

mod handoffs;

use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_device::StateLayout;
use forebay_engine::{Engine, Error, Sequence};
use forebay_prefix::{Folder, Incoming, Occasion, Prefixes, Resumed, common_len};
use forebay_program::PAGE;

use crate::figures::{self, Totals};
use crate::handoff::{self, Arrivals, Holds};
use crate::pace::Pace;
use crate::recent::Recent;
use crate::task::{Running, Task};
use crate::{Cut, Handoff, Inbox, Overview, Queue, TRANSFERS, step};

/// After this long without work, the cache is written to its folder.
const QUIET: Duration = Duration::from_secs(1);

/// A reply waits for another's prefill if that saves it this many tokens.
const WORTH_WAITING: usize = 64;

/// Where a prompt parts from a known one this far past a snapshot, it gets another. That costs a step.
const WORTH_A_STOP: usize = 1024;

/// Runs the jobs of an inbox on an engine.
pub struct Scheduler<'a> {
    engine: &'a mut Engine,
    inbox: Arc<Inbox>,
    prefixes: Prefixes,
    pace: Pace,
    /// The oldest first.
    running: Vec<Running>,
    totals: Totals,
    recent: Recent,
    holds: Holds,
    arrivals: Arrivals,
    fingerprint: Option<[u8; 16]>,
}

/// How a reply comes by its state.
enum Entry {
    Resumed(Resumed),
    Fetched(Box<Incoming>),
}

/// Whether the device cannot be trusted with more work.
fn is_fatal(error: &Error) -> bool {
    use forebay_device::Error::Driver;
    matches!(error, Error::Device(Driver { .. }) | Error::State(forebay_state::Error::Device(Driver { .. })))
}

impl<'a> Scheduler<'a> {
    /// The RAM that it needs beside the engine's plan, with this many replies waiting.
    pub fn memory_bound(context: usize, running: usize, waiting: usize) -> usize {
        Prefixes::BOOKKEEPING
            + (2 * running + waiting) * context * size_of::<u32>()
            + handoff::memory_bound(context)
    }

    /// Reads the headers in the folder, and for that, samples of the weights.
    pub fn new(engine: &'a mut Engine, inbox: Arc<Inbox>, folder: Option<Folder>) -> Result<Self, Error> {
        let folder = folder.map(|folder| engine.fingerprint().map(|it| (folder, it))).transpose()?;
        let (plan, fingerprint) = (engine.plan(), folder.as_ref().map(|(_, it)| *it));
        let layout = StateLayout::new(engine.program(), plan.settings.precision);
        let prefixes =
            Prefixes::new(engine.pool().clone(), layout, plan.context, plan.settings.prefix_bytes(), folder);
        let pace = Pace::new(plan, prefixes.needs_snapshots());
        let (totals, recent) = (Totals::default(), Recent::new(engine));
        inbox.show(Overview::new(engine));
        let (running, holds, arrivals) = Default::default();
        let scheduler =
            Self { engine, inbox, prefixes, pace, running, totals, recent, holds, arrivals, fingerprint };
        scheduler.publish();
        Ok(scheduler)
    }

    /// Works until the inbox is closed, and then saves the cache. It fails only if the device does.
    pub fn run(mut self) -> Result<(), Error> {
        let result = self.work();
        self.end_all(&result.as_ref().map_or_else(|error| Cut::Fault(error.to_string()), |()| Cut::Stopping));
        result
    }

    fn work(&mut self) -> Result<(), Error> {
        let mut flushed = true;
        while !self.inbox.is_closed() {
            self.retire()?;
            self.hold_finished()?;
            let transfers_more = self.transfer()?;
            self.make_room()?;
            self.admit()?;
            if !self.running.is_empty() {
                self.step()?;
                flushed = false;
                continue;
            }
            self.publish();
            // Held state runs out of time, and clients leave, without any news.
            let time = if flushed && !self.hands_off() { Duration::MAX } else { QUIET };
            if !transfers_more && !self.inbox.await_stir(time) && !flushed {
                flushed = self
                    .prefixes
                    .flush(self.engine.device(), Occasion::Progress, &|| self.inbox.is_quiet())?;
            }
        }
        (0..self.running.len()).try_for_each(|index| self.save(index, Occasion::Fork))?;
        self.end_all(&Cut::Stopping);
        self.prefixes.flush(self.engine.device(), Occasion::Passing, &|| true)?;
        Ok(())
    }

    fn end_all(&mut self, cut: &Cut) {
        self.inbox.close();
        let running =
            self.running.drain(..).filter(|it| !it.done).map(|it| it.task).chain(self.arrivals.drain());
        for mut task in running.chain(std::iter::from_fn(|| self.inbox.take(|_| true))) {
            task.writer.cut(cut.clone());
        }
    }

    fn publish(&self) {
        let mut figures = figures::list(&self.totals, self.running.len(), self.engine, &self.prefixes);
        figures.extend(self.recent.figures().chain(self.holds.figures()).chain(self.arrivals.figures()));
        self.inbox.publish(figures);
    }

    /// A fault in keeping state costs only the cache.
    fn tolerate(result: Result<(), forebay_state::Error>) -> Result<(), Error> {
        match result.map_err(Error::from) {
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) => log::warn!("cannot keep some state: {error}"),
            Ok(()) => {}
        }
        Ok(())
    }

    fn save(&mut self, index: usize, occasion: Occasion) -> Result<(), Error> {
        let running = &mut self.running[index];
        if running.sequence.check().is_err() {
            return Ok(());
        }
        running.saved = running.position();
        Self::tolerate(self.prefixes.save(self.engine.device(), &running.sequence, occasion))
    }

    /// Takes a reply off the device, and leaves its state to the cache.
    fn release(&mut self, index: usize, occasion: Occasion) -> Result<Task, Error> {
        self.save(index, occasion)?;
        let Running { task, sequence, .. } = self.running.remove(index);
        drop(sequence);
        Self::tolerate(self.prefixes.trim(self.engine.device())).map(|()| task)
    }

    fn fail(&mut self, mut task: Task, error: Error) -> Result<(), Error> {
        self.totals.faults += 1;
        task.writer.cut(Cut::Fault(error.to_string()));
        if is_fatal(&error) {
            return Err(error);
        }
        log::warn!("a reply failed: {error}");
        Ok(())
    }

    fn retire(&mut self) -> Result<(), Error> {
        while let Some(index) = self.running.iter().position(|it| it.done || it.task.writer.is_abandoned()) {
            // A client that left during prefill will probably try again.
            let occasion = if self.running[index].unread() > 1 { Occasion::Prompt } else { Occasion::Fork };
            self.release(index, occasion)?;
        }
        Ok(())
    }

    /// Finds pages for the tokens just chosen. If there are none, hand-offs give way, and then the youngest
    /// replies wait again.
    fn make_room(&mut self) -> Result<(), Error> {
        let mut index = 0;
        while let Some(running) = self.running.get_mut(index) {
            let unread = running.unread();
            match self.prefixes.reserve(self.engine.device(), &mut running.sequence, unread) {
                Ok(()) => index += 1,
                Err(forebay_state::Error::Exhausted) if self.displace_hold(None)? => {}
                Err(forebay_state::Error::Exhausted) if let Some(task) = self.arrivals.displace() => {
                    self.inbox.put_back(task);
                }
                Err(forebay_state::Error::Exhausted) if self.running.len() > 1 => {
                    let youngest = self.release(self.running.len() - 1, Occasion::Prompt)?;
                    self.inbox.put_back(youngest);
                    self.totals.preemptions += 1;
                }
                Err(error) => {
                    let task = self.running.remove(index).task;
                    self.fail(task, error.into())?;
                }
            }
        }
        Ok(())
    }

    /// Whether a running reply is about to compute a start of this one's tokens. It is told to save there.
    fn is_anticipated(running: &mut [Running], prefixes: &Prefixes, task: &Task) -> bool {
        running.iter_mut().filter(|other| other.unread() > 1).any(|other| {
            let common = common_len(&other.task.tokens, &task.tokens[..task.tokens.len() - 1]);
            let stops = other.task.stops.iter().map(|&(stop, _)| stop);
            let near = stops.filter(|&stop| stop <= common && common - stop < WORTH_WAITING).max();
            let shared = near.unwrap_or(common);
            let waits = shared > other.position() && shared >= prefixes.reach(&task.tokens) + WORTH_WAITING;
            other.task.stops.extend((waits && near.is_none()).then_some((shared, Occasion::Fork)));
            waits
        })
    }

    /// Starts waiting replies in order, while each finds state for all its tokens.
    fn admit(&mut self) -> Result<(), Error> {
        loop {
            let (running, prefixes, arrivals) = (&mut self.running, &self.prefixes, &self.arrivals);
            let has_slot = running.len() + arrivals.len() < self.engine.plan().sequences;
            let next = self.inbox.take(|task| match task.fetches() {
                _ if !has_slot => false,
                true => arrivals.len() < TRANSFERS,
                false => !arrivals.anticipates(task) && !Self::is_anticipated(running, prefixes, task),
            });
            let Some(mut task) = next else { return Ok(()) };
            if task.fetches() && self.prefixes.reach(&task.tokens) + 1 == task.tokens.len() {
                task.handoff = None;
            }
            match self.enter(&task) {
                Ok(Some(Entry::Resumed(resumed))) => self.resume(task, resumed)?,
                Ok(Some(Entry::Fetched(state))) => {
                    let Some(Handoff::Fetch(fetch)) = task.handoff.take() else { unreachable!("it fetches") };
                    self.arrivals.begin(task, *state, fetch);
                    self.inbox.stir();
                }
                Ok(None) => {
                    assert!(
                        !self.running.is_empty() || self.hands_off(),
                        "the plan has state for one whole sequence"
                    );
                    self.inbox.put_back(task);
                    return Ok(());
                }
                Err(error) => self.fail(task, error)?,
            }
        }
    }

    /// Finds a task its room, if need be at the cost of held state.
    fn enter(&mut self, task: &Task) -> Result<Option<Entry>, Error> {
        loop {
            let entry = if task.fetches() {
                self.expect(task)?
            } else {
                // One that was preempted returns only when there is room to grow, or it would go again at once.
                let headroom = if task.started { self.running.len() } else { 0 };
                self.prefixes.resume(self.engine.device(), &task.tokens, headroom)?.map(Entry::Resumed)
            };
            if entry.is_some() || !self.displace_hold(Some(task))? {
                return Ok(entry);
            }
        }
    }

    fn resume(&mut self, mut task: Task, Resumed { sequence, common }: Resumed) -> Result<(), Error> {
        let cached = sequence.tokens().len();
        if !self.prefixes.needs_snapshots() {
            task.stops.clear();
        } else if common >= cached + WORTH_A_STOP
            && task.stops.iter().all(|(stop, _)| stop.abs_diff(common) > PAGE)
        {
            task.stops.push((common, Occasion::Fork));
        }
        self.start(task, sequence, cached);
        self.hold_finished()
    }

    /// Lets a task run, with this many of its tokens from the cache, and returns its index.
    fn start(&mut self, mut task: Task, sequence: Sequence, cached: usize) -> usize {
        let saved = sequence.tokens().len();
        if !std::mem::replace(&mut task.started, true) {
            self.totals.cached += cached;
            task.writer.start(saved);
        }
        let place = self.running.partition_point(|other| other.task.number < task.number);
        self.running.insert(place, Running { task, sequence, saved, done: false });
        place
    }

    fn step(&mut self) -> Result<(), Error> {
        let counts = self.pace.share_out(&self.running, self.hands_off());
        // Counted beforehand, so that a client that has its reply finds it in the figures.
        self.totals.steps += 1;
        for (running, &count) in self.running.iter().zip(&counts) {
            self.totals.prefilled += count.min(running.task.prompt_len.saturating_sub(running.position()));
            self.totals.generated += usize::from(count == running.unread());
        }
        self.publish();

        let ends: Vec<_> =
            self.running.iter().zip(&counts).map(|(it, count)| it.position() + count).collect();
        let (rounds, mut further, started) = (self.pace.rounds(&self.running, &counts), 0, Instant::now());
        let result = step::run(self.engine, &mut self.running, [&counts, &rounds], &self.inbox, &mut further);
        self.totals.generated += further;
        if let Err(error) = result {
            return self.recover(error, &ends);
        }
        let rows = counts.iter().sum::<usize>() + further;
        self.pace.learn(&counts, started.elapsed());
        self.recent.learn(self.engine, rows, counts.iter().all(|&count| count <= 1), started.elapsed());
        self.prefixes.age(rows);
        for (index, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let running = &self.running[index];
            // Without snapshots saving is free, and others may be waiting for it.
            let due = running.position() / PAGE > running.saved / PAGE
                || count > 1 && !self.prefixes.needs_snapshots();
            let passing = if running.unread() > 1 { Occasion::Progress } else { Occasion::Passing };
            if let Some(occasion) = running.stop().or(due.then_some(passing)) {
                self.save(index, occasion)?;
            }
        }
        Ok(())
    }

    /// A fault voids a whole step. Its replies compute their part again one at a time, so that only one
    /// that fails alone is lost.
    fn recover(&mut self, error: Error, ends: &[usize]) -> Result<(), Error> {
        if is_fatal(&error) {
            return Err(error);
        }
        let mut struck = Vec::new();
        for (index, &end) in ends.iter().enumerate().rev() {
            let end = end.max(self.running[index].sequence.opened().len());
            if self.running[index].position() < end {
                struck.push(Task { suspect_until: end, ..self.running.remove(index).task });
            }
        }
        if struck.len() == 1 && !matches!(error, Error::Stopped) {
            return self.fail(struck.remove(0), error);
        }
        struck.into_iter().for_each(|task| self.inbox.put_back(task));
        Ok(())
    }
}

impl Drop for Scheduler<'_> {
    /// Even after a panic, no client is left waiting.
    fn drop(&mut self) {
        self.end_all(&Cut::Fault("the engine failed; please report this".into()));
    }
}
