//! Qwen3 MoE and Qwen3.8-Flash-Next.

use forebay_checkpoint::Checkpoint;

use super::{Layout, QKV};
use crate::Result;
use crate::arch::{Architecture, qwen3_moe, qwen4_exp};
use crate::net::MAX_LAYERS;
use crate::source::{Config, Tensors};

pub const QWEN3MOE: Layout = Layout {
    name: "qwen3moe",
    complete: |config, _, _| {
        config.set("norm_topk_prob", true);
        Ok(&qwen3_moe::ARCHITECTURE)
    },
    interleaved: false,
    tied: true,
    keys: &[("num_experts", "expert_count")],
    tensors: &[],
    merged: &[QKV],
    split: &[],
    unsupported: &["blk.0.attn_q.bias", "blk.0.attn_qkv.bias", "blk.0.attn_output.bias"],
};

pub const QWEN4EXP: Layout = Layout {
    name: "qwen4exp",
    complete,
    keys: &[
        ("num_experts", "expert_count"),
        ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
        ("hc_count", "hyper_connection.count"),
        ("hc_lowrank", "hyper_connection.low_rank"),
        ("full_attention_interval", "full_attention_interval"),
        ("recurrent_layers", "attention.recurrent_layers"),
        ("indexer_compress_ratio", "attention.compress_ratios"),
        ("indexer_n_heads", "attention.indexer.head_count"),
        ("indexer_head_dim", "attention.indexer.key_length"),
        ("indexer_budget", "attention.indexer.top_k"),
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
        ("linear_value_head_dim", "ssm.inner_size"),
        ("ple_layer_ids", "ple.layers"),
        ("ngram_size", "ple.ngram_size"),
        ("heads_per_ngram", "ple.heads_per_ngram"),
        ("ple_conv_kernel_size", "ple.conv_kernel"),
        ("eos_token_id", "ple.eos_token_id"),
        ("ple_multipliers", "ple.layer_multipliers"),
        ("ple_sizes", "ple.head_vocab_sizes"),
        ("ple_offsets", "ple.head_offsets"),
    ],
    tensors: &[
        ("model.language_model.embed_tokens.weight", "token_embd.weight"),
        ("model.language_model.hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight"),
        ("model.language_model.hyper_connection_mixer.input_mix_weight_down.weight", "output_hc_down.weight"),
        ("model.language_model.hyper_connection_mixer.input_mix_weight_up.weight", "output_hc_up.weight"),
        ("attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight"),
        ("attn_hyper_connection.input_mix_weight_down.weight", "hc_attn_down.weight"),
        ("attn_hyper_connection.input_mix_weight_up.weight", "hc_attn_up.weight"),
        ("attn_hyper_connection.block_inject_weight.weight", "hc_attn_inject.weight"),
        ("mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight"),
        ("mlp_hyper_connection.input_mix_weight_down.weight", "hc_ffn_down.weight"),
        ("mlp_hyper_connection.input_mix_weight_up.weight", "hc_ffn_up.weight"),
        ("mlp_hyper_connection.block_inject_weight.weight", "hc_ffn_inject.weight"),
        ("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"),
        ("linear_attn.in_proj_z.weight", "attn_gate.weight"),
        ("linear_attn.in_proj_a.weight", "ssm_alpha.weight"),
        ("linear_attn.in_proj_b.weight", "ssm_beta.weight"),
        ("linear_attn.conv1d.weight", "ssm_conv1d.weight"),
        ("linear_attn.A_log", "ssm_a"),
        ("linear_attn.dt_bias", "ssm_dt.bias"),
        ("linear_attn.norm.weight", "ssm_norm.weight"),
        ("linear_attn.out_proj.weight", "ssm_out.weight"),
        ("self_attn.indexer.q_layernorm.weight", "indexer.q_norm.weight"),
        ("self_attn.indexer.k_layernorm.weight", "indexer.k_norm.weight"),
        ("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
        ("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"),
        ("mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"),
        ("mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"),
        ("ple.key_proj.weight", "ple_key.weight"),
        ("ple.value_proj.weight", "ple_value.weight"),
        ("ple.conv1d.weight", "ple_conv1d.weight"),
        ("ple.norm_key.weight", "ple_norm_key.weight"),
        ("ple.norm_query.weight", "ple_norm_query.weight"),
        ("ple.norm_conv.weight", "ple_norm_conv.weight"),
    ],
    merged: &[
        QKV,
        ("attn_hyper_connection.input_mix_weight_down.weight", "hc_attn_down_inject.weight"),
        ("mlp_hyper_connection.input_mix_weight_down.weight", "hc_ffn_down_inject.weight"),
        ("linear_attn.in_proj_qkv.weight", "attn_qkv_gate.weight"),
        ("linear_attn.in_proj_b.weight", "ssm_beta_alpha.weight"),
    ],
    split: &[("self_attn.indexer.index_qk_proj.weight", ["indexer.q_proj.weight", "indexer.k_proj.weight"])],
    ..QWEN3MOE
};

/// Positions in a block of the released model's indexer.
const BLOCK: usize = 4;

fn complete(config: &mut Config, tensors: &mut Tensors, _: &Checkpoint) -> Result<&'static Architecture> {
    config.set("output_gate_type", "sigmoid");
    let (heads, inner) = (config.size("linear_num_value_heads")?, config.get("linear_value_head_dim"));
    if !inner.size()?.is_multiple_of(heads) {
        return Err(inner.invalid(format!("a multiple of the {heads} value heads")));
    }
    config.set("linear_value_head_dim", inner.size()? / heads);

    let layers = config.get("num_hidden_layers").whole(1..=MAX_LAYERS)?;
    let recurrent = config.get("recurrent_layers");
    if recurrent.is_set() {
        let kinds = [(true, "linear_attention"), (false, "full_attention")];
        let kinds = recurrent.spread(layers)?.into_iter().map(|flag| flag.choice(&kinds));
        config.set("layer_types", kinds.collect::<Result<Vec<_>>>()?);
    }
    config.set("indexer_compress_ratio", block(config, layers)?);
    if config.get("ple_layer_ids").is_set() {
        ngrams(config, tensors, layers)?;
    }
    Ok(&qwen4_exp::ARCHITECTURE)
}

/// The one block size that the attention layers' ratios give. With transformers 5.27, llama.cpp's
/// converter writes zeros, which llama.cpp takes for dense attention.
fn block(config: &Config, layers: usize) -> Result<usize> {
    let setting = config.get("indexer_compress_ratio").or(0);
    let (mut block, mut lost) = (None, false);
    for (ratio, recurrent) in setting.spread(layers)?.iter().zip(qwen4_exp::read_recurrent(config, layers)?) {
        match ratio.whole(0..=1 << 20)? {
            _ if recurrent => {}
            0 => lost = true,
            size if *block.get_or_insert(size) == size => {}
            _ => return Err(ratio.invalid("the same in all attention layers")),
        }
    }
    let block = block.unwrap_or(BLOCK);
    if lost {
        let key = setting.label();
        log::warn!("`{key}` is 0 or absent for sparse attention layers; using blocks of {block} tokens");
    }
    Ok(block)
}

/// A file has one table, outside the layers, and the constants of its hash are keys.
fn ngrams(config: &mut Config, tensors: &mut Tensors, layers: usize) -> Result<()> {
    let ids = config.get("ple_layer_ids");
    let id = match &ids.list()?.collect::<Vec<_>>()[..] {
        [] => return Ok(()),
        [id] => id.whole(0..=layers - 1)?,
        _ => return Err(ids.invalid("a list of one layer")),
    };
    config.set("ple_layer_ids", [id + 1]);
    let table = tensors.any("per_layer_token_embd.weight")?;
    config.set("ple_embed_dim", table.cols.saturating_mul(config.get("ple_sizes").list()?.len()));
    config.set("split_ngram_parts", 1);
    tensors.provide("ple.ple_embedding.ngram_embedding.shard_0.weight", table);
    Ok(())
}
