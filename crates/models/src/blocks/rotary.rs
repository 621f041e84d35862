//! Rotary position embeddings: plain, linear and YaRN.
//!
//! Frequencies are rounded to f32 at the same steps as in transformers, because a long position
//! multiplies any difference.

use std::f64::consts::TAU;

use forebay_program::Value;

use crate::Result;
use crate::net::Net;
use crate::source::{Config, Setting};

/// The frequencies of a rotation.
pub struct Rotary {
    frequencies: Vec<f32>,
    /// Multiplies cosines and sines.
    magnitude: f32,
}

/// The object in a configuration that describes a rotation.
#[derive(Clone, Copy)]
pub struct Section<'a> {
    pub config: &'a Config,
    pub key: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    None,
    Linear,
    Yarn,
}

impl<'a> Section<'a> {
    /// The older spelling if it is there, as in transformers, or else the newer.
    pub fn of(config: &'a Config) -> Self {
        let older = ["rope_type", "type", "factor"]
            .iter()
            .any(|key| Self { config, key: "rope_scaling" }.get(key).is_set());
        Self { config, key: if older { "rope_scaling" } else { "rope_parameters" } }
    }

    pub fn get(self, key: &str) -> Setting {
        self.config.get(&format!("{}.{key}", self.key))
    }

    /// A setting that older configurations have outside the object.
    pub fn inherited(self, key: &str) -> Setting {
        if self.get(key).is_set() { self.get(key) } else { self.config.get(key) }
    }

    /// The base of the frequencies.
    pub fn theta(self) -> Setting {
        self.inherited("rope_theta")
    }

    /// How many values of a head are rotated. Unless a setting says otherwise, that is `default`.
    pub fn span(self, head: usize, default: Option<usize>) -> Result<usize> {
        let (fraction, count) =
            (self.inherited("partial_rotary_factor"), self.config.get("qk_rope_head_dim"));
        let (span, setting) = match default {
            _ if fraction.is_set() => ((head as f64 * fraction.number(0.0..=1.0)?) as usize, fraction),
            Some(span) if !count.is_set() => (span, self.config.get("head_dim").or(head)),
            _ => (count.whole(2..=head)?, count),
        };
        if span == 0 || span % 2 == 1 {
            return Err(setting.invalid(format!("such that whole pairs are rotated, not {span} values")));
        }
        Ok(span)
    }

    /// The rotation of `span` values that it describes. YaRN's magnitude, unless the configuration
    /// states one, is `magnitude` or else that of the paper.
    pub fn rotary(self, net: &Net, theta: &Setting, span: usize, magnitude: Option<f64>) -> Result<Rotary> {
        match self.scaling()? {
            Scaling::None => Rotary::plain(theta, span),
            Scaling::Linear => {
                let (mut rotary, factor) = (Rotary::plain(theta, span)?, self.factor()? as f32);
                rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
                Ok(rotary)
            }
            Scaling::Yarn => {
                let frequencies = self.yarn(base(theta)?, span, net.max_context)?;
                let magnitude = magnitude.map_or_else(|| self.yarn_magnitude(), Ok)?;
                Ok(Rotary { frequencies, magnitude: self.get("attention_factor").or(magnitude).positive()? })
            }
        }
    }

    fn scaling(self) -> Result<Scaling> {
        let kind = self.get("rope_type").or_key(self.get("type"));
        // A factor without a type would be ignored.
        let kind = if self.get("factor").is_set() { kind } else { kind.or("default") };
        let kinds = [("default", Scaling::None), ("linear", Scaling::Linear), ("yarn", Scaling::Yarn)];
        kind.choice(&kinds)
    }

    fn factor(self) -> Result<f64> {
        self.get("factor").number(1.0..=1e9)
    }

    /// Pairs that turn often within the original context keep their frequency, slow ones are
    /// stretched by the factor, and those between are blended.
    fn yarn(self, theta: f64, span: usize, max_context: usize) -> Result<Vec<f32>> {
        let factor = self.factor()? as f32;
        let context = self.get("original_max_position_embeddings").or(max_context).whole(1..=1 << 31)?;
        let pair_that_turns = |key, default: f64| -> Result<f64> {
            let turns = self.get(key).or(default).number(1e-6..=1e9)?;
            Ok(span as f64 * (context as f64 / (turns * TAU)).ln() / (2.0 * theta.ln()))
        };
        let (mut low, mut high) = (pair_that_turns("beta_fast", 32.0)?, pair_that_turns("beta_slow", 1.0)?);
        if self.get("truncate").or(true).flag()? {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(span as f64 - 1.0));
        let width = if low == high { 0.001 } else { (high - low) as f32 };
        let blend = |(pair, period): (usize, f32)| {
            let kept = 1.0 - ((pair as f32 - low as f32) / width).clamp(0.0, 1.0);
            1.0 / (factor * period) * (1.0 - kept) + 1.0 / period * kept
        };
        Ok(periods(theta, span).enumerate().map(blend).collect())
    }

    fn yarn_magnitude(self) -> Result<f64> {
        let (rotated, all) = (self.weight("mscale")?, self.weight("mscale_all_dim")?);
        if rotated > 0.0 && all > 0.0 { Ok(self.gain(rotated)? / self.gain(all)?) } else { self.gain(1.0) }
    }

    /// What MLA multiplies its scores by: scaling's gain on all of a query and all of a key.
    pub fn score_gain(self) -> Result<f64> {
        if self.scaling()? == Scaling::None {
            return Ok(1.0);
        }
        Ok(self.gain(self.weight("mscale_all_dim")?)?.powi(2))
    }

    fn weight(self, key: &str) -> Result<f64> {
        self.get(key).or(0).number(0.0..=1e3)
    }

    fn gain(self, weight: f64) -> Result<f64> {
        Ok(0.1 * weight * self.factor()?.ln() + 1.0)
    }
}

fn base(theta: &Setting) -> Result<f64> {
    theta.number(2.0..=1e18)
}

/// The positions for each radian, pair by pair. The power is taken in f64 so that it does not
/// depend on the platform's `powf`.
fn periods(theta: f64, span: usize) -> impl Iterator<Item = f32> {
    let exponents = (0..span).step_by(2).map(move |index| index as f32 / span as f32);
    exponents.map(move |exponent| f64::from(theta as f32).powf(exponent.into()) as f32)
}

impl Rotary {
    /// Without scaling.
    pub fn plain(theta: &Setting, span: usize) -> Result<Self> {
        Ok(Self { frequencies: periods(base(theta)?, span).map(f32::recip).collect(), magnitude: 1.0 })
    }

    /// The values of a head that are rotated.
    pub fn span(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Cosines and sines for the position `lag` before each token's.
    pub fn angles(&self, net: &mut Net, lag: usize) -> Result<Value> {
        let angles = net.angles(&self.frequencies, lag)?;
        net.scale(angles, self.magnitude)
    }
}
