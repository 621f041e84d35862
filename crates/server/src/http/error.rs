//! A refusal, before an API gives it its shape.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use forebay_scheduler::Refusal;

use crate::request::Failure;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: StatusCode,
    /// For programs, metrics and the log, in snake case.
    pub code: &'static str,
    pub failure: Failure,
}

impl Error {
    /// A refusal that concerns no one field.
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, failure: Failure::Invalid { field: None, message: message.into() } }
    }

    pub(super) fn panic() -> Self {
        Failure::Internal("the server failed on this request; its log has the cause".into()).into()
    }

    pub(super) fn stopping() -> Self {
        Failure::Busy(Refusal::Stopping).into()
    }

    pub fn field(&self) -> Option<&str> {
        match &self.failure {
            Failure::Invalid { field, .. } => field.as_deref(),
            _ => None,
        }
    }

    /// The service names fields as chat completions do. This gives one its name in another API.
    pub fn renaming(mut self, from: &str, to: &str) -> Self {
        if let Failure::Invalid { field: Some(field), message } = &mut self.failure
            && field == from
        {
            *field = to.into();
            *message = message.replacen(&format!("`{from}`"), &format!("`{to}`"), 1);
        }
        self
    }

    pub fn message(&self) -> String {
        match &self.failure {
            Failure::Invalid { message, .. } | Failure::Internal(message) => message.clone(),
            // Agents look for "maximum context length is N tokens", and then compact their history.
            Failure::Context { tokens, context } => format!(
                "the model's maximum context length is {context} tokens, and the prompt has {tokens} \
                 tokens; shorten it, or start the server with a larger --context"
            ),
            Failure::Busy(refusal) => refusal.to_string(),
            Failure::Crowded => "too many large requests are under way; try again shortly".into(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (status, code) = match failure {
            Failure::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_request"),
            Failure::Context { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Failure::Busy(Refusal::Full(_)) | Failure::Crowded => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded")
            }
            Failure::Busy(Refusal::Stopping) => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Failure::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        };
        Self { status, code, failure }
    }
}

/// The body is written on the way out, where it is known which API was asked.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}
