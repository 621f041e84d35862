//! A Hugging Face folder of safetensors.

mod header;
mod scheme;

use std::path::{Path, PathBuf};

pub(crate) use scheme::{Signs, matrix};

use crate::file::is_absent;
use crate::layout::{CONFIG, INDEX, Index, SINGLE};
use crate::tensors::Tensors;
use crate::{Error, Metadata, json};

pub(crate) fn open(folder: PathBuf) -> Result<(Metadata, Tensors), Error> {
    // A dangling link counts, so that the error names it.
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    let mut tensors = Tensors::default();
    if has(SINGLE) {
        header::read(&folder.join(SINGLE), &mut tensors)?;
    } else if has(INDEX) {
        read_shards(&folder, &mut tensors)?;
    } else {
        return Err(Error::NoModel { folder });
    }
    let config = json::read(&folder.join(CONFIG))?;
    Ok((Metadata::Safetensors { folder, config }, tensors))
}

fn read_shards(folder: &Path, tensors: &mut Tensors) -> Result<(), Error> {
    let index = Index::read(&folder.join(INDEX))?;
    let paths: Vec<_> = index.shards().map(|name| folder.join(name)).collect();
    let mut missing = None;
    for (path, names) in paths.iter().zip(index.shards.values()) {
        if is_absent(path) {
            missing.get_or_insert(path);
            continue;
        }
        let file = tensors.files().len();
        header::read(path, tensors)?;
        if let Some(name) = names.iter().find(|name| tensors.get(name).is_none_or(|t| t.data.file != file)) {
            let fault = format!("it lacks tensor {name:?}, which {INDEX} places in it");
            return Err(Error::Inconsistent { path: path.clone(), fault });
        }
    }
    match missing {
        None => Ok(()),
        Some(path) => Err(Error::MissingFile {
            path: path.into(),
            present: tensors.files().len(),
            total: paths.len(),
            tensor_bytes: index.total_size.map(|expected| (tensors.bytes(), expected)),
        }),
    }
}
