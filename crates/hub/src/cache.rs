//! One repository's part of the Hugging Face cache.
//!
//! `blobs/HASH` holds contents, `snapshots/COMMIT/PATH` links to them, `trees/COMMIT.json` lists a
//! commit's files, and `refs/main` names a commit.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use forebay_checkpoint::layout::{INDEX, Index};
use forebay_checkpoint::read_json;

use crate::listing::{Listing, is_commit};
use crate::select::{TOKENIZER, select};
use crate::{Error, Name};

pub(crate) struct Cache {
    pub root: PathBuf,
    folder: PathBuf,
    locks: PathBuf,
}

/// The size of a file, through any links.
pub(crate) fn size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|stat| stat.len())
}

pub(crate) fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::io(parent)))
}

impl Cache {
    pub fn new(root: &Path, name: &Name) -> Self {
        let folder = format!("models--{}", name.repository.replace('/', "--"));
        Self { root: root.into(), folder: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn partial(&self, hash: &str) -> PathBuf {
        self.blob(hash).with_extension("incomplete")
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(commit).with_extension("json")
    }

    /// Finds a complete model without the network, and without writing.
    pub fn find(&self, name: &Name) -> Result<PathBuf, Error> {
        let refs = self.folder.join("refs");
        let read_ref = |name: &str| Some(fs::read_to_string(refs.join(name)).ok()?.trim().to_owned());
        let main = read_ref("main").filter(|commit| is_commit(commit));
        let error = match main.as_ref().map(|commit| self.find_in(commit, name)) {
            Some(Ok(path)) => return Ok(path),
            Some(Err(error)) => error,
            None => self.lacks(name.to_string()),
        };

        // `refs/main` moves on when any one file of a newer commit is fetched, such as another quant.
        let named: Vec<_> = files_under(&refs).iter().filter_map(|name| read_ref(name)).collect();
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let mut others: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        others.retain(|commit| is_commit(commit) && !named.contains(commit));
        others.sort_by_cached_key(|commit| {
            Reverse(self.snapshot(commit).metadata().and_then(|s| s.modified()).ok())
        });
        let (commit, path) =
            others.iter().find_map(|c| Some((c, self.find_in(c, name).ok()?))).ok_or(error)?;
        if main.is_some() {
            log::warn!(
                "using revision {commit} of {name}, since the cache has no complete copy of the latest"
            );
        }
        Ok(path)
    }

    fn find_in(&self, commit: &str, name: &Name) -> Result<PathBuf, Error> {
        let snapshot = self.snapshot(commit);
        let listing = read_json(&self.tree(commit)).ok().and_then(Listing::parse);
        let require = |file: &str| {
            let path = snapshot.join(file);
            let listed = listing.as_ref().and_then(|listing| listing.files.get(file));
            match size(&path) {
                Some(size) if listed.is_none_or(|entry| entry.size == size) => Ok(path),
                _ => Err(self.lacks(format!("a complete {file} of {name}"))),
            }
        };
        let index = || Ok(Index::read(&require(INDEX)?)?);
        let selection = match &listing {
            Some(listing) => select(name, listing.paths(), index)?,
            // Older clients keep no listing, so all that is known is what they fetched.
            None => {
                let fetched = files_under(&snapshot);
                let paths = fetched.iter().map(String::as_str).chain(TOKENIZER);
                select(name, paths, index).map_err(|_| self.lacks(format!("a complete {name}")))?
            }
        };
        selection.files.iter().try_for_each(|file| require(file).map(drop))?;
        Ok(selection.path_in(snapshot))
    }

    fn lacks(&self, what: String) -> Error {
        Error::NotCached { cache: self.root.clone(), what }
    }

    pub fn save_listing(&self, commit: &str, listing: &Listing) -> Result<(), Error> {
        let path = self.tree(commit);
        let json = serde_json::to_vec(listing).map_err(|cause| Error::io(&path)(cause.into()))?;
        self.replace(&path, &json)
    }

    pub fn set_main(&self, commit: &str) -> Result<(), Error> {
        self.replace(&self.folder.join("refs/main"), commit.as_bytes())
    }

    /// Readers see the old contents or the new.
    fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        let _lock = self.lock("forebay", || {})?;
        let temporary = self.partial("forebay");
        create_parent(&temporary)?;
        create_parent(path)?;
        fs::write(&temporary, contents).and_then(|()| fs::rename(&temporary, path)).map_err(Error::io(path))
    }

    /// Takes the lock that the Python client takes for the same blob, until the file is dropped.
    pub fn lock(&self, hash: &str, waiting: impl FnOnce()) -> Result<File, Error> {
        let path = self.locks.join(hash).with_extension("lock");
        create_parent(&path)?;
        let file = File::create(&path).map_err(Error::io(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::Error(cause)) => Err(Error::Io { path, cause }),
            Err(TryLockError::WouldBlock) => {
                waiting();
                file.lock().map(|()| file).map_err(Error::io(&path))
            }
        }
    }

    /// Puts a blob into a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, file: &str, hash: &str) -> Result<(), Error> {
        let path = self.snapshot(commit).join(file);
        create_parent(&path)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        let target: PathBuf = file.split('/').map(|_| "..").chain(["..", "blobs", hash]).collect();
        // Wine reports success without making the link.
        if symlink(target, &path).is_ok() && path.exists() {
            return Ok(());
        }
        // Without links, as on exFAT or for most users of Windows, the Python client moves the blob too.
        fs::rename(self.blob(hash), &path).map_err(Error::io(&path))
    }
}

/// Relative paths with forward slashes. Links are listed and not followed.
fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}
