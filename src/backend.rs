//! Chooses a device and starts it. This is the one place that names a back end.

pub mod survey;

use std::sync::{Arc, Once};

use forebay_cpu::{Cpu, Helper, Isa};
use forebay_cuda::{Cuda, Gpu, Schedule, Unavailable};
use forebay_engine::Engine;
use forebay_engine::plan::{self, Card, Host, Memory, Plan, Settings};
use forebay_experts::Source;
use forebay_program::Program;
use forebay_vulkan as vulkan;

use crate::model::Workload;
use crate::{Device, Error, Options};

/// How many `auto` tries, since a driver that fails may do so for any ordinal.
const MOST_GPUS: usize = 64;

/// The device that a plan is for.
pub(crate) enum Backend {
    Cpu,
    Cuda { gpu: Arc<Gpu>, schedule: Arc<Schedule>, graphs: bool },
    Vulkan { gpu: Arc<vulkan::Gpu>, schedule: Arc<vulkan::Schedule>, graphs: bool },
}

/// What is to be planned, on whichever device.
pub(crate) struct Job<'a> {
    pub program: &'a Arc<Program>,
    pub options: &'a Options,
    pub settings: Settings,
    pub workload: Workload,
    /// RAM for headers, the tokenizer and the like.
    pub reserved: usize,
}

/// Of the usable GPUs, the one with the most free memory.
fn best_gpu() -> Result<Arc<Gpu>, Unavailable> {
    let (mut best, mut first_fault) = (None::<(usize, Arc<Gpu>)>, None);
    for ordinal in 0..MOST_GPUS {
        match Gpu::open(ordinal) {
            Ok(gpu) => {
                let free = gpu.memory().map_or(0, |(free, _)| free);
                if best.as_ref().is_none_or(|&(most, _)| free > most) {
                    best = Some((free, gpu));
                }
            }
            Err(fault) => {
                let others = matches!(fault, Unavailable::OldGpu { .. } | Unavailable::Other(_));
                first_fault.get_or_insert(fault);
                if !others {
                    break;
                }
            }
        }
    }
    best.map(|(_, gpu)| gpu).ok_or_else(|| first_fault.expect("the first GPU was tried"))
}

fn announce_cpu(reason: &str) {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| log::warn!("using the CPU: {reason}"));
}

impl Job<'_> {
    /// Plans for the device that the options name, or for the best that will do.
    pub fn plan(&self) -> Result<(Plan, Backend), Error> {
        let resident = || crate::options::bytes(forebay_host::peak_resident().unwrap_or(0));
        let before = resident();
        let gpu = match self.options.device {
            Device::Cpu => return self.on_cpu(),
            Device::Cuda(ordinal) => {
                let unusable = |cause| Error::request(format!("cannot use cuda:{ordinal}: {cause}"));
                return self.on_gpu(&Gpu::open(ordinal).map_err(unusable)?);
            }
            Device::Vulkan(ordinal) => {
                let unusable = |cause| Error::request(format!("cannot use vulkan:{ordinal}: {cause}"));
                return self.on_vulkan(vulkan::Gpu::open(ordinal).map_err(unusable)?);
            }
            Device::Auto if self.settings.ram.is_some_and(|ram| ram < forebay_cuda::DRIVER_RAM) => {
                return self.on_cpu().inspect(|_| announce_cpu("--ram leaves no room for a GPU's driver"));
            }
            Device::Auto => best_gpu(),
        };
        // A driver that has started stays in memory.
        let started = gpu.is_ok();
        let attempt = |gpu: Arc<Gpu>| {
            let tried = forebay_cuda::try_out(&gpu).map_err(|fault| Error::Run(fault.into()));
            (tried.and_then(|()| self.on_gpu(&gpu)), gpu.name().to_owned())
        };
        let (reason, refusal) = match gpu.map(attempt) {
            Ok((Err(Error::DoesNotFit(refusal)), name)) if refusal.memory() != Memory::Pinned => {
                let [needed, budget] =
                    [refusal.needed, refusal.budget].map(|it| bytesize::ByteSize(it as u64));
                (
                    format!("on {name} the model needs {needed} of {budget}; --device {name} says why"),
                    Some(refusal),
                )
            }
            Ok((Err(Error::Run(fault)), _)) => (fault.to_string(), None),
            Ok((result, _)) => return result,
            Err(Unavailable::NoDriver(_)) => ("there is no NVIDIA driver".into(), None),
            Err(Unavailable::NoSuchGpu { .. }) => ("NVIDIA's driver sees no GPU".into(), None),
            Err(other) => (other.to_string(), None),
        };
        let reserved = self.reserved + if started { resident() - before } else { 0 };
        match (Job { reserved, ..*self }.on_cpu(), refusal) {
            (Err(Error::DoesNotFit(_)), Some(refusal)) => Err(Error::DoesNotFit(refusal)),
            (result, _) => {
                announce_cpu(&reason);
                result
            }
        }
    }

    fn host(&self, working_bytes: fn(&Program, usize, usize) -> usize) -> Host {
        let memory = forebay_host::Memory::detect();
        let [total, available] = [memory.total, memory.available].map(crate::options::bytes);
        Host { total, available, reserved: self.reserved, working_bytes }
    }

    fn fit(&self, plan: impl Fn(Settings) -> Result<Plan, plan::Error>) -> Result<Plan, Error> {
        let plan = match self.workload {
            Workload::Server(it) => {
                Plan::shared(self.program, self.settings, it.parallel, it.prefix_bytes, plan)
            }
            _ => plan(self.settings),
        };
        plan.map_err(Error::plan)
    }

    fn on_cpu(&self) -> Result<(Plan, Backend), Error> {
        let host = self.host(Cpu::working_bytes);
        Ok((self.fit(|settings| Plan::new(self.program, settings, host))?, Backend::Cpu))
    }

    fn on_gpu(&self, gpu: &Arc<Gpu>) -> Result<(Plan, Backend), Error> {
        let (free, total) = gpu.memory().map_err(|fault| Error::Run(fault.into()))?;
        let schedule = Schedule::new(gpu, self.program.clone(), self.settings.precision);
        let card = Card {
            name: gpu.name().into(),
            model: gpu.model().into(),
            total,
            // The context is in the footprint, and has already been taken from what is free.
            available: total.min(free + forebay_cuda::context_bytes(gpu)),
            unified: gpu.is_integrated(),
            footprint: schedule.clone(),
        };
        let host = self.host(Helper::working_bytes);
        let plan = self.fit(|settings| Plan::accelerated(self.program, settings, host, card.clone()))?;
        let graphs = self.options.graphs.unwrap_or(true);
        Ok((plan, Backend::Cuda { gpu: gpu.clone(), schedule, graphs }))
    }

    fn on_vulkan(&self, gpu: Arc<vulkan::Gpu>) -> Result<(Plan, Backend), Error> {
        let (adapter, host) = (gpu.adapter(), self.host(|_, _, _| 0));
        let schedule = vulkan::Schedule::new(&gpu, self.program.clone(), self.settings.precision);
        let card = Card {
            name: adapter.name.clone(),
            // Kept state is found by this, and the bits depend on the driver.
            model: format!("{}, {}", adapter.model, adapter.driver),
            total: adapter.total,
            available: adapter.free,
            unified: adapter.kind != vulkan::Kind::Discrete,
            footprint: schedule.clone(),
        };
        // The driver may let an integrated GPU have only a part of the RAM.
        let reachable = (card.unified && adapter.free < host.available).then_some(adapter.free);
        let plan = self.fit(|settings| {
            let settings = Settings { cpu_share: Some(0.0), vram: settings.vram.or(reachable), ..settings };
            Plan::accelerated(self.program, settings, host, card.clone())
        })?;
        Ok((plan, Backend::Vulkan { gpu, schedule, graphs: self.options.graphs.unwrap_or(true) }))
    }
}

impl Backend {
    pub fn load(
        self,
        program: Arc<Program>,
        plan: Plan,
        source: Arc<dyn Source>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Engine, forebay_engine::Error> {
        let (Settings { precision, threads, .. }, isa) = (plan.settings, Isa::best());
        if let Isa::Scalar = isa {
            log::warn!(
                "this processor has none of the vector instructions that the kernels use, so it will be slow"
            );
        }
        match self {
            Self::Cpu => {
                let cpu =
                    |loaded| Ok(Box::new(Cpu::new(program.clone(), loaded, precision, threads, isa)?) as _);
                #[cfg(test)]
                let cpu = crate::verify::tests::faults::around_device(cpu, &program);
                Engine::load(program.clone(), plan, source, cpu, progress)
            }
            Self::Cuda { gpu, schedule, graphs } => {
                let cuda = |allotment| {
                    let helper = Box::new(Helper::new(threads, isa)?);
                    Ok(Box::new(Cuda::new(gpu, schedule, allotment, graphs, helper)?) as _)
                };
                #[cfg(test)]
                let cuda = crate::verify::tests::faults::around_accelerator(cuda, &program);
                Engine::load_accelerated(program, plan, source, cuda, progress)
            }
            Self::Vulkan { gpu, schedule, graphs } => {
                let device =
                    |allotment| Ok(Box::new(vulkan::Vulkan::new(gpu, schedule, allotment, graphs)?) as _);
                #[cfg(test)]
                let device = crate::verify::tests::faults::around_accelerator(device, &program);
                Engine::load_accelerated(program, plan, source, device, progress)
            }
        }
    }
}
