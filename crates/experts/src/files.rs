//! Reads from a checkpoint's files.

#[cfg_attr(unix, path = "files/unix.rs")]
#[cfg_attr(windows, path = "files/windows.rs")]
mod system;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_device::ALIGN;
use forebay_format::Extent;

/// Where weights come from.
pub trait Source: Send + Sync {
    /// Reads an extent into the start of a buffer, whose rest may be overwritten. The offset, the
    /// buffer's address and its length are multiples of [`ALIGN`].
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError>;

    /// Reads a short extent that lies anywhere, such as a row of a table.
    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError>;

    /// The same, if that needs no wait. Otherwise it may start the drive on the extent, so that the drive works on
    /// many at once, and the caller uses [`Source::read_small`] later.
    fn try_small(&self, _: Extent) -> Option<Vec<u8>> {
        None
    }

    /// The bytes of aligned reads so far. Small reads are not counted.
    fn bytes_read(&self) -> u64;
}

/// How large reads reach the drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Past the page cache, which would only hold second copies in memory that buys hits.
    Direct,
    /// Through the page cache, which makes the next start quick.
    Cached,
}

/// A file that could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The system reported a fault.
    #[error("cannot read {}: {cause}; check the file and its drive", path.display())]
    Failed {
        /// The file.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// The file shrank after its header was checked.
    #[error("{} was cut short while in use: it has {size} bytes, and {needed} are needed; restore it", path.display())]
    Short {
        /// The file.
        path: PathBuf,
        /// Its size now.
        size: u64,
        /// The end of the read.
        needed: u64,
    },
}

/// A checkpoint's open files.
pub struct Files {
    files: Vec<Handles>,
    fell_back: AtomicBool,
    bytes: AtomicU64,
}

struct Handles {
    path: PathBuf,
    cached: File,
    direct: Option<File>,
    /// Some file systems accept the flag, and refuse only the reads.
    refuses_direct: AtomicBool,
}

impl Handles {
    fn direct(&self) -> Option<&File> {
        self.direct.as_ref().filter(|_| !self.refuses_direct.load(Ordering::Relaxed))
    }
}

/// Reads at least `len` bytes. A direct read must ask for whole sectors, even at the file's end.
fn read_at_least(file: &File, offset: u64, len: usize, buffer: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match system::read_at(file, &mut buffer[done..], offset + done as u64) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Files {
    /// Opens the files that extents index.
    pub fn open(paths: &[PathBuf], access: Access) -> Result<Self, ReadError> {
        Self::open_with(paths, access, system::open_direct)
    }

    fn open_with(
        paths: &[PathBuf],
        access: Access,
        direct: fn(&Path) -> io::Result<File>,
    ) -> Result<Self, ReadError> {
        let mut files =
            Self { files: Vec::new(), fell_back: AtomicBool::new(false), bytes: AtomicU64::new(0) };
        for path in paths {
            let failed = |cause| ReadError::Failed { path: path.clone(), cause };
            // This comes first, since Windows then drops what reading the header left in its cache.
            let direct = match (access == Access::Direct).then(|| direct(path)).transpose() {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    files.announce_fallback(path);
                    None
                }
                result => result.map_err(failed)?,
            };
            let cached = system::open_cached(path).map_err(failed)?;
            if direct.is_some() {
                system::expect_random_reads(&cached);
            }
            files.files.push(Handles {
                path: path.clone(),
                cached,
                direct,
                refuses_direct: AtomicBool::new(false),
            });
        }
        Ok(files)
    }

    fn announce_fallback(&self, path: &Path) {
        if !self.fell_back.swap(true, Ordering::Relaxed) {
            log::warn!("{} allows no direct reads; using buffered reads, which are slower", path.display());
        }
    }

    fn conclude(&self, extent: Extent, result: io::Result<()>) -> Result<(), ReadError> {
        let Handles { path, cached, .. } = &self.files[extent.file];
        let needed = extent.offset + extent.len as u64;
        result.map_err(|cause| match cached.metadata() {
            Ok(now) if now.len() < needed => ReadError::Short { path: path.clone(), size: now.len(), needed },
            _ => ReadError::Failed { path: path.clone(), cause },
        })
    }

    fn read_cached(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        let (file, buffer) = (&self.files[extent.file].cached, &mut buffer[..extent.len]);
        self.conclude(extent, read_at_least(file, extent.offset, extent.len, buffer))
    }

    fn read_sectors(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        let handles = &self.files[extent.file];
        let Some(direct) = handles.direct() else { return self.read_cached(extent, buffer) };
        match read_at_least(direct, extent.offset, extent.len, buffer) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            result => return self.conclude(extent, result),
        }
        // A cut file gives the same error, so only a read that now succeeds proves a refusal.
        self.read_cached(extent, buffer)?;
        handles.refuses_direct.store(true, Ordering::Relaxed);
        self.announce_fallback(&handles.path);
        Ok(())
    }

    /// Reads the sectors around an extent, and returns the extent.
    fn read_widened(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        let before = (extent.offset % ALIGN as u64) as usize;
        let wide = Extent { offset: extent.offset - before as u64, len: before + extent.len, ..extent };
        let len = wide.len.next_multiple_of(ALIGN);
        let mut room = vec![0; len + ALIGN];
        let start = room.as_ptr().addr().wrapping_neg() % ALIGN;
        self.read_sectors(wide, &mut room[start..][..len])?;
        Ok(room[start + before..][..extent.len].to_vec())
    }
}

impl Source for Files {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        self.bytes.fetch_add(extent.len as u64, Ordering::Relaxed);
        self.read_sectors(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        if system::CACHE_SERIALISES && self.files[extent.file].direct().is_some() {
            return self.read_widened(extent);
        }
        let mut bytes = vec![0; extent.len];
        self.read_cached(extent, &mut bytes)?;
        Ok(bytes)
    }

    fn try_small(&self, extent: Extent) -> Option<Vec<u8>> {
        // In a hint, a length of 0 would mean the rest of the file.
        let mut bytes = vec![0; extent.len];
        (bytes.is_empty()
            || system::read_or_start(&self.files[extent.file].cached, &mut bytes, extent.offset))
        .then_some(bytes)
    }

    fn bytes_read(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use forebay_device::Pages;

    use super::*;

    /// Two sectors and a bit.
    fn sample() -> (tempfile::TempPath, Vec<u8>) {
        let bytes: Vec<_> = (0..2 * ALIGN + 100).map(|at| (at % 251) as u8).collect();
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, &bytes).unwrap();
        (path, bytes)
    }

    fn read_tail(files: &Files) -> Result<Vec<u8>, ReadError> {
        let mut buffer = Pages::new(2 * ALIGN).unwrap();
        files.read_aligned(Extent { file: 0, offset: ALIGN as u64, len: ALIGN + 100 }, &mut buffer)?;
        Ok(buffer[..ALIGN + 100].to_vec())
    }

    #[test]
    fn threads_read_any_extent_through_one_handle() {
        for access in [Access::Direct, Access::Cached] {
            let (path, bytes) = sample();
            let (files, bytes) = (&Files::open(&[path.to_path_buf()], access).unwrap(), &bytes);
            read_tail(files).unwrap();
            let refused = files.fell_back.load(Ordering::Relaxed);
            std::thread::scope(|scope| {
                for (at, len) in [(0, 1), (7, 0), (ALIGN - 1, 2), (ALIGN, ALIGN), (5, 2 * ALIGN + 95)] {
                    let extent = Extent { file: 0, offset: at as u64, len };
                    scope.spawn(move || {
                        for _ in 0..50 {
                            assert_eq!(files.read_small(extent).unwrap(), bytes[at..][..len]);
                            assert!(files.try_small(extent).is_none_or(|got| got == bytes[at..][..len]));
                            assert_eq!(files.read_widened(extent).unwrap(), bytes[at..][..len]);
                        }
                    });
                }
            });
            assert_eq!(files.fell_back.load(Ordering::Relaxed), refused, "a read was not aligned");
            assert_eq!(files.bytes_read(), ALIGN as u64 + 100);
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_refusal_at_open_or_at_the_first_read_falls_back() {
        let at_open: fn(&Path) -> _ = |_| Err(io::Error::from_raw_os_error(libc::EINVAL));
        // A namespace file opens, and answers every read with EINVAL.
        let at_read: fn(&Path) -> _ = |_| File::open("/proc/self/ns/uts");
        for direct in [at_open, at_read] {
            let (path, bytes) = sample();
            let files = Files::open_with(&[path.to_path_buf()], Access::Direct, direct).unwrap();
            assert_eq!(read_tail(&files).unwrap(), bytes[ALIGN..]);
            assert_eq!(read_tail(&files).unwrap(), bytes[ALIGN..]);
            assert!(files.fell_back.load(Ordering::Relaxed));
        }
    }

    #[test]
    fn a_file_that_shrinks_is_named_with_its_size() {
        for access in [Access::Direct, Access::Cached] {
            let (path, bytes) = sample();
            let files = Files::open(&[path.to_path_buf()], access).unwrap();
            assert_eq!(read_tail(&files).unwrap(), bytes[ALIGN..]);
            for size in [8291, 8192, 5000, 10] {
                File::options().write(true).open(&path).unwrap().set_len(size).unwrap();
                assert_eq!(files.try_small(Extent { file: 0, offset: size - 5, len: 6 }), None);
                let error = read_tail(&files).unwrap_err();
                assert!(
                    matches!(error, ReadError::Short { size: got, needed: 8292, .. } if got == size),
                    "{error}"
                );
            }
        }
    }
}
