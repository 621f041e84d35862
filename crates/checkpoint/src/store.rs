//! Where a checkpoint's files are: on disk, or on a server.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::{Error, json};

/// Files that are not on this machine. Their paths only name them.
pub trait Remote {
    /// The size of each.
    fn sizes(&self) -> &HashMap<PathBuf, u64>;
    /// Reads one of those from its start. Of a file of weights, only the header is asked for.
    fn open(&self, path: &Path) -> Box<dyn Read + '_>;
}

#[derive(Clone, Copy)]
pub(crate) enum Store<'a> {
    Disk,
    Remote(&'a dyn Remote),
}

impl<'a> Store<'a> {
    /// A dangling link counts, so that an error names it.
    pub fn lists(self, path: &Path) -> bool {
        match self {
            Self::Disk => path.symlink_metadata().is_ok(),
            Self::Remote(remote) => remote.sizes().contains_key(path),
        }
    }

    /// Other faults than absence are left for opening the file to report.
    pub fn lacks(self, path: &Path) -> bool {
        match self {
            Self::Disk => matches!(path.try_exists(), Ok(false)),
            Self::Remote(_) => !self.lists(path),
        }
    }

    /// A file's size and its bytes.
    pub fn open(self, path: &Path) -> Result<(u64, Box<dyn Read + 'a>), Error> {
        if let Self::Remote(remote) = self {
            let size = remote.sizes().get(path).ok_or_else(|| Error::io(path)(ErrorKind::NotFound.into()))?;
            return Ok((*size, remote.open(path)));
        }
        // Checked before opening, which would block on a pipe.
        let stat = fs::metadata(path).map_err(Error::io(path))?;
        if !stat.is_file() {
            let reason = "weights must lie in a regular file".into();
            return Err(Error::UnsupportedFile { path: path.into(), reason });
        }
        Ok((stat.len(), Box::new(File::open(path).map_err(Error::io(path))?)))
    }

    pub fn json<T: DeserializeOwned>(self, path: &Path) -> Result<T, Error> {
        match self {
            Self::Disk => json::read(path),
            Self::Remote(_) => self.open(path).and_then(|(size, bytes)| json::parse(path, size, bytes)),
        }
    }
}
