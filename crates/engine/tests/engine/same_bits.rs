//! Placement never changes the answer.

use std::sync::Arc;

use forebay_cpu::Isa;
use forebay_device::Precision;
use forebay_engine::plan::{Plan, Report, Settings};
use forebay_engine::{Feed, Logits};
use forebay_testbed::Case;

use crate::late::{LateDevice, LateDrive};
use crate::rig::{HOST, PLAIN, Rig, append, assert_same_bits, logits};

/// Every architecture, and between them both layouts of MLA and each family of formats.
pub const CASES: [Case; 7] = [
    Case::GraniteGguf,
    Case::DeepseekV2LiteGguf,
    Case::DeepseekV3Gguf,
    Case::DeepseekV32,
    Case::DeepseekV4,
    Case::Qwen3MoeGguf,
    Case::Qwen4Exp,
];

/// Calls `check` with plain settings and the logits that they give.
fn for_each_case(check: impl Fn(&Rig, Settings, &[f32])) {
    for case in CASES {
        let rig = Rig::new(case);
        for precision in [Precision::Fast, Precision::Exact] {
            println!("{case:?}, {precision:?}");
            let plain = Settings { precision, ..PLAIN };
            check(&rig, plain, &logits(&mut rig.engine(plain), &rig.tokens));
        }
    }
}

#[test]
fn slots_threads_and_chunks() {
    for_each_case(|rig, plain, want| {
        for (slots, threads, chunk) in [(Some(1), 2, 37), (Some(2), 3, 512), (Some(7), 1, 37), (None, 2, 1)] {
            let mut engine = rig.engine(Settings { slots, threads, chunk: Some(chunk), ..plain });
            assert_same_bits(&logits(&mut engine, &rig.tokens), want, (slots, threads, chunk));
            assert!(slots.is_none() || engine.counts().misses > engine.program().experts() as u64 / 2);
        }
    });
}

#[test]
fn instruction_sets() {
    for (index, case) in CASES.into_iter().enumerate() {
        let rig = Rig::new(case);
        // Scalar code is slow. This passes a span of keys, and in V4 a ratio-128 group.
        let tokens = &rig.tokens[..if case == Case::DeepseekV4 { 131 } else { 66 + index }];
        for precision in [Precision::Fast, Precision::Exact] {
            let results = Isa::supported().into_iter().map(|isa| {
                let mut engine = rig.custom(
                    Settings { precision, ..PLAIN },
                    isa,
                    |files| Arc::new(files),
                    |cpu| Box::new(cpu),
                );
                (isa, logits(&mut engine, tokens))
            });
            let results: Vec<_> = results.collect();
            results
                .iter()
                .for_each(|(isa, got)| assert_same_bits(got, &results[0].1, (case, precision, isa)));
        }
    }
}

#[test]
fn late_reads_and_a_late_device() {
    for_each_case(|rig, plain, want| {
        for (slots, chunk, length) in [(1, 37, 74), (2, 1, 12), (7, 5, 30)] {
            let settings = Settings { slots: Some(slots), chunk: Some(chunk), ..plain };
            let drive = |files| Arc::new(LateDrive::new(files)) as _;
            let mut engine = rig.custom(settings, Isa::best(), drive, |cpu| Box::new(LateDevice::new(cpu)));
            assert_same_bits(
                &logits(&mut engine, &rig.tokens[..length]),
                &want[..length * Case::VOCAB],
                slots,
            );
        }
    });
}

/// Sequences join at different times and advance by different amounts, in pages that others used.
#[test]
fn batch_neighbours() {
    for_each_case(|rig, plain, want| {
        let mut engine =
            rig.engine(Settings { sequences: 3, threads: 2, chunk: Some(50), slots: Some(7), ..plain });
        let other: Vec<_> = rig.tokens.iter().rev().copied().collect();
        let want_other = logits(&mut engine, &other);
        let sources = [&rig.tokens[..], &other, &rig.tokens[..90]];
        let mut sequences = sources.map(|_| engine.start().unwrap());
        let (mut got, mut random) = (sources.map(|_| Vec::<f32>::new()), fastrand::Rng::with_seed(3));
        while sequences.iter().zip(sources).any(|(sequence, tokens)| sequence.tokens() != tokens) {
            let feeds = sequences.iter_mut().zip(sources).map(|(sequence, tokens)| {
                let left = &tokens[sequence.tokens().len()..];
                let count = random.choice([0, 1, 1, 2, 29, 70]).unwrap().min(left.len());
                Feed { sequence, tokens: &left[..count], logits: Logits::All }
            });
            engine
                .run(&mut feeds.collect::<Vec<_>>(), &mut |feed: usize, row: &[f32]| got[feed].extend(row))
                .unwrap();
        }
        assert_same_bits(&got[0], want, "the first");
        assert_same_bits(&got[1], &want_other, "the second");
        assert_same_bits(&got[2], &want[..90 * Case::VOCAB], "the third");
    });
}

/// The CPU leaves out the last layer's experts for the other rows.
#[test]
fn rows_that_yield_no_logits() {
    for_each_case(|rig, plain, want| {
        let mut engine = rig.engine(Settings { sequences: 2, chunk: Some(16), ..plain });
        let (lengths, mut got) = ([21, 9], [Vec::new(), Vec::new()]);
        let mut sequences = lengths.map(|_| engine.start().unwrap());
        let feeds = sequences.iter_mut().zip(lengths).map(|(sequence, length)| Feed {
            sequence,
            tokens: &rig.tokens[..length],
            logits: Logits::Last,
        });
        engine
            .run(&mut feeds.collect::<Vec<_>>(), &mut |feed: usize, row: &[f32]| got[feed] = row.to_vec())
            .unwrap();
        for (got, length) in got.iter().zip(lengths) {
            assert_same_bits(got, &want[(length - 1) * Case::VOCAB..][..Case::VOCAB], length);
        }
    });
}

#[test]
fn forks() {
    for_each_case(|rig, plain, want| {
        let mut engine = rig.engine(Settings { sequences: 2, ..plain });
        let mut sequence = engine.start().unwrap();
        for end in [3, 130, 256, 257, rig.tokens.len()] {
            let start = sequence.tokens().len();
            let mut fork = engine.fork(&sequence).unwrap();
            append(&mut engine, &mut sequence, &[7; 9]).unwrap();
            let got = append(&mut engine, &mut fork, &rig.tokens[start..end]).unwrap();
            assert_same_bits(&got, &want[start * Case::VOCAB..end * Case::VOCAB], start);
            sequence = fork;
        }
    });
}

#[test]
fn slots_lent_to_the_scratch_and_taken_back() {
    let rig = Rig::new(Case::DeepseekV4);
    let want = logits(&mut rig.engine(PLAIN), &rig.tokens);
    let plan = Plan::new(&rig.program, PLAIN, HOST).unwrap();
    let fixed = plan.fixed.process + plan.fixed.weights + plan.fixed.state + plan.fixed.scratch;
    let settings = Settings { ram: Some(fixed + 20 * plan.slot_bytes), chunk: None, ..PLAIN };
    let mut engine = rig.engine(settings);
    let report = serde_json::to_value(Report::new(engine.plan())).unwrap();
    assert_eq!(
        (&report["experts"]["slots"], &report["experts"]["borrowed_by_prefill"]),
        (&20.into(), &10.into())
    );

    let (mut sequence, mut got) = (engine.start().unwrap(), Vec::new());
    for pair in [0, 1, 2, 3, 4, 100, 101, 102, 300].windows(2) {
        got.extend(append(&mut engine, &mut sequence, &rig.tokens[pair[0]..pair[1]]).unwrap());
    }
    assert_same_bits(&got, &want, "borrowing");
}
