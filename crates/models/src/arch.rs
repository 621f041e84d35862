//! The architectures. None of them knows a device or a storage format.

pub mod deepseek;
pub mod deepseek_v4;
pub mod granitemoe;
pub mod qwen3_moe;
pub mod qwen4_exp;

use forebay_program::Value;

use crate::Result;
use crate::net::Net;
use crate::source::Config;

/// A kind of model, as its safetensors release spells it.
pub struct Architecture {
    pub model_type: &'static str,
    /// What comes before the text model's keys in `config.json`.
    pub config_root: &'static str,
    /// What comes before a layer's number in the names of its tensors.
    pub layer_prefix: &'static str,
    /// Adds all ops and returns the logits.
    pub describe: fn(&mut Net, &Config) -> Result<Value>,
}

pub static ARCHITECTURES: [Architecture; 7] = [
    granitemoe::ARCHITECTURE,
    deepseek::V2,
    deepseek::V3,
    deepseek::V32,
    deepseek_v4::ARCHITECTURE,
    qwen3_moe::ARCHITECTURE,
    qwen4_exp::ARCHITECTURE,
];

/// The most residual streams that hyper-connections may have.
const MAX_STREAMS: usize = 64;
