//! Ops that combine a row with those just before it.

use forebay_program::Sharing;

use super::math::{exp, larger};
use super::rows::accumulate;
use super::state::History;

/// [`Op::Conv`](forebay_program::Op::Conv). Taps are summed oldest first.
#[inline(always)]
pub fn conv(x: History, position: usize, kernel: &[f32], dilation: usize, out: &mut [f32]) {
    let taps = kernel.len() / x.width;
    out.fill(0.0);
    for tap in 0..taps {
        let Some(source) = position.checked_sub((taps - 1 - tap) * dilation) else { continue };
        for ((out, &x), weights) in out.iter_mut().zip(x.at(source)).zip(kernel.chunks_exact(taps)) {
            *out = x.mul_add(weights[tap], *out);
        }
    }
}

/// The first position of the group that `position` ends, if it ends one.
#[inline(always)]
fn finished_group(position: usize, stride: usize) -> Option<usize> {
    (position + 1).is_multiple_of(stride).then(|| position + 1 - stride)
}

/// [`Op::Pool`](forebay_program::Op::Pool) by the mean, summed oldest first.
#[inline(always)]
pub fn pool_mean(x: History, position: usize, stride: usize, out: &mut [f32]) {
    out.fill(0.0);
    let Some(first) = finished_group(position, stride) else { return };
    for source in first..=position {
        accumulate(x.at(source), 1.0 / stride as f32, out);
    }
}

/// [`Op::Pool`](forebay_program::Op::Pool) by gates, summed oldest first. Groups overlap if `out`
/// is half as wide as `x`.
#[inline(always)]
pub fn pool_gated(x: History, gates: History, bias: &[f32], position: usize, stride: usize, out: &mut [f32]) {
    const CHANNELS: usize = 64;
    out.fill(0.0);
    let Some(group) = finished_group(position, stride) else { return };
    let own_channels = x.width - out.len();
    let first = if own_channels > 0 { group.saturating_sub(stride) } else { group };
    for (index, out) in out.chunks_mut(CHANNELS).enumerate() {
        let len = out.len();
        let rows = |source: usize| {
            let at = index * CHANNELS + if source < group { 0 } else { own_channels };
            let bias = &bias[source % stride * x.width..];
            [x.at(source), gates.at(source), bias].map(|row| &row[at..at + len])
        };
        let (max, sum) = (&mut [f32::NEG_INFINITY; CHANNELS][..len], &mut [0.0; CHANNELS][..len]);
        for source in first..=position {
            let [_, gates, bias] = rows(source);
            for c in 0..len {
                max[c] = larger(max[c], gates[c] + bias[c]);
            }
        }
        for source in first..=position {
            let [x, gates, bias] = rows(source);
            for c in 0..len {
                let weight = exp(gates[c] + bias[c] - max[c]);
                sum[c] += weight;
                out[c] = x[c].mul_add(weight, out[c]);
            }
        }
        out.iter_mut().zip(sum).for_each(|(out, sum)| *out /= *sum);
    }
}

/// The key head that a value head of [`Op::DeltaRule`](forebay_program::Op::DeltaRule) uses.
#[inline(always)]
pub fn key_head(head: usize, heads: usize, key_heads: usize, sharing: Sharing) -> usize {
    match sharing {
        Sharing::Neighbours => head / (heads / key_heads),
        Sharing::Cyclic => head % key_heads,
    }
}

/// One head's inputs to [`Op::DeltaRule`](forebay_program::Op::DeltaRule) at one position.
pub struct Delta<'a> {
    /// As wide as the key.
    pub query: &'a [f32],
    /// One entry for each row of the cell.
    pub key: &'a [f32],
    /// One entry for each column of the cell.
    pub value: &'a [f32],
    /// Multiplies the cell.
    pub decay: f32,
    /// Multiplies the correction.
    pub beta: f32,
}

/// Advances one head's cell by one position. Sums run over the key's entries in order.
/// `correction` is scratch as wide as the value.
#[inline(always)]
pub fn delta_rule(step: Delta, cell: &mut [f32], correction: &mut [f32], out: &mut [f32]) {
    correction.fill(0.0);
    for (row, &key) in cell.chunks_exact_mut(out.len()).zip(step.key) {
        row.iter_mut().for_each(|entry| *entry *= step.decay);
        accumulate(row, key, correction);
    }
    for (correction, &value) in correction.iter_mut().zip(step.value) {
        *correction = (value - *correction) * step.beta;
    }
    out.fill(0.0);
    for ((row, &key), &query) in cell.chunks_exact_mut(out.len()).zip(step.key).zip(step.query) {
        accumulate(correction, key, row);
        accumulate(row, query, out);
    }
}
