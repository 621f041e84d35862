//! What OpenAI's APIs have in common.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::http::{Error, Exchange};
use crate::request::{Logprob, TokenLogprobs};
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
        "lifecycle": "active",
        "max_input_tokens": service.context(),
        "max_model_len": service.context(),
    })
}

/// A logprob as it is printed: the f32's exact value, so that it is the same number to a reader of either
/// width. JSON has no minus infinity, for which OpenAI writes -9999.
pub fn printed(logprob: f32) -> f64 {
    if logprob.is_finite() { logprob.into() } else { -9999.0 }
}

/// One token at a time, since a JSON value takes many times the room of its text.
impl Serialize for TokenLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |Logprob { bytes, logprob }: &Logprob| json!({"token": String::from_utf8_lossy(bytes), "logprob": printed(*logprob), "bytes": bytes});
        let mut chosen = entry(&self.chosen);
        chosen["top_logprobs"] = self.top.iter().map(entry).collect();
        chosen.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::printed;

    #[test]
    fn a_printed_logprob_has_the_same_bits_however_it_is_read() {
        let mut random = fastrand::Rng::with_seed(1);
        // The shortest spelling of the first, read as f64 and then narrowed, gives its neighbour.
        let edges = [-7.038531e-26, -0.0, f32::MIN, -f32::MIN_POSITIVE];
        for logprob in edges.into_iter().chain((0..2000).map(|_| -f32::from_bits(random.u32(..0x7f80_0000))))
        {
            let text = serde_json::to_string(&printed(logprob)).unwrap();
            assert_eq!(text.parse::<f32>().unwrap().to_bits(), logprob.to_bits());
            assert_eq!(text.parse::<f64>().unwrap(), f64::from(logprob));
        }
        assert_eq!(printed(f32::NEG_INFINITY), -9999.0);
    }
}
