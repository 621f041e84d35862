//! Internal to Forebay: the headers of GGUF and safetensors checkpoints.
//!
//! [`Checkpoint::open`] checks every file against its header, so each extent that it later hands out
//! lies inside its file and overlaps no other. A tensor's type is judged only when
//! [`Checkpoint::matrix`] asks for it, because checkpoints also hold tensors that the engine never uses.

mod error;
mod file;
mod gguf;
mod json;
pub mod layout;
mod safetensors;
mod store;
mod tensors;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use forebay_format::Matrix;
use serde_json::{Map, Value};

pub use error::Error;
pub use json::read_json;
use layout::Layout;
use safetensors::Signs;
pub use store::Remote;
use store::Store;
use tensors::Tensors;

/// A model's files, described by their headers. No tensor data is read.
#[derive(Debug)]
pub struct Checkpoint {
    metadata: Metadata,
    tensors: Tensors,
    signs: Signs,
    /// Of the files, if they are remote.
    sizes: Option<HashMap<PathBuf, u64>>,
}

/// What a checkpoint says about its model.
#[derive(Clone, Debug)]
pub enum Metadata {
    /// A Hugging Face folder.
    Safetensors {
        /// Where the tokenizer's files lie too.
        folder: PathBuf,
        /// The contents of `config.json`.
        config: Map<String, Value>,
    },
    /// Every key of the first part. Integers are exact. JSON has no number for a float that is not
    /// finite, so that becomes the string `NaN`, `inf` or `-inf`.
    Gguf(Map<String, Value>),
}

impl Checkpoint {
    /// Opens a model, given its folder or any one of its weight files.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(Store::Disk, layout::detect(path)?, Tensors::default())
    }

    /// As [`Self::open`], but files may end with their headers, and safetensors may be absent. If
    /// there is then a [`Self::gap`], the extents are good only for their sizes.
    pub fn survey(path: &Path) -> Result<Self, Error> {
        Self::read(Store::Disk, layout::detect(path)?, Tensors::lenient())
    }

    /// As [`Self::open`], with the same checks, for a folder or a GGUF part that is not on this machine.
    /// The result can be planned, but not loaded.
    pub fn remote(path: &Path, remote: &dyn Remote) -> Result<Self, Error> {
        let layout = match remote.sizes().contains_key(path) {
            true => Layout::Gguf { part: path.into() },
            false => Layout::Safetensors { folder: path.into() },
        };
        let checkpoint = Self::read(Store::Remote(remote), layout, Tensors::default())?;
        Ok(Self { sizes: Some(remote.sizes().clone()), ..checkpoint })
    }

    fn read(store: Store, layout: Layout, mut tensors: Tensors) -> Result<Self, Error> {
        let metadata = match layout {
            Layout::Safetensors { folder } => safetensors::open(store, folder, &mut tensors)?,
            Layout::Gguf { part } => gguf::open(store, &part, &mut tensors)?,
        };
        Ok(Self { signs: Signs::among(&tensors), metadata, tensors, sizes: None })
    }

    /// The size of one of the model's files, such as its tokenizer, if it has that file.
    pub fn file_size(&self, path: &Path) -> Option<u64> {
        match &self.sizes {
            Some(sizes) => sizes.get(path).copied(),
            None => path.metadata().ok().map(|file| file.len()),
        }
    }

    /// Why [`Self::open`] would refuse a checkpoint that was surveyed.
    pub fn gap(&self) -> Option<&Error> {
        self.tensors.gap()
    }

    /// Whether the model has tensors that no header here describes.
    pub fn lacks_headers(&self) -> bool {
        self.tensors.lacks_headers()
    }

    /// The names of all tensors, scales included, in no particular order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.names()
    }

    /// The weight files, which [`forebay_format::Extent::file`] indexes.
    pub fn files(&self) -> &[PathBuf] {
        self.tensors.files()
    }

    /// The model's settings.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// A tensor's dimensions as stored, outermost first for GGUF too. FP4 in safetensors counts bytes.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &*tensor.shape)
    }

    /// A tensor with its leading dimensions flattened into rows, paired with its scales and factor.
    ///
    /// Call this before [`Self::shape`] for a tensor that must exist: AWQ, GPTQ and the like store
    /// weights under other names, and the error then names the scheme.
    pub fn matrix(&self, name: &str) -> Result<Matrix, Error> {
        match &self.metadata {
            Metadata::Safetensors { config, .. } => {
                safetensors::matrix(&self.tensors, &self.signs, config, name)
            }
            Metadata::Gguf(_) => gguf::matrix(&self.tensors, name),
        }
    }
}
