//! Internal to Forebay: state kept by token ids, on the device, in RAM and on disk.
//!
//! The cache holds pages of logs, and snapshots of the block that goes with them. A model without
//! a block resumes at any position, and one with a block where there is a snapshot.

mod cache;
mod folder;
mod record;
mod tiers;
mod transfer;
mod tree;

pub use cache::{Prefixes, Resumed, Usage};
pub use folder::{Folder, FolderError};
pub use transfer::{Incoming, Outgoing, PIECE, TransferError};
pub use tree::{Occasion, common_len};
