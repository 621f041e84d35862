//! What is kept of a run, and how two runs are compared.

use std::collections::BTreeMap;
use std::ops::Range;

use forebay_device::{Error, Pages};
use xxhash_rust::xxh3::xxh3_64;

/// Rows that are kept whole, evenly spaced. Of the others only digests are.
const SAMPLES: usize = 48;

struct Digest {
    /// One for each span.
    hashes: Vec<u64>,
    top: usize,
    /// Where it lies among the samples, if it is one.
    sample: Option<usize>,
}

/// The rows of one sequence by position. A row is some values side by side, or just the logits.
pub struct Trace {
    spans: Vec<Range<usize>>,
    tokens: usize,
    rows: BTreeMap<usize, Digest>,
    samples: Pages,
}

/// The first of the largest.
pub fn top(row: &[f32]) -> usize {
    (1..row.len()).fold(0, |best, index| if row[index] > row[best] { index } else { best })
}

impl Trace {
    /// An upper bound of the memory of one.
    pub fn bytes(widths: &[usize], tokens: usize) -> usize {
        SAMPLES * widths.iter().sum::<usize>() * size_of::<f32>() + tokens * (widths.len() * 8 + 160)
    }

    pub fn new(widths: &[usize], tokens: usize) -> Result<Self, Error> {
        let spans = widths.iter().scan(0, |end, width| {
            *end += width;
            Some(*end - width..*end)
        });
        let samples = Pages::new(Self::bytes(widths, 0))?;
        Ok(Self { spans: spans.collect(), tokens, rows: BTreeMap::new(), samples })
    }

    pub fn record(&mut self, position: usize, row: &[f32]) {
        let hashes = self.spans.iter().map(|span| xxh3_64(bytemuck::cast_slice(&row[span.clone()])));
        let [index, next] = [position, position + 1].map(|at| at * SAMPLES / self.tokens);
        let sample = (next > index).then_some(index * row.len());
        if let Some(start) = sample {
            bytemuck::cast_slice_mut(&mut self.samples)[start..][..row.len()].copy_from_slice(row);
        }
        self.rows.insert(position, Digest { hashes: hashes.collect(), top: top(row), sample });
    }

    fn sample(&self, digest: &Digest, span: usize) -> Option<&[f32]> {
        Some(&bytemuck::cast_slice(&self.samples)[digest.sample?..][self.spans[span].clone()])
    }
}

/// Two runs, at the positions that both have. The last position is always one, and a sample.
#[derive(Clone, Copy)]
pub struct Pair<'a>(pub &'a Trace, pub &'a Trace);

impl<'a> Pair<'a> {
    fn common(self) -> impl Iterator<Item = (usize, &'a Digest, &'a Digest)> {
        self.0.rows.iter().filter_map(move |(position, a)| Some((*position, a, self.1.rows.get(position)?)))
    }

    pub fn rows(self) -> usize {
        self.common().count()
    }

    /// The positions at which any bit of a span differs.
    pub fn differing(self, span: usize) -> Vec<usize> {
        self.common().filter(|(_, a, b)| a.hashes[span] != b.hashes[span]).map(|(at, ..)| at).collect()
    }

    /// The share of rows with the same largest entry.
    pub fn agreement(self) -> f64 {
        self.common().filter(|(_, a, b)| a.top == b.top).count() as f64 / self.rows() as f64
    }

    /// The median and the largest of a distance over the samples of a span.
    pub fn spread(self, span: usize, distance: impl Fn(&[f32], &[f32]) -> f64) -> [f64; 2] {
        let rows = self.common().filter_map(|(_, a, b)| self.0.sample(a, span).zip(self.1.sample(b, span)));
        let mut all: Vec<_> = rows.map(|(a, b)| distance(a, b)).collect();
        all.sort_by(f64::total_cmp);
        [all[all.len() / 2], all[all.len() - 1]]
    }
}

fn wide(row: &[f32]) -> impl Iterator<Item = f64> {
    row.iter().map(|&x| f64::from(x))
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f64 {
    wide(a).zip(wide(b)).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

/// The length of the difference, over that of the longer row.
pub fn relative_difference(a: &[f32], b: &[f32]) -> f64 {
    let [own, other] = [a, b].map(|row| wide(row).map(|x| x * x).sum::<f64>());
    let difference: f64 = wide(a).zip(wide(b)).map(|(a, b)| (a - b) * (a - b)).sum();
    (difference / own.max(other).max(f64::MIN_POSITIVE)).sqrt()
}

/// In nats: KL(p || q), for the softmax of each row of logits.
pub fn divergence(p: &[f32], q: &[f32]) -> f64 {
    let [p_total, q_total] = [p, q].map(|row| {
        let peak = f64::from(row[top(row)]);
        peak + wide(row).map(|x| (x - peak).exp()).sum::<f64>().ln()
    });
    let terms = wide(p).zip(wide(q)).map(|(p, q)| (p - p_total).exp() * (p - p_total - (q - q_total)));
    terms.sum::<f64>().max(0.0)
}
