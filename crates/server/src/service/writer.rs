//! Writes one reply: chooses each token, and reports what it adds.

use std::mem::take;
use std::sync::Arc;

use forebay_grammar::{Dormant, Guide};
use forebay_sampling::{Logprobs, Sampler};
use forebay_scheduler::{Cut, Refusal};
use forebay_text::{Part, ReplyParser};

use super::pool::{self, Claim};
use super::replies::Mailbox;
use super::{Shared, lock, refusal};
use crate::request::{Event, Failure, Finish, Logprob, TokenLogprobs};

/// What the replies to one request have in common.
pub struct Order {
    pub shared: Arc<Shared>,
    pub mailbox: Arc<Mailbox>,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    /// Each reply compiles its own when it starts, so that those that wait take little memory.
    pub guide: Option<Arc<Dormant>>,
    pub ignore_eos: bool,
    pub logprobs: Option<usize>,
    /// For what the grammar's source, the samplers and the parsers keep of the request.
    pub _claim: Claim,
}

pub struct Writer {
    order: Arc<Order>,
    choice: usize,
    sampler: Sampler,
    guide: Option<(Guide, Claim)>,
    parser: ReplyParser,
    tokens: usize,
    reasoning_tokens: usize,
    over: bool,
    parts: Vec<Part>,
    events: Vec<Event>,
}

enum Step {
    Token(u32),
    End(Finish),
}

impl Writer {
    pub fn new(order: Arc<Order>, choice: usize, sampler: Sampler, parser: ReplyParser) -> Self {
        Self {
            order,
            choice,
            sampler,
            guide: None,
            parser,
            tokens: 0,
            reasoning_tokens: 0,
            over: false,
            parts: Vec::new(),
            events: Vec::new(),
        }
    }

    fn step(&mut self, logits: &[f32]) -> Result<Step, Failure> {
        if self.order.max_tokens == 0 {
            return Ok(Step::End(Finish::Length));
        }
        if let Some(dormant) = self.order.guide.as_ref().filter(|_| self.guide.is_none()).cloned() {
            let Shared { worker, pool, .. } = &*self.order.shared;
            let guide = worker.run_next(move || dormant.wake().map_err(refusal))?;
            self.guide = Some((guide, pool.claim_for_grammar()));
        }
        let token = self.choose(logits)?;
        self.tokens += 1;

        let tokenizer = &self.order.shared.model.tokenizer;
        let was_reasoning = self.parser.in_reasoning();
        if !tokenizer.stop_ids().contains(&token) {
            self.parser.push(tokenizer, token, &mut self.parts);
            if let Some((guide, claim)) = &mut self.guide {
                guide.push(tokenizer, token).map_err(refusal)?;
                let bytes = guide.bytes();
                if bytes > pool::GRAMMAR_ALLOWANCE + pool::SIZE {
                    let reason = "it has outgrown its memory, as a long string with a `maxLength` does";
                    return Err(refusal(forebay_grammar::Error::Reply(reason.into())));
                }
                if !claim.resize(bytes) {
                    return Err(Failure::Crowded);
                }
            }
        } else if !self.order.ignore_eos {
            return Ok(Step::End(Finish::Stop));
        }
        self.reasoning_tokens += usize::from(was_reasoning || self.parser.in_reasoning());

        Ok(match self.parser.stopped() {
            Some(stop) => Step::End(Finish::StopString(stop.into())),
            None if self.tokens == self.order.max_tokens => Step::End(Finish::Length),
            None => Step::Token(token),
        })
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32, Failure> {
        let Order { shared, prompt_tokens, logprobs, .. } = &*self.order;
        let mask = self.guide.as_mut().map_or(Ok(None), |(guide, _)| guide.mask()).map_err(refusal)?;
        let fault = |error: forebay_sampling::Error| Failure::Internal(error.to_string());
        let scratch = &mut *lock(&shared.scratch);
        let token = self.sampler.sample(logits, mask, prompt_tokens + self.tokens, scratch).map_err(fault)?;
        if let Some(top) = *logprobs {
            let Logprobs { chosen, top } = Logprobs::of(logits, token, top, scratch).map_err(fault)?;
            let spell = |(id, logprob)| Logprob { bytes: shared.model.tokenizer.bytes(id).into(), logprob };
            let (chosen, top) = (spell((token, chosen)), top.into_iter().map(spell).collect());
            self.events.push(Event::Token(TokenLogprobs { chosen, top }));
        }
        Ok(token)
    }

    fn gather_parts(&mut self) {
        for part in self.parts.drain(..) {
            self.events.push(match part {
                Part::Reasoning(text) => Event::Reasoning(text),
                Part::Text(text) => Event::Text(text),
                Part::Call(name) => Event::Call(name),
                Part::Arguments(text) => Event::Arguments(text),
            });
        }
    }

    fn post(&mut self) {
        if !self.events.is_empty() {
            self.order.mailbox.post(self.choice, self.events.drain(..));
        }
    }

    fn end(&mut self, finish: Finish) {
        match finish {
            Finish::Length => self.parser.cut_short(&mut self.parts),
            _ => self.parser.finish(&mut self.parts),
        }
        self.gather_parts();
        // What the parser held back may complete a stop string.
        let finish = match (self.parser.stopped(), finish) {
            (Some(stop), _) => Finish::StopString(stop.into()),
            (None, Finish::Stop) if self.parser.calls() > 0 && self.parser.calls_are_whole() => Finish::Calls,
            (None, finish) => finish,
        };
        self.close(Event::End { finish, tokens: self.tokens, reasoning_tokens: self.reasoning_tokens });
    }

    fn close(&mut self, last: Event) {
        if !std::mem::replace(&mut self.over, true) {
            self.order.mailbox.post(self.choice, take(&mut self.events).into_iter().chain([last]));
        }
    }
}

impl forebay_scheduler::Writer for Writer {
    fn start(&mut self, cached: usize) {
        self.order.mailbox.post(self.choice, [Event::Start { cached }]);
    }

    fn next(&mut self, logits: &[f32]) -> Option<u32> {
        match self.step(logits) {
            Ok(Step::Token(token)) => {
                self.gather_parts();
                self.post();
                return Some(token);
            }
            Ok(Step::End(finish)) => self.end(finish),
            Err(failure) => self.close(Event::Failed(failure)),
        }
        None
    }

    fn is_abandoned(&self) -> bool {
        self.order.mailbox.is_abandoned()
    }

    fn cut(&mut self, cut: Cut) {
        match cut {
            Cut::Context | Cut::Held => self.end(Finish::Length),
            Cut::Fault(message) => self.close(Event::Failed(Failure::Internal(message))),
            Cut::Stopping => self.close(Event::Failed(Failure::Busy(Refusal::Stopping))),
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let message = "the engine dropped this reply; the server's log has the cause";
        self.close(Event::Failed(Failure::Internal(message.into())));
    }
}
