//! DeepSeek-V2 and V3, which share a GGUF architecture, and V3.2.

use forebay_checkpoint::Checkpoint;

use super::Layout;
use crate::arch::{Architecture, deepseek};
use crate::source::{Config, Tensors};
use crate::{Error, Result};

pub const DEEPSEEK2: Layout = Layout {
    name: "deepseek2",
    complete,
    interleaved: false,
    tied: true,
    keys: &[
        ("first_k_dense_replace", "leading_dense_block_count"),
        ("q_lora_rank", "attention.q_lora_rank"),
        ("kv_lora_rank", "attention.kv_lora_rank"),
        ("qk_head_dim", "attention.key_length_mla"),
        ("v_head_dim", "attention.value_length_mla"),
        ("value_length", "attention.value_length"),
        ("n_routed_experts", "expert_count"),
        ("n_shared_experts", "expert_shared_count"),
        ("n_group", "expert_group_count"),
        ("topk_group", "expert_group_used_count"),
        ("routed_scaling_factor", "expert_weights_scale"),
        ("norm_topk_prob", "expert_weights_norm"),
        ("rope_scaling.log_multiplier", "rope.scaling.yarn_log_multiplier"),
        ("index_n_heads", "attention.indexer.head_count"),
        ("index_head_dim", "attention.indexer.key_length"),
        ("index_topk", "attention.indexer.top_k"),
    ],
    tensors: &[
        ("self_attn.q_a_proj.weight", "attn_q_a.weight"),
        ("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight"),
        ("self_attn.q_b_proj.weight", "attn_q_b.weight"),
        ("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"),
        ("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight"),
        ("self_attn.kv_b_proj.weight", "attn_kv_b.weight"),
        ("self_attn.k_b_proj.weight", "attn_k_b.weight"),
        ("self_attn.v_b_proj.weight", "attn_v_b.weight"),
        ("self_attn.indexer.wq_b.weight", "indexer.attn_q_b.weight"),
        ("self_attn.indexer.wk.weight", "indexer.attn_k.weight"),
        ("self_attn.indexer.k_norm.weight", "indexer.k_norm.weight"),
        ("self_attn.indexer.k_norm.bias", "indexer.k_norm.bias"),
        ("self_attn.indexer.weights_proj.weight", "indexer.proj.weight"),
        ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
        ("mlp.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"),
        ("mlp.shared_experts.up_proj.weight", "ffn_up_shexp.weight"),
        ("mlp.shared_experts.down_proj.weight", "ffn_down_shexp.weight"),
    ],
    merged: &[],
    split: &[],
    unsupported: &[],
};

pub const DEEPSEEK32: Layout = Layout {
    name: "deepseek32",
    complete: |config, tensors, checkpoint| {
        config.fill("scoring_func", "sigmoid");
        complete(config, tensors, checkpoint).map(|_| &deepseek::V32)
    },
    ..DEEPSEEK2
};

fn complete(config: &mut Config, _: &mut Tensors, _: &Checkpoint) -> Result<&'static Architecture> {
    // Files with `attn_kv_b` have the heads' sizes in the ordinary keys.
    let key = config.get("qk_head_dim").or_key(config.get("head_dim"));
    let value = config.get("v_head_dim").or_key(config.get("value_length"));
    let span = config.size("qk_rope_head_dim")?;
    config.set("qk_nope_head_dim", key.whole(span + 1..=1 << 20)? - span);
    config.set("v_head_dim", value.size()?);

    let multiplier = config.get("rope_scaling.log_multiplier");
    if multiplier.is_set() {
        // A file keeps only the second. They are equal in every release.
        for key in ["rope_scaling.mscale", "rope_scaling.mscale_all_dim"] {
            config.set(key, 10.0 * multiplier.number(0.0..=100.0)?);
        }
    }

    config.fill("norm_topk_prob", false);
    config.fill("routed_scaling_factor", 1);
    let sigmoid =
        config.get("scoring_func").or("softmax").choice(&[("softmax", false), ("sigmoid", true)])?;
    if !config.get("n_group").is_set() {
        restore_groups(config, sigmoid)?;
    }
    if sigmoid {
        return Ok(&deepseek::V3);
    }
    if config.size("n_group")? > 1 {
        config.set("topk_method", "group_limited_greedy");
    }
    Ok(&deepseek::V2)
}

/// Early converters wrote no groups, which would let a token choose among all experts.
fn restore_groups(config: &mut Config, sigmoid: bool) -> Result<()> {
    let key = config.get("n_group").label().to_owned();
    let (model, kept) = match (sigmoid, config.size("n_routed_experts")?, config.size("num_experts_per_tok")?)
    {
        (true, 256, 8) => ("DeepSeek-V3", 4),
        (false, 160, 6) => ("DeepSeek-V2", 3),
        // The Lite models have no groups, and are the only ones that do not scale their experts.
        (false, ..) if config.get("routed_scaling_factor").positive()? == 1.0 => {
            config.set("n_group", 1);
            return Ok(());
        }
        _ => return Err(Error::Undetermined { key, loss: "tokens could go to the wrong experts" }),
    };
    log::warn!("the file lacks `{key}`; choosing experts from the best {kept} of 8 groups, as {model} does");
    config.set("n_group", 8);
    config.set("topk_group", kept);
    Ok(())
}
