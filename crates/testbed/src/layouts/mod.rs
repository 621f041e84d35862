//! Writing a model as files.

mod gguf;
mod safetensors;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::tensors::Tensors;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy)]
pub(crate) enum Layout {
    Safetensors { shards: usize },
    Gguf { parts: usize },
}

pub(crate) struct Model {
    pub layout: Layout,
    /// The `config.json`. A GGUF has none, but its reference is computed from this.
    pub config: Value,
    /// GGUF's name for the architecture.
    pub architecture: &'static str,
    /// GGUF's keys under that name. Nulls are left out.
    pub gguf_keys: Value,
    pub vocabulary: &'static Vocabulary,
    /// The rows of the embedding.
    pub vocab: usize,
    pub tensors: Tensors,
}

impl Layout {
    /// Chooses what differs between the layouts.
    pub fn pick<T>(self, safetensors: T, gguf: T) -> T {
        match self {
            Self::Safetensors { .. } => safetensors,
            Self::Gguf { .. } => gguf,
        }
    }
}

impl Model {
    /// Returns what the engine opens.
    pub fn write(&self, folder: &Path) -> PathBuf {
        std::fs::create_dir_all(folder)
            .and_then(|()| match self.layout {
                Layout::Safetensors { shards } => {
                    safetensors::write(self, folder, shards).map(|()| folder.to_owned())
                }
                Layout::Gguf { parts } => gguf::write(self, folder, parts),
            })
            .unwrap_or_else(|error| panic!("cannot write into {}: {error}", folder.display()))
    }
}

fn create(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 18, File::create(path)?);
    fill(&mut out)?;
    out.flush()
}
