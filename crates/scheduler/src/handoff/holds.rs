//! State that waits for another worker. It stays in the pool until its room is needed, and then moves to
//! the prefix cache's RAM, so the plan has paid for it.

use std::sync::Arc;
use std::time::Instant;

use forebay_prefix::{Outgoing, Prefixes};
use forebay_state::{Error, Store};
use tokio::sync::mpsc::{self, error::TrySendError};
use tokio::sync::oneshot::error::TryRecvError;

use super::{Claim, Hold};
use crate::Figure;

/// Beyond either, one is given up.
const MOST_STATES: usize = 256;
const MOST_TOKENS: usize = 1 << 21;

struct Held {
    state: Outgoing,
    tokens: usize,
    terms: Hold,
    /// Once it is claimed.
    pieces: Option<mpsc::Sender<Vec<u8>>>,
    /// When it was made, or claimed.
    since: Instant,
    /// That, or when a piece was last taken.
    touched: Instant,
}

#[derive(Default)]
pub struct Holds {
    /// The oldest first.
    held: Vec<Held>,
    sent: usize,
    sent_bytes: usize,
    expired: usize,
}

impl Holds {
    pub fn most_tokens(context: usize) -> usize {
        MOST_TOKENS.min(MOST_STATES * context).max(context)
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn is_sending(&self) -> bool {
        self.held.iter().any(|held| held.pieces.is_some())
    }

    pub fn add(&mut self, state: Outgoing, tokens: usize, terms: Hold) {
        while !self.is_empty()
            && (self.held.len() == MOST_STATES
                || tokens + self.held.iter().map(|held| held.tokens).sum::<usize>() > MOST_TOKENS)
        {
            let is_unclaimed = |held: &Held| held.pieces.is_none();
            let index = self.overdue(is_unclaimed).or_else(|| self.held.iter().position(is_unclaimed));
            self.give_up(index.unwrap_or(0), "too many others are held");
        }
        let now = Instant::now();
        self.held.push(Held { state, tokens, terms, pieces: None, since: now, touched: now });
    }

    /// The youngest of these whose grace is over. Workers fetch in order, so if the oldest went, a queue
    /// that outlasts the grace would lose every state just before its turn.
    fn overdue(&self, among: impl Fn(&Held) -> bool) -> Option<usize> {
        self.held.iter().rposition(|held| among(held) && held.touched.elapsed() >= held.terms.grace)
    }

    fn give_up(&mut self, index: usize, reason: &str) {
        let Held { tokens, .. } = self.held.remove(index);
        log::warn!("the state of {tokens} tokens is no longer held: {reason}");
        self.expired += 1;
    }

    /// Sends a piece of each claimed state whose channel has room, and says whether there was one. A state
    /// whose copy fails is dropped.
    pub fn send(&mut self, device: &mut dyn Store) -> Result<bool, Error> {
        let mut moved = false;
        for index in (0..self.held.len()).rev() {
            let (held, now) = (&mut self.held[index], Instant::now());
            let mut is_wanted = true;
            if held.pieces.is_none() {
                match held.terms.claim.try_recv() {
                    Ok(Claim { skipped, pieces }) => {
                        held.state.skip(skipped);
                        (held.pieces, held.since, held.touched) = (Some(pieces), now, now);
                    }
                    Err(error) => is_wanted = error == TryRecvError::Empty,
                }
            }
            let piece = match held.pieces.as_ref().map(mpsc::Sender::try_reserve) {
                Some(Ok(room)) => held.state.next_piece(device).map(|piece| {
                    (self.sent_bytes, held.touched, moved) = (self.sent_bytes + piece.len(), now, true);
                    room.send(piece);
                }),
                Some(Err(TrySendError::Closed(()))) => {
                    is_wanted = false;
                    Ok(())
                }
                Some(Err(TrySendError::Full(()))) | None => Ok(()),
            };
            if piece.is_err() || !is_wanted || held.state.is_sent() {
                let held = self.held.remove(index);
                piece?;
                self.sent += usize::from(held.state.is_sent());
            } else if now - held.since >= held.terms.lifetime {
                self.give_up(index, "no worker fetched it within --hold-time");
            }
        }
        Ok(moved)
    }

    /// Frees a block of the device, or else tries to free a page, and says whether it did anything. A state
    /// for which RAM has no room is given up if its grace is over, if the need is urgent, or if all in the way
    /// are of the `asker`'s own request, since waiting would be in vain.
    pub fn give_way(
        &mut self,
        device: &mut dyn Store,
        prefixes: &mut Prefixes,
        for_block: bool,
        is_urgent: bool,
        asker: Option<&Hold>,
    ) -> Result<bool, Error> {
        let is_in_the_way =
            |it: &Held| if for_block { it.state.has_block() } else { it.state.is_on_device() };
        if let Some(held) = self.held.iter_mut().find(|held| is_in_the_way(held))
            && held.state.step_aside(device, prefixes)?
        {
            return Ok(true);
        }
        let is_own = |it: &Held| asker.is_some_and(|asker| Arc::ptr_eq(&asker.request, &it.terms.request));
        let cannot_wait = is_urgent || self.held.iter().filter(|it| is_in_the_way(it)).all(is_own);
        let any = || self.held.iter().position(is_in_the_way).filter(|_| cannot_wait);
        let due = self.overdue(is_in_the_way).or_else(any);
        let reason = "another request needs its room; a larger --prefix-cache would keep it";
        Ok(due.map(|index| self.give_up(index, reason)).is_some())
    }

    pub fn figures(&self) -> [Figure; 5] {
        let bytes = self.held.iter().map(|held| held.state.bytes()).sum();
        [
            ("handoffs_held", "States that wait for another worker.", self.held.len()),
            ("handoff_held_bytes", "Their size.", bytes),
            ("handoffs_sent_total", "States sent to their end.", self.sent),
            ("handoff_sent_bytes_total", "Bytes of state sent.", self.sent_bytes),
            ("handoffs_expired_total", "States given up for want of time or room.", self.expired),
        ]
        .map(|(name, help, value)| Figure { name, help, tier: None, value: value as f64 })
    }
}
