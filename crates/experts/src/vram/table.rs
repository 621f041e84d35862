//! Which experts are in an accelerator's slots, and which goes next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use forebay_device::{Accelerator, Error, VramLease, VramSlot};
use forebay_eviction::ExpertId;

use super::HORIZON;
use crate::Cache;

/// How much dearer it is to get an expert back from disk than from RAM.
const DISK_COST: f32 = 32.0;

/// The slots that one request may spend time on ranking. A larger table is ranked less often.
const RANKED_AT_ONCE: usize = 256;

/// An expert whose loss has grown by more than this since it was ranked goes back in line. Less
/// comes from its bank's turn drawing near.
const STALE: f32 = 1.5;

/// The expert that would be evicted next.
#[derive(Clone, Copy)]
pub struct Victim {
    id: ExpertId,
    /// What its eviction loses, in uses of an expert in RAM for each token.
    pub loss: f32,
    /// Whether it deserves a place in memory, and has no other.
    pub sole: bool,
}

pub struct Table {
    /// By bank and expert.
    leases: Vec<Vec<Option<VramLease>>>,
    /// By slot.
    tenants: Vec<Option<ExpertId>>,
    /// By slot: whether its expert must stay for now.
    held: Vec<bool>,
    /// All that have been held since the last [`Table::renew`].
    holds: Vec<ExpertId>,
    /// Taken from the end, where the first slots are, since scratch borrows the last.
    free: Vec<VramSlot>,
    lent: Vec<VramSlot>,
    /// By the bits of their loss when they were ranked. Some have since gone, or are held.
    cold: BinaryHeap<Reverse<(u32, ExpertId)>>,
    renewals: usize,
    /// The bank that a long step has reached. The step will use nearly all experts of later ones.
    pub reached: Option<usize>,
    /// Whether RAM is a cache too, and not only a passage.
    backed: bool,
}

impl Table {
    pub fn new(cache: &Cache, mut slots: Vec<VramSlot>, backed: bool) -> Self {
        slots.reverse();
        Self {
            leases: cache.program.banks.iter().map(|bank| vec![None; bank.experts.len()]).collect(),
            tenants: vec![None; slots.len()],
            held: vec![false; slots.len()],
            cold: BinaryHeap::with_capacity(slots.len()),
            free: slots,
            lent: Vec::new(),
            holds: Vec::new(),
            renewals: 0,
            reached: None,
            backed,
        }
    }

    /// The slots that are not lent.
    pub fn usable(&self) -> usize {
        self.tenants.len() - self.lent.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn lease(&self, id: ExpertId) -> Option<&VramLease> {
        self.leases[id.bank][id.expert].as_ref()
    }

    fn judge(&self, cache: &Cache, id: ExpertId) -> Victim {
        let worth = cache.policy.worth(id);
        let alone = self.backed && cache.lease(id).is_none();
        let excess = if alone { (worth - cache.least_worth()).max(0.0) } else { 0.0 };
        let coming = if self.reached.is_some_and(|bank| bank < id.bank) { 1.0 / HORIZON } else { 0.0 };
        Victim { id, loss: worth + coming + DISK_COST * excess, sole: excess > 0.0 }
    }

    /// Keeps an expert that is present from being evicted.
    pub fn hold(&mut self, id: ExpertId) {
        if let Some(lease) = &self.leases[id.bank][id.expert] {
            self.held[lease.index()] = true;
            self.holds.push(id);
        }
    }

    /// Lets an expert be evicted again. Every wave that reads it must have been queued.
    pub fn release(&mut self, cache: &Cache, id: ExpertId) {
        if let Some(lease) = &self.leases[id.bank][id.expert]
            && std::mem::take(&mut self.held[lease.index()])
        {
            self.cold.push(Reverse((self.judge(cache, id).loss.to_bits(), id)));
        }
    }

    /// Follows a lesson of the policy, and holds only `held`.
    pub fn renew(&mut self, cache: &Cache, held: impl Iterator<Item = ExpertId>) {
        self.renewals += 1;
        if self.reached.is_some() || self.renewals * RANKED_AT_ONCE >= self.tenants.len() {
            self.rank(cache);
        }
        while let Some(id) = self.holds.pop() {
            self.release(cache, id);
        }
        held.for_each(|id| self.hold(id));
    }

    /// Orders all experts by what the policy now thinks of them, and holds none.
    fn rank(&mut self, cache: &Cache) {
        self.held.fill(false);
        self.holds.clear();
        self.renewals = 0;
        let mut cold = std::mem::take(&mut self.cold).into_vec();
        cold.clear();
        let tenants = self.tenants.iter().flatten();
        cold.extend(tenants.map(|&id| Reverse((self.judge(cache, id).loss.to_bits(), id))));
        self.cold = cold.into();
    }

    /// The coldest expert that is not held.
    pub fn victim(&mut self, cache: &Cache) -> Option<Victim> {
        loop {
            let &Reverse((ranked, id)) = self.cold.peek()?;
            let idle = self.lease(id).is_some_and(|lease| !self.held[lease.index()]);
            let victim = idle.then(|| self.judge(cache, id));
            if victim.is_some_and(|victim| victim.loss <= f32::from_bits(ranked) * STALE) {
                return victim;
            }
            self.cold.pop();
            self.cold.extend(victim.map(|victim| Reverse((victim.loss.to_bits(), id))));
        }
    }

    /// A free slot, or else the victim's.
    pub fn take(&mut self, cache: &mut Cache) -> Option<VramSlot> {
        self.free.pop().or_else(|| {
            let id = self.victim(cache)?.id;
            self.remove(cache, id).map(into_slot)
        })
    }

    /// The expert is held.
    pub fn insert(&mut self, cache: &mut Cache, id: ExpertId, lease: VramLease) {
        cache.set_above(id, true);
        self.tenants[lease.index()] = Some(id);
        self.leases[id.bank][id.expert] = Some(lease);
        self.hold(id);
    }

    pub fn remove(&mut self, cache: &mut Cache, id: ExpertId) -> Option<VramLease> {
        let lease = self.leases[id.bank][id.expert].take()?;
        cache.set_above(id, false);
        self.tenants[lease.index()] = None;
        Some(lease)
    }

    /// Empties the last `count` slots for a step's scratch, and takes back any others that were lent.
    /// Their experts move over colder ones. Nothing may be held.
    pub fn lend(
        &mut self,
        cache: &mut Cache,
        device: &mut dyn Accelerator,
        count: usize,
    ) -> Result<(), Error> {
        if count == self.lent.len() {
            return Ok(());
        }
        let first = self.tenants.len() - count;
        self.free.append(&mut self.lent);
        self.free.sort_unstable_by_key(|slot| Reverse(slot.index()));
        self.lent.extend(self.free.extract_if(.., |slot| slot.index() >= first));

        let mut displaced: Vec<_> =
            self.tenants[first..].iter().flatten().map(|&id| self.judge(cache, id)).collect();
        displaced.sort_unstable_by(|a, b| b.loss.total_cmp(&a.loss));
        displaced.iter().for_each(|victim| self.hold(victim.id));
        for Victim { id, loss, .. } in displaced {
            let from = self.remove(cache, id).expect("a tenant has a lease");
            let stays = !self.free.is_empty() || self.victim(cache).is_some_and(|other| other.loss < loss);
            if stays && let Some(to) = self.take(cache) {
                let lease = device.relocate(&from, to)?;
                self.insert(cache, id, lease);
            }
            self.lent.push(into_slot(from));
        }
        self.rank(cache);
        Ok(())
    }

    /// Starts again with empty slots, for a device that has nothing queued.
    pub fn forget(&mut self, cache: &mut Cache) {
        self.tenants.iter().flatten().for_each(|&id| cache.set_above(id, false));
        *self = Self::new(cache, VramSlot::all(self.tenants.len()), self.backed);
    }
}

fn into_slot(lease: VramLease) -> VramSlot {
    lease.into_slot().ok().expect("an expert is held until its wave is queued")
}
