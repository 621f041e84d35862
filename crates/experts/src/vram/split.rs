//! What the link and the processor would take for a miss. Times are in seconds.

use std::time::{Duration, Instant};

/// First guesses, in bytes of weights a second for each thread: to read them, and to multiply them
/// with one row.
const READ_RATE: f64 = 6e9;
const MULTIPLY_RATE: f64 = 25e9;

/// A wave that is expected to take this long is believed at once. A shorter one counts for less.
const TELLING_WAVE: f64 = 5e-3;
const LEAST_PACE: f64 = 0.05;
const GAP_PACE: f64 = 0.25;

/// Workers that have been idle for longer may be asleep, and the next wave then pays for waking them.
const DROWSY: Duration = Duration::from_millis(2);

/// What a request that it could have helped with takes off the processor's estimates. A slow spell would otherwise put it
/// out of work for good, since only its work corrects them.
const FORGIVENESS: f64 = 0.01;

/// The size of some experts' work.
#[derive(Clone, Copy, Default)]
pub struct Work {
    bytes: f64,
    /// Each expert's bytes times its choices.
    products: f64,
}

impl Work {
    pub fn new(bytes: usize, choices: usize) -> Self {
        Self { bytes: bytes as f64, products: bytes as f64 * choices as f64 }
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self { bytes: a.bytes + b.bytes, products: a.products + b.products })
    }
}

/// The processor's speed, learned from the waves that it runs.
pub struct Processor {
    per_byte: f64,
    per_product: f64,
}

impl Processor {
    pub fn new(threads: usize) -> Self {
        let threads = threads as f64;
        Self { per_byte: 1.0 / (READ_RATE * threads), per_product: 1.0 / (MULTIPLY_RATE * threads) }
    }

    pub fn time(&self, work: Work) -> f64 {
        self.per_byte * work.bytes + self.per_product * work.products
    }

    /// Follows a request with several misses, all uploaded. `best` is as fast as it is believed to get.
    pub fn forgive(&mut self, best: &Self) {
        let lower = |term: f64, least: f64| (term * (1.0 - FORGIVENESS)).max(least.min(term));
        self.per_byte = lower(self.per_byte, best.per_byte);
        self.per_product = lower(self.per_product, best.per_product);
    }

    /// Learns from a wave that began after the processor had been `idle`. One that had to wake the workers says
    /// nothing of a processor in regular use, unless it is long.
    pub fn observe(&mut self, work: Work, took: f64, idle: Duration) {
        if idle < DROWSY || took > DROWSY.as_secs_f64() / 2.0 {
            self.learn(work, took);
        }
    }

    /// Each term takes the blame for the error by its share of the estimate. The error is bounded,
    /// so that one wave that was descheduled does not put the processor out of work.
    fn learn(&mut self, work: Work, took: f64) {
        let expected = self.time(work);
        let pace = (expected / TELLING_WAVE).clamp(LEAST_PACE, 1.0);
        let error = (took / expected).clamp(0.25, 4.0).powf(pace);
        let reading = self.per_byte * work.bytes / expected;
        self.per_byte *= error.powf(reading);
        self.per_product *= error.powf(1.0 - reading);
    }
}

/// The price of one upload.
#[derive(Clone, Copy)]
pub struct Upload {
    /// On the link.
    pub time: f64,
    /// On the host, which waits for a copy from memory that is not pinned.
    pub blocks: f64,
}

/// When the link will be idle, and how long the device works between two requests.
pub struct Link {
    epoch: Instant,
    idle_at: f64,
    last_upload: f64,
    /// When the experts of the last request were expected to be done.
    served_at: f64,
    /// For each row: of short steps, and of long ones.
    gaps: [Option<f64>; 2],
}

impl Link {
    pub fn new() -> Self {
        Self { epoch: Instant::now(), idle_at: 0.0, last_upload: 0.0, served_at: 0.0, gaps: [None; 2] }
    }

    pub fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    /// When an upload that is queued now would start.
    pub fn idle_at(&self) -> f64 {
        self.idle_at.max(self.now())
    }

    /// To be called just before the upload is queued.
    pub fn queue(&mut self, upload: Upload) {
        (self.idle_at, self.last_upload) = (self.idle_at() + upload.time, upload.time);
    }

    /// Corrects the estimate by the number of uploads that are still queued.
    pub fn correct(&mut self, queued: usize) {
        let after = |uploads: usize| uploads as f64 * self.last_upload;
        let now = self.now();
        self.idle_at = self.idle_at.clamp(now + after(queued.saturating_sub(1)), now + after(queued));
    }

    /// The experts of a request are done once the host is here and the link has passed `uploaded_at`.
    pub fn served(&mut self, uploaded_at: f64) {
        self.served_at = uploaded_at.max(self.now());
    }

    /// The next request has come.
    pub fn requested(&mut self, long: bool, rows: usize) {
        let gap = (self.now() - self.served_at).max(0.0) / rows as f64;
        let mean = self.gaps[usize::from(long)].get_or_insert(gap);
        *mean += GAP_PACE * (gap - *mean);
    }

    pub fn gap(&self, long: bool, rows: usize) -> Option<f64> {
        self.gaps[usize::from(long)].map(|gap| gap * rows as f64)
    }

    /// Whether an upload ends the request sooner. Without it, the processor would be done at
    /// `done_at`, and `saved` of that is for this expert.
    pub fn is_quicker(&self, upload: Upload, saved: f64, done_at: f64) -> bool {
        upload.blocks < saved && self.idle_at() + upload.time < done_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_terms_are_learned_from_a_mix_of_waves() {
        let truth = Processor { per_byte: 1e-11, per_product: 1.5e-12 };
        let (decode, prefill) = (Work::new(13 << 20, 1), Work::new(500 << 20, 40));
        for threads in [1, 200] {
            let mut learner = Processor::new(threads);
            for _ in 0..6 {
                (0..8).for_each(|_| learner.learn(prefill, truth.time(prefill)));
                (0..200).for_each(|_| learner.learn(decode, truth.time(decode)));
            }
            for work in [decode, prefill] {
                assert!((learner.time(work) / truth.time(work) - 1.0).abs() < 0.1, "from {threads} threads");
            }
        }
    }

    #[test]
    fn neither_sleeping_workers_nor_a_slow_spell_put_the_processor_out_of_work() {
        let (best, work) = (Processor::new(16), Work::new(2 << 20, 1));
        let (mut learner, quick) = (Processor::new(16), best.time(work));
        (0..100).for_each(|_| learner.observe(work, 10.0 * quick, DROWSY));
        assert_eq!(learner.time(work), quick);
        (0..100).for_each(|_| learner.observe(work, 10.0 * quick, Duration::ZERO));
        assert!(learner.time(work) > 9.0 * quick);
        (0..1000).for_each(|_| learner.forgive(&best));
        assert_eq!(learner.time(work), quick);
    }

    #[test]
    fn uploads_stop_where_the_link_would_finish_after_the_processor() {
        let uploads = |misses: usize, queued: usize, upload: Upload| {
            let mut link = Link::new();
            (0..queued).for_each(|_| link.queue(upload));
            let mut left = misses;
            while link.is_quicker(upload, 130.0, link.now() + 130.0 * left as f64) {
                link.queue(upload);
                left -= 1;
            }
            misses - left
        };
        let pinned = Upload { time: 244.0, blocks: 0.0 };
        assert_eq!([1, 2, 6, 100].map(|misses| uploads(misses, 0, pinned)), [0, 1, 2, 35]);
        assert_eq!(uploads(6, 2, pinned), 1);
        assert_eq!(uploads(100, 0, Upload { time: 244.0, blocks: 244.0 }), 0);
    }
}
