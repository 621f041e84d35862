//! An open device, and the pipelines that have been compiled for it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use ash::vk;
use forebay_device::Error;

use super::instance::{Instance, Unavailable, complaints};
use super::{Adapter, Kind, Lane, Mark, PUSHED_BYTES};
use crate::kernels::{Kernel, Shader};

/// Departures from how a device is normally used, by which tests reach every path on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trial {
    /// Run under the validation layers. See [`Gpu::complaints`].
    pub validate: bool,
    /// Use no subgroups, dot products, matrices, imported memory or transfer queue.
    pub plain: bool,
    /// Tile as for a GPU, even on a software rasteriser.
    pub large_tiles: bool,
    /// A lower limit on the bytes of an allocation.
    pub most_allocated: Option<usize>,
    /// A lower limit on the workgroups along each side of a dispatch.
    pub most_groups: Option<u32>,
    /// Another limit on the multiply-adds in a submission.
    pub most_work: Option<usize>,
}

#[derive(Default)]
struct Compiled {
    modules: HashMap<Shader, vk::ShaderModule>,
    pipelines: HashMap<Kernel, vk::Pipeline>,
}

/// One Vulkan device.
pub struct Gpu {
    pub(crate) adapter: Adapter,
    /// A software rasteriser compiles large tiles slowly, and gains nothing from them.
    pub(crate) large_tiles: bool,
    /// Set once they have been tried.
    pub(crate) matrices_are_sound: OnceLock<bool>,
    pub(super) raw: ash::Device,
    pub(super) importer: ash::ext::external_memory_host::Device,
    pub(super) layout: vk::PipelineLayout,
    /// For compute, and then for copies if that is another.
    pub(super) queues: Vec<Mutex<vk::Queue>>,
    compiled: Mutex<Compiled>,
    /// By their first address: the length and the buffer of each imported piece of RAM.
    pub(super) imports: Mutex<BTreeMap<usize, (usize, vk::Buffer)>>,
    pub(super) submissions_left: AtomicUsize,
    /// Whether work never finished. It may still use anything, so nothing is destroyed.
    pub(super) stuck: AtomicBool,
    pub(super) instance: &'static Instance,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn create_device(
    instance: &ash::Instance,
    adapter: &Adapter,
    families: &[u32],
) -> Result<ash::Device, vk::Result> {
    let queue =
        |&family| vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
    let queues: Vec<_> = families.iter().map(queue).collect();
    let cooperative = adapter.matrices.is_some();
    let extensions = [
        (adapter.host_import, ash::ext::external_memory_host::NAME),
        (cooperative, ash::khr::cooperative_matrix::NAME),
    ];
    let extensions: Vec<_> = extensions.iter().filter(|it| it.0).map(|it| it.1.as_ptr()).collect();
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
    let v10 = vk::PhysicalDeviceFeatures::default().shader_int64(true);
    let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
        .storage_buffer8_bit_access(true)
        .shader_int8(cooperative)
        .buffer_device_address(true)
        .timeline_semaphore(true)
        .vulkan_memory_model(true);
    let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
        .compute_full_subgroups(true)
        .subgroup_size_control(true)
        .shader_integer_dot_product(true)
        .maintenance4(true);
    let info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions)
        .enabled_features(&v10)
        .push_next(&mut v11)
        .push_next(&mut v12)
        .push_next(&mut v13);
    let info = if cooperative { info.push_next(&mut matrices) } else { info };
    // SAFETY: the adapter is the instance's, and has these features.
    unsafe { instance.create_device(adapter.raw, &info, None) }
}

impl Gpu {
    /// Opens the device with this ordinal among the [`adapters`](super::adapters).
    pub fn open(ordinal: usize) -> Result<Arc<Self>, Unavailable> {
        Self::open_for(ordinal, Trial::default())
    }

    /// For tests.
    pub fn open_for(ordinal: usize, trial: Trial) -> Result<Arc<Self>, Unavailable> {
        let instance = Instance::get(trial.validate)?;
        let all = Adapter::all(instance)?;
        let mut adapter = all.get(ordinal).ok_or(Unavailable::NoSuchDevice(all.len()))?.clone();
        if !adapter.missing.is_empty() {
            return Err(Unavailable::Lacks { model: adapter.model, missing: adapter.missing });
        }
        if trial.plain {
            [adapter.shuffles, adapter.integer_dot, adapter.host_import, adapter.transfer_queue] = [false; 4];
            (adapter.families[1], adapter.matrices) = (adapter.families[0], None);
        }
        adapter.most_allocated = adapter.most_allocated.min(trial.most_allocated.unwrap_or(usize::MAX));
        adapter.most_work = trial.most_work.unwrap_or(adapter.most_work);
        let groups = &mut adapter.limits.max_compute_work_group_count;
        *groups = groups.map(|most| most.min(trial.most_groups.unwrap_or(most)));

        let families = &adapter.families[..1 + usize::from(adapter.transfer_queue)];
        let refused = |result| Unavailable::Refused("opening the device", result);
        let raw = create_device(&instance.raw, &adapter, families).map_err(refused)?;
        // SAFETY: the device was created with a queue of each family.
        let queues =
            families.iter().map(|&family| Mutex::new(unsafe { raw.get_device_queue(family, 0) })).collect();
        let mut gpu = Self {
            large_tiles: trial.large_tiles || adapter.kind != Kind::Software,
            matrices_are_sound: OnceLock::new(),
            importer: ash::ext::external_memory_host::Device::new(&instance.raw, &raw),
            layout: vk::PipelineLayout::null(),
            queues,
            compiled: Mutex::default(),
            imports: Mutex::default(),
            submissions_left: AtomicUsize::new(usize::MAX),
            stuck: AtomicBool::new(false),
            instance,
            adapter,
            raw,
        };
        let range = vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE);
        let ranges = [range.size(PUSHED_BYTES as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        // SAFETY: every device allows this many bytes.
        gpu.layout = unsafe { gpu.raw.create_pipeline_layout(&info, None) }.map_err(refused)?;
        Ok(Arc::new(gpu))
    }

    /// Checks what a driver that starts may still refuse: to compile the largest shader, and to take work.
    pub fn try_out(self: &Arc<Self>) -> Result<(), Error> {
        self.pipeline(&Shader::Rows.with(&[if self.large_tiles { 4 } else { 1 }]))?;
        let mut lane = Lane::new(self, false)?;
        // SAFETY: there are no commands.
        unsafe { lane.submit(Mark::default(), |_| Ok(())) }?;
        lane.finish()
    }

    /// What it is and has, as of when it was opened.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// For tests: every warning and error of the validation layers in this process.
    pub fn complaints() -> Vec<String> {
        complaints()
    }

    /// For tests: after this many more submissions, it answers as a lost device does.
    pub fn lose_after(&self, submissions: usize) {
        self.submissions_left.store(submissions, Relaxed);
    }

    pub(crate) fn fault(&self, cause: String) -> Error {
        Error::Driver { device: self.adapter.name.clone(), cause }
    }

    /// Names the device, and what it was doing.
    pub(super) fn check<T>(&self, doing: &str, result: Result<T, vk::Result>) -> Result<T, Error> {
        result.map_err(|result| match result {
            vk::Result::ERROR_DEVICE_LOST => self.fault(format!("the device was lost while {doing}")),
            _ => self.fault(format!("{doing} gave {result:?}")),
        })
    }

    /// Runs a destructor, unless the device may still be at work.
    pub(super) fn destroy(&self, destroy: impl FnOnce(&ash::Device)) {
        if !self.stuck.load(Relaxed) {
            destroy(&self.raw);
        }
    }

    /// Compiles a kernel the first time that it is needed.
    pub(super) fn pipeline(&self, kernel: &Kernel) -> Result<vk::Pipeline, Error> {
        let mut compiled = lock(&self.compiled);
        if let Some(&pipeline) = compiled.pipelines.get(kernel) {
            return Ok(pipeline);
        }
        let doing = format!("compiling the shader {:?}", kernel.shader);
        let module = match compiled.modules.entry(kernel.shader) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let code = kernel.shader.code();
                let info = vk::ShaderModuleCreateInfo::default().code(&code);
                // SAFETY: the code is SPIR-V that needs only the enabled features.
                *new.insert(self.check(&doing, unsafe { self.raw.create_shader_module(&info, None) })?)
            }
        };
        // Other threads may compile meanwhile.
        drop(compiled);
        let Adapter { shuffles, subgroup_sizes, integer_dot, .. } = self.adapter;
        let common = [kernel.threads, if shuffles { subgroup_sizes[0] } else { 1 }, integer_dot.into()];
        let values = [&common[..], &kernel.constants].concat();
        let entry = |id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 };
        let entries: Vec<_> = (0..values.len() as u32).map(entry).collect();
        let constants =
            vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
        let full = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(if shuffles { full } else { Default::default() })
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        let [least, most] = subgroup_sizes;
        let mut size =
            vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(least);
        let fixes = kernel.shader == Shader::Cooperative && least < most;
        let stage = if fixes { stage.push_next(&mut size) } else { stage };
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
        // SAFETY: all that `info` points to is alive.
        let made = unsafe { self.raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None) };
        let pipeline = self.check(&doing, made.map_err(|(_, result)| result))?[0];
        let first = *lock(&self.compiled).pipelines.entry(kernel.clone()).or_insert(pipeline);
        if first != pipeline {
            // SAFETY: nothing has used it.
            unsafe { self.raw.destroy_pipeline(pipeline, None) };
        }
        Ok(first)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.stuck.load(Relaxed) {
            return;
        }
        let compiled = lock(&self.compiled);
        // SAFETY: all else that was made from the device keeps it, and waits for its own work.
        unsafe {
            compiled.pipelines.values().for_each(|&it| self.raw.destroy_pipeline(it, None));
            compiled.modules.values().for_each(|&it| self.raw.destroy_shader_module(it, None));
            self.raw.destroy_pipeline_layout(self.layout, None);
            self.raw.destroy_device(None);
        }
    }
}
