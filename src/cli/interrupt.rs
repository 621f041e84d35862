//! Ctrl-C. The first asks the work to stop; a second, before that is cleared, ends the process.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use super::{Failure, system};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<(), Failure> {
    system::catch_interrupt(&REQUESTED)
        .map_err(|cause| Failure::Input(format!("cannot catch Ctrl-C: {cause}")))
}

/// For a server, SIGTERM asks the same.
pub fn catch_termination() -> Result<(), Failure> {
    system::catch_termination(&REQUESTED)
        .map_err(|cause| Failure::Input(format!("cannot catch SIGTERM: {cause}")))
}

pub fn check() -> ControlFlow<()> {
    if REQUESTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub fn clear() {
    REQUESTED.store(false, Ordering::Relaxed);
}
