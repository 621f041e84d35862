//! `--long`: facts planted in a long conversation, and then asked for one by one.

use std::num::NonZeroUsize;

use forebay_engine::{Engine, Feed, Logits, Sequence};
use forebay_program::{Op, Program, Source};
use forebay_text::{ChatFormat, ChatOptions, Message, Prompt, Role, Tokenizer};
use serde_json::json;

use super::estimate::{Forecast, entries};
use super::lab::{Lab, Stop};
use super::row::{Row, Status};
use super::setup::Setup;
use super::trace::top;
use crate::model::Workload;
use crate::{Options, Plan};

pub const NAME: &str = "recall";

/// Doors and their codes, which are evenly spread over the conversation.
const FACTS: [(&str, &str); 5] =
    [("amber", "48213"), ("violet", "70592"), ("copper", "31867"), ("silver", "92645"), ("crimson", "56078")];

/// Enough for a sentence around the code.
const REPLY: usize = 32;

/// Sentences in a turn.
const TURN: usize = 16;

/// About what a question and its reply take.
const ASKED: [usize; 2] = [24, 12];

/// The same for the same index, and without numbers.
fn filler(index: usize) -> String {
    let mut random = fastrand::Rng::with_seed(index as u64);
    let mut any =
        |words: &'static str| random.choice(words.split(',').collect::<Vec<_>>()).unwrap_or_default();
    format!(
        "{} the {} {} the {} {}.",
        any("On Monday,At dawn,After lunch,Last spring,Before the storm,That evening,In the autumn,Later on"),
        any("miller,carpenter,engineer,baker,surveyor,apprentice,ferryman,gardener,teacher,blacksmith"),
        any("inspected,painted,repaired,measured,cleaned,sketched,moved,borrowed,sold,admired"),
        any("wheel,ladder,cart,fence,boat,lantern,barrel,bench,pump,roof,bridge,scales"),
        any(
            "by the river,near the orchard,behind the barn,at the market,on the hill,beside the pond,in the yard"
        ),
    )
}

/// The facts among some sentences, and then the question for one of them.
fn conversation(sentences: usize, fact: usize) -> Vec<Message> {
    let mut all: Vec<_> = (0..sentences).map(filler).collect();
    for (index, (door, code)) in FACTS.iter().enumerate().rev() {
        let at = sentences * (2 * index + 1) / (2 * FACTS.len());
        all.insert(at, format!("Remember that the code of the {door} door is {code}."));
    }
    let turns =
        all.chunks(TURN).flat_map(|it| [(Role::User, it.join(" ")), (Role::Assistant, "Noted.".into())]);
    let question = format!("What is the code of the {} door? Answer with the number.", FACTS[fact].0);
    turns.chain([(Role::User, question)]).map(|(role, text)| Message::new(role, text)).collect()
}

/// The layers that choose what they attend to, and the fewest positions that one of them can see.
fn sparse_sight(program: &Program, positions: usize) -> Option<(usize, usize)> {
    let sights = program.nodes.iter().filter_map(|node| {
        let Op::Attend(attend) = &node.op else { return None };
        attend.sources.iter().find(|source| matches!(source, Source::Log { selection: Some(_), .. }))?;
        let stride = |source: &Source| match source {
            Source::Log { keys, .. } => program.logs[keys.0].stride,
            Source::Window(_) => 1,
        };
        let seen = attend.sources.iter().map(|source| entries(program, source, positions) * stride(source));
        Some(seen.sum::<usize>().min(positions))
    });
    Some((sights.clone().count(), sights.min()?))
}

pub struct Recall {
    options: Options,
    length: usize,
}

struct Examiner<'a, 'b> {
    lab: &'a mut Lab<'b>,
    tokenizer: Tokenizer,
    format: ChatFormat,
}

impl Recall {
    pub fn new(options: Options, length: usize) -> Self {
        Self { options, length }
    }

    fn plan(&self, lab: &Lab) -> Result<Plan, Stop> {
        if let Some(context) = self.options.context.filter(|context| context.get() < self.length) {
            return Err(Stop::Unable(format!("--long {} is more than --context {context}", self.length)));
        }
        let options = Options { context: NonZeroUsize::new(self.length), ..self.options.clone() };
        let program = lab.model.program(&options)?;
        #[cfg(test)]
        let program = super::tests::faults::plant(program, &options);
        Ok(lab.model.plan_program(program, &options, Workload::Text)?)
    }

    /// The forecast, which is 0 if there is no plan.
    pub fn seconds(&self, lab: &Lab) -> f64 {
        let Ok(plan) = self.plan(lab) else { return 0.0 };
        let forecast = Forecast { program: &plan.plan.program, setup: &Setup::of(&plan) };
        let asking = forecast.run(ASKED[0], self.length) + ASKED[1] as f64 * forecast.run(1, self.length);
        forecast.load() + forecast.run(self.length, self.length / 2) + FACTS.len() as f64 * asking
    }

    pub fn run(&self, lab: &mut Lab) -> Result<Row, Stop> {
        let (plan, checkpoint) = (self.plan(lab)?, &lab.model.checkpoint);
        let (program, setup) = (plan.plan.program.clone(), Setup::of(&plan));
        let forecast = Forecast { program: &program, setup: &setup };
        let (tokenizer, format) = (Tokenizer::load(checkpoint), ChatFormat::load(checkpoint));
        let mut examiner =
            Examiner { tokenizer: tokenizer.map_err(unable)?, format: format.map_err(unable)?, lab };
        let sentences = examiner.fill(self.length)?;
        let Prompt { ids, .. } = examiner.prompt(sentences, 0)?;
        let mut engine = examiner.lab.load(plan)?;
        let replies = examiner.ask(&mut engine, &forecast, sentences)?;

        let recalled =
            |replies: &[String]| FACTS.iter().zip(replies).map(|(it, reply)| reply.contains(it.1)).collect();
        let (found, length): (Vec<_>, _) = (recalled(&replies), ids.len());
        let count = found.iter().filter(|&&it| it).count();
        let (status, verdict) = match count {
            1.. => (Status::Pass, ""),
            0 if recalled(&examiner.ask(&mut engine, &forecast, 0)?).contains(&true) => {
                (Status::Fail, ", though the model recalls them from a short conversation")
            }
            0 => (Status::Skip, ", but the model cannot recall them from a short conversation either"),
        };
        let mut lines = vec![format!("{count} of {} facts in {length} tokens{verdict}", FACTS.len())];
        let mut facts = Vec::new();
        for (((_, code), found), reply) in FACTS.iter().zip(found).zip(replies) {
            let position = examiner.position(&ids, code);
            let depth = position as f64 / length as f64;
            let outcome = if found { "recalled".into() } else { format!("lost: {:?}", reply.trim()) };
            lines.push(format!("at {:2.0}%, token {position}: {outcome}", depth * 100.0));
            facts.push(json!({ "depth": depth, "position": position, "recalled": found, "reply": reply }));
        }
        let (layers, visible) = sparse_sight(&program, length).unwrap_or((0, length));
        lines.push(match visible < length {
            true => format!(
                "sparse attention, in {layers} of {} layers, could see {visible} tokens ({:.1}%); \
                 --index-topk widens it",
                program.layers.len(),
                100.0 * visible as f64 / length as f64
            ),
            false => "attention could see every token".into(),
        });
        let figures =
            json!({ "tokens": length, "facts": facts, "sparse_layers": layers, "visible_tokens": visible });
        Ok(Row { figures, ..Row::new(NAME, status, lines.join("\n")) })
    }
}

fn unable(error: forebay_text::Error) -> Stop {
    Stop::Unable(error.to_string())
}

impl Examiner<'_, '_> {
    fn prompt(&self, sentences: usize, fact: usize) -> Result<Prompt, Stop> {
        let options = ChatOptions { thinking: Some(false), ..ChatOptions::default() };
        self.format.prompt(&self.tokenizer, &conversation(sentences, fact), &options).map_err(unable)
    }

    /// The most sentences that leave room for any question and its reply.
    fn fill(&self, length: usize) -> Result<usize, Stop> {
        let slack = REPLY + FACTS.iter().map(|(door, _)| door.len()).max().unwrap_or(0);
        let needed = |sentences| self.prompt(sentences, 0).map(|prompt| prompt.ids.len() + slack);
        if let least = needed(0)?
            && least > length
        {
            return Err(Stop::Unable(format!("the facts alone need --long {least}")));
        }
        // No sentence has fewer than eight words.
        let (mut fits, mut over) = (0, length / 8);
        while fits + 1 < over {
            let middle = fits.midpoint(over);
            if needed(middle)? <= length { fits = middle } else { over = middle }
        }
        Ok(fits)
    }

    /// Of the token in which a text begins.
    fn position(&self, ids: &[u32], text: &str) -> usize {
        let mut left = self.tokenizer.decode(ids).find(text).unwrap_or(0);
        let before =
            |&&id: &&u32| left.checked_sub(self.tokenizer.bytes(id).len()).map(|it| left = it).is_some();
        ids.iter().take_while(before).count()
    }

    /// The greedy reply to each question. All are asked of forks of one conversation.
    fn ask(
        &mut self,
        engine: &mut Engine,
        forecast: &Forecast,
        sentences: usize,
    ) -> Result<Vec<String>, Stop> {
        let prompts = (0..FACTS.len()).map(|fact| self.prompt(sentences, fact).map(|prompt| prompt.ids));
        let prompts = prompts.collect::<Result<Vec<_>, _>>()?;
        let shared =
            prompts.iter().map(|ids| forebay_prefix::common_len(ids, &prompts[0])).min().unwrap_or(0);
        let mut next = |engine: &mut Engine, sequence: &mut Sequence, tokens: &[u32]| {
            let (seconds, mut best) =
                (forecast.run(tokens.len(), sequence.tokens().len() + tokens.len() / 2), 0);
            let feeds = &mut [Feed { sequence, tokens, logits: Logits::Last }];
            self.lab.feed(engine, feeds, seconds, |_, row| best = top(row) as u32).map(|()| best)
        };
        let (mut history, mut replies) = (engine.start()?, Vec::new());
        next(engine, &mut history, &prompts[0][..shared])?;
        for (ids, (_, code)) in prompts.iter().zip(FACTS) {
            let (mut sequence, mut reply) = (engine.fork(&history)?, Vec::new());
            while reply.len() < REPLY && !self.tokenizer.decode(&reply).contains(code) {
                let token =
                    next(engine, &mut sequence, reply.last().map_or(&ids[shared..], std::slice::from_ref))?;
                if self.tokenizer.stop_ids().contains(&token) {
                    break;
                }
                reply.push(token);
            }
            replies.push(self.tokenizer.decode(&reply));
        }
        Ok(replies)
    }
}
