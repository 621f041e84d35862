//! Internal to Forebay: tokenizers and prompt formats.
//!
//! A [`ChatFormat`] turns messages into a [`Prompt`], a [`Tokenizer`] turns raw text into ids, and a
//! [`Decoder`] turns the reply back into text. Safetensors folders and GGUF files are read alike.

mod chat;
mod decoder;
mod defaults;
mod error;
mod files;
mod memory;
mod tokenizer;

pub use chat::{ChatFormat, ChatOptions, Effort, Message, Prompt, Role, Task, ToolCall};
pub use decoder::Decoder;
pub use defaults::SamplingDefaults;
pub use error::Error;
pub use memory::memory_bound;
pub use tokenizer::{ReasoningTokens, Tokenizer};
