//! The memory plan: computed from headers alone, before anything large is allocated.

mod accelerated;
mod portion;
mod purse;
mod refusal;
mod report;
mod seat;
mod sharing;
mod speed;
mod split;

use std::sync::Once;

pub use accelerated::{Card, VramFixed, VramPlan};
use forebay_device::{Precision, Slot, StateLayout, StateSize, StepSize};
use forebay_experts::Cache;
use forebay_program::{PAGE, Program, Scratch};
pub use portion::{Portion, deal};
pub use refusal::{DoesNotFit, Error, Item, Memory, Raise, Remedy};
pub use report::Report;
pub use seat::Seat;
pub use sharing::{DEFAULT_SEQUENCES, Sharing};
pub use speed::{Rates, Seconds, Speed};
pub use split::{Split, StagePlan};

const MIB: usize = 1 << 20;

/// The executable, its stacks and its small allocations.
const PROCESS: usize = 24 * MIB;

/// The context when none is asked for, if the model and the memory allow it.
pub const DEFAULT_CONTEXT: usize = 32_768;

/// With every expert in memory, a longer chunk gains nothing and leaves the processor's caches.
const RESIDENT_CHUNK: usize = 512;

/// A shorter chunk wastes too much time on decoding weights: slots are borrowed instead.
const SHORTEST_RESIDENT_CHUNK: usize = 64;

/// Each chunk reads nearly every expert once. By this length, compute hides the reads.
const STREAMING_CHUNK: usize = 4096;

/// Rows of logits in a step that yields them for every token.
const MOST_OUTPUTS: usize = 512;

/// What the user asked for. `None` leaves it to the planner. No count is zero.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The whole process's memory.
    pub ram: Option<usize>,
    /// The most experts to cache in RAM.
    pub slots: Option<usize>,
    /// All memory on an accelerator.
    pub vram: Option<usize>,
    /// The most experts on an accelerator.
    pub vram_slots: Option<usize>,
    /// Page-locked RAM.
    pub pinned: Option<usize>,
    /// The share of an accelerator's misses that the processor computes, from 0 to 1.
    pub cpu_share: Option<f64>,
    /// Positions for each sequence.
    pub context: Option<usize>,
    /// Rows in a step of prefill.
    pub chunk: Option<usize>,
    /// Threads that compute.
    pub threads: usize,
    /// The precision.
    pub precision: Precision,
    /// Sequences that run together.
    pub sequences: usize,
    /// Forks, kept beside them, of which each shares its full pages with a sequence.
    pub snapshots: usize,
    /// Set if the sequences share a pool of pages. Otherwise each has room for a whole context.
    pub sharing: Option<Sharing>,
    /// Which rows of a step yield results.
    pub outputs: Outputs,
}

/// See `Settings::outputs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    /// The last of each sequence.
    Last,
    /// Any, in steps that are shorter for it.
    All,
    /// All of a whole chunk, for the next stage.
    Carried,
}

/// What the planner is told about the machine and the rest of the process.
#[derive(Clone, Copy)]
pub struct Host {
    /// The memory that the process could have if nothing else ran.
    pub total: usize,
    /// The memory that it can have now.
    pub available: usize,
    /// For headers, the tokenizer and whatever else the caller keeps.
    pub reserved: usize,
    /// The processor's working memory for a program, a thread count and a context.
    pub working_bytes: fn(&Program, usize, usize) -> usize,
}

/// The RAM that is needed however few experts are cached, in bytes.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Fixed {
    /// The executable, headers, tokenizer and bookkeeping.
    pub process: usize,
    /// Weights that every token uses.
    pub weights: usize,
    /// Pages and blocks, with those of the prefix cache.
    pub state: usize,
    /// The values of a decode step, and the kernels' buffers.
    pub scratch: usize,
}

impl Fixed {
    fn total(&self) -> usize {
        [self.weights, self.state, self.scratch].into_iter().fold(self.process, usize::saturating_add)
    }
}

/// How a model, or some of its layers, will use the memory of one device and its host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The limit that the process stays under.
    pub budget: usize,
    /// All but the experts and prefill's scratch.
    pub fixed: Fixed,
    /// Experts in RAM's cache, when prefill borrows none.
    pub slots: usize,
    /// The size of each.
    pub slot_bytes: usize,
    /// Routed experts in the model.
    pub experts: usize,
    /// Positions for each sequence.
    pub context: usize,
    /// Rows in a step of prefill.
    pub chunk: usize,
    /// Rows of logits in a step.
    pub outputs: usize,
    /// Sequences that run together.
    pub sequences: usize,
    /// The size of the state pools.
    pub state: StateSize,
    /// What was asked for.
    pub settings: Settings,
    /// The accelerator's part, if there is one.
    pub vram: Option<VramPlan>,
    scratch: Scratch,
}

/// Prices settings for one program.
struct Costs<'a> {
    program: &'a Program,
    host: Host,
    scratch: Scratch,
    process: usize,
    weights: usize,
    slot_bytes: usize,
    experts: usize,
}

/// The largest of `1..=most` for which a condition holds that, once false, stays false.
pub fn largest(most: usize, mut holds: impl FnMut(usize) -> bool) -> Option<usize> {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    (low > 0).then_some(low)
}

impl Settings {
    fn state(&self, context: usize) -> StateSize {
        let each = context.div_ceil(PAGE);
        let pages = self.sharing.map_or(each * self.sequences, |it| it.pages(each, self.sequences));
        StateSize { pages: pages + self.snapshots, blocks: self.sequences + self.snapshots }
    }

    /// The RAM of the prefix cache.
    pub fn prefix_bytes(&self) -> usize {
        self.sharing.map_or(0, |sharing| sharing.prefix_bytes)
    }

    fn outputs(&self, chunk: usize) -> usize {
        self.sequences.max(match self.outputs {
            Outputs::Last => 0,
            Outputs::All => chunk.min(MOST_OUTPUTS),
            Outputs::Carried => chunk,
        })
    }

    /// The largest step with this chunk.
    fn step(&self, context: usize, chunk: usize) -> StepSize {
        let sequences = self.sequences;
        StepSize { rows: chunk.max(sequences), outputs: self.outputs(chunk), sequences, context }
    }

    fn least_context(&self, program: &Program) -> usize {
        // A chunk that was asked for is not to be cut by a context that was not.
        let for_chunk = self.chunk.map_or(1, |chunk| chunk.div_ceil(self.sequences)).min(DEFAULT_CONTEXT);
        self.context.unwrap_or(for_chunk.next_multiple_of(PAGE).min(program.max_context))
    }

    fn check_context(&self, program: &Program) -> Result<(), Error> {
        match self.context {
            Some(context) if context > program.max_context => {
                Err(Error::Context { context, most: program.max_context })
            }
            _ => Ok(()),
        }
    }

    /// What a step of `chunk` rows needs beyond a decode step.
    fn prefill_bytes(&self, scratch: &Scratch, chunk: usize) -> usize {
        scratch.bytes(chunk.max(self.sequences), self.outputs(chunk))
            - scratch.bytes(self.sequences, self.sequences)
    }
}

impl<'a> Costs<'a> {
    fn new(program: &'a Program, host: Host) -> Self {
        Self {
            program,
            host,
            scratch: Scratch::new(program),
            process: PROCESS + host.reserved + Cache::bookkeeping_bytes(program),
            weights: Slot::bytes_for(&program.weights) + program.param_bytes(),
            slot_bytes: Cache::slot_bytes(program),
            experts: program.experts(),
        }
    }

    fn fixed(&self, settings: &Settings, context: usize) -> Fixed {
        let working = (self.host.working_bytes)(self.program, settings.threads, context);
        // Token lists, which may have grown to twice their length.
        let tokens = 2 * context * (settings.sequences + settings.snapshots + 1) * size_of::<u32>();
        let pools = StateLayout::new(self.program, settings.precision).bytes(settings.state(context));
        Fixed {
            process: self.process + tokens,
            weights: self.weights,
            state: pools.saturating_add(settings.prefix_bytes()),
            scratch: self.scratch.bytes(settings.sequences, settings.sequences) + working,
        }
    }

    fn least_context(&self, settings: &Settings) -> usize {
        settings.least_context(self.program)
    }

    fn least_chunk(settings: &Settings, context: usize) -> usize {
        settings.chunk.unwrap_or(1).min(context * settings.sequences)
    }

    /// The smallest budget that runs with this context: one slot, and the shortest chunk allowed.
    fn least(&self, settings: &Settings, context: usize) -> usize {
        let prefill = settings.prefill_bytes(&self.scratch, Self::least_chunk(settings, context));
        self.fixed(settings, context).total().saturating_add(prefill + self.slot_bytes)
    }

    fn wanted_slots(&self, settings: &Settings) -> usize {
        self.experts.min(settings.slots.unwrap_or(usize::MAX))
    }

    /// The default context, cut down so that its state takes only memory that experts have no use
    /// for, or else a quarter of what is left for them.
    fn default_context(&self, settings: &Settings, budget: usize) -> usize {
        let most = DEFAULT_CONTEXT.min(self.program.max_context);
        let least = self.least(settings, self.least_context(settings));
        let room = budget - least;
        let useful = self.wanted_slots(settings) * self.slot_bytes
            + settings.prefill_bytes(&self.scratch, RESIDENT_CHUNK);
        let allowed = least + room.saturating_sub(useful).max(room / 4);
        let context = |pages: usize| most.min(pages * PAGE);
        context(
            largest(most.div_ceil(PAGE), |pages| self.least(settings, context(pages)) <= allowed)
                .unwrap_or(1),
        )
    }
}

/// The memory to use: what was asked for, or what is available less a margin for the kernel's page
/// tables and for other programs.
fn budget(ram: Option<usize>, host: &Host) -> Result<usize, Error> {
    let Some(ram) = ram else {
        let margin = (host.available / 32).clamp(128 * MIB, 2048 * MIB).min(host.available / 8);
        return Ok(host.available - margin);
    };
    if ram > host.total {
        return Err(Error::OverTotal { ram, total: host.total });
    }
    if ram > host.available {
        let (ram, free) = (report::size(ram), report::size(host.available));
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            log::warn!(
                "--ram {ram} is more than the {free} that is free; other programs must give memory up"
            );
        });
    }
    Ok(ram)
}

impl Plan {
    /// Shares out the memory, or says what would make the model fit.
    pub fn new(program: &Program, settings: Settings, host: Host) -> Result<Self, Error> {
        settings.check_context(program)?;
        let (budget, costs) = (budget(settings.ram, &host)?, Costs::new(program, host));
        if costs.least(&settings, costs.least_context(&settings)) > budget {
            return Err(Error::DoesNotFit(Box::new(DoesNotFit::new(&costs, &settings, budget))));
        }
        let context = settings.context.unwrap_or_else(|| costs.default_context(&settings, budget));
        let fixed = costs.fixed(&settings, context);
        let room = budget - fixed.total();
        let slots = costs.wanted_slots(&settings).min(room / costs.slot_bytes.max(1));

        let longest = |most: usize, bytes: usize| {
            let fits = |chunk| settings.prefill_bytes(&costs.scratch, chunk) <= bytes;
            largest(most.min(context * settings.sequences), fits).unwrap_or(1)
        };
        let resident = longest(RESIDENT_CHUNK, room - slots * costs.slot_bytes);
        let chunk = match settings.chunk {
            Some(_) => Costs::least_chunk(&settings, context),
            None if slots == costs.experts && resident >= SHORTEST_RESIDENT_CHUNK.min(context) => resident,
            None => longest(STREAMING_CHUNK, room - slots.div_ceil(2) * costs.slot_bytes),
        };
        Ok(Self {
            budget,
            fixed,
            slots,
            slot_bytes: costs.slot_bytes,
            experts: costs.experts,
            context,
            chunk,
            outputs: settings.outputs(chunk),
            sequences: settings.sequences,
            state: settings.state(context),
            settings,
            vram: None,
            scratch: costs.scratch,
        })
    }

    /// Whether one cache can hold every expert.
    pub fn holds_all_experts(&self) -> bool {
        self.slots == self.experts || self.vram.as_ref().is_some_and(|vram| vram.settled)
    }

    /// Whether every expert is where it is computed, even in a full chunk.
    pub fn is_resident(&self) -> bool {
        self.vram
            .as_ref()
            .map_or(self.slots == self.experts && self.most_borrowed() == 0, |vram| vram.settled)
    }

    /// As `--device` spells it.
    pub fn device_name(&self) -> &str {
        self.card().map_or("cpu", |card| &card.name)
    }

    /// The accelerator, if there is one.
    pub fn card(&self) -> Option<&Card> {
        self.vram.as_ref().map(|vram| &vram.card)
    }

    /// Experts in the accelerator's cache.
    pub fn vram_slots(&self) -> usize {
        self.vram.as_ref().map_or(0, |vram| vram.slots)
    }

    /// The slots that a full chunk borrows.
    fn most_borrowed(&self) -> usize {
        self.borrowed_slots(self.chunk.max(self.sequences), self.outputs)
    }

    /// The RAM for a full chunk, beyond the scratch of decode and the borrowed slots.
    fn prefill_scratch(&self) -> usize {
        match &self.vram {
            Some(vram) => vram.staging,
            None => {
                let prefill = self.settings.prefill_bytes(&self.scratch, self.chunk);
                prefill.saturating_sub(self.most_borrowed() * self.slot_bytes)
            }
        }
    }

    /// The most RAM that it uses.
    fn peak(&self) -> usize {
        let shared = self.vram.as_ref().map_or(0, |vram| vram.card.in_ram(vram.peak()));
        self.fixed.total() + self.slots * self.slot_bytes + self.prefill_scratch() + shared
    }

    pub(crate) fn largest_step(&self) -> StepSize {
        self.settings.step(self.context, self.chunk)
    }

    /// The device's slots that must be given up for the scratch of a step.
    pub(crate) fn borrowed_slots(&self, rows: usize, outputs: usize) -> usize {
        if let Some(vram) = &self.vram {
            return vram.borrowed_slots(StepSize { rows, outputs, ..self.largest_step() });
        }
        let extra = self
            .scratch
            .bytes(rows, outputs)
            .saturating_sub(self.scratch.bytes(self.sequences, self.sequences));
        let spare = self.budget - self.fixed.total() - self.slots * self.slot_bytes;
        extra.saturating_sub(spare).div_ceil(self.slot_bytes.max(1))
    }
}
