//! From the inner request to a job for the scheduler, and from its tokens to events.

use std::sync::Arc;

use forebay_scheduler::{Figure, Queue};
use forebay_text::{ChatFormat, SamplingDefaults, Tokenizer};

use crate::request::{Event, Failure, Input, Request};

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
    (32 * vocab + 4 * context * (running + waiting)) as u64
}

pub struct Service {
    model: Model,
    queue: Arc<dyn Queue>,
}

/// The replies to one request. Dropping it abandons them.
pub struct Replies {
    pub prompt_tokens: usize,
}

impl Replies {
    /// The next event and its choice, or `None` once every choice has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<(usize, Event)> {
        None
    }
}

impl Service {
    pub fn new(model: Model, queue: Arc<dyn Queue>) -> Self {
        Self { model, queue }
    }

    pub fn name(&self) -> &str {
        &self.model.name
    }

    pub fn context(&self) -> usize {
        self.model.context
    }

    pub fn figures(&self) -> Vec<Figure> {
        self.queue.figures()
    }

    /// Prepares a request and queues it. Every refusal comes here, before any event.
    pub async fn submit(&self, _: Request) -> Result<Replies, Failure> {
        Err(Failure::Internal("requests are not served yet".into()))
    }

    /// The length of a prompt, whether or not it fits the context.
    pub async fn count(&self, _: Input) -> Result<usize, Failure> {
        Err(Failure::Internal("requests are not served yet".into()))
    }
}
