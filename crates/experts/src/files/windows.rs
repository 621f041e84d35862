//! Positional and direct reads on Windows.
//!
//! Handles are overlapped, since an ordinary one serves one read at a time, whatever the offsets.
//! The standard library's reads must not be used on them.

use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::path::Path;
use std::ptr::{null, null_mut};

use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_IO_PENDING, FALSE, GetLastError, TRUE};
use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_NO_BUFFERING, FILE_FLAG_OVERLAPPED, ReadFile};
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED, OVERLAPPED_0_0};
use windows_sys::Win32::System::Threading::CreateEventW;

/// Whether a file that is read through the page cache serves its direct reads one at a time. Here
/// each then locks the file to flush that cache.
pub const CACHE_SERIALISES: bool = true;

/// Whole sectors that a 32-bit length can count.
const LONGEST_READ: usize = 1 << 30;

pub fn open_cached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_OVERLAPPED).open(path)
}

pub fn open_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING).open(path)
}

/// Rows are read directly, so nothing reads ahead of them.
pub fn expect_random_reads(_: &File) {}

/// Does neither, since Windows takes no hint for a file that is not mapped.
pub fn read_or_start(_: &File, _: &mut [u8], _: u64) -> bool {
    false
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    // Each read has its own event, since the file's is set by whichever read ends first.
    // SAFETY: the handle is new, or null.
    let event = unsafe { HandleOrNull::from_raw_handle(CreateEventW(null(), TRUE, FALSE, null())) };
    let event = OwnedHandle::try_from(event).map_err(|_| io::Error::last_os_error())?;
    let mut request = OVERLAPPED { hEvent: event.as_raw_handle(), ..Default::default() };
    request.Anonymous.Anonymous = OVERLAPPED_0_0 { Offset: offset as u32, OffsetHigh: (offset >> 32) as u32 };
    let (handle, request) = (file.as_raw_handle(), &raw mut request);
    let (len, mut count) = (buffer.len().min(LONGEST_READ) as u32, 0);
    // SAFETY: the buffer, the request and the event outlive the read, which is waited for.
    let succeeded = unsafe {
        let started = ReadFile(handle, buffer.as_mut_ptr(), len, null_mut(), request) != FALSE
            || GetLastError() == ERROR_IO_PENDING;
        started && GetOverlappedResult(handle, request, &mut count, TRUE) != FALSE
    };
    match (succeeded, io::Error::last_os_error()) {
        (true, _) => Ok(count as usize),
        (_, error) if error.raw_os_error() == Some(ERROR_HANDLE_EOF as i32) => Ok(0),
        (_, error) => Err(error),
    }
}
