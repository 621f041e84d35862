//! Shares among several seats the memory that they have in common: RAM, page-locked RAM, and a card that is named
//! more than once.

use forebay_program::Program;

use super::accelerated::{Bytes, TRANSIT_SLOTS, vram_budget};
use super::split::flags;
use super::{DoesNotFit, Error, Item, Memory, Outputs, Plan, Raise, Seat, Settings, Sharing, budget};

/// More than any seat has a use for.
const PLENTY: usize = usize::MAX / 4;

pub struct Purse<'a> {
    program: &'a Program,
    seats: Vec<Seat>,
    settings: Settings,
    ram: usize,
    pinned: usize,
}

fn sum(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}

/// Gives each its `least`, and the rest of `total` by weights. If that is too little, each gets less in proportion.
fn share_out(total: usize, least: &[usize], weights: &[usize]) -> Vec<usize> {
    let parts = |total: usize, weights: &[usize]| {
        let all = weights.iter().map(|&weight| weight as u128).sum::<u128>().max(1);
        weights.iter().map(|&weight| (total as u128 * weight as u128 / all) as usize).collect::<Vec<_>>()
    };
    match total.checked_sub(sum(least.iter().copied())) {
        Some(rest) => parts(rest, weights).iter().zip(least).map(|(more, least)| least + more).collect(),
        None => parts(total, least),
    }
}

/// The RAM with which a plan would have no expert on disk, and the most that it has a use for.
fn wants(plan: &Plan, limits: &Bytes) -> [usize; 2] {
    let most = |flag: Option<usize>| plan.experts.min(flag.unwrap_or(usize::MAX));
    let borrowed = plan.most_borrowed();
    match &plan.vram {
        Some(vram) if vram.settled => [plan.peak(); 2],
        Some(vram) if vram.card.unified => {
            let lacking = (most(plan.settings.vram_slots) + borrowed - vram.slots) * vram.slot_bytes;
            [plan.peak() + lacking.min(limits.vram - vram.peak()); 2]
        }
        _ => {
            let (most, beside) = (most(plan.settings.slots), plan.peak() - plan.slots * plan.slot_bytes);
            let enough = (plan.experts + borrowed + TRANSIT_SLOTS - plan.vram_slots()).min(most);
            let most = most + if plan.vram.is_some() { 0 } else { borrowed };
            [enough, most].map(|slots| beside + slots * plan.slot_bytes)
        }
    }
}

impl<'a> Purse<'a> {
    pub fn new(program: &'a Program, seats: &[Seat], settings: Settings) -> Result<Self, Error> {
        settings.check_context(program)?;
        let mut seats = seats.to_vec();
        seats[1..].iter_mut().for_each(|seat| seat.host.reserved = 0);
        let (ram, pinned) = (budget(settings.ram, &seats[0].host)?, settings.pinned.unwrap_or(PLENTY));
        Ok(Self { program, seats, settings, ram, pinned })
    }

    /// What a seat is asked for. The first has the prefix cache, and the last the logits.
    fn own(&self, index: usize, settings: Settings) -> Settings {
        let (seat, experts) = (&self.seats[index], self.program.experts().max(1));
        let part = |slots: usize| (slots.min(experts) * seat.portion.program.experts() / experts).max(1);
        let sharing =
            |it: Sharing| Sharing { prefix_bytes: if index == 0 { it.prefix_bytes } else { 0 }, ..it };
        Settings {
            slots: settings.slots.map(part),
            sharing: settings.sharing.map(sharing),
            outputs: if index + 1 < self.seats.len() { Outputs::Carried } else { settings.outputs },
            ..seat.own(settings)
        }
    }

    fn least(&self, settings: Settings) -> Vec<Bytes> {
        self.seats.iter().enumerate().map(|(index, seat)| seat.least(&self.own(index, settings))).collect()
    }

    fn layers(&self, counts: impl Fn(usize) -> bool) -> Vec<usize> {
        let seats = self.seats.iter().enumerate();
        seats.map(|(index, seat)| if counts(index) { seat.portion.layers.len() } else { 0 }).collect()
    }

    /// Each seat's budget on its card. Those without a size of their own share what the others leave.
    fn vram(&self, least: &[Bytes]) -> Result<Vec<usize>, Error> {
        let asked = |index: usize| self.seats[index].own(self.settings).vram;
        let one = |(index, seat): (usize, &Seat)| {
            let Some(card) = &seat.card else { return Ok(PLENTY) };
            if card.unified {
                return Ok(vram_budget(asked(index), card)?.min(PLENTY));
            }
            let here =
                |other: usize| self.seats[other].card.as_ref().is_some_and(|it| it.identity == card.identity);
            let taken = sum((0..self.seats.len()).filter(|&other| here(other)).filter_map(asked));
            vram_budget(Some(taken), card)?;
            let open = |other| here(other) && asked(other).is_none();
            let least: Vec<_> =
                (0..).zip(least).map(|(other, it)| if open(other) { it.vram } else { 0 }).collect();
            let free = vram_budget(None, card)?.saturating_sub(taken);
            Ok(asked(index).unwrap_or_else(|| share_out(free, &least, &self.layers(open))[index]))
        };
        self.seats.iter().enumerate().map(one).collect()
    }

    fn fits(&self, least: &[Bytes]) -> bool {
        self.vram(least).is_ok_and(|vram| least.iter().zip(vram).all(|(least, vram)| least.vram <= vram))
            && sum(least.iter().map(|it| it.ram)) <= self.ram
            && sum(least.iter().map(|it| it.pinned)) <= self.pinned
    }

    /// Each seat's least, and a part of the rest for each of its layers.
    fn by_layers(&self, least: &[Bytes]) -> Result<Vec<Bytes>, Error> {
        let of = |pick: fn(&Bytes) -> usize| least.iter().map(pick).collect::<Vec<_>>();
        let ram = share_out(self.ram, &of(|it| it.ram), &self.layers(|_| true));
        let gpus = self.layers(|index| self.seats[index].card.is_some());
        let pinned = share_out(self.pinned, &of(|it| it.pinned), &gpus);
        let all = ram.into_iter().zip(self.vram(least)?).zip(pinned);
        Ok(all.map(|((ram, vram), pinned)| Bytes { ram, vram, pinned }).collect())
    }

    fn plan(&self, index: usize, settings: Settings, limits: Bytes) -> Result<Plan, Error> {
        let [ram, pinned] = [limits.ram, limits.pinned].map(Some);
        let vram = (limits.vram < PLENTY).then_some(limits.vram);
        self.seats[index].plan(Settings { ram, vram, pinned, ..self.own(index, settings) })
    }

    fn plan_all(&self, settings: Settings, limits: &[Bytes]) -> Result<Vec<Plan>, Error> {
        (0..).zip(limits).map(|(index, &limits)| self.plan(index, settings, limits)).collect()
    }

    /// The shortest that any seat would choose. Those with all their experts at hand merely have no use for a longer
    /// one, so they follow the others as far as their spare memory allows.
    fn chunk(&self, settings: Settings, limits: &[Bytes]) -> Result<usize, Error> {
        let plans = self.plan_all(settings, limits)?;
        let least = plans.iter().map(|plan| plan.chunk).fold(usize::MAX, usize::min);
        let wanted = plans.iter().filter(|plan| !plan.is_resident()).map(|plan| plan.chunk).min();
        let harmless = |&chunk: &usize| {
            let others = self.plan_all(Settings { chunk: Some(chunk), ..settings }, limits);
            others.is_ok_and(|others| {
                plans.iter().zip(others).all(|(plan, it)| it.is_resident() || !plan.is_resident())
            })
        };
        let halved = std::iter::successors(wanted, |chunk| Some(chunk / 2));
        Ok(halved.take_while(|&chunk| chunk > least).find(harmless).unwrap_or(least))
    }

    /// A plan for each seat, all with the same context and chunk.
    pub fn plans(&self) -> Result<Vec<Plan>, Error> {
        for (index, Seat { portion, card, .. }) in self.seats.iter().enumerate() {
            card.iter()
                .try_for_each(|card| card.check_chunk(&portion.program, &self.own(index, self.settings)))?;
        }
        let least = self.least(self.settings);
        let mut limits = self.by_layers(&least)?;
        if !self.fits(&least) {
            return Err(Error::DoesNotFit(Box::new(self.refuse(&least, &limits))));
        }
        let mut settings = self.settings;
        settings.context = self.plan_all(settings, &limits)?.iter().map(|plan| plan.context).min();
        settings.chunk = Some(self.chunk(settings, &limits)?);

        // RAM goes first to experts that would otherwise be on disk, and then to copies of those in VRAM.
        let plans = self.plan_all(settings, &limits)?;
        let wanted: Vec<_> = plans.iter().zip(&limits).map(|(plan, limits)| wants(plan, limits)).collect();
        let mut ram: Vec<_> = self.least(settings).iter().map(|it| it.ram).collect();
        for level in 0..2 {
            let more: Vec<_> =
                wanted.iter().zip(&ram).map(|(it, &has)| it[level].saturating_sub(has)).collect();
            ram = share_out(self.ram.min(sum(ram.iter().chain(&more).copied())), &ram, &more);
        }
        ram = share_out(self.ram, &ram, &self.layers(|_| true));
        ram[0] += self.ram - sum(ram.iter().copied());
        limits.iter_mut().zip(ram).for_each(|(limits, ram)| limits.ram = ram);

        let mut plans = self.plan_all(settings, &limits)?;
        for (index, plan) in plans.iter_mut().enumerate() {
            plan.settings = self.own(index, self.settings);
        }
        Ok(plans)
    }

    fn refuse(&self, least: &[Bytes], limits: &[Bytes]) -> DoesNotFit {
        let place = |seat: &Seat| {
            format!("{} on {}", seat.portion.describe(), seat.card.as_ref().map_or("cpu", |card| &card.name))
        };
        let mut short = Vec::new();
        let gpus = || (0..self.seats.len()).filter(|&index| self.seats[index].card.is_some());
        let cramped = gpus().find(|&index| least[index].vram > limits[index].vram);
        if let Some(index) = cramped {
            let alone = self.plan(index, self.settings, Bytes { ram: self.ram, ..limits[index] });
            let Err(Error::DoesNotFit(alone)) = alone else { unreachable!("it needs more than its limit") };
            // A GPU that shares the RAM and has no size of its own needs no more than all of that.
            let each =
                gpus().map(|index| (least[index].vram, limits[index].vram.min(self.enough_for(index))));
            short.push((alone.shortfall().for_each_gpu(each), limits[index].vram, alone.items));
        }
        let of_host = [
            (Memory::Pinned, self.pinned, (|it| it.pinned) as fn(&Bytes) -> usize),
            (Memory::Ram, self.ram, |it| it.ram),
        ];
        for (memory, limit, pick) in of_host {
            let items = self.seats.iter().zip(least).map(|(seat, it)| Item::other(place(seat), pick(it)));
            let needed = sum(least.iter().map(pick));
            let raise = Raise { memory, ..Raise::ram(needed, &self.seats[0].host) };
            short.extend((needed > limit).then(|| (raise, limit, items.collect())));
        }
        let raises = short.iter().map(|(raise, ..)| raise.clone()).collect();
        let (_, budget, items) = short.swap_remove(0);
        let fits = |settings: &Settings| self.fits(&self.least(*settings));
        let map = flags(self.seats.iter().map(|seat| (&*seat.portion, seat.card.as_ref())));
        let mut refusal = DoesNotFit::with(raises, Some(map), budget, items, &self.settings, &fits);
        if let Some(index) = cramped {
            refusal.add_note(format!("These are {}. --split can give it fewer.", place(&self.seats[index])));
        }
        refusal
    }

    fn enough_for(&self, index: usize) -> usize {
        let unified = self.seats[index].card.as_ref().filter(|card| card.unified);
        unified.map_or(PLENTY, |card| self.ram.min(card.total))
    }
}
