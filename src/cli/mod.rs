//! The command line. It is not part of the library's interface.

mod args;
mod bench;
mod completions;
mod console;
mod devices;
mod interrupt;
mod logits;
mod plan;
mod run;
mod serve;
mod stats;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
mod verify;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use args::{Arguments, Command, Common};
use clap::Parser;
use console::Progress;
use forebay_engine::Engine;
use forebay_hub::Stage;
use stats::Stats;

use crate::{Model, Plan};

/// Why a command ended early.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Library(#[from] crate::Error),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot write to stdout: {0}")]
    Stdout(io::Error),
    #[error("{0}")]
    Input(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<forebay_engine::Error> for Failure {
    fn from(error: forebay_engine::Error) -> Self {
        match error {
            forebay_engine::Error::Stopped => Self::Interrupted,
            other => crate::Error::engine(other).into(),
        }
    }
}

impl Failure {
    fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    system::start(execute)
}

fn execute() -> ExitCode {
    console::install_logger();
    let result = match Arguments::parse().command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Plan { common, json } => plan::run(&common, json),
        Command::Logits(arguments) => logits::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Devices { json } => devices::run(json),
        Command::Completions { shell } => completions::run(shell),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has all that it wants.
        Err(Failure::Stdout(cause) | Failure::File { cause, .. })
            if cause.kind() == io::ErrorKind::BrokenPipe =>
        {
            console::say("stopped, since the output was closed");
            ExitCode::SUCCESS
        }
        Err(Failure::Interrupted) => ExitCode::from(130),
        Err(failure) => {
            console::say(&format!("error: {failure}"));
            ExitCode::FAILURE
        }
    }
}

fn open(common: &Common) -> Result<Model, Failure> {
    let mut progress = Progress::default();
    Ok(Model::fetch(&common.model, |download| {
        let stage = match download.stage {
            Stage::Waiting => "waiting for another download of",
            Stage::Resuming => "checking the part downloaded of",
            Stage::Downloading => "downloading",
            Stage::Retrying => "reconnecting for",
        };
        let share = download.done as f64 / download.total.max(1) as f64;
        progress.show(
            share,
            format_args!("{stage} {} ({} in all)", download.file, bytesize::ByteSize(download.total)),
        );
    })?)
}

/// Which devices read their experts at the start.
#[derive(Clone, Copy)]
enum Preload {
    None,
    /// The processor, if all of its own fit. Filling a GPU's tiers would hold up the first token.
    Cpu,
    /// That, and every GPU as far as its tiers go.
    All,
}

fn load(plan: Plan, preload: Preload) -> Result<Engine, Failure> {
    let mut progress = Progress::default();
    let mut engine = plan.load(&mut |share| progress.show(share, format_args!("loading")))?;
    let chosen = |plan: &forebay_engine::plan::Plan| match (preload, &plan.vram) {
        (Preload::None, _) | (Preload::Cpu, Some(_)) => false,
        (Preload::All, Some(_)) => true,
        (_, None) => plan.holds_all_experts(),
    };
    engine.preload(&chosen, &mut |share| progress.show(share, format_args!("loading experts")))?;
    // From here on there is something to clean up, and statistics to write.
    interrupt::catch()?;
    Ok(engine)
}

/// Whether a path names an open stream, such as `/dev/stdout`, which may lead to someone else's file.
fn is_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start))
}

/// Empties a file, but adds to a stream. The standard streams keep their own place in a file.
fn create(path: &Path) -> io::Result<File> {
    match path.to_str() {
        Some("/dev/stdout") => system::duplicate(io::stdout()),
        Some("/dev/stderr") => system::duplicate(io::stderr()),
        _ if is_stream(path) => File::options().append(true).open(path),
        _ => File::create(path),
    }
}

fn print(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{text}").map_err(Failure::Stdout)
}

fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(&serde_json::to_string_pretty(value).expect("reports have string keys"))
}

/// Reads UTF-8 text as an editor saves it: a byte order mark, carriage returns before line feeds
/// and the last line's end are not part of it.
fn read_text(source: io::Result<impl Read>, name: &Path, limit: u64) -> Result<String, Failure> {
    let mut limited = source.map_err(Failure::file("read", name))?.take(limit + 1);
    let text = io::read_to_string(&mut limited);
    if limited.limit() == 0 {
        let (name, limit) = (name.display(), bytesize::ByteSize(limit));
        return Err(Failure::Input(format!(
            "{name} is over {limit}, more than the context holds; shorten it, or raise --context"
        )));
    }
    let text = text.map_err(|cause| match cause.kind() {
        io::ErrorKind::InvalidData => {
            Failure::Input(format!("{} is not UTF-8; save it as UTF-8", name.display()))
        }
        _ => Failure::file("read", name)(cause),
    })?;
    let mut text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    text.truncate(text.len() - usize::from(text.ends_with('\n')));
    Ok(text)
}
