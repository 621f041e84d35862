//! The events that answer one exchange, counted as they pass.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};

use super::record::Record;
use super::{Error, limits};
use crate::request::{Event, Failure};
use crate::service;

/// Dropping it abandons the replies.
pub struct Replies {
    /// Of all prompts, each counted once.
    pub prompt_tokens: usize,
    pub(super) record: Arc<Record>,
    events: SelectAll<BoxStream<'static, (usize, Event)>>,
    firsts: Vec<usize>,
    choices: usize,
    ended: usize,
    /// Of all prompts together.
    most_cached: usize,
}

impl Replies {
    pub(super) fn new(record: Arc<Record>, most_cached: usize) -> Self {
        let (events, firsts) = (SelectAll::new(), Vec::new());
        Self { prompt_tokens: 0, record, events, firsts, choices: 0, ended: 0, most_cached }
    }

    pub(super) fn add(&mut self, replies: service::Replies, choices: usize) {
        let first = self.choices;
        self.firsts.push(first);
        self.choices += choices;
        self.prompt_tokens += replies.prompt_tokens;
        self.record.notes().prompt_tokens = self.prompt_tokens;
        self.events.push(Box::pin(stream::unfold(replies, move |mut replies| async move {
            let (choice, event) = replies.next().await?;
            Some(((first + choice, event), replies))
        })));
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    /// The first choice of each prompt. Its `Event::Start` tells how much of that prompt was cached.
    pub fn firsts(&self) -> &[usize] {
        &self.firsts
    }

    /// The next event and its choice, or `None` once all have ended. It is cancel-safe.
    ///
    /// A choice that fails fails them all, so `Event::Failed` comes as the error.
    pub(super) async fn next(&mut self) -> Result<Option<(usize, Event)>, Error> {
        if self.ended == self.choices {
            return Ok(None);
        }
        let lost = || Failure::Internal("the engine dropped this request; see the server's log".into());
        let (choice, mut event) = self.events.next().await.ok_or_else(lost)?;
        let mut notes = self.record.notes();
        match event {
            Event::Failed(failure) => return Err(failure.into()),
            Event::Start { ref mut cached } if self.firsts.contains(&choice) => {
                *cached = (self.most_cached - notes.cached_tokens).min(*cached);
                notes.cached_tokens += *cached;
            }
            Event::Start { .. } => {}
            Event::End { tokens, .. } => {
                notes.first_token.get_or_insert_with(Instant::now);
                notes.reply_tokens += tokens;
                self.ended += 1;
            }
            _ => drop(notes.first_token.get_or_insert_with(Instant::now)),
        }
        Ok(Some((choice, event)))
    }

    /// Hands over every event and its choice, for an answer that is sent whole with `Exchange::json`.
    pub async fn gather(mut self, mut take: impl FnMut(usize, Event)) -> Result<(), Error> {
        while let Some((choice, event)) = self.next().await? {
            self.reserve(&event)?;
            take(choice, event);
        }
        Ok(())
    }

    pub(super) fn reserve(&self, event: &Event) -> Result<(), Error> {
        let bytes = weight(event);
        let mut notes = self.record.notes();
        let held = notes.gathered.as_ref().map_or(0, |held| held.num_permits());
        let kept = if held + bytes > limits::SMALL_REPLY { limits::KEPT_FOR_SMALL } else { 0 };
        if held + bytes + kept > limits::GATHERED {
            let message = "the reply is too large to send whole; stream it, or ask for fewer logprobs";
            return Err(Error::new(StatusCode::BAD_REQUEST, "reply_too_large", message));
        }
        let room = self.record.app.gathered.clone().try_acquire_many_owned((bytes + kept) as u32);
        let more = room.ok().and_then(|mut room| room.split(bytes)).ok_or_else(|| {
            let message = "too many large replies are under way; stream this one, or try again shortly";
            Error::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", message)
        })?;
        match &mut notes.gathered {
            Some(held) => held.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }
}

/// The bytes that an event takes until the answer is sent, as itself and as JSON.
fn weight(event: &Event) -> usize {
    match event {
        Event::Token(token) => {
            token.top.iter().chain([&token.chosen]).map(|entry| 160 + 8 * entry.bytes.len()).sum()
        }
        Event::Reasoning(text) | Event::Text(text) | Event::Arguments(text) => 8 * text.len(),
        Event::Call(name) => 2048 + 8 * name.len(),
        _ => 512,
    }
}
