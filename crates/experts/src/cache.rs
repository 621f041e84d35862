//! Which experts are in RAM.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_device::{Error, Lease, Memory, Slot};
use forebay_eviction::{ExpertId, Policy};
use forebay_program::{BankId, Program};

use crate::{Census, Fetch, ReadError, Reader, Source};

/// Loads that one request starts ahead of its compute: enough to keep the drive busy through a
/// wave, and few enough that a long prefill recycles the same cold slots.
pub(crate) const MOST_LOADING: usize = 16;

/// When RAM is short, it keeps this many of the coldest experts that the tier above has too. Their
/// slots up there can take uploads without anything going back to disk.
const SPARE_COPIES: usize = 32;

/// Uses of experts. An expert counts once for each step, however many rows chose it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// It was in memory.
    pub hits: u64,
    /// It had to be read.
    pub misses: u64,
}

impl Counts {
    /// Those of two caches.
    pub fn plus(self, other: Self) -> Self {
        Self { hits: self.hits + other.hits, misses: self.misses + other.misses }
    }
}

/// What the cache knows of an accelerator's.
struct Above {
    /// By bank and expert.
    has: Vec<Vec<bool>>,
    spare_copies: usize,
    /// Whether both together have room for every expert.
    roomy: bool,
    /// The worth of the last expert that went back to disk for want of room.
    least_worth: f32,
    /// Slots that have come into use, and may be pinned.
    touched: Vec<Memory>,
}

/// A fixed number of equal slots, shared by all layers.
pub struct Cache {
    pub(crate) program: Arc<Program>,
    pub(crate) reader: Reader<ExpertId>,
    pub(crate) policy: Policy,
    pub(crate) counts: Counts,
    /// By bank.
    pub(crate) census: Vec<Arc<Census>>,
    /// By bank and expert.
    leases: Vec<Vec<Option<Lease>>>,
    /// Those in memory, less the expected ones.
    evictable: Vec<ExpertId>,
    /// Kept or read ahead for a bank that this step has yet to request, with whether it had to be read.
    expected: BTreeMap<ExpertId, bool>,
    free: Vec<Slot>,
    /// How many of the free slots, from the first, have never been filled.
    untouched: usize,
    pub(crate) slots: usize,
    pub(crate) slot_bytes: usize,
    experts: usize,
    above: Option<Above>,
    pub(crate) stalled: Duration,
}

fn bank_sizes(program: &Program) -> Vec<usize> {
    program.banks.iter().map(|bank| bank.experts.len()).collect()
}

impl Cache {
    /// The size of a slot that can take any of a program's experts.
    pub fn slot_bytes(program: &Program) -> usize {
        let experts = program.banks.iter().flat_map(|bank| &bank.experts);
        experts.map(|expert| Slot::bytes_for(expert.matrices())).max().unwrap_or(0)
    }

    /// An upper bound of the memory that it uses beside its slots.
    pub fn bookkeeping_bytes(program: &Program) -> usize {
        let sizes = bank_sizes(program);
        Policy::bytes(&sizes) + sizes.iter().sum::<usize>() * 512
    }

    /// An empty cache. Its slots become resident as they are first filled.
    pub fn new(program: Arc<Program>, source: &Arc<dyn Source>, slots: usize) -> Result<Self, Error> {
        let sizes = bank_sizes(&program);
        let mut cache = Self {
            reader: Reader::new(source).map_err(Error::Thread)?,
            policy: Policy::new(&sizes),
            counts: Counts::default(),
            census: program.banks.iter().map(|bank| Arc::new(Census::new(bank))).collect(),
            leases: sizes.iter().map(|&size| vec![None; size]).collect(),
            evictable: Vec::new(),
            expected: BTreeMap::new(),
            free: Vec::new(),
            untouched: 0,
            slots: 0,
            experts: sizes.iter().sum(),
            above: None,
            stalled: Duration::ZERO,
            slot_bytes: Self::slot_bytes(&program),
            program,
        };
        cache.begin_step(slots)?;
        Ok(cache)
    }

    /// Hits and misses so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// By bank. It follows this cache, and the one above.
    pub fn census(&self) -> &[Arc<Census>] {
        &self.census
    }

    /// How long it has waited for reads so far.
    pub fn stalled(&self) -> Duration {
        self.stalled
    }

    pub(crate) fn holds_all(&self) -> bool {
        self.slots >= self.experts
    }

    /// Puts a new cache below one of `slots`. Unless it `caches`, it keeps no copy of what is there.
    pub(crate) fn put_below(&mut self, slots: usize, caches: bool) {
        let slack = (self.slots + slots).checked_sub(self.experts);
        let spare_copies = SPARE_COPIES.min(self.slots / 4).min(slack.unwrap_or(usize::MAX));
        self.untouched = self.free.len();
        self.above = Some(Above {
            has: self.leases.iter().map(|bank| vec![false; bank.len()]).collect(),
            spare_copies: if caches { spare_copies } else { 0 },
            roomy: slack.is_some(),
            least_worth: 0.0,
            touched: Vec::new(),
        });
    }

    pub(crate) fn is_above(&self, id: ExpertId) -> bool {
        self.above.as_ref().is_some_and(|above| above.has[id.bank][id.expert])
    }

    pub(crate) fn set_above(&mut self, id: ExpertId, has: bool) {
        if let Some(above) = &mut self.above {
            above.has[id.bank][id.expert] = has;
            self.census[id.bank].set_in_vram(id.expert, has);
        }
    }

    /// The worth below which an expert has no claim to a place in either tier.
    pub(crate) fn least_worth(&self) -> f32 {
        self.above.as_ref().filter(|above| !above.roomy).map_or(0.0, |above| above.least_worth)
    }

    /// The slots that have been filled for the first time since the last call.
    pub(crate) fn take_touched(&mut self) -> Vec<Memory> {
        self.above.as_mut().map(|above| std::mem::take(&mut above.touched)).unwrap_or_default()
    }

    /// Sets the number of slots for a step, giving the memory of the coldest back to the system.
    ///
    /// # Panics
    /// If a device still holds leases.
    pub fn begin_step(&mut self, slots: usize) -> Result<(), Error> {
        // Only a step that failed leaves anything behind.
        while self.reader.loading().len() > 0 {
            self.land(true);
        }
        self.release_expected(|_| true);
        while self.slots > slots {
            drop(self.take_slot(None).expect("no slot is leased between steps"));
            self.slots -= 1;
        }
        // Slots that are mapped together lie side by side, so that huge pages can span small ones.
        while self.slots < slots {
            self.free.push(Slot::new(self.slot_bytes)?);
            self.slots += 1;
        }
        Ok(())
    }

    /// Fills the free slots, and those with needless copies of the tier above. Tells `progress` how
    /// many are full.
    pub fn preload(&mut self, progress: &mut dyn FnMut(usize)) -> Result<(), ReadError> {
        let sizes = bank_sizes(&self.program).into_iter().enumerate();
        let ids = sizes.flat_map(|(bank, size)| (0..size).map(move |expert| ExpertId { bank, expert }));
        let (copies, mut absent): (Vec<_>, _) =
            ids.filter(|&id| self.lease(id).is_none()).partition(|&id| self.is_above(id));
        absent.truncate(self.free.len() + self.needless_copies());
        absent.extend(copies.iter().take(self.free.len().saturating_sub(absent.len())));
        let (mut ids, stalled) = (absent.into_iter(), self.stalled);
        loop {
            while self.reader.loading().len() < MOST_LOADING
                && let Some(id) = ids.next()
            {
                self.start_load(id, None);
            }
            if self.reader.loading().len() == 0 {
                self.stalled = stalled;
                return Ok(());
            }
            self.land(true).map_or(Ok(()), |(_, result)| result)?;
            progress(self.evictable.len());
        }
    }

    /// Keeps, or starts to read, experts that a later request of this step is sure to name.
    pub fn expect(&mut self, bank: BankId, experts: &[u32]) {
        let ids = experts.iter().map(|&expert| ExpertId { bank: bank.0, expert: expert as usize });
        // Those in memory come first, so that no read takes their slots.
        for read in [false, true] {
            for id in ids.clone() {
                // The requests before this one need slots too.
                if self.expected.len() >= self.slots / 4 {
                    return;
                }
                let new = self.lease(id).is_none() == read && !self.expected.contains_key(&id);
                if new && (!read || self.start_load(id, None)) {
                    self.evictable.retain(|&other| other != id);
                    self.expected.insert(id, read);
                }
            }
        }
    }

    /// Leases the hits among a step's choices, and starts to read the misses. Leases from earlier
    /// requests must have ended.
    pub fn request(&mut self, bank: BankId, ids: &[u32]) -> Fetch<'_> {
        self.census[bank.0].observe(ids);
        // A cache that has room for everything evicts nothing, and need not learn.
        if !self.holds_all() {
            self.policy.observe(bank.0, ids, self.program.banks[bank.0].used);
        }
        self.fetch(bank.0, ids)
    }

    /// A request that the policy does not see.
    pub(crate) fn fetch(&mut self, bank: usize, ids: &[u32]) -> Fetch<'_> {
        let early = self.release_expected(|id| id.bank == bank);
        Fetch::new(self, bank, ids, &early)
    }

    /// Returns those that had to be read.
    fn release_expected(&mut self, which: impl Fn(ExpertId) -> bool) -> Vec<ExpertId> {
        let released: Vec<_> = self.expected.extract_if(.., |&id, _| which(id)).collect();
        let ids = released.iter().map(|&(id, _)| id);
        self.evictable.extend(ids.filter(|id| self.leases[id.bank][id.expert].is_some()));
        released.into_iter().filter_map(|(id, read)| read.then_some(id)).collect()
    }

    pub(crate) fn lease(&self, id: ExpertId) -> Option<&Lease> {
        self.leases[id.bank][id.expert].as_ref()
    }

    /// Returns false if every slot is in use. Only uploads and the `running` bank can have leases out.
    pub(crate) fn start_load(&mut self, id: ExpertId, running: Option<usize>) -> bool {
        let Some(slot) = self.take_slot(running) else { return false };
        self.reader.start(id, slot, self.program.banks[id.bank].experts[id.expert].matrices());
        true
    }

    fn needless_copies(&self) -> usize {
        let Some(above) = &self.above else { return 0 };
        self.evictable.iter().filter(|&&id| self.is_above(id)).count().saturating_sub(above.spare_copies)
    }

    fn victim(&mut self, running: Option<usize>) -> Option<ExpertId> {
        let idle = self.evictable.iter().copied().filter(|&id| {
            (self.above.is_none() && Some(id.bank) != running) || self.lease(id).is_some_and(Lease::is_last)
        });
        if self.needless_copies() > 0 {
            // The hottest is the safest in the tier above. If all are being uploaded, a wait is cheaper
            // than a read.
            return idle.filter(|&id| self.is_above(id)).max_by_key(|&id| self.policy.worth(id).to_bits());
        }
        let Some(victim) = self.policy.coldest(idle.clone().filter(|&id| !self.is_above(id))) else {
            return self.policy.coldest(idle);
        };
        if let Some(above) = &mut self.above {
            above.least_worth = self.policy.worth(victim);
        }
        Some(victim)
    }

    fn take_slot(&mut self, running: Option<usize>) -> Option<Slot> {
        if let Some(slot) = self.free.pop() {
            if let Some(above) = self.above.as_mut().filter(|_| self.free.len() < self.untouched) {
                self.untouched -= 1;
                above.touched.push(slot.memory());
            }
            return Some(slot);
        }
        let victim = self.victim(running)?;
        let entry = &mut self.leases[victim.bank][victim.expert];
        let slot = entry.take()?.into_slot().map_err(|lease| *entry = Some(lease)).ok()?;
        self.evictable.retain(|&id| id != victim);
        self.census[victim.bank].set_in_ram(victim.expert, false);
        Some(slot)
    }

    /// Takes in a load that has ended, if one has. With `wait`, it waits for some progress first.
    pub(crate) fn land(&mut self, wait: bool) -> Option<(ExpertId, Result<(), ReadError>)> {
        let started = wait.then(Instant::now);
        let ended = self.reader.poll(wait);
        self.stalled += started.map_or(Duration::ZERO, |started| started.elapsed());
        let (id, outcome) = ended?;
        match outcome {
            Ok(lease) => {
                self.leases[id.bank][id.expert] = Some(lease);
                self.census[id.bank].set_in_ram(id.expert, true);
                if !self.expected.contains_key(&id) {
                    self.evictable.push(id);
                }
                Some((id, Ok(())))
            }
            Err((slot, error)) => {
                self.free.push(slot);
                Some((id, Err(error)))
            }
        }
    }
}
