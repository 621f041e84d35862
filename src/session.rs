//! A loaded model that writes replies, and keeps its state between them.

use std::ops::ControlFlow;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use forebay_checkpoint::Checkpoint;
use forebay_engine::{Engine, Feed, Logits, Observer, Sequence};
use forebay_sampling::{Sampler, Scratch};
use forebay_text::{ChatFormat, ChatOptions, Part, ReplyParser, SamplingDefaults, Tokenizer};

use crate::{End, Error, Generation, Message, Piece, Reply};

type Listener<'a> = &'a mut dyn FnMut(Piece) -> ControlFlow<()>;

/// A model's ways with text.
pub(crate) struct Text {
    tokenizer: Tokenizer,
    /// A model without a usable template can still complete text.
    format: Result<ChatFormat, Arc<forebay_text::Error>>,
    defaults: SamplingDefaults,
    no_reasoning: Once,
}

/// A prompt and settings that have been checked.
pub(crate) struct Request {
    pub ids: Vec<u32>,
    /// How many of the ids the next turn's prompt will begin with, if a snapshot is worth taking.
    lasting: Option<usize>,
    parser: ReplyParser,
    sampler: Sampler,
    max_tokens: usize,
}

impl Text {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        Ok(Self {
            tokenizer: Tokenizer::load(checkpoint).map_err(Error::model)?,
            format: ChatFormat::load(checkpoint).map_err(Arc::new),
            defaults: SamplingDefaults::load(checkpoint).map_err(Error::model)?,
            no_reasoning: Once::new(),
        })
    }

    pub fn raw(&self, prompt: &str, generation: &Generation) -> Result<Request, Error> {
        self.request(self.tokenizer.encode(prompt).map_err(Error::request)?, generation)
    }

    pub fn chat(&self, messages: &[Message], generation: &Generation) -> Result<Request, Error> {
        let format = self.format.as_ref().map_err(|error| Error::model(error.clone()))?;
        let options = ChatOptions { thinking: generation.thinking, ..ChatOptions::default() };
        let messages: Vec<_> = messages.iter().map(|message| message.0.clone()).collect();
        let prompt = format.prompt(&self.tokenizer, &messages, &options).map_err(Error::request)?;
        if generation.thinking == Some(true)
            && !prompt.in_reasoning
            && self.tokenizer.reasoning_tokens().is_none()
        {
            self.no_reasoning
                .call_once(|| log::warn!("thinking was asked for, but this model has no tokens for it"));
        }
        let parser = ReplyParser::new(&self.tokenizer, &prompt, None, &[], &[]);
        Ok(Request { lasting: Some(prompt.lasting), parser, ..self.request(prompt.ids, generation)? })
    }

    fn request(&self, ids: Vec<u32>, generation: &Generation) -> Result<Request, Error> {
        if ids.is_empty() {
            return Err(Error::request("the prompt is empty; give the model some text to continue"));
        }
        let (sampler, max_tokens) =
            (generation.sampler(&self.defaults)?, generation.max_tokens.unwrap_or(usize::MAX));
        Ok(Request { ids, lasting: None, parser: ReplyParser::plain(&[]), sampler, max_tokens })
    }
}

impl Request {
    /// For a reply that no other will follow.
    pub fn last(self) -> Self {
        Self { lasting: None, ..self }
    }
}

/// A model in memory.
///
/// When a prompt continues the previous one, only its new part is computed. The reply is the same
/// as that of a new session.
pub struct Session {
    pub(crate) engine: Engine,
    pub(crate) text: Text,
    /// The last prompt and its reply.
    latest: Option<Sequence>,
    /// A prefix of it, for a next prompt that spells the reply differently.
    snapshot: Option<Sequence>,
}

/// Keeps the last logits, and passes on a prefill's progress.
struct Step<'a, 'b> {
    logits: &'a mut Vec<f32>,
    /// With the shares of the prompt at which this run starts and ends.
    listener: Option<(Listener<'b>, f64, f64)>,
}

impl Observer for Step<'_, '_> {
    fn logits(&mut self, _: usize, row: &[f32]) -> ControlFlow<()> {
        row.clone_into(self.logits);
        ControlFlow::Continue(())
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        let Some((listener, from, to)) = &mut self.listener else { return ControlFlow::Continue(()) };
        listener(Piece::Prefill(*from + share * (*to - *from)))
    }
}

impl Session {
    pub(crate) fn new(engine: Engine, text: Text) -> Self {
        Self { engine, text, latest: None, snapshot: None }
    }

    /// Replies to a conversation. `listener` hears each piece as it comes, and may stop the reply.
    pub fn chat(
        &mut self,
        messages: &[Message],
        generation: &Generation,
        mut listener: impl FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply, Error> {
        self.reply(self.text.chat(messages, generation)?, &mut listener)
    }

    /// Continues a text, in which special tokens are recognised. No prompt format is applied.
    pub fn complete(
        &mut self,
        prompt: &str,
        generation: &Generation,
        mut listener: impl FnMut(Piece) -> ControlFlow<()>,
    ) -> Result<Reply, Error> {
        self.reply(self.text.raw(prompt, generation)?, &mut listener)
    }

    pub(crate) fn reply(&mut self, mut request: Request, listener: Listener) -> Result<Reply, Error> {
        self.engine.plan().admit(0, &request.ids).map_err(Error::engine)?;
        let started = Instant::now();
        let mut sequence = self.resume(&request.ids).map_err(Error::engine)?;
        let mut reply = Reply {
            text: String::new(),
            reasoning: String::new(),
            end: End::Stopped,
            prompt_tokens: request.ids.len(),
            reused_tokens: sequence.tokens().len(),
            reply_tokens: 0,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        };
        let prefilled = self.prefill(&mut sequence, &request, listener);
        reply.prefill_time = started.elapsed();
        match prefilled {
            Err(forebay_engine::Error::Stopped) => return Ok(reply),
            logits => self.decode(
                &mut sequence,
                logits.map_err(Error::engine)?,
                &mut request,
                &mut reply,
                listener,
            )?,
        }
        reply.decode_time = started.elapsed() - reply.prefill_time;
        self.latest = Some(sequence);
        Ok(reply)
    }

    /// The longest kept state that a prompt continues by at least one token.
    fn resume(&mut self, ids: &[u32]) -> Result<Sequence, forebay_engine::Error> {
        let continues = |kept: &Sequence| ids[..ids.len() - 1].starts_with(kept.tokens());
        self.snapshot.take_if(|snapshot| !continues(snapshot));
        match (self.latest.take().filter(continues), &self.snapshot) {
            (Some(latest), _) => Ok(latest),
            (None, Some(snapshot)) => self.engine.fork(snapshot),
            (None, None) => self.engine.start(),
        }
    }

    /// Reads the rest of the prompt, and returns the logits after it.
    fn prefill(
        &mut self,
        sequence: &mut Sequence,
        request: &Request,
        listener: Listener,
    ) -> Result<Vec<f32>, forebay_engine::Error> {
        let (ids, start, mut logits) = (&request.ids, sequence.tokens().len(), Vec::new());
        let mut read = |engine: &mut Engine, sequence: &mut Sequence, end: usize| {
            let from = sequence.tokens().len();
            let share = |position: usize| (position - start) as f64 / (ids.len() - start) as f64;
            let wanted = if end == ids.len() { Logits::Last } else { Logits::None };
            let mut step =
                Step { logits: &mut logits, listener: Some((&mut *listener, share(from), share(end))) };
            engine.run(&mut [Feed { sequence, tokens: &ids[from..end], logits: wanted }], &mut step)
        };
        if let Some(lasting) = request.lasting.filter(|&lasting| lasting > start) {
            read(&mut self.engine, sequence, lasting)?;
            self.snapshot = None;
            self.snapshot = Some(self.engine.fork(sequence)?);
        }
        read(&mut self.engine, sequence, ids.len())?;
        Ok(logits)
    }

    fn decode(
        &mut self,
        sequence: &mut Sequence,
        mut logits: Vec<f32>,
        request: &mut Request,
        reply: &mut Reply,
        listener: Listener,
    ) -> Result<(), Error> {
        let tokenizer = &self.text.tokenizer;
        let mut parts = Vec::new();
        let mut scratch = Scratch::default();
        let end = loop {
            if reply.reply_tokens == request.max_tokens {
                break End::MaxTokens;
            }
            let position = sequence.tokens().len();
            let token =
                request.sampler.sample(&logits, None, position, &mut scratch).map_err(Error::model)?;
            reply.reply_tokens += 1;
            if tokenizer.stop_ids().contains(&token) {
                break End::Finished;
            }
            request.parser.push(tokenizer, token, &mut parts);
            if tell(&mut parts, request.parser.in_reasoning(), reply, listener).is_break() {
                break End::Stopped;
            }
            if reply.reply_tokens < request.max_tokens {
                if sequence.tokens().len() == self.engine.plan().context {
                    break End::Context;
                }
                let feed = Feed { sequence, tokens: &[token], logits: Logits::Last };
                self.engine
                    .run(&mut [feed], &mut Step { logits: &mut logits, listener: None })
                    .map_err(Error::engine)?;
            }
        };
        request.parser.finish(&mut parts);
        // The reply is over, whatever the listener answers.
        let _ = tell(&mut parts, request.parser.in_reasoning(), reply, listener);
        reply.end = end;
        Ok(())
    }
}

/// Adds parts to the reply. The listener hears of every token, so that it can stop at any.
fn tell(parts: &mut Vec<Part>, reasoning: bool, reply: &mut Reply, listener: Listener) -> ControlFlow<()> {
    if parts.is_empty() {
        return listener(if reasoning { Piece::Reasoning("") } else { Piece::Text("") });
    }
    parts.drain(..).try_for_each(|part| match part {
        Part::Reasoning(text) => {
            reply.reasoning.push_str(&text);
            listener(Piece::Reasoning(&text))
        }
        Part::Text(text) => {
            reply.text.push_str(&text);
            listener(Piece::Text(&text))
        }
        Part::Call(_) | Part::Arguments(_) => unreachable!("the parser was given no format of calls"),
    })
}
