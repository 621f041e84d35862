//! What the census says of the experts on an accelerator.

use forebay_engine::plan::Settings;
use forebay_engine::{Engine, Tier};
use forebay_testbed::Case;

use crate::rig::{PLAIN, Rig, logits};

fn heat(engine: &Engine) -> Vec<Option<Vec<f32>>> {
    engine.census().iter().map(|bank| bank.heat()).collect()
}

/// Banks and experts, in order.
fn in_tier(engine: &Engine, tier: Tier) -> Vec<(usize, usize)> {
    let mut found = Vec::new();
    for (bank, census) in engine.census().iter().enumerate() {
        let tiers = census.tiers().into_iter().enumerate();
        found.extend(tiers.filter(|&(_, it)| it == tier).map(|(expert, _)| (bank, expert)));
    }
    found
}

#[test]
fn the_census_follows_the_slots_and_has_the_same_heat_as_on_the_processor() {
    let rig = Rig::new(Case::DeepseekV4);
    let (mut engine, probe) = rig.accelerated(Settings { vram_slots: Some(12), slots: Some(20), ..PLAIN });
    let mut plain = rig.engine(PLAIN);
    for tokens in [&rig.tokens[..150], &rig.tokens[7..8]] {
        logits(&mut engine, tokens);
        logits(&mut plain, tokens);
    }
    let mut tenants = probe.tenants();
    tenants.sort_unstable();
    assert_eq!(in_tier(&engine, Tier::Vram), tenants);
    assert!((8..=20).contains(&in_tier(&engine, Tier::Ram).len()));
    assert_eq!(heat(&engine), heat(&plain));
    assert!(heat(&plain).iter().all(|bank| bank.as_ref().unwrap().iter().any(|&heat| heat > 0.0)));
}

#[test]
fn an_accelerator_with_every_expert_shows_no_heat() {
    let rig = Rig::new(Case::DeepseekV4);
    let (mut engine, _) = rig.accelerated(PLAIN);
    logits(&mut engine, &rig.tokens[..5]);
    assert_eq!([Tier::Ram, Tier::Disk].map(|tier| in_tier(&engine, tier).len()), [0, 0]);
    assert_eq!(heat(&engine), vec![None; rig.program.banks.len()]);
}
