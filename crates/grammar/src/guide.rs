//! Follows one reply, and says which tokens may come next.

use std::sync::Arc;

use forebay_text::{Prompt, ReasoningTokens, Tokenizer};

use crate::Error;
use crate::matcher::{Matcher, Source};
use crate::opening::{Opened, Openings, Progress};

#[derive(Clone)]
pub(crate) struct Rules {
    pub vocab: usize,
    pub stops: Vec<u32>,
    pub reasoning: Option<ReasoningTokens>,
    /// `None` if no tools are offered.
    pub openings: Option<Arc<Openings>>,
    pub callable: bool,
    /// Whether the grammar holds from the answer's start, and so there must be an answer.
    pub bound: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Reasoning,
    /// An answer that is free until it opens a call.
    Text,
    /// An answer that has nothing but blank lines yet.
    Blank,
    Json,
    Calls,
}

/// Constrains one reply. A clone goes its own way.
#[derive(Clone)]
pub struct Guide {
    rules: Rules,
    /// `None` if calls are only forbidden.
    matcher: Option<Matcher>,
    phase: Phase,
    /// Whether the next token may open reasoning.
    may_reason: bool,
    progress: Progress,
    mask: Vec<u32>,
}

/// A guide that has taken no token, without its compiled grammar, for replies that wait their turn.
pub struct Dormant {
    guide: Guide,
    source: Option<Source>,
}

impl Dormant {
    /// Compiles the grammar again, with the stack and the memory that it took the first time.
    pub fn wake(&self) -> Result<Guide, Error> {
        let matcher = self.source.as_ref().map(Source::compile).transpose().map_err(Error::Reply)?;
        Ok(Guide { matcher, ..self.guide.clone() })
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        self.source.as_ref().map_or(0, Source::bytes)
    }
}

impl Guide {
    pub(crate) fn new(rules: Rules, matcher: Option<Matcher>, prompt: Option<&Prompt>) -> Self {
        let in_reasoning = prompt.is_some_and(|prompt| prompt.in_reasoning);
        Self {
            phase: if in_reasoning { Phase::Reasoning } else { rules.answer() },
            may_reason: prompt.is_some_and(|prompt| prompt.may_reason),
            rules,
            matcher,
            progress: Progress::default(),
            mask: Vec::new(),
        }
    }

    /// Puts away a guide that has taken no token.
    pub fn dormant(mut self) -> Dormant {
        Dormant { source: self.matcher.take().map(|matcher| matcher.source), guide: self }
    }

    /// A set bit for each token that may come next, from the low bit of the first word, or `None` if all may.
    pub fn mask(&mut self) -> Result<Option<&[u32]>, Error> {
        let Self { rules, matcher, phase, mask, .. } = self;
        let mut banned = Vec::new();
        if let Some(openings) = &rules.openings {
            if *phase == Phase::Text && !rules.callable {
                // A tag that led nowhere would be left in the answer.
                banned.extend(&openings.markers);
            }
            match (*phase, matcher.as_mut().filter(|_| rules.callable)) {
                // A token may open a call and reach into it, where the grammar must agree.
                (Phase::Reasoning | Phase::Text, Some(matcher)) => {
                    let mut primed: Option<(&[u8], Matcher)> = None;
                    for (id, Opened { start, rest }) in openings.openers(self.progress) {
                        if rest.is_empty() {
                            continue;
                        }
                        let (_, after) = match &mut primed {
                            Some(primed) if primed.0 == start => primed,
                            other => other.insert((start, matcher.after(start).map_err(Error::Reply)?)),
                        };
                        banned.extend((!after.would_take(rest)).then_some(id));
                    }
                }
                (Phase::Reasoning | Phase::Text, None) | (Phase::Json, Some(_)) => {
                    banned.extend(openings.openers(self.progress).map(|(id, _)| id));
                }
                _ => {}
            }
        }
        if *phase == Phase::Reasoning && rules.bound {
            banned.extend(&rules.stops);
        }

        match matcher.as_mut().filter(|_| !matches!(phase, Phase::Reasoning | Phase::Text)) {
            Some(matcher) => matcher.mask(mask).map_err(Error::Reply)?,
            None if banned.is_empty() => return Ok(None),
            None => {
                mask.clear();
                mask.resize(rules.vocab.div_ceil(32), !0);
            }
        }
        let mut set = |id: u32, allowed: bool| {
            if let Some(word) = mask.get_mut(id as usize / 32) {
                *word = *word & !(1 << (id % 32)) | u32::from(allowed) << (id % 32);
            }
        };
        banned.into_iter().for_each(|id| set(id, false));
        if let Some(tokens) = rules.reasoning.filter(|_| self.may_reason) {
            set(tokens.start, true);
        }
        Ok(Some(mask))
    }

    /// Takes a token that the mask allowed. Leave out a token that ends the reply.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<(), Error> {
        let marks = self.rules.reasoning;
        if std::mem::take(&mut self.may_reason) && marks.is_some_and(|marks| token == marks.start) {
            self.phase = Phase::Reasoning;
            return Ok(());
        }
        if self.phase == Phase::Reasoning && marks.is_some_and(|marks| token == marks.end) {
            (self.phase, self.progress) = (self.rules.answer(), Progress::default());
            return Ok(());
        }

        let openings = self.rules.openings.as_ref().filter(|_| self.phase != Phase::Calls);
        let bytes = openings.map(|openings| openings.bytes(tokenizer, token)).unwrap_or_default();
        let opened = openings.and_then(|openings| openings.read(&mut self.progress, &bytes));
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        match (self.phase, opened) {
            (Phase::Reasoning | Phase::Text, Some(Opened { start, rest })) => {
                self.phase = Phase::Calls;
                matcher.push_bytes(start).and_then(|()| matcher.push_bytes(rest))
            }
            (Phase::Reasoning | Phase::Text, None) => Ok(()),
            (phase, _) => {
                self.phase = match (phase, tokenizer.bytes(token).trim_ascii_start().first()) {
                    (Phase::Blank, Some(b'<')) => Phase::Calls,
                    (Phase::Blank, Some(_)) => Phase::Json,
                    _ => phase,
                };
                matcher.push(token)
            }
        }
        .map_err(Error::Reply)
    }

    /// About how much memory it holds, from above. It grows with the reply.
    pub fn bytes(&self) -> usize {
        2 * size_of_val(&self.mask[..]) + self.matcher.as_ref().map_or(0, Matcher::bytes)
    }
}

impl Rules {
    fn answer(&self) -> Phase {
        if self.bound { Phase::Blank } else { Phase::Text }
    }
}
