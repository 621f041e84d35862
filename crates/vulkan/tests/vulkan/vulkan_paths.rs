//! The paths for devices with other features and limits. None may change a bit.

use forebay_device::{Footprint, Precision};
use forebay_engine::plan::Settings;
use forebay_format::Format;
use forebay_program::{Attend, Rounding, Runs, Select, Selection, Source};
use forebay_testbed::Case;
use forebay_vulkan::{Schedule, Trial};

use crate::probe::Probe;
use crate::rig::{Rig, Step, alone, assert_no_complaints, each, fitting, open, together};

fn check(trial: Trial, rigs: impl IntoIterator<Item = Rig>, steps: &[Step], slots: &[Option<usize>]) {
    let (gpu, plain) = (open(trial), fitting(steps, Precision::Fast));
    for rig in rigs {
        let want = rig.play(&mut rig.on_gpu(plain, true), steps).concat();
        let rig = Rig { gpu: gpu.clone(), ..rig };
        each(slots, |&vram_slots| {
            let got = rig.play(&mut rig.on_gpu(Settings { vram_slots, ..plain }, true), steps);
            rig.assert_same_bits(&got.concat(), &want, (trial, vram_slots));
        });
    }
    // The layers report what is left when a device closes.
    drop(gpu);
    assert_no_complaints();
}

#[test]
#[ignore = "needs Vulkan"]
fn without_subgroups_dot_products_or_imports_and_with_small_grids_and_submissions() {
    let trial = Trial { plain: true, most_groups: Some(128), most_work: Some(100_000), ..Trial::default() };
    let rigs = [Case::DeepseekV4, Case::Qwen4Exp].map(Rig::of_case);
    check(trial, rigs, &together(&[[1, 0], [70, 2], [1, 1], [1, 0]]), &[Some(7)]);
}

#[test]
#[ignore = "needs Vulkan"]
fn in_many_small_allocations() {
    let (rig, steps) =
        (crate::vulkan_experts::bank(&[[Format::Bf16; 3]], [24, 2], [256, 128]), alone(&[1, 60, 1, 1]));
    let slot = Schedule::new(&rig.gpu, rig.program.clone(), Precision::Fast).slot();
    let trial = Trial { most_allocated: Some(7 * slot), ..Trial::default() };
    check(trial, [rig], &steps, &[None, Some(20)]);
}

/// The workspace holds three of the four spans, and the scores of fewer rows than a step has.
#[test]
#[ignore = "needs Vulkan"]
fn attention_in_passes() {
    let rig = Probe::rig("passes", |p| {
        let (queries, keys, index) = (p.input(8 * 128)?, p.input(128)?, p.input(4)?);
        let (log, keys, weights) = (p.store(keys, 1)?, p.store(index, 1)?, p.constant(1)?.into());
        let ids = p.select(Select { queries: index, weights, keys, count: 230 })?;
        let sources =
            vec![Source::Log { keys: log, values: log, selection: Some(Selection { ids, block: 1 }) }];
        let attend =
            Attend { queries, heads: 8, kv_heads: 1, value_width: 128, scale: 0.2, sinks: None, sources };
        p.attend(attend).map(|y| p.show("attention", y))
    });
    let trial = Trial { most_allocated: Some(1 << 20), ..Trial::default() };
    check(trial, [rig], &alone(&[&[20; 13][..], &[1, 1]].concat()), &[None]);
}

/// On a GPU, this repeats the usual path.
#[test]
#[ignore = "needs Vulkan"]
fn with_the_tiles_of_a_gpu() {
    let rig = Probe::rig("large tiles", |p| {
        let (x, rows) = (p.input(2080)?, Runs { offset: 0, len: 32, stride: 32, count: 4 });
        let normed = p.norm(
            x,
            forebay_program::Norm {
                kind: forebay_program::NormKind::Layer,
                group: 2080,
                eps: 1e-6,
                weight: None,
            },
        )?;
        let x = p.slice(normed, 1000, 512)?;
        for format in [Format::Q4K, Format::Bf16] {
            let matrix = p.matrix(format, 1101, 512);
            p.matmul(x, matrix, 1, Rounding::Allowed).map(|y| p.show(format.name(), y))?;
        }
        let (short, matrix) = (p.input(128)?, p.matrix(Format::Q8_0, 128, 288));
        p.transposed(short, matrix, rows).map(|y| p.show("transposed", y))?;
        let (queries, keys) = (p.input(11 * 260)?, p.input(260)?);
        let log = p.store(keys, 1)?;
        let sources = vec![Source::Log { keys: log, values: log, selection: None }];
        let attend =
            Attend { queries, heads: 11, kv_heads: 1, value_width: 260, scale: 0.1, sinks: None, sources };
        p.attend(attend).map(|y| p.show("attention", y))
    });
    check(Trial { large_tiles: true, ..Trial::default() }, [rig], &alone(&[1, 66, 4, 1]), &[None]);
}

/// Decode then has a pipeline for each run of light ops.
#[test]
#[ignore = "needs Vulkan"]
fn with_pipelines_that_know_their_ops() {
    let rigs = [Case::DeepseekV4, Case::Qwen4Exp].map(Rig::of_case);
    check(Trial { large_tiles: true, ..Trial::default() }, rigs, &alone(&[1; 5]), &[None]);
}
