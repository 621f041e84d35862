//! The grammar of a reply's calls, from a format's tags.

use forebay_text::{CallFormat, CallTags, ParameterTags};
use serde_json::{Value, json};

use crate::lark::{Lark, literal, regex};
use crate::raw::{self, Spelling};
use crate::schema::{Budget, Schema};
use crate::{Tool, brief};

/// Longer names would outrun the parser's lookahead.
const MAX_NAME: usize = 200;
/// What would end or escape a name or a key in one of the formats.
const RESERVED: [char; 5] = ['"', '<', '>', '{', '\\'];

pub(crate) fn rule(
    lark: &mut Lark,
    format: CallFormat,
    tools: &[Tool],
    parallel: bool,
    budget: &mut Budget,
) -> Result<String, String> {
    let tags = format.tags();
    let mut any = None;
    let mut named = Vec::new();
    for Tool { name, schema, .. } in tools {
        let arguments = match (schema, &any) {
            (Some(schema), _) => arguments(lark, tags, schema, budget)?,
            (None, Some(any)) => String::clone(any),
            (None, None) => {
                let schema = Schema::of_arguments(&json!({}), &mut Budget::default())?;
                any.insert(arguments(lark, tags, &schema, &mut Budget::default())?).clone()
            }
        };
        named.push(format!("{} {arguments}", lark.tag(&writable(name)?, tags.after_name)));
    }
    let call = format!("({}) {}", named.join(" | "), lark.tag("", tags.after_arguments));
    let call = lark.rule(call);

    let mut heads = vec![lark.tag("", &[tags.open, tags.before_name].concat())];
    if format == CallFormat::Granite {
        heads.push(lark.tag("", &["<|tool_call|>[", tags.before_name].concat()));
    }
    let further = match parallel {
        true => format!("({} {call})*", lark.tag("", &[tags.between, tags.before_name].concat())),
        false => String::new(),
    };
    let close = lark.tag("", tags.close);
    Ok(lark.rule(format!("({}) {call} {further} {close}", heads.join(" | "))))
}

fn writable(name: &str) -> Result<String, String> {
    let odd = |letter: char| letter.is_control() || RESERVED.contains(&letter);
    if !(1..=MAX_NAME).contains(&name.len()) || name.contains(odd) || name.trim() != name {
        let rule =
            format!("1 to {MAX_NAME} bytes, without outer spaces or any of {}", String::from_iter(RESERVED));
        return Err(format!("the name {:?} cannot be written in a call; use {rule}", brief(name)));
    }
    Ok(literal(name))
}

fn arguments(
    lark: &mut Lark,
    tags: &CallTags,
    schema: &Schema,
    budget: &mut Budget,
) -> Result<String, String> {
    let Some(parameters) = &tags.parameters else {
        return Ok(lark.json(schema.document(schema.root(), budget)?));
    };
    let object = schema.plain_object()?;
    let empty = Value::Object(Default::default());
    let declared = object.get("properties").and_then(Value::as_object);
    let required = object.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let required: Vec<_> = required.iter().filter_map(Value::as_str).collect();
    let others = object.get("additionalProperties").unwrap_or(&empty);

    let declared_keys = declared.into_iter().flatten().map(|(key, value)| (key.as_str(), value));
    let undeclared = required.iter().filter(|&&key| !declared.is_some_and(|it| it.contains_key(key)));
    let mut writer = Parameters { lark, tags, parameters, schema, budget };
    let (mut keys, mut parts) = (Vec::new(), Vec::new());
    for (key, value) in declared_keys.chain(undeclared.map(|&key| (key, others))) {
        let key_text = writable(key)?;
        match (writer.parameter(&key_text, value)?, required.contains(&key)) {
            (Some(parameter), true) => parts.push(parameter),
            (Some(parameter), false) => parts.push(format!("{parameter}?")),
            (None, true) => return Err(format!("no value fits the required property {key:?}")),
            (None, false) => {}
        }
        keys.push(key_text);
    }
    let mut key = regex(&format!(r#"[^"<>\n]{{1,{MAX_NAME}}}"#));
    if !keys.is_empty() {
        key = format!("({key} & ~({}))", keys.join(" | "));
    }
    parts.extend(writer.parameter(&key, others)?.map(|parameter| format!("{parameter}*")));

    let mut body = if parts.is_empty() { literal("") } else { parts.join(" ") };
    if required.is_empty() && !parameters.none.is_empty() {
        body = format!("{body} | {}", literal(parameters.none));
    }
    Ok(lark.rule(body))
}

/// Writes the arguments of a format in which each has tags of its own.
struct Parameters<'a, 'b> {
    lark: &'a mut Lark<'b>,
    tags: &'a CallTags,
    parameters: &'a ParameterTags,
    schema: &'a Schema,
    budget: &'a mut Budget,
}

impl Parameters<'_, '_> {
    /// `None` if no value fits.
    fn parameter(&mut self, key: &str, value: &Value) -> Result<Option<String>, String> {
        let ParameterTags { before_key, before_string, before_json, after_value, .. } = *self.parameters;
        let Spelling { text, json } =
            raw::spelling(self.schema, value, before_string == before_json, self.budget)?;
        let mut forms = Vec::new();
        if let Some(text) = text {
            let (text, end) = self.delimited(text);
            forms.push(format!("{} {}", self.lark.tag(key, before_string), self.lark.tag(&text, end)));
        }
        if let Some(json) = json {
            let (key, json) = (self.lark.tag(key, before_json), self.lark.json(json));
            forms.push(format!("{key} {json} {}", self.lark.tag("", after_value)));
        }
        if forms.is_empty() {
            return Ok(None);
        }
        let before_key = self.lark.tag("", before_key);
        Ok(Some(self.lark.rule(format!("{before_key} ({})", forms.join(" | ")))))
    }

    /// Keeps a string from holding the tags that would end it, and gives the tag that does.
    fn delimited(&mut self, mut conditions: Vec<String>) -> (String, &'static str) {
        let mut end = self.parameters.after_value;
        if conditions.is_empty() {
            // The newline before the tag is then the string's to write, which the lexer finds easier.
            end = end.trim_start();
        }
        for tag in [end, self.tags.after_arguments] {
            if !self.lark.has_marker(tag) {
                conditions.push(self.lark.terminal(raw::without(tag.trim().lines().next().unwrap_or(tag))));
            }
        }
        if conditions.is_empty() {
            conditions.push(regex("(?s:.*)"));
        }
        (format!("({})", conditions.join(" & ")), end)
    }
}
