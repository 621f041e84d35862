//! The text model of Qwen3.8-Flash-Next: gated residual streams, DeltaNet and sparse attention in
//! turn, and hashed n-gram embeddings.

mod attention;
mod delta_net;
mod ngrams;

use attention::Attention;
use delta_net::DeltaNet;
use forebay_format::Matrix;
use forebay_program::{Param, Rounding, Transform, Unary, Value};
use ngrams::Ngrams;

use super::{Architecture, MAX_STREAMS};
use crate::Result;
use crate::blocks::bank::MLP_EXPERTS;
use crate::blocks::moe::Moe;
use crate::blocks::{Block, swiglu};
use crate::net::Net;
use crate::source::Config;

pub const ARCHITECTURE: Architecture = Architecture {
    model_type: "qwen4_exp",
    config_root: "text_config.",
    layer_prefix: "model.language_model.layers.",
    describe,
};

const EMBEDDING: &str = "model.language_model.embed_tokens.weight";
const ROUTER: &str = "mlp.gate.weight";
const DOWN: &str = "input_mix_weight_down.weight";
const SHARED: [&str; 3] = [
    "mlp.shared_expert.gate_proj.weight",
    "mlp.shared_expert.up_proj.weight",
    "mlp.shared_expert.down_proj.weight",
];

fn describe(net: &mut Net, config: &Config) -> Result<Value> {
    let streams =
        Streams { count: config.get("hc_count").whole(2..=MAX_STREAMS)?, rank: config.size("hc_lowrank")? };
    let recurrent = read_recurrent(config, net.layers)?;
    let (delta_net, attention) = (DeltaNet::read(config)?, Attention::read(net, config)?);
    let ngrams = Ngrams::read(net, config)?;
    let moe = Moe {
        normalise: config.get("norm_topk_prob").or(true).flag()?,
        ..Moe::read(config, ["num_experts", "moe_intermediate_size"], ROUTER, MLP_EXPERTS)?
    };
    let shared_inner = config.size("shared_expert_intermediate_size")?;

    let x = net.embed(EMBEDDING)?;
    let x = net.repeat(x, streams.count)?;
    let x = net.stack(x, ROUTER, |net, layer, x| {
        let x = ngrams.apply(net, layer, x)?;
        let x = streams.around(net, x, "attn_hyper_connection", |net, x| {
            if recurrent[layer] { delta_net.apply(net, x) } else { attention.apply(net, x) }
        })?;
        streams.around(net, x, "mlp_hyper_connection", |net, x| {
            moe.apply(net, x, |net| shared_expert(net, x, shared_inner).map(Some))
        })
    })?;
    let mixer = "model.language_model.hyper_connection_mixer";
    let x = stream_norm(net, x, &format!("{mixer}.hc_norm.weight"))?;
    let down = net.tensors.get(&format!("{mixer}.{DOWN}"), &[streams.rank, net.width(x)])?;
    let x = streams.blend(net, x, mixer, down)?;
    net.head(x, "lm_head.weight", EMBEDDING)
}

/// For each layer, whether it is DeltaNet.
pub fn read_recurrent(config: &Config, layers: usize) -> Result<Vec<bool>> {
    let kinds = config.get("layer_types");
    if kinds.is_set() {
        let names = [("linear_attention", true), ("full_attention", false), ("indexed_attention", false)];
        return kinds.first(layers)?.iter().map(|kind| kind.choice(&names)).collect();
    }
    let interval = config.get("full_attention_interval").or(4).size()?;
    Ok((1..=layers).map(|layer| !layer.is_multiple_of(interval)).collect())
}

fn shared_expert(net: &mut Net, x: Value, inner: usize) -> Result<Value> {
    let y = swiglu(net, x, SHARED, inner, f32::INFINITY)?;
    let gate = net.precise(x, "mlp.shared_expert_gate.weight", 1)?;
    let gate = net.sigmoid(gate, 1.0)?;
    Ok(net.mul(y, gate)?)
}

/// Gated hyper-connections. They take the place of layer norms.
struct Streams {
    count: usize,
    rank: usize,
}

impl Streams {
    /// Runs `block` on a blend of the streams `x`, and adds a multiple of its result to each.
    fn around(&self, net: &mut Net, x: Value, name: &str, block: impl Block) -> Result<Value> {
        let normed = stream_norm(net, x, &format!("{name}.hc_norm.weight"))?;
        let (down, inject) = (format!("{name}.{DOWN}"), format!("{name}.block_inject_weight.weight"));
        let [down, inject] =
            net.tensors.together([(&down, self.rank), (&inject, self.count)], net.width(x))?;
        let gains = net.matmul(normed, inject, 1, Rounding::Never)?;
        let gains = net.scale(gains, self.share())?;
        let gains = net.sigmoid(gains, 2.0)?;
        let y = self.blend(net, normed, name, down)?;
        let y = block(net, y)?;
        Ok(net.mix(y, gains, 1, Some(x))?)
    }

    /// The mean of normalised streams, with a gate on each of their values.
    ///
    /// These gates choose nothing and take a tenth of a layer's multiply-adds, so their inputs may be rounded.
    fn blend(&self, net: &mut Net, normed: Value, name: &str, down: Matrix) -> Result<Value> {
        let low = net.matmul(normed, down, 1, Rounding::Allowed)?;
        let low = net.scale(low, self.share())?;
        let low = net.map(low, Unary::Silu)?;
        let gates = net.linear(low, &format!("{name}.input_mix_weight_up.weight"), net.width(normed))?;
        let gates = net.sigmoid(gates, 1.0)?;
        let gated = net.mul(normed, gates)?;
        let mean = net.filled(self.share(), self.count)?;
        Ok(net.mix(gated, mean, self.count, None)?)
    }

    fn share(&self) -> f32 {
        (self.count as f32).recip()
    }
}

/// Normalises each stream, with weights of its own. This model's norms store their weight less 1.
fn stream_norm(net: &mut Net, x: Value, name: &str) -> Result<Value> {
    let weight = net.stored(name, &[net.width(x)], Transform::AddOne)?;
    net.rms(x, net.hidden, Some(weight))
}

/// Normalises each head, with the same weights.
fn head_norm(net: &mut Net, x: Value, name: &str, head: usize) -> Result<Value> {
    let weight = net.stored(name, &[head], Transform::AddOne)?;
    net.rms(x, head, Some(weight))
}

/// A causal depthwise convolution, then SiLU. `kernel` has a row of taps for each channel.
fn convolve(net: &mut Net, x: Value, kernel: Matrix, dilation: usize) -> Result<Value> {
    let history = net.window(x, ((kernel.cols - 1) * dilation).max(1))?;
    let kernel = net.param(Param::Stored(kernel, Transform::None))?;
    let y = net.conv(history, kernel, dilation)?;
    net.keep(history)?;
    Ok(net.map(y, Unary::Silu)?)
}
