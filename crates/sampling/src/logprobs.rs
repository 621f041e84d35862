//! The log-softmax of a row.

use crate::row::Row;
use crate::{Error, Scratch, math, select};

/// Log-probabilities under the model's own distribution, before any setting applies.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// That of the token asked for.
    pub chosen: f32,
    /// The likeliest tokens, best first. Ties go to the lowest id, and impossible tokens are left out.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// For `token`, which indexes `logits`, and the `top` likeliest.
    pub fn of(logits: &[f32], token: u32, top: usize, scratch: &mut Scratch) -> Result<Self, Error> {
        let Scratch { peaks, masses, candidates, .. } = scratch;
        let row = Row::scan(logits, 1.0, peaks)?;
        row.weigh_blocks(0, masses);
        let ln_total = math::ln(masses.iter().sum());
        // JSON has no infinity.
        let logprob = |logit: f32| ((f64::from(logit) - f64::from(row.max) - ln_total) as f32).max(f32::MIN);
        candidates.clear();
        if top > 0 {
            select::top_k(&row, top.min(logits.len()), candidates);
            candidates.sort_unstable_by(select::best_first);
        }
        let top = candidates.iter().map(|candidate| (candidate.id, logprob(candidate.logit))).collect();
        Ok(Self { chosen: logprob(logits[token as usize]), top })
    }
}
