//! `forebay completions`.

use clap::{Arg, CommandFactory, ValueHint};
use clap_complete::Shell;

use super::args::Arguments;
use super::{Failure, print};

/// Shells offer file names for a value unless they are told what it is.
fn hinted(arg: Arg) -> Arg {
    match arg.get_value_hint() {
        _ if arg.get_id() == "device" => arg.value_parser(["auto", "cpu", "cuda", "vulkan"]),
        ValueHint::Unknown if arg.get_action().takes_values() => arg.value_hint(ValueHint::Other),
        _ => arg,
    }
}

pub fn run(shell: Shell) -> Result<(), Failure> {
    let mut command = Arguments::command().mut_subcommands(|it| it.mut_args(hinted));
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "forebay", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}
