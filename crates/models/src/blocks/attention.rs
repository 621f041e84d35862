//! Grouped-query attention.

use forebay_program::{Attend, Rope, Rounding, Selection, Source, Transform, Value};

use super::inverse_root;
use super::rotary::{Rotary, Section};
use crate::Result;
use crate::net::Net;
use crate::source::Config;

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

    /// Queries, keys and values. `query_width` is that of a head, with anything that follows it.
    pub fn project(self, net: &mut Net, x: Value, query_width: usize) -> Result<[Value; 3]> {
        let parts = [
            ("self_attn.q_proj.weight", self.queries * query_width),
            ("self_attn.k_proj.weight", self.keys * self.width),
            ("self_attn.v_proj.weight", self.keys * self.width),
        ];
        let matrices = net.tensors.together(parts, net.hidden)?;
        let [q, k, v] = matrices.map(|matrix| net.matmul(x, matrix, 1, Rounding::Allowed));
        Ok([q?, k?, v?])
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

/// Attention to all earlier positions, with whole heads rotated by halves.
pub struct Plain {
    heads: Heads,
    rotary: Rotary,
    /// Multiplies the scores.
    pub scale: f32,
    /// Whether each head of the queries and keys is normalised before its rotation.
    pub normed: bool,
}

impl Plain {
    pub fn read(net: &Net, config: &Config) -> Result<Self> {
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
        Ok(Self { heads, rotary, scale: inverse_root(heads.width), normed: false })
    }

    pub fn apply(&self, net: &mut Net, x: Value) -> Result<Value> {
        let angles = self.rotary.angles(net, 0)?;
        let [q, k, v] = self.heads.project(net, x, self.heads.width)?;
        let q = self.place(net, q, "self_attn.q_norm.weight", angles)?;
        let k = self.place(net, k, "self_attn.k_norm.weight", angles)?;
        let y = self.heads.attend(net, [q, k, v], self.scale, None)?;
        net.linear(y, "self_attn.o_proj.weight", net.hidden)
    }

    fn place(&self, net: &mut Net, mut x: Value, norm: &str, angles: Value) -> Result<Value> {
        let head = self.heads.width;
        if self.normed {
            let weight = net.stored(norm, &[head], Transform::None)?;
            x = net.rms(x, head, Some(weight))?;
        }
        let rope = Rope { head, start: 0, pairing: net.tensors.halves(), inverse: false };
        Ok(net.rope(x, angles, rope)?)
    }
}
