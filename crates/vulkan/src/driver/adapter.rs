//! The devices that the drivers offer, before any is opened.

use std::ffi::CStr;

use ash::vk;

use super::instance::{Instance, Unavailable};

/// Offsets within an allocation have 32 bits, and some drivers refuse the last pages below 4 GiB.
const MOST_ALLOCATED: u64 = (4 << 30) - (4 << 20);

/// Drivers reset a GPU whose submission takes 2 s. These multiply-adds take a compute unit about a tenth of one.
const WORK_FOR_A_PROCESSOR: usize = 1 << 32;

const AMD: u32 = 0x1002;

/// Its cooperative matrices are reported to be slower than dot products before Xe2, which has no subgroups of 8.
const INTEL: u32 = 0x8086;

/// These offer cooperative matrices even on GPUs that have no units for them.
const EMULATED_MATRICES: [vk::DriverId; 2] = [vk::DriverId::AMD_PROPRIETARY, vk::DriverId::AMD_OPEN_SOURCE];

/// With amdgpu, every submission walks all the pages that are imported. Only these drivers are known not to.
const CHEAP_IMPORTS: [vk::DriverId; 2] = [vk::DriverId::NVIDIA_PROPRIETARY, vk::DriverId::MESA_LLVMPIPE];

/// What a device is. They are numbered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that uses the host's memory.
    Integrated,
    /// The processor, through a software rasteriser.
    Software,
}

/// A device, as its driver describes it.
#[derive(Clone)]
pub struct Adapter {
    /// As `--device` spells it.
    pub name: String,
    /// As its maker does.
    pub model: String,
    /// The driver's name and version.
    pub driver: String,
    /// Its maker's PCI id.
    pub vendor: u32,
    /// Like `0000:3b:00.0`, if the driver says.
    pub pci_address: Option<String>,
    /// The same in all instances and processes.
    pub uuid: [u8; 16],
    /// See [`Kind`].
    pub kind: Kind,
    /// The bytes that it can have.
    pub total: usize,
    /// Of those, what this process could take now, or all if the driver does not say.
    pub free: usize,
    /// What the shaders need and it lacks. It is usable if this is empty.
    pub missing: Vec<&'static str>,
    /// The fewest and the most threads in a subgroup.
    pub subgroup_sizes: [u32; 2],
    /// Whether the threads of a subgroup can exchange values.
    pub shuffles: bool,
    /// Whether dot products of four bytes are accelerated.
    pub integer_dot: bool,
    /// The rows, tokens and columns of its cooperative matrices of bytes, if it has some that the shaders can use.
    pub matrices: Option<[usize; 3]>,
    /// Whether it can copy straight from the cache in RAM.
    pub host_import: bool,
    /// Whether copies have a queue of their own.
    pub transfer_queue: bool,
    /// The most bytes that are taken in one allocation.
    pub most_allocated: usize,
    pub(super) raw: vk::PhysicalDevice,
    pub(super) limits: vk::PhysicalDeviceLimits,
    /// The families of the queues for compute and for copies, which may be the same.
    pub(super) families: [u32; 2],
    pub(super) timestamp_bits: u32,
    pub(super) import_alignment: usize,
    /// Its multiprocessors or compute units, or a guess.
    pub processors: usize,
    /// The multiply-adds in a submission.
    pub(crate) most_work: usize,
}

/// Every Vulkan device, by its ordinal.
pub fn adapters() -> Result<Vec<Adapter>, Unavailable> {
    Adapter::all(Instance::get(false)?)
}

fn text(field: Result<&CStr, std::ffi::FromBytesUntilNulError>) -> String {
    field.unwrap_or_default().to_string_lossy().into_owned()
}

/// The extensions that a device has, as a test of their names.
fn extensions(instance: &ash::Instance, raw: vk::PhysicalDevice) -> impl Fn(&CStr) -> bool + use<> {
    // SAFETY: the device is the instance's.
    let all = unsafe { instance.enumerate_device_extension_properties(raw) }.unwrap_or_default();
    move |name| all.iter().any(|it| it.extension_name_as_c_str() == Ok(name))
}

impl Adapter {
    pub(super) fn all(instance: &Instance) -> Result<Vec<Self>, Unavailable> {
        // SAFETY: the instance is alive.
        let all = unsafe { instance.raw.enumerate_physical_devices() }.map_err(|result| match result {
            vk::Result::ERROR_INITIALIZATION_FAILED => Unavailable::NoDriver,
            _ => Unavailable::Refused("listing the devices", result),
        })?;
        let mut all: Vec<_> = all.into_iter().map(|raw| Self::describe(instance, raw)).collect();
        all.sort_by_key(|it| it.kind);
        all.iter_mut().enumerate().for_each(|(ordinal, it)| it.name = format!("vulkan:{ordinal}"));
        Ok(all)
    }

    fn describe(loaded: &Instance, raw: vk::PhysicalDevice) -> Self {
        let instance = &loaded.raw;
        // SAFETY: the device is the instance's.
        let (basic, families) = unsafe {
            (
                instance.get_physical_device_properties(raw),
                instance.get_physical_device_queue_family_properties(raw),
            )
        };
        let (has, recent) = (extensions(instance, raw), basic.api_version >= vk::API_VERSION_1_3);
        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut v13 = vk::PhysicalDeviceVulkan13Properties::default();
        let mut import = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
        let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
        let mut missing = vec!["Vulkan 1.3"];
        let family = |wanted, unwanted| {
            let suits = |it: &vk::QueueFamilyProperties| {
                it.queue_flags.contains(wanted) && !it.queue_flags.intersects(unwanted)
            };
            families.iter().position(suits)
        };
        use vk::QueueFlags as Queue;
        let (first, is_amd) = (family(Queue::COMPUTE, Queue::empty()), basic.vendor_id == AMD);
        // AMD's first family also draws the desktop, and RADV has none for copies alone.
        let compute = family(Queue::COMPUTE, Queue::GRAPHICS).filter(|_| is_amd).or(first);
        let others = Queue::COMPUTE | Queue::GRAPHICS | Queue::VIDEO_DECODE_KHR | Queue::VIDEO_ENCODE_KHR;
        let transfer =
            family(Queue::TRANSFER, others | Queue::OPTICAL_FLOW_NV).or(first.filter(|_| first != compute));
        if recent {
            let mut all = vk::PhysicalDeviceProperties2::default()
                .push_next(&mut v11)
                .push_next(&mut v12)
                .push_next(&mut v13);
            if has(ash::ext::external_memory_host::NAME) {
                all = all.push_next(&mut import);
            }
            if has(ash::ext::pci_bus_info::NAME) {
                all = all.push_next(&mut pci);
            }
            if has(ash::nv::shader_sm_builtins::NAME) {
                all = all.push_next(&mut nvidia);
            }
            if has(ash::amd::shader_core_properties2::NAME) {
                all = all.push_next(&mut amd);
            }
            // SAFETY: the device knows each struct of the chain.
            unsafe { instance.get_physical_device_properties2(raw, &mut all) };
            let limits = &basic.limits;
            let needs = [
                (compute.is_some(), "a compute queue"),
                (
                    v11.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE),
                    "subgroup shuffles",
                ),
                (v12.shader_signed_zero_inf_nan_preserve_float32 != 0, "NaNs and infinities"),
                (limits.max_compute_shared_memory_size >= 32 << 10, "32 KiB of shared memory"),
                (most_threads(limits) >= 256, "workgroups of 256"),
            ];
            let needs = needs.into_iter().chain(optional_features(instance, raw));
            missing = needs.filter(|(met, _)| !met).map(|(_, name)| name).collect();
        }
        let kind = match basic.device_type {
            vk::PhysicalDeviceType::INTEGRATED_GPU => Kind::Integrated,
            vk::PhysicalDeviceType::CPU => Kind::Software,
            _ => Kind::Discrete,
        };
        let (driver, compute) =
            ([v12.driver_name_as_c_str(), v12.driver_info_as_c_str()], compute.unwrap_or(0));
        let processors = match (nvidia.shader_sm_count.max(amd.active_compute_unit_count), kind) {
            (0, Kind::Discrete) => 32,
            (0, _) => 8,
            (count, _) => count as usize,
        };
        // A workgroup that shuffles is a multiple of 64 threads, and must be whole subgroups.
        let shuffles = (2..=64).contains(&v13.max_subgroup_size);
        let fixed = v13.min_subgroup_size == v13.max_subgroup_size
            || v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let slow = EMULATED_MATRICES.contains(&v12.driver_id)
            || basic.vendor_id == INTEL && v13.min_subgroup_size < 16;
        let cooperative = shuffles && fixed && !slow && has(ash::khr::cooperative_matrix::NAME);
        let mut adapter = Self {
            name: String::new(),
            model: text(basic.device_name_as_c_str()),
            driver: driver.map(text).join(" "),
            vendor: basic.vendor_id,
            pci_address: (recent && has(ash::ext::pci_bus_info::NAME)).then(|| {
                format!(
                    "{:04x}:{:02x}:{:02x}.{:x}",
                    pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function
                )
            }),
            uuid: v11.device_uuid,
            kind,
            total: 0,
            free: 0,
            missing,
            subgroup_sizes: [v13.min_subgroup_size, v13.max_subgroup_size],
            shuffles,
            matrices: cooperative.then(|| super::matrices::best_shape(loaded, raw)).flatten(),
            integer_dot: v13.integer_dot_product4x8_bit_packed_signed_accelerated != 0,
            host_import: import.min_imported_host_pointer_alignment != 0
                && CHEAP_IMPORTS.contains(&v12.driver_id),
            transfer_queue: transfer.is_some(),
            most_allocated: v11.max_memory_allocation_size.min(v13.max_buffer_size).min(MOST_ALLOCATED)
                as usize,
            raw,
            limits: basic.limits,
            families: [compute, transfer.unwrap_or(compute)].map(|it| it as u32),
            timestamp_bits: families.get(compute).map_or(0, |it| it.timestamp_valid_bits),
            import_alignment: import.min_imported_host_pointer_alignment as usize,
            processors,
            most_work: processors * WORK_FOR_A_PROCESSOR,
        };
        if recent {
            (adapter.free, adapter.total) = adapter.memory(instance);
        }
        adapter
    }

    /// What is free now, and all. A discrete GPU counts its largest heap, and others all of theirs.
    pub(super) fn memory(&self, instance: &ash::Instance) -> (usize, usize) {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default();
        let told = extensions(instance, self.raw)(ash::ext::memory_budget::NAME);
        if told {
            all = all.push_next(&mut budget);
        }
        // SAFETY: the device knows each struct of the chain.
        unsafe { instance.get_physical_device_memory_properties2(self.raw, &mut all) };
        let memory = all.memory_properties;
        let heaps = memory.memory_heaps_as_slice().iter().enumerate().map(|(index, heap)| {
            let free = budget.heap_budget[index].saturating_sub(budget.heap_usage[index]);
            let local = heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
            (local, heap.size as usize, if told { free } else { heap.size } as usize)
        });
        match self.kind {
            Kind::Discrete => heaps.max().map_or((0, 0), |(_, total, free)| (free, total)),
            _ => heaps.fold((0, 0), |sum, (_, total, free)| (sum.0 + free, sum.1 + total)),
        }
    }

    pub(crate) fn most_threads(&self) -> u32 {
        most_threads(&self.limits)
    }
}

fn most_threads(limits: &vk::PhysicalDeviceLimits) -> u32 {
    limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
}

/// The features that [`super::Gpu`] enables and Vulkan 1.3 does not promise, and whether the device has each.
fn optional_features(instance: &ash::Instance, raw: vk::PhysicalDevice) -> [(bool, &'static str); 3] {
    let mut v11 = vk::PhysicalDeviceVulkan11Features::default();
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
    let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut v11).push_next(&mut v12);
    // SAFETY: the device has Vulkan 1.3.
    unsafe { instance.get_physical_device_features2(raw, &mut all) };
    [
        (all.features.shader_int64 != 0, "64-bit integers"),
        (v11.storage_buffer16_bit_access != 0, "16-bit storage"),
        (v12.storage_buffer8_bit_access != 0, "8-bit storage"),
    ]
}
