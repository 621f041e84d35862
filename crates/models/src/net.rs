//! A builder that takes its weights from a checkpoint by name.

use std::ops::{Deref, DerefMut};

use forebay_program::{
    Builder, Norm, NormKind, Param, ParamId, Program, Rounding, Table, Transform, Unary, Value,
};

use crate::source::{Config, Tensors};
use crate::{Error, Overrides, Result};

const MAX_VOCAB: usize = 1 << 24;
const MAX_CONTEXT: usize = 1 << 31;
pub const MAX_LAYERS: usize = 1 << 12;

/// A program under construction, with the settings that all architectures have.
///
/// It is a [`Builder`] too. Each tensor is checked against the shape that the settings imply.
pub struct Net<'a> {
    builder: Builder,
    pub tensors: Tensors<'a>,
    pub vocab: usize,
    /// As configured, whatever context the program is for.
    pub max_context: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    pub layers: usize,
    layers_key: String,
    eps: f32,
    tied: bool,
    model_type: &'static str,
    context: usize,
    index_topk: Option<usize>,
    /// Whether a layer so far has an indexer.
    sparse: bool,
}

impl Deref for Net<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Net<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

impl<'a> Net<'a> {
    pub fn new(
        model_type: &'static str,
        config: &Config,
        tensors: Tensors<'a>,
        overrides: Overrides,
    ) -> Result<Self> {
        let vocab = config.get("vocab_size").whole(1..=MAX_VOCAB)?;
        let max_context = config.get("max_position_embeddings").whole(1..=MAX_CONTEXT)?;
        let layers = config.get("num_hidden_layers");
        config.get("hidden_act").or("silu").choice(&[("silu", ()), ("swish", ())])?;
        config.only("attention_bias", false)?;
        config.only("mlp_bias", false)?;
        if overrides.index_topk == Some(0) {
            return Err(Error::EmptySelection);
        }
        let context = overrides.context.map_or(max_context, |context| context.min(max_context));
        Ok(Self {
            builder: Builder::new(model_type, vocab, context),
            tensors,
            vocab,
            max_context,
            hidden: config.size("hidden_size")?,
            layers: layers.whole(1..=MAX_LAYERS)?,
            layers_key: layers.label().to_owned(),
            eps: config.get("rms_norm_eps").or(1e-6).epsilon()?,
            tied: config.get("tie_word_embeddings").or(false).flag()?,
            model_type,
            context,
            index_topk: overrides.index_topk,
            sparse: false,
        })
    }

    pub fn finish(self, logits: Value) -> Result<Program> {
        if self.index_topk.is_some() && !self.sparse {
            return Err(Error::NotSparse(self.model_type));
        }
        Ok(self.builder.finish(logits)?)
    }

    /// How many entries an indexer chooses, or `None` if that is all that the context can hold.
    /// An entry spans `stride` positions, and counts as `unit` of the `configured` budget.
    pub fn index_count(&mut self, configured: usize, unit: usize, stride: usize) -> Option<usize> {
        self.sparse = true;
        let count = self.index_topk.unwrap_or(configured).div_ceil(unit);
        (count < self.context / stride).then_some(count)
    }

    /// Passes `x` through all layers and returns the rows whose logits are wanted. Within `layer`,
    /// tensors' names lack the layer's prefix. `probe` is one that every layer has.
    pub fn stack(
        &mut self,
        mut x: Value,
        probe: &str,
        mut layer: impl FnMut(&mut Self, usize, Value) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.layers {
            self.builder.layer()?;
            self.tensors.enter(index);
            x = layer(self, index, x)?;
        }
        self.tensors.leave(self.layers, &self.layers_key, probe)?;
        Ok(self.pick(x)?)
    }

    pub fn embed(&mut self, name: &str) -> Result<Value> {
        let table = self.tensors.get(name, &[self.vocab, self.hidden])?;
        Ok(self.embedding(Table(vec![table]))?)
    }

    /// The logits: by the matrix `name`, or by `embedding` if that is tied and `name` is not stored.
    pub fn head(&mut self, x: Value, name: &str, embedding: &str) -> Result<Value> {
        let name = if self.tied && !self.tensors.has(name) { embedding } else { name };
        self.linear(x, name, self.vocab)
    }

    /// A projection to `rows` values.
    pub fn linear(&mut self, x: Value, name: &str, rows: usize) -> Result<Value> {
        self.project(x, name, rows, Rounding::Allowed)
    }

    /// A projection whose input stays f32 in every precision.
    pub fn precise(&mut self, x: Value, name: &str, rows: usize) -> Result<Value> {
        self.project(x, name, rows, Rounding::Never)
    }

    fn project(&mut self, x: Value, name: &str, rows: usize, rounding: Rounding) -> Result<Value> {
        let matrix = self.tensors.get(name, &[rows, self.width(x)])?;
        Ok(self.matmul(x, matrix, 1, rounding)?)
    }

    /// A small tensor as a parameter.
    pub fn stored(&mut self, name: &str, shape: &[usize], transform: Transform) -> Result<ParamId> {
        let matrix = self.tensors.get(name, shape)?;
        Ok(self.builder.param(Param::Stored(matrix, self.tensors.pending(transform)))?)
    }

    /// A parameter of `len` equal values.
    pub fn filled(&mut self, value: f32, len: usize) -> Result<ParamId> {
        Ok(self.param(Param::Constant(vec![value; len]))?)
    }

    /// RMS-normalises each group of a row.
    pub fn rms(&mut self, x: Value, group: usize, weight: Option<ParamId>) -> Result<Value> {
        let norm = Norm { kind: NormKind::Rms, group, eps: self.eps, weight };
        Ok(self.norm(x, norm)?)
    }

    /// RMS-normalises a whole row and multiplies it by the tensor `name`.
    pub fn rms_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let width = self.width(x);
        let weight = self.stored(name, &[width], Transform::None)?;
        self.rms(x, width, Some(weight))
    }

    /// `x * factor`, without an op if the factor is 1.
    pub fn scale(&mut self, x: Value, factor: f32) -> Result<Value> {
        Ok(if factor == 1.0 { x } else { self.map(x, Unary::Scale(factor))? })
    }

    /// `sigmoid(x) * scale`.
    pub fn sigmoid(&mut self, x: Value, scale: f32) -> Result<Value> {
        Ok(self.map(x, Unary::Sigmoid { scale, bias: 0.0 })?)
    }
}
