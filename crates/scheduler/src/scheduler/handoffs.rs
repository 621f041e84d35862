//! What the scheduler does for hand-offs between its steps.

use std::time::Instant;

use forebay_engine::Error;
use forebay_prefix::{Incoming, Occasion, Outgoing};

use super::{Entry, Scheduler};
use crate::handoff::Arrival;
use crate::task::{Running, Task};
use crate::{Cut, Handoff};

impl Scheduler<'_> {
    /// Reading it takes a while, so a server that hands nothing off does without.
    fn fingerprint(&mut self) -> Result<[u8; 16], Error> {
        let fingerprint = self.fingerprint.map_or_else(|| self.engine.fingerprint(), Ok)?;
        Ok(*self.fingerprint.insert(fingerprint))
    }

    pub(super) fn hands_off(&self) -> bool {
        !self.holds.is_empty() || !self.arrivals.is_empty()
    }

    /// Ends the replies that have read all that they are to hold, and keeps their state.
    pub(super) fn hold_finished(&mut self) -> Result<(), Error> {
        while let Some(index) = self.running.iter().position(|it| it.task.holds() && it.unread() == 1) {
            let Running { mut task, sequence, .. } = self.running.remove(index);
            let Some(Handoff::Hold(terms)) = task.handoff.take() else { unreachable!("it holds") };
            match self.fingerprint() {
                Ok(fingerprint) => {
                    let state = Outgoing::new(sequence, self.engine.program(), &self.prefixes, fingerprint);
                    self.holds.add(state, task.tokens.len() - 1, terms);
                    self.publish();
                    task.writer.cut(Cut::Held);
                }
                Err(error) => self.fail(task, error)?,
            }
        }
        Ok(())
    }

    /// Finds room for the state that a task is to fetch.
    pub(super) fn expect(&mut self, task: &Task) -> Result<Option<Entry>, Error> {
        // Without room for the others to grow, it would soon have to give way to them.
        let (fingerprint, headroom) = (self.fingerprint()?, self.running.len() + self.arrivals.len());
        let state =
            Incoming::new(self.engine.device(), &mut self.prefixes, &task.tokens, headroom, fingerprint)?;
        Ok(state.map(|state| Entry::Fetched(Box::new(state))))
    }

    /// Has held state make room on the device, and says whether it did anything. It is for a task that waits, or
    /// else urgently for one that runs.
    pub(super) fn displace_hold(&mut self, waiting: Option<&Task>) -> Result<bool, Error> {
        let asker = match waiting.map(|task| &task.handoff) {
            Some(Some(Handoff::Hold(terms))) => Some(terms),
            _ => None,
        };
        let is_urgent = waiting.is_none();
        let for_block = !is_urgent && self.engine.pool().free().blocks == 0;
        match self.holds.give_way(self.engine.device(), &mut self.prefixes, for_block, is_urgent, asker) {
            Ok(gave_way) => Ok(gave_way),
            Err(error) => Self::tolerate(Err(error)).map(|()| false),
        }
    }

    /// Copies pieces of state for a slice of time, and says whether more may be ready at once. It waits only
    /// for a transfer that is flowing, so one that has stalled costs nothing.
    pub(super) fn transfer(&mut self) -> Result<bool, Error> {
        let (slice, started, mut flows) = (self.pace.for_transfers(&self.running), Instant::now(), false);
        loop {
            let sent = match self.holds.send(self.engine.device()) {
                Ok(sent) => sent,
                Err(error) => Self::tolerate(Err(error)).map(|()| true)?,
            };
            let moved = match self.arrivals.receive(self.engine.device()) {
                Arrival::Nothing => sent,
                Arrival::Pieces => true,
                Arrival::Whole(task, sequence, cached) => {
                    let index = self.start(task, sequence, cached);
                    return self.save(index, Occasion::Prompt).map(|()| true);
                }
                Arrival::Failed(task, fault) => {
                    self.inbox.put_back(task);
                    return Self::tolerate(fault.map_or(Ok(()), |it| Err(it.into()))).map(|()| true);
                }
            };
            flows = (flows || moved) && (self.holds.is_sending() || !self.arrivals.is_empty());
            let left = slice.saturating_sub(started.elapsed());
            if left.is_zero() || !(moved || flows && self.inbox.await_stir(left.min(slice / 4))) {
                return Ok(moved);
            }
        }
    }
}
