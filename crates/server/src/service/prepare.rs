//! Checks a request against the model, and makes a job of it.

use std::sync::Arc;

use forebay_grammar::{Calls, Demands, Dormant, Guide};
use forebay_sampling::{Adjustments, Preferences, Sampler, Settings};
use forebay_scheduler::Job;
use forebay_text::{CallFormat, ReplyParser, Role};
use serde_json::json;

use super::prompt::{self, Encoded};
use super::writer::{Order, Writer};
use super::{Model, Replies, Shared, invalid, refusal};
use crate::request::{Chat, Failure, Format, Input, Request, Sampling, ToolChoice};

/// What a parsed JSON key or value takes, beside its text.
const JSON_ITEM_BYTES: usize = 96;
/// What the parser's table takes for each byte of a stop string.
const STOP_BYTES: usize = 128;

pub fn job(shared: &Arc<Shared>, request: Request) -> Result<(Job, Replies), Failure> {
    let model = &shared.model;
    let (calls, tools) = match &request.input {
        Input::Chat(chat) => (call_format(model, chat)?, &chat.options.tools[..]),
        Input::Text(_) | Input::Tokens(_) => (None, &[][..]),
    };
    let encoded = prompt::encode(model, &request.input)?;
    let (ids, context) = (encoded.ids(), model.context);
    if ids.is_empty() {
        return Err(invalid("prompt", "the prompt is empty; give the model some text to continue"));
    }
    if ids.len() > context {
        return Err(Failure::Context { tokens: ids.len(), context });
    }
    let sampler = sampler(model, &request.sampling, ids)?;

    let guide = guide(shared, &request, &encoded)?.map(Guide::dormant);

    let mut kept = size_of_val(&request.sampling.logit_bias[..]) + guide.as_ref().map_or(0, Dormant::bytes);
    kept += request.stop.iter().map(|stop| STOP_BYTES * stop.len()).sum::<usize>();
    if request.sampling.repetition_penalty.is_some() {
        kept += size_of::<u32>() * ids.len().min(model.vocab);
    }
    if calls.is_some_and(|calls| calls.tags().parameters.is_some()) {
        for function in tools.iter().map(|tool| &tool["function"]) {
            for part in [&function["name"], &function["parameters"]] {
                prompt::visit_json(part, &mut |text| kept += JSON_ITEM_BYTES + text.len());
            }
        }
    }
    let claim = shared.pool.claim(kept)?;

    let (parser, lasting) = match &encoded {
        Encoded::Chat(prompt) => {
            (ReplyParser::new(&model.tokenizer, prompt, calls, tools, &request.stop), prompt.lasting)
        }
        Encoded::Raw(ids) => (ReplyParser::plain(&request.stop), ids.len() - 1),
    };
    let (replies, mailbox) = Replies::new(ids.len(), request.choices, shared.pool.claim(0)?);
    let order = Arc::new(Order {
        shared: shared.clone(),
        mailbox,
        prompt_tokens: ids.len(),
        // Clients take prompt and reply together to fit the context. A full one still gives its next token.
        max_tokens: request.max_tokens.unwrap_or(usize::MAX).min((context - ids.len()).max(1)),
        guide: guide.map(Arc::new),
        ignore_eos: request.ignore_eos,
        logprobs: request.logprobs,
        _claim: claim,
    });
    let writer = |choice| -> Box<dyn forebay_scheduler::Writer> {
        Box::new(Writer::new(order.clone(), choice, sampler.for_choice(choice), parser.clone()))
    };
    let writers = (0..request.choices).map(writer).collect();
    Ok((Job { prompt: ids.into(), lasting, writers, handoff: None }, replies))
}

fn guide(shared: &Shared, request: &Request, encoded: &Encoded) -> Result<Option<Guide>, Failure> {
    let any_object = json!({"type": "object"});
    let answer = match &request.format {
        Format::Text => None,
        Format::JsonObject => Some(&any_object),
        Format::JsonSchema(schema) => Some(schema),
    };
    let (mut demands, mut prompt) =
        (Demands { tools: &[], calls: Calls::Auto, parallel: true, answer }, None);
    if let (Input::Chat(chat), Encoded::Chat(encoded)) = (&request.input, encoded) {
        let last = chat.messages.last().filter(|it| it.role == Role::Assistant && it.tool_calls.is_empty());
        if chat.options.continue_last && last.is_some_and(|it| !it.content.is_empty()) && answer.is_some() {
            let message =
                "a format cannot be enforced on an answer that has begun; end with a user's message";
            return Err(invalid("messages", message));
        }
        let calls = match &chat.tool_choice {
            ToolChoice::Auto => Calls::Auto,
            ToolChoice::None => Calls::None,
            ToolChoice::Required => Calls::Required,
            ToolChoice::Named(name) => Calls::Named(name),
        };
        demands = Demands { tools: &chat.options.tools, calls, parallel: chat.parallel_calls, answer };
        prompt = Some(encoded);
    }
    shared.compiler.guide(&shared.model.tokenizer, prompt, demands).map_err(refusal)
}

/// How the reply may write calls, if it may.
fn call_format(model: &Model, chat: &Chat) -> Result<Option<CallFormat>, Failure> {
    let tools = &chat.options.tools;
    match &chat.tool_choice {
        ToolChoice::Named(name) if !tools.iter().any(|tool| tool["function"]["name"] == **name) => {
            let name = &name[..name.floor_char_boundary(100)];
            Err(invalid("tool_choice", format!("`tool_choice` names {name:?}, which is not in `tools`")))
        }
        ToolChoice::Required if tools.is_empty() => {
            Err(invalid("tool_choice", "`tool_choice` requires a call, but `tools` has no function"))
        }
        ToolChoice::None => Ok(None),
        _ if tools.is_empty() => Ok(None),
        _ => {
            let format = model.format.as_ref().map_err(|error| invalid("messages", error))?;
            let message = "this model's chat template has no known format for tool calls; leave out `tools`";
            format.call_format().map(Some).ok_or_else(|| invalid("tools", message))
        }
    }
}

fn sampler(model: &Model, sampling: &Sampling, prompt: &[u32]) -> Result<Sampler, Failure> {
    prompt::check_ids(model, "logit_bias", sampling.logit_bias.iter().map(|&(id, _)| id))?;
    let Sampling { temperature, top_k, top_p, min_p, seed, .. } = *sampling;
    let asked = Preferences { temperature, top_k, top_p, min_p };
    let adjustments = Adjustments {
        bias: sampling.logit_bias.clone(),
        repetition: sampling.repetition_penalty.unwrap_or(1.0),
        frequency: sampling.frequency_penalty.unwrap_or(0.0),
        presence: sampling.presence_penalty.unwrap_or(0.0),
    };
    Sampler::new(Settings::merge(asked, (&model.defaults).into(), seed))
        .and_then(|sampler| sampler.adjusted(adjustments, prompt))
        .map_err(|error| Failure::Invalid { field: None, message: error.to_string() })
}
