//! `forebay devices`.

use bytesize::ByteSize;

use super::{Failure, print, print_json};
use crate::backend::survey::{Found, survey};

fn describe(device: &Found) -> String {
    let [free, total] = [device.free_bytes, device.total_bytes].map(|bytes| ByteSize(bytes as u64));
    let Found { name, model, kind, .. } = device;
    let details = match &device.unusable {
        Some(reason) => format!("unusable: {reason}"),
        None => device.features.join(", "),
    };
    format!("{name:<9} {model} ({kind}), {free} of {total} free\n{:<9} {details}", "")
}

pub fn run(json: bool) -> Result<(), Failure> {
    let survey = survey();
    if json {
        return print_json(&survey);
    }
    let absent = survey.unavailable.iter().map(|it| format!("{:<9} none: {}", it.name, it.reason));
    print(&survey.devices.iter().map(describe).chain(absent).collect::<Vec<_>>().join("\n"))
}
