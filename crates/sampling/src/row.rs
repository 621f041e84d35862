//! A row of logits with the peak of each block, so that later passes skip blocks that cannot matter.

use crate::math::{self, larger, vectorised};
use crate::{Error, MAX_LOGITS};

pub(crate) const BLOCK: usize = 128;
const LANES: usize = 8;

/// Holds no NaN or plus infinity, and at least one finite logit.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    pub logits: &'a [f32],
    pub max: f32,
    peaks: &'a [f32],
    temperature: f32,
}

impl<'a> Row<'a> {
    pub fn scan(logits: &'a [f32], temperature: f32, peaks: &'a mut Vec<f32>) -> Result<Self, Error> {
        if !(1..=MAX_LOGITS).contains(&logits.len()) {
            return Err(Error::Vocabulary(logits.len()));
        }
        let (blocks, rest) = logits.as_chunks::<BLOCK>();
        let mut last = [f32::NEG_INFINITY; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        peaks.resize(logits.len().div_ceil(BLOCK), 0.0);
        let mut bad = [0; LANES];
        vectorised(
            #[inline(always)]
            || {
                for (index, peak) in peaks.iter_mut().enumerate() {
                    *peak = scan_block(blocks.get(index).unwrap_or(&last), &mut bad);
                }
            },
        );
        if bad != [0; LANES]
            && let Some(id) = logits.iter().position(|&logit| is_bad(logit))
        {
            return Err(Error::BadLogit { id, value: logits[id] });
        }
        let max = peaks.iter().copied().fold(f32::NEG_INFINITY, larger);
        if max.is_finite() { Ok(Self { logits, max, peaks, temperature }) } else { Err(Error::NoCandidate) }
    }

    /// Each block's first id, logits and peak.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, &'a [f32], f32)> + use<'a> {
        let blocks = self.logits.chunks(BLOCK).zip(self.peaks).enumerate();
        blocks.map(|(index, (logits, &peak))| (index * BLOCK, logits, peak))
    }

    /// The first of the highest logits.
    pub fn best(&self) -> Option<u32> {
        let (first, logits, _) = self.blocks().find(|&(_, _, peak)| peak == self.max)?;
        Some((first + logits.iter().position(|&logit| logit == self.max)?) as u32)
    }

    #[inline(always)]
    pub fn exponent(&self, logit: f32) -> f32 {
        (logit - self.max) / self.temperature
    }

    /// A probability relative to the likeliest token's, in fixed point.
    #[inline(always)]
    pub fn weight(&self, logit: f32) -> u64 {
        math::exp(self.exponent(logit))
    }

    #[inline(always)]
    fn weight_from(&self, logit: f32, least: u64) -> u64 {
        let weight = self.weight(logit);
        // AVX2 compares signed integers only.
        if (weight as i64) < least as i64 { 0 } else { weight }
    }

    /// A block's weights, of which those below `least` count as 0.
    pub fn weights(self, block: usize, least: u64) -> impl Iterator<Item = u64> + use<'a> {
        self.logits[block * BLOCK..].iter().take(BLOCK).map(move |&logit| self.weight_from(logit, least))
    }

    /// The sum of each block's [weights](Self::weights).
    pub fn weigh_blocks(self, least: u64, masses: &mut Vec<u64>) {
        let floor = floor(least.max(1));
        masses.clear();
        masses.resize(self.peaks.len(), 0);
        vectorised(
            #[inline(always)]
            move || {
                for (mass, (_, logits, peak)) in masses.iter_mut().zip(self.blocks()) {
                    if self.exponent(peak) >= floor {
                        let mut sum = 0u64;
                        for &logit in logits {
                            sum = sum.wrapping_add(self.weight_from(logit, least));
                        }
                        *mass = sum;
                    }
                }
            },
        );
    }
}

/// An exponent below which no weight reaches `least`, whatever the rounding.
pub(crate) fn floor(least: u64) -> f32 {
    (math::ln(2 * least - 1) - std::f64::consts::LN_2 - 1e-3) as f32
}

#[inline(always)]
fn is_bad(logit: f32) -> bool {
    logit.is_nan() | (logit == f32::INFINITY)
}

/// Independent lanes and no early exit let the compiler vectorise this.
#[inline(always)]
fn scan_block(block: &[f32; BLOCK], bad: &mut [u32; LANES]) -> f32 {
    let mut peaks = [f32::NEG_INFINITY; LANES];
    for chunk in block.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            peaks[lane] = larger(peaks[lane], chunk[lane]);
            bad[lane] |= 0u32.wrapping_sub(u32::from(is_bad(chunk[lane])));
        }
    }
    peaks.into_iter().fold(f32::NEG_INFINITY, larger)
}
