//! How a model is to be run.

use std::fmt;
use std::num::NonZeroUsize;

use forebay_engine::plan::DEFAULT_CONTEXT;

use crate::Error;

const MOST_THREADS: usize = 1024;
const MOST_DEVICES: usize = 64;
const LARGEST_SHARE: f64 = 1e18;

/// How much rounding the arithmetic allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Rounds the inputs of quantised weights to 8 bits, and stores keys and values in 16.
    #[default]
    Fast,
    /// Keeps activations and state in f32.
    Exact,
}

/// Where to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The best GPU if it holds every expert, and otherwise all GPUs. Layers that they have no room for stay on
    /// the CPU, with a warning.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA GPU, by its ordinal.
    Cuda(usize),
    /// A GPU of any maker, by its ordinal among Vulkan's devices. Its logits differ from the others' by rounding.
    Vulkan(usize),
}

impl fmt::Display for Device {
    /// As `--device` spells it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Vulkan(ordinal) => write!(f, "vulkan:{ordinal}"),
        }
    }
}

/// Several devices, each with some neighbouring layers. By default there are none, and [`Options::device`] has all.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Split {
    /// Up to 64, in the order of their layers. One may be named more than once.
    pub devices: Vec<Device>,
    /// Each one's share of the layers. If empty, they follow the devices' memory.
    pub shares: Vec<f64>,
    /// Bytes on each of them that is a GPU, in place of [`Options::vram`].
    pub vram: Vec<u64>,
}

/// Limits and choices for a loaded model. `None` leaves one to the planner.
///
/// Only `precision`, `index_topk` and which layers a Vulkan device has can change the logits.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Bytes for the whole process. By default, what is available less a small margin.
    pub ram: Option<u64>,
    /// The most experts to cache in RAM.
    pub ram_slots: Option<NonZeroUsize>,
    /// Threads that compute, up to 1,024. By default, one for each core that may be used.
    pub threads: Option<NonZeroUsize>,
    /// Positions in a sequence. By default 32,768, or what the model and the memory allow.
    pub context: Option<NonZeroUsize>,
    /// Rows in a step of prefill.
    pub chunk: Option<NonZeroUsize>,
    /// See [`Precision`].
    pub precision: Precision,
    /// Positions or entries that sparse attention sees, in place of the model's own number.
    pub index_topk: Option<NonZeroUsize>,
    /// See [`Device`].
    pub device: Device,
    /// See [`Split`].
    pub split: Split,
    /// Bytes for everything on each GPU. By default, what is free less a margin.
    pub vram: Option<u64>,
    /// The most experts on each GPU.
    pub vram_slots: Option<NonZeroUsize>,
    /// Bytes of page-locked RAM, which is a part of `ram`. By default, the whole cache and the staging.
    pub pinned: Option<u64>,
    /// Whether the GPU replays recorded decode steps. By default it does.
    pub graphs: Option<bool>,
    /// The share of the GPU's misses that the CPU computes, from 0 to 1. By default, by their speeds.
    pub cpu_share: Option<f64>,
}

pub(crate) fn bytes(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

impl Options {
    /// Refuses what no model or machine could honour.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if let Some(threads) = self.threads.filter(|threads| threads.get() > MOST_THREADS) {
            return Err(Error::request(format!("--threads {threads} is over the limit of {MOST_THREADS}")));
        }
        if let Some(share) = self.cpu_share.filter(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::request(format!("--cpu-share {share} is not a number from 0 to 1")));
        }
        self.check_split()?;
        let only_cpu = self.devices().iter().all(|&device| device == Device::Cpu);
        let shares_misses =
            self.devices().iter().any(|device| matches!(device, Device::Auto | Device::Cuda(_)));
        if !only_cpu && !shares_misses && self.cpu_share.is_some_and(|share| share > 0.0) {
            return Err(Error::request(
                "--cpu-share must be 0 with Vulkan, whose bits are not the CPU's; leave it out",
            ));
        }
        let for_gpu = [
            (self.vram.is_some(), "--vram"),
            (self.vram_slots.is_some(), "--vram-slots"),
            (self.pinned.is_some(), "--pinned"),
            (self.graphs == Some(true), "--graphs on"),
            (self.cpu_share.is_some_and(|share| share < 1.0), "--cpu-share"),
        ];
        match for_gpu.into_iter().find(|&(given, _)| given && only_cpu) {
            Some((_, flag)) => Err(Error::request(format!(
                "{flag} is for a GPU, and contradicts --device cpu; leave one out"
            ))),
            None => Ok(()),
        }
    }

    fn check_split(&self) -> Result<(), Error> {
        let (Split { shares, vram, .. }, devices) = (&self.split, self.devices());
        let (count, gpus) = (devices.len(), devices.iter().filter(|&&device| device != Device::Cpu).count());
        let problem = if count > MOST_DEVICES {
            format!("--device names {count} devices, which is over the limit of {MOST_DEVICES}")
        } else if !self.split.devices.is_empty() && self.device != Device::Auto {
            "both `device` and `split.devices` are set; leave one at its default".into()
        } else if devices.contains(&Device::Auto) && (count > 1 || !shares.is_empty() || !vram.is_empty()) {
            "a split needs its devices by name, as in --device cuda:0,cpu; `forebay devices` lists them"
                .into()
        } else if !shares.is_empty() && shares.len() != count {
            format!("--split needs one share for each device: {count}, not {}", shares.len())
        } else if !shares.iter().all(|share| (0.0..=LARGEST_SHARE).contains(share))
            || !shares.is_empty() && shares.iter().all(|&share| share == 0.0)
        {
            "--split needs numbers from 0 to 1e18, not all of them 0, as in --split 3,2,1".into()
        } else if !vram.is_empty() && vram.len() != gpus {
            format!("--vram needs one size, or one for each GPU: {gpus}, not {}", vram.len())
        } else {
            return Ok(());
        };
        Err(Error::request(problem))
    }

    /// At least one.
    pub(crate) fn devices(&self) -> &[Device] {
        if self.split.devices.is_empty() { std::slice::from_ref(&self.device) } else { &self.split.devices }
    }

    /// The same on the processor, without what only a GPU has.
    pub(crate) fn on_cpu(&self) -> Self {
        let Self { ram, ram_slots, threads, context, chunk, precision, index_topk, .. } = *self;
        let device = Device::Cpu;
        Self { ram, ram_slots, threads, context, chunk, precision, index_topk, device, ..Self::default() }
    }

    /// The bytes of prompt that the plan has room for. Real text has about four for each token.
    pub(crate) fn longest_prompt(&self) -> u64 {
        let context = self.context.map_or(DEFAULT_CONTEXT, NonZeroUsize::get);
        (context as u64).saturating_mul(16).clamp(1 << 20, 1 << 30)
    }
}
