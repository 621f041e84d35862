//! What all APIs share: connections, guards, limits, streams and records.

mod body;
mod error;
mod exchange;
mod guard;
mod handoff;
mod json;
mod limits;
mod listen;
mod metrics;
mod page;
mod record;
mod replies;
mod routes;
mod sse;
mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

pub use error::Error;
pub use exchange::Exchange;
pub use handoff::Peer;
pub use limits::memory_bound;
pub use listen::serve;
pub use replies::Replies;
pub use sse::{Encoder, Events};

use crate::service::Service;

/// How the server treats its clients.
#[derive(Clone)]
pub struct Settings {
    /// What clients must present, if anything.
    pub api_key: Option<String>,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
    /// How long a client may take to send a request's head, and then again its body.
    pub receive: Duration,
    /// How long the requests under way may go on once the server is told to stop.
    pub drain: Duration,
    /// The workers that state may be fetched from.
    pub peers: Vec<Peer>,
    /// How long another worker may keep a hand-off waiting.
    pub peer_timeout: Duration,
    /// How long state is held for another worker, and the most that its transfer may take.
    pub hold: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_key: None,
            keep_alive: Duration::from_secs(5),
            receive: Duration::from_secs(30),
            drain: Duration::from_secs(20),
            peers: Vec::new(),
            peer_timeout: Duration::from_secs(10),
            hold: Duration::from_secs(300),
        }
    }
}

/// The state of one server.
pub struct App {
    service: Service,
    settings: Settings,
    guard: guard::Guard,
    bodies: body::Bodies,
    /// A permit for each byte of the replies that are being gathered.
    gathered: Arc<Semaphore>,
    metrics: metrics::Metrics,
    offers: handoff::Offers,
    under_way: AtomicUsize,
    stopping: AtomicBool,
    /// Becomes true when draining is over.
    closing: watch::Sender<bool>,
}

impl App {
    async fn closing(&self) {
        // The sender is in `self`, so the wait cannot fail.
        let _ = self.closing.subscribe().wait_for(|&closing| closing).await;
    }
}
