//! IBM's Granite MoE: grouped-query attention and softmax routing, with four constant multipliers.

use forebay_program::{Binary, Value};

use super::Architecture;
use crate::Result;
use crate::blocks::attention::Plain;
use crate::blocks::bank::Storage;
use crate::blocks::moe::Moe;
use crate::net::Net;
use crate::source::Config;

pub const ARCHITECTURE: Architecture =
    Architecture { model_type: "granitemoe", config_root: "", layer_prefix: "model.layers.", describe };

const EMBEDDING: &str = "model.embed_tokens.weight";
const ROUTER: &str = "block_sparse_moe.router.layer.weight";
const EXPERTS: &[Storage] = &[Storage::Fused {
    gate_up: "block_sparse_moe.input_linear.weight",
    down: "block_sparse_moe.output_linear.weight",
}];

fn describe(net: &mut Net, config: &Config) -> Result<Value> {
    let multiplier = |key| config.get(key).or(1).positive();
    let residual = Binary::AddScaled(multiplier("residual_multiplier")?);
    let mut attention = Plain::read(net, config)?;
    // It has no default, because transformers and llama.cpp disagree on one.
    attention.scale = config.get("attention_multiplier").positive()?;
    let moe = Moe::read(config, ["num_local_experts", "intermediate_size"], ROUTER, EXPERTS)?;

    let x = net.embed(EMBEDDING)?;
    let x = net.scale(x, multiplier("embedding_multiplier")?)?;
    let x = net.stack(x, ROUTER, |net, _, x| {
        let y = net.rms_norm(x, "input_layernorm.weight")?;
        let y = attention.apply(net, y)?;
        let x = net.zip(x, y, residual)?;
        let y = net.rms_norm(x, "post_attention_layernorm.weight")?;
        let y = moe.apply(net, y, |_| Ok(None))?;
        Ok(net.zip(x, y, residual)?)
    })?;
    let x = net.rms_norm(x, "model.norm.weight")?;
    // The head is linear, and its input is far narrower than the logits.
    let x = net.scale(x, multiplier("logits_scaling")?.recip())?;
    net.head(x, "lm_head.weight", EMBEDDING)
}
