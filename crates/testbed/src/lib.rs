//! Internal to Forebay: seeded checkpoints for tests.
//!
//! A [`Case`] is a tiny model with random weights in a published layout, and the logits that
//! transformers computes from it. To add one, declare its tensors in `models`, list it in `case.rs`,
//! and run `scripts/reference_logits.py NAME`. Each can also be written at its published width, for timing.

// `json!` recurses once for each token of a config.
#![recursion_limit = "256"]

mod bytes;
mod case;
mod layouts;
mod models;
mod random;
mod rng;
mod size;
mod tensors;
mod vocabulary;

use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

pub use case::Case;
pub use random::{random_factor, random_matrix};
pub use size::RealWidth;

/// Damages a checkpoint's file in place.
pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    let mut file = std::fs::File::options().write(true).open(path).unwrap();
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes)).unwrap();
}

/// A path in the test data that lies beside the checkout. Only ignored tests use it.
///
/// # Panics
/// If it is missing.
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}
