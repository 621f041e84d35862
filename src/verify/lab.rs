//! Runs trials through the production executor, with one engine loaded at a time.

use std::cell::OnceCell;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use bytesize::ByteSize;
use forebay_device::StateLayout;
use forebay_engine::{Engine, Feed, Logits, Observer, Sequence};
use forebay_prefix::{Folder, Occasion, Prefixes};
use forebay_program::{Program, Value};

use super::Audience;
use super::estimate::{Clock, Forecast};
use super::script::{SUBJECT, Script, Step};
use super::setup::{Gpu, Setup, for_first_layers};
use super::trace::Trace;
use crate::backend::Unusable;
use crate::model::Workload;
use crate::{Error, Model, Options, Plan};

/// Why a run did not end.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop {
    /// It lacks memory or the like, which is no fault.
    #[error("{0}")]
    Unable(String),
    #[error("the logits at position {0} are not finite")]
    NotFinite(usize),
    #[error("{0}")]
    Fault(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<&forebay_engine::Error> for Stop {
    fn from(error: &forebay_engine::Error) -> Self {
        use forebay_device::Error::{Allocation, OutOfVram, Thread};
        use forebay_engine::Error::{Device, NotFinite, Stopped};
        match error {
            Stopped => Self::Interrupted,
            NotFinite(position) => Self::NotFinite(*position),
            Device(Allocation { .. } | OutOfVram { .. } | Thread(_)) => Self::Unable(error.to_string()),
            _ => Self::Fault(error.to_string()),
        }
    }
}

impl From<forebay_engine::Error> for Stop {
    fn from(error: forebay_engine::Error) -> Self {
        (&error).into()
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match &error {
            Error::DoesNotFit(refusal) => {
                let [needed, budget] = [refusal.needed, refusal.budget].map(|it| ByteSize(it as u64));
                let remedy = refusal.remedies.first().map(|it| format!("; it would with {it}"));
                Self::Unable(format!("{needed} does not fit in {budget}{}", remedy.unwrap_or_default()))
            }
            // A device that cannot be opened now could be when the checks were planned.
            Error::Request(cause) if !cause.is::<Unusable>() => Self::Unable(cause.to_string()),
            Error::Run(cause) if let Some(cause) = cause.downcast_ref::<forebay_engine::Error>() => {
                cause.into()
            }
            _ => Self::Fault(error.to_string()),
        }
    }
}

/// One way to compute the subject's logits.
pub struct Trial {
    pub options: Options,
    pub script: Script,
    /// Several checks may share a trial, which then runs once.
    pub outcome: OnceCell<Result<Trace, Stop>>,
}

/// Some values from the start of the program, to be shown in place of the logits.
pub struct Probe {
    pub nodes: Range<usize>,
    pub values: Vec<Value>,
}

pub struct Lab<'a> {
    pub model: &'a Model,
    pub program: Program,
    /// The subject's.
    pub tokens: Vec<u32>,
    /// RAM that stays in use from run to run.
    pub reserved: usize,
    pub gpus: Vec<Gpu>,
    pub clock: Clock,
    pub audience: &'a mut dyn Audience,
}

/// Hands on rows of logits, and tells the audience how far a piece of work is.
struct Watcher<'a, F> {
    clock: &'a Clock,
    audience: &'a mut dyn Audience,
    seconds: f64,
    rows: F,
}

impl<F: FnMut(usize, &[f32])> Observer for Watcher<'_, F> {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        (self.rows)(feed, row);
        ControlFlow::Continue(())
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        let (share, left) = self.clock.outlook(share * self.seconds);
        self.audience.progress(share, left)
    }
}

fn step_seconds(forecast: &Forecast, step: &Step) -> f64 {
    let middle = step.iter().map(|piece| piece.positions.start.midpoint(piece.positions.end)).max();
    forecast.run(step.iter().map(|piece| piece.positions.len()).sum(), middle.unwrap_or(0))
}

impl Lab<'_> {
    /// Plans with room for all that is kept between runs, and for drivers that the plan does not know of.
    pub fn plan(&self, options: &Options, sequences: usize, probe: Option<&Probe>) -> Result<Plan, Error> {
        let program = match probe {
            Some(probe) => self.program.part(probe.nodes.clone(), &probe.values).program,
            None => self.model.program(options)?,
        };
        let options = &for_first_layers(options, program.layers.len());
        #[cfg(test)]
        let program = super::tests::faults::plant(program, options);
        let traces = probe.map_or(0, |probe| 2 * Trace::bytes(&self.widths(Some(probe)), self.tokens.len()));
        let reserved = self.reserved + traces + self.idle_drivers(options);
        self.model.plan_program(program, options, Workload::Trial { sequences, reserved })
    }

    fn idle_drivers(&self, options: &Options) -> usize {
        self.gpus.iter().filter(|gpu| !gpu.is_used_by(options)).map(|gpu| gpu.driver_bytes).sum()
    }

    fn widths(&self, probe: Option<&Probe>) -> Vec<usize> {
        let values = probe.map_or(std::slice::from_ref(&self.program.logits), |probe| &probe.values);
        values.iter().map(|&value| self.program.width(value)).collect()
    }

    /// The forecast of a trial, which is 0 if it has no plan.
    pub fn seconds(&self, trial: &Trial, probe: Option<&Probe>) -> f64 {
        let Ok(plan) = self.plan(&trial.options, trial.script.sequences, probe) else { return 0.0 };
        let forecast = Forecast { program: &plan.plan.program, setup: &Setup::of(&plan) };
        let steps = |steps: &Vec<Step>| steps.iter().map(|step| step_seconds(&forecast, step)).sum::<f64>();
        trial.script.loads.iter().map(|it| forecast.load() + steps(it)).sum()
    }

    pub fn load(&mut self, plan: Plan) -> Result<Engine, Stop> {
        let seconds = Forecast { program: &plan.plan.program, setup: &Setup::of(&plan) }.load();
        let mut watcher = self.watcher(seconds, |_, _: &[f32]| {});
        // A load cannot be stopped. The first step after it asks again.
        let engine = plan.load(&mut |share| _ = watcher.progress(share));
        self.clock.done += seconds;
        Ok(engine?)
    }

    fn watcher<F>(&mut self, seconds: f64, rows: F) -> Watcher<'_, F> {
        Watcher { clock: &self.clock, audience: self.audience, seconds, rows }
    }

    /// Runs feeds whose forecast is `seconds`.
    pub fn feed(
        &mut self,
        engine: &mut Engine,
        feeds: &mut [Feed],
        seconds: f64,
        rows: impl FnMut(usize, &[f32]),
    ) -> Result<(), Stop> {
        let result = engine.run(feeds, &mut self.watcher(seconds, rows));
        self.clock.done += seconds;
        Ok(result?)
    }

    /// A trial's logits, from its first run.
    pub fn outcome<'t>(&mut self, trial: &'t Trial) -> Result<&'t Trace, Stop> {
        trial.outcome.get_or_init(|| self.run(trial, None)).as_ref().map_err(Stop::clone)
    }

    pub fn run(&mut self, trial: &Trial, probe: Option<&Probe>) -> Result<Trace, Stop> {
        let (Trial { options, script, .. }, count) = (trial, self.tokens.len());
        let mut options = options.clone();
        if probe.is_some() {
            // The planner would shorten the steps to make room for the values.
            options.chunk = Setup::of(&self.plan(&options, script.sequences, None)?).chunk.try_into().ok();
        }
        let mut trace = Trace::new(&self.widths(probe), count).map_err(forebay_engine::Error::from)?;
        // A neighbour reads the same text from elsewhere.
        let text = |index| [&self.tokens[index * count / 3..], &self.tokens[..index * count / 3]].concat();
        let texts: Vec<_> = (0..script.sequences).map(text).collect();
        let unkept = |cause| Stop::Unable(format!("cannot make a temporary folder for the state: {cause}"));
        let folder = (script.loads.len() > 1).then(tempfile::tempdir).transpose().map_err(unkept)?;

        for (index, steps) in script.loads.iter().enumerate() {
            let plan = self.plan(&options, script.sequences, probe)?;
            let (program, setup) = (plan.plan.program.clone(), Setup::of(&plan));
            let mut engine = self.load(plan)?;
            let mut keeper = folder.as_ref().map(|it| Keeper::new(&engine, it.path())).transpose()?;
            let mut sequences = match &mut keeper {
                Some(keeper) if index > 0 => {
                    vec![keeper.resume(&mut engine, &texts[SUBJECT][..=steps[0][0].positions.start])?]
                }
                _ => texts.iter().map(|_| engine.start()).collect::<Result<_, _>>()?,
            };
            for step in steps {
                let mut idle: Vec<_> = sequences.iter_mut().map(Some).collect();
                let feeds = step.iter().map(|piece| Feed {
                    sequence: idle[piece.sequence].take().expect("a sequence is in a step once"),
                    tokens: &texts[piece.sequence][piece.positions.clone()],
                    logits: if probe.is_some() { Logits::All } else { piece.logits },
                });
                let mut feeds: Vec<_> = feeds.collect();
                let own =
                    step.iter().position(|piece| piece.sequence == SUBJECT).expect("it is in each step");
                let Range { start, end } = step[own].positions;
                let mut position = if feeds[own].logits == Logits::All { start } else { end - 1 };
                let seconds = step_seconds(&Forecast { program: &program, setup: &setup }, step);
                self.feed(&mut engine, &mut feeds, seconds, |feed, row| {
                    if feed == own {
                        trace.record(position, row);
                        position += 1;
                    }
                })?;
            }
            if let Some(keeper) = keeper.as_mut().filter(|_| index + 1 < script.loads.len()) {
                keeper.save(&mut engine, &sequences[SUBJECT])?;
            }
        }
        Ok(trace)
    }
}

/// The server's prefix cache with no RAM, so that all state passes through its files.
struct Keeper(Prefixes);

impl Keeper {
    fn new(engine: &Engine, path: &Path) -> Result<Self, Stop> {
        let folder = Folder::open(path, u64::MAX / 2).map_err(|error| Stop::Unable(error.to_string()))?;
        let (layout, folder) = (
            StateLayout::new(engine.program(), engine.plan().settings.precision),
            (folder, engine.fingerprint()?),
        );
        Ok(Self(Prefixes::new(engine.pool().clone(), layout, engine.plan().context, 0, Some(folder))))
    }

    fn save(&mut self, engine: &mut Engine, sequence: &Sequence) -> Result<(), forebay_engine::Error> {
        self.0.save(engine.device(), sequence, Occasion::Prompt)?;
        self.0.flush(engine.device(), Occasion::Prompt, &|| true)?;
        Ok(())
    }

    /// A sequence that has read all but the last of the tokens.
    fn resume(&mut self, engine: &mut Engine, tokens: &[u32]) -> Result<Sequence, Stop> {
        let resumed = self.0.resume(engine.device(), tokens, 0).map_err(forebay_engine::Error::from)?;
        let sequence = resumed.map(|it| it.sequence).filter(|it| it.tokens().len() + 1 == tokens.len());
        let folder = std::env::temp_dir();
        sequence.ok_or_else(|| Stop::Unable(format!("the state could not be kept in {}", folder.display())))
    }
}
