//! The cache in an accelerator's memory, above the one in RAM. Both follow the same policy.

mod ahead;
mod pins;
mod request;
mod split;
mod table;

use std::time::{Duration, Instant};

use forebay_device::{Accelerator, Error, Lease, VramSlot};
use forebay_eviction::ExpertId;
use forebay_program::BankId;
use pins::Pins;
use split::{Link, Processor, Upload, Work};
use table::Table;

use crate::{Cache, Counts, ReadError, Wave};

/// The tokens for which an expert's worth is expected to last.
const HORIZON: f32 = 64.0;

/// An error that can hold a fault of the drive or of the device.
pub trait Fault: From<ReadError> + From<Error> {}

impl<E: From<ReadError> + From<Error>> Fault for E {}

/// What the plan and the user say about the tier.
#[derive(Clone, Copy, Debug)]
pub struct VramSettings {
    /// The slots of RAM that may be page-locked.
    pub pinned_slots: usize,
    /// Whether the device's memory is the host's, so that RAM's slots are no cache.
    pub unified: bool,
    /// The share of misses that the processor computes, if it is not to be measured.
    pub cpu_share: Option<f64>,
    /// The processor's threads.
    pub threads: usize,
}

/// What the tier has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// A miss was uploaded for its step, or computed on the processor.
    pub counts: Counts,
    /// Of experts.
    pub uploaded_bytes: u64,
    /// Misses that the processor computed.
    pub cpu_experts: u64,
    /// How long it took for them.
    pub cpu_time: Duration,
    /// How long the device waited for uploads.
    pub stalled: Duration,
    /// In page-locked slots of RAM.
    pub pinned_bytes: usize,
}

impl Traffic {
    /// That of two tiers.
    pub fn plus(self, other: Self) -> Self {
        Self {
            counts: self.counts.plus(other.counts),
            uploaded_bytes: self.uploaded_bytes + other.uploaded_bytes,
            cpu_experts: self.cpu_experts + other.cpu_experts,
            cpu_time: self.cpu_time + other.cpu_time,
            stalled: self.stalled + other.stalled,
            pinned_bytes: self.pinned_bytes + other.pinned_bytes,
        }
    }
}

/// An expert that is held for a request yet to come.
struct Early {
    id: ExpertId,
    /// Whether it had to be uploaded.
    uploaded: bool,
}

/// An accelerator, and the experts in its slots.
pub struct Vram {
    /// Stops before the device goes.
    pins: Pins,
    device: Box<dyn Accelerator>,
    settings: VramSettings,
    table: Table,
    link: Link,
    /// For short steps and for long ones, in which it shares the memory with a busy link.
    processors: [Processor; 2],
    /// When its last wave ended.
    computed_at: Instant,
    traffic: Traffic,
    /// Whether the device has every expert for good.
    settled: bool,
    /// Of the step.
    rows: usize,
    /// By bank: the step's ids, if the tokens alone decide them.
    known: Vec<Vec<u32>>,
    early: Vec<Early>,
    /// The last request's ids, and its bank until the policy has seen them.
    ids: Vec<u32>,
    unseen: Option<usize>,
    /// By expert of one bank: the choices that name it. All are 0 between calls.
    tally: Vec<usize>,
    /// Under a fixed share, the misses that are owed to the processor.
    owed: f64,
}

impl Vram {
    /// Takes the device's slots, which start empty.
    pub fn new(
        mut device: Box<dyn Accelerator>,
        cache: &mut Cache,
        mut settings: VramSettings,
    ) -> Result<Self, Error> {
        let slots = device.take_slots();
        cache.put_below(slots.len(), !settings.unified);
        if settings.unified {
            // A miss that the processor computed would be in no cache afterwards.
            settings.cpu_share.get_or_insert(0.0);
        }
        let banks = &cache.program.banks;
        Ok(Self {
            pins: Pins::new(device.pinner(), settings.pinned_slots)?,
            table: Table::new(cache, slots, !settings.unified),
            link: Link::new(),
            processors: [settings.threads; 2].map(Processor::new),
            computed_at: Instant::now(),
            traffic: Traffic::default(),
            settled: false,
            rows: 0,
            known: vec![Vec::new(); banks.len()],
            early: Vec::new(),
            ids: Vec::new(),
            unseen: None,
            tally: vec![0; banks.iter().map(|bank| bank.experts.len()).max().unwrap_or(0)],
            owed: 0.0,
            device,
            settings,
        })
    }

    /// The accelerator.
    pub fn device(&mut self) -> &mut dyn Accelerator {
        &mut *self.device
    }

    /// Whether the device runs every bank without the host.
    pub fn is_settled(&self) -> bool {
        self.settled
    }

    /// What it has done so far.
    pub fn traffic(&self, cache: &Cache) -> Traffic {
        let pinned_bytes = if self.settled { 0 } else { self.pins.count() * cache.slot_bytes };
        Traffic { stalled: self.device.stalled(), pinned_bytes, ..self.traffic }
    }

    /// Gives every expert to the device for good, and RAM's slots back to the system. There must be
    /// a slot for each. `progress` is told how many are in place.
    pub fn settle<E: Fault>(&mut self, cache: &mut Cache, progress: &mut dyn FnMut(usize)) -> Result<(), E> {
        self.fill::<E>(cache, progress)?;
        for bank in 0..self.known.len() {
            let ids = (0..cache.program.banks[bank].experts.len()).map(|expert| ExpertId { bank, expert });
            let leases: Option<_> = ids.map(|id| self.table.remove(cache, id)).collect();
            self.device.settle(BankId(bank), leases.expect("the plan has a slot for each expert"))?;
            cache.census[bank].settle();
        }
        self.settled = true;
        self.pins.wait();
        Ok(cache.begin_step(0)?)
    }

    /// Fills both caches and waits for pinning. `progress` is told how many of their slots are full.
    pub fn preload<E: Fault>(&mut self, cache: &mut Cache, progress: &mut dyn FnMut(usize)) -> Result<(), E> {
        if self.settled {
            return Ok(());
        }
        self.reset(cache, 0)?;
        self.fill::<E>(cache, progress)?;
        let above = self.table.usable();
        if !self.settings.unified {
            cache.preload(&mut |full| progress(above + full))?;
        }
        self.start_pinning(cache);
        self.pins.wait();
        Ok(())
    }

    /// Fills the free slots with as many experts of each bank as of any other.
    fn fill<E: Fault>(&mut self, cache: &mut Cache, progress: &mut dyn FnMut(usize)) -> Result<(), E> {
        let (program, before) = (cache.program.clone(), (cache.counts, cache.stalled));
        let mut wanted = vec![Vec::new(); program.banks.len()];
        let all = (0..self.tally.len())
            .flat_map(|expert| (0..program.banks.len()).map(move |bank| ExpertId { bank, expert }));
        all.filter(|&id| id.expert < program.banks[id.bank].experts.len() && self.table.lease(id).is_none())
            .take(self.table.free())
            .for_each(|id| wanted[id.bank].push(id.expert as u32));
        for (bank, ids) in wanted.iter().enumerate() {
            let mut fetch = cache.fetch(bank, ids);
            loop {
                match fetch.wave()? {
                    Wave::Ready(wave) => {
                        for assignment in wave {
                            let id = ExpertId { bank, expert: ids[assignment.choices[0] as usize] as usize };
                            let slot = self.table.take(fetch.cache).expect("the free slots were counted");
                            self.upload(fetch.cache, id, assignment.expert, slot)?;
                        }
                        self.device.retire(false)?;
                        self.start_pinning(fetch.cache);
                        progress(self.table.usable() - self.table.free());
                    }
                    Wave::Starved => _ = self.device.retire(true)?,
                    Wave::Done => break,
                }
            }
        }
        (cache.counts, cache.stalled) = before;
        self.learn(cache);
        Ok(self.device.wait()?)
    }

    /// Drops what the last step held, and empties the last `lent` slots.
    fn reset(&mut self, cache: &mut Cache, lent: usize) -> Result<(), Error> {
        cache.begin_step(cache.slots)?;
        self.known.iter_mut().for_each(Vec::clear);
        self.table.reached = None;
        // Only a step that failed leaves anything behind.
        if self.unseen.is_some() || !self.early.is_empty() {
            self.early.clear();
            self.learn(cache);
        }
        self.table.lend(cache, &mut *self.device, lent)
    }

    /// Prepares for a step whose scratch overwrites the last `lent` slots.
    pub fn begin_step(&mut self, cache: &mut Cache, rows: usize, lent: usize) -> Result<(), Error> {
        if self.settled {
            // The host sees no ids, so this is exact for one row and too low for more.
            self.traffic.counts.hits += cache.program.banks.iter().map(|bank| bank.used as u64).sum::<u64>();
            return Ok(());
        }
        self.rows = rows;
        self.reset(cache, lent)?;
        self.link.correct(0);
        self.link.served(0.0);
        Ok(())
    }

    /// Teaches the policy the last request. It is for when the device is busy and the host is not.
    pub fn learn(&mut self, cache: &mut Cache) {
        if let Some(bank) = self.unseen.take() {
            cache.census[bank].observe(&self.ids);
            cache.policy.observe(bank, &self.ids, cache.program.banks[bank].used);
        }
        if !self.settled {
            self.table.renew(cache, self.early.iter().map(|early| early.id));
        }
    }

    /// Pins, in the background, the slots of RAM that have come into use. The driver's other calls
    /// wait while it pins, so the first step should be over.
    pub fn start_pinning(&mut self, cache: &mut Cache) {
        self.pins.pin(cache.take_touched());
    }

    /// Follows a fault of the device, which has been waited for. Uploads may have failed, and their
    /// slots are gone with them, so the cache starts again.
    pub fn forget(&mut self, cache: &mut Cache) {
        if !self.settled {
            self.early.clear();
            self.table.forget(cache);
        }
    }

    /// Whether the step is so long that it uses most experts of a bank.
    fn is_long(&self, cache: &Cache, bank: usize) -> bool {
        let bank = &cache.program.banks[bank];
        self.rows > 1 && self.rows * bank.used >= 2 * bank.experts.len()
    }

    fn processor(&self, cache: &Cache, bank: usize) -> &Processor {
        &self.processors[usize::from(self.is_long(cache, bank))]
    }

    fn price(&self, cache: &Cache, id: ExpertId, pinned: bool) -> Upload {
        let time = bytes(cache, id) as f64 / self.device.upload_rate(pinned);
        Upload { time, blocks: if pinned { 0.0 } else { time } }
    }

    /// The expert is held.
    fn upload(&mut self, cache: &mut Cache, id: ExpertId, from: Lease, to: VramSlot) -> Result<(), Error> {
        self.link.queue(self.price(cache, id, from.is_pinned()));
        let lease = self.device.upload(from, to)?;
        self.table.insert(cache, id, lease);
        self.traffic.uploaded_bytes += bytes(cache, id) as u64;
        Ok(())
    }

    /// Whether an expert can have a slot now, without sending a better one back to disk.
    fn has_room(&mut self, cache: &Cache, id: ExpertId) -> bool {
        self.table.free() > 0
            || self
                .table
                .victim(cache)
                .is_some_and(|victim| !victim.sole || victim.loss < cache.policy.worth(id))
    }

    /// Each expert that the ids name, with its number of choices.
    fn count(&mut self, bank: usize, ids: &[u32]) -> Vec<(ExpertId, usize)> {
        let mut named = Vec::with_capacity(ids.len().min(self.tally.len()));
        for &id in ids {
            let expert = id as usize;
            if self.tally[expert] == 0 {
                named.push((ExpertId { bank, expert }, 0));
            }
            self.tally[expert] += 1;
        }
        named.iter_mut().for_each(|(id, choices)| *choices = std::mem::take(&mut self.tally[id.expert]));
        named
    }
}

fn bytes(cache: &Cache, id: ExpertId) -> usize {
    cache.program.banks[id.bank].experts[id.expert].bytes()
}

fn work(cache: &Cache, id: ExpertId, choices: usize) -> Work {
    Work::new(bytes(cache, id), choices)
}

/// Sorts first what is best uploaded: the dearest on the processor, then the most worth keeping.
fn priority(cache: &Cache, id: ExpertId, choices: usize) -> impl Ord + use<> {
    std::cmp::Reverse((choices, cache.policy.worth(id).to_bits()))
}
