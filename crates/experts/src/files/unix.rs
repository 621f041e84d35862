//! Positional and direct reads on Linux and macOS.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Whether a file that is read through the page cache serves its direct reads one at a time.
pub const CACHE_SERIALISES: bool = false;

pub fn open_cached(path: &Path) -> io::Result<File> {
    File::open(path)
}

#[cfg(target_os = "linux")]
pub fn open_direct(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}

#[cfg(target_os = "macos")]
pub fn open_direct(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    // SAFETY: the descriptor is open.
    let refused = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_NOCACHE, 1) } == -1;
    if refused { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(file) }
}

/// Stops the kernel from reading ahead of each row of a table.
pub fn expect_random_reads(file: &File) {
    // SAFETY: the descriptor is open. The call is a hint, so its failure does no harm.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_RANDOM);
        #[cfg(target_os = "macos")]
        libc::fcntl(file.as_raw_fd(), libc::F_RDAHEAD, 0);
    }
}

/// Fills the buffer if the page cache has all of it, and otherwise starts reading into that cache. Hinting at
/// cached rows too makes many threads contend in the kernel.
#[cfg(target_os = "linux")]
pub fn read_or_start(file: &File, buffer: &mut [u8], offset: u64) -> bool {
    let (file, len) = (file.as_raw_fd(), buffer.len());
    let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: len };
    // SAFETY: the descriptor is open, and the vector is the buffer. The read that follows reports any fault.
    unsafe {
        let filled = libc::preadv2(file, &vector, 1, offset as _, libc::RWF_NOWAIT) == len as isize;
        if !filled {
            libc::posix_fadvise(file, offset as _, len as _, libc::POSIX_FADV_WILLNEED);
        }
        filled
    }
}

/// Starts reading into the page cache, and never fills the buffer.
#[cfg(target_os = "macos")]
pub fn read_or_start(file: &File, buffer: &mut [u8], offset: u64) -> bool {
    let range = libc::radvisory { ra_offset: offset as _, ra_count: buffer.len() as _ };
    // SAFETY: the descriptor is open. The call is a hint, so its failure does no harm.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_RDADVISE, &range) };
    false
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(buffer, offset)
}
