//! Programs from checkpoints, and errors from those that are inconsistent.

mod errors;
mod gguf;
mod hollow;
mod oracle;
mod programs;
mod releases;
