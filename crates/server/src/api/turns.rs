//! A conversation from APIs that send each turn as a list of pieces.

use forebay_text::{Message, Role, ToolCall};
use serde_json::{Map, Value, json};

use super::fields::{Field, Fields, Items};
use crate::request::Failure;

/// Consecutive pieces from the model form one turn.
#[derive(Default)]
pub struct Turns(pub Vec<Message>);

impl Turns {
    /// Adds text to the last turn if that is the same speaker's.
    pub fn add(&mut self, role: Role, text: &str) {
        append(&mut self.turn(role).content, text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.turn(Role::Assistant).reasoning.get_or_insert_default(), text);
        }
    }

    pub fn add_call(&mut self, call: ToolCall) {
        self.turn(Role::Assistant).tool_calls.push(call);
    }

    pub fn add_result(&mut self, call: Option<String>, text: String) {
        self.0.push(Message { tool_call_id: call, ..Message::new(Role::Tool, text) });
    }

    fn turn(&mut self, role: Role) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != role) {
            self.0.push(Message::new(role, ""));
        }
        self.0.last_mut().expect("there is a turn by now")
    }
}

/// Adds a paragraph.
pub fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

/// Content that is a string, or an array of parts whose text `part` gives.
pub fn text<'a>(
    content: Field<'a>,
    part: impl Fn(&Fields<'a>) -> Result<String, Failure>,
) -> Result<String, Failure> {
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => content.read::<Items>()?.try_fold(String::new(), |mut text, item| {
            append(&mut text, &part(&item.read()?)?);
            Ok(text)
        }),
        _ => Err(content.invalid("must be a string or an array")),
    }
}

/// A function as prompts declare it.
pub fn tool(name: &str, description: &str, parameters: Option<&Map<String, Value>>, strict: bool) -> Value {
    let mut function = json!({ "name": name });
    if !description.is_empty() {
        function["description"] = description.into();
    }
    function["parameters"] = parameters
        .map_or_else(|| json!({"type": "object", "properties": {}}), |schema| schema.clone().into());
    if strict {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

/// Refuses `n` above 1, for an API whose answer has room for one reply.
pub fn one_choice(body: &Fields) -> Result<usize, Failure> {
    match body.integer("n", 1..=usize::MAX)? {
        None | Some(1) => Ok(1),
        _ => Err(body.invalid("n", "must be 1 in this API; /v1/chat/completions gives several replies")),
    }
}
