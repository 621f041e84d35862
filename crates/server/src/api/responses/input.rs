//! From input items to turns.

use forebay_text::{ChatOptions, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::request::STATELESS;
use super::tools::{CUSTOM_INPUT, Tools, full_name};
use crate::api::fields::{Field, Fields, Items};
use crate::api::turns::{Turns, text};
use crate::request::{Failure, Format};

/// All that input items can change.
pub struct Conversation {
    pub turns: Turns,
    pub tools: Tools,
    pub options: ChatOptions,
    pub format: Format,
}

impl Conversation {
    /// Applies `reasoning` and `text`, from the body or from an item that updates them.
    pub fn configure(&mut self, fields: &Fields) -> Result<(), Failure> {
        if let Some(reasoning) = fields.optional::<Fields>("reasoning")? {
            if reasoning.get("effort").is_some() {
                // An update may undo an earlier `none`.
                self.options.thinking = None;
            }
            reasoning.effort("effort", &mut self.options)?;
            reasoning.optional::<&str>("summary")?;
        }
        let Some(text) = fields.optional::<Fields>("text")? else { return Ok(()) };
        let Some(format) = text.optional::<Fields>("format")? else { return Ok(()) };
        format.flag("strict")?;
        self.format = match format.required("type")? {
            "text" => Format::Text,
            "json_object" => Format::JsonObject,
            "json_schema" => Format::JsonSchema(format.required::<Fields>("schema")?.map.clone().into()),
            _ => return Err(format.invalid("type", "must be text, json_object or json_schema")),
        };
        Ok(())
    }

    pub fn read(&mut self, input: Field) -> Result<(), Failure> {
        match input.value {
            Value::String(text) => self.turns.add(Role::User, text),
            Value::Array(_) => input.read::<Items>()?.try_for_each(|item| self.item(item))?,
            _ => return Err(input.invalid("must be a string or an array")),
        }
        Ok(())
    }

    fn item(&mut self, field: Field) -> Result<(), Failure> {
        let item: Fields = field.clone().read()?;
        let is_reference = item.get("id").is_some() && item.get("role").is_none();
        match item.optional("type")?.unwrap_or(if is_reference { "item_reference" } else { "message" }) {
            "message" => self.message(&item)?,
            "reasoning" => {
                let read = |name| item.get(name).map_or(Ok(String::new()), |parts| text(parts, part));
                let (content, summary) = (read("content")?, read("summary")?);
                self.turns.add_reasoning(if content.is_empty() { &summary } else { &content });
            }
            "function_call" => self.call(&item, item.required::<&str>("arguments")?.into())?,
            "custom_tool_call" => {
                self.call(&item, json!({ CUSTOM_INPUT: item.required::<&str>("input")? }))?
            }
            "function_call_output" | "custom_tool_call_output" => {
                self.turns.add_result(item.optional("call_id")?, text(item.required("output")?, part)?);
            }
            "additional_tools" => self.tools.declare(item.required("tools")?)?,
            "configuration_update" => {
                self.configure(&item)?;
                if let Some(update) = item.get("tools") {
                    return Err(update.invalid("is not supported; change the request's `tools` instead"));
                }
            }
            // What hosted tools did elsewhere is left out, as the tools are.
            "web_search_call" | "file_search_call" | "code_interpreter_call" | "mcp_list_tools" => {}
            "item_reference" => return Err(field.invalid(&format!("is a reference, which {STATELESS}"))),
            _ => {
                let complaint = "is not supported; send messages, reasoning, and the calls and outputs of \
                                 functions and custom tools";
                return Err(item.invalid("type", complaint));
            }
        }
        Ok(())
    }

    fn message(&mut self, item: &Fields) -> Result<(), Failure> {
        let role = match item.required("role")? {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => return Err(item.invalid("role", "must be system, developer, user or assistant")),
        };
        let content = text(item.required("content")?, part)?;
        match role {
            Role::Assistant => self.turns.add(role, &content),
            _ => self.turns.0.push(Message::new(role, content)),
        }
        Ok(())
    }

    fn call(&mut self, item: &Fields, arguments: Value) -> Result<(), Failure> {
        let name = full_name(item.optional("namespace")?, item.required("name")?);
        self.turns.add_call(ToolCall { id: item.required("call_id")?, name, arguments });
        Ok(())
    }
}

fn part(part: &Fields) -> Result<String, Failure> {
    match part.required("type")? {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => part.required("text"),
        "refusal" => part.required("refusal"),
        _ => Err(part.invalid("type", "must be a kind of text; images, audio and files are not supported")),
    }
}
