//! From `system` and `messages` to turns.

use forebay_text::{Message, Role, ToolCall};
use serde_json::Value;

use super::SIGNATURE;
use crate::api::fields::{Field, Fields, Items};
use crate::api::turns::{Turns, append, text};
use crate::request::Failure;

/// Claude Code opens its system prompt with such a line. It keeps changing, so it would spoil every prefix.
const BILLING: &str = "x-anthropic-billing-header:";

pub fn read(body: &Fields) -> Result<Vec<Message>, Failure> {
    let mut turns = Turns::default();
    if let Some(content) = body.get("system") {
        system(content, &mut turns)?;
    }
    let mut has_turn = false;
    for message in body.required::<Items>("messages")? {
        let message: Fields = message.read()?;
        let role = match message.required("role")? {
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "system" => {
                system(message.required("content")?, &mut turns)?;
                continue;
            }
            _ => return Err(message.invalid("role", "must be user, assistant or system")),
        };
        has_turn = true;
        let content: Field = message.required("content")?;
        match content.value {
            Value::Array(blocks) if blocks.is_empty() => turns.add(role, ""),
            Value::Array(_) => {
                content.read::<Items>()?.try_for_each(|it| block(role, &it.read()?, &mut turns))?
            }
            _ => turns.add(role, &text(content, readable)?),
        }
    }
    // There is nothing in it to continue, and a reply that starts afresh can reason.
    turns.0.pop_if(|last| *last == Message::new(Role::Assistant, ""));
    if !has_turn || turns.0.is_empty() {
        return Err(body.invalid("messages", "must have at least one message from the user"));
    }
    Ok(turns.0)
}

fn system(content: Field, turns: &mut Turns) -> Result<(), Failure> {
    fn without_billing(text: &str) -> &str {
        match text.starts_with(BILLING) {
            true => text.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches(['\r', '\n'])),
            false => text,
        }
    }
    let text = text(content, |block| Ok(without_billing(&readable(block)?).into()))?;
    let text = without_billing(&text);
    if !text.is_empty() {
        turns.add(Role::System, text);
    }
    Ok(())
}

fn block(role: Role, block: &Fields, turns: &mut Turns) -> Result<(), Failure> {
    match (block.required("type")?, role) {
        ("thinking", Role::Assistant) => {
            let shown: &str = block.required("thinking")?;
            let hidden = block.optional::<&str>("signature")?.and_then(|it| it.strip_prefix(SIGNATURE));
            turns.add_reasoning(if shown.is_empty() { hidden.unwrap_or_default() } else { shown });
        }
        ("tool_use", Role::Assistant) => turns.add_call(ToolCall {
            id: block.required("id")?,
            name: block.required("name")?,
            arguments: match block.optional("input")? {
                // A client may replay a call that was cut short as the text that it has.
                Some(Field { value: text @ Value::String(_), .. }) => text.clone(),
                _ => block.required::<Fields>("input")?.map.clone().into(),
            },
        }),
        ("tool_result", Role::User) => {
            let mut result = block.get("content").map_or(Ok(String::new()), |it| text(it, readable))?;
            if block.flag("is_error")? || block.optional("status")? == Some("failed") {
                // No format has a mark for a failure.
                result.insert_str(0, "Error: ");
            }
            turns.add_result(Some(block.required("tool_use_id")?), result);
        }
        ("thinking" | "tool_use" | "tool_result", _) => {
            return Err(block.invalid("type", "belongs in a message of the other role"));
        }
        // Only Anthropic can read these, and its server tools are left out.
        ("redacted_thinking" | "server_tool_use", _) => {}
        (kind, Role::Assistant) if kind.ends_with("_tool_result") => {}
        _ => turns.add(role, &readable(block)?),
    }
    Ok(())
}

/// The text of a block that is nothing else.
fn readable(block: &Fields) -> Result<String, Failure> {
    let body = match block.required("type")? {
        "text" => return block.required("text"),
        "tool_reference" => return block.required("tool_name"),
        "search_result" => {
            let mut body = block.required("source")?;
            append(&mut body, &text(block.required("content")?, readable)?);
            body
        }
        "document" => {
            let source: Fields = block.required("source")?;
            match source.required("type")? {
                "text" => source.required("data")?,
                "content" => text(source.required("content")?, readable)?,
                _ => {
                    return Err(
                        source.invalid("type", "must be text or content; PDFs and files are not supported")
                    );
                }
            }
        }
        _ => return Err(block.invalid("type", "must be a kind of text; images and files are not supported")),
    };
    let mut text = block.optional("title")?.unwrap_or_default();
    append(&mut text, block.optional("context")?.unwrap_or_default());
    append(&mut text, &body);
    Ok(text)
}
