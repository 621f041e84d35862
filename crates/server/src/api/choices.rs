//! What chat and text completions share. A whole answer is a stream's only chunk, so the two agree.

use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json};

use super::fields::Fields;
use super::openai;
use crate::http::{Encoder, Error, Events, Exchange, Replies};
use crate::request::{Event, Failure, Finish, Format, Input, Request};

/// Replies to one request, over all of its prompts.
pub const MAX_CHOICES: usize = 128;

/// What is known of one reply and has not been sent.
pub trait Draft: Default + Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole answer, and of a chunk.
    const OBJECTS: (&str, &str);
    /// Whether a stream introduces each choice before its first token.
    const INTRODUCED: bool;

    fn add(&mut self, event: Event);

    /// Takes all that has been added, as an entry of `choices`.
    fn take(&mut self, index: usize, shape: Shape) -> impl Serialize;
}

/// How the client wants its answer.
#[derive(Clone, Copy)]
pub struct Shape {
    pub stream: bool,
    pub logprobs: bool,
    stream_usage: bool,
}

/// Reads the fields that the two APIs spell alike.
pub fn parse(body: &Fields, input: Input, logprobs: Option<usize>) -> Result<(Request, Shape), Failure> {
    body.optional::<&str>("model")?;
    body.optional::<&str>("user")?;
    let limit = |name| body.integer(name, 1..=usize::MAX);
    let request = Request {
        input,
        sampling: body.sampling()?,
        choices: body.integer("n", 1..=MAX_CHOICES)?.unwrap_or(1),
        max_tokens: limit("max_completion_tokens")?.or(limit("max_tokens")?),
        stop: body.stop("stop")?,
        ignore_eos: body.flag("ignore_eos")?,
        logprobs,
        format: body.optional("response_format")?.as_ref().map_or(Ok(Format::Text), format)?,
    };
    let options = body.optional::<Fields>("stream_options")?;
    let stream_usage = options.map_or(Ok(false), |options| options.flag("include_usage"))?;
    Ok((request, Shape { stream: body.flag("stream")?, logprobs: logprobs.is_some(), stream_usage }))
}

fn format(format: &Fields) -> Result<Format, Failure> {
    match format.required("type")? {
        "text" => Ok(Format::Text),
        "json_object" => Ok(Format::JsonObject),
        "json_schema" => {
            let named: Fields = format.required("json_schema")?;
            named.optional::<&str>("name")?;
            named.flag("strict")?;
            let schema = named.optional::<Fields>("schema")?;
            Ok(schema.map_or(Format::JsonObject, |schema| Format::JsonSchema(schema.map.clone().into())))
        }
        _ => Err(format.invalid("type", "must be text, json_object or json_schema")),
    }
}

pub async fn answer<D: Draft>(exchange: Exchange, replies: Replies, shape: Shape) -> Result<Response, Error> {
    let (whole, chunk) = D::OBJECTS;
    let mut answer = Answer {
        head: Head {
            id: super::id(D::ID_PREFIX),
            object: if shape.stream { chunk } else { whole },
            created: super::now(),
            model: exchange.service().name().into(),
        },
        shape,
        drafts: (0..replies.choices()).map(|_| (D::default(), false)).collect(),
        introduced: !D::INTRODUCED,
        usage: Usage { prompt: replies.prompt_tokens, ..Usage::default() },
        firsts: replies.firsts().into(),
    };
    if shape.stream {
        return Ok(replies.stream(answer));
    }
    replies.gather(|choice, event| answer.add(choice, event)).await?;
    let drafts = answer.drafts.iter_mut().enumerate();
    let choices: Vec<_> = drafts.map(|(index, (draft, _))| draft.take(index, shape)).collect();
    exchange.json(&Envelope { head: &answer.head, choices: &choices, usage: Some(answer.usage.json()) })
}

struct Answer<D> {
    head: Head,
    shape: Shape,
    /// Each with whether it holds a token's logprobs, which wait for the text that the token completes.
    drafts: Vec<(D, bool)>,
    introduced: bool,
    usage: Usage,
    /// The first choice of each prompt.
    firsts: Vec<usize>,
}

#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
}

impl Usage {
    fn json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        })
    }
}

impl<D: Draft> Answer<D> {
    fn add(&mut self, choice: usize, event: Event) {
        match event {
            Event::Start { cached } if self.firsts.contains(&choice) => self.usage.cached += cached,
            Event::End { tokens, reasoning_tokens, .. } => {
                self.usage.completion += tokens;
                self.usage.reasoning += reasoning_tokens;
            }
            _ => {}
        }
        let (draft, holds_token) = &mut self.drafts[choice];
        *holds_token = matches!(event, Event::Token(_));
        draft.add(event);
    }

    fn send(&mut self, choice: usize, out: &mut Events) {
        let choices = [self.drafts[choice].0.take(choice, self.shape)];
        let usage = self.shape.stream_usage.then_some(Value::Null);
        out.data(&Envelope { head: &self.head, choices: &choices, usage });
    }
}

impl<D: Draft> Encoder for Answer<D> {
    /// Load generators time the first chunk, so none comes before the prompt has been computed.
    fn open(&mut self, _: &mut Events) {}

    fn event(&mut self, choice: usize, event: Event, out: &mut Events) {
        // OpenAI's SDK needs to meet the choices in order.
        if !std::mem::replace(&mut self.introduced, true) {
            (0..self.drafts.len()).for_each(|choice| self.send(choice, out));
        }
        let shows = !matches!(event, Event::Start { .. } | Event::Token(_));
        if matches!(event, Event::Token(_)) && self.drafts[choice].1 {
            self.send(choice, out);
        }
        self.add(choice, event);
        if shows {
            self.send(choice, out);
        }
    }

    fn keep_alive(&mut self, out: &mut Events) {
        out.raw(": keep-alive");
    }

    fn close(&mut self, out: &mut Events) {
        if self.shape.stream_usage {
            out.data(&Envelope::<()> { head: &self.head, choices: &[], usage: Some(self.usage.json()) });
        }
        out.raw("data: [DONE]");
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.data(&openai::error(error));
        out.raw("data: [DONE]");
    }
}

pub fn finish_reason(finish: &Finish) -> &'static str {
    match finish {
        Finish::Stop | Finish::StopString(_) => "stop",
        Finish::Calls => "tool_calls",
        Finish::Length => "length",
    }
}
