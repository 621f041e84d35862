//! A prompt's state, handed from the engine that computed it to one that writes the reply.
//!
//! Other threads carry the pieces. They meet the scheduler in bounded channels, and then [stir](crate::Queue::stir) it.

mod arrivals;
mod holds;

use std::sync::Arc;
use std::time::Duration;

use forebay_prefix::PIECE;
use tokio::sync::{mpsc, oneshot};

pub(crate) use arrivals::{Arrival, Arrivals};
pub(crate) use holds::Holds;

/// The pieces that a channel should hold.
pub const CHANNEL: usize = 4;

/// The states that may be on their way in each direction. The scheduler bounds those that arrive.
pub const TRANSFERS: usize = 8;

/// A job's part in a hand-off. The state is that of all but the last token of the prompt.
pub enum Handoff {
    /// Computes the state and keeps it. The reply has no token.
    Hold(Hold),
    /// Takes the state from elsewhere, or failing that, computes it.
    Fetch(Fetch),
}

/// The terms on which state is kept.
pub struct Hold {
    /// Dropping the sender frees the state.
    pub claim: oneshot::Receiver<Claim>,
    /// How long it waits for the claim, and then again for the last piece to be taken.
    pub lifetime: Duration,
    /// How long it may lie untouched while another prompt waits for its room.
    pub grace: Duration,
    /// Shared by the prompts of one request. None of their states can be claimed until all are computed.
    pub request: Arc<()>,
}

/// Asks for state that is kept.
pub struct Claim {
    /// The first pages, which the receiver has.
    pub skipped: usize,
    /// It is dropped after the last piece, or when the state is given up.
    pub pieces: mpsc::Sender<Vec<u8>>,
}

/// Where state comes from.
pub struct Fetch {
    /// For the log.
    pub peer: String,
    /// Says to begin, and with how many pages left out. It is dropped if the state is not needed.
    pub begin: oneshot::Sender<usize>,
    /// They end with the reason why no more will come.
    pub pieces: mpsc::Receiver<Result<Vec<u8>, String>>,
}

pub(crate) fn memory_bound(context: usize) -> usize {
    // Beside a channel's pieces, one is being filled and one emptied.
    let pieces = 2 * TRANSFERS * (CHANNEL + 2) * PIECE;
    // The labels of records hold the tokens, and a quarter as much besides.
    let tokens = Holds::most_tokens(context) + 2 * TRANSFERS * context;
    pieces + tokens * (size_of::<u32>() + 1)
}
