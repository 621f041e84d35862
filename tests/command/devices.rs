//! `forebay devices`, and `--device vulkan:N`.

use std::process::Command;

use forebay_testbed::Case;
use serde_json::Value;

use crate::{Place, finish};

fn devices() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_forebay"));
    command.arg("devices");
    command
}

#[test]
fn without_drivers_the_cpu_is_listed_and_vulkan_is_refused() {
    let hidden = [("CUDA_VISIBLE_DEVICES", ""), ("VK_DRIVER_FILES", "/none"), ("VK_ICD_FILENAMES", "/none")];
    let list: Value =
        serde_json::from_str(&finish(devices().arg("--json").envs(hidden), true).stdout).unwrap();
    assert!(list["devices"][0]["name"] == "cpu" && list["devices"][0]["total_bytes"].as_u64() > Some(0));
    assert_eq!(list["unavailable"][1]["name"], "vulkan");
    assert!(finish(devices().envs(hidden), true).stdout.starts_with("cpu "));

    let place = Place::new(Case::Granite);
    let refusal = finish(place.command("plan --device vulkan").envs(hidden), false).stderr;
    assert!(refusal.contains("cannot use vulkan:0") && refusal.contains("--device cpu"), "{refusal}");
    place.fail("plan --device vulkan:0 --cpu-share 0.5", &["--cpu-share", "Vulkan"]);
    place.fail("plan --device vulkan:x", &["vulkan:0"]);
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_is_listed_and_gives_the_references_logits() {
    assert!(finish(&mut devices(), true).stdout.contains("\nvulkan:0 "));
    let (case, flags) = (Case::GraniteGguf, "--device vulkan:0 --precision exact");
    let (place, ids) = (Place::new(case), &case.tokens()[..20]);
    let logits = place.logits(ids, flags);
    assert!(case.row_errors(&logits).iter().all(|&error| error < 1e-3));
    assert!(logits == place.logits(ids, &format!("{flags} --vram-slots 2 --chunk 3 --graphs off")));
}
