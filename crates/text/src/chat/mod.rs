//! From a conversation to a prompt.

mod deepseek_v4;
mod jinja;
mod message;
mod python_json;
mod quote;

use forebay_checkpoint::{Checkpoint, Metadata};
pub use message::{ChatOptions, Effort, Message, Role, Task, ToolCall};
use serde_json::Value;

use crate::{Error, Tokenizer};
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
}

/// A model's way of writing down a conversation.
pub struct ChatFormat(Kind);

enum Kind {
    DeepSeekV4(Release),
    Jinja(Box<Templates>),
}

impl ChatFormat {
    /// Compiles the model's chat template. DeepSeek V4 is published without one, and those that others
    /// have added differ from its format, so it always gets the built-in one.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let is = |name: Option<&Value>, wanted: &str| name.is_some_and(|name| name == wanted);
        Ok(Self(match checkpoint.metadata() {
            Metadata::Safetensors { config, .. } if is(config.get("model_type"), "deepseek_v4") => {
                Kind::DeepSeekV4(Release::of_config(config))
            }
            Metadata::Gguf(keys) if is(keys.get("general.architecture"), "deepseek4") => {
                Kind::DeepSeekV4(Release::of_gguf(keys))
            }
            Metadata::Safetensors { folder, .. } => Kind::Jinja(Box::new(Templates::of_folder(folder)?)),
            Metadata::Gguf(keys) => Kind::Jinja(Box::new(Templates::of_gguf(keys)?)),
        }))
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
        let options = ChatOptions { tools: quoter.tools(&options.tools)?, ..*options };
        let rendered = match &self.0 {
            Kind::DeepSeekV4(release) => deepseek_v4::render(*release, messages, &options),
            Kind::Jinja(templates) => templates.render(&messages, &options, tokenizer.named_tokens())?,
        };
        let (text, quoted) = quote::strip(&rendered);
        let ids = tokenizer.encode_quoting(&text, &quoted)?;
        let last = ids.iter().rfind(|&&id| !tokenizer.bytes(id).trim_ascii().is_empty());
        let in_reasoning = tokenizer.reasoning_tokens().is_some_and(|tokens| last == Some(&tokens.start));
        Ok(Prompt { text, ids, in_reasoning })
    }
}
