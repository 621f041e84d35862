//! `forebay verify`. The tests in `src/verify` plant faults for it.

use forebay_testbed::{Case, shared};
use serde_json::{Value, json};

use crate::{Place, fetched, finish};

/// Each row's status by its first letter, and the report.
fn verify(place: &Place, flags: &str) -> (String, Value) {
    let report: Value =
        serde_json::from_str(&place.succeed(&format!("verify --json {flags}")).stdout).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert!(report["passed"] == true && rows.iter().all(|row| row["detail"] != ""), "{report:#}");
    (rows.iter().map(|row| &row["status"].as_str().unwrap()[..1]).collect(), report)
}

/// On the CPU, replay and the comparison of a GPU are skipped.
const ON_THE_CPU: &str = "PSPPPPS";

#[test]
fn a_sound_model_passes_with_an_estimate_first() {
    let outcome = Place::new(Case::DeepseekV4Gguf).succeed("verify --device cpu");
    assert!(outcome.stderr.starts_with("This should take about "), "{}", outcome.stderr);
    let lines: Vec<_> = outcome.stdout.lines().collect();
    assert!(lines[0].contains("deepseek_v4") && lines[0].contains("264 tokens in fast on cpu"));
    assert_eq!(lines[1..8].iter().map(|line| &line[..1]).collect::<String>(), ON_THE_CPU);
    assert!(lines[1].contains("2 against") && lines[1].ends_with("all 264 rows have the same bits"));
    assert!(lines[5].contains("at position 257") && lines[8].starts_with("5 passed, 0 failed and 2 skipped"));
}

#[test]
fn the_users_flags_hold() {
    let place = Place::new(Case::Qwen4ExpGguf);
    let (statuses, report) =
        verify(&place, "--device cpu --precision exact --ram-slots 2 --chunk 3 --context 17");
    assert!(statuses == ON_THE_CPU && report["tokens"] == 17 && report["precision"] == "exact");
    let detail = |row: usize| report["rows"][row]["detail"].as_str().unwrap();
    assert!(
        detail(0).starts_with("1 against 2 slots") && detail(3).starts_with("chunks of 3 against one of 9")
    );
    let figures = &report["rows"][5]["figures"];
    assert!(figures["median"].as_f64() > Some(0.0) && figures["top_agreement"].as_f64() > Some(0.5));
    assert!(verify(&place, "--device cpu --tokens 16 --ram-slots 1").0.starts_with("SSP"));
    // Each device has a slot in any case.
    assert!(verify(&place, "--device cpu,cpu --tokens 16 --ram-slots 2").0.starts_with("SSP"));
}

#[test]
fn not_fitting_is_a_skip_and_bad_input_an_error() {
    let place = Place::new(Case::Granite);
    let (statuses, report) = verify(&place, "--device cpu --ram 1MiB --long 2000");
    assert!(statuses == "SSSSSSSS" && report["devices"] == json!([]));
    assert!(report["rows"].as_array().unwrap().iter().all(|row| row.to_string().contains("does not fit")));
    let (_, refused) = verify(&place, "--tokens 16 --ram 1MiB");
    let (_, remedy) = refused["rows"][0]["detail"].as_str().unwrap().split_once("would with ").unwrap();
    assert!(verify(&place, &format!("--tokens 16 {remedy}")).0.ends_with("PS"), "{remedy}");
    place.fail("verify --tokens 15", &["--tokens", "16"]);
    place.fail("verify --context 8", &["--context", "16"]);
    place.fail("verify --device cpu --vram 1GiB", &["--vram"]);
}

#[test]
fn a_model_without_a_tokenizer_is_checked_on_random_tokens() {
    let place = Place::new(Case::Granite);
    std::fs::remove_file(place.path("model/tokenizer.json")).unwrap();
    let outcome = place.succeed("verify --device cpu --tokens 16 --long 2000");
    assert!(
        outcome.stderr.contains("random tokens")
            && outcome.stdout.contains("5 passed, 0 failed and 3 skipped")
    );
}

#[test]
fn damaged_weights_fail_once_and_are_located() {
    let place = Place::new(Case::Granite);
    let checkpoint = forebay_checkpoint::Checkpoint::open(&place.model).unwrap();
    let program = forebay_models::build(&checkpoint).unwrap();
    let matrix = program.weights.iter().find(|it| it.name.ends_with("1.self_attn.o_proj.weight")).unwrap();
    let mut bytes = std::fs::read(&checkpoint.files()[0]).unwrap();
    bytes[matrix.data.offset as usize..][..2].fill(0xff);
    std::fs::write(&checkpoint.files()[0], bytes).unwrap();

    let outcome = finish(&mut place.command("verify --device cpu --tokens 16 --json"), false);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let (first, location) = (&report["rows"][0], &report["rows"][0]["location"]);
    assert!(
        report["passed"] == false && first["status"] == "FAIL" && outcome.stderr.contains("1 of the checks")
    );
    assert!(location["layer"] == 1 && location["op"] == "MatMul" && location["tensor"] == *matrix.name);
}

#[test]
fn a_long_conversation_shows_depths_and_what_attention_could_see() {
    let place = Place::new(Case::DeepseekV32);
    let recall =
        |flags: &str| verify(&place, &format!("--device cpu --tokens 16 {flags}")).1["rows"][7].take();
    let row = recall("--long 1200 --index-topk 40");
    let figures = &row["figures"];
    // Random weights recall nothing, at any length.
    assert!(
        row["status"] == "SKIP" && row["detail"].as_str().unwrap().contains("short conversation"),
        "{row:#}"
    );
    assert!(figures["visible_tokens"] == 40 && (1000..1200).contains(&figures["tokens"].as_u64().unwrap()));
    let depths: Vec<_> = figures["facts"].as_array().unwrap().iter().map(|it| it["depth"].as_f64()).collect();
    assert!(depths.is_sorted() && depths.len() == 5 && depths[0] < Some(0.2) && depths[4] > Some(0.75));
    for (flags, reason) in [("--long 20", "need --long"), ("--long 900 --context 64", "--context 64")] {
        let row = recall(flags);
        assert!(row["status"] == "SKIP" && row["detail"].as_str().unwrap().contains(reason), "{row:#}");
    }
}

/// A file's path is in the binary if its code can panic.
#[test]
fn the_command_has_no_means_of_planting_faults() {
    let binary = std::fs::read(env!("CARGO_BIN_EXE_forebay")).unwrap();
    let text = String::from_utf8_lossy(&binary);
    let has = |name: &str| ['/', '\\'].iter().any(|slash| text.contains(&format!("verify{slash}{name}")));
    assert!(has("lab.rs") && !has("tests"));
}

fn passes_on(device: &str) {
    let (statuses, report) =
        verify(&Place::new(Case::Qwen4ExpGguf), &format!("--tokens 16 --device {device}"));
    assert!(statuses == "PPPPPPP" && report["rows"][6]["check"] == json!(format!("{device} with cpu")));
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn gpu_passes_every_check() {
    passes_on("cuda:0");
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_passes_every_check() {
    passes_on("vulkan:0");
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_checkpoints_pass() {
    for (case, _) in crate::oracle::CASES {
        assert_eq!(verify(&Place::with(&shared(&format!("oracle/{case}"))), "--device cpu").0, ON_THE_CPU);
    }
}

#[test]
#[ignore = "needs fetched files"]
fn fetched_granite_passes_and_recalls_within_its_memory() {
    let place = Place::with(&fetched("granite-q4km.gguf"));
    let (statuses, report) =
        verify(&place, "--device cpu --tokens 16 --long 600 --ram 1200MiB --stats stats.json");
    assert_eq!(statuses, format!("{ON_THE_CPU}P"));
    // The chat format holds today's date, so the count may vary.
    let facts = report["rows"][7]["figures"]["facts"].as_array().unwrap();
    assert!(facts.iter().filter(|fact| fact["recalled"] == true).count() >= 3, "{report:#}");
    assert!(place.json("stats.json")["peak_resident_bytes"].as_u64().unwrap() < 1200 << 20);
}

#[test]
#[ignore = "needs fetched files"]
fn fetched_granite_passes_as_safetensors() {
    assert_eq!(verify(&Place::with(crate::real::GRANITE.as_ref()), "--device cpu --tokens 16").0, ON_THE_CPU);
}
