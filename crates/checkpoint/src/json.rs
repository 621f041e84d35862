//! JSON files.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Error;
use crate::file::refuse_lfs_pointer;

/// Real tokenizers and indexes reach about 35 MB.
const MAX_BYTES: u64 = 128 << 20;

/// Reads a JSON file of at most 128 MiB and 128 levels. It may begin with a byte order mark.
pub fn read_json(path: &Path) -> Result<serde_json::Value, Error> {
    read(path)
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    parse(path, file.metadata().map_err(Error::io(path))?.len(), file)
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, size: u64, file: impl Read) -> Result<T, Error> {
    let too_large = || Error::Limit { path: path.into(), what: "bytes of JSON", limit: MAX_BYTES };
    if size > MAX_BYTES {
        return Err(too_large());
    }
    // A pipe reports no size.
    let mut bytes = Vec::with_capacity(size as usize);
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(path))? as u64 > MAX_BYTES {
        return Err(too_large());
    }
    refuse_lfs_pointer(path, &bytes)?;
    serde_json::from_slice(without_mark(&bytes)).map_err(|cause| Error::Json { path: path.into(), cause })
}

/// Drops a byte order mark.
pub(crate) fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// The members of an object, less safetensors' `__metadata__`. A map would hide repeated keys.
pub(crate) struct Members<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Members<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor(PhantomData))
    }
}

struct MembersVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for MembersVisitor<T> {
    type Value = Members<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with a member for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            if key == "__metadata__" {
                map.next_value::<serde::de::IgnoredAny>()?;
            } else {
                members.push((key, map.next_value()?));
            }
        }
        Ok(Members(members))
    }
}
