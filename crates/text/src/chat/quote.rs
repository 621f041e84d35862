//! Keeps the markers that a message quotes from becoming tokens.
//!
//! A template may trim, join and serialise strings, so positions in a message say nothing of positions
//! in the prompt. Instead a flag travels in the string, after the first character of each quoted marker,
//! and is taken out of the rendered text. Other strings reach the template unchanged.

use serde_json::{Map, Value, json};

use super::{Message, ToolCall};
use crate::{Error, Tokenizer};

// Rare letters without case (Linear B), which no string filter trims, changes or escapes.
pub(super) const FLAG: char = '\u{100fa}';
/// Precedes a `FLAG` or an `ESCAPE` that is part of the text.
pub(super) const ESCAPE: char = '\u{100f9}';

/// How deeply tool schemas and arguments may nest. It is also the JSON parser's limit.
const MAX_DEPTH: usize = 128;

pub(super) struct Quoter<'a>(pub &'a Tokenizer);

impl Quoter<'_> {
    pub fn message(&self, message: &Message) -> Result<Message, Error> {
        Ok(Message {
            role: message.role,
            content: self.text(&message.content),
            reasoning: message.reasoning.as_deref().map(|text| self.text(text)),
            tool_calls: message.tool_calls.iter().map(|call| self.call(call)).collect::<Result<_, _>>()?,
            tool_call_id: message.tool_call_id.as_deref().map(|text| self.text(text)),
            tools: self.tools(&message.tools)?,
            task: message.task,
        })
    }

    pub fn tools(&self, tools: &[Value]) -> Result<Vec<Value>, Error> {
        tools.iter().map(|tool| self.json(tool, 0)).collect()
    }

    /// The result's arguments are an object. They are parsed first, since JSON can hide a marker in escapes.
    fn call(&self, call: &ToolCall) -> Result<ToolCall, Error> {
        let parsed = call.arguments.as_str().and_then(|text| serde_json::from_str::<Map<_, _>>(text).ok());
        let arguments = self.json(parsed.map(Value::Object).as_ref().unwrap_or(&call.arguments), 0)?;
        let arguments = if arguments.is_object() { arguments } else { json!({ "arguments": arguments }) };
        Ok(ToolCall { id: self.text(&call.id), name: self.text(&call.name), arguments })
    }

    fn json(&self, value: &Value, depth: usize) -> Result<Value, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::Conversation(format!(
                "a tool or call nests more than {MAX_DEPTH} levels deep"
            )));
        }
        match value {
            Value::String(text) => Ok(self.text(text).into()),
            Value::Array(items) => items.iter().map(|item| self.json(item, depth + 1)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| Ok((self.text(key), self.json(item, depth + 1)?))).collect()
            }
            scalar => Ok(scalar.clone()),
        }
    }

    fn text(&self, text: &str) -> String {
        // The start of a marker at the very end counts too: what the format puts next might complete it.
        let end = text.trim_end().len();
        let mut quoted = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            if matches!(letter, FLAG | ESCAPE) {
                quoted.push(ESCAPE);
            }
            quoted.push(letter);
            if at < end && self.0.may_start_marker(&text[at..end]) {
                quoted.push(FLAG);
            }
        }
        quoted
    }
}

/// The text without flags, and the offset of the last byte of each flagged character.
pub(super) fn strip(rendered: &str) -> (String, Vec<usize>) {
    let (mut text, mut quoted) = (String::with_capacity(rendered.len()), Vec::new());
    let mut letters = rendered.chars();
    while let Some(letter) = letters.next() {
        match letter {
            FLAG => quoted.extend(text.len().checked_sub(1)),
            ESCAPE => text.extend(letters.next()),
            _ => text.push(letter),
        }
    }
    (text, quoted)
}
