//! What OpenAI's APIs have in common.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};

use crate::http::{Error, Exchange};
use crate::service::Service;

pub fn error(error: &Error) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message(), "type": kind, "param": error.field(), "code": error.code}})
}

pub async fn models(exchange: Exchange) -> Result<Response, Error> {
    let name = exchange.service().name();
    let data = [card(exchange.service(), name)];
    let list = json!({"object": "list", "data": data, "has_more": false, "first_id": name, "last_id": name});
    exchange.json(&list)
}

/// Every name stands for the one model, here as in requests.
pub async fn model(id: Result<Path<String>, PathRejection>, exchange: Exchange) -> Result<Response, Error> {
    let id = id.map_err(|_| Error::new(StatusCode::NOT_FOUND, "not_found", "a model's id must be UTF-8"))?;
    let card = card(exchange.service(), &id);
    exchange.json(&card)
}

/// OpenAI's fields, then Anthropic's, then the context under the name that load generators read.
fn card(service: &Service, id: &str) -> Value {
    json!({
        "id": id, "object": "model", "created": 0, "owned_by": "forebay",
        "type": "model", "display_name": service.name(), "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": service.context(),
        "max_model_len": service.context(),
    })
}
