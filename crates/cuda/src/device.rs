//! The GPU as a [`Device`]: its memory, and the course of a step.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytemuck::Pod;
use forebay_device::{
    Allotment, Assignment, Batch, BlockId, Device, Error, Footprint, HostExperts, PageId, StatePart,
    StepSize, VramLease, VramSlot,
};
use forebay_program::{BankId, Op, Value};

use crate::Schedule;
use crate::driver::{Buffer, Event, Gpu, Launch, Stream};
use crate::graphs::Graphs;
use crate::helper::Helper;
use crate::kernels::{Kernels, grids};
use crate::launch::{Frame, Step, workspace_bytes};
use crate::params::Place;
use crate::schedule::{ALIGNMENT, Extent, Header, Work};
use crate::staging::{Rooms, Staging};
use crate::uploads::Uploads;

/// One GPU that runs one program.
pub struct Cuda {
    pub(crate) model: Model,
    pub(crate) frame: Frame,
    /// The header's size, until it is uploaded.
    unsent: usize,
    /// Kernels run here in order.
    pub(crate) stream: Stream,
    pub(crate) uploads: Uploads,
    pub(crate) helper: Helper,
    /// Absent if steps run eagerly.
    graphs: Option<Graphs>,
    /// The request whose ids are on their way to the host, and when they are there.
    request: Option<BankId>,
    exposed: Event,
    arrived: Cell<bool>,
    pub(crate) unclaimed: Vec<VramSlot>,
    /// For each bank, its slots if it is settled.
    pub(crate) settled: Vec<Option<Vec<VramLease>>>,
    /// Bytes a second, from pageable and from pinned memory.
    pub(crate) rates: [f64; 2],
}

/// What stays the same from step to step.
pub struct Model {
    pub gpu: Arc<Gpu>,
    pub schedule: Arc<Schedule>,
    kernels: Kernels,
    pub constants: Buffer,
    /// The pages, and then the blocks.
    state: Buffer,
    pages: usize,
    /// The slots, and then the scratch. A step's memory ends where this does, and may reach into the last slots.
    arena: Buffer,
    arena_bytes: usize,
    slot_bytes: usize,
    pub staging: Staging,
    largest: StepSize,
}

impl Model {
    pub fn step<'a>(&'a self, frame: &'a Frame) -> Step<'a> {
        Step { schedule: &self.schedule, kernels: &self.kernels, frame, constants: self.constants.address() }
    }

    pub fn slot(&self, index: usize) -> Range<u64> {
        let start = self.arena.address() + (index * self.slot_bytes) as u64;
        start..start + self.slot_bytes as u64
    }

    /// The bank of a `Request` or `Experts` op.
    pub fn bank(&self, node: usize) -> Option<BankId> {
        match self.schedule.program.nodes.get(node)?.op {
            Op::Request(_, bank) | Op::Experts { bank, .. } => Some(bank),
            _ => None,
        }
    }

    fn page(&self, page: PageId) -> u64 {
        self.state.address() + (page.0 * page_stride(&self.schedule)) as u64
    }

    fn block(&self, block: BlockId) -> u64 {
        self.page(PageId(self.pages)) + (block.0 * block_stride(&self.schedule)) as u64
    }

    /// The address of some bytes of a page or a block.
    fn state(&self, part: StatePart, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.schedule.layout.part_bytes(part));
        let start = match part {
            StatePart::Page(page) => self.page(page),
            StatePart::Block(block) => self.block(block),
        };
        start + offset as u64
    }

    fn frame(&self, extent: Extent) -> Frame {
        let size = StepSize { rows: extent.rows, outputs: extent.outputs, ..self.largest };
        let start = self.arena_bytes.checked_sub(self.schedule.scratch(size));
        let start = self.arena.address() + start.expect("the plan has room for the step") as u64;
        let header = Header::new(&self.schedule.program, extent.rows);
        let (workspace, workspace_bytes) =
            (start + header.bytes(size) as u64, workspace_bytes(&self.schedule, size));
        Frame {
            extent,
            header,
            start,
            workspace,
            workspace_bytes,
            values: workspace + workspace_bytes as u64,
        }
    }

    /// The bytes a second of uploads from `memory`, which is at least as long as the staging.
    fn time_uploads(&self, stream: &Stream, memory: *const u8) -> Result<f64, Error> {
        let len = self.staging.rooms.bytes.min(self.arena_bytes).min(TIMED_BYTES);
        let mut best = 0.0;
        for _ in 0..3 {
            let started = Instant::now();
            // SAFETY: both ends are long enough, nothing uses the arena yet, and the copies are waited for.
            (0..2).try_for_each(|_| unsafe { stream.upload(self.arena.address(), memory, len) })?;
            stream.synchronize()?;
            best = f64::max(best, 2.0 * len as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}

/// The most bytes in a timed upload.
const TIMED_BYTES: usize = 8 << 20;

/// Pages and blocks begin at multiples of 16 bytes, so that what is aligned in one is in all.
fn page_stride(schedule: &Schedule) -> usize {
    schedule.layout.page_bytes().next_multiple_of(16)
}

fn block_stride(schedule: &Schedule) -> usize {
    schedule.layout.block_bytes().next_multiple_of(16)
}

impl Cuda {
    /// Compiles the kernels and takes all the memory that it will use. Weights are loaded afterwards.
    pub fn new(
        gpu: Arc<Gpu>,
        schedule: Arc<Schedule>,
        allotment: Allotment,
        graphs: bool,
        host: Box<dyn HostExperts>,
    ) -> Result<Self, Error> {
        let Allotment { params, state, slots, scratch, largest } = allotment;
        let arena_bytes = slots * schedule.slot() + scratch.next_multiple_of(ALIGNMENT);
        let state_bytes = state.pages * page_stride(&schedule) + state.blocks * block_stride(&schedule);
        let model = Model {
            kernels: Kernels::load(&gpu, &schedule.program)?,
            constants: Buffer::new(&gpu, schedule.constants.bytes)?,
            state: Buffer::new(&gpu, state_bytes)?,
            pages: state.pages,
            arena: Buffer::new(&gpu, arena_bytes)?,
            arena_bytes,
            slot_bytes: schedule.slot(),
            staging: Staging::new(&gpu, Rooms::new(&schedule, largest))?,
            largest,
            schedule,
            gpu,
        };
        let (gpu, stream) = (&model.gpu, Stream::new(&model.gpu)?);
        let pageable = vec![1u8; model.staging.rooms.bytes.min(TIMED_BYTES)];
        let rates =
            [pageable.as_ptr(), model.staging.memory.pointer()].map(|it| model.time_uploads(&stream, it));
        let [pageable, pinned] = rates;
        let cuda = Self {
            frame: model.frame(Extent::default()),
            unsent: 0,
            stream,
            uploads: Uploads::new(gpu, slots)?,
            helper: Helper::new(gpu, host)?,
            graphs: graphs.then(Graphs::default),
            request: None,
            exposed: Event::new(gpu, false)?,
            arrived: Cell::new(false),
            unclaimed: VramSlot::all(slots),
            settled: vec![None; model.schedule.program.banks.len()],
            rates: [pageable?, pinned?],
            model,
        };
        let constants = &cuda.model.schedule.constants;
        cuda.write_constant(constants.grids, &grids())?;
        for (&offset, values) in constants.params.iter().zip(&params) {
            cuda.write_constant(offset, bytemuck::cast_slice(values))?;
        }
        Ok(cuda)
    }

    pub(crate) fn write_constant(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.model.schedule.constants.bytes);
        // SAFETY: the bytes fit, and the copy is waited for.
        unsafe {
            self.stream.upload(self.model.constants.address() + offset as u64, bytes.as_ptr(), bytes.len())
        }?;
        self.stream.synchronize()
    }

    /// Writes all of the header but the inputs, and returns its size.
    fn write_header(&self, batch: &Batch) -> usize {
        let (model, header, rows) = (&self.model, &self.frame.header, batch.rows());
        let tables: usize = batch.segments.iter().map(|segment| segment.pages.len()).sum();
        let offset = |offset| model.staging.rooms.exchange + offset;
        // SAFETY: nothing is queued between steps, and the header's parts lie apart.
        let (places, outputs, starts, pages) = unsafe {
            (
                model.staging.items::<Place>(offset(0), rows),
                model.staging.items::<u32>(offset(header.outputs), batch.outputs.len()),
                model.staging.items::<u32>(offset(header.starts), batch.segments.len()),
                model.staging.items::<u64>(offset(header.pages), tables),
            )
        };
        outputs.iter_mut().zip(&batch.outputs).for_each(|(out, &row)| *out = row as u32);
        let mut table = 0;
        for (segment, first_row) in batch.segments.iter().zip(starts) {
            *first_row = segment.rows.start as u32;
            let (start, end) = (segment.position as u32, (segment.position + segment.rows.len()) as u32);
            let own = self.frame.start + (header.pages + table * size_of::<u64>()) as u64;
            for (place, position) in places[segment.rows.clone()].iter_mut().zip(start..) {
                *place =
                    Place { block: model.block(segment.block), pages: own, position, start, end, unused: 0 };
            }
            pages[table..].iter_mut().zip(&segment.pages).for_each(|(out, &page)| *out = model.page(page));
            table += segment.pages.len();
        }
        header.pages + tables * size_of::<u64>()
    }

    /// Queues tasks, as a graph if the step has one.
    fn queue(&mut self, range: Range<usize>) -> Result<(), Error> {
        let (step, staging) = (self.model.step(&self.frame), &self.model.staging);
        let tasks = step.tasks();
        let launches = |task: usize| match tasks.tasks[task].work {
            Work::Request(bank) if self.settled[bank.0].is_none() => {
                let (layer, rooms) = (tasks.layers[bank.0], staging.rooms);
                let values =
                    [(layer.ids, staging.address(rooms.ids)), (layer.x, staging.address(rooms.exchange))];
                vec![step.expose(&values[..if self.frame.extent.decode { 2 } else { 1 }])]
            }
            Work::Experts(bank) if self.settled[bank.0].is_none() => panic!("the bank is not settled"),
            _ => step.launches(task),
        };
        if let Some(graphs) = self.graphs.as_mut().filter(|_| self.frame.extent.decode && !range.is_empty()) {
            match graphs.get(&self.model.gpu, self.frame.extent, tasks, range.clone(), launches) {
                // SAFETY: the graph is of this step's launches.
                Ok(graph) => return unsafe { self.stream.replay(graph) },
                Err(error) => log::warn!("cannot record a CUDA graph, so decode will be slower: {error}"),
            }
            self.graphs = None;
        }
        range.into_iter().try_for_each(|task| launch_all(&self.stream, launches(task)))
    }

    /// Graphs know which banks are settled.
    pub(crate) fn forget_graphs(&mut self) {
        self.graphs.iter_mut().for_each(|graphs| *graphs = Graphs::default());
    }

    /// The ids of the last request, once they have arrived.
    pub(crate) fn requested<T: Pod>(&self, bank: BankId) -> Result<&[T], Error> {
        assert_eq!(self.request, Some(bank));
        if !self.arrived.replace(true) {
            self.exposed.synchronize()?;
        }
        let (staging, used) = (&self.model.staging, self.model.schedule.program.banks[bank.0].used);
        // SAFETY: the work that writes them is done, and the next request needs `&mut self`.
        Ok(unsafe { staging.items(staging.rooms.ids, self.frame.extent.rows * used) })
    }

    fn logits_len(&self) -> usize {
        let program = &self.model.schedule.program;
        self.frame.extent.outputs * program.width(program.logits)
    }
}

pub fn launch_all(stream: &Stream, launches: Vec<Launch>) -> Result<(), Error> {
    // SAFETY: launches are made from the schedule, and reach only memory that outlives all queued work.
    launches.iter().enumerate().try_for_each(|(index, launch)| unsafe { stream.launch(launch, index > 0) })
}

impl Device for Cuda {
    fn begin(&mut self, batch: Batch) -> Result<(), Error> {
        let largest = self.model.largest;
        let extent @ Extent { rows, sequences, reach, .. } = Extent::new(&batch, largest.context);
        assert!(
            rows <= largest.rows && sequences <= largest.sequences && reach <= largest.context,
            "the step is larger than the plan allows"
        );
        if extent != self.frame.extent {
            self.frame = self.model.frame(extent);
        }
        self.unsent = self.write_header(&batch);
        Ok(())
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        let offset =
            self.frame.header.input(value).filter(|_| self.unsent > 0).expect("an input of a new step");
        let (staging, len) =
            (&self.model.staging, self.frame.extent.rows * self.model.schedule.program.width(value));
        // SAFETY: the header is not yet queued.
        unsafe { staging.items(staging.rooms.exchange + offset, len) }
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        let staging = &self.model.staging;
        // SAFETY: the offset is within the staging.
        let exchange = unsafe { staging.memory.pointer().add(staging.rooms.exchange) };
        // SAFETY: `begin` checked that the header fits at both ends.
        unsafe { self.stream.upload(self.frame.start, exchange, std::mem::take(&mut self.unsent)) }?;
        self.helper.join(&self.stream)?;
        let boundaries = &self.model.step(&self.frame).tasks().boundaries;
        self.queue(boundaries[&nodes.start]..boundaries[&nodes.end])?;
        self.uploads.tally();

        let program = &self.model.schedule.program;
        match program.nodes.get(nodes.end).map(|node| &node.op) {
            Some(&Op::Request(_, bank)) => {
                (self.request, self.arrived) = (Some(bank), Cell::new(false));
                self.helper.expect(self.frame.extent.decode);
                self.stream.record(&self.exposed)
            }
            Some(_) => Ok(()),
            None => {
                let (step, staging, len) =
                    (self.model.step(&self.frame), &self.model.staging, self.logits_len());
                // SAFETY: only the last step's inspection wrote the flag, and it has been waited for.
                unsafe { staging.items::<u32>(staging.rooms.flag, 1)[0] = 0 };
                launch_all(&self.stream, vec![step.inspect(len, staging.address(staging.rooms.flag))])?;
                // SAFETY: the exchange has room for the logits, and `read` waits for them.
                unsafe {
                    self.stream.download(exchange, step.address(program.logits), len * size_of::<f32>())
                }
            }
        }
    }

    fn run_experts(&mut self, node: usize, wave: Vec<Assignment>) -> Result<(), Error> {
        let bank = self.model.bank(node).expect("an `Experts` op");
        self.requested::<u32>(bank)?;
        self.helper.run(&self.model.step(&self.frame), &self.model.staging, bank, wave)
    }

    fn wait(&mut self) -> Result<(), Error> {
        let results = [self.helper.finish(), self.stream.synchronize(), self.uploads.finish()];
        results.into_iter().collect()
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        if value != self.model.schedule.program.logits {
            let asked = |bank: &BankId| self.model.step(&self.frame).tasks().layers[bank.0].ids == value;
            return self
                .requested(self.request.filter(asked).expect("only logits and a request's ids can be read"));
        }
        self.stream.synchronize()?;
        // SAFETY: the work that writes them is done, and no more can be queued during the borrow.
        Ok(unsafe { self.model.staging.items(self.model.staging.rooms.exchange, self.logits_len()) })
    }

    fn knows_logits_finite(&mut self) -> Result<bool, Error> {
        self.stream.synchronize()?;
        // SAFETY: the work that writes it is done.
        Ok(unsafe { self.model.staging.items::<u32>(self.model.staging.rooms.flag, 1)[0] == 0 })
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        assert!(from.0.max(to.0) < self.model.pages);
        let len = self.model.schedule.layout.page_bytes();
        // SAFETY: both pages are in the pool.
        unsafe { self.stream.copy(self.model.page(to), self.model.page(from), len) }
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        let (to, len) = (self.model.block(to), self.model.schedule.layout.block_bytes());
        // SAFETY: the engine's blocks are in the pool.
        unsafe {
            match from {
                Some(from) => self.stream.copy(to, self.model.block(from), len),
                None => self.stream.zero(to, len),
            }
        }
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        let from = self.model.state(part, offset, out.len());
        // SAFETY: the engine's pages and blocks are in the pool, and the copy is waited for.
        unsafe { self.stream.download(out.as_mut_ptr(), from, out.len()) }?;
        self.stream.synchronize()
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let to = self.model.state(part, offset, bytes.len());
        // SAFETY: as in `read_state`.
        unsafe { self.stream.upload(to, bytes.as_ptr(), bytes.len()) }?;
        self.stream.synchronize()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Queued work uses the memory and the leases.
        let _ = self.model.gpu.synchronize();
    }
}
