//! Which experts are in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_device::{Error, Lease, Slot};
use forebay_eviction::{ExpertId, Policy};
use forebay_program::{BankId, Program};

use crate::{Fetch, ReadError, Reader, Source};

/// Loads that one request starts ahead of its compute: enough to keep the drive busy through a
/// wave, and few enough that a long prefill recycles the same cold slots.
pub(crate) const MOST_LOADING: usize = 16;

/// Uses of experts. An expert counts once for each step, however many rows chose it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// It was in memory.
    pub hits: u64,
    /// It had to be read.
    pub misses: u64,
}

/// A fixed number of equal slots, shared by all layers.
pub struct Cache {
    pub(crate) program: Arc<Program>,
    pub(crate) reader: Reader<ExpertId>,
    pub(crate) policy: Policy,
    pub(crate) counts: Counts,
    /// By bank and expert.
    leases: Vec<Vec<Option<Lease>>>,
    /// Those in memory, less the expected ones.
    evictable: Vec<ExpertId>,
    /// Kept or read ahead for a bank that this step has yet to request, with whether it had to be read.
    expected: BTreeMap<ExpertId, bool>,
    free: Vec<Slot>,
    slots: usize,
    slot_bytes: usize,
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
            leases: sizes.iter().map(|&size| vec![None; size]).collect(),
            evictable: Vec::new(),
            expected: BTreeMap::new(),
            free: Vec::new(),
            slots: 0,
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

    /// Fills the free slots, and tells `progress` how many are full.
    pub fn preload(&mut self, progress: &mut dyn FnMut(usize)) -> Result<(), ReadError> {
        let sizes = bank_sizes(&self.program).into_iter().enumerate();
        let mut ids = sizes.flat_map(|(bank, size)| (0..size).map(move |expert| ExpertId { bank, expert }));
        loop {
            while self.reader.loading().len() < MOST_LOADING
                && !self.free.is_empty()
                && let Some(id) = ids.find(|&id| self.lease(id).is_none())
            {
                self.start_load(id, None);
            }
            if self.reader.loading().len() == 0 {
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
        // A cache that has room for everything evicts nothing, and need not learn.
        if self.slots < self.leases.iter().map(Vec::len).sum() {
            self.policy.observe(bank.0, ids, self.program.banks[bank.0].used);
        }
        let early = self.release_expected(|id| id.bank == bank.0);
        Fetch::new(self, bank.0, ids, &early)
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

    /// Returns false if every slot is in use. Only the `running` bank can have leases out.
    pub(crate) fn start_load(&mut self, id: ExpertId, running: Option<usize>) -> bool {
        let Some(slot) = self.take_slot(running) else { return false };
        self.reader.start(id, slot, self.program.banks[id.bank].experts[id.expert].matrices());
        true
    }

    fn take_slot(&mut self, running: Option<usize>) -> Option<Slot> {
        if let Some(slot) = self.free.pop() {
            return Some(slot);
        }
        let idle = |id: &ExpertId| Some(id.bank) != running || self.lease(*id).is_some_and(Lease::is_last);
        let victim = self.policy.coldest(self.evictable.iter().copied().filter(idle))?;
        let entry = &mut self.leases[victim.bank][victim.expert];
        let slot = entry.take()?.into_slot().map_err(|lease| *entry = Some(lease)).ok()?;
        self.evictable.retain(|&id| id != victim);
        Some(slot)
    }

    /// Takes in a load that has ended, if one has. With `wait`, it waits for some progress first.
    pub(crate) fn land(&mut self, wait: bool) -> Option<(ExpertId, Result<(), ReadError>)> {
        let (id, outcome) = self.reader.poll(wait)?;
        match outcome {
            Ok(lease) => {
                self.leases[id.bank][id.expert] = Some(lease);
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
