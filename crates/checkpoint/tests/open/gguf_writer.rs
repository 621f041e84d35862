//! A GGUF writer that checks nothing.

use std::path::Path;

use forebay_checkpoint::{Checkpoint, Error, Metadata};
use serde_json::{Map, Value};

pub const U32: u32 = 4;
pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

#[derive(Clone)]
pub struct Gguf {
    pub version: u32,
    pub alignment: usize,
    pub keys: Vec<Vec<u8>>,
    pub entries: Vec<Vec<u8>>,
    pub data: Vec<u8>,
}

pub fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

pub fn array(kind: u32, count: u64, items: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), items].concat()
}

pub fn keys(checkpoint: &Checkpoint) -> &Map<String, Value> {
    let Metadata::Gguf(keys) = checkpoint.metadata() else { panic!("not read as GGUF") };
    keys
}

impl Gguf {
    pub fn new() -> Self {
        Self { version: 3, alignment: 32, keys: Vec::new(), entries: Vec::new(), data: Vec::new() }
    }

    pub fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&string(key)[..], &kind.to_le_bytes(), value].concat());
        self
    }

    /// `dimensions` are in the file's order, innermost first.
    pub fn entry(mut self, name: &str, dimensions: &[u64], kind: u32, offset: u64) -> Self {
        let mut entry = string(name);
        entry.extend((dimensions.len() as u32).to_le_bytes());
        entry.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
        entry.extend(kind.to_le_bytes());
        entry.extend(offset.to_le_bytes());
        self.entries.push(entry);
        self
    }

    pub fn tensor(mut self, name: &str, dimensions: &[u64], kind: u32, data: &[u8]) -> Self {
        let offset = self.data.len().next_multiple_of(self.alignment);
        self.data.resize(offset, 0);
        self.data.extend(data);
        self.entry(name, dimensions, kind, offset as u64)
    }

    pub fn header(&self) -> Vec<u8> {
        let counts = [self.entries.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes()).concat();
        [&b"GGUF"[..], &self.version.to_le_bytes(), &counts, &self.keys.concat(), &self.entries.concat()]
            .concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        if !self.entries.is_empty() {
            bytes.resize(bytes.len().next_multiple_of(self.alignment), 0);
        }
        [&bytes[..], &self.data].concat()
    }

    pub fn write(&self, path: &Path) {
        std::fs::write(path, self.bytes()).unwrap();
    }

    pub fn open(&self) -> Result<Checkpoint, Error> {
        open_bytes(&self.bytes())
    }
}

pub fn open_bytes(bytes: &[u8]) -> Result<Checkpoint, Error> {
    let file = tempfile::Builder::new().suffix("-model.gguf").tempfile().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    Checkpoint::open(file.path())
}
