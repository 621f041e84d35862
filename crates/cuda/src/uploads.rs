//! Copies of experts, on a stream of their own, and what orders them with the kernels that read their slots.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use forebay_device::{Error, Lease};

use crate::driver::{Event, Gpu, Stream};
use crate::schedule::Cursor;

/// The numbered events of one stream that may not have passed, each with what must live until then.
struct Marks<T> {
    queued: VecDeque<(Event, T)>,
    /// Marks count from 1. Those up to this one have passed.
    passed: u64,
    /// The other stream has been told to wait for those up to this one.
    awaited: u64,
    spare: Vec<Event>,
}

impl<T> Marks<T> {
    fn new() -> Self {
        Self { queued: VecDeque::new(), passed: 0, awaited: 0, spare: Vec::new() }
    }

    fn event(&mut self, gpu: &Arc<Gpu>) -> Result<Event, Error> {
        self.spare.pop().map_or_else(|| Event::new(gpu, false), Ok)
    }

    fn push(&mut self, event: Event, held: T) -> u64 {
        self.queued.push_back((event, held));
        self.passed + self.queued.len() as u64
    }

    /// The event that the other stream must wait for to come after a mark, if it does not already.
    fn pending(&mut self, mark: u64) -> Option<&Event> {
        (mark > self.passed.max(self.awaited)).then(|| {
            self.awaited = mark;
            &self.queued[(mark - self.passed - 1) as usize].0
        })
    }

    fn pass(&mut self, count: usize) {
        self.spare.extend(self.queued.drain(..count).map(|(event, _)| event));
        self.passed += count as u64;
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    /// The mark of the slot's last upload.
    filled: u64,
    /// The mark of the last work that used it.
    used: u64,
}

pub struct Uploads {
    gpu: Arc<Gpu>,
    stream: Stream,
    copies: Marks<Lease>,
    uses: Marks<()>,
    slots: Vec<History>,
    /// Timed events around each wait for an upload. The first `timed` pairs are recorded, and the first `passed` of
    /// those are done.
    stalls: Vec<[Event; 2]>,
    timed: usize,
    passed: usize,
    /// Before those.
    stalled: Duration,
}

impl Uploads {
    pub fn new(gpu: &Arc<Gpu>, slots: usize) -> Result<Self, Error> {
        Ok(Self {
            gpu: gpu.clone(),
            stream: Stream::new(gpu)?,
            copies: Marks::new(),
            uses: Marks::new(),
            slots: vec![History::default(); slots],
            stalls: Vec::new(),
            timed: 0,
            passed: 0,
            stalled: Duration::ZERO,
        })
    }

    /// # Safety
    /// `room` is the slot's memory.
    pub unsafe fn start(
        &mut self,
        expert: Lease,
        slot: usize,
        room: std::ops::Range<u64>,
    ) -> Result<(), Error> {
        self.uses.pending(self.slots[slot].used).map_or(Ok(()), |event| self.stream.wait(event))?;
        let (event, mut cursor) = (self.copies.event(&self.gpu)?, Cursor::default());
        let copies: Vec<_> =
            expert.planes().map(|plane| (room.start + cursor.take(plane.len()) as u64, plane)).collect();
        assert!(room.start + cursor.0 as u64 <= room.end, "the expert is not of this program");
        // SAFETY: the planes fit the slot, and their lease is kept until the copies are done.
        let result = unsafe { self.stream.upload_all(&copies, expert.is_pinned()) };
        if let Err(error) = result.and_then(|()| self.stream.record(&event)) {
            // Some copies may still read the lease.
            let _ = self.stream.synchronize();
            return Err(error);
        }
        self.slots[slot].filled = self.copies.push(event, expert);
        Ok(())
    }

    /// Queues `work` on `stream` after the uploads to some slots, and before any later ones.
    pub fn using(
        &mut self,
        stream: &Stream,
        slots: &[usize],
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let filled = slots.iter().map(|&slot| self.slots[slot].filled).max().unwrap_or(0);
        if let Some(event) = self.copies.pending(filled) {
            if self.timed == self.stalls.len() {
                self.stalls.push([Event::new(&self.gpu, true)?, Event::new(&self.gpu, true)?]);
            }
            let [before, after] = &self.stalls[self.timed];
            stream.record(before).and_then(|()| stream.wait(event)).and_then(|()| stream.record(after))?;
            self.timed += 1;
        }
        work()?;
        let event = self.uses.event(&self.gpu)?;
        stream.record(&event)?;
        let mark = self.uses.push(event, ());
        slots.iter().for_each(|&slot| self.slots[slot].used = mark);
        Ok(())
    }

    /// Ends the leases of finished uploads, and returns how many are left.
    pub fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        if let Some((event, _)) = self.copies.queued.front().filter(|_| wait) {
            event.synchronize()?;
        }
        while let Some((event, _)) = self.copies.queued.front()
            && event.is_done()?
        {
            self.copies.pass(1);
        }
        Ok(self.copies.queued.len())
    }

    /// After all other work: waits for the uploads, and ends their leases even if that fails.
    pub fn finish(&mut self) -> Result<(), Error> {
        let result = if self.copies.queued.is_empty() { Ok(()) } else { self.stream.synchronize() };
        self.copies.pass(self.copies.queued.len());
        self.uses.pass(self.uses.queued.len());
        self.passed = self.timed;
        result
    }

    /// How long work has waited for uploads, up to the last [`Uploads::finish`]. A fault shows in the next step.
    pub fn stalled(&self) -> Duration {
        let recent = self.stalls[..self.passed].iter().filter_map(|[before, after]| after.since(before).ok());
        self.stalled + recent.sum::<Duration>()
    }

    /// Frees the events of past waits. Reading them is slow, so this is for when the GPU has work.
    pub fn tally(&mut self) {
        self.stalled = self.stalled();
        self.stalls[..self.timed].rotate_left(self.passed);
        self.timed -= std::mem::take(&mut self.passed);
    }
}
