//! The files of one commit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

/// Serialises as the Python client's `trees/COMMIT.json`. Nothing in it is trusted.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    format_version: u32,
    pub files: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub size: u64,
    /// Git's SHA-1. For a file in LFS it is that of the pointer.
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    /// Kept for the Python client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Listing {
    pub fn new(files: BTreeMap<String, Entry>) -> Self {
        Self { format_version: FORMAT_VERSION, files }
    }

    pub fn parse(json: serde_json::Value) -> Option<Self> {
        serde_json::from_value(json).ok().filter(|listing: &Self| listing.format_version == FORMAT_VERSION)
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }
}

impl Entry {
    /// The hash of the contents, which names the blob in the cache. `None` if it is malformed.
    pub fn hash(&self) -> Option<&str> {
        match &self.lfs_sha256 {
            Some(hash) => is_hex(hash, 64).then_some(hash),
            None => is_hex(&self.blob_id, 40).then_some(&self.blob_id),
        }
    }

    /// The hub lists a gated repository to anyone, with stars in place of the large files' hashes.
    pub fn is_masked(&self) -> bool {
        self.lfs_sha256.as_ref().is_some_and(|hash| hash.starts_with('*'))
    }
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
