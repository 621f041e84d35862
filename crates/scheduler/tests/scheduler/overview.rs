//! What other threads see of the engine.

use std::sync::mpsc::channel;

use forebay_engine::plan::Settings;
use forebay_scheduler::{Overview, Queue, Tier};
use forebay_testbed::Case;

use crate::rig::{Rig, job, random, recorder, roomy};

fn in_ram(overview: &Overview) -> usize {
    overview.layers.iter().flat_map(|layer| layer.census.tiers()).filter(|&tier| tier == Tier::Ram).count()
}

#[test]
fn the_census_is_current_before_a_step_has_ended() {
    let rig = Rig::new(Case::DeepseekV2);
    let banks = &rig.program.banks;
    let mut heats = Vec::new();
    for slots in [None, Some(5)] {
        rig.serve(Settings { slots, ..roomy() }, None, |client| {
            let overview = client.inbox.overview().unwrap();
            assert_eq!(in_ram(&overview), 0);
            let ((mut recorder, pending), (reached, inside), (go, wait)) =
                (recorder(1), channel(), channel::<()>());
            recorder.hook = Box::new(move || _ = (reached.send(()), wait.recv()));
            client.inbox.submit(job(&random(1, 40), recorder)).unwrap();
            inside.recv().unwrap();

            let heat: Vec<_> = overview.layers.iter().map(|layer| layer.census.heat().unwrap()).collect();
            for (heat, bank) in heat.iter().zip(banks) {
                assert!((heat.iter().sum::<f32>() - bank.used as f32).abs() < 1e-4, "{heat:?}");
            }
            let chosen = heat.iter().flatten().filter(|&&heat| heat > 0.0).count();
            assert_eq!(in_ram(&overview), slots.unwrap_or(chosen));
            // The first layers are dense.
            let numbers = rig.program.layers.len() - banks.len()..rig.program.layers.len();
            assert!(numbers.start > 0 && overview.layers.iter().map(|layer| layer.number).eq(numbers));
            heats.push(heat);
            drop(go);
            pending.wait();
        });
    }
    assert_eq!(heats[0], heats[1], "heat does not depend on the cache");
}

#[test]
fn rates_are_absent_until_they_are_measured() {
    let rig = Rig::new(Case::Granite);
    rig.serve(Settings { slots: Some(1), ..roomy() }, None, |client| {
        let rates = || {
            let names = ["decode_tokens_per_second", "prefill_tokens_per_second", "expert_hit_rate"];
            let figures = client.inbox.figures();
            names.map(|name| figures.iter().find(|figure| figure.name == name).map(|figure| figure.value))
        };
        assert_eq!(rates(), [None; 3]);
        client.ask(&random(1, 40), 4);
        let [decode, prefill, hits] = rates().map(Option::unwrap);
        assert!(decode > 0.0 && prefill > 0.0 && hits == 0.0, "{decode} {prefill} {hits}");
    });
}
