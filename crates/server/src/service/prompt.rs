//! From a request's input to token ids, in planned memory.

use forebay_text::Prompt;
use serde_json::Value;

use super::{Model, invalid};
use crate::request::{Chat, Failure, Input};

/// As quoted, as the template's values, as rendered and as ids, in buffers that double.
const COPIES: u64 = 12;
/// What a message, a call or a JSON value counts for, beside its text.
const ITEM_BYTES: usize = 24;
/// An oversized text is sampled in pieces of this size.
const PIECE: usize = 16 << 10;

/// The bytes of input that are rendered. Real text has about four for each token.
fn limit(context: usize) -> usize {
    context.saturating_mul(16).clamp(1 << 20, 1 << 30)
}

pub fn memory_bound(context: usize) -> u64 {
    COPIES * limit(context) as u64
}

pub enum Encoded {
    Chat(Prompt),
    Raw(Vec<u32>),
}

impl Encoded {
    pub fn ids(&self) -> &[u32] {
        match self {
            Self::Chat(Prompt { ids, .. }) | Self::Raw(ids) => ids,
        }
    }
}

/// The result may be empty, or longer than the context.
pub fn encode(model: &Model, input: &Input) -> Result<Encoded, Failure> {
    match input {
        Input::Chat(chat) => {
            let refused = |error: &forebay_text::Error| invalid("messages", error);
            let format = model.format.as_ref().map_err(refused)?;
            check_size(model, "messages", |visit| visit_chat(chat, visit))?;
            let prompt = format.prompt(&model.tokenizer, &chat.messages, &chat.options);
            prompt.map(Encoded::Chat).map_err(|error| refused(&error))
        }
        Input::Text(text) => {
            check_size(model, "prompt", |visit| visit(text))?;
            model.tokenizer.encode(text).map(Encoded::Raw).map_err(|error| invalid("prompt", error))
        }
        Input::Tokens(ids) => {
            check_ids(model, "prompt", ids.iter().copied())?;
            Ok(Encoded::Raw(ids.clone()))
        }
    }
}

pub fn check_ids(model: &Model, field: &str, mut ids: impl Iterator<Item = u32>) -> Result<(), Failure> {
    let Some(id) = ids.find(|&id| id as usize >= model.vocab) else { return Ok(()) };
    Err(invalid(field, format!("`{field}` has the token id {id}; this model's are below {}", model.vocab)))
}

/// Refuses an input that is too large to render. It is then encoded only until the context is full,
/// and its length in tokens is estimated from that.
fn check_size(model: &Model, field: &str, texts: impl Fn(&mut dyn FnMut(&str))) -> Result<(), Failure> {
    let (context, limit) = (model.context, limit(model.context));
    let (mut items, mut bytes) = (0, 0);
    texts(&mut |text| (items, bytes) = (items + 1, bytes + text.len()));
    if bytes + items * ITEM_BYTES <= limit {
        return Ok(());
    }
    let (mut read, mut tokens) = (0, 0);
    texts(&mut |mut text| {
        while !text.is_empty() && tokens <= context && read <= limit {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE));
            tokens += model.tokenizer.encode(piece).map_or(0, |ids| ids.len());
            (read, text) = (read + piece.len(), rest);
        }
    });
    // Each item takes at least one token, if only for its punctuation.
    let tokens = items.max((tokens as f64 * bytes as f64 / read.max(1) as f64) as usize);
    if tokens > context {
        return Err(Failure::Context { tokens, context });
    }
    let remedy = "shorten it, or start the server with a larger --context";
    Err(invalid(field, format!("the prompt takes over {limit} bytes; {remedy}")))
}

fn visit_chat(chat: &Chat, visit: &mut dyn FnMut(&str)) {
    for message in &chat.messages {
        visit(&message.content);
        message.reasoning.iter().chain(&message.tool_call_id).for_each(|text| visit(text));
        for call in &message.tool_calls {
            visit(&call.id);
            visit(&call.name);
            visit_json(&call.arguments, visit);
        }
        message.tools.iter().for_each(|tool| visit_json(tool, visit));
    }
    for value in chat.options.tools.iter().chain(chat.options.template_kwargs.values()) {
        visit_json(value, visit);
    }
}

/// Visits each key, and each value as its text or as nothing. The JSON parser has bounded the depth.
pub fn visit_json(value: &Value, visit: &mut dyn FnMut(&str)) {
    visit(value.as_str().unwrap_or_default());
    match value {
        Value::Array(items) => items.iter().for_each(|item| visit_json(item, visit)),
        Value::Object(fields) => fields.iter().for_each(|(key, item)| {
            visit(key);
            visit_json(item, visit);
        }),
        _ => {}
    }
}
