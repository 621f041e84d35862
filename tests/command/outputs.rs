//! What each command writes.

use std::io::Write;
use std::process::Stdio;

use forebay_testbed::Case;
use serde_json::Value;

use crate::{Outcome, Place, finish};

#[test]
fn logits_are_a_numpy_array_and_stats_count_the_cache() {
    let (case, place) = (Case::DeepseekV4Gguf, Place::new(Case::DeepseekV4Gguf));
    let logits = place
        .logits(&case.tokens(), "--precision exact --ram-slots 7 --chunk 2 --device cpu --stats stats.json");
    assert!(case.row_errors(&logits).iter().all(|&error| error < 1e-3));
    let stats = place.json("stats.json");
    let [device] = &stats["devices"].as_array().unwrap()[..] else { panic!("{stats}") };
    assert_eq!((&device["name"], &device["slots"]), (&"cpu".into(), &7.into()));
    assert!(["layers", "hits", "misses"].iter().all(|key| device[key].as_u64().unwrap() > 1), "{device}");
    let ram = &device["tiers"]["ram"];
    assert_eq!((&ram["misses"], &ram["bytes_moved"]), (&device["misses"], &stats["disk_bytes"]));
}

#[test]
fn without_a_gpu_auto_says_so_once_and_cuda_fails() {
    let place = Place::new(Case::Granite);
    let bench = |device: &str, success| {
        let line = format!("bench --prompt-tokens 2 --gen-tokens 2 --repeat 2 --json --device {device}");
        finish(
            place.command(&line).envs([("CUDA_VISIBLE_DEVICES", ""), ("VK_DRIVER_FILES", "none")]),
            success,
        )
    };
    let auto = bench("auto --vram-slots 2", true);
    let explains = ["using the CPU", "NVIDIA", "Vulkan"].iter().all(|word| auto.stderr.contains(word));
    assert!(auto.stderr.lines().count() == 1 && explains, "{}", auto.stderr);
    assert_eq!(serde_json::from_str::<Value>(&auto.stdout).unwrap()["device"], "cpu");
    assert_eq!(bench("cpu --graphs off", true).stderr, "");
    assert!(bench("cuda", false).stderr.contains("cannot use cuda:0"));
}

#[test]
#[ignore = "needs the emulator"]
fn emulated_auto_uses_the_cpu_if_the_driver_refuses_or_ram_is_small() {
    let place = Place::new(Case::Granite);
    let bench = |fault: &str, flags: &str, success| {
        let line = format!("bench --prompt-tokens 2 --gen-tokens 2 --repeat 1 --json {flags}");
        finish(place.command(&line).env("FOREBAY_CUDA_EMULATOR", fault), success)
    };
    let report = |outcome: &Outcome| serde_json::from_str::<Value>(&outcome.stdout).unwrap();
    let want = report(&bench("", "", true));
    assert_eq!(want["device"], "cuda:0");
    for (fault, flags, reason) in [
        ("compiler_fails", "", "there is no compiler"),
        ("locking_fails", "", "page-locking"),
        ("", "--ram 400MiB", "--ram"),
        ("", "--ram 520MiB", "the model needs"),
    ] {
        let auto = bench(fault, flags, true);
        let warning = auto.stderr.trim_end();
        assert!(warning.lines().count() == 1 && warning.contains("using the CPU"), "{warning}");
        assert!(warning.contains(reason), "{warning}");
        let got = report(&auto);
        assert_eq!(got["device"], "cpu");
        assert_eq!(got["runs"][0]["logits_hash"], want["runs"][0]["logits_hash"]);
        bench(fault, &format!("{flags} --device cuda:0"), false);
    }
}

#[test]
fn only_the_reply_goes_to_stdout_and_a_seed_repeats_it() {
    for case in [Case::Granite, Case::DeepseekV4, Case::DeepseekV2LiteGguf, Case::Qwen4Exp] {
        let place = Place::new(case);
        let run = |flags: &str| {
            place.succeed(&format!("run hello --no-think --max-tokens 12 --temperature 2 {flags}"))
        };
        let first = run("--seed 1");
        assert_eq!(first.stdout, run("--seed 1 --ram-slots 1 --chunk 3").stdout);
        assert_ne!(first.stdout, run("--seed 2").stdout);
        let closing = first.stderr.lines().last().unwrap();
        assert!(["tok/s", "expert hits", "read"].iter().all(|word| closing.contains(word)), "{closing}");
    }
}

#[test]
fn a_prompt_is_the_same_from_an_argument_a_pipe_or_any_editor() {
    let place = Place::new(Case::Granite);
    let flags = "--seed 5 --max-tokens 20";
    let want = finish(place.command(&format!("run {flags}")).arg("caf\u{e9}\nau lait"), true).stdout;
    for saved in ["caf\u{e9}\nau lait", "caf\u{e9}\nau lait\n", "\u{feff}caf\u{e9}\r\nau lait\r\n"] {
        place.write("prompt.txt", saved);
        assert_eq!(place.succeed(&format!("run --prompt-file prompt.txt {flags}")).stdout, want);
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(saved.as_bytes()).unwrap();
        drop(writer);
        assert_eq!(finish(place.command(&format!("run {flags}")).stdin(reader), true).stdout, want);
    }
}

#[test]
fn a_reply_stops_where_the_context_ends() {
    let outcome =
        Place::new(Case::Granite).succeed("run abc --raw --context 8 --temperature 0 --max-tokens 32000");
    assert!(outcome.stderr.contains("cut off by the context"), "{}", outcome.stderr);
}

#[test]
fn bench_hashes_the_same_logits_however_they_are_computed() {
    let place = Place::new(Case::DeepseekV4);
    let runs = |flags: &str| {
        let line = format!("bench --prompt-tokens 40 --gen-tokens 5 --batch 3 --repeat 2 --json {flags}");
        serde_json::from_str::<Value>(&place.succeed(&line).stdout).unwrap()["runs"].take()
    };
    let (resident, starved) = (runs(""), runs("--ram-slots 2 --chunk 1 --threads 3"));
    for run in 0..2 {
        assert_eq!(resident[run]["logits_hash"], starved[run]["logits_hash"]);
        assert!(
            resident[run]["disk_bytes_per_token"] == 0
                && starved[run]["disk_bytes_per_token"].as_u64() > Some(0)
        );
        assert!(
            ["prefill_tok_s", "decode_tok_s"].iter().all(|rate| resident[run][rate].as_f64() > Some(0.0))
        );
    }
    assert_ne!(resident[0]["logits_hash"], resident[1]["logits_hash"]);
    assert_ne!(resident[0]["logits_hash"], runs("--precision exact")[0]["logits_hash"]);
    assert!(place.succeed("bench --prompt-tokens 0 --gen-tokens 2").stdout.starts_with("prefill 0.00 tok/s"));
    assert!(place.succeed("bench --prompt-tokens 2 --gen-tokens 0").stdout.contains("decode 0.00 tok/s"));
}

#[test]
fn plan_says_what_goes_where() {
    let place = Place::new(Case::Qwen4Exp);
    let plan: Value =
        serde_json::from_str(&place.succeed("plan --json --ram 256MiB --ram-slots 3 --context 700").stdout)
            .unwrap();
    assert_eq!([&plan["budget_bytes"], &plan["experts"]["slots"], &plan["context"]], [256 << 20, 3, 700]);
    assert!(plan["bytes_per_token"]["disk"].as_u64() > Some(0));
    assert!(plan["estimated_decode"]["seconds"]["disk"].as_f64() > Some(0.0));
    let text = place.succeed("plan --ram-slots 3").stdout;
    for words in ["--ram-slots limits the cache", "Estimated decode: about", "if the drive gives 2 GB/s"] {
        assert!(text.contains(words), "{text}");
    }
}

/// The cache fills the budget, and a long chunk's scratch is a third of it. So it stays under only
/// if slots are lent before each prefill, and the scratch is released after it.
#[test]
#[cfg(target_os = "linux")]
fn long_prompts_and_a_full_cache_stay_under_the_ram_flag() {
    let mut place = Place::with("".as_ref());
    let size = forebay_testbed::RealWidth { layers: Some(2), experts: None, skew: 0.0 };
    place.model = Case::Granite.write_real_width(place.folder.path(), size);
    place.succeed("bench --prompt-tokens 2048 --gen-tokens 12 --repeat 2 --chunk 2048 --ram 300MiB --threads 2 --stats stats.json");
    let peak = place.json("stats.json")["peak_resident_bytes"].as_u64().unwrap() >> 20;
    assert!((240..300).contains(&peak), "{peak} MiB");
}

#[test]
#[cfg(unix)]
fn ctrl_c_ends_the_work_and_leaves_statistics() {
    use std::io::BufRead;

    let place = Place::new(Case::Granite);
    let line = "bench --prompt-tokens 1 --gen-tokens 1 --repeat 100000000 --stats stats.json";
    let mut child = place.command(line).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    finish(std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]), true);
    lines.for_each(drop);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(place.json("stats.json")["devices"][0]["hits"].as_u64() > Some(0));
}

#[test]
fn index_topk_changes_only_rows_that_select() {
    let (place, tokens) = (Place::new(Case::DeepseekV32), Case::DeepseekV32.tokens());
    let [narrow, wide, whole] =
        [40, 300, 1 << 30].map(|count| place.logits(&tokens, &format!("--index-topk {count}")));
    let (early, late) = (..40 * Case::VOCAB, 40 * Case::VOCAB..);
    assert!(narrow[early] == wide[early] && narrow[late.clone()] != wide[late] && wide == whole);
}

#[test]
fn statistics_on_stdout_spare_what_else_is_there() {
    let place = Place::new(Case::Granite);
    let file = std::fs::File::create(place.path("both")).unwrap();
    finish(place.command("plan --json --stats /dev/stdout").stdout(file), true);
    let both = std::fs::read(place.path("both")).unwrap();
    let both: Vec<Value> =
        serde_json::Deserializer::from_slice(&both).into_iter().map(Result::unwrap).collect();
    assert!(both[0]["devices"].is_array() && both[1]["reasons"].is_array());
}

#[test]
fn a_closed_stdout_ends_every_command_quietly() {
    let place = Place::new(Case::Granite);
    for line in [
        "run hello --seed 1",
        "plan",
        "plan --json",
        "bench --prompt-tokens 1 --gen-tokens 1 --repeat 1000000",
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let outcome = finish(place.command(line).stdout(Stdio::from(writer)), true);
        assert!(outcome.stderr.contains("output was closed"), "{line}: {}", outcome.stderr);
    }
}
