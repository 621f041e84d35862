//! The process on Linux and macOS: signals and standard streams.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

pub fn start(main: fn() -> ExitCode) -> ExitCode {
    main()
}

pub fn catch_interrupt(requested: &'static Arc<AtomicBool>) -> io::Result<()> {
    flag::register_conditional_shutdown(SIGINT, 130, requested.clone())?;
    flag::register(SIGINT, requested.clone()).map(drop)
}

/// Also makes a file that passes the size limit only a failed write.
pub fn catch_termination(requested: &'static Arc<AtomicBool>) -> io::Result<()> {
    flag::register(SIGTERM, requested.clone())?;
    flag::register(SIGXFSZ, Arc::default()).map(drop)
}

pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
