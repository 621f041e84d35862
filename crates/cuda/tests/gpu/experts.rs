//! Routed experts: settled, in waves, and shared with the processor.

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_format::{Format, Scale};
use forebay_program::{Bank, Expert};

use crate::probe::Probe;
use crate::rig::{PRECISIONS, Rig, Step, alone, each, fitting, together};

/// One bank, whose experts take the formats of gate, up and down from `kinds` in turn.
pub fn bank(kinds: &[[Format; 3]], [count, used]: [usize; 2], [width, inner]: [usize; 2]) -> Rig {
    Probe::rig(format!("{used} of {count} experts of {width} by {inner}, {kinds:?}"), |p| {
        let experts = kinds.iter().cycle().take(count).map(|&[gate, up, down]| Expert {
            gate: p.matrix(gate, inner, width),
            up: p.matrix(up, inner, width),
            down: p.matrix(down, width, inner),
        });
        let experts = experts.collect();
        let (bank, x, scores) = (p.bank(Bank { experts, used })?, p.input(width)?, p.input(count)?);
        let ids = p.top_k(scores, used)?;
        p.request(ids, bank)?;
        let y = p.experts(x, 1.5)?;
        p.show("the experts", y);
        Ok(())
    })
}

/// Settled, and then with each number of slots and share of the processor.
fn check(rig: &Rig, steps: &[Step], precision: Precision, placements: &[(usize, f64)]) {
    let (want, plain) = (rig.wanted(steps, precision), fitting(steps, precision));
    let mut engine = rig.on_gpu(plain, true);
    assert!(engine.plan().stages[0].plan.vram.as_ref().unwrap().settled);
    rig.assert_plays(&mut engine, steps, &want, (precision, "settled"));
    for &(slots, share) in placements {
        let mut engine =
            rig.on_gpu(Settings { vram_slots: Some(slots), cpu_share: Some(share), ..plain }, true);
        rig.assert_plays(&mut engine, steps, &want, (precision, slots, share));
        assert!(engine.traffic().unwrap().uploaded_bytes > 0 || share > 0.0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_experts_in_every_format() {
    each(Format::ALL, |&format| {
        let sizes = [35, 67].map(|cols| crate::products::fitted(format, cols));
        bank(&[[format; 3]], [2, 1], sizes).check_in(&alone(&[1, 3]), Precision::Fast);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_experts_of_mixed_formats() {
    use Format::*;
    let kinds =
        [[Mxfp4; 3], [Q8_0, Nvfp4, Bf16], [F16, Q4_1, Fp4], [Fp8(Scale::Bf16), Fp8(Scale::Bf16), Q5_0]];
    let rig = bank(&kinds, [5, 2], [96, 32]);
    let steps = together(&[[1, 0], [2, 1], [1, 1], [23, 1], [0, 1]]);
    each(&PRECISIONS, |&precision| check(&rig, &steps, precision, &[(1, 0.0), (4, 0.5)]));
}

/// From a quarter to half as many choices as experts, so that some are chosen twice and most never.
#[test]
#[ignore = "needs a GPU"]
fn gpu_experts_that_few_tokens_share() {
    let rig = bank(&[[Format::Mxfp4; 3], [Format::Q4K, Format::Q4K, Format::Bf16]], [48, 3], [256, 256]);
    check(&rig, &alone(&[4, 5, 8, 8, 9]), Precision::Fast, &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_experts_in_every_format() {
    each(Format::ALL, |&format| {
        let sizes = [387, 643].map(|cols| crate::products::fitted(format, cols));
        check(&bank(&[[format; 3]], [4, 2], sizes), &alone(&[1, 3, 9, 1, 150]), Precision::Fast, &[(3, 0.5)]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_experts_at_real_widths() {
    use Format::*;
    let fp8 = Fp8(Scale::Bf16);
    let v4 = [[Fp4; 3], [Mxfp4; 3], [Iq2Xxs, Iq2Xxs, Q2K], [Nvfp4; 3]];
    let qwen = [[Q4K, Q4K, Q5_0], [Iq1S, Iq2Xxs, Iq4Nl], [fp8; 3], [Q6K, fp8, Q8_0]];
    let steps = together(&[[1, 0, 0], [1, 1, 1], [9, 0, 1], [0, 1, 0], [100, 30, 1], [1, 1, 0]]);
    each(&[(v4, [7, 6], [4096, 2048]), (qwen, [13, 10], [2560, 640])], |(kinds, counts, sizes)| {
        let rig = bank(kinds, *counts, *sizes);
        check(&rig, &steps, Precision::Fast, &[(2, 0.0), (5, 0.5)]);
        check(&rig, &steps[..3], Precision::Exact, &[(5, 0.5)]);
    });
}

/// More experts in a wave than one launch can list, and more choices than a block has threads.
#[test]
#[ignore = "needs a GPU"]
fn hardware_many_experts() {
    let rig = bank(&[[Format::Q8_0; 3], [Format::Q8_0; 3], [Format::Bf16; 3]], [512, 10], [64, 32]);
    each(&PRECISIONS, |&precision| {
        check(&rig, &alone(&[1, 3, 70, 500, 1, 500]), precision, &[(7, 0.5), (500, 0.0)]);
    });
}
