//! From a body to the inner request.

use std::collections::HashSet;

use forebay_text::{ChatOptions, Message, Role, ToolCall};
use serde_json::{Map, Value, json};

use crate::api::choices::{self, Shape};
use crate::api::fields::{Field, Fields, Items, MAX_TOP_LOGPROBS};
use crate::api::turns::text;
use crate::request::{Chat, Failure, Input, Request, ToolChoice};

const ONLY_TEXT: &str = "is not supported; the model reads and writes only text";

pub fn parse(body: &Fields) -> Result<(Request, Shape), Failure> {
    refuse_unsupported(body)?;
    let messages = body.required::<Items>("messages")?.map(|item| message(&item.read()?));
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    if messages.is_empty() {
        return Err(body.invalid("messages", "must have at least one message"));
    }

    let tools = body.items("tools")?.map(|item| tool(&item.read()?)).collect::<Result<_, _>>()?;
    let continue_last = body.flag("continue_final_message")?;
    let mut options = ChatOptions { tools, continue_last, ..ChatOptions::default() };
    body.effort("reasoning_effort", &mut options)?;
    body.template_kwargs(&mut options)?;
    let choice = body.get("tool_choice").map(|choice| tool_choice(choice, &mut options.tools));
    let chat = Chat {
        messages,
        options,
        tool_choice: choice.transpose()?.unwrap_or_default(),
        parallel_calls: body.optional("parallel_tool_calls")?.unwrap_or(true),
    };

    let top = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let logprobs = body.flag("logprobs")?.then_some(top);
    if top > 0 && logprobs.is_none() {
        return Err(body.invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    choices::parse(body, Input::Chat(chat), logprobs)
}

fn refuse_unsupported(body: &Fields) -> Result<(), Failure> {
    for (name, complaint) in [
        ("audio", ONLY_TEXT),
        ("functions", "is not supported; use `tools`"),
        ("function_call", "is not supported; use `tool_choice`"),
        ("web_search_options", "is not supported; offer a search function in `tools`"),
        ("moderation", "is not supported; leave it out"),
    ] {
        if let Some(field) = body.get(name) {
            return Err(field.invalid(complaint));
        }
    }
    body.flag("store")?;
    body.optional::<Fields>("metadata")?;
    body.items("modalities")?
        .find(|kind| kind.value != "text")
        .map_or(Ok(()), |it| Err(it.invalid(ONLY_TEXT)))
}

fn message(item: &Fields) -> Result<Message, Failure> {
    let role = match item.required("role")? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(item.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    item.optional::<&str>("name")?;
    let content = match (item.get("content"), role) {
        (Some(content), _) => text(content, part)?,
        (None, Role::Assistant) => item.optional("refusal")?.unwrap_or_default(),
        // A function may return nothing.
        (None, Role::Tool) => String::new(),
        (None, _) => return Err(item.invalid("content", "is required")),
    };
    let mut message = Message::new(role, content);
    match role {
        Role::Assistant => {
            for (name, complaint) in
                [("audio", ONLY_TEXT), ("function_call", "is not supported; use `tool_calls`")]
            {
                if let Some(field) = item.get(name) {
                    return Err(field.invalid(complaint));
                }
            }
            let reasonings = [item.optional::<&str>("reasoning_content")?, item.optional("reasoning")?];
            message.reasoning =
                reasonings.into_iter().flatten().find(|text| !text.is_empty()).map(String::from);
            message.tool_calls =
                item.items("tool_calls")?.map(|it| call(&it.read()?)).collect::<Result<_, _>>()?;
        }
        Role::Tool => message.tool_call_id = item.optional("tool_call_id")?,
        _ => {}
    }
    Ok(message)
}

fn part(part: &Fields) -> Result<String, Failure> {
    match part.required("type")? {
        "text" => part.required("text"),
        "refusal" => part.required("refusal"),
        _ => Err(part.invalid("type", "must be text; images, audio and files are not supported")),
    }
}

/// Tools, calls and choices of a tool all wrap a `function` in the same way.
fn function<'a>(wrapper: &Fields<'a>) -> Result<Fields<'a>, Failure> {
    match wrapper.optional("type")? {
        None | Some("function") => wrapper.required("function"),
        Some(_) => Err(wrapper.invalid("type", "must be function; no other kind of tool is supported")),
    }
}

fn call(call: &Fields) -> Result<ToolCall, Failure> {
    let function = function(call)?;
    // The string need not be JSON: a reply that was cut inside a call comes back as it was.
    let arguments = match function.get("arguments") {
        None => json!({}),
        Some(field) if field.value.is_string() || field.value.is_object() => field.value.clone(),
        Some(field) => return Err(field.invalid("must be a string or an object")),
    };
    Ok(ToolCall { id: call.optional("id")?.unwrap_or_default(), name: function.required("name")?, arguments })
}

/// The function as the client wrote it, since templates print it whole, but without its nulls.
fn tool(tool: &Fields) -> Result<Value, Failure> {
    let function = function(tool)?;
    if function.required::<&str>("name")?.is_empty() {
        return Err(function.invalid("name", "must not be empty"));
    }
    function.optional::<&str>("description")?;
    function.optional::<Fields>("parameters")?;
    function.flag("strict")?;
    let given = function.map.iter().filter(|(_, value)| !value.is_null());
    let mut tool = json!({"type": "function"});
    tool["function"] = given.map(|(key, value)| (key.clone(), value.clone())).collect::<Map<_, _>>().into();
    Ok(tool)
}

fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

/// A choice of `allowed_tools` takes the others out of `tools`.
fn tool_choice(field: Field, tools: &mut Vec<Value>) -> Result<ToolChoice, Failure> {
    let offered: HashSet<&str> = tools.iter().map(name_of).collect();
    let named = |wrapper: &Fields| {
        let function = function(wrapper)?;
        let name: String = function.required("name")?;
        let is_offered = offered.contains(name.as_str());
        if is_offered { Ok(name) } else { Err(function.invalid("name", "must name one of `tools`")) }
    };
    let choice = match field.value {
        Value::String(mode) if mode == "auto" => ToolChoice::Auto,
        Value::String(mode) if mode == "none" => ToolChoice::None,
        Value::String(mode) if mode == "required" => ToolChoice::Required,
        Value::Object(_) if field.value["type"] == "allowed_tools" => {
            let allowed: Fields = field.clone().read::<Fields>()?.required("allowed_tools")?;
            let names = allowed.required::<Items>("tools")?.map(|item| named(&item.read()?));
            let names = names.collect::<Result<HashSet<_>, _>>()?;
            tools.retain(|tool| names.contains(name_of(tool)));
            match allowed.required("mode")? {
                "auto" => ToolChoice::Auto,
                "required" => ToolChoice::Required,
                _ => return Err(allowed.invalid("mode", "must be auto or required")),
            }
        }
        Value::Object(_) => ToolChoice::Named(named(&field.clone().read()?)?),
        _ => return Err(field.invalid("must be auto, none, required, or an object that names a function")),
    };
    if choice == ToolChoice::Required && tools.is_empty() {
        return Err(field.invalid("requires a call, but `tools` has none to make"));
    }
    Ok(choice)
}
