//! From events to a message, or to the deltas that add up to it.

use std::mem::{replace, take};

use serde::Serialize;
use serde_json::{Value, json};

use crate::api::choices::{Draft, Shape, finish_reason};
use crate::api::id;
use crate::request::{Event, TokenLogprobs};

#[derive(Default)]
pub struct Reply {
    content: Option<String>,
    reasoning: Option<String>,
    calls: Vec<Call>,
    tokens: Vec<TokenLogprobs>,
    finish: Option<&'static str>,
    /// These three outlast what is taken.
    introduced: bool,
    has_content: bool,
    call_count: usize,
}

struct Call {
    index: usize,
    /// OpenAI's SDK joins all strings that a stream repeats, so only a call's first delta has this.
    name: Option<String>,
    arguments: String,
}

impl Draft for Reply {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: (&str, &str) = ("chat.completion", "chat.completion.chunk");
    const INTRODUCED: bool = true;

    fn add(&mut self, event: Event) {
        match event {
            Event::Token(token) => self.tokens.push(token),
            Event::Reasoning(text) => self.reasoning.get_or_insert_default().push_str(&text),
            Event::Text(text) => {
                self.content.get_or_insert_default().push_str(&text);
                self.has_content = true;
            }
            Event::Call(name) => {
                self.calls.push(Call { index: self.call_count, name: Some(name), arguments: String::new() });
                self.call_count += 1;
            }
            Event::Arguments(text) => match self.calls.last_mut() {
                Some(call) => call.arguments.push_str(&text),
                None => self.calls.push(Call { index: self.call_count - 1, name: None, arguments: text }),
            },
            Event::End { finish, .. } => {
                self.finish = Some(finish_reason(&finish));
                // Clients expect content to be null only beside calls.
                if !self.has_content && self.call_count == 0 {
                    self.content = Some(String::new());
                }
            }
            Event::Start { .. } | Event::Failed(_) => {}
        }
    }

    fn take(&mut self, index: usize, shape: Shape) -> impl Serialize {
        let mut message = json!({});
        if !replace(&mut self.introduced, true) {
            message["role"] = "assistant".into();
        }
        if self.content.is_some() || !shape.stream {
            message["content"] = self.content.take().into();
        }
        if let Some(text) = self.reasoning.take() {
            message["reasoning_content"] = text.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.drain(..).map(|call| call.json(shape.stream)).collect();
        }
        let has_logprobs = !self.tokens.is_empty() || (shape.logprobs && !shape.stream);
        Choice {
            index,
            message: if shape.stream { Said::Delta(message) } else { Said::Message(message) },
            logprobs: has_logprobs.then(|| Logprobs { content: take(&mut self.tokens), refusal: () }),
            finish_reason: self.finish,
        }
    }
}

impl Call {
    fn json(self, is_delta: bool) -> Value {
        let mut call = if is_delta { json!({"index": self.index}) } else { json!({}) };
        if let Some(name) = self.name {
            call["id"] = id("call_").into();
            call["type"] = "function".into();
            call["function"]["name"] = name.into();
        }
        call["function"]["arguments"] = self.arguments.into();
        call
    }
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    message: Said,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Said {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<TokenLogprobs>,
    refusal: (),
}
