//! The estimate of decode's speed.

use forebay_engine::plan::{Plan, Report, Settings, Speed, Split};
use forebay_testbed::Case;

use crate::rig::{HOST, PLAIN, Rig};
use crate::simulated::card;

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 1e-6 * expected, "{actual} is not {expected}");
}

/// The bytes that a token reads, in all and of routed experts, and the number of those experts.
fn sizes(rig: &Rig) -> (f64, f64, usize) {
    let plan = Plan::new(&rig.program, PLAIN, HOST).unwrap();
    let token = &serde_json::to_value(Report::new(&Split::whole(&rig.program, plan.clone()))).unwrap()["bytes_per_token"];
    (token["ram"].as_f64().unwrap(), token["experts"].as_f64().unwrap(), plan.experts)
}

#[test]
fn float_weights_take_the_time_of_their_bytes_in_each_tier() {
    let rig = Rig::new(Case::DeepseekV2);
    let (all, routed, experts) = sizes(&rig);
    let speed = |threads, slots| {
        let plan = Plan::new(&rig.program, Settings { threads, slots, ..PLAIN }, HOST).unwrap();
        Speed::new(&rig.program, &plan)
    };
    assert_near(speed(2, None).tokens_per_second, 24e9 / all);
    assert_near(speed(64, None).tokens_per_second, 60e9 / all);
    // In so small a model, a quarter of the experts serve half of the uses.
    assert_near(speed(2, Some(experts / 4)).seconds.total(), all / 24e9 + routed / 2.0 / 2e9);
}

#[test]
fn quantised_weights_gain_from_threads_and_from_rounded_inputs() {
    let program = Rig::new(Case::DeepseekV4Gguf).program;
    let speed =
        |settings| Speed::new(&program, &Plan::new(&program, settings, HOST).unwrap()).tokens_per_second;
    assert!(speed(Settings { precision: forebay_device::Precision::Exact, ..PLAIN }) < speed(PLAIN));
    // RAM gives no more from five threads on.
    assert!(speed(Settings { threads: 5, ..PLAIN }) < speed(Settings { threads: 16, ..PLAIN }));
}

#[test]
fn a_gpus_misses_go_to_the_link_the_processor_and_the_drive() {
    let rig = Rig::new(Case::DeepseekV2);
    let ((_, routed, experts), program) = (sizes(&rig), &rig.program);
    let seconds = |settings, unified| {
        let plan = Plan::accelerated(program, settings, HOST, card(program, unified)).unwrap();
        Speed::new(program, &plan).seconds
    };
    let whole = seconds(PLAIN, false);
    assert_eq!(whole.total(), whole.compute);

    let (quarter, missed) = (Settings { vram_slots: Some(experts / 4), ..PLAIN }, routed / 2.0);
    for (cpu_share, rate) in [(Some(0.0), 25e9), (Some(1.0), 12e9), (None, 37e9)] {
        assert_near(seconds(Settings { cpu_share, ..quarter }, false).total(), whole.compute + missed / rate);
    }
    let eighth = Some(experts / 8);
    assert_near(seconds(Settings { vram_slots: eighth, slots: eighth, ..PLAIN }, false).disk, missed / 2e9);
    // On unified memory, the slots of RAM cache nothing.
    assert_near(seconds(quarter, true).disk, missed / 2e9);
}
