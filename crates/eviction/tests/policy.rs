//! The policy's answers after single steps, and its memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use forebay_eviction::{ExpertId, Policy};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` took the pointer from the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The experts of bank 0 that are left when all but `keep` have been evicted.
fn survivors(policy: &Policy, experts: usize, keep: usize) -> Vec<usize> {
    let mut left: Vec<_> = (0..experts).collect();
    while left.len() > keep {
        let victim = policy.coldest(left.iter().map(|&expert| ExpertId { bank: 0, expert })).unwrap();
        left.retain(|&expert| expert != victim.expert);
    }
    left
}

/// 4,096 rows of 4 that touch all of 64 experts, and favour 20 to 27.
fn prefill_chunk(rng: &mut fastrand::Rng) -> Vec<u32> {
    (0..4096 * 4).map(|i| if i % 4 == 0 { rng.u32(20..28) } else { rng.u32(0..64) }).collect()
}

#[test]
fn a_prefill_chunk_informs_but_does_not_flush() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut policy = Policy::new(&[64]);
    policy.observe(0, &prefill_chunk(&mut rng), 4);
    assert_eq!(survivors(&policy, 64, 8), Vec::from_iter(20..28));

    let mut policy = Policy::new(&[64]);
    for _ in 0..100 {
        policy.observe(0, &[(); 4].map(|()| rng.u32(0..8)), 4);
    }
    policy.observe(0, &prefill_chunk(&mut rng), 4);
    assert_eq!(survivors(&policy, 64, 16), Vec::from_iter((0..8).chain(20..28)));
}

#[test]
fn every_sequence_of_a_batch_counts() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut policy = Policy::new(&[64]);
    for _ in 0..40 {
        let ids: Vec<_> = (0..8).flat_map(|sequence| [sequence * 8, rng.u32(0..64)]).collect();
        policy.observe(0, &ids, 2);
    }
    assert_eq!(survivors(&policy, 64, 8), Vec::from_iter((0..64).step_by(8)));
}

#[test]
fn the_bank_with_the_longest_wait_yields_first() {
    let mut policy = Policy::new(&[4; 3]);
    for step in 0..300 {
        policy.observe(step % 3, &[0, 1], 2);
        let coldest = policy.coldest((0..3).map(|bank| ExpertId { bank, expert: 0 })).unwrap();
        assert!(step < 150 || coldest.bank == step % 3);
    }
}

#[test]
fn ties_do_not_depend_on_the_order_of_candidates() {
    let policy = Policy::new(&[2, 2]);
    let ids = [(0, 1), (1, 0), (1, 1)].map(|(bank, expert)| ExpertId { bank, expert });
    assert_eq!(policy.coldest(ids.into_iter()), Some(ids[0]));
    assert_eq!(policy.coldest(ids.into_iter().rev()), Some(ids[0]));
    assert_eq!(policy.coldest(std::iter::empty()), None);
}

#[test]
fn any_steps_leave_it_sound_and_within_its_bytes() {
    let experts = [1, 11, 512, 64];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut ids = Vec::with_capacity(4096 * 16);
    let before = ALLOCATED.get();
    let mut policy = Policy::new(&experts);
    for _ in 0..400 {
        let bank = rng.usize(0..experts.len());
        let (rows, used) = ([0, 1, 1, 1, 1, 7, 37, 4096][rng.usize(0..8)], rng.usize(1..=16));
        ids.clear();
        ids.extend((0..rows * used).map(|_| rng.u32(0..experts[bank] as u32)));
        policy.observe(bank, &ids, used);
        // A worth that is not finite would never be chosen.
        let id = ExpertId { bank, expert: rng.usize(0..experts[bank]) };
        assert_eq!(policy.coldest(std::iter::once(id)), Some(id));
    }
    assert!(ALLOCATED.get() - before + size_of::<Policy>() <= Policy::bytes(&experts));
    assert!(Policy::bytes(&[256; 58]) < 3 << 20);
}
