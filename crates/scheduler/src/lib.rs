//! Internal to Forebay: continuous batching of many requests on one engine.
//!
//! Other threads put jobs in an [`Inbox`], and a [`Scheduler`] runs them on the engine's thread. It
//! knows token ids and logits, and no text.

mod figures;
mod handoff;
mod inbox;
mod job;
mod overview;
mod pace;
mod recent;
mod scheduler;
mod step;
mod task;

pub use forebay_engine::Tier;
pub use forebay_prefix::PIECE;
pub use handoff::{CHANNEL, Claim, Fetch, Handoff, Hold, TRANSFERS};
pub use inbox::Inbox;
pub use job::{Cut, Figure, Job, Queue, Refusal, Writer};
pub use overview::{Layer, Overview};
pub use scheduler::Scheduler;
