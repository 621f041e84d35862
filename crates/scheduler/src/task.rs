//! One reply on its way through the scheduler.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use forebay_engine::Sequence;
use forebay_prefix::Occasion;

use crate::{Cut, Handoff, Writer};

/// What outlasts a preemption.
pub struct Task {
    /// The order of arrival.
    pub number: u64,
    /// The prompt and the tokens chosen so far. Replies to one prompt share it until they start.
    pub tokens: Arc<Vec<u32>>,
    /// How many of them are the prompt.
    pub prompt_len: usize,
    /// Positions at which to take a snapshot.
    pub stops: Vec<(usize, Occasion)>,
    /// Whether its writer has been told of the start.
    pub started: bool,
    /// It was in a step that failed, so it runs alone until it has read this many tokens.
    pub suspect_until: usize,
    pub writer: Box<dyn Writer>,
    /// Until its state is held, or its fetch has begun.
    pub handoff: Option<Handoff>,
}

/// A task with state on the device.
pub struct Running {
    pub task: Task,
    pub sequence: Sequence,
    /// The position at which it was last saved or resumed.
    pub saved: usize,
    /// Whether its reply is over.
    pub done: bool,
}

impl Task {
    pub fn holds(&self) -> bool {
        matches!(self.handoff, Some(Handoff::Hold(_)))
    }

    pub fn fetches(&self) -> bool {
        matches!(self.handoff, Some(Handoff::Fetch(_)))
    }

    /// Lets the writer choose a token, and says whether the reply goes on. A writer's panic is its own fault.
    pub fn choose(&mut self, logits: &[f32], context: usize) -> bool {
        match catch_unwind(AssertUnwindSafe(|| self.writer.next(logits))) {
            Ok(Some(token)) if self.tokens.len() < context => {
                Arc::make_mut(&mut self.tokens).push(token);
                return true;
            }
            Ok(Some(_)) => self.writer.cut(Cut::Context),
            Ok(None) => {}
            Err(_) => self.writer.cut(Cut::Fault("choosing a token failed; please report this".into())),
        }
        false
    }
}

impl Running {
    pub fn position(&self) -> usize {
        self.sequence.tokens().len()
    }

    /// The tokens to read before the next can be chosen.
    pub fn unread(&self) -> usize {
        self.task.tokens.len() - self.position()
    }

    pub fn is_decoding(&self) -> bool {
        self.unread() == 1
    }

    /// How far ahead it is.
    pub fn next_stop(&self) -> usize {
        let ahead = self.task.stops.iter().filter_map(|&(stop, _)| stop.checked_sub(self.position()));
        ahead.filter(|&ahead| ahead > 0).fold(usize::MAX, usize::min)
    }

    /// The tokens that a step may take without passing a stop.
    pub fn until_stop(&self) -> usize {
        self.next_stop().min(self.unread() - usize::from(self.task.holds()))
    }

    /// The occasion of a stop at its position.
    pub fn stop(&self) -> Option<Occasion> {
        self.task
            .stops
            .iter()
            .filter(|(stop, _)| *stop == self.position())
            .map(|&(_, occasion)| occasion)
            .max()
    }
}
