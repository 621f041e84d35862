//! Internal to Forebay: from logits to a token.
//!
//! The mask, the bias and the penalties apply first, as in vLLM. Then come temperature, top-k, top-p
//! and min-p, as in transformers. A token depends on nothing but the logits, the settings, the tokens
//! before it and its position, so batching and retries cannot change it. Nor can the machine: see `math`.

mod adjust;
mod logprobs;
mod math;
mod row;
mod select;
mod settings;

pub use adjust::Adjustments;
pub use logprobs::Logprobs;
pub use settings::{Preferences, Settings};

use adjust::Adjuster;
use row::{BLOCK, Row};
use select::Candidate;

/// Keeps the sum of all weights within 64 bits.
const MAX_LOGITS: usize = 1 << 23;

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

/// Buffers that any number of samplers use in turn. They carry nothing from one token to the next.
#[derive(Debug, Default)]
pub struct Scratch {
    adjusted: Vec<f32>,
    peaks: Vec<f32>,
    masses: Vec<u64>,
    /// In order of id, which is the order of the draw.
    candidates: Vec<Candidate>,
    spare: Vec<Candidate>,
}

impl Scratch {
    /// The most memory that it holds for a vocabulary of this size.
    pub fn memory_bound(vocabulary: usize) -> u64 {
        let blocks = vocabulary.div_ceil(BLOCK) * (size_of::<f32>() + size_of::<u64>());
        (vocabulary * (size_of::<f32>() + 2 * size_of::<Candidate>()) + blocks) as u64
    }
}

/// Valid settings, and what the penalties remember of one reply.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Settings,
    choice: usize,
    adjuster: Option<Adjuster>,
}

impl Sampler {
    /// Checks the settings.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        settings.check()?;
        Ok(Self { settings, choice: 0, adjuster: None })
    }

    /// Adds a bias and penalties, for a reply to `prompt`.
    pub fn adjusted(self, adjustments: Adjustments, prompt: &[u32]) -> Result<Self, Error> {
        Ok(Self { adjuster: Adjuster::new(adjustments, prompt)?, ..self })
    }

    /// A sampler for another reply to the same prompt, with draws of its own. A new one is choice 0.
    pub fn for_choice(&self, choice: usize) -> Self {
        Self { choice, ..self.clone() }
    }

    /// Chooses the token at `position`, and counts it for the penalties.
    ///
    /// Ties go to the lowest id. Minus infinity rules a token out, and so does a mask in which bit
    /// `id % 32` of word `id / 32` is clear or missing.
    pub fn sample(
        &mut self,
        logits: &[f32],
        mask: Option<&[u32]>,
        position: usize,
        scratch: &mut Scratch,
    ) -> Result<u32, Error> {
        let Settings { temperature, top_k, top_p, min_p, seed } = self.settings;
        let Scratch { adjusted, peaks, masses, candidates, spare } = scratch;
        let logits = if mask.is_some() || self.adjuster.is_some() {
            adjust::copy_allowed(logits, mask, adjusted);
            if let Some(adjuster) = &self.adjuster {
                adjuster.apply(adjusted);
            }
            adjusted
        } else {
            logits
        };

        let row = Row::scan(logits, temperature, peaks)?;
        let (least, draw) = (math::fixed(min_p), draw(seed, self.choice, position));
        let keeps_all = top_k == 0 || top_k >= logits.len();
        let token = if temperature == 0.0 {
            row.best()
        } else if keeps_all && top_p == 1.0 {
            row.weigh_blocks(least, masses);
            pick(masses.iter().copied(), share(draw, masses.iter().sum())).and_then(|(block, rest)| {
                pick(row.weights(block, least), rest).map(|(at, _)| (block * BLOCK + at) as u32)
            })
        } else {
            let wanted = if keeps_all {
                row.weigh_blocks(0, masses);
                select::heaviest(&row, masses.iter().sum(), top_p, candidates)
            } else {
                select::top_k(&row, top_k, candidates);
                candidates.iter_mut().for_each(|candidate| candidate.weight = row.weight(candidate.logit));
                select::wanted(select::mass(candidates), top_p)
            };
            select::top_p(candidates, wanted, spare);
            candidates.retain(|candidate| candidate.weight >= least);
            let target = share(draw, select::mass(candidates));
            pick(candidates.iter().map(|candidate| candidate.weight), target).map(|(at, _)| candidates[at].id)
        };

        let token = token.ok_or(Error::NoCandidate)?;
        if let Some(adjuster) = &mut self.adjuster {
            adjuster.count(token);
        }
        Ok(token)
    }
}

/// Scales a draw to below `total`.
fn share(draw: u64, total: u64) -> u64 {
    ((u128::from(draw) * u128::from(total)) >> 64) as u64
}

/// With the weights laid end to end, the one in which `target` lies, and how far into it.
fn pick(weights: impl Iterator<Item = u64>, mut target: u64) -> Option<(usize, u64)> {
    for (at, weight) in weights.enumerate() {
        if target < weight {
            return Some((at, target));
        }
        target -= weight;
    }
    None
}

/// Output `position` of a SplitMix64 generator. The seed is hashed with the choice first, so that no
/// two simple seeds give shifted copies of one stream.
fn draw(seed: u64, choice: usize, position: usize) -> u64 {
    let output = |state: u64, index: u64| {
        let z = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    output(output(seed, choice as u64), position as u64)
}
