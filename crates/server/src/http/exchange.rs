//! What a handler is given.

use std::mem::take;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::FromRequest;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, HOST};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::body::Room;
use super::handoff::Role;
use super::record::Record;
use super::{Error, Replies};
use crate::api::fields::Fields;
use crate::request::{Failure, Request};
use crate::service::Service;

/// One request and its answer. A handler reads it, submits it, and streams or gathers the replies.
pub struct Exchange {
    record: Arc<Record>,
    body: Body,
    encoding: Option<HeaderValue>,
    host: Option<HeaderValue>,
    room: Option<Room>,
    role: Role,
}

impl<S: Sync> FromRequest<S> for Exchange {
    type Rejection = Error;

    async fn from_request(request: axum::extract::Request, _: &S) -> Result<Self, Error> {
        let (mut head, body) = request.into_parts();
        let record = head.extensions.remove().ok_or_else(Error::panic)?;
        let [encoding, host] = [CONTENT_ENCODING, HOST].map(|name| head.headers.remove(name));
        Ok(Self { record, body, encoding, host, room: None, role: Role::Alone })
    }
}

impl Exchange {
    pub fn service(&self) -> &Service {
        &self.record.app.service
    }

    /// Reads the body as a JSON object, whatever its content type, and keeps only what `parse` makes of it.
    pub async fn read<T>(&mut self, parse: impl FnOnce(&Fields) -> Result<T, Failure>) -> Result<T, Error> {
        if self.encoding.as_ref().is_some_and(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity")) {
            let message = "compressed bodies are not supported; send it without a Content-Encoding";
            return Err(Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", message));
        }
        let app = &self.record.app;
        let (value, room) = app.bodies.read(take(&mut self.body), app.settings.receive).await?;
        self.room = Some(room);
        self.record.notes().body_read = true;
        let body = Fields::of_body(&value)?;
        self.role = Role::read(&body, &app.settings.peers)?;
        Ok(parse(&body)?)
    }

    /// Queues a request. What else was kept of the body must be small, since its room is given back.
    pub async fn submit(&mut self, request: Request) -> Result<Replies, Error> {
        self.submit_all([request]).await
    }

    /// Queues all of the requests or none. Their choices are numbered in one run.
    pub async fn submit_all(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Replies, Error> {
        let (app, mut replies) =
            (&self.record.app, Replies::new(self.record.clone(), self.role.most_cached()));
        for request in requests {
            let choices = request.choices;
            replies.add(app.service.submit(request, self.role.next(app)).await?, choices);
        }
        self.role.start(app);
        self.room = None;
        Ok(replies)
    }

    /// The answer as one JSON value.
    pub fn json(self, value: &impl Serialize) -> Result<Response, Error> {
        let text = serde_json::to_string(value).map_err(|cause| Failure::Internal(cause.to_string()))?;
        self.json_text(text)
    }

    /// The same, from its text.
    pub fn json_text(self, mut text: String) -> Result<Response, Error> {
        /// Holds the room of gathered replies until the connection has taken their last byte.
        struct Answer(String, #[expect(dead_code, reason = "it is held to be dropped")] Arc<Record>);
        impl AsRef<[u8]> for Answer {
            fn as_ref(&self) -> &[u8] {
                self.0.as_bytes()
            }
        }
        let host = self.host.as_ref().and_then(|host| host.to_str().ok());
        self.role.conclude(&self.record, host, &mut text)?;
        let body = Bytes::from_owner(Answer(text, self.record));
        Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
    }
}
