//! Memory whose use depends on the client: unread events, grammars, and what a reply keeps of its request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::request::Failure;

/// What all claims together may hold beyond their allowances.
pub const SIZE: usize = 32 << 20;
/// What new claims leave for those that grow, so that a request is turned away before a reply fails.
pub const RESERVE: usize = 8 << 20;
/// What a claim may hold whatever the others do.
pub const ALLOWANCE: usize = 32 << 10;
/// The same for the compiled grammar of a reply that has started. A usual one needs no more.
pub const GRAMMAR_ALLOWANCE: usize = 2 << 20;

#[derive(Clone, Default)]
pub struct Pool(Arc<AtomicUsize>);

/// Bytes that are counted until it is dropped.
pub struct Claim {
    pool: Pool,
    bytes: usize,
    allowance: usize,
}

impl Pool {
    pub fn claim(&self, bytes: usize) -> Result<Claim, Failure> {
        let mut claim = Claim { pool: self.clone(), bytes: 0, allowance: ALLOWANCE };
        if claim.resize_within(bytes, SIZE - RESERVE) { Ok(claim) } else { Err(Failure::Crowded) }
    }

    /// An empty claim for a reply that has started. The plan has its allowance only for those.
    pub fn claim_for_grammar(&self) -> Claim {
        Claim { pool: self.clone(), bytes: 0, allowance: GRAMMAR_ALLOWANCE }
    }
}

impl Claim {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether there was room. Shrinking always succeeds.
    pub fn resize(&mut self, bytes: usize) -> bool {
        self.resize_within(bytes, SIZE)
    }

    fn resize_within(&mut self, bytes: usize, size: usize) -> bool {
        let (old, new) = (self.bytes.saturating_sub(self.allowance), bytes.saturating_sub(self.allowance));
        let change = |used: usize| (used - old).checked_add(new).filter(|&used| used <= size);
        let fits =
            old == new || self.pool.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).is_ok();
        if fits {
            self.bytes = bytes;
        }
        fits
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_leaves_each_claim_its_allowance() {
        let pool = Pool::default();
        let (mut greedy, mut modest) = (pool.claim(0).unwrap(), pool.claim(0).unwrap());
        assert!(!greedy.resize(usize::MAX) && !greedy.resize(SIZE + ALLOWANCE + 1));
        assert!(greedy.resize(SIZE + ALLOWANCE));
        assert!(modest.resize(ALLOWANCE) && !modest.resize(ALLOWANCE + 1));
        assert!(greedy.resize(SIZE - RESERVE + ALLOWANCE) && pool.claim(ALLOWANCE + 1).is_err());
        drop(greedy);
        assert!(modest.resize(SIZE + ALLOWANCE));
    }
}
