//! Dealing out layers, and sharing memory among their devices.

use std::ops::Range;

use forebay_device::Precision;
use forebay_engine::plan::{
    Card, Error, Host, Memory, Outputs, Plan, Portion, Report, Seat, Settings, Split, deal,
};
use forebay_testbed::Case;
use serde_json::Value;

use crate::rig::{GIB, HOST, PLAIN, Rig};
use crate::simulated::card;

const OPEN: Settings = Settings { context: None, chunk: None, outputs: Outputs::Last, ..PLAIN };

fn counts(layers: usize, shares: &[f64], most: usize) -> Vec<usize> {
    let dealt = deal(layers, shares, |_, due| Ok::<_, ()>(due.len().min(most))).unwrap();
    assert_eq!(dealt.iter().cloned().flatten().collect::<Vec<_>>(), Vec::from_iter(0..layers));
    dealt.iter().map(Range::len).collect()
}

#[test]
fn layers_follow_the_shares_and_their_counts_repeat_them() {
    assert_eq!(counts(12, &[3.0, 2.0, 1.0], 99), [6, 4, 2]);
    assert_eq!(counts(4, &[1e9, 1.0, 1.0], 99), [2, 1, 1]);
    assert_eq!(counts(4, &[0.0, 1.0, 0.0, 0.0], 99), [0, 4, 0, 0]);
    assert_eq!(counts(43, &[1.0, 1.0, 0.0], 9), [9, 9, 25]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let shares: Vec<_> = (0..random.usize(1..9)).map(|_| random.f64().powi(3) + 1e-9).collect();
        let first = counts(random.usize(shares.len()..100), &shares, 99);
        let again = counts(first.iter().sum(), &Vec::from_iter(first.iter().map(|&it| it as f64)), 99);
        assert!(first == again && !first.contains(&0), "{shares:?}");
    }
}

fn number(report: &Value, pointer: &str) -> usize {
    report.pointer(pointer).map_or(0, |it| it.as_u64().unwrap() as usize)
}

/// Follows a remedy as it is printed.
fn mend(remedy: &str, seats: &mut [Seat], settings: &mut Settings) {
    for part in remedy.split(" and ") {
        let words: Vec<_> = part.split(' ').collect();
        let mut numbers = words[1].split(',').map(|it| it.trim_end_matches("MiB").parse::<usize>().unwrap());
        let mut mib = || Some(numbers.next().unwrap() << 20);
        match words[0] {
            "--ram" => settings.ram = mib(),
            "--pinned" => settings.pinned = mib(),
            "--vram" => seats.iter_mut().filter(|it| it.card.is_some()).for_each(|it| it.vram = mib()),
            "--context" => settings.context = numbers.next(),
            "--chunk" => settings.chunk = numbers.next(),
            "--batch" => settings.sequences = numbers.next().unwrap(),
            "--device" => assert_eq!(words[3].split(',').count(), seats.len()),
            other => panic!("{other}"),
        }
    }
}

#[test]
fn every_split_keeps_to_its_budgets_and_every_remedy_works() {
    let mut random = fastrand::Rng::with_seed(8);
    let (mut planned, mut refused) = (0, Vec::new());
    for case in [Case::DeepseekV3, Case::DeepseekV4, Case::Qwen4Exp] {
        let rig = Rig::new(case);
        for _ in 0..150 {
            let devices: String = (0..random.usize(2..4))
                .map(|_| random.choice("aabcu".chars().collect::<Vec<_>>()).unwrap())
                .collect();
            let mut seats = rig.seats(&devices, Precision::Fast);
            let mut maybe = |most: usize| random.bool().then(|| random.usize(1..=most));
            seats.iter_mut().for_each(|seat| seat.vram = maybe(12 << 20));
            let (slots, vram_slots, pinned) = (maybe(40), maybe(40), maybe(12 << 20));
            let (context, chunk) = (maybe(rig.program.max_context.min(20_000)), maybe(1000));
            let (ram, sequences) =
                (Some(devices.len() * random.usize(25 << 20..40 << 20)), random.usize(1..5));
            let settings = Settings { ram, slots, vram_slots, pinned, context, chunk, sequences, ..OPEN };
            match Split::new(&rig.program, &seats, settings) {
                Ok(split) => {
                    let report = serde_json::to_value(Report::new(&split)).unwrap();
                    let mut limits = vec![
                        (number(&report, "/peak_bytes"), ram),
                        (number(&report, "/vram/pinned_bytes"), pinned),
                        (split.slots(), slots.map(|slots| slots + seats.len() - 1)),
                        (split.chunk, chunk),
                    ];
                    for (index, (plan, seat)) in split.plans().zip(&seats).enumerate() {
                        limits.push((number(&report["stages"][index], "/vram/peak_bytes"), seat.vram));
                        limits.push((plan.vram_slots(), vram_slots));
                        assert_eq!(
                            (plan.context, plan.chunk, plan.state),
                            (split.context, split.chunk, split.state)
                        );
                        assert_eq!(plan.slots > 0, plan.experts > 0);
                    }
                    assert!(
                        limits.iter().all(|&(it, most)| it <= most.unwrap_or(it)),
                        "{limits:?}, {devices}"
                    );
                    assert_eq!((Some(split.budget), split.context), (ram, context.unwrap_or(split.context)));
                    planned += 1;
                }
                Err(Error::DoesNotFit(refusal)) => {
                    assert_eq!(refusal.items.iter().map(|item| item.bytes).sum::<usize>(), refusal.needed);
                    for remedy in &refusal.remedies {
                        if !["--threads", "--precision"].iter().any(|flag| remedy.starts_with(flag)) {
                            let (mut seats, mut settings) = (seats.clone(), settings);
                            mend(remedy, &mut seats, &mut settings);
                            let again = Split::new(&rig.program, &seats, settings).map(drop);
                            assert!(
                                again.is_ok(),
                                "{remedy} for {devices}, {settings:?}: {}",
                                again.unwrap_err()
                            );
                        }
                    }
                    refused.push(refusal.memory());
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
    assert!(planned > 100, "{planned} planned");
    assert!([Memory::Ram, Memory::Vram, Memory::Pinned].iter().all(|memory| refused.contains(memory)));
}

#[test]
fn a_card_that_is_named_twice_is_shared() {
    let rig = Rig::new(Case::DeepseekV4);
    let budgets = |devices, first: Option<usize>, others| {
        let mut seats = rig.seats(devices, Precision::Fast);
        seats[0].vram = first;
        let split = Split::new(&rig.program, &seats, Settings { vram: others, ..OPEN })?;
        Ok::<_, Error>((split.lanes, split.plans().map(|it| it.vram.as_ref().unwrap().budget).sum::<usize>()))
    };
    let free = 7 * GIB - GIB / 4;
    assert_eq!(budgets("ab", None, None).unwrap(), (2, 2 * free));
    assert_eq!(budgets("aa", Some(GIB), None).unwrap(), (1, free));
    assert!((free - 2..=free).contains(&budgets("aaa", None, None).unwrap().1));
    assert!(matches!(budgets("aa", None, Some(5 * GIB)), Err(Error::OverVram { .. })));
}

#[test]
fn a_unified_card_needs_no_size_and_takes_none_above_its_own() {
    let rig = Rig::new(Case::DeepseekV4);
    let seats = rig.seats("cu", Precision::Fast);
    let plan = |vram| Split::new(&rig.program, &seats, Settings { vram, ..OPEN });
    let budget = |vram| plan(vram).unwrap().stages[1].plan.vram.as_ref().unwrap().budget;
    assert_eq!(budget(Some(GIB)), GIB);
    assert!(budget(None) > GIB);
    assert!(matches!(plan(Some(9 * GIB)), Err(Error::OverVram { .. })));
}

#[test]
fn a_remedy_keeps_within_a_unified_card_or_asks_for_a_larger_one() {
    let rig = Rig::new(Case::DeepseekV4);
    let remedy = |seats: &[Seat]| match Split::new(&rig.program, seats, OPEN) {
        Err(Error::DoesNotFit(refusal)) => refusal.remedies[0].clone(),
        other => panic!("{:?}", other.map(drop)),
    };
    let (mut seats, mut settings) = (rig.seats("au", Precision::Fast), OPEN);
    seats[0].vram = Some(1 << 20);
    mend(&remedy(&seats), &mut seats, &mut settings);
    Split::new(&rig.program, &seats, settings).unwrap();

    let mut seats = rig.seats("u", Precision::Fast);
    (seats[0].vram, seats[0].card.as_mut().unwrap().total) = (Some(1 << 20), 1 << 20);
    assert!(remedy(&seats).ends_with("on a larger GPU (this one has 1.0 MiB)"), "{}", remedy(&seats));
}

#[test]
fn ram_goes_to_experts_on_disk_before_copies_of_those_in_vram() {
    let rig = Rig::new(Case::DeepseekV4);
    let mut seats = rig.seats("ca", Precision::Fast);
    let plan = |seats: &[Seat], ram, vram_slots| {
        Split::new(&rig.program, seats, Settings { ram, vram_slots, ..PLAIN }).unwrap()
    };
    let ample = plan(&seats, None, Some(1));
    let (peak, gpu) =
        (number(&serde_json::to_value(Report::new(&ample)).unwrap(), "/peak_bytes"), &ample.stages[1].plan);
    let (in_vram, experts) = (gpu.experts * 3 / 4, gpu.experts);
    let tight = plan(&seats, Some(peak - (in_vram - 12) * gpu.slot_bytes), Some(in_vram));
    let [cpu, gpu] = [0, 1].map(|index| &tight.stages[index].plan);
    assert!(cpu.holds_all_experts() && (experts - in_vram..experts).contains(&gpu.slots), "{tight:?}");

    seats[1].vram = Some(1 << 20);
    let refusal = Split::new(&rig.program, &seats, PLAIN).unwrap_err().to_string();
    assert!(
        ["in VRAM", "layers 1 to ", "on sim:a", "--split"].iter().all(|it| refusal.contains(it)),
        "{refusal}"
    );
}

#[test]
fn ram_that_firmware_set_aside_is_used_first_and_mentioned() {
    let program = Rig::new(Case::DeepseekV4).program;
    let plan = |aside, ram| {
        let card = Card { aside, ..card(&program, true) };
        let seat =
            Seat::new(Portion::new(&program, 0..program.layers.len(), Precision::Fast), HOST, Some(card));
        Split::new(&program, &[seat], Settings { ram: Some(ram), ..PLAIN })
    };
    let refusal = |aside| match plan(aside, 1) {
        Err(Error::DoesNotFit(refusal)) => refusal,
        _ => panic!("a byte is too little"),
    };
    let (without, with) = (refusal(0), refusal(GIB));
    assert!(with.to_string().contains("set aside 1.0 GiB") && !without.to_string().contains("set aside"));
    assert_eq!(refusal(1 << 20).needed, without.needed - (1 << 20));
    assert!(plan(0, with.needed).is_err());
    let split = plan(GIB, with.needed).unwrap();
    assert!(split.plans().all(Plan::holds_all_experts));
    assert!(number(&serde_json::to_value(Report::new(&split)).unwrap(), "/peak_bytes") <= with.needed);
}

#[test]
fn what_the_process_keeps_is_paid_for_once() {
    let rig = Rig::new(Case::Granite);
    let needed = |reserved| {
        let mut seats = rig.seats("cc", Precision::Fast);
        seats.iter_mut().for_each(|seat| seat.host = Host { reserved, ..HOST });
        let plan = |settings| Split::new(&rig.program, &seats, settings);
        let split = Split::shared(&rig.program, PLAIN, Some(2), Some(reserved), plan).unwrap();
        number(&serde_json::to_value(Report::new(&split)).unwrap(), "/peak_bytes")
    };
    assert_eq!(needed(GIB) - needed(0), 2 * GIB);
}

#[test]
fn a_server_does_not_take_its_own_choice_of_context_for_the_users() {
    let rig = Rig::new(Case::Granite);
    let seats = rig.seats("c", Precision::Fast);
    let plan = |settings| Split::new(&rig.program, &seats, settings);
    for context in [None, Some(300)] {
        let split = Split::shared(&rig.program, Settings { context, ..OPEN }, None, None, plan).unwrap();
        assert_eq!(Report::new(&split).to_string().contains("context is what was asked"), context.is_some());
    }
}

#[test]
fn a_stage_with_all_its_experts_takes_the_chunk_of_one_that_streams() {
    let rig = Rig::new(Case::DeepseekV4);
    let chunk = |vram_slots| {
        let settings = Settings { vram_slots, sequences: 8, ..OPEN };
        Split::new(&rig.program, &rig.seats("ca", Precision::Fast), settings).unwrap().chunk
    };
    assert_eq!([chunk(None), chunk(Some(9))], [512, 8192]);
}

#[test]
fn a_chunk_that_was_asked_for_is_kept_or_refused() {
    let rig = Rig::new(Case::DeepseekV4);
    for devices in ["c", "a", "ca"] {
        let outcomes = (0..60).map(|step| {
            let [ram, vram] = [devices.len() * (25 + step), 3 + step].map(|mib| Some(mib << 20));
            let settings = Settings { ram, vram, chunk: Some(1000), ..OPEN };
            Split::new(&rig.program, &rig.seats(devices, Precision::Fast), settings).ok().map(|it| it.chunk)
        });
        let mut outcomes: Vec<_> = outcomes.collect();
        outcomes.dedup();
        assert_eq!(outcomes, [None, Some(1000)], "{devices}");
    }
}

#[test]
fn an_integrated_gpu_leaves_the_ram_that_it_may_not_use() {
    let rig = Rig::new(Case::DeepseekV4);
    let mut seats = rig.seats("uc", Precision::Fast);
    let plan = |seats: &[Seat], ram| Split::new(&rig.program, seats, Settings { ram, ..PLAIN }).unwrap();
    let peak = |split: &Split, pointer| number(&serde_json::to_value(Report::new(split)).unwrap(), pointer);
    let ample = plan(&seats, None);
    let vram = ample.stages[0].plan.vram.as_ref().unwrap();
    seats[0].vram = Some(peak(&ample, "/vram/peak_bytes") - vram.slots / 2 * vram.slot_bytes);
    let needed = peak(&plan(&seats, None), "/peak_bytes");
    assert!(plan(&seats, Some(needed + (32 << 10))).stages[1].plan.is_resident());
}
