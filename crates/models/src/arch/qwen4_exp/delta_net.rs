//! Gated DeltaNet: linear attention whose state is one matrix for each head.

use std::ops::Range;

use forebay_format::Matrix;
use forebay_program::{Norm, NormKind, Rounding, Transform, Unary, Value};

use super::convolve;
use crate::Result;
use crate::blocks::inverse_root;
use crate::net::Net;
use crate::source::Config;

/// The model fixes this, whatever its other norms use.
const L2_EPS: f32 = 1e-6;

pub struct DeltaNet {
    key_heads: usize,
    key_head: usize,
    heads: usize,
    head: usize,
    taps: usize,
    gate: Unary,
}

impl DeltaNet {
    pub fn read(config: &Config) -> Result<Self> {
        let gates = [("sigmoid", Unary::Sigmoid { scale: 1.0, bias: 0.0 }), ("silu", Unary::Silu)];
        Ok(Self {
            key_heads: config.size("linear_num_key_heads")?,
            key_head: config.size("linear_key_head_dim")?,
            heads: config.size("linear_num_value_heads")?,
            head: config.size("linear_value_head_dim")?,
            taps: config.size("linear_conv_kernel_dim")?,
            gate: config.get("output_gate_type").or("silu").choice(&gates)?,
        })
    }

    pub fn apply(&self, net: &mut Net, x: Value) -> Result<Value> {
        let Self { key_heads, key_head, heads, head, .. } = *self;
        let (keys, values) = (key_heads * key_head, heads * head);
        let channels = 2 * keys + values;
        let wide = [("linear_attn.in_proj_qkv.weight", channels), ("linear_attn.in_proj_z.weight", values)];
        let narrow = [("linear_attn.in_proj_b.weight", heads), ("linear_attn.in_proj_a.weight", heads)];
        let [projection, gate] = net.tensors.together(wide, net.hidden)?;
        let [beta, step] = net.tensors.together(narrow, net.hidden)?;
        let kernel = net.tensors.get("linear_attn.conv1d.weight", &[channels, 1, self.taps])?;
        let part = |net: &mut Net, rows: Range<usize>| {
            let y = net.matmul(x, projection.slice(rows.clone())?, 1, Rounding::Allowed)?;
            convolve(net, y, kernel.slice(rows)?, 1)
        };
        let unit = |weight| Norm { kind: NormKind::L2, group: key_head, eps: L2_EPS, weight };
        let q = part(net, 0..keys)?;
        let scale = net.filled(inverse_root(key_head), key_head)?;
        let q = net.norm(q, unit(Some(scale)))?;
        let k = part(net, keys..2 * keys)?;
        let k = net.norm(k, unit(None))?;
        let v = part(net, 2 * keys..channels)?;

        // Before the recurrence, so that a device need not wait for it afterwards.
        let gate = net.matmul(x, gate, 1, Rounding::Allowed)?;
        let gate = net.map(gate, self.gate)?;
        let decay = self.decay(net, x, step)?;
        let beta = net.matmul(x, beta, 1, Rounding::Allowed)?;
        let beta = net.sigmoid(beta, 1.0)?;
        let sharing = net.tensors.sharing();
        let y = net.delta_rule([q, k, v], decay, beta, key_heads, sharing)?;

        // The only norm of the model that stores its whole weight.
        let weight = net.stored("linear_attn.norm.weight", &[head], Transform::None)?;
        let y = net.rms(y, head, Some(weight))?;
        let y = net.mul(y, gate)?;
        net.linear(y, "linear_attn.out_proj.weight", net.hidden)
    }

    /// `exp(-exp(A_log) * softplus(a + dt_bias))`.
    fn decay(&self, net: &mut Net, x: Value, step: Matrix) -> Result<Value> {
        let bias = net.stored("linear_attn.dt_bias", &[self.heads], Transform::None)?;
        let rate = net.stored("linear_attn.A_log", &[self.heads], Transform::NegExp)?;
        let step = net.matmul(x, step, 1, Rounding::Allowed)?;
        let step = net.add(step, bias)?;
        let step = net.map(step, Unary::Softplus)?;
        let exponent = net.mul(step, rate)?;
        Ok(net.map(exponent, Unary::Exp)?)
    }
}
