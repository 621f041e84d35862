//! Gives a model's layers to devices, and starts them. This is the one place that opens a back end.

mod auto;
mod hardware;
pub mod survey;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Once};

use bytesize::ByteSize;
use forebay_cpu::{Crew, Isa};
use forebay_engine::Engine;
use forebay_engine::plan::{self, Memory, Portion, Seat, Settings, Split};
use forebay_experts::Source;
use forebay_program::Program;
pub use hardware::Unusable;
use hardware::{Backend, Hardware};

use crate::model::Workload;
use crate::options::bytes;
use crate::{Device, Error, Options};

/// How many are looked for, since a driver that fails may do so for any ordinal.
const MOST_GPUS: usize = 64;

/// The devices that a plan is for.
pub(crate) struct Backends {
    /// Options with this give the same layers to the same devices.
    pub map: crate::Split,
    /// The RAM of drivers that `auto` started before it passed over their GPUs.
    pub idle_drivers: usize,
    stages: Vec<Backend>,
    graphs: bool,
}

/// What is to be planned, on whichever devices.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub program: &'a Arc<Program>,
    pub options: &'a Options,
    pub settings: Settings,
    pub workload: Workload,
    /// RAM for headers, the tokenizer and the like.
    pub reserved: usize,
}

/// A device as it was named, or chosen.
#[derive(Clone)]
struct Member {
    device: Device,
    hardware: Hardware,
    /// Of the layers, against the others'.
    share: f64,
    vram: Option<usize>,
}

/// The devices that have layers, and the plan for them.
struct Choice {
    map: Vec<(Member, Range<usize>)>,
    plan: Split,
    backends: Vec<Backend>,
}

/// Whether other layers on the GPUs might do better.
fn lacks_room(choice: &Result<Choice, Error>) -> bool {
    match choice {
        Ok(choice) => choice.plan.is_cramped(),
        Err(error) => matches!(error, Error::DoesNotFit(refusal) if refusal.memory() == Memory::Vram),
    }
}

/// The second, if it fits where the first does not, or is not cramped where the first is.
fn better(first: Result<Choice, Error>, second: Result<Choice, Error>) -> Result<Choice, Error> {
    let worth = |choice: &Result<Choice, Error>| choice.as_ref().ok().map(|it| !it.plan.is_cramped());
    if worth(&second) > worth(&first) { second } else { first }
}

fn shares(members: &[Member]) -> Vec<f64> {
    members.iter().map(|member| member.share).collect()
}

/// How many of the devices are this one.
fn namings<'a>(hardware: &Hardware, all: impl IntoIterator<Item = &'a Member>) -> usize {
    all.into_iter().filter(|other| other.hardware.identity() == hardware.identity()).count()
}

impl Job<'_> {
    /// Plans for the devices that the options name, or for the best that will do.
    pub fn plan(&self) -> Result<(Split, Backends), Error> {
        let (devices, given) = (self.options.devices(), &self.options.split.shares);
        // Counts of slots are for trying caches on one map of layers, so they have no say in it.
        let bare = Job { settings: Settings { slots: None, vram_slots: None, ..self.settings }, ..*self };
        let (job, mut choice) = match devices {
            [Device::Auto] => bare.auto()?,
            _ if devices.len() == 1 || !given.is_empty() => (*self, self.by_shares(&self.members()?)?),
            _ => (bare, bare.spread(&bare.members()?)?),
        };
        if given.is_empty() && choice.map.len() < devices.len() {
            let mut used = choice.map.iter().map(|(member, _)| member.device).peekable();
            let left_out = devices.iter().filter(|device| used.next_if_eq(device).is_none());
            let (names, flags) = (left_out.map(Device::to_string).collect::<Vec<_>>(), choice.plan.flags());
            log::warn!("there is too little VRAM for a layer on {}, so using {flags}", names.join(" and "));
        }
        let counts = |job: &Job| (job.settings.slots, job.settings.vram_slots);
        if counts(&job) != counts(self) {
            choice = Job { settings: self.settings, ..job }.on(choice.map)?;
        }
        let map = crate::Split {
            devices: choice.map.iter().map(|(member, _)| member.device).collect(),
            shares: choice.map.iter().map(|(_, layers)| layers.len() as f64).collect(),
            vram: choice.map.iter().filter_map(|(member, _)| Some(member.vram? as u64)).collect(),
        };
        let (idle_drivers, graphs) = (job.reserved - self.reserved, self.options.graphs.unwrap_or(true));
        Ok((choice.plan, Backends { map, idle_drivers, stages: choice.backends, graphs }))
    }

    /// Opens the devices that the options name and give a share.
    fn members(&self) -> Result<Vec<Member>, Error> {
        let (devices, split, layers) =
            (self.options.devices(), &self.options.split, self.program.layers.len());
        let mut sizes = split.vram.iter().map(|&size| bytes(size));
        let describe = |(index, &device): (usize, &Device)| {
            (device, split.shares.get(index), if device == Device::Cpu { None } else { sizes.next() })
        };
        let named: Vec<_> =
            devices.iter().enumerate().map(describe).filter(|it| it.1 != Some(&0.0)).collect();
        let used = named.len();
        if used > layers {
            return Err(Error::request(format!(
                "{used} devices are too many for {layers} layers; name fewer"
            )));
        }
        let members = named.into_iter().map(|(device, share, vram)| {
            Ok(Member { device, hardware: Hardware::open(device)?, share: *share.unwrap_or(&0.0), vram })
        });
        let members = members.collect::<Result<_, Error>>()?;
        if split.shares.is_empty() { self.weigh(members) } else { Ok(members) }
    }

    /// Gives each the share of its memory. That is all that it has and not what is free, so that the map of layers
    /// is the same from run to run.
    fn weigh(&self, mut members: Vec<Member>) -> Result<Vec<Member>, Error> {
        for index in 0..members.len() {
            let Member { hardware, vram, .. } = &members[index];
            let (whole, parts) = match (hardware, vram.or(self.settings.vram)) {
                (Hardware::Cpu, _) => (self.settings.ram, namings(hardware, &members)),
                (_, Some(vram)) => (Some(vram), 1),
                (_, None) => (None, namings(hardware, &members)),
            };
            members[index].share = whole.map_or_else(|| hardware.total(), Ok)?.max(1) as f64 / parts as f64;
        }
        Ok(members)
    }

    /// By shares, unless a GPU has too little room for its own.
    fn spread(&self, members: &[Member]) -> Result<Choice, Error> {
        let mut choice = self.by_shares(members);
        for from_end in [false, true] {
            if lacks_room(&choice) {
                choice = better(choice, self.by_room(members, from_end));
            }
        }
        choice
    }

    fn by_shares(&self, members: &[Member]) -> Result<Choice, Error> {
        let Ok(dealt) =
            plan::deal(self.program.layers.len(), &shares(members), |_, due| Ok::<_, Infallible>(due.len()));
        self.on(members.iter().cloned().zip(dealt).collect())
    }

    /// Each GPU passes on the layers that it has no room for: to the next device, or to the one before.
    fn by_room(&self, members: &[Member], from_end: bool) -> Result<Choice, Error> {
        let (layers, memory) = (self.program.layers.len(), forebay_host::Memory::detect());
        let real = |it: Range<usize>| if from_end { layers - it.end..layers - it.start } else { it };
        let members = if from_end { members.iter().rev().cloned().collect() } else { members.to_vec() };
        let dealt = plan::deal(layers, &shares(&members), |index, Range { start, end }| {
            let (parts, mut fault) = (namings(&members[index].hardware, &members), None);
            let is_roomy = |count| {
                let (seat, _) = self.seat(&members[index], real(start..start + count), parts, memory)?;
                seat.is_roomy(self.settings, parts).map_err(Error::plan)
            };
            let kept = plan::largest(end - start, |count| {
                is_roomy(count).map_err(|it| fault = Some(it)) == Ok(true)
            });
            fault.map_or(Ok(kept.unwrap_or(0)), Err)
        })?;
        self.on(members.into_iter().zip(dealt.into_iter().map(real)).collect())
    }

    fn seat(
        &self,
        member: &Member,
        layers: Range<usize>,
        parts: usize,
        memory: forebay_host::Memory,
    ) -> Result<(Seat, Backend), Error> {
        let portion = Portion::new(self.program, layers, self.settings.precision);
        let (mut seat, backend) = member.hardware.seat(portion, self.settings.precision, memory)?;
        seat.host.reserved = self.reserved;
        let (asked, reachable) = (member.vram.or(self.settings.vram), seat.vram.map(|all| all / parts));
        // The planner refuses a size that is over all that the GPU has.
        let allowed = asked.filter(|&asked| seat.card.as_ref().is_some_and(|card| asked <= card.total));
        if let Some((_, most)) = allowed.zip(reachable).filter(|(asked, most)| asked > most) {
            static WARNED: Once = Once::new();
            let (device, most) = (member.device, ByteSize(most as u64));
            WARNED.call_once(|| {
                log::warn!("--vram is over the {most} that {device} can spare, so its driver may fail");
            });
        }
        seat.vram = asked.or(reachable);
        Ok((seat, backend))
    }

    fn on(&self, mut map: Vec<(Member, Range<usize>)>) -> Result<Choice, Error> {
        map.retain(|(_, layers)| !layers.is_empty());
        map.sort_by_key(|(_, layers)| layers.start);
        let memory = forebay_host::Memory::detect();
        let seats = map.iter().map(|(member, layers)| {
            self.seat(member, layers.clone(), namings(&member.hardware, map.iter().map(|it| &it.0)), memory)
        });
        let (seats, backends): (Vec<_>, _) = seats.collect::<Result<_, _>>()?;
        let plan = |settings| Split::new(self.program, &seats, settings);
        let plan = match self.workload {
            Workload::Server(it) => {
                Split::shared(self.program, self.settings, it.parallel, it.prefix_bytes, plan)
            }
            _ => plan(self.settings),
        };
        Ok(Choice { map, plan: plan.map_err(Error::plan)?, backends })
    }
}

impl Backends {
    pub fn load(
        self,
        plan: Split,
        source: Arc<dyn Source>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Engine, forebay_engine::Error> {
        let computes = self.stages.iter().any(|backend| !matches!(backend, Backend::Vulkan(..)));
        let (Settings { precision, threads, .. }, isa) = (plan.settings, Isa::best());
        if computes && matches!(isa, Isa::Scalar) {
            log::warn!(
                "this processor has none of the vector instructions that the kernels use, so it will be slow"
            );
        }
        let crew = Crew::new(if computes { threads } else { 1 }, isa)?;
        let starts = self.stages.into_iter().zip(&plan.stages).map(|(backend, stage)| {
            let start = backend.start(stage.portion.program.clone(), precision, self.graphs, crew.clone());
            #[cfg(test)]
            let start = crate::verify::tests::faults::around(start, &stage.portion.program);
            start
        });
        let starts = starts.collect();
        Engine::load(plan, source, starts, progress)
    }
}
