//! What differs between the back ends: opening a device, describing it to the planner, and starting it.

use std::sync::Arc;

use forebay_cpu::{Cpu, Crew, Helper};
use forebay_cuda as cuda;
use forebay_device::Precision;
use forebay_engine::Start;
use forebay_engine::plan::{Card, Host, Portion, Seat};
use forebay_program::Program;
use forebay_vulkan as vulkan;

use crate::options::bytes;
use crate::{Device, Error};

/// A device that is open.
#[derive(Clone)]
pub enum Hardware {
    Cpu,
    Cuda(Arc<cuda::Gpu>),
    Vulkan(Arc<vulkan::Gpu>),
}

/// One with its layers.
pub enum Backend {
    Cpu,
    Cuda(Arc<cuda::Gpu>, Arc<cuda::Schedule>),
    Vulkan(Arc<vulkan::Gpu>, Arc<vulkan::Schedule>),
}

/// A named device that cannot be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {0}: {1}")]
pub struct Unusable(Device, String);

/// Two drivers agree on a card's address, but need not on its UUID.
pub fn identity(adapter: &vulkan::Adapter) -> String {
    adapter.pci_address.clone().unwrap_or_else(|| format!("{:032x}", u128::from_be_bytes(adapter.uuid)))
}

/// The free bytes of the RAM that firmware has set aside for it.
pub fn set_aside(adapter: &vulkan::Adapter) -> usize {
    let address = adapter.pci_address.as_ref().filter(|_| adapter.kind == vulkan::Kind::Integrated);
    address.and_then(|address| forebay_host::free_set_aside(address)).map_or(0, bytes)
}

/// What is free, and all.
fn cuda_memory(gpu: &cuda::Gpu) -> Result<(usize, usize), Error> {
    gpu.memory().map_err(|fault| Error::Run(fault.into()))
}

impl Hardware {
    pub fn open(device: Device) -> Result<Self, Error> {
        let unusable = |cause: &dyn std::error::Error| Error::request(Unusable(device, cause.to_string()));
        match device {
            Device::Cuda(ordinal) => cuda::Gpu::open(ordinal).map(Self::Cuda).map_err(|it| unusable(&it)),
            Device::Vulkan(ordinal) => {
                vulkan::Gpu::open(ordinal).map(Self::Vulkan).map_err(|it| unusable(&it))
            }
            Device::Cpu | Device::Auto => Ok(Self::Cpu),
        }
    }

    /// The same under every name that it has.
    pub fn identity(&self) -> String {
        match self {
            Self::Cpu => "cpu".into(),
            Self::Cuda(gpu) => gpu.pci_address().unwrap_or_else(|| gpu.name().into()),
            Self::Vulkan(gpu) => identity(gpu.adapter()),
        }
    }

    /// All of its memory.
    pub fn total(&self) -> Result<usize, Error> {
        match self {
            Self::Cpu => Ok(bytes(forebay_host::Memory::detect().total)),
            Self::Cuda(gpu) => Ok(cuda_memory(gpu)?.1),
            Self::Vulkan(gpu) => Ok(gpu.adapter().total),
        }
    }

    /// The seat's `vram` is set if the driver lets an integrated GPU have only a part of the RAM.
    pub fn seat(
        &self,
        portion: Arc<Portion>,
        precision: Precision,
        memory: forebay_host::Memory,
    ) -> Result<(Seat, Backend), Error> {
        let [total, available] = [memory.total, memory.available].map(bytes);
        let host = |working_bytes| Host { total, available, reserved: 0, working_bytes };
        let (program, identity) = (portion.program.clone(), self.identity());
        let node = forebay_host::numa_node(&identity);
        Ok(match self {
            Self::Cpu => (Seat::new(portion, host(Cpu::working_bytes), None), Backend::Cpu),
            Self::Cuda(gpu) => {
                let ((free, total), schedule) =
                    (cuda_memory(gpu)?, cuda::Schedule::new(gpu, program, precision));
                let card = Card {
                    identity,
                    // The context is in the footprint, and has already been taken from what is free.
                    available: total.min(free + cuda::context_bytes(gpu)),
                    unified: gpu.is_integrated(),
                    node,
                    ..Card::discrete(gpu.name(), gpu.model(), total, schedule.clone())
                };
                (
                    Seat::new(portion, host(Helper::working_bytes), Some(card)),
                    Backend::Cuda(gpu.clone(), schedule),
                )
            }
            Self::Vulkan(gpu) => {
                let (adapter, schedule) = (gpu.adapter(), vulkan::Schedule::new(gpu, program, precision));
                // Kept state is found by this, and the bits depend on the driver.
                let model = format!("{}, {}", adapter.model, adapter.driver);
                let card = Card {
                    identity,
                    available: adapter.free,
                    unified: adapter.kind != vulkan::Kind::Discrete,
                    aside: set_aside(adapter),
                    node,
                    ..Card::discrete(&adapter.name, &model, adapter.total, schedule.clone())
                };
                // Staging and the desktop draw on the same heaps, and overfilling those loses the device.
                let reachable = adapter.free - (adapter.free / 16).max(1 << 30).min(adapter.free / 4);
                let is_limit = adapter.kind == vulkan::Kind::Integrated && reachable < available + card.aside;
                let vram = is_limit.then_some(reachable);
                let seat =
                    Seat { vram, cpu_share: Some(0.0), ..Seat::new(portion, host(|_, _, _| 0), Some(card)) };
                (seat, Backend::Vulkan(gpu.clone(), schedule))
            }
        })
    }
}

impl Backend {
    pub fn start(
        self,
        program: Arc<Program>,
        precision: Precision,
        graphs: bool,
        crew: Crew,
    ) -> Start<'static> {
        match self {
            Self::Cpu => Start::host(move |loaded| Cpu::new(program, loaded, precision, crew)),
            Self::Cuda(gpu, schedule) => Start::accelerator(move |allotment| {
                cuda::Cuda::new(gpu, schedule, allotment, graphs, Box::new(Helper::new(crew)))
            }),
            Self::Vulkan(gpu, schedule) => {
                Start::accelerator(move |allotment| vulkan::Vulkan::new(gpu, schedule, allotment, graphs))
            }
        }
    }
}
