//! An accelerator made of the CPU device. It checks the trait's contract, finishes uploads late, and
//! overwrites the slots that scratch borrows.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use forebay_cpu::{Cpu, Crew, Helper, Isa};
use forebay_device::{
    Accelerator, Allotment, Assignment, Batch, BlockId, Device, Error, Footprint, HostExperts, Layer, Lease,
    Loaded, PageId, Pinner, Precision, Slot, StatePart, StepSize, VramAssignment, VramLease, VramSlot,
};
use forebay_engine::plan::{Card, Host, Plan, Settings, Split, StagePlan};
use forebay_engine::{Engine, Start};
use forebay_experts::{Access, Files, Reader, Source};
use forebay_format::{Matrix, View};
use forebay_program::{BankId, Op, Program, Scratch, Value, WeightId};

use crate::rig::{GIB, HOST, Rig};

/// A bank and an expert.
pub type Id = (usize, usize);

struct Sizes(Arc<Program>, Scratch);

impl Footprint for Sizes {
    fn weights(&self) -> usize {
        self.0.weight_bytes()
    }

    fn slot(&self) -> usize {
        self.0.banks.iter().flat_map(|bank| &bank.experts).map(|expert| expert.bytes()).max().unwrap_or(0)
    }

    fn overhead(&self, pinned: usize) -> usize {
        (3 << 20) + pinned / 512
    }

    fn scratch(&self, size: StepSize) -> usize {
        self.1.bytes(size.rows, size.outputs) + size.context
    }

    fn staging(&self, size: StepSize) -> usize {
        4096 * size.rows + 4 * self.0.vocab * size.outputs
    }

    fn host(&self) -> usize {
        2 << 20
    }
}

pub fn card(program: &Arc<Program>, unified: bool) -> Card {
    // The driver of a unified device counts the page cache as used.
    let available = if unified { 1 << 20 } else { 7 * GIB };
    let footprint = Arc::new(Sizes(program.clone(), Scratch::new(program)));
    Card { available, unified, ..Card::discrete("sim:0", "Simulated", 8 * GIB, footprint) }
}

/// What a test can see and set while the engine has the device.
pub struct Probe {
    /// What each slot holds.
    pub slots: Mutex<Vec<Option<Id>>>,
    /// Uploads and waves until one fails.
    pub good_calls: AtomicIsize,
    /// Slots that can be pinned before a refusal.
    pub good_pins: AtomicIsize,
    pub relocations: AtomicUsize,
    /// Uploads for a bank whose request had yet to come.
    pub early_uploads: AtomicUsize,
}

impl Probe {
    pub fn tenants(&self) -> Vec<Id> {
        self.slots.lock().unwrap().iter().flatten().copied().collect()
    }
}

fn fault(countdown: &AtomicIsize) -> Result<(), Error> {
    match countdown.fetch_sub(1, Relaxed) {
        0 => Err(Error::Driver { device: "sim:0".into(), cause: "a simulated fault".into() }),
        _ => Ok(()),
    }
}

struct Simulated {
    program: Arc<Program>,
    footprint: Arc<dyn Footprint>,
    allotment: Allotment,
    round: bool,
    cpu: Cpu,
    helper: Helper,
    /// Its own copies, against which all that arrives is checked.
    weights: Lease,
    experts: HashMap<Id, Lease>,
    unloaded_rows: Vec<usize>,
    probe: Arc<Probe>,
    handed_out: bool,
    settled: Vec<bool>,
    uploads: VecDeque<Lease>,
    random: fastrand::Rng,
    /// Of the step: the first slot that scratch has, the next node, and the banks requested.
    borrowed_from: usize,
    next: usize,
    requested: usize,
    /// For the `Experts` op at `next`: whether each choice has had its row.
    served: Vec<bool>,
}

fn same(a: View, b: View) -> bool {
    (a.data(), a.scales(), a.factor().to_bits()) == (b.data(), b.scales(), b.factor().to_bits())
}

impl Simulated {
    fn identify(&self, expert: &Lease) -> Id {
        let equal = |own: &Lease| (0..3).all(|index| same(own.view(index), expert.view(index)));
        *self.experts.iter().find(|(_, own)| equal(own)).expect("the bytes are an expert's").0
    }

    fn fill(&mut self, slot: VramSlot, id: Option<Id>) -> VramLease {
        assert!(slot.index() < self.borrowed_from, "scratch has this slot");
        self.probe.slots.lock().unwrap()[slot.index()] = id;
        slot.filled()
    }

    /// The `Experts` op at a node: its input, its bank, its ids and its limit.
    fn op(&mut self, node: usize) -> (Value, usize, Vec<u32>, f32) {
        let Op::Experts { x, ids, bank, limit } = self.program.nodes[node].op else { panic!("node {node}") };
        assert_eq!(node, self.next, "the nodes before a wave must be queued");
        (x, bank.0, bytemuck::cast_slice(self.cpu.read(ids).unwrap()).to_vec(), limit)
    }

    fn serve(&mut self, choices: &[u32], all: usize) {
        self.served.resize(all, false);
        for &choice in choices {
            assert!(!std::mem::replace(&mut self.served[choice as usize], true), "a choice is in two waves");
        }
        if self.served.iter().all(|&served| served) {
            self.served.clear();
            self.next += 1;
        }
    }

    fn assignment(&self, id: Id, ids: &[u32]) -> Assignment {
        let choices = (0..).zip(ids).filter(|&(_, &it)| it as usize == id.1).map(|(at, _)| at).collect();
        Assignment { expert: self.experts[&id].clone(), choices }
    }
}

impl Device for Simulated {
    fn begin(&mut self, batch: Batch) -> Result<(), Error> {
        assert!(self.unloaded_rows.iter().all(|&rows| rows == 0), "some weights were not loaded");
        let Allotment { slots, scratch, largest, .. } = self.allotment;
        let size = StepSize { rows: batch.rows(), outputs: batch.outputs.len(), ..largest };
        assert!(size.rows <= largest.rows && size.outputs <= largest.outputs);
        let borrowed =
            self.footprint.scratch(size).saturating_sub(scratch).div_ceil(self.footprint.slot().max(1));
        assert!(borrowed == 0 || borrowed < slots && !self.settled.contains(&true));
        (self.borrowed_from, self.next, self.requested) = (slots - borrowed, 0, 0);
        self.probe.slots.lock().unwrap()[self.borrowed_from..].fill(None);
        self.served.clear();
        self.cpu.begin(batch)
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        assert_eq!(self.next, 0);
        self.cpu.input(value)
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        assert_eq!(nodes.start, self.next, "a node or a choice was left out");
        let program = self.program.clone();
        let end = program.nodes.get(nodes.end).map(|node| &node.op);
        assert!(matches!(end, None | Some(Op::Request(..) | Op::Experts { .. })));
        for node in nodes {
            if let Op::Experts { .. } = program.nodes[node].op {
                let (_, bank, ids, _) = self.op(node);
                assert!(self.settled[bank], "this bank needs the host");
                let all = 0..program.banks[bank].experts.len();
                let wave = all.map(|expert| self.assignment((bank, expert), &ids)).collect();
                self.cpu.run_experts(node, wave)?;
            } else {
                self.cpu.run(node..node + 1)?;
            }
            self.next += 1;
        }
        Ok(())
    }

    fn run_experts(&mut self, node: usize, wave: Vec<Assignment>) -> Result<(), Error> {
        let (x, bank, ids, limit) = self.op(node);
        let (width, used) = (self.program.width(x), self.program.banks[bank].used);
        let choices: Vec<_> = wave.iter().flat_map(|assignment| &assignment.choices).copied().collect();
        let mut rows = vec![f32::NAN; choices.len() * width];
        self.helper.run(&Layer { x: self.cpu.read(x)?, used, limit, round: self.round }, &wave, &mut rows);
        let out = self.cpu.input(self.program.nodes[node].out);
        for (&choice, row) in choices.iter().zip(rows.chunks(width)) {
            out[choice as usize * width..][..width].copy_from_slice(row);
        }
        self.serve(&choices, ids.len());
        Ok(())
    }

    fn wait(&mut self) -> Result<(), Error> {
        self.uploads.clear();
        self.borrowed_from = self.allotment.slots;
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        match self.program.nodes.get(self.next).map(|node| &node.op) {
            Some(&(Op::Request(ids, bank) | Op::Experts { ids, bank, .. })) if ids == value => {
                self.requested = bank.0 + 1
            }
            op => assert!(op.is_none() && value == self.program.logits, "only ids and logits can be read"),
        }
        self.cpu.read(value)
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        self.cpu.release_scratch()
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        self.cpu.copy_page(from, to)
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        self.cpu.set_block(from, to)
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.cpu.read_state(part, offset, out)
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.cpu.write_state(part, offset, bytes)
    }
}

impl Accelerator for Simulated {
    fn load_weight(&mut self, weight: WeightId, first_row: usize, rows: View) -> Result<(), Error> {
        let own = self.weights.view(weight.0);
        for (row, at) in (0..rows.rows()).zip(first_row..) {
            assert!(rows.row_data(row) == own.row_data(at) && rows.row_scales(row) == own.row_scales(at));
        }
        assert_eq!(rows.factor(), own.factor());
        self.unloaded_rows[weight.0] -= rows.rows();
        Ok(())
    }

    fn take_slots(&mut self) -> Vec<VramSlot> {
        VramSlot::all(if std::mem::replace(&mut self.handed_out, true) { 0 } else { self.allotment.slots })
    }

    fn upload(&mut self, expert: Lease, to: VramSlot) -> Result<VramLease, Error> {
        if let Err(error) = fault(&self.probe.good_calls) {
            self.probe.slots.lock().unwrap().fill(None);
            return Err(error);
        }
        let id = self.identify(&expert);
        self.probe.early_uploads.fetch_add(usize::from(id.0 >= self.requested), Relaxed);
        self.uploads.push_back(expert);
        Ok(self.fill(to, Some(id)))
    }

    fn relocate(&mut self, from: &VramLease, to: VramSlot) -> Result<VramLease, Error> {
        self.probe.relocations.fetch_add(1, Relaxed);
        let id = self.probe.slots.lock().unwrap()[from.index()];
        Ok(self.fill(to, id))
    }

    fn run_wave(&mut self, node: usize, wave: Vec<VramAssignment>) -> Result<(), Error> {
        fault(&self.probe.good_calls)?;
        assert!(!wave.is_empty());
        for VramAssignment { expert, slot, choices } in wave {
            let (_, bank, ids, _) = self.op(node);
            assert_eq!(self.probe.slots.lock().unwrap()[slot.index()], Some((bank, expert)));
            let assignment = self.assignment((bank, expert), &ids);
            assert!(choices > 0 && assignment.choices.len() == choices);
            self.serve(&assignment.choices, ids.len());
            self.cpu.run_experts(node, vec![assignment])?;
        }
        Ok(())
    }

    fn settle(&mut self, bank: BankId, experts: Vec<VramLease>) -> Result<(), Error> {
        let slots = self.probe.slots.lock().unwrap();
        let all = (0..self.program.banks[bank.0].experts.len()).map(|expert| Some((bank.0, expert)));
        assert!(experts.iter().map(|lease| slots[lease.index()]).eq(all));
        self.settled[bank.0] = true;
        Ok(())
    }

    fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        if wait || self.random.u8(..4) == 0 {
            self.uploads.pop_front();
        }
        Ok(self.uploads.len())
    }

    fn pinner(&self) -> Pinner {
        let probe = self.probe.clone();
        Box::new(move |memory| memory.pin(|_, _| fault(&probe.good_pins)))
    }

    fn upload_rate(&self, pinned: bool) -> f64 {
        if pinned { 4e9 } else { 1e9 }
    }

    fn stalled(&self) -> Duration {
        Duration::ZERO
    }
}

impl Rig {
    /// An engine on a simulated card with memory of its own.
    pub fn accelerated(&self, settings: Settings) -> (Engine, Arc<Probe>) {
        self.simulate(settings, HOST, false, |files| Arc::new(files))
    }

    pub fn simulate(
        &self,
        settings: Settings,
        host: Host,
        unified: bool,
        source: impl FnOnce(Files) -> Arc<dyn Source>,
    ) -> (Engine, Arc<Probe>) {
        let (program, card) = (&self.program, card(&self.program, unified));
        let plan = Split::whole(program, Plan::accelerated(program, settings, host, card).unwrap());
        let (start, probe) = self.simulated(&plan.stages[0]);
        let source = source(Files::open(self.checkpoint.files(), plan.access()).unwrap());
        (Engine::load(plan, source, vec![start], &mut |_| {}).unwrap(), probe)
    }

    pub fn simulated(&self, StagePlan { portion, plan }: &StagePlan) -> (Start<'static>, Arc<Probe>) {
        let (program, settings, card) =
            (portion.program.clone(), plan.settings, plan.card().unwrap().clone());
        let own: Arc<dyn Source> = Arc::new(Files::open(self.checkpoint.files(), Access::Cached).unwrap());
        let load = |matrices: &[Matrix]| {
            let slot = Slot::new(Slot::bytes_for(matrices)).unwrap();
            Reader::new(&own).unwrap().load(slot, matrices, &mut |_| {}).unwrap()
        };
        let mut experts = HashMap::new();
        for (index, bank) in program.banks.iter().enumerate() {
            let all = bank.experts.iter().map(|expert| load(&expert.matrices().map(Matrix::clone)));
            experts.extend(all.enumerate().map(|(expert, lease)| ((index, expert), lease)));
        }
        let probe = Arc::new(Probe {
            slots: Mutex::new(vec![None; plan.vram_slots()]),
            good_calls: isize::MAX.into(),
            good_pins: isize::MAX.into(),
            relocations: 0.into(),
            early_uploads: 0.into(),
        });
        let (weights, own_probe) = (load(&program.weights), probe.clone());
        let device = move |allotment: Allotment| {
            let loaded =
                Loaded { weights: weights.clone(), params: allotment.params.clone(), state: allotment.state };
            Ok(Simulated {
                program: program.clone(),
                footprint: card.footprint,
                round: settings.precision == Precision::Fast,
                cpu: Cpu::new(program.clone(), loaded, settings.precision, Crew::new(1, Isa::best())?)?,
                helper: Helper::new(Crew::new(settings.threads, Isa::best())?),
                weights,
                experts,
                unloaded_rows: program.weights.iter().map(|matrix| matrix.rows).collect(),
                probe: own_probe,
                handed_out: false,
                settled: vec![false; program.banks.len()],
                uploads: VecDeque::new(),
                random: fastrand::Rng::with_seed(5),
                borrowed_from: allotment.slots,
                next: 0,
                requested: usize::MAX,
                served: Vec::new(),
                allotment,
            })
        };
        (Start::accelerator(device), probe)
    }
}
