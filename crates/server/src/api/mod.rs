//! The wire formats. Each turns its requests into the inner one, and events into its answers.

pub mod fields;
mod openai;

use std::time::{SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::get;
use serde_json::{Value, json};

use crate::http::Error;

pub fn routes() -> Router {
    Router::new()
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
}

/// How the API that a request belongs to writes its errors.
pub fn error_shape(path: &str, headers: &HeaderMap) -> fn(&Error) -> Value {
    let is_openai = ["/v1/chat/", "/v1/completions", "/v1/responses"].iter().any(|api| path.starts_with(api));
    if path.starts_with("/v1/messages") || (!is_openai && headers.contains_key("anthropic-version")) {
        anthropic_error
    } else {
        openai::error
    }
}

fn anthropic_error(error: &Error) -> Value {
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
    json!({"type": "error", "error": {"type": kind, "message": error.message()}})
}

/// A new id, such as `call_` and 24 letters and digits. It is unique, but no secret.
fn id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
