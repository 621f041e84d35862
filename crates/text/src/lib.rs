//! Internal to Forebay: tokenizers, prompt formats and the parsing of replies.
//!
//! A [`ChatFormat`] turns messages into a [`Prompt`], a [`Tokenizer`] turns raw text into ids, and a
//! [`ReplyParser`] sorts the reply into reasoning, text and calls. Safetensors folders and GGUF files are
//! read alike.

mod calls;
mod chat;
mod decoder;
mod defaults;
mod error;
mod files;
mod memory;
mod reply;
mod tokenizer;

pub use calls::{CallFormat, CallTags, ParameterTags};
pub use chat::{ChatFormat, ChatOptions, Effort, Message, Prompt, Role, Task, ToolCall};
pub use decoder::Decoder;
pub use defaults::SamplingDefaults;
pub use error::Error;
pub use memory::memory_bound;
pub use reply::{Part, ReplyParser};
pub use tokenizer::{ReasoningTokens, Tokenizer};
