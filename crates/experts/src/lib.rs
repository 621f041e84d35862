//! Internal to Forebay: the expert caches, and the reads and uploads that fill them.

mod cache;
mod census;
mod fetch;
mod files;
mod reader;
mod vram;

pub use cache::{Cache, Counts};
pub use census::{Census, Tier};
pub use fetch::{Fetch, Wave};
pub use files::{Access, Files, ReadError, Source};
pub use reader::Reader;
pub use vram::{Fault, Traffic, Vram, VramSettings};
