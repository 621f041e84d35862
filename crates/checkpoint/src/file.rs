//! Reading the front of a weight file without trusting the lengths in it.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use crate::Error;
use crate::store::Store;

/// Real headers reach about 15 MB, most of it a GGUF's vocabulary.
const MAX_HEADER_BYTES: u64 = 128 << 20;

/// A position in a file's header.
pub(crate) struct Cursor<'a> {
    pub path: &'a Path,
    pub size: u64,
    pub position: u64,
    reader: BufReader<Box<dyn Read + 'a>>,
}

pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<(), Error> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::LfsPointer { path: path.into() });
    }
    Ok(())
}

impl<'a> Cursor<'a> {
    pub fn open(store: Store<'a>, path: &'a Path) -> Result<Self, Error> {
        let (size, bytes) = store.open(path)?;
        let mut reader = BufReader::with_capacity(64 << 10, bytes);
        refuse_lfs_pointer(path, reader.fill_buf().map_err(Error::io(path))?)?;
        Ok(Self { path, size, position: 0, reader })
    }

    /// Checks that `len` more bytes of header can follow.
    pub fn expect(&self, len: u64) -> Result<(), Error> {
        let end = self.position.saturating_add(len);
        self.limit(end, MAX_HEADER_BYTES, "bytes of header")?;
        self.reaches(end)
    }

    pub fn reaches(&self, end: u64) -> Result<(), Error> {
        if end > self.size {
            return Err(Error::CutShort { path: self.path.into(), expected: end, actual: self.size });
        }
        Ok(())
    }

    pub fn limit(&self, count: u64, limit: u64, what: &'static str) -> Result<(), Error> {
        if count > limit {
            return Err(Error::Limit { path: self.path.into(), what, limit });
        }
        Ok(())
    }

    pub fn damaged(&self, fault: impl Into<String>) -> Error {
        Error::damaged(self.path, fault)
    }

    pub fn bytes(&mut self, len: u64) -> Result<Vec<u8>, Error> {
        self.expect(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.expect(N as u64)?;
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Error> {
        self.array().map(u64::from_le_bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.position += bytes.len() as u64;
        self.reader.read_exact(bytes).map_err(Error::io(self.path))
    }
}
