//! From the inner request to a job for the scheduler, and from its tokens to events.

mod pool;
mod prepare;
mod prompt;
mod replies;
#[cfg(test)]
mod tests;
mod worker;
mod writer;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use forebay_grammar::Compiler;
use forebay_sampling::Scratch;
use forebay_scheduler::{Figure, Handoff, Job, Overview, Queue};
use forebay_text::{ChatFormat, SamplingDefaults, Tokenizer};

pub use replies::Replies;

use crate::request::{Failure, Input, Request};
use pool::Pool;
use worker::Worker;

/// What the server knows of the model that it serves.
pub struct Model {
    /// As `/v1/models` lists it.
    pub name: String,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// A model without a usable template can still complete text.
    pub format: Result<ChatFormat, forebay_text::Error>,
    /// Its publisher's sampling settings.
    pub defaults: SamplingDefaults,
    /// The length of a row of logits.
    pub vocab: usize,
    /// Positions in a sequence.
    pub context: usize,
}

/// The most memory that the service holds, beside the tokenizer and the requests as they came.
pub fn memory_bound(vocab: usize, context: usize, running: usize, waiting: usize) -> u64 {
    let [vocab64, context64, running, waiting] = [vocab, context, running, waiting].map(|n| n as u64);
    // A prompt's ids, and the allowances of its claims: for events and for its settings.
    let each = 4 * context64 + 2 * pool::ALLOWANCE as u64;
    // The penalties count each distinct token of a reply, in a list that doubles.
    let counts = 24 * context64.min(vocab64);
    Scratch::memory_bound(vocab)
        + forebay_grammar::memory_bound(vocab)
        + prompt::memory_bound(context).max(forebay_grammar::COMPILE_BYTES)
        + pool::SIZE as u64
        + running.saturating_mul(each + counts + pool::GRAMMAR_ALLOWANCE as u64)
        + waiting.saturating_mul(each)
}

pub struct Service {
    shared: Arc<Shared>,
    queue: Arc<dyn Queue>,
}

/// What preparation and the writers have in common.
struct Shared {
    model: Model,
    /// Writers take turns on one thread, so they need only one.
    scratch: Mutex<Scratch>,
    compiler: Compiler,
    pool: Pool,
    worker: Worker,
}

impl Service {
    pub fn new(model: Model, queue: Arc<dyn Queue>) -> Self {
        let compiler =
            Compiler::new(model.format.as_ref().ok().and_then(ChatFormat::call_format), model.vocab);
        let (scratch, pool, worker) = (Mutex::default(), Pool::default(), Worker::new());
        Self { shared: Arc::new(Shared { model, compiler, scratch, pool, worker }), queue }
    }

    pub fn name(&self) -> &str {
        &self.shared.model.name
    }

    pub fn context(&self) -> usize {
        self.shared.model.context
    }

    pub fn figures(&self) -> Vec<Figure> {
        self.queue.figures()
    }

    pub fn overview(&self) -> Option<Arc<Overview>> {
        self.queue.overview()
    }

    /// Tells the scheduler that a hand-off's channel has changed.
    pub fn stir(&self) {
        self.queue.stir();
    }

    /// Prepares a request and queues it. Every refusal comes here, before any event.
    pub async fn submit(&self, request: Request, handoff: Option<Handoff>) -> Result<Replies, Failure> {
        let shared = self.shared.clone();
        let (job, replies) = self.shared.worker.run(move || prepare::job(&shared, request)).await?;
        self.queue.submit(Job { handoff, ..job }).map_err(Failure::Busy)?;
        Ok(replies)
    }

    /// The length of a prompt, whether or not it fits the context, unless it is too large to encode.
    pub async fn count(&self, input: Input) -> Result<usize, Failure> {
        let shared = self.shared.clone();
        self.shared.worker.run(move || Ok(prompt::encode(&shared.model, &input)?.ids().len())).await
    }
}

fn invalid(field: &str, message: impl ToString) -> Failure {
    Failure::Invalid { field: Some(field.into()), message: message.to_string() }
}

fn refusal(error: forebay_grammar::Error) -> Failure {
    use forebay_grammar::Error::{Answer, Model, Reply, Tool, Tools};
    match error {
        Answer(_) => invalid("response_format", format!("`response_format`: {error}")),
        Tool { .. } | Tools(_) => invalid("tools", error),
        Model(_) | Reply(_) => Failure::Invalid { field: None, message: error.to_string() },
    }
}

/// A panic in one reply must leave the others whole, and nothing behind these locks can be left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
