//! DeepSeek-V4, as llama.cpp and ds4 write it.

use forebay_checkpoint::Checkpoint;

use super::Layout;
use crate::Result;
use crate::arch::{Architecture, deepseek_v4};
use crate::source::{Config, Tensors};

pub const DEEPSEEK4: Layout = Layout {
    name: "deepseek4",
    complete,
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
    merged: &[],
    split: &[],
    unsupported: &[],
};

/// ds4 always applies V4's YaRN, so its files need not state it.
fn complete(config: &mut Config, _: &mut Tensors, _: &Checkpoint) -> Result<&'static Architecture> {
    config.fill("rope_scaling.rope_type", "yarn");
    if config.only("rope_scaling.rope_type", "yarn").is_ok() {
        for (key, value) in
            [("rope_scaling.factor", 16), ("rope_scaling.original_max_position_embeddings", 65_536)]
        {
            let setting = config.get(key);
            if !setting.is_set() {
                log::warn!("the file lacks `{}`; using DeepSeek-V4's {value}", setting.label());
                config.set(key, value);
            }
        }
    }
    Ok(&deepseek_v4::ARCHITECTURE)
}
