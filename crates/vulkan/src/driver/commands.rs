//! What can be put in a command buffer.

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use bytemuck::Pod;
use forebay_device::Error;

use super::{Gpu, Spot};
use crate::kernels::Kernel;

/// The push constants that every device allows.
pub const PUSHED_BYTES: usize = 128;

/// The most that one command can carry.
const INLINE_BYTES: usize = 65_536;

/// A kernel, its workgroups and its push constants.
#[derive(Clone)]
pub struct Launch {
    kernel: Kernel,
    grid: [usize; 3],
    /// Where along its first side the grid begins.
    first: usize,
    params: Vec<u8>,
    /// Its multiply-adds, if they can be many.
    pub work: usize,
}

impl Launch {
    /// The params follow the eight bytes of the grid's origin.
    pub fn new<T: Pod>(kernel: Kernel, grid: [usize; 3], params: &T) -> Self {
        const { assert!(8 + size_of::<T>() <= PUSHED_BYTES) };
        Self { kernel, grid, first: 0, params: bytemuck::bytes_of(params).to_vec(), work: 0 }
    }

    /// With [`Launch::work`].
    pub fn doing(self, work: usize) -> Self {
        Self { work, ..self }
    }

    pub fn compiles(&self, gpu: &Gpu) -> bool {
        gpu.pipeline(&self.kernel).is_ok()
    }

    /// Cuts the grid's first side, so that no part has much more than this work.
    pub fn parts(self, most_work: usize) -> Vec<Self> {
        if self.work <= most_work {
            return vec![self];
        }
        let [all, y, z] = self.grid;
        let each = all.div_ceil(self.work.div_ceil(most_work));
        let part = |first| {
            let x = each.min(all - first);
            Self { grid: [x, y, z], first, work: self.work / all * x, ..self.clone() }
        };
        (0..all).step_by(each).map(part).collect()
    }
}

/// A command buffer that is being recorded. Its commands may overlap unless a barrier parts them.
///
/// Whoever is handed one by a [`Lane`](super::Lane) has promised that all ranges and addresses are valid.
pub struct Commands<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) raw: vk::CommandBuffer,
}

impl Commands<'_> {
    fn order(&self, (from, written): (Stage, Access), (to, used): (Stage, Access)) {
        let barrier = vk::MemoryBarrier::default().src_access_mask(written).dst_access_mask(used);
        // SAFETY: the buffer is being recorded.
        unsafe {
            self.gpu.raw.cmd_pipeline_barrier(self.raw, from, to, Default::default(), &[barrier], &[], &[])
        };
    }

    /// Later dispatches follow earlier ones.
    pub fn after_dispatches(&self) {
        let (stage, written) = (Stage::COMPUTE_SHADER, Access::SHADER_WRITE);
        self.order((stage, written), (stage, written | Access::SHADER_READ));
    }

    /// All later commands follow all earlier ones of the queue.
    pub fn after_all(&self) {
        let (stage, written) = (Stage::ALL_COMMANDS, Access::MEMORY_WRITE);
        self.order((stage, written), (stage, written | Access::MEMORY_READ));
    }

    pub fn copy(&self, from: Spot, to: Spot, bytes: usize) {
        if bytes > 0 {
            let region =
                vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes as u64 };
            // SAFETY: see the type.
            unsafe { self.gpu.raw.cmd_copy_buffer(self.raw, from.buffer, to.buffer, &[region]) };
        }
    }

    /// A copy that the host can read, as it can all earlier writes.
    pub fn download(&self, from: Spot, to: Spot, bytes: usize) {
        self.copy(from, to, bytes);
        self.show_host();
    }

    /// The host can read what earlier commands wrote, once the submission has passed.
    pub fn show_host(&self) {
        self.order((Stage::ALL_COMMANDS, Access::MEMORY_WRITE), (Stage::HOST, Access::HOST_READ));
    }

    /// Of whole words.
    pub fn zero(&self, to: Spot, bytes: usize) {
        if bytes > 0 {
            // SAFETY: see the type.
            unsafe { self.gpu.raw.cmd_fill_buffer(self.raw, to.buffer, to.offset, bytes as u64, 0) };
        }
    }

    /// Carries whole words in the command buffer itself.
    pub fn write<T: Pod>(&self, to: Spot, items: &[T]) {
        let pieces = bytemuck::cast_slice::<_, u8>(items).chunks(INLINE_BYTES);
        for (piece, offset) in pieces.zip((to.offset..).step_by(INLINE_BYTES)) {
            // SAFETY: see the type.
            unsafe { self.gpu.raw.cmd_update_buffer(self.raw, to.buffer, offset, piece) };
        }
    }

    /// A grid that is wider or taller than the device allows takes several dispatches.
    pub fn launch(&self, Launch { kernel, grid, first, params, .. }: &Launch) -> Result<(), Error> {
        let (device, pipeline) = (&self.gpu.raw, self.gpu.pipeline(kernel)?);
        let most = self.gpu.adapter.limits.max_compute_work_group_count.map(|most| most as usize);
        if grid[2] > most[2] {
            return Err(self.gpu.fault(format!("an op has {} parts, but it allows {}", grid[2], most[2])));
        }
        // SAFETY: the buffer is being recorded, and the pipeline lives as long as the device.
        unsafe { device.cmd_bind_pipeline(self.raw, vk::PipelineBindPoint::COMPUTE, pipeline) };
        let mut pushed = [0; PUSHED_BYTES];
        pushed[8..][..params.len()].copy_from_slice(params);
        for y in (0..grid[1]).step_by(most[1]) {
            for x in (0..grid[0]).step_by(most[0]) {
                pushed[..8].copy_from_slice(bytemuck::bytes_of(&[(first + x) as u32, y as u32]));
                let [x, y, z] =
                    [most[0].min(grid[0] - x), most[1].min(grid[1] - y), grid[2]].map(|it| it as u32);
                // SAFETY: see the type.
                unsafe {
                    device.cmd_push_constants(
                        self.raw,
                        self.gpu.layout,
                        vk::ShaderStageFlags::COMPUTE,
                        0,
                        &pushed,
                    );
                    device.cmd_dispatch(self.raw, x, y, z);
                }
            }
        }
        Ok(())
    }

    /// Each follows the one before.
    pub fn launch_in_turn(&self, launches: &[Launch]) -> Result<(), Error> {
        launches.iter().enumerate().try_for_each(|(index, launch)| {
            if index > 0 {
                self.after_dispatches();
            }
            self.launch(launch)
        })
    }
}
