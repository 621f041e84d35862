//! Carries events from the engine's thread to the client's task, and never makes the engine wait.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::lock;
use super::pool::Claim;
use crate::request::{Event, Failure, Logprob};

/// The most that one request's unread events may take.
const MAX_BACKLOG: usize = 4 << 20;
/// What the allocator adds to a small allocation, at most.
const OVERHEAD: usize = 32;
/// A drained queue keeps room for this many events.
const KEPT_EVENTS: usize = 64;

pub(super) struct Mailbox {
    backlog: Mutex<Backlog>,
    arrived: Notify,
    /// The client has left, or has fallen too far behind.
    abandoned: AtomicBool,
}

struct Backlog {
    events: VecDeque<(usize, Event)>,
    claim: Claim,
    /// Whether they were dropped for want of room that other requests held.
    crowded: bool,
}

/// The replies to one request. Dropping it abandons them.
pub struct Replies {
    pub prompt_tokens: usize,
    mailbox: Arc<Mailbox>,
    /// The choices whose last event has not been read.
    open: Vec<usize>,
}

impl Mailbox {
    pub fn post(&self, choice: usize, events: impl IntoIterator<Item = Event>) {
        let mut backlog = lock(&self.backlog);
        for event in events {
            let bytes = backlog.claim.bytes() + weight(&event);
            let may_grow = !self.is_abandoned() && bytes <= MAX_BACKLOG;
            if !may_grow || !backlog.claim.resize(bytes) {
                backlog.crowded |= may_grow;
                self.abandon(&mut backlog);
                break;
            }
            backlog.events.push_back((choice, event));
        }
        drop(backlog);
        self.arrived.notify_one();
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    fn abandon(&self, backlog: &mut Backlog) {
        self.abandoned.store(true, Ordering::Relaxed);
        backlog.events = VecDeque::new();
        backlog.claim.resize(0);
    }
}

impl Replies {
    pub(super) fn new(prompt_tokens: usize, choices: usize, claim: Claim) -> (Self, Arc<Mailbox>) {
        let mailbox = Arc::new(Mailbox {
            backlog: Mutex::new(Backlog { events: VecDeque::new(), claim, crowded: false }),
            arrived: Notify::new(),
            abandoned: AtomicBool::new(false),
        });
        (Self { prompt_tokens, mailbox: mailbox.clone(), open: (0..choices).collect() }, mailbox)
    }

    /// The next event and its choice, or `None` once every choice has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<(usize, Event)> {
        loop {
            if let Some((choice, event)) = self.take(*self.open.first()?) {
                if matches!(event, Event::End { .. } | Event::Failed(_)) {
                    self.open.retain(|&open| open != choice);
                }
                return Some((choice, event));
            }
            self.mailbox.arrived.notified().await;
        }
    }

    fn take(&self, open: usize) -> Option<(usize, Event)> {
        let mut backlog = lock(&self.mailbox.backlog);
        if backlog.crowded {
            return Some((open, Event::Failed(Failure::Crowded)));
        }
        if self.mailbox.is_abandoned() {
            let message = "the reply was dropped because it was not read; read it as it comes".into();
            return Some((open, Event::Failed(Failure::Invalid { field: None, message })));
        }
        let Backlog { events, claim, .. } = &mut *backlog;
        let (choice, event) = events.pop_front()?;
        claim.resize(claim.bytes() - weight(&event));
        if events.len() < events.capacity() / 4 {
            events.shrink_to(KEPT_EVENTS.max(2 * events.len()));
        }
        Some((choice, event))
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.mailbox.abandon(&mut lock(&self.mailbox.backlog));
    }
}

fn weight(event: &Event) -> usize {
    let logprob = |logprob: &Logprob| size_of::<Logprob>() + logprob.bytes.len() + OVERHEAD;
    let held = match event {
        Event::Reasoning(text) | Event::Text(text) | Event::Call(text) | Event::Arguments(text) => text.len(),
        Event::Token(token) => logprob(&token.chosen) + token.top.iter().map(logprob).sum::<usize>(),
        Event::Start { .. } | Event::End { .. } | Event::Failed(_) => 0,
    };
    // The queue doubles as it grows.
    2 * size_of::<(usize, Event)>() + held + OVERHEAD
}
