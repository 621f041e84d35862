//! The memory that the plan counts on, against an allocator that counts.

#[path = "grammar/rig.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod rig;
#[path = "grammar/schemas.rs"]
#[allow(dead_code, reason = "the other tests use the rest")]
mod schemas;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use forebay_grammar::{COMPILE_BYTES, Calls};
use forebay_text::CallFormat;
use rig::{Rig, Start, demands, tool};
use schemas::{SAFE, chain, object};
use serde_json::{Value, json};

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The result, what it holds, and the peak on the way.
fn measure<T>(work: impl FnOnce() -> T) -> (T, usize, usize) {
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    let result = work();
    (result, HELD.load(Relaxed).saturating_sub(before), PEAK.load(Relaxed) - before)
}

/// Near the limits.
fn large() -> Vec<Value> {
    vec![
        object(1000, |_| json!({"type": "string"})),
        object(30, |index| json!({"type": "integer", "minimum": index % 3, "maximum": SAFE})),
        object(1, |_| json!({"enum": (0..4000).map(|index| format!("value {index}")).collect::<Value>()})),
        object(
            1,
            |_| json!({"type": "array", "items": {"type": "string", "maxLength": 1 << 20}, "maxItems": 1 << 20}),
        ),
        chain(40, |next| object(2, |_| json!({"$ref": next, "description": "Next"}))),
    ]
}

/// One test, since the allocator counts for all threads.
#[test]
fn guides_take_no_more_than_they_say() {
    schemas::on_a_large_stack(|| {
        for rig in [CallFormat::Hermes, CallFormat::QwenXml].map(|format| Rig::new(format, true)) {
            let compile = |schema| {
                rig.guide(Start::Answer, demands(&[tool("f", true, schema)], Calls::Required))
                    .unwrap()
                    .unwrap()
            };
            // The first also builds the tables.
            compile(json!({}));
            for schema in schemas::usual().into_iter().chain(large()) {
                let (guide, held, peak) = measure(|| compile(schema.clone()));
                assert!(held <= guide.bytes() && peak as u64 <= COMPILE_BYTES, "{held} and {peak} bytes");
                let open = schema.get("required").is_none();
                assert_eq!(
                    rig.follow(guide, &rig.spell(&rig.write(&[("f", json!({}))]), true)).is_ok(),
                    open
                );
            }
        }

        let rig = Rig::new(CallFormat::Hermes, true);
        let tools = [tool("f", true, json!({"properties": {"a": {"type": "string", "maxLength": 3000}}}))];
        let call = rig.write(&[("f", json!({"a": "x".repeat(3001)}))]);
        let (tokens, mut refused) = (rig.spell(&call, false), None);
        let (guide, held, peak) = measure(|| {
            let mut guide = rig.guide(Start::Answer, demands(&tools, Calls::Required)).unwrap().unwrap();
            refused = tokens.iter().position(|&token| {
                !rig.allowed(&mut guide).contains(&token) || guide.push(&rig.tokenizer, token).is_err()
            });
            guide
        });
        assert_eq!(refused, tokens.iter().rposition(|&token| rig.tokenizer.bytes(token) == b"x"));
        assert!(held <= guide.bytes() && peak < 14 << 20, "{held} and {peak} bytes");
    });
}
