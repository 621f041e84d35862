//! What the caches in VRAM and RAM keep, and what they move.

use std::sync::atomic::Ordering::Relaxed;

use forebay_engine::plan::Settings;
use forebay_engine::{Engine, Sequence};
use forebay_experts::Traffic;
use forebay_testbed::Case;

use crate::rig::{PLAIN, Rig, append, assert_same_bits, logits};

fn decode(engine: &mut Engine, sequence: &mut Sequence, tokens: &[u32]) {
    tokens.chunks(1).for_each(|token| _ = append(engine, sequence, token).unwrap());
}

fn traffic(engine: &Engine) -> Traffic {
    engine.traffic().unwrap()
}

fn experts(rig: &Rig) -> usize {
    rig.program.experts()
}

#[test]
fn tiers_that_together_hold_every_expert_stop_reading() {
    let rig = Rig::new(Case::DeepseekV4);
    let all = experts(&rig);
    for (cpu_share, preload) in [(None, false), (None, true), (Some(0.0), false), (Some(0.5), true)] {
        let (vram_slots, slots) = (Some(all / 2), Some(all - all / 2 + 3));
        let (mut engine, _) = rig.accelerated(Settings { vram_slots, slots, cpu_share, ..PLAIN });
        if preload {
            engine.preload(&|_| true, &mut |_| {}).unwrap();
        }
        let mut sequence = engine.start().unwrap();
        append(&mut engine, &mut sequence, &rig.tokens[..60]).unwrap();
        decode(&mut engine, &mut sequence, &rig.tokens[60..100]);
        let before = engine.counts();
        decode(&mut engine, &mut sequence, &rig.tokens[100..160]);
        append(&mut engine, &mut sequence, &rig.tokens[160..220]).unwrap();
        let (hits, reads) = (engine.counts().hits - before.hits, engine.counts().misses - before.misses);
        assert!(hits > 100 && reads * 50 < hits, "{reads} reads, {hits} hits: {cpu_share:?}, {preload}");
    }
}

#[test]
fn the_hot_set_survives_a_long_prefill() {
    let rig = Rig::new(Case::DeepseekV4);
    let used: usize = rig.program.banks.iter().map(|bank| bank.used).sum();
    let settings = Settings { vram_slots: Some(used * 3 / 2), cpu_share: Some(0.0), ..PLAIN };
    let (mut engine, probe) = rig.accelerated(settings);
    engine.preload(&|_| true, &mut |_| {}).unwrap();
    let first_token = |engine: &mut Engine| {
        let before = traffic(engine).counts.misses;
        logits(engine, &[5]);
        traffic(engine).counts.misses - before
    };
    assert_eq!((0..40).map(|_| first_token(&mut engine)).last(), Some(0));
    let before = traffic(&engine).uploaded_bytes;
    logits(&mut engine, &rig.tokens);
    let uploads = (traffic(&engine).uploaded_bytes - before) as usize
        / engine.plan().stages[0].plan.vram.as_ref().unwrap().slot_bytes;
    assert!(uploads > probe.tenants().len(), "the prefill must be able to flush the cache: {uploads}");
    assert_eq!(first_token(&mut engine), 0);
}

#[test]
fn a_fixed_share_is_kept_over_requests_of_any_size() {
    let rig = Rig::new(Case::DeepseekV4);
    for share in [0.0, 0.1, 0.5, 0.9, 1.0] {
        let (mut engine, _) =
            rig.accelerated(Settings { vram_slots: Some(12), cpu_share: Some(share), ..PLAIN });
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        let mut sequence = engine.start().unwrap();
        append(&mut engine, &mut sequence, &rig.tokens[..30]).unwrap();
        decode(&mut engine, &mut sequence, &rig.tokens[30..60]);
        let Traffic { counts, cpu_experts, .. } = traffic(&engine);
        let off = cpu_experts as f64 - share * counts.misses as f64;
        assert!(counts.misses > 100 && off.abs() < 2.0, "{cpu_experts} of {counts:?} at {share}");
    }
}

#[test]
fn the_processor_does_not_starve_the_cache() {
    let rig = Rig::new(Case::DeepseekV4);
    let used: usize = rig.program.banks.iter().map(|bank| bank.used).sum();
    for (cpu_share, preload) in [(Some(1.0), false), (Some(1.0), true), (None, false), (None, true)] {
        let (mut engine, _) = rig.accelerated(Settings { vram_slots: Some(used + 2), cpu_share, ..PLAIN });
        if preload {
            engine.preload(&|_| true, &mut |_| {}).unwrap();
        }
        (0..30).for_each(|_| _ = logits(&mut engine, &[5]));
        let before = traffic(&engine).counts.misses;
        logits(&mut engine, &[5]);
        assert_eq!(traffic(&engine).counts.misses, before, "{cpu_share:?}, {preload}");
    }
}

#[test]
fn known_routes_and_the_next_bank_of_a_long_step_are_uploaded_early() {
    for (case, tokens, early) in
        [(Case::DeepseekV4, 1, true), (Case::Granite, 1, false), (Case::Granite, 99, true)]
    {
        let rig = Rig::new(case);
        let settings = Settings { vram_slots: Some(experts(&rig) / 2), cpu_share: Some(0.0), ..PLAIN };
        let (mut engine, probe) = rig.accelerated(settings);
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        rig.tokens.chunks(tokens).take(3).for_each(|tokens| _ = logits(&mut engine, tokens));
        assert_eq!(probe.early_uploads.load(Relaxed) > 0, early, "{case:?}, {tokens}");
    }
}

#[test]
fn a_model_that_fits_moves_nothing_after_loading() {
    let rig = Rig::new(Case::DeepseekV4);
    let (mut engine, probe) = rig.accelerated(PLAIN);
    assert!(probe.tenants().len() == experts(&rig) && engine.plan().slots() <= 8);
    let moved = |engine: &Engine| (engine.bytes_read(), traffic(engine).uploaded_bytes);
    let before = moved(&engine);
    engine.preload(&|_| true, &mut |_| {}).unwrap();
    logits(&mut engine, &rig.tokens[..20]);
    assert_eq!((moved(&engine), traffic(&engine).counts.misses), (before, 0));
}

#[test]
fn pinning_keeps_to_its_limit_and_may_be_refused() {
    let rig = Rig::new(Case::DeepseekV4);
    let want = logits(&mut rig.engine(PLAIN), &rig.tokens[..20]);
    let open = Settings { vram_slots: Some(7), ..PLAIN };
    let plan = rig.accelerated(open).0.plan().stages[0].plan.clone();
    let limit = plan.vram.unwrap().staging + 5 * plan.slot_bytes + 100;
    for (pinned, granted, slots) in
        [(None, isize::MAX, plan.experts), (Some(limit), isize::MAX, 5), (None, 3, 3)]
    {
        let (mut engine, probe) = rig.accelerated(Settings { pinned, ..open });
        probe.good_pins.store(granted, Relaxed);
        assert_same_bits(&logits(&mut engine, &rig.tokens[..20]), &want, pinned);
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        assert_eq!(traffic(&engine).pinned_bytes, slots * plan.slot_bytes);
        assert_same_bits(&logits(&mut engine, &rig.tokens[..20]), &want, pinned);
    }
}
