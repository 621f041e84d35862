//! Replays routing traces against the engine's eviction policy, and prints the misses per token.

#[path = "../tests/common/mod.rs"]
mod common;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use common::Trace;
use forebay_eviction::Policy;

const USAGE: &str = "usage: replay TRACE.npy [MORE.npy ...] SLOTS";

fn run() -> Result<(), String> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let Some((slots, paths @ [_, ..])) = arguments.split_last() else { return Err(USAGE.to_owned()) };
    let slots = slots.to_string_lossy();
    let slots: usize = slots
        .parse()
        .map_err(|_| format!("SLOTS must be a whole number of experts, not `{slots}`\n{USAGE}"))?;
    let trace = Trace::load(paths)?;
    if slots < trace.used {
        return Err(format!("a layer uses {0} experts at once, so SLOTS must be at least {0}", trace.used));
    }
    let misses = trace.replay(slots, Policy::new(&trace.experts_per_bank()));
    writeln!(std::io::stdout(), "{misses:.3}").map_err(|cause| format!("cannot print the result: {cause}"))
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}
