//! Parts that architectures have in common.

pub mod bank;
pub mod moe;
pub mod rotary;

use forebay_program::{Attend, Binary, Selection, Source, Value};

use crate::Result;
use crate::net::Net;
use crate::source::Config;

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

/// The heads of grouped-query attention.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
}

impl Heads {
    pub fn read(config: &Config, hidden: usize) -> Result<Self> {
        let queries = config.get("num_attention_heads").whole(1..=hidden)?;
        let keys = config.get("num_key_value_heads").or(queries).size()?;
        Ok(Self { queries, keys, width: config.get("head_dim").or(hidden / queries).size()? })
    }

    /// Stores this step's keys and values, and attends to all so far or to a selection of them.
    pub fn attend(
        self,
        net: &mut Net,
        [queries, keys, values]: [Value; 3],
        scale: f32,
        selection: Option<Selection>,
    ) -> Result<Value> {
        let (keys, values) = (net.store(keys, 1)?, net.store(values, 1)?);
        Ok(net.attend(Attend {
            queries,
            heads: self.queries,
            kv_heads: self.keys,
            value_width: self.width,
            scale,
            sinks: None,
            sources: vec![Source::Log { keys, values, selection }],
        })?)
    }
}

/// `1 / sqrt(width)`, the usual scale of a dot product.
pub fn inverse_root(width: usize) -> f32 {
    (width as f64).sqrt().recip() as f32
}
