//! The pairs of trials that are compared, and the verdict on each.

use std::cell::OnceCell;
use std::num::NonZeroUsize;
use std::rc::Rc;

use serde_json::json;

use super::lab::{Lab, Stop, Trial};
use super::locate::{Finding, Search};
use super::row::{Interrupted, Row, Status};
use super::script::{self, Script};
use super::setup::Setup;
use super::trace::{Pair, divergence, largest_difference};
use crate::{Options, Precision};

/// For the median over rows of a device's largest difference from the CPU's logits, in `exact`.
const DEVICE_LIMIT: f64 = 1e-3;

/// For the median over rows of `fast`'s divergence from `exact`, in nats. `docs/verify.md` has its basis.
const DIVERGENCE_LIMIT: f64 = 0.1;

/// With two, an expert is read while another is computed, and every slot is refilled at once.
const STARVED_SLOTS: usize = 2;

type Distance = fn(&[f32], &[f32]) -> f64;

#[derive(Clone, Copy)]
enum Measure {
    Bits,
    Logits,
    Divergence,
}

impl Measure {
    /// The relative difference between values that is no sign of a fault.
    fn noise(self) -> Option<f64> {
        match self {
            Self::Bits => None,
            Self::Logits => Some(2e-6),
            Self::Divergence => Some(2e-2),
        }
    }

    /// Whether a pair passes, in words and in figures. The first of the pair is the one that is trusted.
    fn apply(self, pair: Pair) -> (bool, String, serde_json::Value) {
        let (rows, differing) = (pair.rows(), pair.differing(0));
        let bits = match differing.first() {
            None => format!("all {rows} rows have the same bits"),
            Some(first) => format!("{} of {rows} rows differ, from position {first}", differing.len()),
        };
        let mut figures = json!({ "rows": rows, "differing_rows": differing.len() });
        let (distance, limit, name): (Distance, _, _) = match self {
            Self::Bits => return (differing.is_empty(), bits, figures),
            Self::Logits => (largest_difference, DEVICE_LIMIT, "difference"),
            Self::Divergence => (divergence, DIVERGENCE_LIMIT, "KL"),
        };
        let ([median, worst], agreement) = (pair.spread(0, distance), pair.agreement());
        for (key, value) in
            [("median", median), ("worst", worst), ("limit", limit), ("top_agreement", agreement)]
        {
            figures[key] = value.into();
        }
        let mut words = format!(
            "median {name} {median:.1e} (limit {limit:.0e}), worst {worst:.1e}, same top token in {:.1}% of rows",
            agreement * 100.0
        );
        if matches!(self, Self::Divergence) && median > limit {
            words += "\nweights of very few bits can magnify rounding; --precision exact avoids it";
        }
        (median <= limit, if differing.is_empty() { bits } else { words }, figures)
    }
}

pub struct Check {
    pub name: String,
    measure: Measure,
    /// The trusted trial and the other, with what sets them apart. Or why there are none.
    sides: Result<([Rc<Trial>; 2], String), Stop>,
}

fn trial(options: Options, script: Script) -> Rc<Trial> {
    Rc::new(Trial { options, script, outcome: OnceCell::new() })
}

/// Every check, in an order that needs at most three traces at a time. `setup` is that of `options`.
pub fn all(options: &Options, setup: Result<&Setup, &Stop>, tokens: usize) -> Vec<Check> {
    let plainly = |options| trial(options, Script::plain(tokens));
    let (plain, prompt) = (plainly(options.clone()), script::prompt(tokens));
    let against = |other, what: String| Ok(([plain.clone(), other], what));
    let unable = |reason: &str| Stop::Unable(reason.into());
    let setup = || setup.map_err(Stop::clone);

    let starved = setup().and_then(|Setup { slots, experts, gpus, .. }| {
        let most = slots.iter().max().unwrap_or(&0);
        let few = NonZeroUsize::new(STARVED_SLOTS.min(most.saturating_sub(1)));
        let few =
            few.ok_or_else(|| unable("the cache has room for only one expert, so it cannot be starved"))?;
        let ram_slots = Some(few.min(options.ram_slots.unwrap_or(few)));
        let starved = Options { ram_slots, vram_slots: (!gpus.is_empty()).then_some(few), ..options.clone() };
        let (each, all) =
            (if slots.len() > 1 { " or fewer a device" } else { "" }, slots.iter().sum::<usize>());
        against(plainly(starved), format!("{few}{each} against {all} slots for {experts} experts"))
    });
    let on_gpu =
        |reason| setup().and_then(|it| if it.gpus.is_empty() { Err(unable(reason)) } else { Ok(it) });
    let replay = on_gpu("only a GPU replays its steps, and none is in use").and_then(|_| {
        let graphs = (options.graphs != Some(false)).then_some(false);
        against(plainly(Options { graphs, ..options.clone() }), format!("{} decode steps", tokens - prompt))
    });
    let batched = against(trial(options.clone(), Script::batched(tokens)), "up to 3 sequences".into());
    let chunked = setup().and_then(|setup| match setup.chunk.min(setup.outputs) {
        chunk if chunk < prompt => {
            let whole = Options { chunk: NonZeroUsize::new(prompt), ..options.clone() };
            against(trial(whole, Script::whole(tokens)), format!("chunks of {chunk} against one of {prompt}"))
        }
        _ => {
            let [first, second] = script::cuts(tokens);
            against(trial(options.clone(), Script::chunked(tokens)), format!("cut at {first} and {second}"))
        }
    });
    let restored = trial(options.clone(), Script::restored(tokens));
    let restored = against(restored, format!("from files, at position {}", script::restart(tokens)));

    let within = |precision, options: &Options| Options { precision, ..options.clone() };
    let [exact, fast] = [Precision::Exact, Precision::Fast].map(|precision| {
        if precision == options.precision { plain.clone() } else { plainly(within(precision, options)) }
    });
    let check = |name: &str, measure, sides| Check { name: name.into(), measure, sides };
    let mut checks = vec![
        check("starved with full cache", Measure::Bits, starved),
        check("eager with replay", Measure::Bits, replay),
        check("alone with batched", Measure::Bits, batched),
        check("chunked with whole", Measure::Bits, chunked),
        check("restored with cold", Measure::Bits, restored),
        check(
            "fast with exact",
            Measure::Divergence,
            Ok(([exact.clone(), fast], format!("{tokens} tokens"))),
        ),
    ];

    let cpu = plainly(within(Precision::Exact, &options.on_cpu()));
    let mut with_cpu =
        |name: &str, sides| checks.push(check(&format!("{name} with cpu"), Measure::Logits, sides));
    match on_gpu("no GPU is in use; name one with --device") {
        Err(stop) => with_cpu("gpu", Err(stop)),
        Ok(Setup { device, gpus, .. }) => {
            with_cpu(device, Ok(([cpu.clone(), exact], "in exact".into())));
            for gpu in gpus.iter().filter(|gpu| gpu.device.to_string() != *device) {
                let alone = plainly(within(Precision::Exact, &gpu.alone(options)));
                with_cpu(&gpu.device.to_string(), Ok(([cpu.clone(), alone], "alone, in exact".into())));
            }
        }
    }
    checks
}

impl Check {
    pub fn trials(&self) -> impl Iterator<Item = &Rc<Trial>> {
        self.sides.iter().flat_map(|(trials, _)| trials)
    }

    /// Gives up if either side has no plan, so that the other is not run for nothing.
    pub fn plan(&mut self, lab: &Lab) {
        let refusal = self.trials().find_map(|it| lab.plan(&it.options, it.script.sequences, None).err());
        if let Some(refusal) = refusal {
            self.sides = Err(refusal.into());
        }
    }

    pub fn run(self, lab: &mut Lab) -> Result<Row, Interrupted> {
        let ([trusted, other], what) = match &self.sides {
            Ok(sides) => sides,
            Err(stop) => return Row::stopped(&self.name, stop),
        };
        let failed =
            |trial: &Trial| matches!(trial.outcome.get(), Some(Err(Stop::NotFinite(_) | Stop::Fault(_))));
        if failed(trusted) || failed(other) {
            return Ok(Row::new(&self.name, Status::Skip, "it needs a run that failed above"));
        }
        let mut row = match lab.outcome(trusted).and_then(|first| Ok(Pair(first, lab.outcome(other)?))) {
            Ok(pair) => {
                let (passed, words, figures) = self.measure.apply(pair);
                let status = if passed { Status::Pass } else { Status::Fail };
                Row { figures, ..Row::new(&self.name, status, format!("{what}: {words}")) }
            }
            Err(stop @ Stop::NotFinite(_)) => Row::stopped(&self.name, &stop)?,
            Err(stop) => return Row::stopped(&self.name, &stop),
        };
        if row.status == Status::Fail {
            lab.audience.note(&format!("{} fails; running both again to find where", self.name));
            let search = Search { lab, trials: [trusted, other], noise: self.measure.noise() }.run();
            let (words, location) = match search {
                Ok(Finding::At(location)) => (format!("first at {location}"), Some(location)),
                Ok(Finding::From(location)) => {
                    (format!("no op stands out; the difference grows from {location}"), Some(location))
                }
                Ok(Finding::Vanished) => (
                    "not located: it vanished when the values were shown, \
                    so it may depend on timing, or on where values lie"
                        .into(),
                    None,
                ),
                Err(Stop::Interrupted) => return Err(Interrupted),
                Err(stop) => (format!("not located: {stop}"), None),
            };
            row = Row { detail: format!("{}\n{words}", row.detail), location, ..row };
        }
        Ok(row)
    }
}
