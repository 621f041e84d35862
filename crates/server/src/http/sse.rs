//! Replies as server-sent events.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

use super::{Error, Replies};
use crate::request::Event;

/// An API's way of writing a stream.
pub trait Encoder: Send + 'static {
    /// Whether it holds logprobs until the end. They then take room as those of a whole answer do.
    const KEEPS_LOGPROBS: bool = false;

    /// Comes first, and goes out with the headers.
    fn open(&mut self, out: &mut Events);

    /// Is never given `Event::Failed`.
    fn event(&mut self, choice: usize, event: Event, out: &mut Events);

    /// Nothing has been sent for a while. Writes something that the API's clients count but do not show.
    fn keep_alive(&mut self, out: &mut Events);

    /// Comes last if every choice has ended.
    fn close(&mut self, out: &mut Events);

    /// Comes last otherwise.
    fn fail(&mut self, error: &Error, out: &mut Events);
}

/// What is to be sent next.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    /// An event without a name.
    pub fn data(&mut self, value: &impl Serialize) {
        // Compact JSON has no line break, so it cannot end the event.
        let text = serde_json::to_string(value).expect("events have no keys but strings");
        self.raw(&format!("data: {text}"));
    }

    pub fn named(&mut self, name: &str, value: &impl Serialize) {
        self.0.extend_from_slice(format!("event: {name}\n").as_bytes());
        self.data(value);
    }

    /// One line as it is, such as a comment, and the blank line after it.
    pub fn raw(&mut self, line: &str) {
        self.0.extend_from_slice(line.as_bytes());
        self.0.extend_from_slice(b"\n\n");
    }
}

impl Replies {
    /// Answers at once, with a stream. The replies are abandoned as soon as the client leaves.
    pub fn stream(self, mut encoder: impl Encoder) -> Response {
        let mut out = Events::default();
        encoder.open(&mut out);
        self.record.notes().streaming = true;
        let rest = stream::unfold(Some((self, encoder)), |state| async {
            let (mut replies, mut encoder) = state?;
            let mut out = Events::default();
            let written = AssertUnwindSafe(replies.write(&mut encoder, &mut out)).catch_unwind().await;
            match written.unwrap_or_else(|_| Err(Error::panic())) {
                Ok(Progress::More) => return Some((out.0, Some((replies, encoder)))),
                Ok(Progress::Done) => {}
                Err(error) => {
                    replies.record.notes().fail(&error);
                    encoder.fail(&error, &mut out);
                }
            }
            replies.record.notes().streaming = false;
            Some((out.0, None))
        });
        let chunks = stream::iter([out.0]).chain(rest).map(Ok::<_, Infallible>);
        let headers = [
            (CONTENT_TYPE, "text/event-stream; charset=utf-8"),
            (CACHE_CONTROL, "no-cache"),
            // Keeps nginx from holding events back.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        (headers, Body::from_stream(chunks)).into_response()
    }

    /// Waits until there is something to send.
    async fn write<E: Encoder>(&mut self, encoder: &mut E, out: &mut Events) -> Result<Progress, Error> {
        let app = self.record.app.clone();
        let due = Instant::now() + app.settings.keep_alive;
        while out.0.is_empty() {
            tokio::select! {
                biased;
                () = app.closing() => return Err(Error::stopping()),
                next = self.next() => match next? {
                    Some((choice, event)) => {
                        if E::KEEPS_LOGPROBS && matches!(event, Event::Token(_)) {
                            self.reserve(&event)?;
                        }
                        encoder.event(choice, event, out);
                    }
                    None => {
                        encoder.close(out);
                        return Ok(Progress::Done);
                    }
                },
                () = sleep_until(due) => {
                    encoder.keep_alive(out);
                    break;
                }
            }
        }
        Ok(Progress::More)
    }
}

enum Progress {
    More,
    Done,
}
