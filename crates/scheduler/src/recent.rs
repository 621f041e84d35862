//! Speeds and hit rates over the last few seconds of work. They stand still while there is none.

use std::time::Duration;

use forebay_engine::Engine;

use crate::Figure;

/// The seconds of work after which a step counts half.
const HALF_LIFE: f64 = 1.0;

/// One sum over another, of terms that fade.
#[derive(Clone, Copy, Default)]
struct Ratio(f64, f64);

impl Ratio {
    fn add(&mut self, above: f64, below: f64, seconds: f64) {
        if below > 0.0 {
            let kept = (-seconds / HALF_LIFE).exp2();
            *self = Self(self.0 * kept + above, self.1 * kept + below);
        }
    }
}

pub struct Recent {
    decode: Ratio,
    prefill: Ratio,
    read: Ratio,
    /// In RAM and in VRAM.
    hits: [Ratio; 2],
    /// The engine's totals after the last step.
    bytes_read: u64,
    counts: [(u64, u64); 2],
}

fn counts(engine: &Engine) -> [(u64, u64); 2] {
    [engine.counts(), engine.traffic().unwrap_or_default().counts].map(|it| (it.hits, it.misses))
}

impl Recent {
    pub fn new(engine: &Engine) -> Self {
        let (none, bytes_read, counts) = (Ratio::default(), engine.bytes_read(), counts(engine));
        Self { decode: none, prefill: none, read: none, hits: [none; 2], bytes_read, counts }
    }

    /// Follows a step of so many rows.
    pub fn learn(&mut self, engine: &Engine, rows: usize, only_decode: bool, time: Duration) {
        let seconds = time.as_secs_f64();
        let speed = if only_decode { &mut self.decode } else { &mut self.prefill };
        speed.add(rows as f64, seconds, seconds);

        let (bytes_read, counts) = (engine.bytes_read(), counts(engine));
        self.read.add((bytes_read - self.bytes_read) as f64, seconds, seconds);
        for ((rate, now), before) in self.hits.iter_mut().zip(counts).zip(self.counts) {
            let (hits, misses) = (now.0 - before.0, now.1 - before.1);
            rate.add(hits as f64, (hits + misses) as f64, seconds);
        }
        (self.bytes_read, self.counts) = (bytes_read, counts);
    }

    /// Without those that nothing has been measured for.
    pub fn figures(&self) -> impl Iterator<Item = Figure> {
        const HITS: &str = "The share of experts lately found in a cache.";
        let ratios = [
            ("decode_tokens_per_second", "Of recent steps that only decoded.", None, self.decode),
            ("prefill_tokens_per_second", "Of recent steps that read a prompt.", None, self.prefill),
            ("checkpoint_read_bytes_per_second", "Weights read in recent steps.", None, self.read),
            ("expert_hit_rate", HITS, Some("ram"), self.hits[0]),
            ("expert_hit_rate", HITS, Some("vram"), self.hits[1]),
        ];
        let known = ratios.into_iter().filter(|(.., Ratio(_, below))| *below > 0.0);
        known.map(|(name, help, tier, Ratio(above, below))| Figure { name, help, tier, value: above / below })
    }
}
