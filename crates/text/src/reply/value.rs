//! Writes the text between a parameter's tags as JSON.

use serde::de::IgnoredAny;

use super::output::Output;
use super::schema::Types;

/// A string goes out as it comes. What may be anything else waits for its end, and keeps its spelling.
#[derive(Clone)]
pub(super) struct ValueWriter {
    types: Types,
    /// Whether the format says that the text is JSON, which may then be a string in quotes.
    json: bool,
    /// `None` once it is known to be a string.
    held: Option<String>,
}

impl ValueWriter {
    pub fn new(types: Types) -> Self {
        Self { types, json: false, held: Some(String::new()) }
    }

    pub fn json() -> Self {
        Self { json: true, ..Self::new(Types::ANY) }
    }

    pub fn push(&mut self, text: &str, output: &mut Output) {
        let Some(held) = &mut self.held else { return output.arguments(&escape(text)) };
        held.push_str(text);
        if !self.json && !may_convert(held, self.types) {
            self.cut(output);
        }
    }

    /// Sends what is held as the start of a string.
    pub fn cut(&mut self, output: &mut Output) {
        if let Some(held) = self.held.take() {
            output.arguments(&["\"", &escape(&held)].concat());
        }
    }

    pub fn end(mut self, output: &mut Output) {
        let text = self.held.as_deref().map(str::trim_ascii);
        match text
            .and_then(|text| if self.json && is_json(text) { Some(text) } else { convert(text, self.types) })
        {
            Some(json) => output.arguments(json),
            None => {
                self.cut(output);
                output.arguments("\"");
            }
        }
    }
}

/// JSON's literals, each with Python's spelling, which models fall into.
const LITERALS: [(Types, &str, &str); 3] =
    [(Types::BOOLEAN, "true", "True"), (Types::BOOLEAN, "false", "False"), (Types::NULL, "null", "None")];

/// Whether `start` may go on to be other than a string. It looks at a few bytes only.
fn may_convert(start: &str, types: Types) -> bool {
    let begins = |literal: &str| literal.starts_with(start) || start.starts_with(literal);
    match start.bytes().next() {
        None | Some(b' ' | b'\t' | b'\r' | b'\n') => types != Types::STRING,
        Some(b'{') => types.meets(Types::OBJECT),
        Some(b'[') => types.meets(Types::ARRAY),
        Some(b'-' | b'0'..=b'9') => types.meets(Types::NUMBER),
        _ => {
            LITERALS.iter().any(|&(kind, json, python)| types.meets(kind) && (begins(json) || begins(python)))
        }
    }
}

/// The text as JSON of one of the types, other than a string.
fn convert(text: &str, types: Types) -> Option<&str> {
    let kind = match text.bytes().next()? {
        b'{' => Types::OBJECT,
        b'[' => Types::ARRAY,
        b'-' | b'0'..=b'9' if text.parse::<f64>().ok()?.fract().abs() > 0.0 => Types::FRACTION,
        b'-' | b'0'..=b'9' => Types::NUMBER,
        _ => {
            let spells = |json, python| text == json || (text == python && !types.meets(Types::STRING));
            let literal = LITERALS.iter().find(|it| types.meets(it.0) && spells(it.1, it.2));
            return literal.map(|it| it.1);
        }
    };
    (types.meets(kind) && is_json(text)).then_some(text)
}

pub(super) fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// The inside of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
