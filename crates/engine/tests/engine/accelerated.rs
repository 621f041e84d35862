//! On an accelerator too, placement never changes the answer, and a fault alters no later one.

use std::sync::Arc;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_engine::{Engine, Feed, Logits};
use forebay_testbed::Case;

use crate::faults::FailingDrive;
use crate::late::LateDrive;
use crate::rig::{HOST, PLAIN, Rig, append, assert_same_bits, logits};

/// Long steps, short ones and single tokens.
fn mixed_steps(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    let (mut sequence, mut all) = (engine.start().unwrap(), Vec::new());
    for pair in [0, 1, 2, 40, 41, 42, 44, 45, 80, 81, 82, 83].windows(2) {
        all.extend(append(engine, &mut sequence, &tokens[pair[0]..pair[1]]).unwrap());
    }
    all
}

#[test]
fn any_slots_share_and_chunk() {
    let mut random = fastrand::Rng::with_seed(6);
    for case in [Case::GraniteGguf, Case::DeepseekV4Nvfp4, Case::Qwen4Exp] {
        let rig = Rig::new(case);
        let wanted = [Precision::Fast, Precision::Exact].map(|precision| {
            (precision, logits(&mut rig.engine(Settings { precision, ..PLAIN }), &rig.tokens[..83]))
        });
        for vram_slots in [Some(1), Some(2), Some(7), Some(17), None] {
            let (precision, want) = random.choice(&wanted).unwrap().clone();
            for cpu_share in [None, Some(0.0), Some(0.4), Some(1.0)] {
                let slots = random.choice([Some(1), Some(2), Some(9), None]).unwrap();
                let (chunk, threads) = (random.choice([3, 20, 512]), random.usize(1..3));
                let settings = Settings { vram_slots, cpu_share, slots, chunk, threads, precision, ..PLAIN };
                let (mut engine, _) = rig.simulate(settings, HOST, false, |files| match random.u8(..4) {
                    0 => Arc::new(LateDrive::new(files)),
                    _ => Arc::new(files),
                });
                if random.bool() {
                    engine.preload(&|_| true, &mut |_| {}).unwrap();
                }
                assert_same_bits(&mixed_steps(&mut engine, &rig.tokens), &want, (case, settings));
            }
        }
    }
}

#[test]
fn batch_neighbours() {
    let rig = Rig::new(Case::DeepseekV4);
    let sources: Vec<_> = rig.tokens.chunks_exact(24).take(9).collect();
    let mut plain = rig.engine(PLAIN);
    let want: Vec<_> = sources.iter().map(|tokens| logits(&mut plain, tokens)).collect();
    for (vram_slots, slots) in [(Some(1), Some(1)), (Some(2), None), (Some(7), Some(9)), (None, None)] {
        let (mut engine, _) = rig.accelerated(Settings { vram_slots, slots, sequences: 9, ..PLAIN });
        let mut sequences: Vec<_> = sources.iter().map(|_| engine.start().unwrap()).collect();
        let (mut got, mut random) = (vec![Vec::<f32>::new(); 9], fastrand::Rng::with_seed(7));
        while sequences.iter().any(|sequence| sequence.tokens().len() < 24) {
            let feeds = sequences.iter_mut().zip(&sources).map(|(sequence, tokens)| {
                let left = &tokens[sequence.tokens().len()..];
                let count = random.choice([0, 1, 1, 1, 5]).unwrap().min(left.len());
                Feed { sequence, tokens: &left[..count], logits: Logits::All }
            });
            let mut keep = |feed: usize, row: &[f32]| got[feed].extend(row);
            engine.run(&mut feeds.collect::<Vec<_>>(), &mut keep).unwrap();
        }
        got.iter().zip(&want).for_each(|(got, want)| assert_same_bits(got, want, vram_slots));
    }
}

#[test]
fn slots_lent_to_the_scratch_and_taken_back() {
    let rig = Rig::new(Case::DeepseekV4);
    let want = logits(&mut rig.engine(PLAIN), &rig.tokens[..83]);
    let vram = rig.accelerated(PLAIN).0.plan().stages[0].plan.vram.clone().unwrap();
    let fixed = vram.fixed.overhead + vram.fixed.weights + vram.fixed.state + vram.fixed.scratch;
    for (slots, in_vram) in [(None, 20), (Some(3), 20), (None, vram.slots)] {
        let settings =
            Settings { vram: Some(fixed + in_vram * vram.slot_bytes), chunk: None, slots, ..PLAIN };
        let (mut engine, probe) = rig.accelerated(settings);
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        assert_same_bits(&mixed_steps(&mut engine, &rig.tokens), &want, settings);
        assert!(probe.relocations.load(Relaxed) > 0);
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        assert_eq!(probe.tenants().len(), in_vram);
    }
}

#[test]
fn unified_memory_has_one_cache() {
    let rig = Rig::new(Case::DeepseekV4);
    let want = logits(&mut rig.engine(PLAIN), &rig.tokens[..83]);
    for vram_slots in [Some(1), Some(17), None] {
        let settings = Settings { vram_slots, ..PLAIN };
        let (mut engine, _) = rig.simulate(settings, HOST, true, |files| Arc::new(files));
        assert_same_bits(&mixed_steps(&mut engine, &rig.tokens), &want, vram_slots);
        assert!(engine.plan().slots() <= 8 && engine.traffic().unwrap().cpu_experts == 0);
    }
}

#[test]
fn faults_leave_no_slot_behind() {
    let rig = Rig::new(Case::DeepseekV4);
    let tokens = &rig.tokens[..20];
    let want = logits(&mut rig.engine(PLAIN), tokens);
    for (vram_slots, slots) in [(1, 1), (9, 9)] {
        let reads = Arc::new(AtomicIsize::new(isize::MAX));
        let drive = |files| Arc::new(FailingDrive(LateDrive::new(files), reads.clone())) as _;
        let settings =
            Settings { vram_slots: Some(vram_slots), slots: Some(slots), cpu_share: Some(0.3), ..PLAIN };
        let (mut engine, probe) = rig.simulate(settings, HOST, false, drive);
        for (countdown, cause) in [(&*reads, "bad sector"), (&probe.good_calls, "a simulated fault")] {
            for good in [0, 1, 2, 3, 7, 12] {
                countdown.store(good, Relaxed);
                let mut sequence = engine.start().unwrap();
                let error = append(&mut engine, &mut sequence, tokens).unwrap_err();
                assert!(error.to_string().contains(cause), "{error}");
                countdown.store(isize::MAX, Relaxed);
                drop(sequence);
                assert_same_bits(&logits(&mut engine, tokens), &want, (slots, cause, good));
            }
        }
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        assert_eq!(probe.tenants().len(), vram_slots);
        assert_eq!(engine.traffic().unwrap().pinned_bytes, slots * engine.plan().stages[0].plan.slot_bytes);
    }
}
