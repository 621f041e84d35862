//! Writing a model as files.

mod gguf;
mod safetensors;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::tensors::Tensor;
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
    /// GGUF's keys under that name.
    pub gguf_keys: Value,
    pub vocabulary: &'static Vocabulary,
    pub tensors: Vec<Tensor>,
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
        let (files, entry) = match self.layout {
            Layout::Safetensors { shards } => (safetensors::files(self, shards), folder.to_owned()),
            Layout::Gguf { parts } => {
                let files = gguf::files(self, parts);
                let entry = folder.join(&files[0].0);
                (files, entry)
            }
        };
        std::fs::create_dir_all(folder)
            .and_then(|()| {
                files.iter().try_for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes))
            })
            .unwrap_or_else(|error| panic!("cannot write into {}: {error}", folder.display()));
        entry
    }
}
