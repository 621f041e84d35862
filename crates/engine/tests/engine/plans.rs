//! The planner, which needs no memory to be tested.

use std::sync::Arc;

use forebay_device::{Footprint, Precision, StepSize, UNAFFORDABLE};
use forebay_engine::plan::{Error, Host, Memory, Outputs, Plan, Report, Settings, Split};
use forebay_testbed::Case;

use crate::rig::{GIB, HOST, PLAIN, Rig};
use crate::simulated::card;

const OPEN: Settings = Settings { context: None, chunk: None, outputs: Outputs::Last, ..PLAIN };

#[test]
fn every_plan_keeps_to_its_budget_and_every_remedy_works() {
    let mut random = fastrand::Rng::with_seed(4);
    let (mut planned, mut refused) = (0, 0);
    for case in [Case::Granite, Case::DeepseekV4, Case::Qwen4Exp] {
        let program = Rig::new(case).program;
        for _ in 0..300 {
            let mut maybe = |most: usize| random.bool().then(|| random.usize(1..=most));
            let (slots, context, chunk) = (maybe(40), maybe(program.max_context.min(20_000)), maybe(3000));
            let settings = Settings {
                ram: Some(random.usize(24 << 20..48 << 20)),
                slots,
                context,
                chunk,
                threads: random.usize(1..4),
                precision: random.choice([Precision::Fast, Precision::Exact]).unwrap(),
                sequences: random.usize(1..5),
                snapshots: random.usize(0..2),
                outputs: random.choice([Outputs::Last, Outputs::All, Outputs::Carried]).unwrap(),
                ..PLAIN
            };
            match Plan::new(&program, settings, HOST) {
                Ok(plan) => {
                    let report =
                        serde_json::to_value(Report::new(&Split::whole(&program, plan.clone()))).unwrap();
                    assert!(
                        report["peak_bytes"].as_u64().unwrap() <= settings.ram.unwrap() as u64,
                        "{settings:?}"
                    );
                    assert!(
                        report["experts"]["borrowed_by_prefill"].as_u64().unwrap() < plan.slots as u64,
                        "{settings:?}"
                    );
                    assert!(
                        plan.slots <= slots.unwrap_or(plan.experts)
                            && plan.context == context.unwrap_or(plan.context)
                    );
                    planned += 1;
                }
                Err(Error::DoesNotFit(refusal)) => {
                    assert_eq!(refusal.items.iter().map(|item| item.bytes).sum::<usize>(), refusal.needed);
                    for remedy in &refusal.remedies {
                        let (flag, value) = remedy.split_once(' ').unwrap();
                        let number = value.trim_end_matches("MiB").parse::<usize>().ok();
                        let mended = match flag {
                            "--ram" => Settings { ram: number.map(|mib| mib << 20), ..settings },
                            "--context" => Settings { context: number, ..settings },
                            "--chunk" => Settings { chunk: number, ..settings },
                            "--batch" => Settings { sequences: number.unwrap(), ..settings },
                            "--threads" => Settings { threads: number.unwrap(), ..settings },
                            _ => Settings { precision: Precision::Fast, ..settings },
                        };
                        assert!(Plan::new(&program, mended, HOST).is_ok(), "{remedy} for {settings:?}");
                    }
                    refused += 1;
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
    assert!(planned > 100 && refused > 100, "{planned} planned, {refused} refused");
}

#[test]
fn the_budget_follows_the_machine() {
    let program = Rig::new(Case::Granite).program;
    let host = Host { total: 16 * GIB, available: 8 * GIB, ..HOST };
    let budget = |ram| Plan::new(&program, Settings { ram, ..OPEN }, host).map(|plan| plan.budget);
    assert_eq!(budget(None).unwrap(), 8 * GIB - GIB / 4);
    assert_eq!(budget(Some(12 * GIB)).unwrap(), 12 * GIB);
    assert!(matches!(budget(Some(17 * GIB)), Err(Error::OverTotal { .. })));
}

#[test]
fn the_default_context_gives_way_to_experts() {
    let program = Rig::new(Case::Granite).program;
    let roomy = Plan::new(&program, OPEN, HOST).unwrap();
    assert_eq!((roomy.context, roomy.slots), (program.max_context.min(32_768), roomy.experts));
    let Err(Error::DoesNotFit(refusal)) = Plan::new(&program, Settings { ram: Some(1), ..OPEN }, HOST) else {
        panic!()
    };
    let tight =
        Plan::new(&program, Settings { ram: Some(refusal.needed + 4 * roomy.slot_bytes), ..OPEN }, HOST)
            .unwrap();
    assert!(tight.context < roomy.context && tight.slots >= 4, "{tight:?}");
}

#[test]
fn every_accelerated_plan_keeps_to_its_budgets_and_every_remedy_works() {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut planned, mut settled, mut refused) = (0, 0, Vec::new());
    for case in [Case::Granite, Case::DeepseekV4, Case::Qwen4Exp] {
        let program = Rig::new(case).program;
        for _ in 0..400 {
            let mut maybe = |most: usize| random.bool().then(|| random.usize(1..=most));
            let (slots, vram_slots, pinned) = (maybe(40), maybe(40), maybe(4 << 20));
            let (context, chunk) = (maybe(program.max_context.min(20_000)), maybe(1000));
            let (ram, vram) = (random.usize(26 << 20..64 << 20), random.usize(3 << 20..20 << 20));
            let settings = Settings {
                ram: Some(ram),
                vram: Some(vram),
                slots,
                vram_slots,
                pinned,
                context,
                chunk,
                sequences: random.usize(1..5),
                outputs: random.choice([Outputs::Last, Outputs::All, Outputs::Carried]).unwrap(),
                ..PLAIN
            };
            let card = card(&program, random.u8(..3) == 0);
            let plan = |settings| Plan::accelerated(&program, settings, HOST, card.clone());
            match plan(settings) {
                Ok(plan) => {
                    let report =
                        serde_json::to_value(Report::new(&Split::whole(&program, plan.clone()))).unwrap();
                    let get = |pointer: &str| report.pointer(pointer).unwrap().as_u64().unwrap() as usize;
                    let in_vram = plan.vram.as_ref().unwrap();
                    let limits = [
                        (get("/peak_bytes"), Some(ram)),
                        (get("/vram/peak_bytes"), Some(vram)),
                        (get("/vram/pinned_bytes"), pinned),
                        (get("/vram/experts/borrowed_by_prefill") + 1, Some(in_vram.slots)),
                        (1, Some(plan.slots)),
                        (plan.slots, slots),
                        (in_vram.slots, vram_slots),
                        (plan.chunk, chunk),
                    ];
                    assert!(
                        limits.iter().all(|&(it, most)| it <= most.unwrap_or(it)),
                        "{limits:?}, {plan:?}"
                    );
                    assert!(
                        !card.unified || get("/peak_bytes") > get("/vram/peak_bytes") + plan.fixed.process
                    );
                    (planned, settled) = (planned + 1, settled + usize::from(in_vram.settled));
                }
                Err(Error::DoesNotFit(refusal)) => {
                    assert_eq!(refusal.items.iter().map(|item| item.bytes).sum::<usize>(), refusal.needed);
                    assert!(refusal.needed > refusal.budget);
                    for remedy in refusal.changes() {
                        assert!(plan(remedy.apply(settings)).is_ok(), "{remedy} for {settings:?}");
                    }
                    refused.push(refusal.memory());
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
    assert!(planned > 200 && settled > 20, "{planned} planned, {settled} settled");
    assert!([Memory::Ram, Memory::Vram, Memory::Pinned].iter().all(|memory| refused.contains(memory)));
}

#[test]
fn the_vram_budget_follows_the_card_unless_its_memory_is_the_hosts() {
    let program = Rig::new(Case::DeepseekV4).program;
    let plan =
        |vram, unified| Plan::accelerated(&program, Settings { vram, ..OPEN }, HOST, card(&program, unified));
    let budget = |vram, unified| plan(vram, unified).map(|plan| plan.vram.unwrap().budget);
    assert_eq!(budget(None, false).unwrap(), 7 * GIB - GIB / 4);
    assert_eq!(budget(Some(8 * GIB), false).unwrap(), 8 * GIB);
    for unified in [false, true] {
        assert!(matches!(budget(Some(9 * GIB), unified), Err(Error::OverVram { .. })));
    }
    assert!((30 * GIB..31 * GIB).contains(&budget(None, true).unwrap()));

    let refusal = plan(Some(1 << 20), false).unwrap_err().to_string();
    assert!(
        ["in VRAM", "the driver", "wq_b", "It would fit with --vram"].iter().all(|it| refusal.contains(it)),
        "{refusal}"
    );
    let text = Report::new(&Split::whole(&program, plan(None, false).unwrap())).to_string();
    assert!(
        ["on sim:0", "In VRAM", "In RAM", "page-locked", "On disk"].iter().all(|it| text.contains(it)),
        "{text}"
    );
}

#[test]
fn the_chunk_is_long_when_experts_stream_and_within_the_pinned_limit() {
    let program = Rig::new(Case::DeepseekV4).program;
    let chunk = |vram_slots, pinned| {
        let settings = Settings { vram_slots, pinned, sequences: 8, ..OPEN };
        Plan::accelerated(&program, settings, HOST, card(&program, false)).unwrap().chunk
    };
    assert_eq!([chunk(None, None), chunk(Some(9), None)], [2048, 8192]);
    assert_eq!(chunk(Some(9), Some(100 * 4096 + 4 * 8 * program.vocab)), 100);
}

#[test]
fn pinned_ram_is_paid_for_in_vram() {
    let program = Rig::new(Case::DeepseekV4).program;
    let settings = Settings { vram_slots: Some(9), ..OPEN };
    let plan = Plan::accelerated(&program, settings, HOST, card(&program, false)).unwrap();
    let vram = plan.vram.unwrap();
    assert_eq!(vram.pinned_slots, plan.experts);
    let pinned = vram.staging + vram.pinned_slots * plan.slot_bytes;
    assert!(vram.fixed.overhead >= vram.card.footprint.overhead(pinned));
}

/// A device whose steps can have 100 rows.
struct Narrow(Arc<dyn Footprint>);

impl Footprint for Narrow {
    fn weights(&self) -> usize {
        self.0.weights()
    }

    fn slot(&self) -> usize {
        self.0.slot()
    }

    fn overhead(&self, pinned: usize) -> usize {
        self.0.overhead(pinned)
    }

    fn scratch(&self, size: StepSize) -> usize {
        self.0.scratch(size) + if size.rows > 100 { UNAFFORDABLE } else { 0 }
    }

    fn staging(&self, size: StepSize) -> usize {
        self.0.staging(size)
    }

    fn host(&self) -> usize {
        self.0.host()
    }
}

#[test]
fn a_chunk_that_the_device_cannot_address_is_shortened_or_refused() {
    let rig = Rig::new(Case::DeepseekV4);
    for devices in ["a", "ca"] {
        let mut seats = rig.seats(devices, Precision::Fast);
        let card = seats[devices.len() - 1].card.as_mut().unwrap();
        card.footprint = Arc::new(Narrow(card.footprint.clone()));
        let chunk = |chunk| Split::new(&rig.program, &seats, Settings { chunk, ..OPEN }).map(|it| it.chunk);
        assert_eq!([chunk(None).unwrap(), chunk(Some(100)).unwrap()], [100; 2]);
        assert!(chunk(Some(101)).unwrap_err().to_string().contains("sim:a allows; give at most 100"));
    }
}
