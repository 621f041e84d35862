//! Ctrl-C. The first asks the work to stop; a second, before that is cleared, ends the process.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

use super::Failure;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<(), Failure> {
    signal_hook::flag::register_conditional_shutdown(SIGINT, 130, REQUESTED.clone())
        .and_then(|_| signal_hook::flag::register(SIGINT, REQUESTED.clone()))
        .map(drop)
        .map_err(|cause| Failure::Input(format!("cannot catch Ctrl-C: {cause}")))
}

/// For a server, SIGTERM asks the same, and a file that passes the size limit is only a failed write.
pub fn catch_termination() -> Result<(), Failure> {
    signal_hook::flag::register(SIGTERM, REQUESTED.clone())
        .and_then(|_| signal_hook::flag::register(SIGXFSZ, Arc::default()))
        .map(drop)
        .map_err(|cause| Failure::Input(format!("cannot catch SIGTERM: {cause}")))
}

pub fn check() -> ControlFlow<()> {
    if REQUESTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub fn clear() {
    REQUESTED.store(false, Ordering::Relaxed);
}
