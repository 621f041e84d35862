//! Misses on whole traces, real and simulated.

mod common;

use std::path::{Path, PathBuf};

use common::{Evict, Trace};
use forebay_eviction::{ExpertId, Policy};
use npyz::WriterBuilder;

struct Lru {
    last_use: Vec<Vec<u32>>,
    clock: u32,
}

impl Evict for Lru {
    fn observe(&mut self, bank: usize, ids: &[u32], _: usize) {
        for &id in ids {
            self.clock += 1;
            self.last_use[bank][id as usize] = self.clock;
        }
    }

    fn coldest(&self, candidates: impl Iterator<Item = ExpertId>) -> Option<ExpertId> {
        candidates.min_by_key(|id| self.last_use[id.bank][id.expert])
    }
}

fn lru(trace: &Trace, slots: usize) -> f64 {
    let last_use = trace.experts_per_bank().iter().map(|&experts| vec![0; experts]).collect();
    trace.replay(slots, Lru { last_use, clock: 0 })
}

fn ours(trace: &Trace, slots: usize) -> f64 {
    trace.replay(slots, Policy::new(&trace.experts_per_bank()))
}

/// LRU's misses and the policy's, with a share of all experts cached.
fn compare(names: &[&str], percent: usize) -> (f64, f64) {
    let paths: Vec<_> =
        names.iter().map(|name| forebay_testbed::shared(&format!("traces/{name}.npy"))).collect();
    let trace = Trace::load(&paths).unwrap();
    let slots = trace.experts_per_bank().iter().sum::<usize>() * percent / 100;
    let (lru, ours) = (lru(&trace, slots), ours(&trace, slots));
    println!("{names:?} at {percent}%: {ours:.1} against {lru:.1}, {:.3}x", ours / lru);
    (lru, ours)
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_v4_chained_beats_lru() {
    for names in [["v4flash_html", "v4flash_json"], ["v4flash_json", "v4flash_html"]] {
        for (percent, limit) in [(10, 0.90), (25, 0.96)] {
            let (lru, ours) = compare(&names, percent);
            assert!(ours <= limit * lru);
        }
    }
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_no_trace_is_much_worse_than_lru() {
    // LRU's misses at 10, 25 and 50%, from an independent simulator.
    for (name, published) in [
        ("v4flash_html", [90.1, 40.1, 9.9]),
        ("v4flash_json", [98.0, 20.9, 8.3]),
        ("gptoss120b_code", [75.8, 36.6, 10.9]),
        ("v2lite_mixed", [121.4, 94.7, 53.1]),
        ("qwen3_30b_top6", [144.3, 45.9, 10.3]),
    ] {
        for percent in [2, 10, 25, 35, 50, 70] {
            let (lru, ours) = compare(&[name], percent);
            assert!(ours <= 1.03 * lru);
            if let Some(column) = [10, 25, 50].iter().position(|&known| known == percent) {
                assert!((lru - published[column]).abs() < 0.051);
            }
        }
    }
}

fn normal(rng: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

/// The routing of the eight-layer V4 benchmark: tokens are independent, and all banks but the first
/// have favourites.
fn independent(seed: u64) -> Trace {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut gains = vec![1.0; 8 * 256];
    gains[256..].fill_with(|| (0.5 * normal(&mut rng)).exp());
    let mut ids = Vec::new();
    for gains in gains.chunks(256).cycle().take(128 * 8) {
        let mut scores: Vec<(f64, u32)> = gains.iter().map(|gain| gain * normal(&mut rng)).zip(0..).collect();
        scores.select_nth_unstable_by(6, |a, b| b.0.total_cmp(&a.0));
        ids.extend(scores[..6].iter().map(|score| score.1));
    }
    Trace { banks: 8, used: 6, ids }
}

#[test]
fn learns_popularity_when_tokens_are_independent() {
    let traces = [1, 2, 3, 4].map(independent);
    for (slots, limit) in [(600, 150.0), (230, 330.0)] {
        let megabytes = |run: fn(&Trace, usize) -> f64| {
            traces.iter().map(|trace| run(trace, slots) * 13.37).sum::<f64>() / traces.len() as f64
        };
        let (lru, ours) = (megabytes(lru), megabytes(ours));
        println!("{slots} slots: {ours:.0} MB a token against {lru:.0}");
        assert!(ours < limit && limit < lru);
    }
}

#[test]
fn follows_a_working_set_that_moves() {
    let mut rng = fastrand::Rng::with_seed(1);
    let ids = (0..400 * 4 * 2).map(|i| (i / 8 / 4 + rng.u32(0..8)) % 128).collect();
    let trace = Trace { banks: 4, used: 2, ids };
    // The set has 32 experts, and one new expert enters it per token. Old favourites must make way.
    for slots in [48, 96] {
        assert!(ours(&trace, slots) < 1.1, "{slots} slots");
    }
}

#[test]
fn anticipates_a_passage_that_repeats() {
    // Each expert comes once in 32 tokens, so frequency says nothing and recency misleads.
    let trace = Trace { banks: 4, used: 2, ids: (0..320 * 8).map(|i| i / 8 % 32 * 2 + i % 2).collect() };
    assert_eq!(lru(&trace, 128), 8.0);
    assert!(ours(&trace, 128) < 5.0);
}

fn save<T: npyz::AutoSerialize>(path: &Path, shape: &[u64], order: npyz::Order, values: &[T]) -> PathBuf {
    let options = npyz::WriteOptions::new().default_dtype().shape(shape).order(order);
    let mut writer = options.writer(std::fs::File::create(path).unwrap()).begin_nd().unwrap();
    values.iter().for_each(|value| writer.push(value).unwrap());
    writer.finish().unwrap();
    path.to_owned()
}

#[test]
fn traces_chain_in_either_memory_order() {
    let dir = tempfile::tempdir().unwrap();
    let first = save::<u16>(&dir.path().join("c"), &[1, 2, 2], npyz::Order::C, &[0, 1, 2, 3]);
    let second = save::<u16>(&dir.path().join("f"), &[1, 2, 2], npyz::Order::Fortran, &[4, 6, 5, 7]);
    assert_eq!(Trace::load(&[first, second]).unwrap().ids, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn bad_traces_are_named() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name: &str| dir.path().join(name);
    let zeros = |name, shape: &[u64]| {
        save(&path(name), shape, npyz::Order::C, &vec![0_u16; shape.iter().product::<u64>() as usize])
    };
    let good = zeros("good", &[2, 3, 2]);
    let bytes = std::fs::read(&good).unwrap();
    std::fs::write(path("short"), &bytes[..bytes.len() - 1]).unwrap();
    std::fs::write(path("text"), "1,2,3,4,5,6").unwrap();
    for bad in [
        path("absent"),
        path("short"),
        path("text"),
        zeros("flat", &[12]),
        zeros("empty", &[0, 3, 2]),
        zeros("other model", &[2, 2, 3]),
        save(&path("floats"), &[1, 3, 2], npyz::Order::C, &[0_f32; 6]),
    ] {
        let message = Trace::load(&[good.clone(), bad.clone()]).err().unwrap();
        assert!(message.contains(bad.to_str().unwrap()), "{message}");
    }
}
