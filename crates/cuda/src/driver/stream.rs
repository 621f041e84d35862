//! Queues of work, and the events that order them.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use forebay_device::Error;

use super::api::{Handle, LaunchAttribute, LaunchConfig, NOT_READY};
use super::{Function, Gpu, Graph};

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;
/// `CUmemcpyAttributes` for a source that is read in the stream's order.
const IN_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];
/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
const PROGRAMMATIC: LaunchAttribute = LaunchAttribute { id: 6, padding: 0, value: [1, 0, 0, 0, 0, 0, 0, 0] };

/// One run of a kernel.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub function: Function,
    /// Blocks along x, y and z, none of which may be 0.
    pub grid: [u32; 3],
    /// In a block.
    pub threads: u32,
    /// Bytes of shared memory for a block.
    pub shared: u32,
    /// The kernel's one argument.
    pub params: Vec<u8>,
}

impl Launch {
    /// Lends the argument in the driver's `extra` form, the one that tells it the size.
    pub(super) fn with_argument<T>(&self, call: impl FnOnce(*mut *mut c_void) -> T) -> T {
        let mut size = self.params.len();
        let mut extra = [
            without_provenance_mut(BUFFER_POINTER),
            self.params.as_ptr().cast_mut().cast(),
            without_provenance_mut(BUFFER_SIZE),
            (&raw mut size).cast(),
            null_mut(),
        ];
        call(extra.as_mut_ptr())
    }
}

/// Work that takes effect in order, and that only events order against other streams.
pub struct Stream {
    gpu: Arc<Gpu>,
    pub(super) handle: Handle,
}

impl Stream {
    /// An empty one.
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self, Error> {
        let mut handle = Handle::NONE;
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu, cuStreamCreate(&mut handle, NON_BLOCKING)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Queues a kernel. If `early`, and the GPU can, it starts before the last has ended, and waits for that in
    /// `await_inputs`.
    ///
    /// # Safety
    /// Its module is alive, and so is all that it reads and writes, until it is done.
    pub unsafe fn launch(&self, launch: &Launch, early: bool) -> Result<(), Error> {
        let config = LaunchConfig {
            grid: launch.grid,
            block: [launch.threads, 1, 1],
            shared: launch.shared,
            stream: self.handle,
            attributes: &PROGRAMMATIC,
            attribute_count: (early && self.gpu.architecture() >= 90).into(),
        };
        // SAFETY: the caller's promise; the driver copies the argument before it returns.
        launch.with_argument(|extra| unsafe {
            call!(self.gpu, cuLaunchKernelEx(&config, launch.function.0, null_mut(), extra))
        })
    }

    /// Queues a graph.
    ///
    /// # Safety
    /// As for [`Stream::launch`], for each of its kernels. No other thread replays it during the call.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu, cuGraphLaunch(graph.handle, self.handle)) }
    }

    /// Queues a copy from the host. A source that is not page-locked has been read when this returns.
    ///
    /// # Safety
    /// Both ranges are valid, and the source is unchanged, for as long as the copy uses them.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<(), Error> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu, cuMemcpyHtoDAsync_v2(to, from, len, self.handle)) }
    }

    /// Queues copies from the host. If the driver can, those from page-locked memory go as one, which spares the link
    /// a pause between them.
    ///
    /// # Safety
    /// As for [`Stream::upload`]. No copy is empty, and their targets lie apart.
    pub unsafe fn upload_all(&self, copies: &[(u64, &[u8])], pinned: bool) -> Result<(), Error> {
        let Some(copy_batch) = self.gpu.enter()?.copy_batch.filter(|_| pinned) else {
            // SAFETY: the caller's promise.
            return copies
                .iter()
                .try_for_each(|&(to, from)| unsafe { self.upload(to, from.as_ptr(), from.len()) });
        };
        let (to, from, lens): (Vec<_>, Vec<_>, Vec<_>) =
            copies.iter().map(|&(to, from)| (to, from.as_ptr(), from.len())).collect();
        // SAFETY: the three lists are equally long, and the rest is the caller's promise.
        let status = unsafe {
            copy_batch(
                to.as_ptr(),
                from.as_ptr(),
                lens.as_ptr(),
                to.len(),
                &IN_ORDER,
                &0,
                1,
                &mut 0,
                self.handle,
            )
        };
        self.gpu.check("cuMemcpyBatchAsync", status)
    }

    /// Queues a copy to the host.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else uses the target, until the copy is done.
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<(), Error> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu, cuMemcpyDtoHAsync_v2(to, from, len, self.handle)) }
    }

    /// Queues a copy within the GPU.
    ///
    /// # Safety
    /// The ranges are apart, and valid until the copy is done.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Error> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu, cuMemcpyDtoDAsync_v2(to, from, len, self.handle)) }
    }

    /// Queues the zeroing of bytes.
    ///
    /// # Safety
    /// The range is valid until that is done.
    pub unsafe fn zero(&self, to: u64, len: usize) -> Result<(), Error> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.gpu, cuMemsetD8Async(to, 0, len, self.handle)) }
    }

    /// Makes an event stand for all that is queued so far.
    pub fn record(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu, cuEventRecord(event.handle, self.handle)) }
    }

    /// Holds later work back for what the event stands for now. Recording it again changes nothing here.
    pub fn wait(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        unsafe { call!(self.gpu, cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: the handle is alive.
        unsafe { call!(self.gpu, cuStreamSynchronize(self.handle)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this owns the handle. The driver finishes what is queued.
        let _ = unsafe { call!(self.gpu, cuStreamDestroy_v2(self.handle)) };
    }
}

/// A point in a stream. One that was never recorded counts as done.
pub struct Event {
    gpu: Arc<Gpu>,
    handle: Handle,
}

impl Event {
    /// Only a `timed` one serves [`Event::since`], and it costs more to record.
    pub fn new(gpu: &Arc<Gpu>, timed: bool) -> Result<Self, Error> {
        let mut handle = Handle::NONE;
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu, cuEventCreate(&mut handle, if timed { 0 } else { DISABLE_TIMING })) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Whether the stream has reached it.
    pub fn is_done(&self) -> Result<bool, Error> {
        // SAFETY: the handle is alive.
        match unsafe { (self.gpu.enter()?.cuEventQuery)(self.handle) } {
            NOT_READY => Ok(false),
            status => self.gpu.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Waits until the stream has reached it.
    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: the handle is alive.
        unsafe { call!(self.gpu, cuEventSynchronize(self.handle)) }
    }

    /// The time since another, or zero if that came later. Both are timed, recorded and done.
    pub fn since(&self, earlier: &Self) -> Result<Duration, Error> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and the pointer is to a local.
        unsafe { call!(self.gpu, cuEventElapsedTime(&mut milliseconds, earlier.handle, self.handle)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the handle. The driver keeps what queued work needs of it.
        let _ = unsafe { call!(self.gpu, cuEventDestroy_v2(self.handle)) };
    }
}
