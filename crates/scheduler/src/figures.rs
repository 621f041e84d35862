//! What the scheduler reports.

use forebay_engine::Engine;
use forebay_prefix::Prefixes;

use crate::Figure;

/// Since the start.
#[derive(Default)]
pub struct Totals {
    pub prefilled: usize,
    pub cached: usize,
    pub generated: usize,
    pub steps: usize,
    pub preemptions: usize,
    pub faults: usize,
}

pub fn list(totals: &Totals, running: usize, engine: &Engine, prefixes: &Prefixes) -> Vec<Figure> {
    let (size, free, usage) = (engine.plan().state, engine.pool().free(), prefixes.usage());
    let plain = [
        ("prefill_tokens_total", "Prompt tokens computed.", totals.prefilled),
        ("cached_tokens_total", "Prompt tokens taken from the prefix cache.", totals.cached),
        ("generated_tokens_total", "Tokens sampled.", totals.generated),
        ("steps_total", "Batches run.", totals.steps),
        ("preemptions_total", "Times that a reply gave up its state and waited.", totals.preemptions),
        ("faults_total", "Replies on which the engine failed.", totals.faults),
        ("replies_running", "Replies that have state on the device.", running),
        ("state_pages", "Pages of 256 positions on the device.", size.pages),
        ("state_pages_used", "Pages that replies hold.", size.pages - free.pages - usage.idle_pages),
        ("state_slots", "Replies that can run together.", size.blocks),
        ("state_slots_used", "Slots that replies hold.", size.blocks - free.blocks),
        ("checkpoint_read_bytes_total", "Bytes of weights read.", engine.bytes_read() as usize),
    ];
    let mut figures =
        plain.map(|(name, help, value)| Figure { name, help, tier: None, value: value as f64 }).to_vec();
    let mut by_tier = |name, help, values: &[(&'static str, u64)]| {
        figures.extend(values.iter().map(|&(tier, value)| Figure {
            name,
            help,
            tier: Some(tier),
            value: value as f64,
        }));
    };
    let held = [("device", usage.device_bytes), ("ram", usage.ram_bytes), ("disk", usage.disk_bytes)];
    by_tier("prefix_cache_bytes", "State that only the prefix cache holds.", &held);
    let vram = engine.traffic().map(|traffic| ("vram", traffic.counts));
    let counts = || std::iter::once(("ram", engine.counts())).chain(vram);
    by_tier(
        "expert_hits_total",
        "Experts found in a cache.",
        &Vec::from_iter(counts().map(|(tier, it)| (tier, it.hits))),
    );
    by_tier(
        "expert_misses_total",
        "Experts not found there.",
        &Vec::from_iter(counts().map(|(tier, it)| (tier, it.misses))),
    );
    figures
}
