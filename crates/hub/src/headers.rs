//! Reading a model's headers by ranges. They stay in memory, so nothing can pass for a whole file.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_checkpoint::layout::{GgufName, INDEX, Index, stays_inside};
use forebay_checkpoint::{Checkpoint, Error as Fault, Remote};

use crate::client::{CONNECTIONS, Client};
use crate::listing::Listing;
use crate::select::Selection;
use crate::{Error, Name};

/// All of most headers. The first part of a GGUF also holds a vocabulary, of some megabytes.
const FIRST_BYTES: u64 = 64 << 10;
const SECOND_BYTES: u64 = 2 << 20;
/// A longer header of safetensors waits its turn, so that damaged ones are not all fetched.
const EAGER_BYTES: u64 = 16 << 20;
/// For all files together. The largest real models need about 70 MB.
pub(crate) const MAX_BYTES: u64 = 512 << 20;

pub(crate) struct Headers<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    /// What messages put before a file's name.
    folder: &'a Path,
    files: HashMap<PathBuf, Front<'a>>,
    asked: AtomicU64,
}

/// The bytes that have arrived, from the start of a file.
struct Front<'a> {
    file: &'a str,
    size: u64,
    bytes: Mutex<Vec<u8>>,
}

/// The files that a download would bring.
struct Selected<'a> {
    headers: &'a Headers<'a>,
    sizes: HashMap<PathBuf, u64>,
}

struct Reader<'a> {
    headers: &'a Headers<'a>,
    front: &'a Front<'a>,
    position: usize,
}

impl<'a> Headers<'a> {
    pub fn new(client: &'a Client<'a>, name: &'a Name, commit: &'a str, listing: &'a Listing) -> Self {
        let folder = Path::new(&name.repository);
        let files = listing.files.iter().filter(|(file, _)| stays_inside(file));
        let files = files.map(|(file, entry)| {
            (folder.join(file), Front { file, size: entry.size, bytes: Mutex::default() })
        });
        Self { client, commit, folder, files: files.collect(), asked: AtomicU64::new(0) }
    }

    /// The listing must have one.
    pub fn index(&self) -> Result<Index, Error> {
        let path = self.folder.join(INDEX);
        Index::parse(&path, self.files[&path].size, self.reader(&path)).map_err(|fault| self.explain(fault))
    }

    pub fn checkpoint(&self, selection: &Selection) -> Result<Checkpoint, Error> {
        let paths: Vec<_> = selection.files.iter().map(|file| self.folder.join(file)).collect();
        self.prefetch(paths.iter().map(|path| &self.files[path]).filter(|front| front.holds_weights()))?;
        let sizes = paths.iter().map(|path| (path.clone(), self.files[path].size)).collect();
        let remote = Selected { headers: self, sizes };
        Checkpoint::remote(&selection.path_in(self.folder.into()), &remote)
            .map_err(|fault| self.explain(fault))
    }

    fn reader(&self, path: &Path) -> Reader<'_> {
        Reader { headers: self, front: &self.files[path], position: 0 }
    }

    /// The parser takes one file after another, and a model can have hundreds.
    fn prefetch<'f>(&self, fronts: impl Iterator<Item = &'f Front<'f>> + Send) -> Result<(), Error> {
        let queue = Mutex::new(fronts);
        let next = || queue.lock().unwrap().next();
        let work = || {
            let result = std::iter::from_fn(next).try_for_each(|front| self.begin(front));
            // After a failure the other threads find nothing more to do.
            std::iter::from_fn(next).for_each(drop);
            result
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..CONNECTIONS).map(|_| scope.spawn(work)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    }

    fn begin(&self, front: &Front) -> Result<(), Error> {
        let bytes = &mut *front.bytes.lock().unwrap();
        self.extend(front, bytes, FIRST_BYTES)?;
        match bytes.first_chunk().map(|len| u64::from_le_bytes(*len)) {
            Some(len @ ..=EAGER_BYTES) if !is_gguf(front.file) => self.extend(front, bytes, 8 + len),
            _ => Ok(()),
        }
    }

    fn extend(&self, front: &Front, bytes: &mut Vec<u8>, end: u64) -> Result<(), Error> {
        let end = end.min(front.size);
        let more = end.saturating_sub(bytes.len() as u64);
        if self.asked.fetch_add(more, Ordering::Relaxed) + more > MAX_BYTES {
            return Err(Error::HugeHeaders { repository: self.folder.display().to_string() });
        }
        self.client.front(self.commit, front.file, front.size, bytes, end)
    }

    /// The remedies for a file on disk are not those for one on a server.
    fn explain(&self, fault: Fault) -> Error {
        let (path, fault) = match fault {
            Fault::Io { path, cause } => {
                return cause.downcast().unwrap_or_else(|cause| Fault::Io { path, cause }.into());
            }
            Fault::Damaged { path, fault } => (path, fault),
            Fault::LfsPointer { path } => (path, "it is a Git LFS pointer".into()),
            Fault::CutShort { path, expected, actual } => {
                (path, format!("it has {actual} bytes, but its header calls for at least {expected}"))
            }
            other => return other.into(),
        };
        Error::Damaged { path, fault }
    }
}

fn is_gguf(file: &str) -> bool {
    GgufName::parse(file).is_some()
}

impl Front<'_> {
    fn holds_weights(&self) -> bool {
        self.file.ends_with(".safetensors") || is_gguf(self.file)
    }
}

impl Remote for Selected<'_> {
    fn sizes(&self) -> &HashMap<PathBuf, u64> {
        &self.sizes
    }

    fn open(&self, path: &Path) -> Box<dyn Read + '_> {
        Box::new(self.headers.reader(path))
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = &mut *self.front.bytes.lock().unwrap();
        if self.position == bytes.len() {
            // Doubling also bounds what a server that ignores ranges sends twice.
            let doubled = SECOND_BYTES.max(2 * bytes.len() as u64);
            let end = if self.front.file.ends_with(".json") { self.front.size } else { doubled };
            self.headers.extend(self.front, bytes, end).map_err(io::Error::other)?;
        }
        let len = (&bytes[self.position..]).read(buffer)?;
        self.position += len;
        Ok(len)
    }
}
