//! A Hugging Face folder of safetensors.

mod header;
mod scheme;

use std::path::{Path, PathBuf};

pub(crate) use scheme::{Signs, matrix};

use crate::layout::{self, CONFIG, INDEX, Index, SINGLE};
use crate::store::Store;
use crate::tensors::Tensors;
use crate::{Error, Metadata};

pub(crate) fn open(store: Store, folder: PathBuf, tensors: &mut Tensors) -> Result<Metadata, Error> {
    let has = |name| store.lists(&folder.join(name));
    if has(SINGLE) {
        header::read(store, &folder.join(SINGLE), tensors)?;
    } else if has(INDEX) {
        read_shards(store, &folder, tensors)?;
    } else {
        tensors.miss(Error::NoWeights { folder: folder.clone() })?;
        layout::loose_headers(&folder)?.iter().try_for_each(|path| header::read(store, path, tensors))?;
    }
    let config = store.json(&folder.join(CONFIG))?;
    Ok(Metadata::Safetensors { folder, config })
}

fn read_shards(store: Store, folder: &Path, tensors: &mut Tensors) -> Result<(), Error> {
    let path = folder.join(INDEX);
    let index = Index::check(&path, store.json(&path)?)?;
    let paths: Vec<_> = index.shards().map(|name| folder.join(name)).collect();
    let mut missing = None;
    for (path, names) in paths.iter().zip(index.shards.values()) {
        if store.lacks(path) {
            missing.get_or_insert(path);
            continue;
        }
        let file = tensors.files().len();
        header::read(store, path, tensors)?;
        if let Some(name) = names.iter().find(|name| tensors.get(name).is_none_or(|t| t.data.file != file)) {
            let fault = format!("it lacks tensor {name:?}, which {INDEX} places in it");
            return Err(Error::Inconsistent { path: path.clone(), fault });
        }
    }
    match missing {
        None => Ok(()),
        Some(path) => tensors.miss(Error::MissingFile {
            path: path.into(),
            present: tensors.files().len(),
            total: paths.len(),
            tensor_bytes: index.total_size.map(|expected| (tensors.bytes(), expected)),
        }),
    }
}
