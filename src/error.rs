//! The library's errors.

use forebay_engine::plan;
pub use forebay_engine::plan::{DoesNotFit, Item};

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model needs more memory than it may have. Nothing large was allocated.
    #[error("{0}")]
    DoesNotFit(Box<DoesNotFit>),
    /// The model could not be found or downloaded.
    #[error(transparent)]
    Fetch(Cause),
    /// Its files are damaged, inconsistent, or of a kind that is not supported.
    #[error(transparent)]
    Model(Cause),
    /// An option or a prompt cannot be honoured.
    #[error(transparent)]
    Request(Cause),
    /// Reading, allocating or computing failed.
    #[error(transparent)]
    Run(Cause),
}

impl Error {
    pub(crate) fn model(cause: impl Into<Cause>) -> Self {
        Self::Model(cause.into())
    }

    pub(crate) fn request(cause: impl Into<Cause>) -> Self {
        Self::Request(cause.into())
    }

    pub(crate) fn plan(error: plan::Error) -> Self {
        match error {
            plan::Error::DoesNotFit(details) => Self::DoesNotFit(details),
            other => Self::request(other),
        }
    }

    pub(crate) fn engine(error: forebay_engine::Error) -> Self {
        use forebay_engine::Error::{Context, NotFinite, Table, Token};
        match error {
            Token { .. } | Context { .. } => Self::request(error),
            Table { .. } | NotFinite(_) => Self::model(error),
            other => Self::Run(other.into()),
        }
    }
}
