//! Ctrl-C. The first asks the work to stop; a second, before that is cleared, ends the process.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::SIGINT;

use super::Failure;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<(), Failure> {
    signal_hook::flag::register_conditional_shutdown(SIGINT, 130, REQUESTED.clone())
        .and_then(|_| signal_hook::flag::register(SIGINT, REQUESTED.clone()))
        .map(drop)
        .map_err(|cause| Failure::Input(format!("cannot catch Ctrl-C: {cause}")))
}

pub fn check() -> ControlFlow<()> {
    if REQUESTED.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub fn clear() {
    REQUESTED.store(false, Ordering::Relaxed);
}
