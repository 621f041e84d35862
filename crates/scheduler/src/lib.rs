//! Internal to Forebay: continuous batching of many requests on one engine.

mod job;

pub use job::{Cut, Figure, Job, Queue, Refusal, Writer};
