//! The threads that compute.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use forebay_device::Error;

use crate::{Isa, Threads};

/// Its clones take turns with the same threads, since two sets would spin against each other for the cores.
#[derive(Clone)]
pub struct Crew {
    pub(crate) isa: Isa,
    threads: Arc<Mutex<Threads>>,
    /// Held by one who waits for them, so that their holder cannot take them again first.
    turn: Arc<Mutex<()>>,
}

impl Crew {
    /// Starts them. The thread that gives them work is one of the count.
    pub fn new(threads: usize, isa: Isa) -> Result<Self, Error> {
        let threads = Arc::new(Mutex::new(Threads::new(threads).map_err(Error::Thread)?));
        Ok(Self { isa, threads, turn: Arc::default() })
    }

    pub(crate) fn threads(&self) -> MutexGuard<'_, Threads> {
        let _turn = self.turn.lock();
        self.threads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
