//! GGUF versions 2 and 3, in one file or several.

mod header;
mod types;
mod values;

use std::path::{Path, PathBuf};

use forebay_format::Matrix;
use serde_json::{Map, Value};

use crate::file::Cursor;
use crate::layout::GgufName;
use crate::store::Store;
use crate::tensors::Tensors;
use crate::{Error, Metadata};

pub(crate) fn open(store: Store, part: &Path, tensors: &mut Tensors) -> Result<Metadata, Error> {
    let paths: Vec<PathBuf> = match part.file_name().and_then(|name| GgufName::parse(name.to_str()?)) {
        Some(name) => name.parts().map(|name| part.with_file_name(name)).collect(),
        None => vec![part.into()],
    };
    let total = paths.len();
    if let Some(first) = paths.iter().find(|path| store.lacks(path)) {
        let present = paths.iter().filter(|path| !store.lacks(path)).count();
        return Err(Error::MissingFile { path: first.into(), present, total, tensor_bytes: None });
    }

    let mut first = Map::new();
    let mut declared_counts = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        let keys = header::read(&mut Cursor::open(store, path)?, tensors)?;
        check_place(path, &keys, index, total)?;
        declared_counts.extend(split_key(path, &keys, "split.tensors.count")?.map(|count| (path, count)));
        if index == 0 {
            first = keys;
        }
    }
    // Tools that edit a merged file leave its split keys behind, so a lone file's count proves nothing.
    let wrong = declared_counts.into_iter().find(|&(_, count)| total > 1 && count != tensors.len() as u64);
    if let Some((path, count)) = wrong {
        let fault = format!("its split.tensors.count is {count}, but the parts hold {}", tensors.len());
        return Err(Error::Inconsistent { path: path.clone(), fault });
    }
    Ok(Metadata::Gguf(first))
}

pub(crate) fn matrix(tensors: &Tensors, name: &str) -> Result<Matrix, Error> {
    let matrix = tensors.require(name)?.plain_matrix(name)?;
    // Files that derive from NVFP4 or FP8 releases keep a factor for the whole weight beside it.
    if name.strip_suffix(".weight").is_some_and(|module| tensors.get(&format!("{module}.scale")).is_some()) {
        return Err(Error::unsupported(name, format!("{} with a separate `scale`", matrix.format)));
    }
    Ok(matrix)
}

/// Checks that a file is the part that its name says.
fn check_place(path: &Path, keys: &Map<String, Value>, index: usize, total: usize) -> Result<(), Error> {
    // Merging a split model leaves a count of 0.
    let count = split_key(path, keys, "split.count")?.unwrap_or(1).max(1);
    let number = split_key(path, keys, "split.no")?.unwrap_or(0).saturating_add(1);
    if (number, count) == (index as u64 + 1, total as u64) {
        return Ok(());
    }
    let path = path.into();
    Err(if total == 1 {
        let reason = format!(
            "it is part {number} of {count}, and the others can be found only if its name ends in \
             -{number:05}-of-{count:05}.gguf"
        );
        Error::UnsupportedFile { path, reason }
    } else {
        let fault = format!("by its split.no and split.count it is part {number} of {count}");
        Error::Inconsistent { path, fault }
    })
}

fn split_key(path: &Path, keys: &Map<String, Value>, key: &str) -> Result<Option<u64>, Error> {
    let not_a_count = || Error::damaged(path, format!("its {key} is not a count"));
    keys.get(key).map(|value| value.as_u64().ok_or_else(not_a_count)).transpose()
}
