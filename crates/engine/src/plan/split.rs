//! The plan of a whole model: one for the layers of each device, and what those have in common.

use std::sync::Arc;

use forebay_device::StateSize;
use forebay_experts::Access;
use forebay_program::Program;

use super::purse::Purse;
use super::report::size;
use super::{Card, Error, Plan, Portion, Seat, Settings};

/// A step of prefill moves nearly every expert that is not at hand. It takes a row for each this many bytes.
const MOVED_BYTES_A_ROW: usize = 16 << 20;

/// Fewer rows waste too much time on decoding weights.
const LEAST_ROWS: usize = 128;

/// Devices idle while the first and the last step of a run pass the others. This many for each make that a fifth.
const STEPS_A_LANE: usize = 4;

/// See [`Split::is_cramped`].
const DECENT_CONTEXT: usize = 8192;
const DECENT_CHUNK: usize = 256;

/// One device's layers, and their plan.
#[derive(Clone, Debug)]
pub struct StagePlan {
    /// The layers.
    pub portion: Arc<Portion>,
    /// Its budgets are its parts of the whole's.
    pub plan: Plan,
}

/// How a model will use its devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The whole model.
    pub program: Arc<Program>,
    /// In the order of their layers.
    pub stages: Vec<StagePlan>,
    /// How many different devices they are on.
    pub lanes: usize,
    /// The limit that the process stays under.
    pub budget: usize,
    /// Positions for each sequence.
    pub context: usize,
    /// The most rows in a step.
    pub chunk: usize,
    /// Sequences that run together.
    pub sequences: usize,
    /// The size of the state pools.
    pub state: StateSize,
    /// What was asked for.
    pub settings: Settings,
}

pub(super) fn flags<'a>(map: impl Iterator<Item = (&'a Portion, Option<&'a Card>)>) -> String {
    let words =
        map.map(|(portion, card)| (card.map_or("cpu", |it| &it.name), portion.layers.len().to_string()));
    let (names, counts): (Vec<_>, Vec<_>) = words.unzip();
    let split = if counts.len() > 1 { format!(" --split {}", counts.join(",")) } else { String::new() };
    format!("--device {}{split}", names.join(","))
}

fn mention_set_aside(mut error: Error, seats: &[Seat]) -> Error {
    let card = seats.iter().filter_map(|seat| seat.card.as_ref()).find(|card| card.aside > 0);
    if let (Error::DoesNotFit(refusal), Some(Card { name, aside, .. })) = (&mut error, card) {
        refusal.add_note(format!(
            "Firmware has set aside {} of RAM for {name}. The plan uses it first, and only for what is on that GPU. \
            The firmware's settings can give it back to the system.",
            size(*aside)
        ));
    }
    error
}

impl Split {
    /// Shares out the memory, or says what would make the model fit. The seats have all layers, in order.
    pub fn new(program: &Arc<Program>, seats: &[Seat], settings: Settings) -> Result<Self, Error> {
        let plans = match seats {
            [seat] => seat.plan(seat.own(settings)).map(|plan| vec![plan]),
            _ => Purse::new(program, seats, settings)?.plans(),
        };
        let plans = plans.map_err(|error| mention_set_aside(error, seats))?;
        let stages =
            seats.iter().zip(plans).map(|(seat, plan)| StagePlan { portion: seat.portion.clone(), plan });
        Ok(Self::of(program, stages.collect(), settings))
    }

    /// A model on one device.
    pub fn whole(program: &Arc<Program>, plan: Plan) -> Self {
        let (settings, layers) = (plan.settings, 0..program.layers.len());
        let portion = Portion::new(program, layers, settings.precision);
        Self::of(program, vec![StagePlan { portion, plan }], settings)
    }

    fn of(program: &Arc<Program>, stages: Vec<StagePlan>, settings: Settings) -> Self {
        let mut devices: Vec<_> = stages.iter().map(|it| it.plan.card().map(|card| &card.identity)).collect();
        devices.sort_unstable();
        devices.dedup();
        let Plan { context, chunk, sequences, state, .. } = stages[0].plan;
        let (lanes, budget) = (devices.len(), stages.iter().map(|stage| stage.plan.budget).sum());
        Self { program: program.clone(), stages, lanes, budget, context, chunk, sequences, state, settings }
    }

    /// Those of the stages.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.stages.iter().map(|stage| &stage.plan)
    }

    /// Experts in all caches in RAM.
    pub fn slots(&self) -> usize {
        self.plans().map(|plan| plan.slots).sum()
    }

    /// Experts on all accelerators.
    pub fn vram_slots(&self) -> usize {
        self.plans().map(Plan::vram_slots).sum()
    }

    /// As `--device` spells them.
    pub fn device_names(&self) -> String {
        self.plans().map(Plan::device_name).collect::<Vec<_>>().join(",")
    }

    /// The flags that give the same layers to the same devices.
    pub fn flags(&self) -> String {
        flags(self.stages.iter().map(|stage| (&*stage.portion, stage.plan.card())))
    }

    /// Whether want of memory has left it a context or a chunk that would be a hardship.
    pub fn is_cramped(&self) -> bool {
        let Self { settings, context, chunk, sequences, .. } = *self;
        let streams = !self.plans().all(Plan::is_resident);
        settings.context.is_none() && context < DECENT_CONTEXT.min(self.program.max_context)
            || settings.chunk.is_none() && streams && chunk < DECENT_CHUNK.min(context * sequences)
    }

    /// How to read the checkpoint.
    pub fn access(&self) -> Access {
        if self.plans().all(Plan::holds_all_experts) { Access::Cached } else { Access::Direct }
    }

    /// Rows of logits in a step.
    pub fn outputs(&self) -> usize {
        self.stages[self.stages.len() - 1].plan.outputs
    }

    /// The fewest rows that are worth a step of prefill.
    pub fn least_rows(&self) -> usize {
        // Reading experts from VRAM is much of a GPU's step, as reading them from disk is of a processor's.
        let moved = |plan: &Plan| plan.experts - if plan.vram.is_some() { 0 } else { plan.slots };
        let bytes: usize = self.plans().map(|plan| moved(plan) * plan.slot_bytes).sum();
        (bytes / MOVED_BYTES_A_ROW).max(LEAST_ROWS)
    }

    /// How many steps a run needs to keep all devices busy.
    pub fn steps_a_run(&self) -> usize {
        if self.lanes > 1 { STEPS_A_LANE * self.lanes } else { 1 }
    }

    /// The most rows in each step of a run of `total`.
    pub(crate) fn rows_a_step(&self, total: usize) -> usize {
        match self.settings.chunk {
            Some(_) => self.chunk,
            None => total.div_ceil((total / self.least_rows()).clamp(1, self.steps_a_run())).min(self.chunk),
        }
    }

    /// Checks tokens that are to follow `position` others.
    pub fn admit(&self, position: usize, tokens: &[u32]) -> Result<(), crate::Error> {
        let vocab = self.program.vocab;
        if let Some(index) = tokens.iter().position(|&id| id as usize >= vocab) {
            return Err(crate::Error::Token { id: tokens[index], position: position + index, vocab });
        }
        match position + tokens.len() {
            tokens if tokens > self.context => Err(crate::Error::Context { tokens, context: self.context }),
            _ => Ok(()),
        }
    }
}
