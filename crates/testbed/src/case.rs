//! The list of test models, and their reference logits.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::layouts::{Layout, Model};
use crate::models::{deepseek_v4, granitemoe, qwen4_exp};
use crate::rng::Rng;
use crate::vocabulary;

/// Enough to cross a page of 256 positions and to finish two groups of 128.
const TOKENS: usize = 300;

/// A reference keeps one logit in this many. It shares no factor with the vocabulary's size, so every
/// row and every column is sampled.
const STRIDE: usize = 6;

/// A tiny checkpoint with a tokenizer. Its methods panic if a file cannot be written or read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    /// One safetensors file of BF16.
    Granite,
    /// Two GGUF parts that mix F16, Q8_0, Q5_0, Q4_K, Q5_K and Q6_K.
    GraniteGguf,
    /// Three safetensors shards of FP8 and FP4, with short blocks and unaligned offsets.
    DeepseekV4,
    /// One GGUF file of Q8_0 and MXFP4.
    DeepseekV4Gguf,
    /// One safetensors file of BF16.
    Qwen4Exp,
}

impl Case {
    /// Every case.
    pub const ALL: [Self; 5] =
        [Self::Granite, Self::GraniteGguf, Self::DeepseekV4, Self::DeepseekV4Gguf, Self::Qwen4Exp];

    /// The length of a row of logits, in every case.
    pub const VOCAB: usize = vocabulary::SIZE;

    /// The name of its folder and of its reference.
    pub fn name(self) -> &'static str {
        match self {
            Self::Granite => "granitemoe",
            Self::GraniteGguf => "granitemoe_gguf",
            Self::DeepseekV4 => "deepseek_v4",
            Self::DeepseekV4Gguf => "deepseek_v4_gguf",
            Self::Qwen4Exp => "qwen4_exp",
        }
    }

    fn model(self, seed: u64) -> Model {
        match self {
            Self::Granite => granitemoe::model(Layout::Safetensors { shards: 1 }, seed),
            Self::GraniteGguf => granitemoe::model(Layout::Gguf { parts: 2 }, seed),
            Self::DeepseekV4 => deepseek_v4::model(Layout::Safetensors { shards: 3 }, seed),
            Self::DeepseekV4Gguf => deepseek_v4::model(Layout::Gguf { parts: 1 }, seed),
            Self::Qwen4Exp => qwen4_exp::model(seed),
        }
    }

    /// Writes the checkpoint into `dir/NAME`, and returns what the engine opens: that folder, or the
    /// first GGUF part in it.
    pub fn write(self, dir: &Path) -> PathBuf {
        self.model(self.reference().0).write(&dir.join(self.name()))
    }

    /// Writes the checkpoint with other weights, and describes it for `scripts/reference_logits.py`.
    pub fn write_draft(self, dir: &Path, seed: u64) -> Value {
        let model = self.model(seed);
        let names: Vec<_> = model.tensors.iter().map(|tensor| [&tensor.gguf_name, &tensor.name]).collect();
        json!({
            "path": model.write(&dir.join(self.name())),
            "config": model.config,
            "gguf_names": names,
            "tokens": self.tokens(),
            "stride": STRIDE,
        })
    }

    /// The 300 tokens that the reference is for.
    pub fn tokens(self) -> Vec<u32> {
        let mut rng = Rng::new(0);
        let mut tokens: Vec<_> = (0..TOKENS).map(|_| rng.below(Self::VOCAB) as u32).collect();
        // The end of a text restarts Qwen's n-grams.
        for position in [40, 41, 170, 255] {
            tokens[position] = qwen4_exp::VOCABULARY.id(qwen4_exp::END_OF_TEXT) as u32;
        }
        tokens
    }

    /// A sample of the reference: indices into the flat `[tokens, VOCAB]` logits, with their values.
    pub fn reference_logits(self) -> Vec<(usize, f32)> {
        (0..).step_by(STRIDE).zip(self.reference().1).collect()
    }

    /// Each row's largest difference from the reference, given the flat logits of [`Self::tokens`] or of
    /// a prefix of them. It is infinite for a row with any value that is not finite.
    pub fn row_errors(self, logits: &[f32]) -> Vec<f32> {
        let rows = logits.len() / Self::VOCAB;
        assert!(
            (1..=TOKENS).contains(&rows) && logits.len() == rows * Self::VOCAB,
            "{} logits",
            logits.len()
        );
        let start = |row: &[f32]| if row.iter().all(|logit| logit.is_finite()) { 0.0 } else { f32::INFINITY };
        let mut errors: Vec<f32> = logits.chunks(Self::VOCAB).map(start).collect();
        for (index, expected) in
            self.reference_logits().into_iter().take_while(|entry| entry.0 < logits.len())
        {
            let error = &mut errors[index / Self::VOCAB];
            *error = error.max((logits[index] - expected).abs());
        }
        errors
    }

    /// A reference file holds a u64 seed, then f32 logits. The script chooses the seed, to avoid near ties.
    fn reference(self) -> (u64, Vec<f32>) {
        let path = format!("{}/reference/{}.bin", env!("CARGO_MANIFEST_DIR"), self.name());
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"));
        let (seed, logits) = bytes.split_first_chunk().expect("a seed");
        assert_eq!(logits.len(), 4 * (TOKENS * Self::VOCAB).div_ceil(STRIDE), "{path} is out of date");
        (
            u64::from_le_bytes(*seed),
            logits.as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)).collect(),
        )
    }
}
