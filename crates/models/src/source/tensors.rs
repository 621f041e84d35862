//! Tensors by an architecture's names for them.

use forebay_checkpoint::Checkpoint;
use forebay_format::Matrix;
use forebay_program::Pairing;

use super::gguf::{self, Layout};
use crate::blocks::bank::Storage;
use crate::{Error, Result};

/// A checkpoint's tensors under the names of the safetensors release, within one layer at a time.
pub struct Tensors<'a> {
    checkpoint: &'a Checkpoint,
    layer_prefix: &'static str,
    layout: Option<&'static Layout>,
    /// Layers after the last that draft tokens. They are not run.
    drafts: usize,
    /// What comes before a name: empty outside the layers.
    scope: String,
}

impl<'a> Tensors<'a> {
    pub fn safetensors(checkpoint: &'a Checkpoint, layer_prefix: &'static str) -> Self {
        Self { checkpoint, layer_prefix, layout: None, drafts: 0, scope: String::new() }
    }

    pub fn gguf(checkpoint: &'a Checkpoint, layout: &'static Layout, drafts: usize) -> Self {
        Self { checkpoint, layer_prefix: "blk.", layout: Some(layout), drafts, scope: String::new() }
    }

    /// From now on, names are those within `layer`.
    pub fn enter(&mut self, layer: usize) {
        self.scope = format!("{}{layer}.", self.layer_prefix);
    }

    /// From now on, names are whole. `probe` is a tensor that every layer has, and that must be
    /// absent after the `layers` that `key` counts.
    pub fn leave(&mut self, layers: usize, key: &str, probe: &str) -> Result<()> {
        self.enter(layers + self.drafts);
        let result = self.absent(probe, format_args!("`{key}` gives only {layers} layers"));
        self.scope.clear();
        result
    }

    fn stored(&self, name: &str) -> String {
        [self.scope.as_str(), self.layout.map_or(name, |layout| layout.tensor(name))].concat()
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.shape(&self.stored(name)).is_some()
    }

    /// Refuses a tensor that would go unused for `reason`.
    pub fn absent(&self, name: &str, reason: std::fmt::Arguments) -> Result<()> {
        if self.has(name) {
            return Err(Error::ExtraTensor { name: self.stored(name), reason: reason.to_string() });
        }
        Ok(())
    }

    /// A tensor of any shape.
    pub fn any(&self, name: &str) -> Result<Matrix> {
        Ok(self.checkpoint.matrix(&self.stored(name))?)
    }

    /// A tensor of the given shape, outermost first. Only the innermost dimension and the product
    /// of the others count, since releases differ in how they group rows.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.any(name)?;
        let (&cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().try_fold(1_usize, |rows, &n| rows.checked_mul(n));
        if (Some(matrix.rows), matrix.cols) == (rows, cols) {
            return Ok(matrix);
        }
        let mut found = self.checkpoint.shape(&matrix.name).unwrap_or_default().to_vec();
        if let Some(last) = found.last_mut() {
            // Some formats store two values in each element of the header's shape.
            *last = matrix.cols;
        }
        Err(Error::TensorShape { name: matrix.name.to_string(), found, expected: shape.to_vec() })
    }

    /// How to rotate the queries and keys of a model that pairs by halves.
    pub fn halves(&self) -> Pairing {
        if self.layout.is_some_and(|layout| layout.interleaved) { Pairing::Adjacent } else { Pairing::Halves }
    }

    /// The ways in which this checkpoint may store experts, given those of the safetensors releases.
    pub fn storages(&self, released: &'static [Storage]) -> &'static [Storage] {
        if self.layout.is_some() { gguf::EXPERTS } else { released }
    }
}
