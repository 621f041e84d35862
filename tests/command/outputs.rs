//! What each command writes.

use std::io::Write;
use std::process::Stdio;

use forebay_testbed::Case;
use serde_json::Value;

use crate::{Place, finish};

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
}

#[test]
fn only_the_reply_goes_to_stdout_and_a_seed_repeats_it() {
    for case in Case::ALL {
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
    assert!(place.succeed("plan --ram-slots 3").stdout.contains("--ram-slots limits the cache"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_long_prompt_stays_under_the_ram_flag() {
    let place = Place::new(Case::DeepseekV4);
    let ids: Vec<_> = Case::DeepseekV4.tokens().into_iter().cycle().take(3000).collect();
    place.logits(&ids, "--ram 40MiB --threads 2 --stats stats.json");
    let peak = place.json("stats.json")["peak_resident_bytes"].as_u64().unwrap();
    assert!(peak < 40 << 20, "{peak}");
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
        assert!(outcome.stderr.contains("stdout was closed"), "{line}: {}", outcome.stderr);
    }
}
