//! `forebay verify`.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Failure, Progress, Stats, args, console, interrupt, open, print, print_json};
use crate::verify::{Audience, Interrupted, Row, Status, Subject, Verification, roughly};

/// The share of the work after which its pace is told.
const MEASURED: f64 = 0.1;

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    subject: &'a Subject,
    seconds: f64,
    passed: bool,
    rows: &'a [Row],
}

#[derive(Default)]
struct Console {
    json: bool,
    progress: Progress,
    measured: bool,
    rows: Vec<Row>,
    unwritten: Option<Failure>,
}

impl Audience for Console {
    fn progress(&mut self, share: f64, left: Duration) -> ControlFlow<()> {
        if share >= MEASURED && !std::mem::replace(&mut self.measured, true) && left.as_secs() >= 10 {
            console::say(&format!("At the pace so far, about {} more.", roughly(left)));
        }
        self.progress.show(share, format_args!("verifying, about {} more", roughly(left)));
        if self.unwritten.is_some() { ControlFlow::Break(()) } else { interrupt::check() }
    }

    fn note(&mut self, note: &str) {
        console::say(note);
    }

    fn row(&mut self, row: Row) {
        if !self.json {
            console::write("");
            self.unwritten = self.unwritten.take().or(print(&console::harmless(&row.to_string())).err());
        }
        self.rows.push(row);
    }
}

pub fn run(arguments: &args::Verify) -> Result<(), Failure> {
    let args::Verify { common, tokens, long, json } = arguments;
    let (stats, model) = (Stats::open(common)?, open(common)?);
    let mut audience = Console { json: *json, ..Console::default() };
    let mut verification =
        Verification::new(&model, &common.options(), *tokens as usize, *long, &mut audience)?;
    let Subject { version, architecture, layers, formats, precision, devices, tokens, estimated_seconds } =
        &verification.subject;
    if !json {
        let (formats, devices) = (formats.join(", "), devices.join(", "));
        let devices = if devices.is_empty() { "no device" } else { &devices };
        print(&format!(
            "forebay {version}: {architecture}, {layers} layers of {formats}; {tokens} tokens in {precision} on {devices}"
        ))?;
    }
    let estimate = roughly(Duration::from_secs_f64(*estimated_seconds));
    console::say(&format!("This should take about {estimate}, going by the model's size."));
    interrupt::catch()?;

    let started = Instant::now();
    let (ended, subject) = (verification.run(), verification.subject);
    let Console { rows, unwritten, .. } = audience;
    let count = |status| rows.iter().filter(|row| row.status == status).count();
    let [passed, failed, skipped] = [Status::Pass, Status::Fail, Status::Skip].map(count);
    let told = match (unwritten, ended) {
        (Some(failure), _) => Err(failure),
        (None, Err(Interrupted)) => Err(Failure::Interrupted),
        (None, Ok(())) if *json => {
            let seconds = started.elapsed().as_secs_f64();
            print_json(&Report { subject: &subject, seconds, passed: failed == 0, rows: &rows })
        }
        (None, Ok(())) => print(&format!(
            "{passed} passed, {failed} failed and {skipped} skipped in {}",
            roughly(started.elapsed())
        )),
    };
    let written = stats.write_peak();
    if failed > 0 {
        return Err(Failure::Input(format!("{failed} of the checks failed; please report the rows above")));
    }
    told.and(written)
}
