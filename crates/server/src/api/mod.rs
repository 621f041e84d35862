//! The wire formats. Each turns its requests into the inner one, and events into its answers.

mod anthropic;
mod chat;
mod choices;
mod completions;
pub mod fields;
mod openai;
mod responses;
mod turns;

use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::{get, post};
use serde::de::IgnoredAny;
use serde_json::Value;

pub use choices::MAX_CHOICES;

use crate::http::Error;

pub fn routes() -> Router {
    Router::new()
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
}

/// How the API that a request belongs to writes its errors.
pub fn error_shape(path: &str, headers: &HeaderMap) -> fn(&Error) -> Value {
    let is_openai = ["/v1/chat/", "/v1/completions", "/v1/responses"].iter().any(|api| path.starts_with(api));
    if path.starts_with("/v1/messages") || (!is_openai && headers.contains_key("anthropic-version")) {
        anthropic::error
    } else {
        openai::error
    }
}

/// Whether a call's arguments are whole. A `Value` could not hold all that JSON allows, such as 1e999.
fn is_object(text: &str) -> bool {
    text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// A new id, such as `call_` and 24 letters and digits. It is unique, but no secret.
fn id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
