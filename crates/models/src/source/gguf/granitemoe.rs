//! Granite MoE.

use super::{Layout, QKV};
use crate::arch::granitemoe;

pub const GRANITEMOE: Layout = Layout {
    name: "granitemoe",
    complete: |_, _, _| Ok(&granitemoe::ARCHITECTURE),
    interleaved: true,
    tied: true,
    keys: &[
        ("num_local_experts", "expert_count"),
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ],
    tensors: &[("block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight")],
    merged: &[QKV],
    split: &[],
    unsupported: &[
        "rope_freqs.weight",
        "blk.0.attn_q.bias",
        "blk.0.attn_qkv.bias",
        "blk.0.attn_output.bias",
        "blk.0.ffn_up_shexp.weight",
    ],
};
