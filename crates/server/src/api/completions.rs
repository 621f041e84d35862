//! OpenAI's Completions API, which continues raw text.

use std::mem::take;

use axum::response::Response;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::choices::{self, Draft, MAX_CHOICES, Shape, finish_reason};
use super::fields::{Field, Fields, Items, MAX_TOP_LOGPROBS};
use super::openai::printed;
use crate::http::{Error, Exchange};
use crate::request::{Event, Failure, Input, Logprob, Request, TokenLogprobs};

/// OpenAI's default, for this API alone.
const MAX_TOKENS: usize = 16;

pub async fn create(mut exchange: Exchange) -> Result<Response, Error> {
    let (prompts, settings, shape) = exchange.read(parse).await?;
    let requests = prompts.into_iter().map(move |input| Request { input, ..settings.clone() });
    let replies = exchange.submit_all(requests).await?;
    choices::answer::<Completion>(exchange, replies, shape).await
}

/// The prompts, and a request that lacks only its prompt.
fn parse(body: &Fields) -> Result<(Vec<Input>, Request, Shape), Failure> {
    let logprobs = body.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    let (mut settings, shape) = choices::parse(body, Input::Tokens(Vec::new()), logprobs)?;
    settings.max_tokens.get_or_insert(MAX_TOKENS);
    if body.flag("echo")? {
        return Err(body.invalid("echo", "is not supported; only the reply's text and logprobs are returned"));
    }
    if body.optional::<&str>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
        let complaint = "is not supported; write the model's own fill-in-the-middle tokens into `prompt`";
        return Err(body.invalid("suffix", complaint));
    }
    if body.integer("best_of", 1..=usize::MAX)?.is_some_and(|best_of| best_of != settings.choices) {
        return Err(body.invalid("best_of", "must equal `n`; ask for `logprobs` to rank the replies"));
    }

    let field: Field = body.required("prompt")?;
    let prompts = match field.value.as_array() {
        Some(list) if list.first().is_some_and(|first| !first.is_number()) => {
            if list.len() * settings.choices > MAX_CHOICES {
                return Err(
                    field.invalid(&format!("and `n` may ask for at most {MAX_CHOICES} replies in all"))
                );
            }
            field.read::<Items>()?.map(prompt).collect::<Result<_, _>>()?
        }
        _ => vec![prompt(field)?],
    };
    Ok((prompts, settings, shape))
}

fn prompt(field: Field) -> Result<Input, Failure> {
    match field.value {
        Value::String(text) => Ok(Input::Text(text.clone())),
        Value::Array(ids) if !ids.is_empty() => {
            let ids = field.read::<Items>()?.map(|id| Ok(id.integer(0..=u32::MAX as usize)? as u32));
            ids.collect::<Result<_, _>>().map(Input::Tokens)
        }
        _ => Err(field.invalid("must be a string, or an array of one or more token ids")),
    }
}

#[derive(Default)]
struct Completion {
    text: String,
    logprobs: Logprobs,
    finish: Option<&'static str>,
    /// The characters that the tokens so far have begun.
    offset: usize,
}

impl Draft for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: (&str, &str) = ("text_completion", "text_completion");
    const INTRODUCED: bool = false;

    fn add(&mut self, event: Event) {
        match event {
            Event::Text(text) => self.text.push_str(&text),
            Event::Token(token) => {
                self.logprobs.offsets.push(self.offset);
                self.offset += token.chosen.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
                self.logprobs.tokens.push(token);
            }
            Event::End { finish, .. } => self.finish = Some(finish_reason(&finish)),
            // Raw text is not parsed for reasoning or calls.
            _ => {}
        }
    }

    fn take(&mut self, index: usize, shape: Shape) -> impl Serialize {
        let has_logprobs = !self.logprobs.tokens.is_empty() || (shape.logprobs && !shape.stream);
        let logprobs = has_logprobs.then(|| take(&mut self.logprobs));
        Choice { index, text: take(&mut self.text), logprobs, finish_reason: self.finish }
    }
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Default)]
struct Logprobs {
    tokens: Vec<TokenLogprobs>,
    offsets: Vec<usize>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut columns = serializer.serialize_map(Some(4))?;
        columns.serialize_entry("tokens", &Column(&self.tokens, |it| spell(&it.chosen.bytes).into()))?;
        columns.serialize_entry(
            "token_logprobs",
            &Column(&self.tokens, |it| printed(it.chosen.logprob).into()),
        )?;
        columns.serialize_entry("top_logprobs", &Column(&self.tokens, alternatives))?;
        columns.serialize_entry("text_offset", &self.offsets)?;
        columns.end()
    }
}

/// Written one token at a time, since a JSON value takes many times the room of its text.
struct Column<'a>(&'a [TokenLogprobs], fn(&TokenLogprobs) -> Value);

impl Serialize for Column<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

/// The likeliest tokens, and the chosen one even if it is not among them.
fn alternatives(token: &TokenLogprobs) -> Value {
    let mut map = Map::new();
    for Logprob { bytes, logprob } in token.top.iter().chain([&token.chosen]) {
        map.entry(spell(bytes)).or_insert(printed(*logprob).into());
    }
    map.into()
}

/// This API has no field for bytes, so a part of a character is spelled as OpenAI spells it.
fn spell(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}")),
    }
}
