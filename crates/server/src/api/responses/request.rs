//! From a body to the inner request.

use forebay_text::{ChatOptions, Message, Role};
use serde_json::{Map, Value};

use super::input::Conversation;
use super::tools::{Names, Tools};
use super::wire::Echo;
use crate::api::fields::{Fields, MAX_TOP_LOGPROBS};
use crate::api::turns::{Turns, one_choice};
use crate::request::{Chat, Failure, Format, Input, Request};

pub const STATELESS: &str = "is not supported, since this server stores nothing; send all items in `input`";

/// OpenAI's limits on `metadata`: entries, and the characters of a key and of a value.
const METADATA: (usize, usize, usize) = (16, 64, 512);

pub struct Asked {
    pub request: Request,
    pub stream: bool,
    pub echo: Echo,
    pub names: Names,
}

pub fn parse(body: &Fields, model: String) -> Result<Asked, Failure> {
    refuse_unsupported(body)?;
    let mut conversation = Conversation {
        turns: Turns::default(),
        tools: Tools::default(),
        options: ChatOptions::default(),
        format: Format::Text,
    };
    if let Some(text) = body.optional::<&str>("instructions")?.filter(|text| !text.is_empty()) {
        conversation.turns.0.push(Message::new(Role::System, text));
    }
    conversation.tools.declare(body.items("tools")?)?;
    conversation.configure(body)?;
    conversation.read(body.required("input")?)?;

    let Conversation { turns, mut tools, mut options, format } = conversation;
    if turns.0.is_empty() {
        return Err(body.invalid("input", "must have at least one message"));
    }
    body.template_kwargs(&mut options)?;
    let (tool_choice, echoed_choice) = tools.choose(body.get("tool_choice"))?;
    let names;
    (options.tools, names) = tools.finish();
    let parallel_calls = body.optional("parallel_tool_calls")?.unwrap_or(true);
    let request = Request {
        input: Input::Chat(Chat { messages: turns.0, options, tool_choice, parallel_calls }),
        sampling: body.sampling()?,
        choices: one_choice(body)?,
        max_tokens: body.integer("max_output_tokens", 1..=usize::MAX)?,
        stop: body.stop("stop")?,
        ignore_eos: body.flag("ignore_eos")?,
        logprobs: logprobs(body)?,
        format,
    };
    let echo = Echo {
        model,
        max_output_tokens: request.max_tokens,
        metadata: metadata(body)?,
        parallel_tool_calls: parallel_calls,
        temperature: request.sampling.temperature,
        tool_choice: echoed_choice,
        top_logprobs: request.logprobs,
        top_p: request.sampling.top_p,
    };
    Ok(Asked { request, stream: body.flag("stream")?, echo, names })
}

fn refuse_unsupported(body: &Fields) -> Result<(), Failure> {
    if let Some(field) = ["previous_response_id", "conversation", "prompt"].iter().find_map(|it| body.get(it))
    {
        return Err(field.invalid(STATELESS));
    }
    if body.flag("background")? {
        let complaint = "is not supported, since this server stores nothing; stream the response instead";
        return Err(body.invalid("background", complaint));
    }
    if let Some(field) = body.get("moderation") {
        return Err(field.invalid("is not supported; leave it out"));
    }
    if !matches!(body.optional("truncation")?, None | Some("auto" | "disabled")) {
        return Err(body.invalid("truncation", "must be auto or disabled"));
    }
    body.flag("store")?;
    body.optional::<Fields>("stream_options")?;
    ["model", "prompt_cache_key", "user"].iter().try_for_each(|name| body.optional::<&str>(name).map(drop))
}

fn logprobs(body: &Fields) -> Result<Option<usize>, Failure> {
    let top = body.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let mut wanted = body.flag("logprobs")? || top > 0;
    for entry in body.items("include")? {
        wanted |= entry.read::<&str>()? == "message.output_text.logprobs";
    }
    Ok(wanted.then_some(top))
}

fn metadata(body: &Fields) -> Result<Map<String, Value>, Failure> {
    let Some(metadata) = body.optional::<Fields>("metadata")? else { return Ok(Map::new()) };
    let (entries, key_length, value_length) = METADATA;
    let fits = |(key, value): (&String, &Value)| {
        key.chars().count() <= key_length
            && value.as_str().is_some_and(|it| it.chars().count() <= value_length)
    };
    if metadata.map.len() > entries || !metadata.map.iter().all(fits) {
        let complaint = format!(
            "may have at most {entries} strings of {value_length} characters, under keys of {key_length}"
        );
        return Err(body.invalid("metadata", &complaint));
    }
    Ok(metadata.map.clone())
}
