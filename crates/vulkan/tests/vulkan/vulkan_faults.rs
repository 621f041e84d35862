//! A fault is an error that names the device, and never wrong logits or a hang.

use forebay_device::Precision;
use forebay_engine::Error;
use forebay_engine::plan::Settings;
use forebay_format::Format;
use forebay_program::{Binary, Rounding, Unary};
use forebay_vulkan::{Gpu, Trial};

use crate::probe::Probe;
use crate::rig::{Rig, alone, assert_no_complaints, each, fitting, open};
use crate::vulkan_experts::bank;

#[track_caller]
fn assert_names(error: Error, words: &str) {
    let text = error.to_string();
    assert!(text.contains("vulkan:0") && text.contains(words), "{text}");
}

/// It is lost at each submission in turn: in loading, prefill, uploads, waves and recordings.
#[test]
#[ignore = "needs Vulkan"]
fn a_lost_device_is_an_error() {
    let (rig, steps) = (bank(&[[Format::Q8_0; 3]], [4, 2], [64, 32]), alone(&[3, 1, 1]));
    let rig = Rig { gpu: open(Trial::default()), ..rig };
    let settings = Settings { vram_slots: Some(2), ..fitting(&steps, Precision::Fast) };
    let want = rig.play(&mut rig.on_gpu(settings, true), &steps).concat();
    for submissions in 0.. {
        rig.gpu.lose_after(submissions);
        let mut got = Vec::new();
        let result = rig.allotted(settings, true, |_| {}).and_then(|mut engine| {
            let mut sequences = [engine.start()?];
            steps.iter().try_for_each(|step| rig.step(&mut engine, &mut sequences, step, &mut got))
        });
        rig.assert_same_bits(&got, &want[..got.len()], submissions);
        match result {
            Err(error) => assert_names(error, "lost"),
            Ok(()) => {
                assert!(submissions > 20 && got.len() == want.len());
                break;
            }
        }
    }
    drop(rig);
    assert_no_complaints();
}

#[test]
#[ignore = "needs Vulkan"]
fn too_little_memory_is_an_error() {
    let rig = bank(&[[Format::Bf16; 3]], [2, 1], [512, 512]);
    let (settings, total) = (fitting(&alone(&[1]), Precision::Fast), rig.gpu.adapter().total);
    let refusal = rig.allotted(settings, true, |allotment| allotment.slots = total >> 20);
    assert_names(refusal.err().unwrap(), "cannot allocate");

    let tall = Probe::rig("a tall matrix", |p| {
        let (x, matrix) = (p.input(512)?, p.matrix(Format::F32, 1024, 512));
        p.matmul(x, matrix, 1, Rounding::Never).map(|y| p.show("the product", y))
    });
    let tall = Rig { gpu: open(Trial { most_allocated: Some(1 << 20), ..Trial::default() }), ..tall };
    assert_names(tall.allotted(settings, true, |_| {}).err().unwrap(), "in one piece");
    assert_no_complaints();
}

#[test]
#[ignore = "needs Vulkan"]
fn a_device_that_is_not_there_is_an_error() {
    let error = Gpu::open(99).err().unwrap().to_string();
    assert!(error.contains("forebay devices"), "{error}");
}

#[test]
#[ignore = "needs Vulkan"]
fn a_nan_reaches_the_logits() {
    each(&["rounding", "a clamp", "a function"], |&way| {
        let rig = Probe::rig(way, |p| {
            let (nan, x) = (p.drawn(1, |_| f32::NAN)?, p.input(63)?);
            let (x, matrix) = (p.join(x, nan, 1)?, p.matrix(Format::Q8_0, 3, 64));
            let y = match way {
                "rounding" => p.matmul(x, matrix, 1, Rounding::Allowed),
                "a clamp" => p.zip(x, x, Binary::SwiGlu { limit: 1.0 }),
                _ => p.map(x, Unary::Softplus),
            };
            y.map(|y| p.show(way, y))
        });
        let steps = alone(&[1]);
        let mut engine = rig.on_gpu(fitting(&steps, Precision::Fast), true);
        let mut sequences = [engine.start().unwrap()];
        assert!(matches!(
            rig.step(&mut engine, &mut sequences, &steps[0], &mut Vec::new()),
            Err(Error::NotFinite(0))
        ));
    });
}

#[test]
#[ignore = "needs Vulkan"]
fn trying_out_finds_a_device_that_takes_no_work() {
    let gpu = open(Trial::default());
    gpu.try_out().unwrap();
    gpu.lose_after(0);
    assert!(gpu.try_out().unwrap_err().to_string().contains("vulkan:0"));
}

/// `verify` does this, and NVIDIA's driver does not survive being unloaded often.
#[test]
#[ignore = "needs Vulkan"]
fn a_device_can_be_opened_again_and_again() {
    for round in 0..40 {
        Gpu::open(0).unwrap_or_else(|error| panic!("round {round}: {error}"));
    }
}
