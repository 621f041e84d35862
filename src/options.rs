//! How a model is to be run.

use std::num::NonZeroUsize;

use forebay_engine::plan::DEFAULT_CONTEXT;

/// How much rounding the arithmetic allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Rounds the inputs of quantised weights to 8 bits, and stores keys and values in 16.
    #[default]
    Fast,
    /// Keeps activations and state in f32.
    Exact,
}

/// Limits and choices for a loaded model. `None` leaves one to the planner.
///
/// Only `precision` and `index_topk` can change the logits.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Bytes for the whole process. By default, what is available less a small margin.
    pub ram: Option<u64>,
    /// The most experts to cache.
    pub ram_slots: Option<NonZeroUsize>,
    /// Threads that compute, up to 1,024. By default, one for each core that may be used.
    pub threads: Option<NonZeroUsize>,
    /// Positions in a sequence. By default 32,768, or what the model and the memory allow.
    pub context: Option<NonZeroUsize>,
    /// Rows in a step of prefill.
    pub chunk: Option<NonZeroUsize>,
    /// See [`Precision`].
    pub precision: Precision,
    /// Positions or entries that sparse attention sees, in place of the model's own number.
    pub index_topk: Option<NonZeroUsize>,
}

impl Options {
    /// The bytes of prompt that the plan has room for. Real text has about four for each token.
    pub(crate) fn longest_prompt(&self) -> u64 {
        let context = self.context.map_or(DEFAULT_CONTEXT, NonZeroUsize::get);
        (context as u64).saturating_mul(16).clamp(1 << 20, 1 << 30)
    }
}
