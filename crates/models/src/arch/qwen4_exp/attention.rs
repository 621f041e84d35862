//! Gated attention over the blocks of positions that an indexer chooses.

use forebay_program::{PAGE, Pooling, Rope, Rounding, Runs, Select, Selection, Value};

use super::head_norm;
use crate::Result;
use crate::blocks::attention::Heads;
use crate::blocks::inverse_root;
use crate::blocks::rotary::{Rotary, Section};
use crate::net::Net;
use crate::source::Config;

pub struct Attention {
    heads: Heads,
    rotary: Rotary,
    index_heads: usize,
    index_head: usize,
    /// Positions in a block.
    block: usize,
    /// Positions that a query sees in whole blocks.
    budget: usize,
}

impl Attention {
    pub fn read(net: &Net, config: &Config) -> Result<Self> {
        config.only("indexer_kv_heads", 1)?;
        let heads = Heads::read(config, net.hidden)?;
        // Text has the same position on all axes, so M-RoPE's sections change nothing.
        let section = Section::of(config);
        let rotary =
            section.rotary(net, &section.theta(), section.span(heads.width, Some(heads.width))?, None)?;
        let (block, budget) = (config.size("indexer_compress_ratio")?, config.size("indexer_budget")?);
        if !PAGE.is_multiple_of(block) {
            return Err(config.get("indexer_compress_ratio").invalid(format!("a divisor of {PAGE}")));
        }
        if !budget.is_multiple_of(block) {
            return Err(config.get("indexer_budget").invalid(format!("a multiple of the block of {block}")));
        }
        let (index_heads, index_head) = (config.size("indexer_n_heads")?, config.size("indexer_head_dim")?);
        Ok(Self { heads, rotary, index_heads, index_head, block, budget })
    }

    pub fn apply(&self, net: &mut Net, x: Value) -> Result<Value> {
        let Heads { queries, width, .. } = self.heads;
        let selection = self.index(net, x)?;
        // Each head's query is followed by its gate.
        let [both, k, v] = self.heads.project(net, x, 2 * width)?;
        let half = |offset| Runs { offset, len: width, stride: 2 * width, count: queries };
        let (q, gate) = (net.copy(both, half(0))?, net.copy(both, half(width))?);
        let q = self.place(net, q, "self_attn.q_norm.weight", width, 0)?;
        let k = self.place(net, k, "self_attn.k_norm.weight", width, 0)?;
        let y = self.heads.attend(net, [q, k, v], inverse_root(width), selection)?;
        let gate = net.sigmoid(gate, 1.0)?;
        let y = net.mul(y, gate)?;
        net.linear(y, "self_attn.o_proj.weight", net.hidden)
    }

    /// The best blocks. A block's key is the mean of its positions' raw keys.
    fn index(&self, net: &mut Net, x: Value) -> Result<Option<Selection>> {
        let (head, block) = (self.index_head, self.block);
        let rows = [self.index_heads * head, head];
        let [query, key] = net.tensors.apart("self_attn.indexer.index_qk_proj.weight", rows, net.hidden)?;
        let raw = net.matmul(x, key, 1, Rounding::Never)?;
        let raw = net.window(raw, self.block)?;
        let k = net.pool(raw, self.block, Pooling::Mean)?;
        net.keep(raw)?;
        let k = self.place(net, k, "self_attn.indexer.k_layernorm.weight", head, self.block - 1)?;
        let keys = net.store(k, self.block)?;
        let Some(count) = net.index_count(self.budget, block, block) else { return Ok(None) };
        let q = net.matmul(x, query, 1, Rounding::Allowed)?;
        let queries = self.place(net, q, "self_attn.indexer.q_layernorm.weight", head, 0)?;
        let weights = net.filled(1.0, self.index_heads)?.into();
        Ok(Some(Selection { ids: net.select(Select { queries, weights, keys, count })?, block }))
    }

    /// Normalises each head and rotates its start for the position `lag` before the token's.
    fn place(&self, net: &mut Net, x: Value, norm: &str, head: usize, lag: usize) -> Result<Value> {
        let x = head_norm(net, x, norm, head)?;
        let angles = self.rotary.angles(net, lag)?;
        let rope = Rope { head, start: 0, pairing: net.tensors.halves(), inverse: false };
        Ok(net.rope(x, angles, rope)?)
    }
}
