//! IBM's Granite MoE: grouped-query attention and softmax routing, with four constant multipliers.

use forebay_program::{Binary, Rope, Value};

use super::Architecture;
use crate::Result;
use crate::blocks::Heads;
use crate::blocks::bank::Storage;
use crate::blocks::moe::Moe;
use crate::blocks::rotary::{Rotary, Section};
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
    let attention = Attention::read(net, config)?;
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

struct Attention {
    heads: Heads,
    scale: f32,
    rotary: Rotary,
}

impl Attention {
    fn read(net: &Net, config: &Config) -> Result<Self> {
        let heads = Heads::read(config, net.hidden)?;
        let section = Section::of(config);
        let span = section.span(heads.width, Some(heads.width))?;
        if span != heads.width {
            let setting = section.inherited("partial_rotary_factor").or_key(config.get("qk_rope_head_dim"));
            return Err(
                setting.invalid(format!("such that all {} values of a head are rotated", heads.width))
            );
        }
        let rotary = section.rotary(net, &section.theta(), span, None)?;
        // It has no default, because transformers and llama.cpp disagree on one.
        Ok(Self { heads, scale: config.get("attention_multiplier").positive()?, rotary })
    }

    fn apply(&self, net: &mut Net, x: Value) -> Result<Value> {
        let Heads { queries, keys, width } = self.heads;
        let rope = Rope { head: width, start: 0, pairing: net.tensors.halves(), inverse: false };
        let angles = self.rotary.angles(net, 0)?;
        let q = net.linear(x, "self_attn.q_proj.weight", queries * width)?;
        let k = net.linear(x, "self_attn.k_proj.weight", keys * width)?;
        let v = net.linear(x, "self_attn.v_proj.weight", keys * width)?;
        let q = net.rope(q, angles, rope)?;
        let k = net.rope(k, angles, rope)?;
        let y = self.heads.attend(net, [q, k, v], self.scale, None)?;
        net.linear(y, "self_attn.o_proj.weight", net.hidden)
    }
}
