use std::io;
use std::path::{Path, PathBuf};

/// Why text cannot be prepared for a model.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] forebay_checkpoint::Error),
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} has no tokenizer.json; copy it there from the model's repository", .0.display())]
    NoTokenizer(PathBuf),
    #[error("{} is damaged: {reason}; download or convert it again", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} has {found}, which Forebay does not support; it needs {supported}", path.display())]
    Unsupported { path: PathBuf, found: String, supported: String },
    #[error("this model has no chat template, so it can only continue plain text")]
    NoTemplate,
    #[error("the model's chat template failed: {0}")]
    Template(String),
    #[error("the model's chat format does not accept this conversation: {0}")]
    Conversation(String),
    #[error("the template variable `{name}` {reason}")]
    Kwarg { name: String, reason: &'static str },
    #[error("the model's vocabulary cannot spell {0:?}; remove that character from the text")]
    Unspellable(char),
    #[error(
        "the text runs for over {0} bytes without a break between words; shorten it or split it into lines"
    )]
    Unbroken(usize),
    #[error("the tokenizer failed on this text: {0}")]
    Encode(String),
}

impl Error {
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn unsupported(path: &Path, found: impl Into<String>, supported: impl Into<String>) -> Self {
        Self::Unsupported { path: path.into(), found: found.into(), supported: supported.into() }
    }
}
