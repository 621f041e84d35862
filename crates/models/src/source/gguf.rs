//! GGUF's keys, names and permutations, as llama.cpp's converter writes them.

use forebay_checkpoint::Checkpoint;
use serde_json::{Map, Value};

use super::{Config, Tensors};
use crate::Result;
use crate::arch::{Architecture, deepseek_v4, granitemoe};
use crate::blocks::bank::Storage;

/// Pairs of a name in the safetensors release and the name in GGUF.
type Names = &'static [(&'static str, &'static str)];

/// How one architecture is written as GGUF.
pub struct Layout {
    /// The value of `general.architecture`, and the prefix of the keys.
    pub name: &'static str,
    pub architecture: &'static Architecture,
    /// The rows of the query and key matrices are permuted so that halves become neighbours.
    pub interleaved: bool,
    /// Whether a file without an output matrix uses its embedding as one.
    tied: bool,
    /// Those beyond [`KEYS`].
    keys: Names,
    tensors: Names,
    /// Tensors of related models that share the GGUF architecture.
    unsupported: &'static [&'static str],
}

pub static LAYOUTS: [Layout; 2] = [GRANITEMOE, DEEPSEEK4];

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

const GRANITEMOE: Layout = Layout {
    name: "granitemoe",
    architecture: &granitemoe::ARCHITECTURE,
    interleaved: true,
    tied: true,
    keys: &[
        ("intermediate_size", "feed_forward_length"),
        ("num_local_experts", "expert_count"),
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ],
    tensors: &[
        ("model.embed_tokens.weight", "token_embd.weight"),
        ("model.norm.weight", "output_norm.weight"),
        ("lm_head.weight", "output.weight"),
        ("input_layernorm.weight", "attn_norm.weight"),
        ("self_attn.q_proj.weight", "attn_q.weight"),
        ("self_attn.k_proj.weight", "attn_k.weight"),
        ("self_attn.v_proj.weight", "attn_v.weight"),
        ("self_attn.o_proj.weight", "attn_output.weight"),
        ("post_attention_layernorm.weight", "ffn_norm.weight"),
        ("block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight"),
    ],
    unsupported: &[
        "rope_freqs.weight",
        "blk.0.attn_q.bias",
        "blk.0.attn_output.bias",
        "blk.0.ffn_up_shexp.weight",
    ],
};

const DEEPSEEK4: Layout = Layout {
    name: "deepseek4",
    architecture: &deepseek_v4::ARCHITECTURE,
    interleaved: false,
    tied: false,
    keys: &[
        ("q_lora_rank", "attention.q_lora_rank"),
        ("sliding_window", "attention.sliding_window"),
        ("o_groups", "attention.output_group_count"),
        ("o_lora_rank", "attention.output_lora_rank"),
        ("compress_ratios", "attention.compress_ratios"),
        ("compress_rope_theta", "attention.compress_rope_freq_base"),
        ("index_n_heads", "attention.indexer.head_count"),
        ("index_head_dim", "attention.indexer.key_length"),
        ("index_topk", "attention.indexer.top_k"),
        ("hc_mult", "hyper_connection.count"),
        ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
        ("hc_eps", "hyper_connection.epsilon"),
        ("num_hash_layers", "hash_layer_count"),
        ("n_routed_experts", "expert_count"),
        ("n_shared_experts", "expert_shared_count"),
        ("moe_intermediate_size", "expert_feed_forward_length"),
        ("routed_scaling_factor", "expert_weights_scale"),
        ("norm_topk_prob", "expert_weights_norm"),
        ("swiglu_limit", "swiglu_clamp_exp"),
        ("shared_swiglu_limit", "swiglu_clamp_shexp"),
    ],
    tensors: &[
        ("embed.weight", "token_embd.weight"),
        ("norm.weight", "output_norm.weight"),
        ("head.weight", "output.weight"),
        ("hc_head_fn", "output_hc_fn.weight"),
        ("hc_head_base", "output_hc_base.weight"),
        ("hc_head_scale", "output_hc_scale.weight"),
        ("hc_attn_fn", "hc_attn_fn.weight"),
        ("hc_attn_base", "hc_attn_base.weight"),
        ("hc_attn_scale", "hc_attn_scale.weight"),
        ("hc_ffn_fn", "hc_ffn_fn.weight"),
        ("hc_ffn_base", "hc_ffn_base.weight"),
        ("hc_ffn_scale", "hc_ffn_scale.weight"),
        ("attn.wq_a.weight", "attn_q_a.weight"),
        ("attn.q_norm.weight", "attn_q_a_norm.weight"),
        ("attn.wq_b.weight", "attn_q_b.weight"),
        ("attn.wkv.weight", "attn_kv.weight"),
        ("attn.kv_norm.weight", "attn_kv_a_norm.weight"),
        ("attn.attn_sink", "attn_sinks.weight"),
        ("attn.wo_a.weight", "attn_output_a.weight"),
        ("attn.wo_b.weight", "attn_output_b.weight"),
        ("attn.compressor.wkv.weight", "attn_compressor_kv.weight"),
        ("attn.compressor.wgate.weight", "attn_compressor_gate.weight"),
        ("attn.compressor.norm.weight", "attn_compressor_norm.weight"),
        ("attn.compressor.ape", "attn_compressor_ape.weight"),
        ("attn.indexer.compressor.wkv.weight", "indexer_compressor_kv.weight"),
        ("attn.indexer.compressor.wgate.weight", "indexer_compressor_gate.weight"),
        ("attn.indexer.compressor.norm.weight", "indexer_compressor_norm.weight"),
        ("attn.indexer.compressor.ape", "indexer_compressor_ape.weight"),
        ("attn.indexer.wq_b.weight", "indexer.attn_q_b.weight"),
        ("attn.indexer.weights_proj.weight", "indexer.proj.weight"),
        ("ffn.gate.weight", "ffn_gate_inp.weight"),
        ("ffn.gate.bias", "exp_probs_b.bias"),
        ("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"),
        ("ffn.shared_experts.w1.weight", "ffn_gate_shexp.weight"),
        ("ffn.shared_experts.w2.weight", "ffn_down_shexp.weight"),
        ("ffn.shared_experts.w3.weight", "ffn_up_shexp.weight"),
    ],
    unsupported: &[],
};

fn rename(mut names: impl Iterator<Item = &'static (&'static str, &'static str)>, name: &str) -> &str {
    names.find(|(released, _)| *released == name).map_or(name, |(_, stored)| stored)
}

impl Layout {
    /// A tensor's name in the file. Names that are not listed are the same in both.
    pub fn tensor<'a>(&self, name: &'a str) -> &'a str {
        rename(self.tensors.iter(), name)
    }

    /// Presents a file as its safetensors release would look.
    pub fn translate<'a>(
        &'static self,
        metadata: &Map<String, Value>,
        checkpoint: &'a Checkpoint,
    ) -> Result<(Config, Tensors<'a>)> {
        let label = |key: &str| format!("{}.{}", self.name, rename(KEYS.iter().chain(self.keys), key));
        let (mut values, mut scaling) = (Map::new(), Map::new());
        for &(key, _) in KEYS.iter().chain(self.keys) {
            let Some(value) = metadata.get(&label(key)) else { continue };
            let value = match (key, value.as_u64()) {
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
        if scaling.contains_key("factor") {
            // llama.cpp reads a factor without a type as linear scaling.
            scaling.entry("rope_type").or_insert("linear".into());
        }
        values.insert("rope_scaling".to_owned(), scaling.into());
        values.insert("tie_word_embeddings".to_owned(), self.tied.into());
        if let Some(&[rows, _]) = checkpoint.shape("token_embd.weight") {
            values.entry("vocab_size").or_insert(rows.into());
        }
        let drafts = remove_drafts(&mut values, checkpoint);
        let tensors = Tensors::gguf(checkpoint, self, drafts);
        for name in self.unsupported {
            tensors.absent(name, format_args!("that variant of {} is not supported", self.name))?;
        }
        Ok((Config::new(values, "", label), tensors))
    }
}

/// Takes the layers that draft tokens out of the layer count, and returns their number. Some files
/// announce them without holding or counting them.
fn remove_drafts(values: &mut Map<String, Value>, checkpoint: &Checkpoint) -> usize {
    let count = |key| u32::try_from(values.get(key)?.as_u64()?).ok();
    if let (Some(blocks), Some(drafts)) = (count("num_hidden_layers"), count("num_nextn_predict_layers"))
        && let Some(layers) = blocks.checked_sub(drafts)
        && checkpoint.shape(&format!("blk.{layers}.nextn.eh_proj.weight")).is_some()
    {
        values.insert("num_hidden_layers".to_owned(), layers.into());
        return drafts as usize;
    }
    0
}
