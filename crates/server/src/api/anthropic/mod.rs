//! Anthropic's Messages API.

mod output;
mod partial;
mod request;
mod turns;

use axum::response::Response;
use serde_json::{Value, json};

use crate::http::{Error, Exchange};
use crate::request::Failure;
use output::Writer;

/// Opens a thinking block's signature. The rest is whatever reasoning the block does not show.
const SIGNATURE: &str = "forebay:";

pub async fn create(mut exchange: Exchange) -> Result<Response, Error> {
    let asked = exchange.read(request::parse).await?;
    let max_tokens = asked.request.max_tokens;
    let replies = exchange.submit(asked.request).await;
    let replies = replies.map_err(|error| error.renaming("response_format", "output_config.format"))?;
    let mut writer =
        Writer::new(exchange.service().name(), replies.prompt_tokens, max_tokens, asked.hide_thinking);
    if asked.stream {
        return Ok(replies.stream(writer));
    }
    replies.gather(|_, event| writer.take(event, &mut None)).await?;
    exchange.json_text(writer.whole())
}

pub async fn count_tokens(mut exchange: Exchange) -> Result<Response, Error> {
    let input = exchange.read(request::input).await?;
    let tokens = exchange.service().count(input).await?;
    exchange.json(&json!({ "input_tokens": tokens }))
}

pub fn error(error: &Error) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.failure {
        // Agents look for Anthropic's own words, and then compact their history.
        Failure::Context { tokens, context } => format!(
            "prompt is too long: {tokens} tokens > {context} maximum; shorten it, or start the server with a \
             larger --context"
        ),
        _ => error.message(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
