//! The one request that every API is turned into, and the events that answer it.

use forebay_text::{ChatOptions, Message};
use serde_json::Value;

/// What a client asks for. Ranges have been checked, under the names that its API gives the fields.
#[derive(Clone, Debug)]
pub struct Request {
    pub input: Input,
    pub sampling: Sampling,
    /// Replies to the one prompt, from 1.
    pub choices: usize,
    /// In each reply, reasoning included. The context may end it sooner.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these.
    pub stop: Vec<String>,
    /// Whether to go on past the tokens that end a reply.
    pub ignore_eos: bool,
    /// Whether to report each token's log-probability, and with how many alternatives.
    pub logprobs: Option<usize>,
    pub format: Format,
}

#[derive(Clone, Debug)]
pub enum Input {
    Chat(Chat),
    /// Continued as it is. Special tokens in it are recognised.
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// A tool is strict if its `function.strict` is true.
    pub options: ChatOptions,
    pub tool_choice: ToolChoice,
    /// Whether a reply may make several calls.
    pub parallel_calls: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What the answer must be.
#[derive(Clone, Debug, Default)]
pub enum Format {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
}

/// `None` leaves a setting to the model's publisher.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub logit_bias: Vec<(u32, f32)>,
}

/// News of one reply. Its last is `End` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Comes first. This many tokens of the prompt were not computed again.
    Start {
        cached: usize,
    },
    /// A sampled token, if logprobs were asked for. It comes before whatever text it completes.
    Token(TokenLogprobs),
    Reasoning(String),
    Text(String),
    /// Opens a call to the function of this name. Text may follow a call.
    Call(String),
    /// More of the open call's arguments. Together they are a JSON object, unless the reply is cut short.
    Arguments(String),
    /// `tokens` counts all that were sampled, of which `reasoning_tokens` were reasoning.
    End {
        finish: Finish,
        tokens: usize,
        reasoning_tokens: usize,
    },
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    /// The likeliest first.
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its answer.
    Stop,
    /// The answer reached this stop string.
    StopString(String),
    /// The model ended a reply that holds whole calls.
    Calls,
    /// The reply reached its limit or the context's, perhaps inside a call.
    Length,
}

/// Why a request is not answered. Each API gives it its own shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The request is at fault, in this field if one is named.
    Invalid { field: Option<String>, message: String },
    /// The prompt is longer than the context.
    Context { tokens: usize, context: usize },
    /// The queue is full, or the server is stopping. The same request may succeed later.
    Busy(forebay_scheduler::Refusal),
    /// Other requests hold the memory that this one needs. It may succeed later.
    Crowded,
    /// The server is at fault.
    Internal(String),
}
