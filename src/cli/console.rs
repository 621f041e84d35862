//! Everything that goes to stderr: messages and progress.

use std::borrow::Cow;
use std::fmt;
use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Work shorter than this shows no progress.
const QUIET: Duration = Duration::from_secs(1);

/// Whether a terminal's last line holds progress.
static DRAWN: AtomicBool = AtomicBool::new(false);

/// Spells out control characters, so that a model or a file cannot drive the terminal.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let harmful = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    if !text.contains(harmful) {
        return text.into();
    }
    text.chars().map(|c| if harmful(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Nothing more can be said if stderr fails.
fn raw(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}

fn erase() {
    if DRAWN.swap(false, Ordering::Relaxed) {
        raw("\r\x1b[K");
    }
}

pub fn write(text: &str) {
    erase();
    raw(&harmless(text));
}

pub fn say(line: &str) {
    write(&format!("{line}\n"));
}

pub fn install_logger() {
    struct Console;

    impl log::Log for Console {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("forebay")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                let label = if record.level() <= log::Level::Warn { "warning: " } else { "" };
                say(&format!("{label}{}", record.args()));
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&Console).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// One line that a terminal redraws, and that a log gets now and then.
pub struct Progress {
    due: Instant,
}

impl Default for Progress {
    fn default() -> Self {
        Self { due: Instant::now() + QUIET }
    }
}

impl Progress {
    pub fn show(&mut self, share: f64, what: fmt::Arguments) {
        if Instant::now() < self.due {
            return;
        }
        let (line, terminal) = (format!("{:3.0}% {what}", share * 100.0), stderr().is_terminal());
        self.due = Instant::now() + Duration::from_millis(if terminal { 100 } else { 10_000 });
        if terminal {
            // A line that wrapped could not be redrawn.
            write(&line.chars().take(79).collect::<String>());
            DRAWN.store(true, Ordering::Relaxed);
        } else {
            say(&line);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        erase();
    }
}
