//! What the scheduler is asked to do, and how it answers.

use std::sync::Arc;

use crate::{Handoff, Overview};

/// One prompt, and the replies that are wanted to it.
pub struct Job {
    /// At least one id, all in the vocabulary, and no more than the context holds.
    pub prompt: Arc<[u32]>,
    /// How many of the ids the conversation's next prompt will probably begin with.
    pub lasting: usize,
    /// One for each reply.
    pub writers: Vec<Box<dyn Writer>>,
    /// It concerns the first reply. The others find its state in the cache.
    pub handoff: Option<Handoff>,
}

/// Chooses the tokens of one reply, on the engine's thread.
///
/// It is asked for each token once, so whatever it remembers outlasts a preemption. It is dropped
/// when the reply is over.
pub trait Writer: Send {
    /// Comes once, before the first token: this many tokens of the prompt were not computed again.
    fn start(&mut self, cached: usize);

    /// Chooses a token from the logits, and returns it unless the reply is over.
    fn next(&mut self, logits: &[f32]) -> Option<u32>;

    /// Whether nobody waits for the reply any more. This is asked often.
    fn is_abandoned(&self) -> bool;

    /// The reply ends although the writer had not finished.
    fn cut(&mut self, cut: Cut);
}

/// Why the scheduler ended a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The context has no room for the last token that was chosen.
    Context,
    /// The prompt's state is held for another worker, which writes the reply.
    Held,
    /// The engine failed on this sequence, with this message.
    Fault(String),
    /// The scheduler is stopping.
    Stopping,
}

/// Why a job was not taken. Its writers were dropped unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The queue is full.
    #[error("{0} requests are waiting already; try again shortly, or raise --queue")]
    Full(usize),
    /// The scheduler has stopped.
    #[error("the server is shutting down; try again when it is back")]
    Stopping,
}

/// A number to monitor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    /// In snake case. The name of a count that only grows ends in `_total`.
    pub name: &'static str,
    /// One sentence.
    pub help: &'static str,
    /// Tells apart figures of one name, which are listed together.
    pub tier: Option<&'static str>,
    /// Its value now.
    pub value: f64,
}

/// Where jobs go. No call waits for the engine.
pub trait Queue: Send + Sync {
    /// Takes a job, or refuses it at once.
    fn submit(&self, job: Job) -> Result<(), Refusal>;

    /// The state of the queue, the caches and the engine.
    fn figures(&self) -> Vec<Figure>;

    /// Says that a hand-off's channel has changed.
    fn stir(&self) {}

    /// The engine behind it, if there is one.
    fn overview(&self) -> Option<Arc<Overview>> {
        None
    }
}
