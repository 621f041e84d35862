//! Keeps the markers that a message quotes from becoming tokens.
//!
//! A template may trim, join and serialise strings, so positions in a message say nothing of positions
//! in the prompt. Instead a flag travels in the string, after the first character of each quoted marker,
//! and is taken out of the rendered text. Other strings reach the template unchanged.

use serde_json::{Map, Value, json};

use super::{ChatOptions, Message, ToolCall};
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

    pub fn options(&self, options: &ChatOptions) -> Result<ChatOptions, Error> {
        let kwargs =
            options.template_kwargs.iter().map(|(name, value)| Ok((name.clone(), self.json(value, 0)?)));
        let template_kwargs = kwargs.collect::<Result<_, Error>>()?;
        Ok(ChatOptions { tools: self.tools(&options.tools)?, template_kwargs, ..*options })
    }

    fn tools(&self, tools: &[Value]) -> Result<Vec<Value>, Error> {
        tools.iter().map(|tool| self.json(tool, 0)).collect()
    }

    /// The result's arguments are an object. They are parsed first, since JSON can hide a marker in escapes.
    fn call(&self, call: &ToolCall) -> Result<ToolCall, Error> {
        let text = call.arguments.as_str();
        let arguments = match text.map(|text| (text, serde_json::from_str::<Map<_, _>>(text))) {
            Some((text, Ok(parsed))) => {
                let mut arguments = self.json(&Value::Object(parsed), 0)?;
                keep_digits(&mut arguments, &mut numbers(text));
                arguments
            }
            _ if call.arguments.is_null() || text.is_some_and(|text| text.trim().is_empty()) => json!({}),
            _ if call.arguments.is_object() => self.json(&call.arguments, 0)?,
            _ => json!({ "arguments": self.json(&call.arguments, 0)? }),
        };
        Ok(ToolCall { id: self.text(&call.id), name: self.text(&call.name), arguments })
    }

    fn json(&self, value: &Value, depth: usize) -> Result<Value, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::Conversation(format!(
                "a tool, call or variable nests more than {MAX_DEPTH} levels deep"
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

/// The key of an object that stands for an integer of over 64 bits, and holds its digits. No quoted key
/// is the same.
pub(super) const DIGITS: &str = "\u{100fa}";

/// The numbers in valid JSON, as they are spelled.
fn numbers(json: &str) -> impl Iterator<Item = &str> {
    let (mut in_string, mut escaped) = (false, false);
    let words = json.split(move |letter: char| {
        in_string ^= letter == '"' && !escaped;
        escaped = letter == '\\' && !escaped;
        in_string || !(letter.is_ascii_alphanumeric() || matches!(letter, '-' | '+' | '.'))
    });
    words.filter(|word| word.starts_with(|first: char| first == '-' || first.is_ascii_digit()))
}

/// Puts back the integers that parsing has rounded.
fn keep_digits<'a>(value: &mut Value, spellings: &mut impl Iterator<Item = &'a str>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| keep_digits(item, spellings)),
        Value::Object(fields) => fields.values_mut().for_each(|item| keep_digits(item, spellings)),
        Value::Number(number) => {
            // A repeated key puts the spellings out of step.
            let rounded = |digits: &&str| number.is_f64() && digits.parse().ok() == number.as_f64();
            if let Some(digits) = spellings.next().filter(|it| !it.contains(['.', 'e', 'E'])).filter(rounded)
            {
                *value = json!({ DIGITS: digits });
            }
        }
        _ => {}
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
