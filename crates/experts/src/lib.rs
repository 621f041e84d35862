//! Internal to Forebay: the expert cache and the reads that fill it.

mod cache;
mod fetch;
mod files;
mod reader;

pub use cache::{Cache, Counts};
pub use fetch::{Fetch, Wave};
pub use files::{Access, Files, ReadError, Source};
pub use reader::Reader;
