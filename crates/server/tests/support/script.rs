//! A queue whose "model" gives logits that spell scripted replies. The sampler, the grammars and the
//! parsers behind it are the real ones.

#![allow(dead_code, reason = "each test program uses its own part")]

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use forebay_checkpoint::Checkpoint;
use forebay_scheduler::{Cut, Figure, Job, Queue, Refusal, Writer};
use forebay_server::Model;
use forebay_text::{ChatFormat, SamplingDefaults, Tokenizer};
use serde::Deserialize;
use serde_json::Value;

/// The logit of the scripted token. All others are 0.
pub const LOGIT: f32 = 40.0;
const KEPT_PROMPTS: usize = 256;

/// The first rule that fits a prompt's text answers it. Without one, the reply is a fault.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    contains: String,
    ends_with: String,
    /// Text in which markers are their tokens, an id, or a list of those. Stop tokens follow it.
    reply: Spelling,
    /// Says the reply over and over instead of stopping.
    repeat: bool,
    /// Before the reply starts, as in a slow prefill.
    delay_ms: u64,
    token_delay_ms: u64,
    /// Fails with this message instead of stopping.
    fault: Option<String>,
    /// Refuses the job, as a full queue does.
    full: bool,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Spelling {
    Text(String),
    Id(u32),
    List(Vec<Spelling>),
}

impl Default for Spelling {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl Spelling {
    fn ids(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        match self {
            Self::Text(text) => {
                let bos = tokenizer.encode("").unwrap().len();
                tokenizer.encode(text).unwrap().split_off(bos)
            }
            Self::Id(id) => vec![*id],
            Self::List(parts) => parts.iter().flat_map(|part| part.ids(tokenizer)).collect(),
        }
    }
}

pub struct Scripted {
    pub tokenizer: Tokenizer,
    context: usize,
    rules: Mutex<Vec<Rule>>,
    prompts: Mutex<VecDeque<Arc<[u32]>>>,
    running: Arc<AtomicUsize>,
}

/// A checkpoint's tokenizer, template and defaults, and a queue that follows `rules`, a JSON list.
pub fn scripted(checkpoint: &Path, context: usize, rules: Value) -> (Model, Arc<Scripted>) {
    let checkpoint = Checkpoint::survey(checkpoint).unwrap();
    let load = || Tokenizer::load(&checkpoint).unwrap();
    let queue = Scripted {
        tokenizer: load(),
        context,
        rules: Mutex::default(),
        prompts: Mutex::default(),
        running: Arc::default(),
    };
    queue.follow(rules);
    let model = Model {
        name: "scripted".into(),
        tokenizer: load(),
        format: ChatFormat::load(&checkpoint),
        defaults: SamplingDefaults::load(&checkpoint).unwrap(),
        vocab: queue.tokenizer.vocab_size(),
        context,
    };
    (model, Arc::new(queue))
}

impl Scripted {
    /// Replaces the rules.
    pub fn follow(&self, rules: Value) {
        *self.rules.lock().unwrap() = serde_json::from_value(rules).unwrap();
    }

    /// The text of the latest prompts, oldest first.
    pub fn prompts(&self) -> Vec<String> {
        self.prompts.lock().unwrap().iter().map(|ids| self.tokenizer.decode(ids)).collect()
    }

    /// Replies that are neither over nor abandoned.
    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }

    /// What a perfect prefix cache would have of this prompt.
    fn remember(&self, prompt: &Arc<[u32]>) -> usize {
        let mut prompts = self.prompts.lock().unwrap();
        let shared = |earlier: &Arc<[u32]>| earlier.iter().zip(&**prompt).take_while(|(a, b)| a == b).count();
        let cached = prompts.iter().map(shared).max().unwrap_or(0).min(prompt.len() - 1);
        if prompts.len() == KEPT_PROMPTS {
            prompts.pop_front();
        }
        prompts.push_back(prompt.clone());
        cached
    }
}

impl Queue for Scripted {
    fn submit(&self, job: Job) -> Result<(), Refusal> {
        assert!((1..=self.context).contains(&job.prompt.len()) && job.lasting <= job.prompt.len());
        let text = self.tokenizer.decode(&job.prompt);
        let fits = |rule: &&Rule| text.contains(&rule.contains) && text.ends_with(&rule.ends_with);
        let rule = self.rules.lock().unwrap().iter().find(fits).cloned();
        let rule = rule.unwrap_or(Rule { fault: Some("no rule fits the prompt".into()), ..Rule::default() });
        if rule.full {
            return Err(Refusal::Full(self.running()));
        }
        let play = Arc::new(Play {
            reply: rule.reply.ids(&self.tokenizer),
            rule,
            stop: self.tokenizer.stop_ids()[0],
            vocab: self.tokenizer.vocab_size(),
            room: self.context - job.prompt.len(),
            cached: self.remember(&job.prompt),
        });
        for mut writer in job.writers {
            let (play, running) = (play.clone(), self.running.clone());
            running.fetch_add(1, Ordering::SeqCst);
            thread::spawn(move || {
                play.to(&mut *writer);
                drop(writer);
                running.fetch_sub(1, Ordering::SeqCst);
            });
        }
        Ok(())
    }

    fn figures(&self) -> Vec<Figure> {
        let value = self.running() as f64;
        vec![Figure { name: "replies_running", help: "Replies being written.", tier: None, value }]
    }
}

struct Play {
    rule: Rule,
    reply: Vec<u32>,
    stop: u32,
    vocab: usize,
    /// Positions that the prompt leaves.
    room: usize,
    cached: usize,
}

impl Play {
    fn to(&self, writer: &mut dyn Writer) {
        if !wait(writer, self.rule.delay_ms) {
            return;
        }
        writer.start(self.cached);
        let mut logits = vec![0.0; self.vocab];
        for step in 0..=self.room {
            let at = if self.rule.repeat { step % self.reply.len() } else { step };
            let token = match (self.reply.get(at), &self.rule.fault) {
                (None, Some(fault)) => return writer.cut(Cut::Fault(fault.clone())),
                (token, _) => *token.unwrap_or(&self.stop) as usize,
            };
            logits[token] = LOGIT;
            if !wait(writer, self.rule.token_delay_ms) || writer.next(&logits).is_none() {
                return;
            }
            logits[token] = 0.0;
        }
        writer.cut(Cut::Context);
    }
}

/// Whether the reply is still wanted after the delay.
fn wait(writer: &dyn Writer, milliseconds: u64) -> bool {
    let until = Instant::now() + Duration::from_millis(milliseconds);
    while !writer.is_abandoned() && Instant::now() < until {
        thread::sleep(until.saturating_duration_since(Instant::now()).min(Duration::from_millis(5)));
    }
    !writer.is_abandoned()
}
