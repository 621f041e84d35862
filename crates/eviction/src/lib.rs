//! Internal to Forebay: which cached expert to give up.

/// One routed expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExpertId {
    /// The MoE layer, counted in running order.
    pub bank: usize,
    /// The expert's number within the bank.
    pub expert: usize,
}

/// Estimates how soon each expert will be used again.
pub struct Policy {
    rates: Vec<Vec<f32>>,
}

impl Policy {
    /// A policy that has seen nothing.
    pub fn new(experts_per_bank: &[usize]) -> Self {
        Self { rates: experts_per_bank.iter().map(|&experts| vec![0.0; experts]).collect() }
    }

    /// A bank is about to run: `ids` holds `used` experts for each token of the step, oldest first.
    pub fn observe(&mut self, bank: usize, ids: &[u32], used: usize) {
        let step = 1.0 / (ids.len() / used).max(32) as f32;
        let keep = 1.0 - step * (ids.len() / used).min(16) as f32;
        self.rates[bank].iter_mut().for_each(|rate| *rate *= keep);
        ids.iter().for_each(|&id| self.rates[bank][id as usize] += step);
    }

    /// The candidate that is least worth keeping.
    pub fn coldest(&self, candidates: impl Iterator<Item = ExpertId>) -> Option<ExpertId> {
        candidates.min_by_key(|id| self.rates[id.bank][id.expert].to_bits())
    }

    /// An upper bound of its memory.
    pub fn bytes(experts_per_bank: &[usize]) -> usize {
        experts_per_bank.iter().map(|experts| 4 * experts + 64).sum()
    }
}
