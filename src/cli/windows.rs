//! The process on Windows: its stack, its console and the standard streams.

use std::fs::File;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use windows_sys::Win32::Foundation::{FALSE, TRUE};
use windows_sys::Win32::System::Console::{
    CTRL_BREAK_EVENT, CTRL_C_EVENT, CTRL_CLOSE_EVENT, CTRL_SHUTDOWN_EVENT, ENABLE_PROCESSED_OUTPUT,
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleMode, SetConsoleCtrlHandler, SetConsoleMode,
};
use windows_sys::Win32::System::LibraryLoader::SetDllDirectoryW;
use windows_sys::core::{BOOL, w};

/// What a main thread has on Linux. Here it may have only 1 MiB.
const STACK: usize = 8 << 20;

static INTERRUPT: OnceLock<&AtomicBool> = OnceLock::new();
static TERMINATION: OnceLock<&AtomicBool> = OnceLock::new();

pub fn start(main: fn() -> ExitCode) -> ExitCode {
    let (stderr, mut mode) = (io::stderr().as_raw_handle(), 0);
    // SAFETY: the string ends in a zero, and a handle that is no console's is refused.
    unsafe {
        // Otherwise a missing GPU driver would be looked for in the current folder, among downloads.
        SetDllDirectoryW(w!(""));
        if GetConsoleMode(stderr, &mut mode) != FALSE {
            SetConsoleMode(stderr, mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
        }
    }
    let thread = thread::Builder::new().name("main".into()).stack_size(STACK).spawn(main);
    thread.expect("a thread can be started").join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Windows calls this on a new thread, and ends the process if it returns false.
extern "system" fn handle(event: u32) -> BOOL {
    match (event, INTERRUPT.get(), TERMINATION.get()) {
        (CTRL_C_EVENT, Some(requested), _) => {
            if requested.swap(true, Ordering::Relaxed) {
                std::process::exit(130);
            }
            TRUE
        }
        (CTRL_BREAK_EVENT, _, Some(requested)) => {
            requested.store(true, Ordering::Relaxed);
            TRUE
        }
        (CTRL_CLOSE_EVENT | CTRL_SHUTDOWN_EVENT, _, Some(requested)) => {
            requested.store(true, Ordering::Relaxed);
            // Any return would end the process at once. This leaves it the few seconds that Windows allows.
            loop {
                thread::park();
            }
        }
        _ => FALSE,
    }
}

fn catch(events: &OnceLock<&AtomicBool>, requested: &'static AtomicBool) -> io::Result<()> {
    // SAFETY: the handler uses only statics.
    if events.set(requested).is_ok() && unsafe { SetConsoleCtrlHandler(Some(handle), TRUE) } == FALSE {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

pub fn catch_interrupt(requested: &'static Arc<AtomicBool>) -> io::Result<()> {
    catch(&INTERRUPT, requested)
}

/// Ctrl-Break, a closed console and a shutdown stand for SIGTERM.
pub fn catch_termination(requested: &'static Arc<AtomicBool>) -> io::Result<()> {
    catch(&TERMINATION, requested)
}

pub fn duplicate(stream: impl AsHandle) -> io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}
