//! Jinja chat templates, in the environment that transformers gives them.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::python_json::Style;
use super::{ChatOptions, Effort, Message, quote};
use crate::{CallFormat, Error, files};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// A template may do this much work, and `FUEL_PER_BYTE` more for each byte of the conversation.
const FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 100;
/// The longest indent or separator that `tojson` takes.
const MAX_SPACING: usize = 64;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A model's template, and its other one for conversations with tools if it has two.
pub(super) struct Templates(Environment<'static>);

impl Templates {
    pub fn of_folder(folder: &Path) -> Result<Self, Error> {
        if let Some(default) = files::text(&folder.join(files::TEMPLATE), MAX_SOURCE_BYTES)? {
            let tool_use = files::text(&folder.join(files::TOOL_TEMPLATE), MAX_SOURCE_BYTES)?;
            return Self::new(Some(&default), tool_use.as_deref());
        }
        let config = files::json(&folder.join(files::TOKENIZER_CONFIG))?;
        let entry = &config["chat_template"];
        let named = |name: &str| entry.as_array()?.iter().find(|it| it["name"] == name)?["template"].as_str();
        Self::new(entry.as_str().or(named(DEFAULT)), named(TOOL_USE))
    }

    pub fn of_gguf(keys: &Map<String, Value>) -> Result<Self, Error> {
        let get = |key: &str| keys.get(key)?.as_str();
        Self::new(get("tokenizer.chat_template"), get("tokenizer.chat_template.tool_use"))
    }

    fn new(default: Option<&str>, tool_use: Option<&str>) -> Result<Self, Error> {
        let default = default.filter(|source| !source.trim().is_empty()).ok_or(Error::NoTemplate)?;
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?,
        );
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("from_json", from_json);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, source) in
            [(DEFAULT, default)].into_iter().chain(tool_use.map(|source| (TOOL_USE, source)))
        {
            if source.len() > MAX_SOURCE_BYTES {
                return Err(Error::Template(format!("it is over {MAX_SOURCE_BYTES} bytes long")));
            }
            environment.add_template_owned(name, prepare(source)).map_err(failure)?;
        }
        Ok(Self(environment))
    }

    pub fn call_format(&self) -> Option<CallFormat> {
        self.0.templates().find_map(|(_, template)| CallFormat::of_template(template.source()))
    }

    pub fn render(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        tokens: &BTreeMap<&str, String>,
    ) -> Result<String, Error> {
        let with_tools = self.0.get_template(TOOL_USE).ok().filter(|_| !options.tools.is_empty());
        let template = with_tools.map_or_else(|| self.0.get_template(DEFAULT), Ok).map_err(failure)?;

        let mut context = json!({
            "messages": messages.iter().map(message_object).collect::<Value>(),
            "tools": Some(&options.tools).filter(|tools| !tools.is_empty()),
            "documents": null,
            "add_generation_prompt": true,
        });
        for (name, value) in &options.template_kwargs {
            context[name] = value.clone();
        }
        for (name, text) in tokens {
            context[name] = text.as_str().into();
        }
        if let Some(thinking) = options.thinking {
            // Qwen reads the first name; DeepSeek and Granite read the second.
            context["enable_thinking"] = thinking.into();
            context["thinking"] = thinking.into();
        }
        if let Some(effort) = options.effort {
            context["reasoning_effort"] = effort_name(effort, template.source()).into();
        }

        let mut environment = self.0.clone();
        environment.set_fuel(Some(FUEL + FUEL_PER_BYTE * context.to_string().len() as u64));
        environment.get_template(template.name()).and_then(|it| it.render(Serde(&context))).map_err(failure)
    }
}

/// Jinja reads CRLF as LF. transformers adds a `generation` block, which matters only in training.
fn prepare(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
        }
    }
    source
}

/// Templates test whether a key is there, so empty ones are left out.
fn message_object(message: &Message) -> Value {
    let mut object = json!({ "role": message.role, "content": message.content });
    if let Some(reasoning) = &message.reasoning {
        object["reasoning_content"] = reasoning.as_str().into();
    }
    if let Some(id) = &message.tool_call_id {
        object["tool_call_id"] = id.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": call.arguments } })
        });
        object["tool_calls"] = calls.collect();
    }
    object
}

/// The nearest level that the template names. Qwen3.8 has `xhigh`, and refuses `high` and `max`.
fn effort_name(effort: Effort, source: &str) -> &'static str {
    let names: &[&str] = match effort {
        Effort::Low => &["low"],
        Effort::Medium => &["medium"],
        Effort::High => &["high", "xhigh"],
        Effort::Max => &["max", "xhigh", "high"],
    };
    let is_named =
        |name: &&str| source.contains(&format!("'{name}'")) || source.contains(&format!("\"{name}\""));
    names.iter().copied().find(is_named).unwrap_or(names[0])
}

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn failure(error: minijinja::Error) -> Error {
    match std::iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref())
    {
        Some(Raised(reason)) => Error::Conversation(quote::strip(reason).0),
        None => Error::Template(error.to_string()),
    }
}

fn invalid(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

fn raise_exception(reason: String) -> Result<(), minijinja::Error> {
    Err(invalid("raised").with_source(Raised(reason)))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
}

fn from_json(text: &str) -> Result<minijinja::Value, minijinja::Error> {
    Ok(Serde(serde_json::from_str::<Value>(text).map_err(invalid)?).into())
}

fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<minijinja::Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent =
        indent.map(|it| it.as_usize().map_or(it.to_string(), |width| " ".repeat(width.min(MAX_SPACING + 1))));
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    if indent.iter().chain(separators.iter().flatten()).any(|spacing| spacing.len() > MAX_SPACING) {
        return Err(invalid(format!("tojson takes indents and separators of at most {MAX_SPACING} bytes")));
    }
    let separators = separators.map(|pair| <[String; 2]>::try_from(pair).map(Into::into)).transpose();
    let style = Style {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        indent,
        separators: separators.map_err(|_| invalid("tojson takes two separators"))?,
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    Ok(style.dumps(&serde_json::to_value(value).map_err(invalid)?))
}
