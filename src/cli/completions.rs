//! `forebay completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Arguments;
use super::{Failure, print};

pub fn run(shell: Shell) -> Result<(), Failure> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "forebay", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}
