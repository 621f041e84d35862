//! How to choose a token, and who decides.

use crate::Error;

/// For a model whose publisher suggests no sampling settings.
const FALLBACK: Settings = Settings { temperature: 0.7, top_k: 0, top_p: 1.0, min_p: 0.05, seed: 0 };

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

/// The settings that a user or a publisher cares about.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the fields mirror those of `Settings`")]
pub struct Preferences {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 }
    }
}

impl Settings {
    /// Takes each setting from the user, or else from the model's publisher. The seed is random if not given.
    pub fn merge(user: Preferences, publisher: Preferences, seed: Option<u64>) -> Self {
        let base = if publisher == Preferences::default() { FALLBACK } else { Self::default() };
        Self {
            temperature: user.temperature.or(publisher.temperature).unwrap_or(base.temperature),
            top_k: user.top_k.or(publisher.top_k).unwrap_or(base.top_k),
            top_p: user.top_p.or(publisher.top_p).unwrap_or(base.top_p),
            min_p: user.min_p.or(publisher.min_p).unwrap_or(base.min_p),
            seed: seed.unwrap_or_else(|| fastrand::u64(..)),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (name, value, max, range) in [
            ("temperature", self.temperature, f32::MAX, "a finite number from 0 up"),
            ("top_p", self.top_p, 1.0, "from 0 to 1"),
            ("min_p", self.min_p, 1.0, "from 0 to 1"),
        ] {
            if !(0.0..=max).contains(&value) {
                return Err(Error::Setting { name, range, value });
            }
        }
        Ok(())
    }
}
