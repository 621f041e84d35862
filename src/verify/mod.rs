//! Checks the engine's promises on a user's model and devices. See `docs/verify.md`.

mod checks;
mod estimate;
mod lab;
mod locate;
mod recall;
mod row;
mod script;
mod setup;
#[cfg(test)]
pub mod tests;
mod trace;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use checks::Check;
use estimate::Clock;
pub use estimate::roughly;
use forebay_program::{Op, Program};
use forebay_text::Tokenizer;
use lab::{Lab, Stop};
use recall::Recall;
pub use row::{Interrupted, Row, Status};
use serde::Serialize;
use setup::Setup;
use trace::Trace;

use crate::options::bytes;
use crate::{Error, Model, Options};

/// The prompt ends at 252, so that decode fills a page and a group of 128, and outgrows its first recording.
pub const DEFAULT_TOKENS: u16 = 264;

/// The fewest that every script has room for.
pub const LEAST_TOKENS: u16 = 16;

/// Follows a verification, and may stop it.
pub trait Audience {
    fn progress(&mut self, share: f64, left: Duration) -> ControlFlow<()>;
    fn note(&mut self, note: &str);
    fn row(&mut self, row: Row);
}

/// What is verified. It is all that a report of a fault needs, and names no path.
#[derive(Serialize)]
pub struct Subject {
    pub version: &'static str,
    pub architecture: String,
    pub layers: usize,
    pub formats: Vec<&'static str>,
    pub precision: String,
    /// The processor with its kernels, and each GPU with its model. None if the model does not fit.
    pub devices: Vec<String>,
    pub tokens: usize,
    pub estimated_seconds: f64,
}

pub struct Verification<'a> {
    pub subject: Subject,
    lab: Lab<'a>,
    checks: Vec<Check>,
    recall: Option<Recall>,
}

/// The shortest context whose program has every indexer that a longer one would.
fn indexed_context(program: &Program) -> usize {
    let needs = program.nodes.iter().map(|node| match node.op {
        Op::Select(select) => (select.count + 1) * program.logs[select.keys.0].stride,
        _ => 0,
    });
    needs.max().unwrap_or(0)
}

fn formats(program: &Program) -> Vec<&'static str> {
    let experts = program.banks.iter().flat_map(|bank| &bank.experts).flat_map(|expert| expert.matrices());
    let names = program.weights.iter().chain(experts).map(|matrix| matrix.format.name());
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// Prose, since a real model's odds are only telling on real text.
fn text(lab: &mut Lab) -> Vec<u32> {
    let (vocab, count) = (lab.program.vocab as u32, lab.tokens.len());
    let ids = Tokenizer::load(&lab.model.checkpoint).and_then(|it| it.encode(include_str!("page.txt")));
    match ids {
        Ok(ids) if ids.len() > 1 => {
            ids.iter().chain(ids[1..].iter().cycle()).take(count).map(|id| id % vocab).collect()
        }
        other => {
            let cause = other.err().map(|cause| format!(": {cause}")).unwrap_or_default();
            lab.audience.note(&format!("using random tokens, since the tokenizer cannot be used{cause}"));
            let mut random = fastrand::Rng::with_seed(0);
            (0..count).map(|_| random.u32(..vocab)).collect()
        }
    }
}

impl<'a> Verification<'a> {
    /// Plans every check, and loads no weights. It fails only for a model or options that no command could use.
    pub fn new(
        model: &'a Model,
        options: &Options,
        tokens: usize,
        long: Option<NonZeroUsize>,
        audience: &'a mut dyn Audience,
    ) -> Result<Self, Error> {
        let unbounded = model.program(options)?;
        let (tokens, least) = (tokens.min(unbounded.max_context), LEAST_TOKENS.into());
        if tokens < least {
            return Err(Error::request(format!("the checks need a context of {least}; raise --context")));
        }
        let enough = indexed_context(&unbounded).clamp(tokens, unbounded.max_context);
        let context = options.context.or(NonZeroUsize::new(enough));
        drop(unbounded);
        let (asked, mut options) = (options.context, Options { context, ..options.clone() });
        let program = model.program(&options)?;
        let reserved =
            bytes(forebay_text::memory_bound(&model.checkpoint)) + 3 * Trace::bytes(&[program.vocab], tokens);
        let (gpus, clock) = (Vec::new(), Clock::new());
        let mut lab = Lab { model, program, tokens: vec![0; tokens], reserved, gpus, clock, audience };

        let setup = match Setup::choose(&mut lab, &mut options) {
            Err(refusal @ Error::DoesNotFit(_)) => Err(Stop::from(refusal)),
            other => Ok(other?),
        };
        if setup.is_ok() {
            lab.tokens = text(&mut lab);
        }
        let mut checks = checks::all(&options, setup.as_ref(), tokens);
        checks.iter_mut().for_each(|check| check.plan(&lab));
        let mut trials: Vec<_> = checks.iter().flat_map(Check::trials).collect();
        trials.sort_by_key(|trial| Rc::as_ptr(trial));
        trials.dedup_by_key(|trial| Rc::as_ptr(trial));
        let recall = long.map(|long| Recall::new(Options { context: asked, ..options.clone() }, long.get()));
        let seconds = trials.iter().map(|trial| lab.seconds(trial, None));
        lab.clock.expected = seconds.chain(recall.iter().map(|recall| recall.seconds(&lab))).sum();

        let processor = format!("cpu ({})", forebay_cpu::Isa::best().name());
        let gpus = lab.gpus.iter().map(|gpu| format!("{} ({})", gpu.device, gpu.model));
        let subject = Subject {
            version: env!("CARGO_PKG_VERSION"),
            architecture: lab.program.architecture.clone(),
            layers: lab.program.layers.len(),
            formats: formats(&lab.program),
            precision: format!("{:?}", options.precision).to_lowercase(),
            devices: gpus.chain(setup.is_ok().then_some(processor)).collect(),
            tokens,
            // An empty sum is -0.0.
            estimated_seconds: lab.clock.expected.abs(),
        };
        Ok(Self { subject, lab, checks, recall })
    }

    /// Runs the checks, and tells the audience of each row.
    pub fn run(&mut self) -> Result<(), Interrupted> {
        let lab = &mut self.lab;
        lab.clock.start();
        for check in self.checks.drain(..) {
            let row = check.run(lab)?;
            lab.audience.row(row);
        }
        if let Some(recall) = &self.recall {
            let row = recall.run(lab).or_else(|stop| Row::stopped(recall::NAME, &stop))?;
            lab.audience.row(row);
        }
        Ok(())
    }
}
