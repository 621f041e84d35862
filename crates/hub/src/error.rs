//! Why a model cannot be fetched.

use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

/// Why a model cannot be fetched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages describe the variants and their fields")]
pub enum Error {
    #[error(
        "{repository} was not found at {endpoint} (HTTP {status}); check the spelling, and if it is private, \
         set HF_TOKEN to a token that may read it"
    )]
    NotFound { repository: String, endpoint: String, status: u16 },
    #[error(
        "{repository} is gated; accept its terms at {endpoint}/{repository}, and set HF_TOKEN to a token of \
         that account"
    )]
    Gated { repository: String, endpoint: String },
    #[error("{endpoint} rejected the token (HTTP 401); correct or remove HF_TOKEN or the saved token")]
    BadToken { endpoint: String },
    #[error("{endpoint} answered HTTP {status} for {what}{detail}; {}", advice(*status))]
    Status { endpoint: String, what: String, status: u16, detail: String },
    #[error(
        "cannot fetch {what} from {endpoint}: {cause}; check the connection, any proxy and the system's \
         certificates (or SSL_CERT_FILE), then run again to resume"
    )]
    Network { endpoint: String, what: String, cause: String },
    #[error("{endpoint} sent an unusable answer for {what}: {fault}")]
    Answer { endpoint: String, what: String, fault: String },
    #[error("{file} arrived with the hash {actual}, not {expected}, and was discarded; run again to retry")]
    Corrupt { file: String, expected: String, actual: String },
    #[error(
        "the download needs {} more in {cache}, but {} are free; make room, or set HF_HUB_CACHE to a folder \
         on another disk",
        ByteSize(*needed),
        ByteSize(*free)
    )]
    DiskSpace { cache: PathBuf, needed: u64, free: u64 },
    #[error("cannot use {path}: {cause}; mend that, or set HF_HUB_CACHE to another folder")]
    Io { path: PathBuf, cause: io::Error },
    #[error("HF_HUB_OFFLINE is set, and {cache} lacks {what}; unset it to download the model")]
    NotCached { cache: PathBuf, what: String },
    #[error("{repository} has neither safetensors with a config.json nor GGUF files")]
    NoModel { repository: String },
    #[error("{repository} has no GGUF files; leave out `:{quant}` to use its safetensors")]
    NoGguf { repository: String, quant: String },
    #[error("{repository} {problem}; write {repository}:QUANT with one of {}", choices.join(", "))]
    Choose { repository: String, problem: String, choices: Vec<String> },
    #[error("{repository} is incomplete: it lacks {file:?}; use another release of the model")]
    Incomplete { repository: String, file: String },
    #[error("the published {path} is damaged: {fault}; use another release of the model")]
    Damaged { path: PathBuf, fault: String },
    #[error(
        "{repository} is damaged or beyond Forebay's limits: its headers come to more than {}",
        ByteSize(crate::headers::MAX_BYTES)
    )]
    HugeHeaders { repository: String },
    #[error(transparent)]
    Checkpoint(#[from] forebay_checkpoint::Error),
}

fn advice(status: u16) -> &'static str {
    match status {
        401 | 403 => "set HF_TOKEN to a token that may read it, or ask whoever runs the server or proxy",
        404 => "it was removed, or this server does not carry it",
        429 => "too many requests came from this address, so wait a few minutes, or set HF_TOKEN",
        _ => "try again later",
    }
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Network { .. } | Self::Status { status: 408 | 429 | 500.., .. })
    }
}
