//! The threads that compute.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use forebay_device::Error;

use crate::{Isa, Threads};

/// Its clones take turns with the same threads, since two sets would spin against each other for the cores.
#[derive(Clone)]
pub struct Crew {
    pub(crate) isa: Isa,
    threads: Arc<Mutex<Threads>>,
}

impl Crew {
    /// Starts them. The thread that gives them work is one of the count.
    pub fn new(threads: usize, isa: Isa) -> Result<Self, Error> {
        Ok(Self { isa, threads: Arc::new(Mutex::new(Threads::new(threads).map_err(Error::Thread)?)) })
    }

    pub(crate) fn threads(&self) -> MutexGuard<'_, Threads> {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
