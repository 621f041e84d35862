//! What changes the logits before a token is drawn.

use std::sync::Arc;

use crate::Error;
use crate::math::vectorised;

/// A bias and penalties. They apply in the order of the fields, and the default changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Adjustments {
    /// Added to these tokens' logits. Ids beyond the row are ignored.
    pub bias: Vec<(u32, f32)>,
    /// Divides the logit of each token of the prompt or the reply, or multiplies it if it is negative.
    pub repetition: f32,
    /// Subtracted from a token's logit for each time that it is in the reply.
    pub frequency: f32,
    /// Subtracted once from the logit of each token of the reply.
    pub presence: f32,
}

impl Default for Adjustments {
    fn default() -> Self {
        Self { bias: Vec::new(), repetition: 1.0, frequency: 0.0, presence: 0.0 }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Adjuster {
    /// With the prompt's distinct tokens in ascending order, if they are penalised.
    fixed: Arc<(Adjustments, Box<[u32]>)>,
    /// In ascending order.
    reply: Vec<Seen>,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    id: u32,
    times: u32,
    in_prompt: bool,
}

impl Adjuster {
    /// `None` if nothing would change.
    pub fn new(adjustments: Adjustments, prompt: &[u32]) -> Result<Option<Self>, Error> {
        let Adjustments { bias, repetition, frequency, presence } = &adjustments;
        if !(f32::MIN_POSITIVE..=f32::MAX).contains(repetition) {
            let (name, range) = ("repetition_penalty", "a finite number above 0");
            return Err(Error::Setting { name, range, value: *repetition });
        }
        let mut added = [("frequency_penalty", *frequency), ("presence_penalty", *presence)]
            .into_iter()
            .chain(bias.iter().map(|&(_, value)| ("logit_bias", value)));
        if let Some((name, value)) = added.find(|(_, value)| !value.is_finite()) {
            return Err(Error::Setting { name, range: "a finite number", value });
        }
        if adjustments == Adjustments::default() {
            return Ok(None);
        }
        let mut distinct = if *repetition == 1.0 { Vec::new() } else { prompt.to_vec() };
        distinct.sort_unstable();
        distinct.dedup();
        Ok(Some(Self { fixed: Arc::new((adjustments, distinct.into())), reply: Vec::new() }))
    }

    pub fn count(&mut self, id: u32) {
        match self.reply.binary_search_by_key(&id, |seen| seen.id) {
            Ok(at) => self.reply[at].times += 1,
            Err(at) => {
                let in_prompt = self.fixed.1.binary_search(&id).is_ok();
                self.reply.insert(at, Seen { id, times: 1, in_prompt });
            }
        }
    }

    pub fn apply(&self, logits: &mut [f32]) {
        let (Adjustments { bias, repetition, frequency, presence }, prompt) = &*self.fixed;
        let repeated = |logit: f32| if logit > 0.0 { logit / repetition } else { logit * repetition };
        for &(id, bias) in bias {
            change(logits, id, |logit| logit + bias);
        }
        for &id in prompt {
            change(logits, id, repeated);
        }
        for &Seen { id, times, in_prompt } in &self.reply {
            if !in_prompt {
                change(logits, id, repeated);
            }
            change(logits, id, |logit| logit - frequency * times as f32 - presence);
        }
    }
}

/// A finite logit stays finite, and any other stays as it is.
fn change(logits: &mut [f32], id: u32, to: impl Fn(f32) -> f32) {
    if let Some(logit) = logits.get_mut(id as usize).filter(|logit| logit.is_finite()) {
        *logit = to(*logit).clamp(f32::MIN, f32::MAX);
    }
}

/// Copies the logits, with minus infinity for those that the mask rules out.
pub(crate) fn copy_allowed(logits: &[f32], mask: Option<&[u32]>, out: &mut Vec<f32>) {
    out.resize(logits.len(), 0.0);
    let Some(mask) = mask else { return out.copy_from_slice(logits) };
    vectorised(
        #[inline(always)]
        || {
            for (index, (out, logits)) in out.chunks_mut(32).zip(logits.chunks(32)).enumerate() {
                let word = mask.get(index).copied().unwrap_or(0);
                for bit in 0..out.len().min(logits.len()) {
                    // A sum, so that the mask cannot hide a NaN.
                    let ruled_out = word & 1u32.wrapping_shl(bit as u32) == 0;
                    out[bit] = logits[bit] + if ruled_out { f32::NEG_INFINITY } else { 0.0 };
                }
            }
        },
    );
}
