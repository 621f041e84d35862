//! From a conversation to a prompt.

mod adapt;
mod deepseek_v32;
mod deepseek_v4;
mod jinja;
mod kwargs;
mod message;
mod probe;
mod python_json;
mod quote;
mod tools;

use forebay_checkpoint::{Checkpoint, Metadata};
pub use message::{ChatOptions, Effort, Message, Role, Task, ToolCall};
use serde_json::Value;

use crate::{CallFormat, Error, Tokenizer};
use adapt::Abilities;
use deepseek_v4::{END_THINK, Release, THINK};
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
    /// How many ids precede the end of the generation prompt, which may be spelled differently once the
    /// turn is past. It is fewer than all. The next turn's prompt begins with them, unless the format
    /// drops reasoning that they hold.
    pub lasting: usize,
    /// Whether the reply's first token may open reasoning.
    pub may_reason: bool,
    /// Whether newlines set reasoning apart.
    pub(crate) padded: bool,
}

/// A model's way of writing down a conversation.
pub struct ChatFormat {
    kind: Kind,
    can: Abilities,
    calls: Option<CallFormat>,
}

enum Kind {
    DeepSeekV32,
    DeepSeekV4(Release),
    Jinja(Box<Templates>),
}

const BUILT_IN: Abilities = Abilities { several_systems: false, ..Abilities::ALL };

impl ChatFormat {
    /// Compiles the model's chat template. DeepSeek V4 is published without one, and those that others
    /// have added differ from its format, so it always gets the built-in one.
    /// V3.2 has none either, and gets a built-in one unless a template was added and no tools are used.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let built_in = |kind, calls| Ok(Self { kind, can: BUILT_IN, calls: Some(calls) });
        let v4 = |release| built_in(Kind::DeepSeekV4(release), CallFormat::DeepSeekV4);
        let metadata = checkpoint.metadata();
        let architecture = match metadata {
            Metadata::Safetensors { config, .. } => config.get("model_type"),
            Metadata::Gguf(keys) => keys.get("general.architecture"),
        };
        let architecture = architecture.and_then(Value::as_str).unwrap_or_default();
        let templates = match (metadata, architecture) {
            (Metadata::Safetensors { config, .. }, "deepseek_v4") => return v4(Release::of_config(config)),
            (Metadata::Gguf(keys), "deepseek4") => return v4(Release::of_gguf(keys)),
            (Metadata::Safetensors { folder, .. }, _) => Templates::of_folder(folder),
            (Metadata::Gguf(keys), _) => Templates::of_gguf(keys),
        };
        if let (Err(Error::NoTemplate), "deepseek_v32" | "deepseek32") = (&templates, architecture) {
            return built_in(Kind::DeepSeekV32, CallFormat::DeepSeekV32);
        }
        let templates = Box::new(templates?);
        let can = probe::abilities(&templates);
        // A template that writes calls with tags of its own has a format that we cannot read.
        let usual = Some(CallFormat::of_architecture(architecture)).filter(|_| !can.writes_calls);
        Ok(Self { calls: templates.call_format().or(usual), kind: Kind::Jinja(templates), can })
    }

    /// How the model writes calls, unless its template has a way that is not known here.
    pub fn call_format(&self) -> Option<CallFormat> {
        self.calls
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
        let mut messages =
            messages.iter().map(|message| quoter.message(message)).collect::<Result<Vec<_>, _>>()?;
        let mut options = quoter.options(options)?;
        kwargs::resolve(&mut options)?;
        let begun = messages.pop_if(|last| {
            options.continue_last && last.role == Role::Assistant && last.tool_calls.is_empty()
        });

        let mut rendered = self.render(tokenizer, messages, &options)?;
        let lasting_bytes = rendered.len() - self.fleeting(tokenizer, &rendered, &options);
        let mut in_reasoning = tokenizer.reasoning_tokens().is_some() && rendered.trim_end().ends_with(THINK);
        let has_reasoned = rendered.trim_end().ends_with(END_THINK);
        let mut may_reason = !in_reasoning && !has_reasoned && options.thinking != Some(false);
        let padded = !matches!(
            self.calls,
            Some(CallFormat::DeepSeekV4 | CallFormat::DeepSeekV32 | CallFormat::DeepSeekV31)
        );
        if let Some(Message { content, reasoning, .. }) = begun {
            rendered.extend(reasoning.filter(|_| in_reasoning));
            if !content.is_empty() {
                if in_reasoning {
                    rendered += if padded { "\n</think>\n\n" } else { END_THINK };
                }
                let space = if self.can.spaces_replies && !content.starts_with(' ') { " " } else { "" };
                rendered.extend([space, &content]);
                (in_reasoning, may_reason) = (false, false);
            }
        }

        let (text, quoted) = quote::strip(&rendered);
        let ids = tokenizer.encode_quoting(&text, &quoted)?;
        let lasting = ids_before(tokenizer, &ids, quote::strip(&rendered[lasting_bytes..]).0.len());
        Ok(Prompt { text, ids, in_reasoning, lasting, may_reason, padded })
    }

    /// Takes quoted messages and options.
    fn render(
        &self,
        tokenizer: &Tokenizer,
        messages: Vec<Message>,
        options: &ChatOptions,
    ) -> Result<String, Error> {
        // The template that others add to V3.2 reads the whole conversation again for each result, and
        // spells a turn differently once it is past.
        let uses_tools = !options.tools.is_empty() || messages.iter().any(|it| !it.tool_calls.is_empty());
        let (kind, can) = match self.calls {
            Some(CallFormat::DeepSeekV32) if uses_tools => (&Kind::DeepSeekV32, BUILT_IN),
            _ => (&self.kind, self.can),
        };
        let messages = adapt::adapt(messages, &options.tools, can, self.calls.unwrap_or(CallFormat::Hermes));
        match kind {
            Kind::DeepSeekV32 => deepseek_v32::render(&messages, options),
            Kind::DeepSeekV4(release) => Ok(deepseek_v4::render(*release, messages, options)),
            Kind::Jinja(templates) => templates.render(&messages, options, tokenizer.named_tokens()),
        }
    }

    /// How many bytes at a prompt's end will be gone from the next turn's. A short conversation shows
    /// that as well as the real one.
    fn fleeting(&self, tokenizer: &Tokenizer, rendered: &str, options: &ChatOptions) -> usize {
        let turns = [Role::User, Role::Assistant, Role::User].map(|role| Message::new(role, "."));
        let [now, next] =
            [1, 3].map(|len| self.render(tokenizer, turns[..len].into(), options).unwrap_or_default());
        let gone = &now[common_bytes(now.chars(), next.chars())..];
        common_bytes(gone.chars().rev(), rendered.chars().rev())
    }
}

fn common_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}

/// How many ids stay the same whatever replaces the text's last `bytes`. It is fewer than all.
fn ids_before(tokenizer: &Tokenizer, ids: &[u32], mut bytes: usize) -> usize {
    let mut kept = ids;
    while let Some((&last, earlier)) = kept.split_last().filter(|_| bytes > 0) {
        (kept, bytes) = (earlier, bytes.saturating_sub(tokenizer.bytes(last).len()));
    }
    // An ordinary token may merge with what follows it.
    let open = kept.len() == ids.len() || kept.last().is_some_and(|&last| !tokenizer.is_marker(last));
    kept.len().saturating_sub(usize::from(open))
}
