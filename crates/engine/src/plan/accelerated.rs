//! The plan for an accelerator: its own memory, page-locked RAM, and the rest of RAM.

use std::fmt;
use std::sync::{Arc, Once};

use forebay_device::{Footprint, StateLayout, StepSize, UNAFFORDABLE};
use forebay_program::{PAGE, Program};

use super::refusal::weight_items;
use super::report::size;
use super::{
    Costs, DEFAULT_CONTEXT, DoesNotFit, Error, Fixed, Host, Item, MIB, Memory, Plan, Raise,
    SHORTEST_RESIDENT_CHUNK, Settings, budget, largest,
};
use crate::dense;

/// With every expert on the device, a longer chunk gains nothing.
const RESIDENT_CHUNK: usize = 2048;

/// Each chunk uploads nearly every miss once. By this length, compute hides the uploads.
const STREAMING_CHUNK: usize = 8192;

/// Slots of RAM that only take experts from the drive to the device.
pub(super) const TRANSIT_SLOTS: usize = 8;

/// What the planner is told about an accelerator.
#[derive(Clone)]
pub struct Card {
    /// As `--device` spells it.
    pub name: String,
    /// As its maker does.
    pub model: String,
    /// The same under every name that it has.
    pub identity: String,
    /// All of its memory.
    pub total: usize,
    /// What this process can have now, with what its context has already taken.
    pub available: usize,
    /// Whether its memory is the host's. Then `available` is not believed, and `total` only bounds `--vram`.
    pub unified: bool,
    /// Of unified memory, what is free of the RAM that firmware has set aside for it. The host cannot use that.
    pub aside: usize,
    /// The NUMA node that it is nearest to.
    pub node: Option<usize>,
    /// What the program would use.
    pub footprint: Arc<dyn Footprint>,
}

impl Card {
    /// One with memory of its own, all of which is free.
    pub fn discrete(name: &str, model: &str, total: usize, footprint: Arc<dyn Footprint>) -> Self {
        let [name, model, identity] = [name, model, name].map(String::from);
        Self {
            name,
            model,
            identity,
            total,
            available: total,
            unified: false,
            aside: 0,
            node: None,
            footprint,
        }
    }

    pub(super) fn check_chunk(&self, program: &Program, settings: &Settings) -> Result<(), Error> {
        let context = settings.least_context(program);
        let chunk = Costs::least_chunk(settings, context);
        match largest(chunk, |chunk| self.footprint.scratch(settings.step(context, chunk)) < UNAFFORDABLE) {
            Some(most) if most < chunk => {
                Err(Error::Chunk { device: self.name.clone(), chunk: settings.chunk.unwrap_or(chunk), most })
            }
            _ => Ok(()),
        }
    }

    /// How much of so many bytes on it comes out of the host's budget.
    pub(super) fn in_ram(&self, bytes: usize) -> usize {
        if self.unified { bytes.saturating_sub(self.aside) } else { 0 }
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The accelerator's memory that is needed however few experts are cached, in bytes.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct VramFixed {
    /// The driver's context, the kernels and their tables.
    pub overhead: usize,
    /// Weights that every token uses.
    pub weights: usize,
    /// Pages and blocks.
    pub state: usize,
    /// The values and buffers of a decode step.
    pub scratch: usize,
}

impl VramFixed {
    fn total(&self) -> usize {
        [self.weights, self.state, self.scratch].into_iter().fold(self.overhead, usize::saturating_add)
    }
}

/// How a model will use an accelerator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VramPlan {
    /// The accelerator.
    pub card: Card,
    /// The limit that its memory stays under.
    pub budget: usize,
    /// All but the experts and prefill's scratch.
    pub fixed: VramFixed,
    /// Experts in its cache, when prefill borrows none.
    pub slots: usize,
    /// The size of each.
    pub slot_bytes: usize,
    /// Beyond the scratch of decode and the borrowed slots.
    pub prefill_scratch: usize,
    /// Whether it takes every expert for good.
    pub settled: bool,
    /// In page-locked RAM: the inputs and results of steps.
    pub staging: usize,
    /// The slots of RAM that may be page-locked too.
    pub pinned_slots: usize,
}

impl VramPlan {
    pub(super) fn peak(&self) -> usize {
        self.fixed.total() + self.prefill_scratch + self.slots * self.slot_bytes
    }

    pub(super) fn borrowed_slots(&self, step: StepSize) -> usize {
        if self.settled || step.rows <= step.sequences {
            return 0;
        }
        let aside = self.fixed.scratch + self.prefill_scratch;
        self.card.footprint.scratch(step).saturating_sub(aside).div_ceil(self.slot_bytes.max(1))
    }
}

/// Bytes of each kind. On unified memory, `ram` includes what of `vram` was not set aside. It always includes `pinned`.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub ram: usize,
    pub vram: usize,
    pub pinned: usize,
}

impl Bytes {
    pub const UNLIMITED: Self = Self { ram: usize::MAX, vram: usize::MAX, pinned: usize::MAX };
}

/// Prices settings for one program on one accelerator.
pub(super) struct CardCosts<'a> {
    costs: Costs<'a>,
    card: &'a Card,
    limits: Bytes,
    /// The RAM that weights and params pass through.
    passage: usize,
}

/// What was asked for, or what is free less a margin for the driver's growth and for the display.
pub(super) fn vram_budget(vram: Option<usize>, card: &Card) -> Result<usize, Error> {
    match vram {
        Some(vram) if vram > card.total => {
            Err(Error::OverVram { device: card.name.clone(), vram, total: card.total })
        }
        _ if card.unified => Ok(vram.unwrap_or(usize::MAX)),
        None => {
            Ok(card.available - (card.available / 32).clamp(256 * MIB, 1024 * MIB).min(card.available / 8))
        }
        Some(vram) => {
            if vram > card.available {
                let (vram, free) = (size(vram), size(card.available));
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    log::warn!(
                        "--vram {vram} is more than the {free} that is free; other programs must give it up"
                    );
                });
            }
            Ok(vram)
        }
    }
}

impl<'a> CardCosts<'a> {
    pub(super) fn new(costs: Costs<'a>, card: &'a Card, limits: Bytes) -> Self {
        Self { passage: dense::bytes(costs.program) + costs.program.param_bytes(), costs, card, limits }
    }

    fn in_ram(&self, settings: &Settings, context: usize) -> Fixed {
        let Costs { program, host, .. } = &self.costs;
        Fixed {
            process: self.costs.fixed(settings, context).process + self.card.footprint.host(),
            weights: self.passage,
            state: settings.prefix_bytes(),
            scratch: (host.working_bytes)(program, settings.threads, context),
        }
    }

    fn in_vram(&self, settings: &Settings, context: usize) -> VramFixed {
        let footprint = &self.card.footprint;
        let cache = self.costs.wanted_slots(settings) * self.costs.slot_bytes;
        let chunk = settings.chunk.unwrap_or(STREAMING_CHUNK).min(context * settings.sequences);
        let staging = footprint.staging(settings.step(context, chunk));
        VramFixed {
            // For all that could be pinned, so that a remedy that raises one budget cannot break another.
            overhead: footprint.overhead((cache + staging).min(self.costs.host.total)),
            weights: footprint.weights(),
            state: StateLayout::new(self.costs.program, settings.precision).bytes(settings.state(context)),
            scratch: footprint.scratch(settings.step(context, 1)),
        }
    }

    /// The scratch that a chunk needs beyond a decode step's.
    fn prefill_bytes(&self, settings: &Settings, context: usize, chunk: usize) -> usize {
        let scratch = |chunk| self.card.footprint.scratch(settings.step(context, chunk));
        scratch(chunk) - scratch(1)
    }

    /// The least that runs with this context: one slot in each tier, and the shortest chunk allowed.
    pub(super) fn least(&self, settings: &Settings, context: usize) -> Bytes {
        let (footprint, chunk) = (&self.card.footprint, Costs::least_chunk(settings, context));
        let prefill = self.prefill_bytes(settings, context, chunk);
        let vram = self.in_vram(settings, context).total().saturating_add(prefill + footprint.slot());
        let pinned = footprint.staging(settings.step(context, chunk));
        let ram = self.in_ram(settings, context).total() + pinned + self.costs.slot_bytes;
        Bytes { ram: ram.saturating_add(self.card.in_ram(vram)), vram, pinned }
    }

    fn fits(&self, settings: &Settings, context: usize) -> bool {
        let (least, limits) = (self.least(settings, context), self.limits);
        least.ram <= limits.ram && least.vram <= limits.vram && least.pinned <= limits.pinned
    }

    fn wanted_slots(&self, settings: &Settings) -> usize {
        self.costs.experts.min(settings.vram_slots.unwrap_or(usize::MAX))
    }

    /// As on the processor, but it is the device's memory that state and experts share.
    fn default_context(&self, settings: &Settings) -> usize {
        let (most, shortest) =
            (DEFAULT_CONTEXT.min(self.costs.program.max_context), self.costs.least_context(settings));
        let least = self.least(settings, shortest);
        let aside = self.card.aside.saturating_sub(least.vram);
        let shared = if self.card.unified { self.limits.ram - least.ram + aside } else { usize::MAX };
        let room = shared.min(self.limits.vram - least.vram);
        let useful = self.wanted_slots(settings) * self.card.footprint.slot()
            + self.prefill_bytes(settings, shortest, RESIDENT_CHUNK);
        let allowed = least.vram + room.saturating_sub(useful).max(room / 4);
        let context = |pages: usize| most.min(pages * PAGE);
        let holds = |pages| {
            self.fits(settings, context(pages)) && self.least(settings, context(pages)).vram <= allowed
        };
        context(largest(most.div_ceil(PAGE), holds).unwrap_or(1))
    }

    fn refuse(&self, settings: &Settings) -> DoesNotFit {
        let Self { costs, card, limits, .. } = self;
        let context = costs.least_context(settings);
        let (least, chunk) = (self.least(settings, context), Costs::least_chunk(settings, context));
        let (host, device) = (self.in_ram(settings, context), self.in_vram(settings, context));
        let mut in_vram = weight_items(costs.program, device.weights);
        let scratch = device.scratch + self.prefill_bytes(settings, context, chunk);
        in_vram.extend([
            Item::expert(costs.program, card.footprint.slot()),
            Item::state(settings, context, device.state),
            Item::other(format!("scratch for a chunk of {chunk}"), scratch),
            Item::other("the driver and the kernels", device.overhead),
        ]);
        let staging = Item::other(format!("staging for a chunk of {chunk}"), least.pinned);
        let mut in_ram = if card.unified { in_vram.clone() } else { Vec::new() };
        in_ram.extend([
            Item::other("weights on their way to the GPU", host.weights + costs.slot_bytes),
            staging.clone(),
            Item::other("scratch for experts on the CPU", host.scratch),
            Item::other("the process itself", host.process),
        ]);
        in_ram.extend(Item::prefixes(settings));

        let of_host = |memory, needed| Raise { memory, ..Raise::ram(needed, &costs.host) };
        let vram = match of_host(Memory::Vram, least.vram) {
            raise if card.unified => Raise { total: card.total, ..raise },
            raise => Raise { available: card.available, total: card.total, ..raise },
        };
        let all = [
            (vram, limits.vram, in_vram),
            (of_host(Memory::Pinned, least.pinned), limits.pinned, vec![staging]),
            (of_host(Memory::Ram, least.ram), limits.ram, in_ram),
        ];
        let mut short: Vec<_> = all.into_iter().filter(|(raise, limit, _)| raise.needed > *limit).collect();
        let raises = short.iter().map(|(raise, ..)| raise.clone()).collect();
        let (_, budget, items) = short.swap_remove(0);
        DoesNotFit::with(raises, None, budget, items, settings, &|other| {
            self.fits(other, costs.least_context(other))
        })
    }

    /// The longest chunk whose staging is allowed. It takes only RAM that experts have no use for,
    /// or else a quarter of what is left for them.
    fn longest_staged(&self, settings: &Settings, context: usize) -> usize {
        let least = self.least(settings, context);
        let room = self.limits.ram - least.ram;
        let useful =
            if self.card.unified { room } else { self.costs.wanted_slots(settings) * self.costs.slot_bytes };
        let allowed = self.limits.pinned.min(least.pinned + room.saturating_sub(useful).max(room / 4));
        let holds = |chunk| self.card.footprint.staging(settings.step(context, chunk)) <= allowed;
        match settings.chunk {
            Some(_) => Costs::least_chunk(settings, context),
            None => largest(STREAMING_CHUNK.min(context * settings.sequences), holds).unwrap_or(1),
        }
    }
}

impl Plan {
    /// Shares out the memory of the host and an accelerator, or says what would make the model fit.
    pub fn accelerated(program: &Program, settings: Settings, host: Host, card: Card) -> Result<Self, Error> {
        settings.check_context(program)?;
        card.check_chunk(program, &settings)?;
        let limits = Bytes {
            ram: budget(settings.ram, &host)?,
            vram: vram_budget(settings.vram, &card)?,
            pinned: settings.pinned.unwrap_or(usize::MAX),
        };
        let prices = CardCosts::new(Costs::new(program, host), &card, limits);
        let costs = &prices.costs;
        if !prices.fits(&settings, costs.least_context(&settings)) {
            return Err(Error::DoesNotFit(Box::new(prices.refuse(&settings))));
        }
        let context = settings.context.unwrap_or_else(|| prices.default_context(&settings));
        let (fixed, on_device) = (prices.in_ram(&settings, context), prices.in_vram(&settings, context));
        let staging = |chunk| card.footprint.staging(settings.step(context, chunk));
        let (staged, ram_slot) = (prices.longest_staged(&settings, context), costs.slot_bytes.max(1));

        let mut transit = TRANSIT_SLOTS.min(costs.wanted_slots(&settings));
        let mut budget = limits.vram;
        if card.unified {
            transit = transit.min(1 + (limits.ram - prices.least(&settings, context).ram) / 4 / ram_slot);
            let left = limits.ram - fixed.total() - staging(staged) - transit * costs.slot_bytes;
            budget = budget.min(left + card.aside);
        }

        let (room, slot_bytes) = (budget - on_device.total(), card.footprint.slot());
        let slots = prices.wanted_slots(&settings).min(room / slot_bytes.max(1));
        let spare = room - slots * slot_bytes;
        let prefill = |chunk| prices.prefill_bytes(&settings, context, chunk);
        let longest =
            |most: usize, bytes| largest(most.min(staged), |chunk| prefill(chunk) <= bytes).unwrap_or(1);
        let resident = longest(RESIDENT_CHUNK, spare);
        let chunk = match settings.chunk {
            Some(_) => staged,
            None if slots == costs.experts && resident >= SHORTEST_RESIDENT_CHUNK.min(staged) => resident,
            None => longest(STREAMING_CHUNK, room - slots.div_ceil(2) * slot_bytes),
        };
        let settled = slots == costs.experts && prefill(chunk) <= spare;

        let wanted = if settled || card.unified { transit } else { costs.wanted_slots(&settings) };
        let ram_slots = wanted.min((limits.ram - fixed.total() - staging(chunk)) / ram_slot);
        let vram = VramPlan {
            card: card.clone(),
            budget,
            fixed: on_device,
            slots,
            slot_bytes,
            prefill_scratch: prefill(chunk).min(spare),
            settled,
            staging: staging(chunk),
            pinned_slots: ram_slots.min((limits.pinned - staging(chunk)) / ram_slot),
        };
        Ok(Self {
            budget: limits.ram,
            fixed,
            slots: ram_slots,
            slot_bytes: costs.slot_bytes,
            experts: costs.experts,
            context,
            chunk,
            outputs: settings.outputs(chunk),
            sequences: settings.sequences,
            state: settings.state(context),
            settings,
            vram: Some(vram),
            scratch: prices.costs.scratch,
        })
    }
}
