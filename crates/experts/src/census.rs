//! Where each expert is and how often it is chosen, for other threads to read at any time.
//!
//! Only the cache's thread writes, so every update is a plain load and store. A reader may see one
//! half done, which is good enough for a picture.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use forebay_program::Bank;

/// The tokens after which a choice counts half.
const HALF_LIFE: usize = 128;

/// What a new choice counts, so that halving keeps its fractions.
const CHOICE: u32 = 256;

/// The fastest place that holds an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Only the checkpoint.
    Disk,
    /// The cache in RAM.
    Ram,
    /// An accelerator's memory.
    Vram,
}

#[derive(Default)]
struct Entry {
    in_ram: AtomicBool,
    in_vram: AtomicBool,
    choices: AtomicU32,
}

/// Of one bank.
pub struct Census {
    entries: Vec<Entry>,
    used: usize,
    /// Since the last halving.
    tokens: AtomicUsize,
    settled: AtomicBool,
}

impl Census {
    pub(crate) fn new(bank: &Bank) -> Self {
        Self::sized(bank.experts.len(), bank.used)
    }

    fn sized(experts: usize, used: usize) -> Self {
        let entries = (0..experts).map(|_| Entry::default()).collect();
        Self { entries, used, tokens: AtomicUsize::new(0), settled: AtomicBool::new(false) }
    }

    /// By expert.
    pub fn tiers(&self) -> Vec<Tier> {
        let settled = self.settled.load(Relaxed);
        let tier = |entry: &Entry| match (settled || entry.in_vram.load(Relaxed), entry.in_ram.load(Relaxed))
        {
            (true, _) => Tier::Vram,
            (false, true) => Tier::Ram,
            (false, false) => Tier::Disk,
        };
        self.entries.iter().map(tier).collect()
    }

    /// By expert, the share of recent tokens that chose it. An accelerator that holds the whole
    /// bank shows the host no choices.
    pub fn heat(&self) -> Option<Vec<f32>> {
        if self.settled.load(Relaxed) {
            return None;
        }
        let choices: Vec<_> = self.entries.iter().map(|entry| entry.choices.load(Relaxed) as f32).collect();
        let tokens = choices.iter().sum::<f32>().max(1.0) / self.used as f32;
        Some(choices.into_iter().map(|choices| (choices / tokens).min(1.0)).collect())
    }

    pub(crate) fn set_in_ram(&self, expert: usize, present: bool) {
        self.entries[expert].in_ram.store(present, Relaxed);
    }

    pub(crate) fn set_in_vram(&self, expert: usize, present: bool) {
        self.entries[expert].in_vram.store(present, Relaxed);
    }

    pub(crate) fn settle(&self) {
        self.settled.store(true, Relaxed);
    }

    /// Counts the choices of a step's tokens.
    pub(crate) fn observe(&self, ids: &[u32]) {
        let mut tokens = self.tokens.load(Relaxed);
        for token in ids.chunks(self.used) {
            if tokens == HALF_LIFE {
                self.entries.iter().for_each(|it| it.choices.store(it.choices.load(Relaxed) / 2, Relaxed));
                tokens = 0;
            }
            for &id in token {
                let choices = &self.entries[id as usize].choices;
                choices.store(choices.load(Relaxed) + CHOICE, Relaxed);
            }
            tokens += 1;
        }
        self.tokens.store(tokens, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heat_is_the_share_of_recent_tokens_however_they_were_batched() {
        let ids = [[0, 1].repeat(HALF_LIFE), [0, 2].repeat(HALF_LIFE)].concat();
        for rows in [1, 7, ids.len()] {
            let census = Census::sized(4, 2);
            assert_eq!(census.heat().unwrap(), [0.0; 4]);
            ids.chunks(2 * rows).for_each(|step| census.observe(step));
            assert_eq!(census.heat().unwrap(), [1.0, 1.0 / 3.0, 2.0 / 3.0, 0.0]);
        }
    }
}
