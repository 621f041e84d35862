//! The folder that keeps records across restarts, one to a file, named by its key.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::record::Decoder;
use crate::tree::{Key, Label};

const WHOLE: &str = "state";
const PARTIAL: &str = "partial";

/// A folder that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot keep state in {}: {cause}; give --state-dir a folder that you can write to", path.display())]
pub struct FolderError {
    path: PathBuf,
    cause: io::Error,
}

/// Files of other names are never touched.
pub struct Folder {
    path: PathBuf,
    limit: u64,
    /// The sizes of the records in use.
    live: BTreeMap<Key, u64>,
    /// Records of other models or versions, and damaged ones. They count, and are the first to go.
    stale: BTreeMap<Key, (SystemTime, u64)>,
    bytes: u64,
}

/// The key and the last extension of one of our files.
fn parse(name: &str) -> Option<(Key, &str)> {
    let (stem, rest) = name.split_once('.')?;
    let mut key = Key::default();
    hex::decode_to_slice(stem, &mut key).ok()?;
    Some((key, rest))
}

impl Folder {
    /// Creates the folder if need be, on Unix for its owner alone, and deletes what a killed writer left.
    pub fn open(path: &Path, limit: u64) -> Result<Self, FolderError> {
        let mut folder =
            Self { path: path.into(), limit, live: BTreeMap::new(), stale: BTreeMap::new(), bytes: 0 };
        folder.scan().map_err(|cause| FolderError { path: path.into(), cause })?;
        Ok(folder)
    }

    fn scan(&mut self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        builder.mode(0o700);
        builder.recursive(true).create(&self.path)?;
        self.abandon(&Key::default());
        match self.create(&Key::default()) {
            Err(cause)
                if !matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                return Err(cause);
            }
            _ => {}
        }
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            let (name, metadata) = (file.file_name(), file.metadata());
            match (name.to_str().and_then(parse), metadata) {
                (Some((key, WHOLE)), Ok(metadata)) if metadata.is_file() => {
                    self.stale.insert(key, (metadata.modified()?, metadata.len()));
                    self.bytes += metadata.len();
                }
                (Some((_, rest)), _) if rest.ends_with(PARTIAL) => drop(fs::remove_file(file.path())),
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn file(&self, key: &Key) -> PathBuf {
        self.path.join(format!("{}.{WHOLE}", hex::encode(key)))
    }

    /// Servers may share a folder, so each has its own name for a file that it is writing.
    fn partial(&self, key: &Key) -> PathBuf {
        self.path.join(format!("{}.{}.{PARTIAL}", hex::encode(key), std::process::id()))
    }

    /// The records that are not in use and have a sound header, with their sizes. The oldest comes first.
    pub(crate) fn unclaimed(&self) -> Vec<(Label, u64)> {
        let mut files: Vec<_> = self.stale.iter().collect();
        files.sort_by_key(|(_, (modified, _))| *modified);
        files.into_iter().filter_map(|(key, &(_, size))| Some((self.read(key).ok()?.0, size))).collect()
    }

    pub(crate) fn claim(&mut self, key: &Key) {
        self.live.extend(self.stale.remove(key).map(|(_, size)| (*key, size)));
    }

    pub(crate) fn holds(&self, key: &Key) -> bool {
        self.live.contains_key(key)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.live.keys()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    /// Deletes stale records until `bytes` more fit, and says whether they do.
    pub(crate) fn clear_for(&mut self, bytes: u64) -> bool {
        while self.bytes + bytes > self.limit
            && let Some((&oldest, _)) = self.stale.iter().min_by_key(|(_, (modified, _))| *modified)
        {
            self.remove(&oldest);
        }
        self.bytes + bytes <= self.limit
    }

    pub(crate) fn read(&self, key: &Key) -> io::Result<(Label, Decoder<BufReader<File>>)> {
        let (label, decoder) = Decoder::new(BufReader::new(File::open(self.file(key))?))?;
        if label.key() != *key {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it holds other tokens than its name says",
            ));
        }
        Ok((label, decoder))
    }

    pub(crate) fn create(&self, key: &Key) -> io::Result<File> {
        let mut options = File::options();
        #[cfg(unix)]
        options.mode(0o600);
        options.write(true).create_new(true).open(self.partial(key))
    }

    /// Gives a written file its name. It is not synced: after a power cut, its checksum tells.
    pub(crate) fn commit(&mut self, key: &Key, size: u64) -> io::Result<()> {
        self.remove(key);
        fs::rename(self.partial(key), self.file(key))?;
        self.live.insert(*key, size);
        self.bytes += size;
        Ok(())
    }

    pub(crate) fn abandon(&self, key: &Key) {
        // It may never have been created. If it stays, the next start deletes it.
        let _ = fs::remove_file(self.partial(key));
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        if let Some(size) = self.live.remove(key).or(self.stale.remove(key).map(|(_, size)| size)) {
            self.bytes -= size;
            // Someone else may have deleted it.
            let _ = fs::remove_file(self.file(key));
        }
    }
}
