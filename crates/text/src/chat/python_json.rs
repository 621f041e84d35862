//! JSON as Python's `json.dumps` writes it, which is what the models were trained on.

use serde_json::Value;

use super::quote::{DIGITS, ESCAPE, FLAG};

/// The arguments of `json.dumps`. The default leaves non-ASCII text unescaped.
#[derive(Default)]
pub(super) struct Style {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

impl Style {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.value(value, 0, &mut out);
        out
    }

    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::String(text) => self.string(text, out),
            Value::Array(items) => {
                self.container(['[', ']'], items.iter().map(|item| (None, item)), depth, out)
            }
            Value::Object(fields) if fields.contains_key(DIGITS) => out.extend(fields[DIGITS].as_str()),
            Value::Object(fields) => {
                let mut fields: Vec<_> =
                    fields.iter().map(|(key, item)| (Some(key.as_str()), item)).collect();
                if self.sort_keys {
                    fields.sort_by_key(|field| field.0);
                }
                self.container(['{', '}'], fields.into_iter(), depth, out);
            }
            _ => out.push_str(
                &value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), float),
            ),
        }
    }

    fn container<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let (comma, colon) = match &self.separators {
            Some((comma, colon)) => (comma.as_str(), colon.as_str()),
            None => (if self.indent.is_some() { "," } else { ", " }, ": "),
        };
        let indent = self.indent.as_deref().filter(|_| items.len() > 0);
        let new_line = |depth, out: &mut String| {
            if let Some(indent) = indent {
                out.push('\n');
                out.extend(std::iter::repeat_n(indent, depth));
            }
        };
        out.push(open);
        for (index, (key, item)) in items.enumerate() {
            if index > 0 {
                out.push_str(comma);
            }
            new_line(depth + 1, out);
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(colon);
            }
            self.value(item, depth + 1, out);
        }
        new_line(depth, out);
        out.push(close);
    }

    fn string(&self, text: &str, out: &mut String) {
        for letter in Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && !matches!(letter, FLAG | ESCAPE) {
                out.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(letter);
            }
        }
    }
}

/// Rust's `Debug` turns to exponents where Python does, but gives them no plus sign or leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
