//! Parts that architectures have in common.

pub mod attention;
pub mod bank;
pub mod moe;
pub mod rotary;

use forebay_program::{Binary, Value};

use crate::Result;
use crate::net::Net;

/// The gate, up and down matrices of a layer without experts.
pub const DENSE: [&str; 3] = ["mlp.gate_proj.weight", "mlp.up_proj.weight", "mlp.down_proj.weight"];

/// `down(silu(gate(x)) * up(x))` with `inner` values in between, clamped at `limit`.
pub fn swiglu(
    net: &mut Net,
    x: Value,
    [gate, up, down]: [&str; 3],
    inner: usize,
    limit: f32,
) -> Result<Value> {
    let gate = net.linear(x, gate, inner)?;
    let up = net.linear(x, up, inner)?;
    let product = net.zip(gate, up, Binary::SwiGlu { limit })?;
    net.linear(product, down, net.hidden)
}

/// `1 / sqrt(width)`, the usual scale of a dot product.
pub fn inverse_root(width: usize) -> f32 {
    (width as f64).sqrt().recip() as f32
}
