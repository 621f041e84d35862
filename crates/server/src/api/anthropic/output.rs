//! From a reply's events to a message, and to the stream that describes its growth.

use serde_json::{Value, json};

use super::{SIGNATURE, partial};
use crate::api::id;
use crate::http::{Encoder, Error, Events};
use crate::request::{Event, Finish};

/// Where the stream goes, if there is one.
type Out<'a> = Option<&'a mut Events>;

#[derive(PartialEq)]
enum Kind {
    Thinking,
    /// Its text goes into the signature, so that the next turn brings it back.
    HiddenThinking,
    Text,
    ToolUse {
        id: String,
        name: String,
    },
}

struct Block {
    kind: Kind,
    text: String,
}

impl Block {
    /// A call's input is left empty, as when its stream starts.
    fn json(&self) -> Value {
        let text = &self.text;
        match &self.kind {
            Kind::Thinking | Kind::HiddenThinking => {
                let shown = if self.kind == Kind::Thinking { text.as_str() } else { "" };
                json!({"type": "thinking", "thinking": shown, "signature": self.signature().unwrap_or_default()})
            }
            Kind::Text => json!({"type": "text", "text": text}),
            Kind::ToolUse { id, name } => {
                json!({"type": "tool_use", "id": id, "name": name, "input": {}})
            }
        }
    }

    fn whole(&self) -> String {
        match self.kind {
            Kind::ToolUse { .. } => with_member(self.json(), "input", &partial::object(&self.text)),
            _ => self.json().to_string(),
        }
    }

    /// Some clients replay a thinking block only if it is signed.
    fn signature(&self) -> Option<String> {
        match self.kind {
            _ if self.text.is_empty() => None,
            Kind::Thinking => Some(SIGNATURE.into()),
            Kind::HiddenThinking => Some(format!("{SIGNATURE}{}", self.text)),
            _ => None,
        }
    }
}

pub struct Writer {
    id: String,
    model: String,
    prompt_tokens: usize,
    max_tokens: Option<usize>,
    hide_thinking: bool,
    /// Only the last is open.
    blocks: Vec<Block>,
    usage: Value,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
}

impl Writer {
    pub fn new(model: &str, prompt_tokens: usize, max_tokens: Option<usize>, hide_thinking: bool) -> Self {
        Self {
            id: id("msg_"),
            model: model.into(),
            prompt_tokens,
            max_tokens,
            hide_thinking,
            blocks: Vec::new(),
            usage: json!({
                "input_tokens": prompt_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": 0,
                "output_tokens": 0,
            }),
            stop_reason: None,
            stop_sequence: None,
        }
    }

    /// The answer as JSON text.
    pub fn whole(&self) -> String {
        let blocks: Vec<_> = self.blocks.iter().map(Block::whole).collect();
        with_member(self.message(), "content", &format!("[{}]", blocks.join(",")))
    }

    /// Without its content.
    fn message(&self) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": self.stop_reason,
            "stop_sequence": self.stop_sequence,
            "usage": self.usage,
        })
    }

    pub fn take(&mut self, event: Event, out: &mut Out) {
        match event {
            // Clients add the two counts up to measure the context.
            Event::Start { cached } => {
                self.usage["input_tokens"] = (self.prompt_tokens - cached).into();
                self.usage["cache_read_input_tokens"] = cached.into();
                send(json!({"type": "message_start", "message": self.message()}), out);
            }
            Event::Reasoning(text) => {
                self.enter(if self.hide_thinking { Kind::HiddenThinking } else { Kind::Thinking }, out);
                self.extend(&text, out);
            }
            Event::Text(text) => {
                self.enter(Kind::Text, out);
                self.extend(&text, out);
            }
            Event::Call(name) => self.enter(Kind::ToolUse { id: id("toolu_"), name }, out),
            Event::Arguments(text) => self.extend(&text, out),
            Event::End { finish, tokens, reasoning_tokens } => {
                self.end_block(out);
                self.usage["output_tokens"] = tokens.into();
                self.usage["output_tokens_details"] = json!({ "thinking_tokens": reasoning_tokens });
                self.stop_reason = Some(match finish {
                    Finish::Stop => "end_turn",
                    Finish::Calls => "tool_use",
                    Finish::Length if Some(tokens) == self.max_tokens => "max_tokens",
                    Finish::Length => "model_context_window_exceeded",
                    Finish::StopString(stop) => {
                        self.stop_sequence = Some(stop);
                        "stop_sequence"
                    }
                });
                let delta = json!({"stop_reason": self.stop_reason, "stop_sequence": self.stop_sequence});
                send(json!({"type": "message_delta", "delta": delta, "usage": self.usage}), out);
            }
            Event::Token(_) | Event::Failed(_) => {}
        }
    }

    /// Opens a block, unless one of this kind is open.
    fn enter(&mut self, kind: Kind, out: &mut Out) {
        if self.blocks.last().is_some_and(|open| open.kind == kind) {
            return;
        }
        self.end_block(out);
        let block = Block { kind, text: String::new() };
        let index = self.blocks.len();
        send(json!({"type": "content_block_start", "index": index, "content_block": block.json()}), out);
        self.blocks.push(block);
    }

    fn extend(&mut self, text: &str, out: &mut Out) {
        let Some(block) = self.blocks.last_mut() else { return };
        block.text.push_str(text);
        let delta = match block.kind {
            Kind::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Kind::HiddenThinking => return,
            Kind::Text => json!({"type": "text_delta", "text": text}),
            Kind::ToolUse { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        };
        self.send_delta(delta, out);
    }

    fn end_block(&self, out: &mut Out) {
        let Some(block) = self.blocks.last() else { return };
        if let Some(signature) = block.signature() {
            self.send_delta(json!({"type": "signature_delta", "signature": signature}), out);
        }
        send(json!({"type": "content_block_stop", "index": self.blocks.len() - 1}), out);
    }

    fn send_delta(&self, delta: Value, out: &mut Out) {
        send(json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta}), out);
    }
}

/// Writes an object with this JSON text as one member's value. A `Value` would round its numbers.
fn with_member(object: Value, key: &str, json: &str) -> String {
    let members = object.as_object().into_iter().flatten().map(|(name, value)| match name == key {
        true => format!("\"{name}\":{json}"),
        false => format!("\"{name}\":{value}"),
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

fn send(event: Value, out: &mut Out) {
    if let Some((out, name)) = out.as_mut().zip(event["type"].as_str()) {
        out.named(name, &event);
    }
}

impl Encoder for Writer {
    /// `message_start` waits until it can tell how much of the prompt was cached.
    fn open(&mut self, _: &mut Events) {}

    fn event(&mut self, _: usize, event: Event, out: &mut Events) {
        self.take(event, &mut Some(out));
    }

    fn keep_alive(&mut self, out: &mut Events) {
        send(json!({"type": "ping"}), &mut Some(out));
    }

    fn close(&mut self, out: &mut Events) {
        send(json!({"type": "message_stop"}), &mut Some(out));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        send(super::error(error), &mut Some(out));
    }
}
