//! What a plan makes of the options. This is all that `verify` knows of plans and of devices.

use forebay_device::Precision;
use forebay_engine::plan::{Rates, Speed};

use super::lab::Lab;
use crate::options::bytes;
use crate::{Device, Error, Options, Plan};

#[derive(Clone)]
pub struct Gpu {
    /// As `--device` spells it.
    pub name: String,
    pub model: String,
    /// The RAM of its driver, which stays when its engine has gone.
    pub driver_bytes: usize,
}

impl Gpu {
    fn device(&self) -> Device {
        let (driver, ordinal) = self.name.split_once(':').expect("a GPU is named DRIVER:N");
        let ordinal = ordinal.parse().expect("a GPU is named DRIVER:N");
        if driver == "cuda" { Device::Cuda(ordinal) } else { Device::Vulkan(ordinal) }
    }

    pub fn is_used_by(&self, options: &Options) -> bool {
        options.device == self.device()
    }

    /// The options with the whole model on this GPU.
    pub fn alone(&self, options: &Options) -> Options {
        Options { device: self.device(), ..options.clone() }
    }
}

pub struct Setup {
    /// As `--device` spells it.
    pub device: String,
    pub gpus: Vec<Gpu>,
    /// Of the cache that is nearest to the device.
    pub slots: usize,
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
    pub fn of(Plan { program, plan, .. }: &Plan) -> Self {
        let gpus = plan.vram.iter().map(|vram| Gpu {
            name: vram.card.name.clone(),
            model: vram.card.model.clone(),
            driver_bytes: vram.card.footprint.host(),
        });
        let vram_slots = plan.vram.as_ref().map(|vram| vram.slots);
        Self {
            device: plan.device_name().into(),
            gpus: gpus.collect(),
            slots: vram_slots.unwrap_or(plan.slots),
            experts: plan.experts,
            cached: ((plan.slots + vram_slots.unwrap_or(0)) as f64 / plan.experts as f64).min(1.0),
            chunk: plan.chunk,
            outputs: plan.outputs,
            threads: plan.settings.threads,
            fast: plan.settings.precision == Precision::Fast,
            rates: Speed::new(program, plan).bytes_per_second,
        }
    }

    /// Plans the plain run, and replaces `auto` by its choice, so that no later run can choose otherwise.
    pub fn choose(lab: &mut Lab, options: &mut Options) -> Result<Self, Error> {
        let resident = || bytes(forebay_host::peak_resident().unwrap_or(0));
        let before = resident();
        let setup = Self::of(&lab.plan(options, 1, None)?);
        lab.gpus.clone_from(&setup.gpus);
        if options.device != Device::Auto {
            return Ok(setup);
        }
        match &setup.gpus[..] {
            [gpu, ..] => *options = gpu.alone(options),
            [] => {
                // A driver may have started before its GPU was passed over.
                lab.reserved += resident() - before;
                *options = options.on_cpu();
            }
        }
        Ok(Self::of(&lab.plan(options, 1, None)?))
    }
}
