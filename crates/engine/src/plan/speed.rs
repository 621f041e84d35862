//! How long a decoded token would take, from a plan and stated rates. Nothing is timed, so the same plan
//! always gets the same estimate. docs/speed-estimate.md says where the rates come from.

use std::fmt;

use forebay_device::Precision;
use forebay_format::{Format, Matrix};
use forebay_program::Program;
use serde::Serialize;

use super::{Plan, StagePlan, VramPlan};

// Bytes a second.
const RAM_FOR_A_THREAD: f64 = 12e9;
const RAM: f64 = 60e9;
const DRIVE: f64 = 2e9;
const LINK: f64 = 25e9;
/// For GPUs whose driver does not say.
const VRAM: f64 = 400e9;
const UNIFIED: f64 = 100e9;

/// The share of VRAM's peak rate that reads reach.
const OF_PEAK: f64 = 0.9;

/// The seconds for which a GPU waits at each op, however few its bytes.
const OP_LATENCY: f64 = 2e-6;

/// Weights that a thread multiplies in a second, if memory keeps up.
fn thread_rate(format: Format, precision: Precision) -> f64 {
    use Format::*;
    match format {
        F32 | F16 | Bf16 => f64::INFINITY,
        Fp8(_) | Fp8Whole(_) => 8e9,
        _ if precision == Precision::Exact => 1.5e9,
        Q3K | Iq1S | Iq1M | Iq2Xxs | Iq2Xs | Iq2S | Iq3Xxs | Iq3S => 9e9,
        _ => 13e9,
    }
}

/// The share of uses that miss a cache. Routing repeats, so it is less than the share that is not cached,
/// and less still in models whose tokens use few of the experts.
fn misses(slots: usize, experts: usize, used: usize) -> f64 {
    let cached = slots.min(experts) as f64 / experts.max(1) as f64;
    (1.0 - cached.sqrt()).powf((experts as f64 / (10 * used.max(1)) as f64).clamp(1.0, 2.0))
}

/// An estimate for one device and one sequence, early in its context.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    /// Of decode.
    pub tokens_per_second: f64,
    /// Where a token's time goes.
    pub seconds: Seconds,
    /// What the estimate assumes.
    pub bytes_per_second: Rates,
}

/// The parts of a token's time. They do not overlap.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Seconds {
    /// On the device, if every expert were there.
    pub compute: f64,
    /// For experts that are not in VRAM, to upload them or to compute them on the processor.
    pub vram_misses: f64,
    /// For experts that are in no cache.
    pub disk: f64,
}

/// The rates of the tiers.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rates {
    /// With a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vram: Option<f64>,
    /// From RAM to VRAM, with a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<f64>,
    /// For all threads.
    pub ram: f64,
    /// Of the checkpoint's drive.
    pub disk: f64,
}

impl Seconds {
    /// For a token.
    pub fn total(&self) -> f64 {
        self.compute + self.vram_misses + self.disk
    }
}

/// The mean over a token's routed experts of what a matrix costs, times their number.
fn routed(program: &Program, cost: impl Fn(&Matrix) -> f64) -> f64 {
    let banks = program.banks.iter().map(|bank| {
        let all: f64 = bank.experts.iter().flat_map(|expert| expert.matrices()).map(&cost).sum();
        all * bank.used as f64 / bank.experts.len() as f64
    });
    banks.sum()
}

fn vram_rate(vram: &VramPlan) -> f64 {
    let reached = vram.card.footprint.bandwidth().map(|peak| peak * OF_PEAK);
    reached.unwrap_or(if vram.card.unified { UNIFIED } else { VRAM })
}

impl Speed {
    /// Estimates a plan of `program`, which may be one device's part of a model.
    pub fn new(program: &Program, plan: &Plan) -> Self {
        let threads = plan.settings.threads as f64;
        let ram = RAM.min(threads * RAM_FOR_A_THREAD);
        let bytes = |matrix: &Matrix| matrix.bytes() as f64;
        let on_cpu = |matrix: &Matrix| {
            let rate = threads * thread_rate(matrix.format, plan.settings.precision);
            (bytes(matrix) / ram).max((matrix.rows * matrix.cols) as f64 / rate)
        };
        let (expert_bytes, experts_on_cpu) = (routed(program, bytes), routed(program, on_cpu));
        let used = program.banks.iter().map(|bank| bank.used).sum();
        let misses = |slots| misses(slots, plan.experts, used);
        let disk = |slots| misses(slots) * expert_bytes / DRIVE;

        let seconds = match &plan.vram {
            None => Seconds {
                compute: program.weights.iter().map(on_cpu).sum::<f64>() + experts_on_cpu,
                vram_misses: 0.0,
                disk: disk(plan.slots),
            },
            Some(vram) => {
                let read = program.weights.iter().map(bytes).sum::<f64>() + expert_bytes;
                let uploaded = expert_bytes / LINK;
                // The link and the processor work at once. Left alone, they finish together.
                let balanced = uploaded / (uploaded + experts_on_cpu).max(f64::MIN_POSITIVE);
                let share = if vram.card.unified { 0.0 } else { plan.settings.cpu_share.unwrap_or(balanced) };
                let all_missed = ((1.0 - share) * uploaded).max(share * experts_on_cpu);
                Seconds {
                    compute: read / vram_rate(vram) + program.nodes.len() as f64 * OP_LATENCY,
                    vram_misses: misses(vram.slots) * all_missed,
                    disk: disk(vram.slots + if vram.card.unified { 0 } else { plan.slots }),
                }
            }
        };
        let gpu = plan.vram.as_ref();
        Self {
            tokens_per_second: 1.0 / seconds.total(),
            seconds,
            bytes_per_second: Rates { vram: gpu.map(vram_rate), link: gpu.map(|_| LINK), ram, disk: DRIVE },
        }
    }
}

/// To two significant figures.
fn roughly(number: f64) -> String {
    let last = number.log10().floor() as i32 - 1;
    let unit = 10_f64.powi(last);
    format!("{:.*}", (-last).max(0) as usize, (number / unit).round() * unit)
}

impl Speed {
    /// Of stages that run in turn, of which there is at least one. The rates are those of the first GPU.
    pub fn of(stages: &[StagePlan]) -> Self {
        let speeds = stages.iter().map(|it| Self::new(&it.portion.program, &it.plan));
        speeds.reduce(Self::then).expect("there is a stage")
    }

    fn then(self, next: Self) -> Self {
        let seconds = Seconds {
            compute: self.seconds.compute + next.seconds.compute,
            vram_misses: self.seconds.vram_misses + next.seconds.vram_misses,
            disk: self.seconds.disk + next.seconds.disk,
        };
        let Self { bytes_per_second, .. } = if self.bytes_per_second.vram.is_some() { self } else { next };
        Self { tokens_per_second: 1.0 / seconds.total(), seconds, bytes_per_second }
    }

    pub(super) fn headline(&self) -> String {
        let speed = roughly(self.tokens_per_second);
        format!("Estimated decode: about {speed} tokens a second, from assumed rates. `bench` measures it")
    }

    pub(super) fn write_parts(&self, f: &mut fmt::Formatter<'_>, label: &str) -> fmt::Result {
        let Self { seconds, bytes_per_second: rates, .. } = self;
        let at = |what: &str, rate: f64| format!("{what} gives {:.0} GB/s", rate / 1e9);
        let ram = at("RAM", rates.ram);
        let device = rates.vram.map_or(ram.clone(), |rate| at("VRAM", rate));
        let parts = [
            (seconds.compute, format!("computing, if {device}")),
            (seconds.vram_misses, format!("misses of VRAM, if {} and {ram}", at("the link", LINK))),
            (seconds.disk, format!("reading experts, if {}", at("the drive", rates.disk))),
        ];
        let mut parts = parts.iter().filter(|(seconds, _)| *seconds > 0.0);
        parts.try_for_each(|(seconds, what)| writeln!(f, "{:>9} ms  {label}{what}", roughly(seconds * 1e3)))
    }
}

#[test]
fn figures_keep_two_digits() {
    assert_eq!([0.01234, 0.5, 4.46, 72.3, 1549.0].map(roughly), ["0.012", "0.50", "4.5", "72", "1500"]);
}

#[test]
fn a_quarter_of_the_experts_serve_more_uses_in_a_sparser_model() {
    assert_eq!([misses(64, 256, 6), misses(8, 32, 8), misses(40, 32, 8)], [0.25, 0.5, 0.0]);
}
