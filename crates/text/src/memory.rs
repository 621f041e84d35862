use forebay_checkpoint::{Checkpoint, Metadata};
use serde_json::Value;

use crate::files;

/// Code, compiled split patterns, a template, and the scratch for encoding one stretch of text.
const FIXED: u64 = 16 << 20;
/// Hash tables double as they grow, so the two factors allow for one that has just done so.
const PER_TOKENIZER_BYTE: u64 = 14;
const PER_GGUF_ENTRY: u64 = 240;
/// Parsed JSON and compiled Jinja.
const PER_CONFIG_BYTE: u64 = 24;

/// An upper bound on the peak memory that a model's [`Tokenizer`](crate::Tokenizer) and
/// [`ChatFormat`](crate::ChatFormat) add to a process that has opened the checkpoint, found without
/// loading them. It leaves out a prompt's own text and ids.
pub fn memory_bound(checkpoint: &Checkpoint) -> u64 {
    let variable = match checkpoint.metadata() {
        Metadata::Safetensors { folder, .. } => {
            let cost = |name, factor: u64| {
                factor.saturating_mul(checkpoint.file_size(&folder.join(name)).unwrap_or(0))
            };
            [files::TOKENIZER_CONFIG, files::GENERATION_CONFIG, files::TEMPLATE, files::TOOL_TEMPLATE]
                .into_iter()
                .map(|name| cost(name, PER_CONFIG_BYTE))
                .fold(cost(files::TOKENIZER, PER_TOKENIZER_BYTE), u64::saturating_add)
        }
        Metadata::Gguf(keys) => keys
            .iter()
            .map(|(key, value)| match (key.as_str(), value) {
                ("tokenizer.ggml.tokens" | "tokenizer.ggml.merges", Value::Array(entries)) => entries
                    .iter()
                    .map(|entry| PER_GGUF_ENTRY + 4 * entry.as_str().map_or(0, str::len) as u64)
                    .sum(),
                (_, Value::String(text)) if key.starts_with("tokenizer.chat_template") => {
                    PER_CONFIG_BYTE * text.len() as u64
                }
                _ => 0,
            })
            .sum(),
    };
    FIXED.saturating_add(variable)
}
