//! Internal to Forebay: the planner and the executor. Neither knows an architecture or a back end.

mod dense;
mod executor;
mod fingerprint;
mod inputs;
mod pipeline;
mod placement;
pub mod plan;
mod stage;
mod stages;

pub use executor::{Engine, Feed, Logits, Observer};
pub use fingerprint::NUMERICS;
pub use forebay_experts::{Census, Tier};
pub use forebay_state::{Sequence, Store};
pub use stage::{Stage, Start};

/// Why a model could not be loaded or a step not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A token id that the model does not have.
    #[error("token id {id}, at position {position}, is outside the vocabulary of {vocab} (0 to {})", vocab - 1)]
    Token {
        /// The id.
        id: u32,
        /// Where it is in its sequence.
        position: usize,
        /// The number of ids.
        vocab: usize,
    },
    /// More tokens than the plan has state for.
    #[error(
        "{tokens} tokens do not fit the context of {context}; shorten the input, or raise --context if the model allows more"
    )]
    Context {
        /// The sequence's length with the new tokens.
        tokens: usize,
        /// The limit.
        context: usize,
    },
    /// A table in the checkpoint holds an impossible value.
    #[error("`{tensor}` is damaged: {problem}; download the checkpoint again")]
    Table {
        /// Its name.
        tensor: String,
        /// The value and the rule that it breaks.
        problem: String,
    },
    /// The arithmetic overflowed or met a NaN.
    #[error(
        "the logits at position {0} are not finite, so some weights are probably damaged; download them again"
    )]
    NotFinite(usize),
    /// The observer asked to stop.
    #[error("stopped")]
    Stopped,
    /// See [`forebay_experts::ReadError`].
    #[error(transparent)]
    Read(#[from] forebay_experts::ReadError),
    /// See [`forebay_device::Error`].
    #[error(transparent)]
    Device(#[from] forebay_device::Error),
    /// See [`forebay_state::Error`].
    #[error(transparent)]
    State(#[from] forebay_state::Error),
}
