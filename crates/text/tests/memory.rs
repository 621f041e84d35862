//! The memory bound against a counting allocator, which needs a process to itself.

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "text/model.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use forebay_text::memory_bound;
use model::{Model, alphabet, gguf_keys, toy_tokenizer};
use serde_json::{Value, json};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// What glibc takes for a block.
fn cost(layout: Layout) -> usize {
    (layout.size() + 8).next_multiple_of(16).max(32)
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(cost(layout), Relaxed) + cost(layout), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(cost(layout), Relaxed);
        // SAFETY: `block` came from `System` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn loading_and_a_long_prompt_stay_within_the_bound() {
    // The dearest case for its size: no whitespace in the file, and hash tables that have just doubled.
    const TOKENS: usize = (1 << 17) / 8 * 7 + 1;
    let mut tokens = alphabet();
    let mut merges = Vec::new();
    for n in 0..TOKENS - 256 {
        let (left, right) = (tokens[n / 12 + 255].clone(), tokens[n % 12 + 64].clone());
        merges.push(format!("{left} {right}"));
        tokens.push(left + &right);
    }
    let mut file = toy_tokenizer();
    file["added_tokens"] = json!([]);
    file["model"] = json!({"vocab": tokens.into_iter().zip(0..).collect::<Value>(), "merges": merges});
    let text = "Why is the sea salty? 1 2 3\n".repeat(8000);

    for model in [Model::gguf(gguf_keys(&file, "gpt-2")), Model::folder(json!({"tokenizer.json": file}))] {
        let before = LIVE.load(Relaxed);
        PEAK.store(before, Relaxed);
        model.tokenizer().encode(&text).unwrap();
        let (peak, bound) = ((PEAK.load(Relaxed) - before) as u64, memory_bound(&model.checkpoint));
        assert!(peak <= bound && bound < 3 * peak, "a peak of {peak} bytes against a bound of {bound}");
    }
}
