//! How a model is to be run.

use std::num::NonZeroUsize;

use forebay_engine::plan::DEFAULT_CONTEXT;

use crate::Error;

const MOST_THREADS: usize = 1024;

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
    /// The usable NVIDIA GPU with the most free memory. If there is none, or the weights that every token
    /// uses do not fit it, the CPU, with a warning.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA GPU, by its ordinal.
    Cuda(usize),
    /// A GPU of any maker, by its ordinal among Vulkan's devices. Its logits differ from the others' by rounding.
    Vulkan(usize),
}

/// Limits and choices for a loaded model. `None` leaves one to the planner.
///
/// Only `precision`, `index_topk` and a Vulkan `device` can change the logits.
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
    /// Bytes for everything on the GPU. By default, what is free less a margin.
    pub vram: Option<u64>,
    /// The most experts on the GPU.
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
        if matches!(self.device, Device::Vulkan(_)) && self.cpu_share.is_some_and(|share| share > 0.0) {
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
        match for_gpu.into_iter().find(|&(given, _)| given && self.device == Device::Cpu) {
            Some((_, flag)) => Err(Error::request(format!(
                "{flag} is for a GPU, and contradicts --device cpu; leave one out"
            ))),
            None => Ok(()),
        }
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
