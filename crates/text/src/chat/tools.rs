//! Writes past calls, and the tools on offer for templates that leave them out.

use serde_json::Value;

use super::ToolCall;
use super::python_json::Style;
use crate::CallFormat;

/// What follows the `text` of a reply that makes these calls. Their arguments are objects.
pub(super) fn calls(format: CallFormat, text: &str, calls: &[ToolCall]) -> String {
    if calls.is_empty() {
        return String::new();
    }
    let tags = format.tags();
    let written = calls.iter().map(|call| {
        [
            tags.before_name,
            &call.name,
            tags.after_name,
            &arguments(format, &call.arguments),
            tags.after_arguments,
        ]
        .concat()
    });
    let gap = if text.is_empty() { tags.bare_gap } else { tags.gap };
    [gap, tags.open, &written.collect::<Vec<_>>().join(tags.between), tags.close].concat()
}

fn arguments(format: CallFormat, arguments: &Value) -> String {
    let Some(tags) = format.tags().parameters else { return Style::default().dumps(arguments) };
    let Some(fields) = arguments.as_object().filter(|fields| !fields.is_empty()) else {
        return tags.none.into();
    };
    let written = fields.iter().map(|(key, value)| match value {
        Value::String(text) => [tags.before_key, key, tags.before_string, text, tags.after_value].concat(),
        _ => [tags.before_key, key, tags.before_json, &Style::default().dumps(value), tags.after_value]
            .concat(),
    });
    written.collect()
}

/// Each tool's function as a line of JSON.
pub(super) fn schemas(tools: &[Value]) -> String {
    tools.iter().map(|tool| Style::default().dumps(function(tool)) + "\n").collect()
}

fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// Text for the system message. For V3.1 it is that of DeepSeek's model card (MIT licence), on which
/// the model was trained. Other formats get the same with their own tags.
pub(super) fn offer(format: CallFormat, tools: &[Value]) -> String {
    let mut out = String::from("## Tools\nYou have access to the following tools:\n");
    for function in tools.iter().map(function) {
        let [name, description] =
            ["name", "description"].map(|key| function[key].as_str().unwrap_or_default());
        let parameters = function.get("parameters").map_or("{}".into(), |it| Style::default().dumps(it));
        out += &format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
    }
    let tags = format.tags();
    let arguments = tags.parameters.map_or("tool_call_arguments".into(), |tags| {
        [tags.before_key, "argument_name", tags.before_string, "argument_value", tags.after_value].concat()
    });
    out += "\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n";
    out.extend([
        tags.open,
        tags.before_name,
        "tool_call_name",
        tags.after_name,
        &arguments,
        tags.after_arguments,
    ]);
    out.extend([if tags.close.is_empty() { "" } else { "{additional_tool_calls}" }, tags.close]);
    out += "\n\nWhere:\n- `tool_call_name` must be an exact match to one of the available tools";
    if tags.parameters.is_none() {
        out +=
            "\n- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema";
    }
    if tags.between.is_empty() {
        out += "\n- For multiple tool calls, chain them directly without separators or spaces";
    }
    out
}
