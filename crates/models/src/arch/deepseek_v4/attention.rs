//! Attention over a sliding window and compressed entries. One vector is both key and value for
//! all heads.

use forebay_program::{
    Attend, LogId, Pairing, Pooling, Rope, Rounding, Select, Selection, Source, Transform, Value,
};

use crate::Result;
use crate::blocks::inverse_root;
use crate::blocks::rotary::{Rotary, Section};
use crate::net::Net;
use crate::source::{Config, Setting};

/// What a layer sees beyond its window.
#[derive(Clone, Copy)]
enum Reach {
    /// Nothing.
    Window,
    /// The best of overlapping entries, one for this many positions.
    Sparse(usize),
    /// All entries, one for this many positions.
    Dense(usize),
}

pub struct Attention {
    heads: usize,
    head: usize,
    query_rank: usize,
    output_groups: usize,
    output_rank: usize,
    window: usize,
    index_heads: usize,
    index_head: usize,
    index_count: usize,
    /// For each layer.
    reach: Vec<Reach>,
    reach_key: String,
    /// For layers that have only a window.
    near: Rotary,
    /// For the others, in their window too.
    far: Rotary,
}

impl Attention {
    pub fn read(net: &Net, config: &Config) -> Result<Self> {
        config.only("num_key_value_heads", 1)?;
        let (heads, head) = (config.size("num_attention_heads")?, config.size("head_dim")?);
        let output_groups = config.size("o_groups")?;
        if !(heads * head).is_multiple_of(output_groups) {
            return Err(config.get("o_groups").invalid(format!("a divisor of {}", heads * head)));
        }
        let (reach, reach_key) = read_reach(config, net.layers)?;
        let [near, far] = read_rotaries(net, config, head)?;
        Ok(Self {
            heads,
            head,
            query_rank: config.size("q_lora_rank")?,
            output_groups,
            output_rank: config.size("o_lora_rank")?,
            window: config.size("sliding_window")?,
            index_heads: config.size("index_n_heads")?,
            index_head: config.size("index_head_dim")?,
            index_count: config.size("index_topk")?,
            reach,
            reach_key,
            near,
            far,
        })
    }

    pub fn apply(&self, net: &mut Net, layer: usize, x: Value) -> Result<Value> {
        let Self { heads, head, output_groups: groups, .. } = *self;
        let rotary = if matches!(self.reach[layer], Reach::Window) { &self.near } else { &self.far };
        let angles = rotary.angles(net, 0)?;
        let rope = tail(rotary, head);

        let latent = net.linear(x, "attn.wq_a.weight", self.query_rank)?;
        let kv = net.linear(x, "attn.wkv.weight", head)?;
        let latent = net.rms_norm(latent, "attn.q_norm.weight")?;
        let kv = net.rms_norm(kv, "attn.kv_norm.weight")?;
        let kv = net.rope(kv, angles, rope)?;
        let recent = net.window(kv, self.window)?;
        let entries = self.entries(net, self.reach[layer], x, latent)?;

        // The queries are the widest values of the model, so they come last.
        let q = net.linear(latent, "attn.wq_b.weight", heads * head)?;
        let q = net.rms(q, head, None)?;
        let queries = net.rope(q, angles, rope)?;
        let sinks = Some(net.stored("attn.attn_sink", &[heads], Transform::None)?);
        let sources = std::iter::once(Source::Window(recent)).chain(entries).collect();
        let scale = inverse_root(head);
        let y =
            net.attend(Attend { queries, heads, kv_heads: 1, value_width: head, scale, sinks, sources })?;
        net.keep(recent)?;

        // Values are rotated keys, so the result is turned back to make positions relative.
        let y = net.rope(y, angles, Rope { inverse: true, ..rope })?;
        let blocks =
            net.tensors.get("attn.wo_a.weight", &[groups * self.output_rank, heads * head / groups])?;
        let y = net.matmul(y, blocks, groups, Rounding::Allowed)?;
        net.linear(y, "attn.wo_b.weight", net.hidden)
    }

    /// The compressed entries that the layer sees.
    fn entries(&self, net: &mut Net, reach: Reach, x: Value, latent: Value) -> Result<Option<Source>> {
        let (log, selection) = match reach {
            Reach::Window => {
                let reason = format_args!("`{}` gives this layer no compressor", self.reach_key);
                return net.tensors.absent("attn.compressor.ape", reason).map(|()| None);
            }
            Reach::Dense(ratio) => (self.compress(net, x, "attn", self.head, ratio, false)?, None),
            Reach::Sparse(ratio) => {
                let log = self.compress(net, x, "attn", self.head, ratio, true)?;
                (log, self.index(net, x, latent, ratio)?)
            }
        };
        Ok(Some(Source::Log { keys: log, values: log, selection }))
    }

    /// Pools each `ratio` positions into an entry of `width` values, rotated as the first of them.
    fn compress(
        &self,
        net: &mut Net,
        x: Value,
        owner: &str,
        width: usize,
        ratio: usize,
        overlap: bool,
    ) -> Result<LogId> {
        let name = |part| format!("{owner}.compressor.{part}");
        let groups = if overlap { 2 } else { 1 };
        let values = net.precise(x, &name("wkv.weight"), groups * width)?;
        let gates = net.precise(x, &name("wgate.weight"), groups * width)?;
        let bias = net.stored(&name("ape"), &[ratio, groups * width], Transform::None)?;
        let (values, gates) = (net.window(values, groups * ratio)?, net.window(gates, groups * ratio)?);
        let entry = net.pool(values, ratio, Pooling::Gated { gates, bias, overlap })?;
        net.keep(values)?;
        net.keep(gates)?;
        let entry = net.rms_norm(entry, &name("norm.weight"))?;
        let angles = self.far.angles(net, ratio - 1)?;
        let entry = net.rope(entry, angles, tail(&self.far, width))?;
        Ok(net.store(entry, ratio)?)
    }

    /// The best entries. The paper's positive factors on the scores change no choice.
    fn index(&self, net: &mut Net, x: Value, latent: Value, ratio: usize) -> Result<Option<Selection>> {
        let keys = self.compress(net, x, "attn.indexer", self.index_head, ratio, true)?;
        let Some(count) = net.index_count(self.index_count, 1, ratio) else { return Ok(None) };
        let weights = net.precise(x, "attn.indexer.weights_proj.weight", self.index_heads)?.into();
        let q = net.linear(latent, "attn.indexer.wq_b.weight", self.index_heads * self.index_head)?;
        let angles = self.far.angles(net, 0)?;
        let queries = net.rope(q, angles, tail(&self.far, self.index_head))?;
        Ok(Some(Selection { ids: net.select(Select { queries, weights, keys, count })?, block: 1 }))
    }
}

/// Rotates the last values of each head. The builder refuses a span that is wider than the head.
fn tail(rotary: &Rotary, head: usize) -> Rope {
    Rope { head, start: head.saturating_sub(rotary.span()), pairing: Pairing::Adjacent, inverse: false }
}

/// Each layer's reach, and the key that gives it. The vendor lists ratios, and transformers names.
fn read_reach(config: &Config, layers: usize) -> Result<(Vec<Reach>, String)> {
    let rate = |name, older| config.get(&format!("compress_rates.{name}")).or_key(config.get(older));
    let (sparse_name, dense_name) = ("compressed_sparse_attention", "heavily_compressed_attention");
    let sparse = Reach::Sparse(rate(sparse_name, "compress_rate_csa").or(4).size()?);
    let dense = Reach::Dense(rate(dense_name, "compress_rate_hca").or(128).size()?);
    let named = config.get("layer_types").is_set();
    let list = config.get(if named { "layer_types" } else { "compress_ratios" });
    let reach = |item: &Setting| {
        if named {
            item.choice(&[("sliding_attention", Reach::Window), (sparse_name, sparse), (dense_name, dense)])
        } else {
            item.choice(&[(0, Reach::Window), (4, sparse), (128, dense)])
        }
    };
    Ok((list.first(layers)?.iter().map(reach).collect::<Result<_>>()?, list.label().to_owned()))
}

/// The near and the far rotation. The vendor's one scaling is for the far one, without YaRN's
/// magnitude; transformers saves an object for each.
fn read_rotaries(net: &Net, config: &Config, head: usize) -> Result<[Rotary; 2]> {
    let far_theta = config.get("compress_rope_theta");
    if config.get("rope_parameters.compress").is_set() {
        let [near, far] =
            ["rope_parameters.main", "rope_parameters.compress"].map(|key| Section { config, key });
        let far_theta = far.get("rope_theta").or_key(far_theta);
        return Ok([
            near.rotary(net, &near.theta(), near.span(head, None)?, None)?,
            far.rotary(net, &far_theta, far.span(head, None)?, None)?,
        ]);
    }
    let section = Section::of(config);
    let span = section.span(head, None)?;
    let near_theta = config.get("rope_theta").or_key(section.theta());
    Ok([Rotary::plain(&near_theta, span)?, section.rotary(net, &far_theta, span, Some(1.0))?])
}
