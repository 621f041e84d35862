//! From a reply's events to a response, and to the stream that describes its growth.

use std::cell::Cell;
use std::mem::take;

use serde_json::{Map, Value, json};

use super::tools::{CUSTOM_INPUT, Name, Names};
use super::wire::{Body, Call, Echo, Item, Part, Payload, Place, Response, Status, StreamEvent};
use crate::api::{id, is_object, now};
use crate::http::{Encoder, Error, Events};
use crate::request::{Event, Finish, TokenLogprobs};

/// Where the stream goes, if there is one.
type Out<'a> = Option<&'a mut Events>;

pub struct Writer {
    id: String,
    created_at: u64,
    echo: Echo,
    names: Names,
    prompt_tokens: usize,
    cached: usize,
    status: Status,
    /// Only the last can be in progress.
    items: Vec<Item>,
    /// Tokens that wait for the text that they are part of.
    pending: Vec<TokenLogprobs>,
    usage: Option<Value>,
    sent: Cell<u64>,
}

impl Writer {
    pub fn new(echo: Echo, names: Names, prompt_tokens: usize) -> Self {
        Self {
            id: id("resp_"),
            created_at: now(),
            echo,
            names,
            prompt_tokens,
            cached: 0,
            status: Status::InProgress,
            items: Vec::new(),
            pending: Vec::new(),
            usage: None,
            sent: Cell::new(0),
        }
    }

    pub fn response(&self) -> Response<'_> {
        Response {
            id: &self.id,
            created_at: self.created_at,
            status: self.status,
            error: None,
            incomplete_details: (self.status == Status::Incomplete)
                .then(|| json!({"reason": "max_output_tokens"})),
            output: if self.status == Status::InProgress { &[] } else { &self.items },
            usage: self.usage.as_ref(),
            store: false,
            tools: [],
            echo: &self.echo,
        }
    }

    pub fn take(&mut self, event: Event, out: &mut Out) {
        match event {
            Event::Start { cached } => self.cached = cached,
            Event::Token(token) => self.pending.push(token),
            Event::Reasoning(text) => {
                if !matches!(self.items.last(), Some(Item { body: Body::Reasoning { .. }, .. })) {
                    self.begin("rs_", Body::Reasoning { summary: [], content: Vec::new() }, out);
                }
                self.extend(&text, out);
            }
            Event::Text(text) => {
                if !matches!(self.items.last(), Some(Item { body: Body::Message { .. }, .. })) {
                    self.begin("msg_", Body::Message { role: "assistant", content: Vec::new() }, out);
                }
                self.extend(&text, out);
            }
            Event::Call(called) => {
                let Name { namespace, name, custom } = self.names.resolve(called);
                let call = Call { call_id: id("call_"), name, namespace, logprobs: Vec::new() };
                match custom {
                    true => self.begin("ctc_", Body::CustomToolCall { call, input: String::new() }, out),
                    false => self.begin("fc_", Body::FunctionCall { call, arguments: String::new() }, out),
                }
            }
            Event::Arguments(text) => self.extend(&text, out),
            Event::End { finish, tokens, reasoning_tokens } => {
                if !self.pending.is_empty() {
                    match self.items.is_empty() {
                        true => self.take(Event::Text(String::new()), out),
                        false => self.extend("", out),
                    }
                }
                self.status = if finish == Finish::Length { Status::Incomplete } else { Status::Completed };
                self.end_item(self.status, out);
                self.usage = Some(json!({
                    "input_tokens": self.prompt_tokens,
                    "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": 0},
                    "output_tokens": tokens,
                    "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                    "total_tokens": self.prompt_tokens + tokens,
                }));
            }
            Event::Failed(_) => {}
        }
    }

    fn begin(&mut self, prefix: &str, body: Body, out: &mut Out) {
        self.end_item(Status::Completed, out);
        self.items.push(Item { id: id(prefix), body, status: Status::InProgress });
        let at = self.items.len() - 1;
        self.send("output_item.added", Payload::Item { item: &self.items[at] }, out);
        let (text, logprobs) = Default::default();
        match &mut self.items[at].body {
            Body::Reasoning { content, .. } => content.push(Part::ReasoningText { text, logprobs }),
            Body::Message { content, .. } => {
                content.push(Part::OutputText { text, annotations: [], logprobs })
            }
            _ => {}
        }
        if let Some(part) = self.items[at].part() {
            self.send("content_part.added", Payload::Part { part }, out);
        }
    }

    /// Adds text, and the tokens that wait, to the last item.
    fn extend(&mut self, delta: &str, out: &mut Out) {
        let tokens = take(&mut self.pending);
        let Some(item) = self.items.last_mut() else { return };
        let (kind, text, logprobs) = match &mut item.body {
            Body::Reasoning { content, .. } | Body::Message { content, .. } => match &mut content[0] {
                Part::ReasoningText { text, logprobs } => (Some("reasoning_text.delta"), text, logprobs),
                Part::OutputText { text, logprobs, .. } => (Some("output_text.delta"), text, logprobs),
            },
            Body::FunctionCall { call, arguments } => {
                (Some("function_call_arguments.delta"), arguments, &mut call.logprobs)
            }
            // The input is still inside JSON, so it waits for the call's end.
            Body::CustomToolCall { call, input } => (None, input, &mut call.logprobs),
        };
        text.push_str(delta);
        logprobs.extend_from_slice(&tokens);
        if let Some(kind) = kind {
            self.send(kind, Payload::Delta { delta, logprobs: &tokens }, out);
        }
    }

    fn end_item(&mut self, status: Status, out: &mut Out) {
        let Some(item) = self.items.last_mut() else { return };
        item.status = status;
        match &mut item.body {
            Body::FunctionCall { arguments, .. } if !is_object(arguments) => item.status = Status::Incomplete,
            Body::CustomToolCall { input, .. } => match serde_json::from_str::<Map<String, Value>>(input) {
                Ok(mut arguments) => {
                    if let Some(Value::String(text)) = arguments.remove(CUSTOM_INPUT) {
                        *input = text;
                    }
                }
                Err(_) => item.status = Status::Incomplete,
            },
            _ => {}
        }

        let item = &self.items[self.items.len() - 1];
        match &item.body {
            Body::Reasoning { content, .. } | Body::Message { content, .. } => {
                let (kind, text, logprobs) = match &content[0] {
                    Part::ReasoningText { text, logprobs } => ("reasoning_text.done", text, logprobs),
                    Part::OutputText { text, logprobs, .. } => ("output_text.done", text, logprobs),
                };
                self.send(kind, Payload::Text { text, logprobs }, out);
                self.send("content_part.done", Payload::Part { part: &content[0] }, out);
            }
            Body::FunctionCall { call, arguments } => {
                self.send(
                    "function_call_arguments.done",
                    Payload::Arguments { name: &call.name, arguments },
                    out,
                );
            }
            Body::CustomToolCall { call, input } => {
                let delta = Payload::Delta { delta: input, logprobs: &call.logprobs };
                self.send("custom_tool_call_input.delta", delta, out);
                self.send("custom_tool_call_input.done", Payload::Input { input }, out);
            }
        }
        self.send("output_item.done", Payload::Item { item }, out);
    }

    /// Sends an event about the response, or about its last item.
    fn send(&self, kind: &str, payload: Payload, out: &mut Out) {
        let Some(out) = out else { return };
        let item = self.items.last().filter(|_| !matches!(payload, Payload::Response { .. }));
        let place = item.map(|item| {
            let inside = Some(item).filter(|_| !matches!(payload, Payload::Item { .. }));
            Place {
                output_index: self.items.len() - 1,
                item_id: inside.map(|item| item.id.as_str()),
                content_index: inside.and_then(Item::part).map(|_| 0),
            }
        });
        let r#type = &format!("response.{kind}");
        let sequence_number = self.sent.replace(self.sent.get() + 1);
        out.named(r#type, &StreamEvent { r#type, sequence_number, place, payload });
    }

    fn report(&self, kind: &str, out: &mut Events) {
        self.send(kind, Payload::Response { response: self.response() }, &mut Some(out));
    }
}

impl Item {
    fn part(&self) -> Option<&Part> {
        match &self.body {
            Body::Reasoning { content, .. } | Body::Message { content, .. } => content.first(),
            _ => None,
        }
    }
}

impl Encoder for Writer {
    const KEEPS_LOGPROBS: bool = true;

    fn open(&mut self, out: &mut Events) {
        self.report("created", out);
        self.report("in_progress", out);
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Events) {
        self.take(event, &mut Some(out));
    }

    /// Codex does not count comments.
    fn keep_alive(&mut self, out: &mut Events) {
        self.report("in_progress", out);
    }

    fn close(&mut self, out: &mut Events) {
        self.report(if self.status == Status::Incomplete { "incomplete" } else { "completed" }, out);
    }

    /// The open item gets no `done` event, so that an agent does not act on it.
    fn fail(&mut self, error: &Error, out: &mut Events) {
        if let Some(item) = self.items.last_mut().filter(|item| item.status == Status::InProgress) {
            item.status = Status::Incomplete;
        }
        self.status = Status::Failed;
        let code = match error.status.as_u16() {
            429 => "rate_limit_exceeded",
            500.. => "server_error",
            _ => "invalid_prompt",
        };
        let error = Some(json!({"code": code, "message": error.message()}));
        self.send(
            "failed",
            Payload::Response { response: Response { error, ..self.response() } },
            &mut Some(out),
        );
    }
}
