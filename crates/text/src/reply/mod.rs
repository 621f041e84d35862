//! From a reply's tokens to its reasoning, text and calls.

mod json;
mod output;
mod reader;
mod schema;
mod stops;
mod symbols;
mod syntax;
mod value;

use std::sync::Arc;

use serde_json::Value;

use crate::{CallFormat, Decoder, Prompt, ReasoningTokens, Tokenizer};
use output::Output;
use reader::Reader;
use symbols::Symbol;
use syntax::Syntax;

/// A piece of a reply. None is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer. It may follow a call.
    Text(String),
    /// Opens a call to the function of this name.
    Call(String),
    /// More of the open call's arguments. Together they are a JSON object, if the call is whole.
    Arguments(String),
}

/// Sorts a reply into [`Part`]s as it streams. They add up the same wherever the tokens split.
///
/// A clone shares the tables, so each reply to one prompt can start from one.
#[derive(Clone)]
pub struct ReplyParser {
    /// The tokens around reasoning, until the first token has shown whether it opens any.
    undecided: Option<ReasoningTokens>,
    decoder: Decoder,
    syntax: Arc<Syntax>,
    reader: Reader,
    output: Output,
}

impl ReplyParser {
    /// For the reply to a prompt. Without a format, calls are text. The tools' schemas give arguments
    /// their types. Stop strings end the answer's text, and mean nothing in reasoning or in a call.
    pub fn new(
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        calls: Option<CallFormat>,
        tools: &[Value],
        stop: &[String],
    ) -> Self {
        let mut output = Output::new(stop, prompt.padded);
        output.reasoning = prompt.in_reasoning;
        Self {
            undecided: tokenizer.reasoning_tokens().filter(|_| prompt.may_reason),
            syntax: Arc::new(Syntax::new(tokenizer, calls, tools)),
            output,
            ..Self::plain(&[])
        }
    }

    /// For the continuation of a raw text, which is all [`Part::Text`].
    pub fn plain(stop: &[String]) -> Self {
        Self {
            undecided: None,
            decoder: Decoder::default(),
            syntax: Arc::default(),
            reader: Reader::default(),
            output: Output::new(stop, false),
        }
    }

    /// Takes the next token, and adds what it makes certain. Leave out a token that ends the reply.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, parts: &mut Vec<Part>) {
        if self.stopped().is_some() {
            return;
        }
        if self.undecided.take().is_some_and(|tokens| token == tokens.start) {
            return self.output.open_reasoning();
        }
        let marker = self.syntax.marker(token);
        let text = match marker {
            Some(_) => self.decoder.finish(),
            None => self.decoder.push(tokenizer.bytes(token)),
        };
        self.reader.read(text.chars().map(Symbol::Char).chain(marker), &self.syntax, &mut self.output);
        parts.append(&mut self.output.parts);
    }

    /// Ends a reply that the model ended. Whatever was held and did not become a call is text.
    pub fn finish(&mut self, parts: &mut Vec<Part>) {
        self.end(false, parts);
    }

    /// Ends a reply that reached a limit. Unlike [`finish`](Self::finish), this leaves out the tags of
    /// a call that had no name yet, and closes no call.
    pub fn cut_short(&mut self, parts: &mut Vec<Part>) {
        self.end(true, parts);
    }

    fn end(&mut self, cut: bool, parts: &mut Vec<Part>) {
        self.reader.read(self.decoder.finish().chars().map(Symbol::Char), &self.syntax, &mut self.output);
        self.reader.end(cut, &self.syntax, &mut self.output);
        self.output.release();
        parts.append(&mut self.output.parts);
    }

    /// Whether the model is reasoning.
    pub fn in_reasoning(&self) -> bool {
        self.output.reasoning
    }

    /// The stop string that ended the answer. Later tokens are ignored. The reply's end may reveal one.
    pub fn stopped(&self) -> Option<&str> {
        self.output.stopped()
    }

    /// How many calls have been opened.
    pub fn calls(&self) -> usize {
        self.output.calls
    }

    /// Whether the arguments of every call so far add up to a JSON object.
    pub fn calls_are_whole(&self) -> bool {
        self.output.whole_calls == self.output.calls
    }
}
