//! Internal to Forebay: seeded checkpoints for tests.

mod random;
mod rng;

use std::path::{Path, PathBuf};

pub use random::random_matrix;

/// A path in the test data that lies beside the checkout. Only ignored tests use it.
///
/// # Panics
/// If it is missing.
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path);
    assert!(path.exists(), "{} is missing", path.display());
    path
}
