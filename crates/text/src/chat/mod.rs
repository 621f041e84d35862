//! From a conversation to a prompt.

mod deepseek_v32;
mod deepseek_v4;
mod jinja;
mod message;
mod python_json;
mod quote;

use forebay_checkpoint::{Checkpoint, Metadata};
pub use message::{ChatOptions, Effort, Message, Role, Task, ToolCall};
use serde_json::Value;

use crate::{CallFormat, Error, Tokenizer};
use deepseek_v4::Release;
use jinja::Templates;
use quote::Quoter;

/// A conversation as the model reads it, ready for the next reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// For people to read. Encoding it anew would turn the markers that messages quote into tokens.
    pub text: String,
    /// With a BOS only where the format writes one.
    pub ids: Vec<u32>,
    /// Whether the reply starts inside reasoning; see [`Tokenizer::reasoning_tokens`].
    pub in_reasoning: bool,
    /// How many ids precede the generation prompt. The next turn's prompt begins with them, unless the
    /// format drops reasoning that they hold.
    pub lasting: usize,
    /// Whether the reply's first token may open reasoning.
    pub(crate) may_reason: bool,
    /// Whether newlines set reasoning apart.
    pub(crate) padded: bool,
}

/// A model's way of writing down a conversation.
pub struct ChatFormat(Kind);

enum Kind {
    DeepSeekV32,
    DeepSeekV4(Release),
    Jinja(Box<Templates>),
}

impl ChatFormat {
    /// Compiles the model's chat template. DeepSeek V4 is published without one, and those that others
    /// have added differ from its format, so it always gets the built-in one.
    /// V3.2 has none either, and gets a built-in one unless a template was added.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let metadata = checkpoint.metadata();
        let architecture = match metadata {
            Metadata::Safetensors { config, .. } => config.get("model_type"),
            Metadata::Gguf(keys) => keys.get("general.architecture"),
        };
        let architecture = architecture.and_then(Value::as_str).unwrap_or_default();
        let templates = match (metadata, architecture) {
            (Metadata::Safetensors { config, .. }, "deepseek_v4") => {
                return Ok(Self(Kind::DeepSeekV4(Release::of_config(config))));
            }
            (Metadata::Gguf(keys), "deepseek4") => return Ok(Self(Kind::DeepSeekV4(Release::of_gguf(keys)))),
            (Metadata::Safetensors { folder, .. }, _) => Templates::of_folder(folder),
            (Metadata::Gguf(keys), _) => Templates::of_gguf(keys),
        };
        Ok(Self(match (templates, architecture) {
            (Err(Error::NoTemplate), "deepseek_v32" | "deepseek32") => Kind::DeepSeekV32,
            (templates, _) => Kind::Jinja(Box::new(templates?)),
        }))
    }

    /// How the model writes calls, if it can.
    pub fn call_format(&self) -> Option<CallFormat> {
        match &self.0 {
            Kind::DeepSeekV32 => Some(CallFormat::DeepSeekV32),
            Kind::DeepSeekV4(_) => Some(CallFormat::DeepSeekV4),
            Kind::Jinja(templates) => templates.call_format(),
        }
    }

    /// Renders and encodes a conversation.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Prompt, Error> {
        if messages.is_empty() {
            return Err(Error::Conversation("it has no messages".into()));
        }
        let quoter = Quoter(tokenizer);
        let messages =
            messages.iter().map(|message| quoter.message(message)).collect::<Result<Vec<_>, _>>()?;
        let options = ChatOptions { tools: quoter.tools(&options.tools)?, ..options.clone() };
        let rendered = match &self.0 {
            Kind::DeepSeekV32 => deepseek_v32::render(&messages, &options)?,
            Kind::DeepSeekV4(release) => deepseek_v4::render(*release, messages, &options),
            Kind::Jinja(templates) => templates.render(&messages, &options, tokenizer.named_tokens())?,
        };
        let (text, quoted) = quote::strip(&rendered);
        let ids = tokenizer.encode_quoting(&text, &quoted)?;
        let last = ids.iter().rfind(|&&id| !tokenizer.bytes(id).trim_ascii().is_empty());
        let in_reasoning = tokenizer.reasoning_tokens().is_some_and(|tokens| last == Some(&tokens.start));
        let may_reason = !in_reasoning && options.thinking != Some(false);
        let padded = matches!(self.0, Kind::Jinja(_));
        Ok(Prompt { text, lasting: ids.len().saturating_sub(1), ids, in_reasoning, may_reason, padded })
    }
}
