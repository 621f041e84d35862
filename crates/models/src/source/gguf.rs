//! GGUF's keys, names and permutations, as llama.cpp's converter writes them.

mod deepseek;
mod deepseek4;
mod granitemoe;
mod qwen;

use forebay_checkpoint::Checkpoint;
use serde_json::{Map, Value};

use super::{Config, Tensors};
use crate::arch::Architecture;
use crate::blocks::bank::Storage;
use crate::{Error, Result};

/// Pairs of a name in the safetensors release and the name in GGUF.
type Names = &'static [(&'static str, &'static str)];

/// How one architecture is written as GGUF.
pub struct Layout {
    /// The value of `general.architecture`, and the prefix of the keys.
    pub name: &'static str,
    /// Derives what the file leaves out or words otherwise, and names the architecture.
    complete: fn(&mut Config, &mut Tensors, &Checkpoint) -> Result<&'static Architecture>,
    /// The rows of the query and key matrices are permuted so that halves become neighbours.
    pub interleaved: bool,
    /// Whether a file without an output matrix uses its embedding as one.
    tied: bool,
    /// Those beyond [`KEYS`].
    keys: Names,
    /// Those beyond [`TENSORS`].
    tensors: Names,
    /// The first of several matrices, and the tensor in which newer files hold them all.
    merged: Names,
    /// A matrix, and the tensors that hold its first and its last rows.
    split: &'static [(&'static str, [&'static str; 2])],
    /// Tensors of related models that share the GGUF architecture.
    unsupported: &'static [&'static str],
}

pub static LAYOUTS: [Layout; 6] = [
    granitemoe::GRANITEMOE,
    deepseek::DEEPSEEK2,
    deepseek::DEEPSEEK32,
    deepseek4::DEEPSEEK4,
    qwen::QWEN3MOE,
    qwen::QWEN4EXP,
];

pub const EXPERTS: &[Storage] = &[
    Storage::Stacked(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
    Storage::Fused { gate_up: "ffn_gate_up_exps.weight", down: "ffn_down_exps.weight" },
];

const KEYS: Names = &[
    ("vocab_size", "vocab_size"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("num_hidden_layers", "block_count"),
    ("num_nextn_predict_layers", "nextn_predict_layers"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("intermediate_size", "feed_forward_length"),
    ("scoring_func", "expert_gating_func"),
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("rope_theta", "rope.freq_base"),
    ("rope_scaling.rope_type", "rope.scaling.type"),
    ("rope_scaling.factor", "rope.scaling.factor"),
    ("rope_scaling.original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("rope_scaling.attention_factor", "rope.scaling.yarn_attn_factor"),
    ("rope_scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope_scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope_scaling.truncate", "rope.scaling.yarn_truncate"),
];

const TENSORS: Names = &[
    ("model.embed_tokens.weight", "token_embd.weight"),
    ("model.norm.weight", "output_norm.weight"),
    ("lm_head.weight", "output.weight"),
    ("input_layernorm.weight", "attn_norm.weight"),
    ("self_attn.q_proj.weight", "attn_q.weight"),
    ("self_attn.k_proj.weight", "attn_k.weight"),
    ("self_attn.v_proj.weight", "attn_v.weight"),
    ("self_attn.o_proj.weight", "attn_output.weight"),
    ("post_attention_layernorm.weight", "ffn_norm.weight"),
    ("self_attn.q_norm.weight", "attn_q_norm.weight"),
    ("self_attn.k_norm.weight", "attn_k_norm.weight"),
    ("mlp.gate.weight", "ffn_gate_inp.weight"),
    ("mlp.gate_proj.weight", "ffn_gate.weight"),
    ("mlp.up_proj.weight", "ffn_up.weight"),
    ("mlp.down_proj.weight", "ffn_down.weight"),
];

/// Queries, keys and values as one tensor.
const QKV: (&str, &str) = ("self_attn.q_proj.weight", "attn_qkv.weight");

/// The ends of keys that change the arithmetic: rotated weights, and queries scaled by position.
const VARIANTS: [&str; 2] = [".hadamard.version", ".attention.temperature_scale"];

fn rename(mut names: impl Iterator<Item = &'static (&'static str, &'static str)>, name: &str) -> &str {
    names.find(|(released, _)| *released == name).map_or(name, |(_, stored)| stored)
}

impl Layout {
    /// A tensor's name in the file. Names that are not listed are the same in both.
    pub fn tensor<'a>(&self, name: &'a str) -> &'a str {
        rename(self.tensors.iter().chain(TENSORS), name)
    }

    pub fn merged(&self, first: &str) -> Option<&'static str> {
        self.merged.iter().find(|(name, _)| *name == first).map(|&(_, whole)| whole)
    }

    pub fn split(&self, whole: &str) -> Option<[&'static str; 2]> {
        self.split.iter().find(|(name, _)| *name == whole).map(|&(_, parts)| parts)
    }

    /// Presents a file as its safetensors release would look.
    pub fn translate<'a>(
        &'static self,
        metadata: &Map<String, Value>,
        checkpoint: &'a Checkpoint,
    ) -> Result<(&'static Architecture, Config, Tensors<'a>)> {
        if let Some(key) = metadata.keys().find(|key| VARIANTS.iter().any(|end| key.ends_with(end))) {
            return Err(Error::Variant(key.clone()));
        }
        let label = |key: &str| format!("{}.{}", self.name, rename(KEYS.iter().chain(self.keys), key));
        let (mut values, mut scaling) = (Map::new(), Map::new());
        for &(key, _) in KEYS.iter().chain(self.keys) {
            let Some(value) = metadata.get(&label(key)) else { continue };
            let value = match (key, value.as_u64()) {
                ("scoring_func", Some(0)) => continue,
                ("scoring_func", Some(1)) => "softmax".into(),
                ("scoring_func", Some(2)) => "sigmoid".into(),
                ("scoring_func", Some(4)) => "sqrtsoftplus".into(),
                ("rope_scaling.rope_type", _) if value == "none" => "default".into(),
                _ => value.clone(),
            };
            match key.strip_prefix("rope_scaling.") {
                Some(key) => scaling.insert(key.to_owned(), value),
                None => values.insert(key.to_owned(), value),
            };
        }
        values.insert("rope_scaling".to_owned(), scaling.into());
        values.insert("tie_word_embeddings".to_owned(), self.tied.into());
        if let Some(&[rows, _]) = checkpoint.shape("token_embd.weight") {
            values.entry("vocab_size").or_insert(rows.into());
        }
        let drafts = remove_drafts(&mut values, checkpoint);
        let mut tensors = Tensors::gguf(checkpoint, self, drafts);
        for name in self.unsupported {
            tensors.absent(name, format_args!("that variant of {} is not supported", self.name))?;
        }
        let mut config = Config::new(values, "", label);
        let architecture = (self.complete)(&mut config, &mut tensors, checkpoint)?;
        if config.get("rope_scaling.factor").is_set() {
            // llama.cpp reads a factor without a type as linear scaling.
            config.fill("rope_scaling.rope_type", "linear");
        }
        Ok((architecture, config, tensors))
    }
}

/// Takes the layers that draft tokens out of the layer count, and returns their number. Some files
/// announce them without counting them, and some count them without holding them.
fn remove_drafts(values: &mut Map<String, Value>, checkpoint: &Checkpoint) -> usize {
    let count = |key| u32::try_from(values.get(key)?.as_u64()?).ok();
    let has = |layer, name| checkpoint.shape(&format!("blk.{layer}.{name}.weight")).is_some();
    if let (Some(blocks), Some(drafts)) = (count("num_hidden_layers"), count("num_nextn_predict_layers"))
        && let Some(layers) = blocks.checked_sub(drafts)
        && (has(layers, "nextn.eh_proj") || !(has(layers, "ffn_gate_inp") || has(layers, "ffn_down_exps")))
    {
        values.insert("num_hidden_layers".to_owned(), layers.into());
        return drafts as usize;
    }
    0
}
