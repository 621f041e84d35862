//! What goes into a reply, and what comes out.

use std::time::Duration;

use forebay_sampling::{Preferences, Sampler, Settings};
use forebay_text::{Role, SamplingDefaults};

use crate::Error;

/// A turn of a conversation. Its text stays text, even where it quotes a special token.
#[derive(Clone, Debug)]
pub struct Message(pub(crate) forebay_text::Message);

impl Message {
    /// Standing instructions.
    pub fn system(text: impl Into<String>) -> Self {
        Self(forebay_text::Message::new(Role::System, text))
    }

    /// What the person says.
    pub fn user(text: impl Into<String>) -> Self {
        Self(forebay_text::Message::new(Role::User, text))
    }

    /// What the model said.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self(forebay_text::Message::new(Role::Assistant, text))
    }
}

/// How to make a reply.
///
/// A sampling setting that is `None` comes from the model's publisher. If the publisher suggests
/// none at all, the temperature is 0.7 and `min_p` 0.05.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens, reasoning included. By default, until the context is full.
    pub max_tokens: Option<usize>,
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens that hold this share of the probability.
    pub top_p: Option<f32>,
    /// Drops tokens less likely than this fraction of the likeliest.
    pub min_p: Option<f32>,
    /// Fixes the random draws. By default they differ in each reply.
    pub seed: Option<u64>,
    /// Whether a model that can reason does so first. By default its prompt format decides.
    pub thinking: Option<bool>,
}

impl Generation {
    pub(crate) fn sampler(&self, model: &SamplingDefaults) -> Result<Sampler, Error> {
        let Self { temperature, top_k, top_p, min_p, seed, .. } = *self;
        let settings = Settings::merge(Preferences { temperature, top_k, top_p, min_p }, model.into(), seed);
        Sampler::new(settings).map_err(Error::request)
    }
}

/// News of a reply under way.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Piece<'a> {
    /// The share of the prompt that has been read.
    Prefill(f64),
    /// More of what the model thinks before it answers.
    Reasoning(&'a str),
    /// More of the answer. It may be empty, while a character is incomplete.
    Text(&'a str),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The model ended it.
    Finished,
    /// It reached [`Generation::max_tokens`].
    MaxTokens,
    /// The context is full.
    Context,
    /// The callback asked to stop.
    Stopped,
}

/// A whole reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The answer. Bytes that are not UTF-8 became U+FFFD.
    pub text: String,
    /// What the model thought first.
    pub reasoning: String,
    /// Why it ended.
    pub end: End,
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// Those of them whose state was kept from earlier replies.
    pub reused_tokens: usize,
    /// Tokens sampled, a final stop token included.
    pub reply_tokens: usize,
    /// Until the logits of the first token.
    pub prefill_time: Duration,
    /// From then on.
    pub decode_time: Duration,
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let mut message = Self::assistant(reply.text);
        message.0.reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
        message
    }
}
