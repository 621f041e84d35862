//! Submissions, numbered by a timeline semaphore.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ash::vk;
use forebay_device::Error;

use super::gpu::lock;
use super::{Commands, Gpu, Kind};

/// Waking a thread takes longer than many of a GPU's turns, so the host polls for this long first.
const SPIN: Duration = Duration::from_millis(5);

/// A GPU that finishes no submission in this time has hung. A software rasteriser gets an hour.
const PATIENCE: Duration = Duration::from_secs(60);

/// A submission. The default is one that has passed.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    timeline: vk::Semaphore,
    pub number: u64,
}

/// A command buffer that can be submitted again whenever its last submission has passed.
pub struct Recording(vk::CommandBuffer);

/// Work on one queue, each submission of which follows all before it.
pub struct Lane {
    gpu: Arc<Gpu>,
    queue: usize,
    pool: vk::CommandPool,
    last: Mark,
    passed: u64,
    /// Command buffers, the oldest first, each with the submission after which it can be reused.
    used: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Lane {
    /// `copies` asks for the transfer queue, if there is one.
    pub fn new(gpu: &Arc<Gpu>, copies: bool) -> Result<Self, Error> {
        let (queue, pool) = (usize::from(copies && gpu.adapter.transfer_queue), vk::CommandPool::null());
        let mut lane =
            Self { gpu: gpu.clone(), queue, pool, last: Mark::default(), passed: 0, used: VecDeque::new() };
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(gpu.adapter.families[queue]);
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let timeline = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has this family, and timeline semaphores.
        unsafe {
            lane.pool = gpu.check("making a queue", gpu.raw.create_command_pool(&pool, None))?;
            lane.last.timeline = gpu.check("making a queue", gpu.raw.create_semaphore(&timeline, None))?;
        }
        Ok(lane)
    }

    pub fn last(&self) -> Mark {
        self.last
    }

    pub fn has_passed(&mut self, number: u64) -> Result<bool, Error> {
        if number > self.passed {
            // SAFETY: the semaphore is a timeline.
            let value = unsafe { self.gpu.raw.get_semaphore_counter_value(self.last.timeline) };
            // Some drivers report a lost device only by signalling the largest value.
            let value = value.and_then(|it| {
                if it > self.last.number { Err(vk::Result::ERROR_DEVICE_LOST) } else { Ok(it) }
            });
            self.passed = self.gpu.check("running", value)?;
        }
        Ok(number <= self.passed)
    }

    pub fn wait(&mut self, number: u64) -> Result<(), Error> {
        let (started, software) = (Instant::now(), self.gpu.adapter.kind == Kind::Software);
        let patience = if software { 60 * PATIENCE } else { PATIENCE };
        while !self.has_passed(number)? {
            if !software && started.elapsed() < SPIN {
                std::hint::spin_loop();
                continue;
            }
            let (timelines, next) = ([self.last.timeline], [self.passed + 1]);
            let info = vk::SemaphoreWaitInfo::default().semaphores(&timelines).values(&next);
            let nanoseconds = if self.gpu.stuck.load(Relaxed) { 0 } else { patience.as_nanos() as u64 };
            // SAFETY: as above.
            let waited = unsafe { self.gpu.raw.wait_semaphores(&info, nanoseconds) };
            if waited == Err(vk::Result::TIMEOUT) {
                self.gpu.stuck.store(true, Relaxed);
                return Err(self.gpu.fault(format!("it has finished nothing for {} s", patience.as_secs())));
            }
            self.gpu.check("running", waited)?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(), Error> {
        self.wait(self.last.number)
    }

    /// # Safety
    /// The ranges and addresses of the commands must be valid until their last submission has passed.
    pub unsafe fn record(
        &mut self,
        record: impl FnOnce(&Commands) -> Result<(), Error>,
    ) -> Result<Recording, Error> {
        let reusable =
            self.used.front().map(|it| it.0).map_or(Ok(false), |number| self.has_passed(number))?;
        let (gpu, doing) = (&*self.gpu, "recording commands");
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
        // SAFETY: the pool is this lane's, and the buffer is not pending.
        unsafe {
            let raw = match self.used.pop_front_if(|_| reusable) {
                Some((_, raw)) => raw,
                None => gpu.check(doing, gpu.raw.allocate_command_buffers(&info))?[0],
            };
            gpu.check(doing, gpu.raw.begin_command_buffer(raw, &vk::CommandBufferBeginInfo::default()))?;
            let commands = Commands { gpu, raw };
            commands.after_all();
            let recorded = record(&commands).and(gpu.check(doing, gpu.raw.end_command_buffer(raw)));
            recorded.map(|()| Recording(raw)).inspect_err(|_| self.used.push_front((0, raw)))
        }
    }

    /// Queues a recording of this lane, to start after another lane's mark.
    pub fn replay(&mut self, recording: &Recording, after: Mark) -> Result<Mark, Error> {
        let (gpu, waits, next) = (&*self.gpu, usize::from(after.number > 0), self.last.number + 1);
        let (awaited, awaited_values, stages) =
            ([after.timeline], [after.number], [vk::PipelineStageFlags::ALL_COMMANDS]);
        let (buffers, signalled, values) = ([recording.0], [self.last.timeline], [next]);
        let mut timelines = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&awaited_values[..waits])
            .signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&awaited[..waits])
            .wait_dst_stage_mask(&stages[..waits])
            .command_buffers(&buffers)
            .signal_semaphores(&signalled)
            .push_next(&mut timelines);
        let alive = gpu.submissions_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let submitted = match alive && !gpu.stuck.load(Relaxed) {
            // SAFETY: the queue is locked, and a mark exists only once its signal is queued.
            true => unsafe {
                gpu.raw.queue_submit(*lock(&gpu.queues[self.queue]), &[info], vk::Fence::null())
            },
            false => Err(vk::Result::ERROR_DEVICE_LOST),
        };
        gpu.check("taking work", submitted)?;
        self.last.number = next;
        Ok(self.last)
    }

    pub fn recycle(&mut self, recording: Recording) {
        self.used.push_back((self.last.number, recording.0));
    }

    /// Records and queues commands that run once.
    ///
    /// # Safety
    /// As for [`Self::record`].
    pub unsafe fn submit(
        &mut self,
        after: Mark,
        record: impl FnOnce(&Commands) -> Result<(), Error>,
    ) -> Result<Mark, Error> {
        // SAFETY: the caller's promise.
        let recording = unsafe { self.record(record) }?;
        let mark = self.replay(&recording, after);
        self.recycle(recording);
        mark
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // A lost device counts as finished.
        let _ = self.finish();
        // SAFETY: none of its work is left.
        self.gpu.destroy(|device| unsafe {
            device.destroy_command_pool(self.pool, None);
            device.destroy_semaphore(self.last.timeline, None);
        });
    }
}

/// Adds up intervals on the device's clock, each from one stamp to the next.
pub struct Stopwatch {
    gpu: Arc<Gpu>,
    pool: vk::QueryPool,
    stamps: u32,
}

impl Stopwatch {
    const MOST_STAMPS: u32 = 8192;

    pub fn new(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(Self::MOST_STAMPS);
        // SAFETY: the device is alive.
        let pool = gpu.check("making a clock", unsafe { gpu.raw.create_query_pool(&info, None) })?;
        Ok(Self { gpu: gpu.clone(), pool, stamps: 0 })
    }

    /// Whether it can take another interval.
    pub fn has_room(&self) -> bool {
        self.gpu.adapter.timestamp_bits > 0 && self.stamps + 2 <= Self::MOST_STAMPS
    }

    pub fn stamp(&mut self, commands: &Commands) {
        let (device, end) = (&self.gpu.raw, vk::PipelineStageFlags::BOTTOM_OF_PIPE);
        // SAFETY: `has_room` was asked, and the query is not in use.
        unsafe {
            device.cmd_reset_query_pool(commands.raw, self.pool, self.stamps, 1);
            device.cmd_write_timestamp(commands.raw, end, self.pool, self.stamps);
        }
        self.stamps += 1;
    }

    /// Takes the intervals so far, whose work must have passed. If some was never queued, they are lost.
    pub fn take(&mut self) -> Duration {
        let mut stamps = vec![0u64; std::mem::take(&mut self.stamps) as usize];
        let flags = vk::QueryResultFlags::TYPE_64;
        let read = |stamps: &mut [u64]| {
            // SAFETY: the pool has this many, and the call does not wait.
            unsafe { self.gpu.raw.get_query_pool_results(self.pool, 0, stamps, flags) }
        };
        if stamps.is_empty() || read(&mut stamps).is_err() {
            return Duration::ZERO;
        }
        let ticks: f64 = stamps.chunks_exact(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64).sum();
        Duration::from_nanos((ticks * f64::from(self.gpu.adapter.limits.timestamp_period)) as u64)
    }

    /// Drops the intervals so far.
    pub fn clear(&mut self) {
        self.stamps = 0;
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for the work that uses it.
        self.gpu.destroy(|device| unsafe { device.destroy_query_pool(self.pool, None) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{Arena, Trial};

    /// The other tests rely on the layers' silence.
    #[test]
    #[ignore = "needs Vulkan and its validation layers"]
    fn vulkan_a_missing_barrier_is_noticed() {
        let gpu = Gpu::open_for(0, Trial { validate: true, ..Trial::default() }).unwrap();
        let arena = Arena::new(&gpu, [64, 64]).unwrap();
        let mut lane = Lane::new(&gpu, false).unwrap();
        for ordered in [true, false] {
            let commands = |commands: &Commands| {
                commands.zero(arena.pieces[0], 64);
                if ordered {
                    commands.after_all();
                }
                commands.copy(arena.pieces[0], arena.pieces[1], 64);
                Ok(())
            };
            // SAFETY: the arena outlives the lane.
            unsafe { lane.submit(Mark::default(), commands) }.unwrap();
            let complaints = Gpu::complaints().concat();
            assert_eq!(complaints.contains("READ_AFTER_WRITE"), !ordered, "{complaints}");
        }
    }
}
