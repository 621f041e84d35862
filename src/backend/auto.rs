//! `--device auto`.

use std::cmp::Reverse;
use std::sync::{Arc, Once};

use bytesize::ByteSize;
use forebay_cuda::{Gpu, Unavailable};
use forebay_engine::plan::{Memory, Plan};
use forebay_vulkan::{Adapter, Kind};

use super::hardware::{Hardware, identity};
use super::{Choice, Job, MOST_GPUS, Member, better, lacks_room};
use crate::{Device, Error};

/// Its cards are left to CUDA, which is faster, and which `CUDA_VISIBLE_DEVICES` can hide them from.
const NVIDIA: u32 = 0x10de;

/// An integrated GPU with fewer compute units is taken to be no faster than the processor beside it.
const LEAST_INTEGRATED_UNITS: usize = 16;

/// What idle drivers are taken to keep is a multiple of this, so that the plan is the same from run to run.
const DRIVER_GRAIN: usize = 32 << 20;

/// Those with the most free memory first, and why there are no others.
fn cuda_gpus() -> (Vec<(usize, Arc<Gpu>)>, String) {
    let (mut gpus, mut first_fault) = (Vec::new(), None);
    for ordinal in 0..MOST_GPUS {
        match Gpu::open(ordinal) {
            Ok(gpu) => gpus.push((ordinal, gpu)),
            Err(fault) => {
                let others = matches!(fault, Unavailable::OldGpu { .. } | Unavailable::Other(_));
                first_fault.get_or_insert(fault);
                if !others {
                    break;
                }
            }
        }
    }
    gpus.sort_by_cached_key(|(_, gpu)| Reverse(gpu.memory().map_or(0, |(free, _)| free)));
    let reason = match first_fault {
        Some(Unavailable::NoDriver(_)) => "there is no NVIDIA driver".into(),
        None | Some(Unavailable::NoSuchGpu { .. }) => "NVIDIA's driver sees no GPU".into(),
        Some(other) => other.to_string(),
    };
    (gpus, reason)
}

/// The ordinals of the discrete GPUs, those with the most free memory first, or else of a large integrated one.
fn worth_using(adapters: &[Adapter], wants_integrated: bool) -> Vec<usize> {
    let usable = |&(_, it): &(usize, &Adapter)| it.missing.is_empty() && it.vendor != NVIDIA;
    let mut cards: Vec<(usize, &Adapter)> = Vec::new();
    for (ordinal, adapter) in adapters.iter().enumerate().filter(usable) {
        if adapter.kind == Kind::Discrete && cards.iter().all(|(_, it)| identity(it) != identity(adapter)) {
            cards.push((ordinal, adapter));
        }
    }
    if cards.is_empty() && wants_integrated {
        let large = |it: &Adapter| it.kind == Kind::Integrated && it.processors >= LEAST_INTEGRATED_UNITS;
        cards.extend(adapters.iter().enumerate().filter(usable).find(|(_, it)| large(it)));
    }
    cards.sort_by_key(|(_, it)| Reverse(it.free));
    cards.into_iter().map(|(ordinal, _)| ordinal).collect()
}

/// The GPUs, the best first. Each is tried only when it is asked for.
struct Candidates {
    cuda: std::vec::IntoIter<(usize, Arc<Gpu>)>,
    vulkan: Option<std::vec::IntoIter<usize>>,
    found: bool,
    /// Whether a driver has started, and so may stay in memory.
    started: bool,
    /// Why there may be none.
    reason: String,
}

impl Candidates {
    fn new() -> Self {
        let (cuda, reason) = cuda_gpus();
        Self { started: !cuda.is_empty(), cuda: cuda.into_iter(), vulkan: None, found: false, reason }
    }

    fn attempt(&mut self) -> Option<Result<(Device, Hardware), String>> {
        if let Some((ordinal, gpu)) = self.cuda.next() {
            let tried = forebay_cuda::try_out(&gpu).map_err(|fault| fault.to_string());
            return Some(tried.map(|()| (Device::Cuda(ordinal), Hardware::Cuda(gpu))));
        }
        let ordinals = self.vulkan.get_or_insert_with(|| {
            let adapters = forebay_vulkan::adapters().unwrap_or_default();
            self.started |= !adapters.is_empty();
            let ordinals = worth_using(&adapters, !self.found);
            if adapters.is_empty() {
                self.reason += "; Vulkan offers no device, and `forebay devices` says why";
            } else if ordinals.is_empty() {
                self.reason += "; auto takes none of the Vulkan devices that `forebay devices` lists";
            }
            ordinals.into_iter()
        });
        let ordinal = ordinals.next()?;
        let gpu = forebay_vulkan::Gpu::open(ordinal)
            .map_err(|fault| format!("cannot use vulkan:{ordinal}: {fault}"));
        let tried = gpu.and_then(|gpu| gpu.try_out().map(|()| gpu).map_err(|fault| fault.to_string()));
        Some(tried.map(|gpu| (Device::Vulkan(ordinal), Hardware::Vulkan(gpu))))
    }
}

impl Iterator for Candidates {
    type Item = Member;

    fn next(&mut self) -> Option<Member> {
        loop {
            match self.attempt()? {
                Ok((device, hardware)) => {
                    self.found = true;
                    return Some(Member { device, hardware, share: 1.0, vram: None });
                }
                Err(reason) if self.found => log::warn!("leaving out a GPU: {reason}"),
                Err(reason) => self.reason = reason,
            }
        }
    }
}

fn announce(fallback: &str) {
    static ANNOUNCED: Once = Once::new();
    ANNOUNCED.call_once(|| log::warn!("{fallback}"));
}

fn cpu(share: f64) -> Member {
    Member { device: Device::Cpu, hardware: Hardware::Cpu, share, vram: None }
}

impl Job<'_> {
    /// The choice, and the job as it was planned.
    pub(super) fn auto(&self) -> Result<(Self, Choice), Error> {
        if self.settings.ram.is_some_and(|ram| ram < forebay_cuda::DRIVER_RAM) {
            let mut choice = self.by_shares(&[cpu(1.0)]);
            match &mut choice {
                Err(Error::DoesNotFit(refusal)) => {
                    refusal.add_note("This is for --device cpu. A GPU's driver would need more.".into());
                }
                _ => announce("using the CPU: --ram leaves no room for a GPU's driver"),
            }
            return Ok((*self, choice?));
        }
        let resident = || crate::options::bytes(forebay_host::peak_resident().unwrap_or(0));
        let (before, mut candidates) = (resident(), Candidates::new());
        let (reason, refusal) = match candidates.next().map(|best| self.on_gpus(best, &mut candidates)) {
            None => (candidates.reason, None),
            Some((name, Err(Error::DoesNotFit(refusal)))) if refusal.memory() != Memory::Pinned => {
                let [needed, budget] = [refusal.needed, refusal.budget].map(|it| ByteSize(it as u64));
                (
                    format!("on {name} the model needs {needed} of {budget}; --device {name} says why"),
                    Some(refusal),
                )
            }
            Some((_, Err(Error::Run(fault)))) => (fault.to_string(), None),
            Some((_, choice)) => return Ok((*self, choice?)),
        };
        let drivers =
            if candidates.started { (resident() - before).next_multiple_of(DRIVER_GRAIN) } else { 0 };
        let job = Job { reserved: self.reserved + drivers, ..*self };
        match (job.by_shares(&[cpu(1.0)]), refusal) {
            (Err(Error::DoesNotFit(_)), Some(refusal)) => Err(Error::DoesNotFit(refusal)),
            (choice, _) => {
                announce(&format!("using the CPU: {reason}"));
                Ok((job, choice?))
            }
        }
    }

    /// With the best GPU's name. If nothing will do, the error is what that GPU gives alone.
    fn on_gpus(&self, best: Member, others: &mut Candidates) -> (Device, Result<Choice, Error>) {
        let (name, alone) = (best.device, self.by_shares(std::slice::from_ref(&best)));
        let holds_all = |choice: &Choice| choice.plan.plans().all(|plan| plan.vram_slots() == plan.experts);
        if alone.as_ref().is_ok_and(holds_all) {
            return (name, alone);
        }
        let all = std::iter::once(best).chain(others).take(self.program.layers.len()).collect();
        let Ok(mut gpus) = self.weigh(all) else { return (name, alone) };
        // The last has the output head, and the layers that the others pass on.
        gpus.reverse();
        // All share one context and chunk, so a small GPU can cost more than its cache gives.
        let (context, chunk) = alone.as_ref().map_or((0, 0), |it| (it.plan.context, it.plan.chunk));
        let is_gain = |Choice { plan, .. }: &Choice| {
            !plan.is_cramped()
                && 2 * plan.context >= context
                && (2 * plan.chunk >= chunk || plan.plans().all(Plan::is_resident))
        };
        let mut fallback = alone;
        for weakest in 0..gpus.len() - 1 {
            match self.spread(&gpus[weakest..]) {
                Ok(choice) if is_gain(&choice) => return (name, Ok(choice)),
                choice => fallback = better(fallback, choice),
            }
        }
        if lacks_room(&fallback) {
            gpus.push(cpu(0.0));
            let has_gpu = |choice: &Choice| choice.plan.plans().any(|plan| plan.card().is_some());
            if let Some(choice) = self.by_room(&gpus, false).ok().filter(has_gpu) {
                fallback = better(fallback, Ok(choice));
            }
        }
        if let Some(choice) =
            fallback.as_ref().ok().filter(|it| it.plan.plans().any(|plan| plan.card().is_none()))
        {
            announce(&format!("there is too little VRAM for all layers, so using {}", choice.plan.flags()));
        }
        (name, fallback)
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_cards_are_taken_once_and_rasterisers_never() {
    const AMD: u32 = 0x1002;
    let any = forebay_vulkan::adapters().unwrap().remove(0);
    let adapter = |(kind, vendor, bus, processors, free): (Kind, u32, u8, usize, usize)| {
        let mut adapter = any.clone();
        (adapter.kind, adapter.vendor, adapter.processors, adapter.free) = (kind, vendor, processors, free);
        adapter.pci_address = Some(format!("0000:{bus:02x}:00.0"));
        adapter
    };
    let all = [
        (Kind::Discrete, AMD, 1, 32, 8),
        (Kind::Discrete, AMD, 1, 32, 8),
        (Kind::Discrete, AMD, 2, 32, 16),
        (Kind::Discrete, NVIDIA, 3, 32, 24),
        (Kind::Integrated, AMD, 4, 2, 64),
        (Kind::Integrated, AMD, 5, 40, 64),
        (Kind::Software, 0, 6, 64, 99),
    ];
    let all = all.map(adapter);
    assert_eq!(worth_using(&all, true), [2, 0]);
    assert_eq!(worth_using(&all[3..], true), [2]);
    assert!(worth_using(&all[3..], false).is_empty() && worth_using(&all[6..], true).is_empty());
}
