//! The course of a step.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use forebay_device::{
    Allotment, Assignment, Batch, BlockId, Device, Error, Footprint, PageId, StatePart, VramLease, VramSlot,
};
use forebay_program::{BankId, PAGE, Value};

use crate::driver::{Commands, Gpu, Lane, Launch, Mapped, Mark, Spot};
use crate::kernels::codebooks;
use crate::launch::Sorted;
use crate::model::Model;
use crate::params::{Place, WORD};
use crate::recordings::Recordings;
use crate::schedule::{Extent, Rooms, Schedule, Work};
use crate::uploads::{Uploads, copies};

/// A step that is not replayed is submitted in pieces of up to this many levels, so that the device starts sooner.
const LEVELS_SUBMITTED: usize = 16;

/// Cuts levels of so much work into at least one submission.
fn submissions(work: impl ExactSizeIterator<Item = usize>, most_work: usize) -> Vec<Range<usize>> {
    let (mut pieces, mut start, mut sum, end) = (Vec::new(), 0, 0, work.len());
    for (index, work) in work.enumerate() {
        if index > start && (index - start == LEVELS_SUBMITTED || sum + work > most_work) {
            pieces.push(start..index);
            (start, sum) = (index, 0);
        }
        sum += work;
    }
    pieces.push(start..end);
    pieces
}

/// A request whose ids are on their way to the host.
pub struct Request {
    pub bank: BankId,
    exposed: u64,
    pub sorted: Option<Sorted>,
}

/// One Vulkan device that runs one program. It computes every expert itself, so the CPU's share must be 0.
pub struct Vulkan {
    /// The lanes come before the memory, since dropping them waits for their work.
    pub(crate) compute: Lane,
    pub(crate) uploads: Uploads,
    pub(crate) model: Model,
    staging: Mapped,
    rooms: Rooms,
    pub(crate) extent: Extent,
    /// Whether the step's header is yet to be queued.
    fresh: bool,
    /// The last work that uses the staging.
    staged: u64,
    /// Absent if every step is recorded anew.
    recordings: Option<Recordings>,
    pub(crate) request: Option<Request>,
    pub(crate) unclaimed: Vec<VramSlot>,
    /// For each bank, its slots if it is settled.
    pub(crate) settled: Vec<Option<Vec<VramLease>>>,
    /// Bytes a second, from other and from imported RAM.
    pub(crate) rates: [f64; 2],
}

impl Vulkan {
    /// Takes all the memory that it will use. Weights are loaded afterwards. With `replay`, the commands of decode
    /// steps are kept.
    pub fn new(
        gpu: Arc<Gpu>,
        schedule: Arc<Schedule>,
        allotment: Allotment,
        replay: bool,
    ) -> Result<Self, Error> {
        let rooms = schedule.rooms(allotment.largest);
        let mut device = Self {
            model: Model::new(gpu.clone(), schedule.clone(), &allotment)?,
            compute: Lane::new(&gpu, false)?,
            uploads: Uploads::new(&gpu, allotment.slots, schedule.piece_bytes())?,
            staging: Mapped::new(&gpu, rooms.bytes)?,
            rooms,
            extent: Extent::default(),
            fresh: false,
            staged: 0,
            recordings: replay.then(Recordings::default),
            request: None,
            unclaimed: VramSlot::all(allotment.slots),
            settled: vec![None; schedule.program.banks.len()],
            rates: [1.0; 2],
        };
        if allotment.slots > 0 {
            // SAFETY: the slot is empty.
            device.rates = unsafe { device.uploads.rates(device.model.slot(0), schedule.slot()) }?;
        }
        let (offsets, mut constants) = (&schedule.constants, vec![0; schedule.constants.bytes]);
        let mut put = |offset: usize, bytes: &[u8]| constants[offset..][..bytes.len()].copy_from_slice(bytes);
        put(0, &codebooks());
        offsets.params.iter().zip(&allotment.params).for_each(|(&at, it)| put(at, bytemuck::cast_slice(it)));
        for (decode, offsets) in [false, true].into_iter().zip(&offsets.tasks) {
            offsets.iter().zip(schedule.describer(decode).all()).for_each(|(&at, task)| put(at, &task));
        }
        // SAFETY: the constants have this size.
        unsafe { device.write(&constants, device.model.constants()) }?;
        Ok(device)
    }

    /// Copies bytes after all that is queued, and waits.
    ///
    /// # Safety
    /// `to` has room for them.
    pub(crate) unsafe fn write(&mut self, bytes: &[u8], to: Spot) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.uploads.send(bytes, to, self.compute.last()) }?;
        self.wait()
    }

    /// Writes the page tables and the places.
    fn write_header(&mut self, batch: &Batch) {
        let (model, pitch) = (&self.model, self.extent.reach.div_ceil(PAGE));
        // SAFETY: `begin` has waited for the staging.
        let tables = unsafe { self.staging.items::<u64>(0, batch.segments.len() * pitch) };
        for (table, segment) in tables.chunks_mut(pitch).zip(&batch.segments) {
            table.iter_mut().zip(&segment.pages).for_each(|(out, &page)| *out = model.page(page).address);
        }
        // SAFETY: as above.
        let places =
            unsafe { self.staging.items::<Place>(model.step(self.extent).table_bytes(), batch.rows()) };
        for (index, segment) in batch.segments.iter().enumerate() {
            let (start, end) = (segment.position as u32, (segment.position + segment.rows.len()) as u32);
            let (block, pages) =
                (model.block(segment.block), model.scratch() + index * pitch * size_of::<u64>());
            for (place, position) in places[segment.rows.clone()].iter_mut().zip(start..) {
                *place = Place { block: block.address, pages: pages.address, position, start, end, ..*place };
            }
            places[index].first_row = segment.rows.start as u32;
        }
        places.iter_mut().zip(&batch.outputs).for_each(|(place, &row)| place.picked = row as u32);
    }

    /// Waits for the ids of the last request.
    pub(crate) fn ids(&mut self) -> Result<&[u32], Error> {
        let Request { bank, exposed, .. } = *self.request.as_ref().expect("a request was run");
        self.compute.wait(exposed)?;
        let step = self.model.step(self.extent);
        // SAFETY: their copy has passed, and no more can be queued during the borrow.
        Ok(unsafe { self.staging.items(self.rooms.ids, step.len(step.tasks.layers[bank.0].ids)) })
    }
}

/// Some levels, with a copy from the host before them and one to it afterwards.
fn record(
    commands: &Commands,
    upload: Option<(Spot, Spot, usize)>,
    levels: &[Vec<Launch>],
    download: Option<(Spot, Spot, usize)>,
) -> Result<(), Error> {
    if let Some((from, to, bytes)) = upload {
        commands.copy(from, to, bytes);
        commands.after_all();
    }
    for (index, level) in levels.iter().enumerate() {
        if index > 0 {
            commands.after_dispatches();
        }
        level.iter().try_for_each(|launch| commands.launch(launch))?;
    }
    if let Some((from, to, bytes)) = download {
        commands.after_all();
        commands.download(from, to, bytes);
    }
    Ok(())
}

impl Device for Vulkan {
    fn begin(&mut self, batch: Batch) -> Result<(), Error> {
        let extent = Extent::new(&batch, self.model.largest.context);
        assert!(
            extent == self.extent || self.model.allows(extent),
            "the step is larger than the plan allows"
        );
        self.compute.wait(self.staged)?;
        (self.extent, self.fresh, self.request) = (extent, true, None);
        self.write_header(&batch);
        // SAFETY: the last step has been waited for.
        unsafe { self.staging.items::<u32>(self.rooms.flag, 1)[0] = 0 };
        Ok(())
    }

    fn input(&mut self, value: Value) -> &mut [f32] {
        let step = self.model.step(self.extent);
        assert!(self.fresh && step.offset(value) < step.header_bytes(), "an input of a new step");
        // SAFETY: the header is not yet queued.
        unsafe { self.staging.items(step.table_bytes() + step.offset(value), step.len(value)) }
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<(), Error> {
        let (step, staging, program) =
            (self.model.step(self.extent), self.staging.spot(), &self.model.schedule.program);
        let (tasks, requested) = (
            step.tasks.boundaries[&nodes.start]..step.tasks.boundaries[&nodes.end],
            self.model.requested(nodes.end),
        );
        let header = (staging, self.model.scratch(), step.table_bytes() + step.header_bytes());
        let upload = std::mem::take(&mut self.fresh).then_some(header);
        let shown = match requested {
            Some(bank) => Some((step.tasks.layers[bank.0].ids, staging + self.rooms.ids)),
            None => (nodes.end == program.nodes.len()).then_some((program.logits, staging)),
        };
        let download = shown.map(|(value, to)| (step.spot(value), to, step.len(value) * WORD));
        if tasks.is_empty() && upload.is_none() && download.is_none() {
            return Ok(());
        }
        let levels = || {
            let waits = |work: &Work| matches!(*work, Work::Experts(bank) if self.settled[bank.0].is_none());
            assert!(
                !step.tasks.tasks[tasks.clone()].iter().any(|task| waits(&task.work)),
                "a bank is not settled"
            );
            let mut levels = step.levels(tasks.clone());
            if nodes.end == program.nodes.len() && step.len(program.logits) > 0 {
                levels.push(vec![step.inspect(staging + self.rooms.flag)]);
            }
            levels
        };

        if let Some(recordings) = self.recordings.as_mut().filter(|_| step.extent.decode) {
            let recording = match recordings.of(step.extent, &mut self.compute).entry(nodes.clone()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let all = |commands: &Commands| record(commands, upload, &levels(), download);
                    // SAFETY: `begin` checked that the step fits the memory, which outlives the lane.
                    new.insert(unsafe { self.compute.record(all) }?)
                }
            };
            self.staged = self.compute.replay(recording, Mark::default())?.number;
        } else {
            let levels = levels();
            let work = levels.iter().map(|level| level.iter().map(|launch| launch.work).sum());
            for Range { start, end } in submissions(work, self.model.gpu.adapter.most_work) {
                let (upload, download) =
                    (upload.filter(|_| start == 0), download.filter(|_| end == levels.len()));
                let piece = |commands: &Commands| record(commands, upload, &levels[start..end], download);
                // SAFETY: as above.
                self.staged = unsafe { self.compute.submit(Mark::default(), piece) }?.number;
            }
        }
        if let Some(bank) = requested {
            self.request = Some(Request { bank, exposed: self.staged, sorted: None });
        }
        Ok(())
    }

    fn run_experts(&mut self, _: usize, _: Vec<Assignment>) -> Result<(), Error> {
        Err(self.model.gpu.fault("the CPU cannot take its experts, since their bits would differ".into()))
    }

    fn wait(&mut self) -> Result<(), Error> {
        self.compute.finish().and(self.uploads.finish())
    }

    fn read(&mut self, value: Value) -> Result<&[f32], Error> {
        let step = self.model.step(self.extent);
        if value != step.schedule.program.logits {
            let ids = self.request.as_ref().map(|request| step.tasks.layers[request.bank.0].ids);
            assert!(ids == Some(value), "only logits and a request's ids can be read");
            return self.ids().map(bytemuck::cast_slice);
        }
        self.compute.wait(self.staged)?;
        // SAFETY: their copy has passed, and no more can be queued during the borrow.
        Ok(unsafe { self.staging.items(0, step.len(value)) })
    }

    fn knows_logits_finite(&mut self) -> Result<bool, Error> {
        self.compute.wait(self.staged)?;
        // SAFETY: the work that writes it has passed.
        Ok(unsafe { self.staging.items::<u32>(self.rooms.flag, 1)[0] == 0 })
    }

    fn release_scratch(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<(), Error> {
        let copy = [(self.model.page(from), self.model.page(to), self.model.schedule.layout.page_bytes())];
        // SAFETY: both are whole pages.
        unsafe { self.compute.submit(Mark::default(), copies(&copy)) }.map(drop)
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Result<(), Error> {
        let (model, bytes) = (&self.model, self.model.schedule.layout.block_bytes());
        let set = |commands: &Commands| {
            match from {
                Some(from) => commands.copy(model.block(from), model.block(to), bytes),
                None => commands.zero(model.block(to), bytes),
            }
            Ok(())
        };
        // SAFETY: both are whole blocks.
        unsafe { self.compute.submit(Mark::default(), set) }.map(drop)
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        // SAFETY: `state` checks the range.
        unsafe { self.uploads.receive(self.model.state(part, offset, out.len()), out, self.compute.last()) }
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: `state` checks the range.
        unsafe { self.write(bytes, self.model.state(part, offset, bytes.len())) }
    }
}

impl Drop for Vulkan {
    fn drop(&mut self) {
        // Each lane's work may wait on the other's semaphore.
        let _ = self.wait();
    }
}

#[test]
fn a_submission_ends_before_too_much_work_or_too_many_levels() {
    assert_eq!(submissions([].into_iter(), 10), Vec::from_iter(std::iter::once(0..0)));
    assert_eq!(submissions([11, 4, 6, 1, 30].into_iter(), 10), [0..1, 1..3, 3..4, 4..5]);
    assert_eq!(submissions([0; 17].into_iter(), 10), [0..16, 16..17]);
}
