//! What each driver offers.

use forebay_cpu::Isa;
use forebay_vulkan::{Adapter, Kind};

use super::MOST_GPUS;
use crate::options::bytes;

#[derive(serde::Serialize)]
pub struct Survey {
    pub devices: Vec<Found>,
    pub unavailable: Vec<Absent>,
}

#[derive(serde::Serialize)]
pub struct Found {
    /// As `--device` spells it.
    pub name: String,
    pub model: String,
    pub kind: &'static str,
    pub total_bytes: usize,
    pub free_bytes: usize,
    pub features: Vec<String>,
    pub unusable: Option<String>,
}

/// A driver, or one of its devices, that would not start.
#[derive(serde::Serialize)]
pub struct Absent {
    pub name: String,
    pub reason: String,
}

fn cpu() -> Found {
    let memory = forebay_host::Memory::detect();
    Found {
        name: "cpu".into(),
        model: std::env::consts::ARCH.into(),
        kind: "processor",
        total_bytes: bytes(memory.total),
        free_bytes: bytes(memory.available),
        features: vec![Isa::best().name().into()],
        unusable: None,
    }
}

fn cuda(gpu: &forebay_cuda::Gpu) -> Found {
    let memory = gpu.memory();
    let (free_bytes, total_bytes) = *memory.as_ref().unwrap_or(&(0, 0));
    Found {
        name: gpu.name().into(),
        model: gpu.model().into(),
        kind: if gpu.is_integrated() { "integrated" } else { "discrete" },
        total_bytes,
        free_bytes,
        features: vec![
            format!("sm_{}", gpu.architecture()),
            format!("{} multiprocessors", gpu.multiprocessors()),
        ],
        unusable: memory.err().map(|error| error.to_string()),
    }
}

fn vulkan(adapter: Adapter) -> Found {
    let subgroups = match adapter.subgroup_sizes {
        [least, most] if least == most => format!("subgroups of {most}"),
        [least, most] => format!("subgroups of {least} to {most}"),
    };
    let features = [
        (true, adapter.driver),
        (adapter.shuffles, subgroups),
        (adapter.integer_dot, "integer dot products".into()),
        (adapter.matrices.is_some(), "cooperative matrices".into()),
        (adapter.transfer_queue, "a transfer queue".into()),
        (adapter.host_import, "imported RAM".into()),
    ];
    Found {
        name: adapter.name,
        model: adapter.model,
        kind: match adapter.kind {
            Kind::Discrete => "discrete",
            Kind::Integrated => "integrated",
            Kind::Software => "software",
        },
        total_bytes: adapter.total,
        free_bytes: adapter.free,
        features: features.into_iter().filter(|(has, _)| *has).map(|(_, name)| name).collect(),
        unusable: (!adapter.missing.is_empty()).then(|| format!("it lacks {}", adapter.missing.join(", "))),
    }
}

/// A GPU that both drivers offer is found twice.
pub fn survey() -> Survey {
    use forebay_cuda::Unavailable::{NoSuchGpu, OldGpu, Other};
    let (mut devices, mut unavailable) = (vec![cpu()], Vec::new());
    for ordinal in 0..MOST_GPUS {
        match forebay_cuda::Gpu::open(ordinal) {
            Ok(gpu) => devices.push(cuda(&gpu)),
            Err(NoSuchGpu { .. }) if ordinal > 0 => break,
            Err(fault) => {
                let reason = fault.to_string();
                if unavailable.last().is_some_and(|last: &Absent| last.reason == reason) {
                    break;
                }
                let own = matches!(fault, OldGpu { .. } | Other(_));
                unavailable.push(Absent {
                    name: if own { format!("cuda:{ordinal}") } else { "cuda".into() },
                    reason,
                });
                if !own {
                    break;
                }
            }
        }
    }
    match forebay_vulkan::adapters() {
        Ok(adapters) => devices.extend(adapters.into_iter().map(vulkan)),
        Err(fault) => unavailable.push(Absent { name: "vulkan".into(), reason: fault.to_string() }),
    }
    Survey { devices, unavailable }
}
