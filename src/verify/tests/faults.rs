//! Faults that users of other engines have met, planted in a program or around a real device.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use forebay_device::{
    Accelerator, Assignment, Batch, BlockId, Device, Error, Lease, PageId, Pinner, Progress, Slot, StatePart,
    VramAssignment, VramLease, VramSlot,
};
use forebay_engine::Start;
use forebay_format::View;
use forebay_program::{BankId, Binary, Input, Node, Op, Program, Unary, Value, WeightId};

use crate::Options;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// At this `Experts` node, the device gives up its leases when it takes a wave, and computes it later.
    SlotOverwritten(usize),
    /// Replayed steps keep the RoPE angles of the one that was recorded.
    StaleAngles,
    /// This node's result is rounded to bfloat16.
    SixteenBits(usize),
    /// From this node on, each `Weigh` applies its scale twice.
    ScaledTwice(usize),
    /// From this node on, each `Weigh` yields NaN.
    NotANumber(usize),
    /// A prefill that goes on from an earlier one starts with empty windows.
    WindowsLost,
    /// The first two sequences of a decode step get each other's windows and cells.
    BlocksSwapped,
    /// A snapshot's windows and cells are not restored.
    BlockNotRestored,
    /// A sequence's later pages all lie on its first.
    PagesAliased,
}

/// Which fault an engine of a program gets.
pub type Rule = Box<dyn Fn(&Program, &Options) -> Option<Fault>>;

thread_local! {
    pub static RULE: RefCell<Option<Rule>> = const { RefCell::new(None) };
    /// For the plan that was made last, which is the one to be loaded.
    static ARMED: Cell<Option<Fault>> = const { Cell::new(None) };
}

/// Called for each program that is planned.
pub fn plant(mut program: Program, options: &Options) -> Program {
    ARMED.set(RULE.with_borrow(|rule| rule.as_ref()?(&program, options)));
    let mut rescale = |first: usize, change: fn(f32) -> f32| {
        for node in program.nodes.iter_mut().skip(first) {
            if let Op::Weigh { scale, .. } = &mut node.op {
                *scale = change(*scale);
            }
        }
    };
    match ARMED.get() {
        Some(Fault::ScaledTwice(node)) => rescale(node, |scale| scale * scale),
        Some(Fault::NotANumber(node)) => rescale(node, |_| f32::NAN),
        Some(Fault::SixteenBits(node)) if node < program.nodes.len() => round(&mut program, node),
        _ => {}
    }
    program
}

/// Veltkamp's split keeps 8 significant bits with ordinary ops, so that it runs on any back end.
fn round(program: &mut Program, node: usize) {
    let out = program.nodes[node].out;
    let [x, scaled, excess] = [(); 3].map(|()| {
        program.values.push(program.values[out.0]);
        Value(program.values.len() - 1)
    });
    let minus = |a, b: Value| Op::Zip(a, b.into(), Binary::AddScaled(-1.0));
    let ops = [
        (Op::Map(x, Unary::Scale(65537.0)), scaled),
        (minus(scaled, x), excess),
        (minus(scaled, excess), out),
    ];
    program.nodes[node].out = x;
    program.nodes.splice(node + 1..node + 1, ops.map(|(op, out)| Node { op, out }));
    program.layers.iter_mut().filter(|first| **first > node).for_each(|first| *first += 3);
}

/// Wraps the start of each device.
pub fn around(start: Start<'static>, program: &Arc<Program>) -> Start<'static> {
    let (program, Some(fault)) = (program.clone(), ARMED.get()) else { return start };
    match start {
        Start::Host(start) => Start::host(move |loaded| Ok(Faulty::new(start(loaded)?, program, fault))),
        Start::Accelerator(start) => {
            Start::accelerator(move |allotment| Ok(Faulty::new(start(allotment)?, program, fault)))
        }
    }
}

/// Work that is put off, and holds no lease.
type Late<D> = Box<dyn FnOnce(&mut D) -> Result<(), Error> + Send>;

struct Faulty<D: ?Sized> {
    inner: Box<D>,
    program: Arc<Program>,
    fault: Fault,
    /// Whether the step is one of decode whose inputs are yet to be read.
    replaying: bool,
    recorded: Vec<Vec<f32>>,
    /// Choices that are put off, with the address of their slot and what it held.
    waiting: Vec<(usize, Assignment)>,
    late_waves: Vec<Late<D>>,
}

fn address(lease: &Lease) -> usize {
    lease.view(0).data().as_ptr().addr() / forebay_device::ALIGN
}

impl<D: Device + ?Sized> Faulty<D> {
    fn new(inner: Box<D>, program: Arc<Program>, fault: Fault) -> Self {
        let (recorded, waiting, late_waves) = (Vec::new(), Vec::new(), Vec::new());
        Self { inner, program, fault, replaying: false, recorded, waiting, late_waves }
    }

    /// The bytes of an expert of a node, in memory that the cache does not know.
    fn copy(&self, node: usize, expert: &Lease) -> Lease {
        let Op::Experts { bank, .. } = self.program.nodes[node].op else { panic!("not an `Experts` op") };
        let mut matrices = self.program.banks[bank.0].experts[0].matrices().map(Clone::clone);
        for matrix in &mut matrices {
            let extents = [Some(&mut matrix.data), matrix.scales.as_mut(), matrix.factor.as_mut()];
            extents.into_iter().flatten().for_each(|extent| extent.offset = 0);
        }
        let (filling, parts) = Slot::new(Slot::bytes_for(&matrices)).unwrap().fill(&matrices);
        for (part, plane) in parts.into_iter().zip(expert.planes()) {
            part.read(|out| std::io::Write::write_all(&mut &mut *out, plane)).unwrap();
        }
        let Progress::Done(copy) = filling.poll() else { panic!("every part was read") };
        copy
    }

    fn catch_up(&mut self) -> Result<(), Error> {
        if let (Fault::SlotOverwritten(node), false) = (self.fault, self.waiting.is_empty()) {
            self.inner.run_experts(node, self.waiting.drain(..).map(|(_, work)| work).collect())?;
        }
        self.late_waves.drain(..).try_for_each(|wave| wave(&mut self.inner))
    }
}

impl<D: Device + ?Sized> Device for Faulty<D> {
    fn begin(&mut self, mut batch: Batch) -> Result<(), Error> {
        let decode = batch.rows() == batch.segments.len();
        self.replaying = batch.rows() == 1 && self.fault == Fault::StaleAngles;
        match (self.fault, &mut batch.segments[..]) {
            (Fault::WindowsLost, [only]) if !decode => self.inner.set_block(None, only.block)?,
            (Fault::BlocksSwapped, [a, b, ..]) if decode => std::mem::swap(&mut a.block, &mut b.block),
            (Fault::PagesAliased, [only]) => only.pages = vec![only.pages[0]; only.pages.len()],
            _ => {}
        }
        self.inner.begin(batch)
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        if std::mem::take(&mut self.replaying) {
            let angles =
                self.program.inputs.iter().filter(|(_, input)| matches!(input, Input::Angles { .. }));
            for (index, &(value, _)) in angles.enumerate() {
                match self.recorded.get(index) {
                    Some(stale) => self.inner.input(value).copy_from_slice(stale),
                    None => self.recorded.push(self.inner.input(value).into()),
                }
            }
        }
        self.catch_up()?;
        self.inner.run(nodes)
    }

    fn run_experts(&mut self, node: usize, wave: Vec<Assignment>) -> Result<(), Error> {
        if self.fault != Fault::SlotOverwritten(node) {
            return self.inner.run_experts(node, wave);
        }
        for Assignment { expert, choices } in wave {
            let (slot, expert) = (address(&expert), self.copy(node, &expert));
            // What still waits for this slot will read its new bytes.
            self.waiting.iter_mut().filter(|it| it.0 == slot).for_each(|it| it.1.expert = expert.clone());
            self.waiting.push((slot, Assignment { expert, choices }));
        }
        Ok(())
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        match (self.fault, part) {
            (Fault::BlockNotRestored, StatePart::Block(block)) => self.inner.set_block(None, block),
            _ => self.inner.write_state(part, offset, bytes),
        }
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        self.inner.input(value)
    }

    fn wait(&mut self) -> Result<(), Error> {
        self.inner.wait()
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        self.inner.read(value)
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        self.inner.release_scratch()
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        self.inner.copy_page(from, to)
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        self.inner.set_block(from, to)
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.inner.read_state(part, offset, out)
    }
}

impl Accelerator for Faulty<dyn Accelerator> {
    fn run_wave(&mut self, node: usize, wave: Vec<VramAssignment>) -> Result<(), Error> {
        if self.fault != Fault::SlotOverwritten(node) {
            return self.inner.run_wave(node, wave);
        }
        // The wave is queued behind the op's later uploads, with leases that the cache does not count.
        let forge = |slot: &VramLease| VramSlot::all(slot.index() + 1).pop().unwrap().filled();
        let wave: Vec<_> = wave.iter().map(|it| VramAssignment { slot: forge(&it.slot), ..*it }).collect();
        self.late_waves.push(Box::new(move |device| device.run_wave(node, wave)));
        Ok(())
    }

    fn load_weight(&mut self, weight: WeightId, first_row: usize, rows: View) -> Result<(), Error> {
        self.inner.load_weight(weight, first_row, rows)
    }

    fn take_slots(&mut self) -> Vec<VramSlot> {
        self.inner.take_slots()
    }

    fn upload(&mut self, expert: Lease, to: VramSlot) -> Result<VramLease, Error> {
        self.inner.upload(expert, to)
    }

    fn relocate(&mut self, from: &VramLease, to: VramSlot) -> Result<VramLease, Error> {
        self.inner.relocate(from, to)
    }

    fn settle(&mut self, bank: BankId, experts: Vec<VramLease>) -> Result<(), Error> {
        self.inner.settle(bank, experts)
    }

    fn retire(&mut self, wait: bool) -> Result<usize, Error> {
        self.inner.retire(wait)
    }

    fn pinner(&self) -> Pinner {
        self.inner.pinner()
    }

    fn upload_rate(&self, pinned: bool) -> f64 {
        self.inner.upload_rate(pinned)
    }

    fn stalled(&self) -> Duration {
        self.inner.stalled()
    }
}
