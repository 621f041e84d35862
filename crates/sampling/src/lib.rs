//! Internal to Forebay: from logits to a token.
//!
//! Temperature, top-k, top-p and min-p apply in that order, as in transformers. A token depends on
//! nothing but the logits, the settings and its position, so batching and retries cannot change it.

mod select;

use select::Candidate;

/// Keeps the sum of all weights within 64 bits.
const MAX_LOGITS: usize = 1 << 23;

/// How to choose a token. The default draws from the model's own distribution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the probability, and at least one. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens less likely than this fraction of the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Fixes the random draw at every position.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 }
    }
}

/// Why no token can be chosen.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("{name} must be {range}, not {value}")]
    Setting { name: &'static str, range: &'static str, value: f32 },
    #[error("the model gave token {id} a logit of {value}; its weights may be damaged, so check the files")]
    BadLogit { id: usize, value: f32 },
    #[error("no token can follow: every logit is minus infinity")]
    NoCandidate,
    #[error("cannot sample from {0} logits; a vocabulary must have from 1 to {MAX_LOGITS} tokens")]
    Vocabulary(usize),
}

/// Valid settings, and buffers that last from token to token.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Settings,
    /// In order of id, which is the order of the draw.
    candidates: Vec<Candidate>,
    scratch: Vec<Candidate>,
}

impl Sampler {
    /// Checks the settings.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        for (name, value, max, range) in [
            ("temperature", settings.temperature, f32::MAX, "a finite number from 0 up"),
            ("top_p", settings.top_p, 1.0, "from 0 to 1"),
            ("min_p", settings.min_p, 1.0, "from 0 to 1"),
        ] {
            if !(0.0..=max).contains(&value) {
                return Err(Error::Setting { name, range, value });
            }
        }
        Ok(Self { settings, candidates: Vec::new(), scratch: Vec::new() })
    }

    /// The most memory that a sampler holds for a vocabulary of this size.
    pub fn memory_bound(vocabulary: usize) -> u64 {
        2 * vocabulary as u64 * size_of::<Candidate>() as u64
    }

    /// Chooses the token at `position`. Ties go to the lowest id; minus infinity rules a token out.
    pub fn sample(&mut self, logits: &[f32], position: usize) -> Result<u32, Error> {
        let Settings { temperature, top_k, top_p, min_p, seed } = self.settings;
        let max = checked_max(logits)?;
        if temperature == 0.0 {
            return logits
                .iter()
                .position(|&logit| logit == max)
                .map(|id| id as u32)
                .ok_or(Error::NoCandidate);
        }

        select::top_k(logits, top_k, &mut self.candidates);
        self.candidates.retain_mut(|candidate| {
            candidate.weight = weight(((candidate.logit - max) / temperature).exp());
            candidate.weight > 0
        });
        if top_p < 1.0 {
            select::top_p(&mut self.candidates, top_p, &mut self.scratch);
        }
        if min_p > 0.0 {
            self.candidates.retain(|candidate| candidate.weight >= weight(min_p));
        }

        let total = select::mass(&self.candidates);
        let target = ((u128::from(draw(seed, position)) * u128::from(total)) >> 64) as u64;
        let mut reached = 0;
        let chosen = self.candidates.iter().find(|candidate| {
            reached += candidate.weight;
            reached > target
        });
        chosen.map(|candidate| candidate.id).ok_or(Error::NoCandidate)
    }
}

/// A probability relative to the likeliest token's, in fixed point so that sums are exact in any order.
fn weight(relative: f32) -> u64 {
    (relative * (1u64 << 40) as f32) as i64 as u64
}

fn checked_max(logits: &[f32]) -> Result<f32, Error> {
    if !(1..=MAX_LOGITS).contains(&logits.len()) {
        return Err(Error::Vocabulary(logits.len()));
    }
    let is_bad = |logit: f32| logit.is_nan() | (logit == f32::INFINITY);
    // Independent lanes and no early exit let the compiler vectorise the scan.
    let mut lanes = [(f32::NEG_INFINITY, false); 16];
    for chunk in logits.chunks(lanes.len()) {
        for ((max, bad), &logit) in lanes.iter_mut().zip(chunk) {
            *max = if logit > *max { logit } else { *max };
            *bad |= is_bad(logit);
        }
    }
    if lanes.iter().any(|&(_, bad)| bad)
        && let Some(id) = logits.iter().position(|&logit| is_bad(logit))
    {
        return Err(Error::BadLogit { id, value: logits[id] });
    }
    let max = lanes.iter().fold(f32::NEG_INFINITY, |max, lane| max.max(lane.0));
    if max.is_finite() { Ok(max) } else { Err(Error::NoCandidate) }
}

/// Output `position` of a SplitMix64 generator. The seed is hashed first, so that no two simple
/// seeds give shifted copies of one stream.
fn draw(seed: u64, position: usize) -> u64 {
    let output = |state: u64, index: u64| {
        let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    output(output(seed, 0), position as u64)
}
