//! `--device` with several devices, and what `auto` makes of several GPUs or of too small a one.

use forebay_testbed::{Case, shared};
use serde_json::Value;

use crate::{Outcome, Place, finish};

const BENCH: &str = "bench --prompt-tokens 40 --gen-tokens 5 --batch 3 --json";

fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

impl Place {
    fn plan(&self, flags: &str) -> Value {
        json(&self.succeed(&format!("plan --json {flags}")))
    }

    fn hash(&self, flags: &str) -> Value {
        json(&self.succeed(&format!("{BENCH} {flags}")))["runs"][0]["logits_hash"].take()
    }
}

#[test]
fn a_split_has_the_bits_of_one_device_and_statistics_for_each() {
    let (place, ids) = (Place::new(Case::DeepseekV4Gguf), Case::DeepseekV4Gguf.tokens());
    let split = "--device cpu,cpu,cpu --split 1,2,1";
    let got = place.logits(&ids, &format!("{split} --chunk 50 --ram-slots 9 --stats stats.json"));
    assert!(got == place.logits(&ids, "--device cpu"));
    assert_eq!(place.hash(split), place.hash("--device cpu"));

    let (stats, plan) = (place.json("stats.json"), place.plan(split));
    let (devices, stages) = (stats["devices"].as_array().unwrap(), plan["stages"].as_array().unwrap());
    let sum = |pointer| devices.iter().map(|it| it.pointer(pointer).unwrap().as_u64().unwrap()).sum::<u64>();
    assert_eq!(
        [sum("/layers"), sum("/tiers/ram/bytes_moved")],
        [&plan["layers"], &stats["disk_bytes"]].map(|it| it.as_u64().unwrap())
    );
    assert!(
        devices.len() == 3 && sum("/slots") <= 9 && devices.iter().all(|it| it["misses"].as_u64() > Some(0))
    );
    assert!(devices.iter().zip(stages).all(|(device, stage)| device["layers"] == stage["layers"]));
}

#[test]
fn the_plan_gives_the_flags_that_repeat_its_map() {
    let place = Place::new(Case::DeepseekV4);
    for flags in
        ["--device cpu,cpu", "--device cpu,cpu,cpu --split 0.7,0,0.1", "--device cpu,cpu --split 0,1"]
    {
        let again = place.plan(flags)["flags"].as_str().unwrap().to_owned();
        assert_eq!(place.plan(&format!("{again} --ram-slots 2"))["flags"], again);
        let text = place.succeed(&format!("plan {flags}")).stdout;
        assert!(text.contains(&again) && text.contains("low bits"), "{text}");
    }
    // A device without a share is not even opened.
    assert_eq!(place.plan("--device cuda:63,cpu --split 0,1")["flags"], "--device cpu");
}

#[test]
fn bad_splits_are_refused() {
    let place = Place::new(Case::Granite);
    for (flags, words) in [
        ("--split 1,1", &["--device cuda:0,cpu"][..]),
        ("--device auto,cpu", &["by name"]),
        ("--device cpu --device cpu", &["multiple times"]),
        ("--device cpu,", &["cuda:0"]),
        ("--device cpu,cpu --split 1", &["for each device: 2, not 1"]),
        ("--device cpu,cpu --split 1,x", &["3,2,1"]),
        ("--device cpu,cpu --split -1,2", &["from 0"]),
        ("--device cpu,cpu --split nan,2", &["from 0"]),
        ("--device cpu,cpu --split 0,0", &["not all"]),
        ("--device cpu,cpu --vram 1GiB", &["--vram", "--device cpu"]),
        ("--device cuda:0,cpu --vram 1GiB,1GiB", &["for each GPU: 1, not 2"]),
        ("--device vulkan:0,cpu --cpu-share 0.5", &["Vulkan"]),
        ("--device cpu,cuda:63", &["cannot use cuda:63"]),
        ("--device cpu,cpu --ram 40MiB", &["layer", "on cpu", "would fit with --ram"]),
        (&format!("--device cpu{}", ",cpu".repeat(20)), &["21 devices", "layers"]),
        (&format!("--device cpu{}", ",cpu".repeat(64)), &["limit of 64"]),
    ] {
        place.fail(&format!("plan {flags}"), words);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the emulator"]
fn gpu_named_twice_or_beside_the_cpu_gives_its_own_bits() {
    for case in [Case::DeepseekV3Gguf, Case::DeepseekV4Gguf, Case::Qwen4ExpGguf] {
        let place = Place::new(case);
        let want = place.hash("--device cpu");
        for flags in
            ["--device cuda:0,cuda:0 --split 1,9", "--device cuda:0,cpu,cuda:0 --vram-slots 3 --chunk 50"]
        {
            assert_eq!(place.hash(flags), want, "{case:?} {flags}");
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_auto_takes_more_devices_as_vram_runs_short() {
    let place = Place::new(Case::DeepseekV2);
    let bench = |gpus: usize, flags: &str| {
        let mut command = place.command(&format!("{BENCH} --ram 2GiB --chunk 8 {flags}"));
        let outcome = finish(command.env("FOREBAY_CUDA_EMULATOR", format!("gpus={gpus}")), true);
        (json(&outcome), outcome.stderr)
    };
    let vram = place.plan("--device cuda:0 --context 45 --chunk 8")["vram"].take();
    let [overhead, weights] = ["overhead", "weights"].map(|it| vram["bytes"][it].as_u64().unwrap());
    let (want, _) = bench(2, "");
    let some_experts = format!("--vram {}", overhead + 2 * weights);
    let no_weights = format!("--vram {}", overhead + weights);
    for (gpus, flags, devices, warning) in [
        (2, "--vram-slots 1", "cuda:0", None),
        (1, &some_experts, "cuda:0", None),
        (2, &some_experts, "cuda:1,cuda:0", None),
        (1, &no_weights, "cuda:0,cpu", Some("too little VRAM")),
        (1, &format!("{no_weights} --vram-slots 1 --ram-slots 2"), "cuda:0,cpu", Some("too little VRAM")),
        (1, "--vram 100MiB", "cpu", Some("using the CPU")),
    ] {
        let (got, stderr) = bench(gpus, flags);
        assert_eq!(
            (&got["device"], stderr.contains("warning")),
            (&devices.into(), warning.is_some()),
            "{flags}: {stderr}"
        );
        assert!(stderr.contains(warning.unwrap_or("")), "{stderr}");
        assert_eq!(got["runs"][0]["logits_hash"], want["runs"][0]["logits_hash"]);
    }
}

#[test]
#[ignore = "needs the emulator and the shared test data"]
fn emulated_plans_of_v4_on_small_cards_are_usable() {
    let place = Place::with(&shared("models/DeepSeek-V4-Flash"));
    let plan = |gpus: usize, flags: &str, success| {
        let mut command = place.command(&format!("plan --json --ram 6GiB {flags}"));
        finish(command.env("FOREBAY_CUDA_EMULATOR", format!("gpus={gpus},memory={}", 24_u64 << 30)), success)
    };
    for (gpus, flags, devices) in [
        (1, "--vram 23GiB", "cuda:0"),
        (1, "--vram 7800MiB", "cuda:0,cpu"),
        (2, "--vram 12GiB", "cuda:1,cuda:0"),
        (2, "--device cuda:0,cuda:1 --vram 23GiB,1200MiB", "cuda:0"),
    ] {
        let got = json(&plan(gpus, flags, true));
        assert!(got["device"] == devices && got["context"].as_u64() >= Some(8192), "{flags}: {got:#}");
        assert!(got["chunk"].as_u64() >= Some(256), "{flags}: {got:#}");
    }
    // The sizes in a remedy would give other shares, so it repeats the map.
    let refusal = plan(2, "--device cuda:0,cuda:1 --vram 3GiB", false).stderr;
    let remedy = refusal.split_once("It would fit with ").unwrap().1.split(", or ").next().unwrap();
    plan(2, &remedy.trim_end().trim_end_matches('.').replace(" and ", " "), true);
}

/// Right in `exact`, and the same bits from one map of layers however it is run.
fn check_unlike(devices: &str) {
    for case in [Case::DeepseekV3Gguf, Case::Qwen4ExpGguf] {
        let (place, ids) = (Place::new(case), &case.tokens()[..24]);
        let flags = format!("--device {devices} --split 1,9 --precision exact");
        let (logits, starved) =
            (place.logits(ids, &flags), format!("{flags} --vram-slots 2 --chunk 7 --graphs off"));
        assert!(case.row_errors(&logits).iter().all(|&error| error < 1e-3), "{case:?}");
        assert!(
            logits == place.logits(ids, &starved) && place.hash(&flags) == place.hash(&starved),
            "{case:?}"
        );
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_beside_the_cpu() {
    check_unlike("vulkan:0,cpu");
    let place = Place::new(Case::GraniteGguf);
    let hash = |devices| place.hash(&format!("--device {devices}"));
    assert!(hash("vulkan:0,vulkan:0") == hash("vulkan:0") && hash("cpu,vulkan:0").is_string());
    let warning = place.succeed("plan --device vulkan:0,cpu --vram 8").stderr;
    assert!(warning.contains("on vulkan:0, so using --device cpu"), "{warning}");
    place.fail("plan --device vulkan:0 --vram 8TiB", &["is more than", "vulkan:0"]);
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Vulkan"]
fn hardware_cuda_beside_vulkan() {
    check_unlike("cuda:0,vulkan:0");
    check_unlike("vulkan:0,cuda:0");
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_beside_the_cpu_is_verified_as_a_whole_and_alone() {
    let line = "verify --device cpu,vulkan:0 --split 1,1 --tokens 24 --json";
    let report = json(&Place::new(Case::GraniteGguf).succeed(line));
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.len() == 8 && rows.iter().all(|row| row["status"] == "PASS"), "{report:#}");
}
