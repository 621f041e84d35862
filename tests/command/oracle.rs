//! Checkpoints and logits that were made apart from this project.

use std::path::Path;

use forebay_testbed::shared;
use serde_json::Value;

use crate::{Place, fetched, finish, read_npy};

/// With whether llama.cpp can convert each to GGUF.
pub const CASES: [(&str, bool); 11] = [
    ("granitemoe", true),
    ("qwen3_moe", true),
    ("qwen4_exp", true),
    ("qwen4_exp_fp8", true),
    ("deepseek_v2", true),
    ("deepseek_v3", true),
    ("deepseek_v3_fp8", true),
    ("deepseek_v32_fp8", true),
    ("deepseek_v4", false),
    ("deepseek_v4_native", true),
    ("deepseek_v4_nvfp4", false),
];

fn oracle(case: &str) -> Value {
    serde_json::from_slice(&std::fs::read(shared(&format!("oracle/{case}/oracle.json"))).unwrap()).unwrap()
}

fn check(case: &str, model: &Path) {
    let (place, oracle) = (Place::with(model), oracle(case));
    let ids: Vec<u32> = serde_json::from_value(oracle["tokens"].clone()).unwrap();
    let want = read_npy(&shared(&format!("oracle/{case}/logits.npy")), ids.len());
    let vocab = want.len() / ids.len();
    let [exact, fast] = ["exact", "fast"].map(|precision| {
        let got = place.logits(&ids, &format!("--precision {precision}"));
        let starved =
            place.logits(&ids, &format!("--precision {precision} --ram-slots 2 --chunk 37 --threads 3"));
        assert!(got == starved && got.len() == want.len(), "{case} depends on its placement");
        let largest = |(got, want): (&[f32], &[f32])| {
            got.iter().zip(want).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
        };
        let mut errors: Vec<_> = got.chunks(vocab).zip(want.chunks(vocab)).map(largest).collect();
        errors.sort_by(f32::total_cmp);
        errors
    });
    let (worst, median) = (exact[ids.len() - 1], fast[ids.len() / 2]);
    println!("{}: exact is off by {worst:.1e}, and fast's median row by {median:.3}", model.display());
    assert!(worst < 1e-3 && median < 0.3);

    let mut command = place.command("run --precision exact --temperature 0 --max-tokens 16 --no-think");
    for message in oracle["chat"]["messages"].as_array().unwrap() {
        command
            .args((message["role"] == "system").then_some("--system"))
            .arg(message["content"].as_str().unwrap());
    }
    let reply = oracle["chat"]["greedy_text"].as_str().unwrap();
    assert_eq!(
        finish(&mut command, true).stdout.trim_end_matches('\n'),
        reply.trim_end_matches('\n'),
        "{case}"
    );
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_checkpoints_give_the_oracles_logits_and_replies() {
    for (case, _) in CASES {
        check(case, &shared(&format!("oracle/{case}")));
    }
}

#[test]
#[ignore = "needs the shared test data, and fetched files"]
fn shared_gguf_twins_give_the_oracles_logits_and_replies() {
    for (case, _) in CASES.into_iter().filter(|(_, twin)| *twin) {
        check(case, &fetched(&format!("twins/{case}.gguf")));
    }
}
