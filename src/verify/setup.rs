//! What a plan makes of the options. This is all that `verify` knows of plans and of devices.

use forebay_device::Precision;
use forebay_engine::plan::{Rates, Speed};

use super::lab::Lab;
use crate::{Device, Error, Options, Plan, Split};

#[derive(Clone)]
pub struct Gpu {
    pub device: Device,
    pub model: String,
    /// The RAM of its driver, which stays when its engine has gone.
    pub driver_bytes: usize,
    /// What was asked for it.
    pub vram: Option<u64>,
}

impl Gpu {
    pub fn is_used_by(&self, options: &Options) -> bool {
        options.devices().contains(&self.device)
    }

    /// The options with the whole model on this GPU.
    pub fn alone(&self, options: &Options) -> Options {
        let (device, vram) = (self.device, self.vram);
        let cpu_share = cpu_share(options, &[device]);
        Options { device, split: Split::default(), vram, cpu_share, ..options.clone() }
    }
}

/// Only CUDA can share its misses.
fn cpu_share(options: &Options, devices: &[Device]) -> Option<f64> {
    let shares = devices.iter().any(|device| matches!(device, Device::Cuda(_)));
    options.cpu_share.map(|share| if shares { share } else { 0.0 })
}

/// The options for a program that has only the first layers of the one that they were chosen for.
pub fn for_first_layers(options: &Options, layers: usize) -> Options {
    let (mut options, mut left) = (options.clone(), layers as f64);
    for share in &mut options.split.shares {
        *share = share.min(left);
        left -= *share;
    }
    options
}

pub struct Setup {
    /// As `--device` spells it.
    pub device: String,
    pub gpus: Vec<Gpu>,
    /// For each device, of the cache that is nearest to it.
    pub slots: Vec<usize>,
    pub experts: usize,
    /// The share of the experts that need not come from the drive again.
    pub cached: f64,
    pub chunk: usize,
    /// Rows of logits in a step.
    pub outputs: usize,
    pub threads: usize,
    pub fast: bool,
    pub rates: Rates,
}

impl Setup {
    pub fn of(Plan { plan, backends, .. }: &Plan) -> Self {
        let mut gpus = Vec::<Gpu>::new();
        // A stage's own setting may be its driver's limit, which nobody asked for.
        let mut sizes = backends.map.vram.iter().copied();
        for (stage, &device) in plan.plans().zip(&backends.map.devices) {
            let Some(card) = stage.card() else { continue };
            let vram = sizes.next().or(plan.settings.vram.map(|bytes| bytes as u64));
            if gpus.iter().all(|gpu| gpu.device != device) {
                let (model, driver_bytes) = (card.model.clone(), card.footprint.host());
                gpus.push(Gpu { device, model, driver_bytes, vram });
            }
        }
        let nearest = plan.plans().map(|it| it.vram.as_ref().map_or(it.slots, |vram| vram.slots));
        let cached = plan.plans().map(|it| it.experts.min(it.slots + it.vram_slots()));
        let experts = plan.program.experts();
        Self {
            device: plan.device_names(),
            gpus,
            slots: nearest.collect(),
            experts,
            cached: cached.sum::<usize>() as f64 / experts as f64,
            chunk: plan.chunk,
            outputs: plan.outputs(),
            threads: plan.settings.threads,
            fast: plan.settings.precision == Precision::Fast,
            rates: Speed::of(&plan.stages).bytes_per_second,
        }
    }

    /// Plans the plain run, and fixes its map of layers to devices, so that no later run can choose another.
    pub fn choose(lab: &mut Lab, options: &mut Options) -> Result<Self, Error> {
        let plan = lab.plan(options, 1, None)?;
        let split = plan.backends.map.clone();
        lab.reserved += plan.backends.idle_drivers;
        lab.gpus = Self::of(&plan).gpus;
        drop(plan);
        if lab.gpus.is_empty() {
            *options = options.on_cpu();
        }
        let cpu_share = cpu_share(options, &split.devices);
        *options = Options { device: Device::Auto, split, cpu_share, ..options.clone() };
        Ok(Self::of(&lab.plan(options, 1, None)?))
    }
}
