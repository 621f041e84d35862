//! The objects of an answer. Unlike JSON values, they can be sent several times without a copy.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::request::TokenLogprobs;

/// What a response repeats of its request. Tools and instructions are left out, since every keep-alive
/// would carry them.
#[derive(Serialize)]
pub struct Echo {
    pub model: String,
    pub max_output_tokens: Option<usize>,
    pub metadata: Map<String, Value>,
    pub parallel_tool_calls: bool,
    pub temperature: Option<f32>,
    pub tool_choice: Value,
    pub top_logprobs: Option<usize>,
    pub top_p: Option<f32>,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "response")]
pub struct Response<'a> {
    pub id: &'a str,
    pub created_at: u64,
    pub status: Status,
    pub error: Option<Value>,
    pub incomplete_details: Option<Value>,
    pub output: &'a [Item],
    pub usage: Option<&'a Value>,
    pub store: bool,
    pub tools: [(); 0],
    #[serde(flatten)]
    pub echo: &'a Echo,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize)]
pub struct Item {
    pub id: String,
    #[serde(flatten)]
    pub body: Body,
    pub status: Status,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    Reasoning {
        summary: [(); 0],
        content: Vec<Part>,
    },
    Message {
        role: &'static str,
        content: Vec<Part>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call,
        input: String,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    ReasoningText {
        text: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        logprobs: Vec<TokenLogprobs>,
    },
    OutputText {
        text: String,
        annotations: [(); 0],
        logprobs: Vec<TokenLogprobs>,
    },
}

#[derive(Serialize)]
pub struct Call {
    pub call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<TokenLogprobs>,
}

#[derive(Serialize)]
pub struct StreamEvent<'a> {
    pub r#type: &'a str,
    pub sequence_number: u64,
    #[serde(flatten)]
    pub place: Option<Place<'a>>,
    #[serde(flatten)]
    pub payload: Payload<'a>,
}

/// The item that an event is about. An item has one part at most.
#[derive(Serialize)]
pub struct Place<'a> {
    pub output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub item_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Payload<'a> {
    Response { response: Response<'a> },
    Item { item: &'a Item },
    Part { part: &'a Part },
    Delta { delta: &'a str, logprobs: &'a [TokenLogprobs] },
    Text { text: &'a str, logprobs: &'a [TokenLogprobs] },
    Arguments { name: &'a str, arguments: &'a str },
    Input { input: &'a str },
}
