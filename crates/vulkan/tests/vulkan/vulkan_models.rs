//! Whole models: right answers, and the same bits wherever the experts are and however the tokens are batched.

use forebay_device::{BlockId, PageId, Precision, StateLayout, StatePart};
use forebay_engine::plan::Settings;
use forebay_engine::{Feed, Logits};
use forebay_testbed::{Case, shared};

use crate::rig::{PRECISIONS, Rig, alone, assert_no_complaints, each, fitting, together};

const ARCHITECTURES: [Case; 7] = {
    use Case::*;
    [GraniteGguf, DeepseekV2LiteGguf, DeepseekV3Gguf, DeepseekV32, DeepseekV4, Qwen3MoeGguf, Qwen4Exp]
};

/// `errors` gives each row's largest, from the logits.
fn assert_right(rig: &Rig, tokens: &[u32], errors: impl Fn(&[f32]) -> Vec<f32>) {
    let [fast, exact] = PRECISIONS.map(|precision| {
        let (mut engine, mut logits) =
            (rig.on_gpu(fitting(&alone(&[tokens.len()]), precision), true), Vec::new());
        let feed = Feed { sequence: &mut engine.start().unwrap(), tokens, logits: Logits::All };
        engine.run(&mut [feed], &mut |_, row: &[f32]| logits.extend_from_slice(row)).unwrap();
        let mut errors = errors(&logits);
        errors.sort_by(f32::total_cmp);
        errors
    });
    let (worst, median) = (exact[tokens.len() - 1], fast[tokens.len() / 2]);
    println!("{}: exact is off by {worst:.1e}, and fast's median row by {median:.3}", rig.name);
    assert!(worst < 1e-3 && median < 0.3, "{}", rig.name);
    assert_no_complaints();
}

#[test]
#[ignore = "needs Vulkan"]
fn every_case_gives_its_reference() {
    each(&Case::ALL, |case| {
        let folder = tempfile::tempdir().unwrap();
        let rig = Rig::of_path(&case.write(folder.path()));
        assert_right(&rig, &case.tokens(), |logits| case.row_errors(logits));
    });
}

#[test]
#[ignore = "needs Vulkan and the shared test data"]
fn vulkan_shared_checkpoints_give_the_oracles_logits() {
    let folders = std::fs::read_dir(shared("oracle")).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = folders.filter(|path| path.is_dir()).collect();
    assert!(folders.len() >= 11);
    each(&folders, |folder| {
        let oracle: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join("oracle.json")).unwrap()).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(oracle["tokens"].clone()).unwrap();
        let file = std::fs::read(folder.join("logits.npy")).unwrap();
        let want: Vec<f32> = npyz::NpyFile::new(&file[..]).unwrap().into_vec().unwrap();
        assert_right(&Rig::of_path(folder), &tokens, |got| {
            assert_eq!(got.len(), want.len());
            let errors: Vec<_> = got.iter().zip(&want).map(|(got, want)| (got - want).abs()).collect();
            errors
                .chunks(want.len() / tokens.len())
                .map(|row| row.iter().copied().fold(0.0, f32::max))
                .collect()
        });
    });
}

/// Slots in VRAM, slots in RAM, whether decode is replayed, and the chunk.
type Placement = (Option<usize>, Option<usize>, bool, usize);

const PLACEMENTS: [Placement; 6] = [
    (Some(1), Some(1), true, 512),
    (Some(7), None, true, 3),
    (None, Some(2), false, 1),
    (Some(2), Some(3), false, 37),
    (Some(17), Some(9), true, 20),
    (None, None, true, 37),
];

fn check_placements(rig: &Rig, long: usize, precision: Precision, placements: &[Placement]) {
    let steps = together(&[[1, 0, 0], [long, 1, 2], [1, 1, 1], [0, 1, 1], [1, 1, 1], [1, 0, 0]]);
    let want = rig.play(&mut rig.on_gpu(fitting(&steps, precision), true), &steps).concat();
    for &placement @ (vram_slots, slots, replay, chunk) in placements {
        let mut engine = rig
            .on_gpu(Settings { vram_slots, slots, chunk: Some(chunk), ..fitting(&steps, precision) }, replay);
        if slots.is_none() {
            engine.preload(&|_| true, &mut |_| {}).unwrap();
        }
        rig.assert_same_bits(&rig.play(&mut engine, &steps).concat(), &want, (precision, placement));
        let (traffic, settled) =
            (engine.traffic().unwrap(), engine.plan().stages[0].plan.vram.as_ref().unwrap().settled);
        assert!(traffic.cpu_experts == 0 && (settled || traffic.counts.misses > 0), "{placement:?}");
        assert!(settled || slots.is_some() || (traffic.pinned_bytes > 0) == rig.gpu.adapter().host_import);
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn placement_changes_no_bit() {
    each(&ARCHITECTURES, |&case| {
        let rig = Rig::of_case(case);
        check_placements(&rig, 14, Precision::Fast, &PLACEMENTS[..3]);
        check_placements(&rig, 14, Precision::Exact, &PLACEMENTS[1..2]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_placement_changes_no_bit() {
    each(&ARCHITECTURES, |&case| {
        each(&PRECISIONS, |&precision| check_placements(&Rig::of_case(case), 270, precision, &PLACEMENTS));
    });
}

/// More sizes of batch than recordings are kept for, and a sequence that outgrows a recording and a page.
#[test]
#[ignore = "needs Vulkan"]
fn recordings_serve_any_batch() {
    let (rig, mut steps) = (Rig::of_case(Case::GraniteGguf), together(&[[245, 0, 0, 0, 0, 0, 0, 0, 0, 0]]));
    for size in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 1, 1, 10, 1] {
        steps.push(((0..10).map(|index| usize::from(index < size)).collect(), Logits::All));
    }
    let plain = fitting(&steps, Precision::Fast);
    let [want, got] = [(None, false), (Some(5), true)].map(|(vram_slots, replay)| {
        rig.play(&mut rig.on_gpu(Settings { vram_slots, ..plain }, replay), &steps).concat()
    });
    rig.assert_same_bits(&got, &want, "replayed");
}

#[test]
#[ignore = "needs Vulkan"]
fn state_survives_a_fork_and_a_trip_through_ram() {
    each(&[Case::DeepseekV4, Case::Qwen4Exp], |&case| {
        let (rig, steps) = (Rig::of_case(case), alone(&[9, 3]));
        let mut engine = rig.on_gpu(Settings { sequences: 2, ..fitting(&steps, Precision::Fast) }, true);
        let (mut first, [mut want, mut got]) = ([engine.start().unwrap()], [Vec::new(), Vec::new()]);
        rig.step(&mut engine, &mut first, &steps[0], &mut Vec::new()).unwrap();
        let mut fork = [engine.fork(&first[0]).unwrap()];
        rig.step(&mut engine, &mut first, &steps[1], &mut want).unwrap();

        let (size, layout) = (engine.plan().state, StateLayout::new(&rig.program, Precision::Fast));
        let blocks = (0..size.blocks).map(|it| StatePart::Block(BlockId(it)));
        for part in (0..size.pages).map(|it| StatePart::Page(PageId(it))).chain(blocks) {
            let (device, noise) = (engine.device(), vec![0xab; layout.part_bytes(part) - 3]);
            let [mut kept, mut back] = [noise.clone(), vec![0; noise.len()]];
            device.read_state(part, 3, &mut kept).unwrap();
            device.write_state(part, 3, &noise).unwrap();
            device.read_state(part, 3, &mut back).unwrap();
            device.write_state(part, 3, &kept).unwrap();
            assert!(back == noise);
        }
        rig.step(&mut engine, &mut fork, &steps[1], &mut got).unwrap();
        rig.assert_same_bits(&got, &want, "the fork");
    });
}
