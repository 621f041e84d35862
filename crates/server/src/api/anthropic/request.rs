//! From a body to the inner request.

use std::collections::HashSet;

use forebay_text::{ChatOptions, Role};
use serde_json::Value;

use super::turns;
use crate::api::fields::Fields;
use crate::api::turns::{one_choice, tool};
use crate::request::{Chat, Failure, Format, Input, Request, ToolChoice};

pub struct Asked {
    pub request: Request,
    pub stream: bool,
    pub hide_thinking: bool,
}

pub fn parse(body: &Fields) -> Result<Asked, Failure> {
    let max_tokens = body.integer("max_tokens", 0..=usize::MAX)?;
    if body.flag("logprobs")? || body.integer("top_logprobs", 0..=usize::MAX)?.is_some_and(|top| top > 0) {
        let name = if body.flag("logprobs")? { "logprobs" } else { "top_logprobs" };
        return Err(body.invalid(name, "has no place in this API's answer; use /v1/chat/completions"));
    }
    body.optional::<Fields>("metadata")?;
    let request = Request {
        input: input(body)?,
        sampling: body.sampling()?,
        choices: one_choice(body)?,
        max_tokens: Some(max_tokens.ok_or_else(|| body.invalid("max_tokens", "is required"))?),
        stop: [body.stop("stop_sequences")?, body.stop("stop")?].concat(),
        ignore_eos: body.flag("ignore_eos")?,
        logprobs: None,
        format: format(body)?,
    };
    Ok(Asked { request, stream: body.flag("stream")?, hide_thinking: hides_thinking(body)? })
}

/// All that shapes the prompt.
pub fn input(body: &Fields) -> Result<Input, Failure> {
    body.optional::<&str>("model")?;
    let messages = turns::read(body)?;
    let mut options = ChatOptions {
        tools: tools(body)?,
        continue_last: messages
            .last()
            .is_some_and(|it| it.role == Role::Assistant && it.tool_calls.is_empty()),
        ..ChatOptions::default()
    };
    if let Some(config) = body.optional::<Fields>("output_config")? {
        config.effort("effort", &mut options)?;
    }
    if let Some(thinking) = body.optional::<Fields>("thinking")? {
        thinking.integer("budget_tokens", 0..=usize::MAX)?;
        options.thinking = Some(match thinking.required("type")? {
            "enabled" | "adaptive" | "between_tools" => true,
            "disabled" => false,
            _ => return Err(thinking.invalid("type", "must be enabled, adaptive, between_tools or disabled")),
        });
    }
    body.template_kwargs(&mut options)?;
    let (tool_choice, parallel_calls) = tool_choice(body, &options.tools)?;
    Ok(Input::Chat(Chat { messages, options, tool_choice, parallel_calls }))
}

fn tools(body: &Fields) -> Result<Vec<Value>, Failure> {
    let mut tools = Vec::new();
    let mut names = HashSet::new();
    for entry in body.items("tools")? {
        let entry: Fields = entry.read()?;
        // The rest run on Anthropic's servers, or have a schema that only its models know.
        if !matches!(entry.optional("type")?, None | Some("custom")) {
            continue;
        }
        let name: &str = entry.required("name")?;
        if name.is_empty() || !names.insert(name) {
            return Err(entry.invalid("name", "must be neither empty nor that of an earlier tool"));
        }
        let schema: Fields = entry.required("input_schema")?;
        let description = entry.optional("description")?.unwrap_or_default();
        tools.push(tool(name, description, Some(schema.map), entry.flag("strict")?));
    }
    Ok(tools)
}

/// The choice, and whether a reply may make several calls.
fn tool_choice(body: &Fields, tools: &[Value]) -> Result<(ToolChoice, bool), Failure> {
    let Some(fields) = body.optional::<Fields>("tool_choice")? else { return Ok((ToolChoice::Auto, true)) };
    let choice = match fields.required("type")? {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => {
            let name: String = fields.required("name")?;
            if !tools.iter().any(|tool| tool["function"]["name"] == name) {
                let complaint = "must be that of a tool in `tools`; server tools are not supported";
                return Err(fields.invalid("name", complaint));
            }
            ToolChoice::Named(name)
        }
        _ => return Err(fields.invalid("type", "must be auto, any, tool or none")),
    };
    Ok((choice, !fields.flag("disable_parallel_tool_use")?))
}

/// `output_format` is the name that the field had as a beta.
fn format(body: &Fields) -> Result<Format, Failure> {
    let format = body.optional::<Fields>("output_config")?.and_then(|config| config.get("format"));
    let Some(format) = format.or_else(|| body.get("output_format")) else { return Ok(Format::Text) };
    let format: Fields = format.read()?;
    if format.required::<&str>("type")? != "json_schema" {
        return Err(format.invalid("type", "must be json_schema"));
    }
    Ok(Format::JsonSchema(format.required::<Fields>("schema")?.map.clone().into()))
}

fn hides_thinking(body: &Fields) -> Result<bool, Failure> {
    let Some(thinking) = body.optional::<Fields>("thinking")? else { return Ok(false) };
    // Betas keep adding other ways to show it.
    Ok(thinking.optional("display")? == Some("omitted"))
}
