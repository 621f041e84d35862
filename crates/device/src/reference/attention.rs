//! Attention, and the selection of what it sees.
//!
//! Keys are cut into spans at multiples of [`SPAN`]. Each span's softmax is computed from scratch,
//! and the spans are merged in order. A score is summed over the head's entries in order, and a
//! span's values over its keys in order. Keys that a query cannot see are never read.

use std::ops::Range;

use forebay_program::NO_ID;

use super::math::{exp, exponentiate, larger};
use super::routing::rank;
use super::rows::accumulate;
use super::state::{Entries, History, Stored};

/// Keys in a span.
pub const SPAN: usize = 64;

/// A source, for one sequence. Its keys are numbered by position or entry, or under a selection by
/// their place among the keys that are seen.
#[derive(Clone, Copy)]
pub enum Keys<'a> {
    /// The latest positions.
    Window(History<'a>),
    /// Entries of logs.
    Log {
        /// The pool of pages.
        pool: &'a [u8],
        /// The keys.
        keys: Entries<'a>,
        /// The values.
        values: Entries<'a>,
        /// What one query sees of them.
        chosen: Option<Chosen<'a>>,
    },
}

/// One query's selection.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    ids: &'a [u32],
    block: usize,
    /// The entries after the last whole block.
    tail: (usize, usize),
}

impl<'a> Chosen<'a> {
    /// A row of a `Select` op's result, among `entries` entries in blocks of `block`.
    pub fn new(ids: &'a [u32], block: usize, entries: usize) -> Self {
        let ids = &ids[..ids.partition_point(|&id| id != NO_ID)];
        Self { ids, block, tail: (entries - entries % block, entries % block) }
    }

    #[inline(always)]
    fn entry(&self, key: usize) -> usize {
        match self.ids.get(key / self.block) {
            Some(&id) => id as usize * self.block + key % self.block,
            None => self.tail.0 + key % self.block,
        }
    }
}

impl<'a> Keys<'a> {
    /// The keys that a query sees.
    #[inline(always)]
    pub fn visible(&self, position: usize) -> Range<usize> {
        match self {
            Self::Window(history) => (position + 1).saturating_sub(history.depth())..position + 1,
            Self::Log { chosen: Some(chosen), .. } => 0..chosen.ids.len() * chosen.block + chosen.tail.1,
            Self::Log { keys, .. } => 0..keys.count(position),
        }
    }

    /// A key and its value for one of `heads` key heads.
    #[inline(always)]
    pub fn get(&self, key: usize, head: Head) -> [Stored<'a>; 2] {
        let [keys, values] = match self {
            Self::Window(history) => [Stored::F32(history.at(key)); 2],
            Self::Log { pool, keys, values, chosen } => {
                let entry = chosen.map_or(key, |chosen| chosen.entry(key));
                [keys.get(pool, entry), values.get(pool, entry)]
            }
        };
        [
            keys.slice(head.key..head.key + head.key_width),
            values.slice(head.value..head.value + head.value_width),
        ]
    }

    /// Where key head `index` of `heads` lies in this source's rows.
    pub fn head(&self, index: usize, heads: usize, value_width: usize) -> Head {
        let [keys, values] = match self {
            Self::Window(history) => [history.width; 2],
            Self::Log { keys, values, .. } => [keys.log.width, values.log.width],
        };
        Head {
            key: keys / heads * index,
            key_width: keys / heads,
            value: values / heads * index,
            value_width,
        }
    }
}

/// The columns of one key head.
#[derive(Clone, Copy)]
pub struct Head {
    key: usize,
    key_width: usize,
    value: usize,
    value_width: usize,
}

/// Cuts keys into spans.
#[inline(always)]
pub fn spans(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (keys.start / SPAN..keys.end.div_ceil(SPAN))
        .map(move |span| keys.start.max(span * SPAN)..keys.end.min((span + 1) * SPAN))
}

/// The largest score so far, and the sum of `exp(score - max)`.
#[derive(Clone, Copy)]
pub struct Softmax {
    max: f32,
    sum: f32,
}

impl Softmax {
    /// Before any key. The output starts as zeros.
    #[inline(always)]
    pub fn start(sink: Option<f32>) -> Self {
        sink.map_or(Self { max: f32::NEG_INFINITY, sum: 0.0 }, |max| Self { max, sum: 1.0 })
    }

    /// Turns a span's dot products into the weights of its values.
    #[inline(always)]
    pub fn span(scores: &mut [f32], scale: f32) -> Self {
        scores.iter_mut().for_each(|score| *score *= scale);
        let (max, sum) = exponentiate(scores);
        Self { max, sum }
    }

    /// Adds a span, whose weighted values sum to `part`.
    #[inline(always)]
    pub fn merge(&mut self, span: Self, part: &[f32], out: &mut [f32]) {
        let max = larger(self.max, span.max);
        let (old, new) = (exp(self.max - max), exp(span.max - max));
        *self = Self { max, sum: span.sum.mul_add(new, self.sum * old) };
        for (out, &part) in out.iter_mut().zip(part) {
            *out = part.mul_add(new, *out * old);
        }
    }

    /// Normalises the output.
    #[inline(always)]
    pub fn finish(self, out: &mut [f32]) {
        let factor = 1.0 / self.sum;
        out.iter_mut().for_each(|out| *out *= factor);
    }
}

#[inline(always)]
fn dot_in_order(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| a.mul_add(*b, sum))
}

/// [`Op::Attend`](forebay_program::Op::Attend), for one query head.
pub fn attend<'a>(
    query: &[f32],
    position: usize,
    sources: impl Iterator<Item = (Keys<'a>, Head)>,
    scale: f32,
    sink: Option<f32>,
    out: &mut [f32],
) {
    let (mut key, mut value, mut part) = (vec![0.0; query.len()], vec![0.0; out.len()], vec![0.0; out.len()]);
    let mut softmax = Softmax::start(sink);
    out.fill(0.0);
    for (source, head) in sources {
        for span in spans(source.visible(position)) {
            let scores = &mut [0.0; SPAN][..span.len()];
            for (score, index) in scores.iter_mut().zip(span.clone()) {
                source.get(index, head)[0].widen(&mut key);
                *score = dot_in_order(query, &key);
            }
            let weights = Softmax::span(scores, scale);
            part.fill(0.0);
            for (&weight, index) in scores.iter().zip(span) {
                source.get(index, head)[1].widen(&mut value);
                accumulate(&value, weight, &mut part);
            }
            softmax.merge(weights, &part, out);
        }
    }
    softmax.finish(out);
}

/// Adds one head's term to an entry's score in a `Select` op. Heads are added in order.
#[inline(always)]
pub fn index_term(score: f32, dot: f32, weight: f32) -> f32 {
    larger(dot, 0.0).mul_add(weight, score)
}

/// The scores of a `Select` op for entries `first..`.
pub fn index_scores(
    queries: &[f32],
    weights: &[f32],
    pool: &[u8],
    keys: Entries,
    first: usize,
    out: &mut [f32],
) {
    let mut key = vec![0.0; keys.log.width];
    for (out, entry) in out.iter_mut().zip(first..) {
        keys.get(pool, entry).widen(&mut key);
        let heads = queries.chunks_exact(key.len()).zip(weights);
        *out =
            heads.fold(0.0, |score, (query, &weight)| index_term(score, dot_in_order(query, &key), weight));
    }
}

/// The result of a `Select` op, from the scores of all visible entries. `order` is scratch.
pub fn choose(scores: &[f32], order: &mut Vec<u32>, out: &mut [u32]) {
    order.clear();
    order.extend(0..scores.len() as u32);
    if scores.len() > out.len() {
        order.select_nth_unstable_by(out.len(), |&a, &b| rank(scores, a, b));
        order.truncate(out.len());
        order.sort_unstable();
    }
    let (chosen, padding) = out.split_at_mut(order.len());
    chosen.copy_from_slice(order);
    padding.fill(NO_ID);
}
