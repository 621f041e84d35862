use forebay_checkpoint::{Checkpoint, Metadata};
use forebay_sampling::Preferences;
use serde_json::Value;

use crate::{Error, files};

/// The sampling settings that a model's publisher recommends. Each is within the sampler's range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the fields mirror the sampler's settings")]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}

impl From<&SamplingDefaults> for Preferences {
    fn from(&SamplingDefaults { temperature, top_k, top_p, min_p }: &SamplingDefaults) -> Self {
        Self { temperature, top_k, top_p, min_p }
    }
}

impl SamplingDefaults {
    /// Reads `generation_config.json`, or a GGUF's `general.sampling` keys.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        Ok(match checkpoint.metadata() {
            Metadata::Safetensors { folder, .. } => {
                let config = files::json(&folder.join(files::GENERATION_CONFIG))?;
                let mut defaults = Self::read("temperature", |name| config.get(name));
                if config["do_sample"] == false {
                    defaults.temperature = Some(0.0);
                }
                defaults
            }
            Metadata::Gguf(keys) => Self::read("temp", |name| keys.get(&format!("general.sampling.{name}"))),
        })
    }

    fn read<'a>(temperature: &str, get: impl Fn(&str) -> Option<&'a Value>) -> Self {
        let number = |name: &str, min: f32, max: f32| {
            let value = get(name).filter(|value| !value.is_null())?;
            let number =
                value.as_f64().map(|number| number as f32).filter(|number| (min..=max).contains(number));
            if number.is_none() {
                log::warn!("ignoring the model's default {name} of {value}, which is out of range");
            }
            number
        };
        Self {
            temperature: number(temperature, 0.0, f32::MAX),
            // Publishers write "no limit" as 0 or as -1, and the cast makes both 0.
            top_k: number("top_k", -1.0, f32::MAX).map(|k| k as usize),
            top_p: number("top_p", 0.0, 1.0),
            min_p: number("min_p", 0.0, 1.0),
        }
    }
}
