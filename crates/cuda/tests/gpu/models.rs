//! Whole models: the processor's bits, wherever the experts are and however the tokens are batched.

use std::collections::BTreeSet;

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_engine::{Feed, Logits};
use forebay_testbed::Case;

use crate::rig::{PLAIN, PRECISIONS, Rig, Step, alone, each, fitting, together};

/// Slots in VRAM, slots in RAM, the processor's share, graphs, and the chunk.
type Placement = (Option<usize>, Option<usize>, Option<f64>, bool, usize);

const PLACEMENTS: [Placement; 10] = [
    (Some(1), Some(1), Some(0.0), true, 512),
    (Some(2), Some(3), Some(0.5), true, 3),
    (Some(7), None, Some(1.0), true, 512),
    (Some(7), Some(2), Some(0.5), false, 37),
    (None, Some(1), None, false, 2),
    (Some(1), None, Some(1.0), false, 37),
    (Some(2), None, Some(0.0), true, 512),
    (Some(7), Some(9), None, true, 20),
    (Some(17), None, Some(0.0), false, 512),
    (None, None, None, true, 37),
];

fn check_placements(rig: &Rig, steps: &[Step], precision: Precision, placements: &[Placement]) {
    let want = rig.wanted(steps, precision);
    for &placement @ (vram_slots, slots, cpu_share, graphs, chunk) in placements {
        let chunk = Some(chunk);
        let settings = Settings { vram_slots, slots, cpu_share, chunk, ..fitting(steps, precision) };
        let mut engine = rig.on_gpu(settings, graphs);
        rig.assert_plays(&mut engine, steps, &want, (precision, placement));
        let traffic = engine.traffic().unwrap();
        let settled = engine.plan().stages[0].plan.vram.as_ref().unwrap().settled;
        assert!(settled || traffic.counts.misses > 0, "{placement:?}");
        assert!(cpu_share != Some(0.0) || traffic.cpu_experts == 0, "{placement:?}");
    }
}

/// Decode in batches of changing size, from sequences that fork and end.
struct Churn {
    steps: usize,
    sequences: usize,
    /// Where sequences end.
    length: usize,
    /// A position that must be passed.
    past: usize,
}

impl Churn {
    const TEXTS: usize = 3;

    fn run(&self, settings: Settings) {
        let rig = Rig::of_case(Case::DeepseekV4);
        let want = (0..Self::TEXTS).map(|text| {
            let counts = (0..Self::TEXTS).map(|it| if it == text { self.length } else { 0 }).collect();
            rig.wanted(&[(counts, Logits::All)], settings.precision).remove(0)
        });
        let want: Vec<_> = want.collect();
        let settings = Settings { sequences: self.sequences + 1, context: Some(self.length), ..settings };
        let (mut engine, mut random) = (rig.on_gpu(settings, true), fastrand::Rng::with_seed(4));
        let mut live: Vec<_> =
            (0..self.sequences).map(|it| (it % Self::TEXTS, engine.start().unwrap())).collect();
        let (mut size, mut sizes, mut furthest) = (1, BTreeSet::new(), 0);
        for step in 0..self.steps {
            // Each size comes once. Then small ones are the most common, and all last long enough to be replayed.
            if step < self.sequences {
                size = step + 1;
            } else if random.u8(..6) == 0 {
                size = 1 + (random.f64().powi(6) * self.sequences as f64) as usize;
            }
            // The first sequence is in every step, and others take over its history.
            random.shuffle(&mut live[1..]);
            if random.u8(..8) == 0 {
                let from = if random.bool() { 0 } else { random.usize(..live.len()) };
                live[1] = (live[from].0, engine.fork(&live[from].1).unwrap());
            }
            for ended in live.iter_mut().filter(|it| it.1.tokens().len() == self.length) {
                *ended = (random.usize(..Self::TEXTS), engine.start().unwrap());
            }
            let places: Vec<_> = live[..size].iter().map(|it| (it.0, it.1.tokens().len())).collect();
            let tokens: Vec<_> = places.iter().map(|&(text, at)| rig.text(text, at..at + 1)).collect();
            let feeds = live.iter_mut().zip(&tokens);
            let feeds = feeds.map(|((_, sequence), tokens)| Feed { sequence, tokens, logits: Logits::Last });
            let mut rows = 0;
            let mut compare = |feed: usize, row: &[f32]| {
                let (text, at) = places[feed];
                let what = format_args!("step {step}, row {feed} of {size}, position {at}");
                rig.assert_same_bits(row, &want[text][at * Case::VOCAB..][..Case::VOCAB], what);
                (rows, furthest) = (rows + 1, furthest.max(at));
            };
            engine.run(&mut feeds.collect::<Vec<_>>(), &mut compare).unwrap();
            assert_eq!(rows, size);
            sizes.insert(size);
        }
        assert!(
            sizes.len() == self.sequences && furthest > self.past,
            "{sizes:?}, up to position {furthest}"
        );
        let traffic = engine.traffic().unwrap();
        assert!(settings.vram_slots.is_none() || (traffic.cpu_experts > 0 && traffic.uploaded_bytes > 0));
    }
}

const CROWDED: Settings = Settings { vram_slots: Some(7), slots: Some(17), cpu_share: Some(0.5), ..PLAIN };

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_architecture() {
    use Case::*;
    let cases =
        [GraniteGguf, DeepseekV2LiteGguf, DeepseekV3Gguf, DeepseekV32, DeepseekV4, Qwen3MoeGguf, Qwen4Exp];
    each(&cases, |&case| Rig::of_case(case).check(&alone(&[6, 1, 1])));
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_code_for_older_architectures() {
    let cases = [Case::GraniteGguf, Case::DeepseekV4Nvfp4];
    let runs: Vec<_> = cases.into_iter().flat_map(|case| [(case, 75), (case, 80)]).collect();
    each(&runs, |&(case, architecture)| {
        let rig = Rig { gpu: forebay_cuda::Gpu::open_as(0, architecture).unwrap(), ..Rig::of_case(case) };
        rig.check_in(&alone(&[400, 7, 1, 1]), Precision::Fast);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_any_placement() {
    let steps = together(&[[4, 1], [1, 1], [1, 0]]);
    check_placements(&Rig::of_case(Case::DeepseekV4), &steps, Precision::Fast, &PLACEMENTS[..5]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_churn() {
    Churn { steps: 10, sequences: 3, length: 8, past: 6 }.run(CROWDED);
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_every_case() {
    let mut steps = alone(&[1, 2, 124, 1, 1, 126, 1, 1, 40, 1, 1, 1]);
    steps.iter_mut().for_each(|step| step.0.push(0));
    steps.push((vec![0, 300], Logits::All));
    each(&Case::ALL, |&case| Rig::of_case(case).check(&steps));
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_any_placement() {
    let steps = together(&[[1, 0, 0], [70, 1, 9], [1, 1, 1], [0, 1, 1], [1, 130, 0], [1, 1, 1], [1, 0, 0]]);
    each(&[Case::GraniteGguf, Case::DeepseekV32, Case::DeepseekV4, Case::Qwen4ExpGguf], |&case| {
        let rig = Rig::of_case(case);
        PRECISIONS.into_iter().for_each(|precision| check_placements(&rig, &steps, precision, &PLACEMENTS));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_churn() {
    Churn { steps: 10_000, sequences: 64, length: 2400, past: 2051 }.run(CROWDED);
}

/// With every expert settled, a step is one graph.
#[test]
#[ignore = "needs a GPU"]
fn hardware_settled_churn() {
    Churn { steps: 2500, sequences: 64, length: 2400, past: 2051 }.run(PLAIN);
}
