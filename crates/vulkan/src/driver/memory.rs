//! The device's memory, and the RAM that it can reach.

use std::sync::Arc;

use ash::vk::{self, MemoryPropertyFlags as Flags};
use bytemuck::Pod;
use forebay_device::{Error, Memory};

use super::gpu::lock;
use super::{Gpu, Kind};

const HOST: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// Of the allocations that a driver allows, these are not spent on imports.
const OWN_ALLOCATIONS: usize = 512;

/// A byte of a buffer, as copies and as shaders name it. Shaders cannot reach imported RAM.
#[derive(Clone, Copy)]
pub struct Spot {
    pub(super) buffer: vk::Buffer,
    pub(super) offset: u64,
    pub address: u64,
}

impl std::ops::Add<usize> for Spot {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, address: self.address + bytes as u64, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Home {
    Device,
    Host,
    Imported(*mut u8),
}

/// A buffer with an allocation of its own.
struct Buffer {
    gpu: Arc<Gpu>,
    start: Spot,
    memory: vk::DeviceMemory,
}

impl Buffer {
    fn new(gpu: &Arc<Gpu>, bytes: usize, home: Home) -> Result<Self, vk::Result> {
        let (device, adapter) = (&gpu.raw, &gpu.adapter);
        let copied = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST);
        let mut info = vk::BufferCreateInfo::default().size(bytes.max(1) as u64);
        info = match home {
            Home::Device | Home::Host => info.usage(
                copied | vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS,
            ),
            Home::Imported(_) => info.usage(vk::BufferUsageFlags::TRANSFER_SRC).push_next(&mut external),
        };
        if adapter.transfer_queue {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&adapter.families);
        }
        // SAFETY: each call gets what the one before made. An import's caller vouches for its pointer.
        unsafe {
            let start = Spot { buffer: device.create_buffer(&info, None)?, offset: 0, address: 0 };
            let mut buffer = Self { gpu: gpu.clone(), start, memory: vk::DeviceMemory::null() };
            let mut needs = device.get_buffer_memory_requirements(start.buffer);
            let mut addressed =
                vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST);
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size);
            let info = match home {
                Home::Device | Home::Host => info.push_next(&mut addressed),
                Home::Imported(_) if needs.size > bytes as u64 => {
                    return Err(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE);
                }
                Home::Imported(pointer) => {
                    let mut allowed = vk::MemoryHostPointerPropertiesEXT::default();
                    let ask = gpu.importer.fp().get_memory_host_pointer_properties_ext;
                    ask(device.handle(), HOST, pointer.cast(), &mut allowed).result()?;
                    needs.memory_type_bits &= allowed.memory_type_bits;
                    import.p_host_pointer = pointer.cast();
                    info.allocation_size(bytes as u64).push_next(&mut import)
                }
            };
            let mut made = Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
            for index in memory_types(gpu, needs, home) {
                made = made.or_else(|_| device.allocate_memory(&info.memory_type_index(index), None));
            }
            buffer.memory = made?;
            device.bind_buffer_memory(start.buffer, buffer.memory, 0)?;
            if !matches!(home, Home::Imported(_)) {
                let info = vk::BufferDeviceAddressInfo::default().buffer(start.buffer);
                buffer.start.address = device.get_buffer_device_address(&info);
            }
            Ok(buffer)
        }
    }
}

/// The types to try, the best first. A discrete GPU's data never spills into RAM, which the plan does not cover.
fn memory_types(gpu: &Gpu, needs: vk::MemoryRequirements, home: Home) -> Vec<u32> {
    // SAFETY: the adapter is the instance's.
    let memory = unsafe { gpu.instance.raw.get_physical_device_memory_properties(gpu.adapter.raw) };
    let coherent = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
    let (needed, liked, disliked) = match (home, gpu.adapter.kind) {
        (Home::Device, Kind::Discrete) => (Flags::DEVICE_LOCAL, Flags::empty(), Flags::HOST_VISIBLE),
        (Home::Device, _) => (Flags::empty(), Flags::DEVICE_LOCAL, Flags::HOST_VISIBLE),
        _ => (coherent, Flags::HOST_CACHED, Flags::DEVICE_LOCAL),
    };
    let suits = |&index: &u32| {
        let it = memory.memory_types[index as usize];
        needs.memory_type_bits >> index & 1 == 1
            && it.property_flags.contains(needed)
            && (Flags::DEVICE_LOCAL | coherent | Flags::HOST_CACHED).contains(it.property_flags)
            && memory.memory_heaps[it.heap_index as usize].size >= needs.size
    };
    let mut types: Vec<_> = (0..memory.memory_type_count).filter(suits).collect();
    types.sort_by_key(|&index| {
        let flags = memory.memory_types[index as usize].property_flags;
        (!flags.contains(liked), flags.contains(disliked))
    });
    types
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for the work that uses it.
        self.gpu.destroy(|device| unsafe {
            device.destroy_buffer(self.start.buffer, None);
            device.free_memory(self.memory, None);
        });
    }
}

/// Pieces of the device's memory, in as many allocations as its limit asks for. Neighbours in one allocation lie end
/// to end, if their sizes are multiples of 16.
pub struct Arena {
    pub pieces: Vec<Spot>,
    _buffers: Vec<Buffer>,
}

impl Arena {
    pub fn new(gpu: &Arc<Gpu>, sizes: impl IntoIterator<Item = usize>) -> Result<Self, Error> {
        let (mut lengths, mut places, most) = (Vec::<usize>::new(), Vec::new(), gpu.adapter.most_allocated);
        for size in sizes.into_iter().map(|size| size.next_multiple_of(16)) {
            if lengths.last().is_none_or(|&length| length + size > most) {
                lengths.push(0);
            }
            let last = lengths.len() - 1;
            places.push((last, lengths[last]));
            lengths[last] += size;
        }
        let bytes = lengths.iter().sum();
        let exhausted = || {
            let (free, total) = gpu.adapter.memory(&gpu.instance.raw);
            Error::OutOfVram { device: gpu.adapter.name.clone(), bytes, free, total }
        };
        // Some drivers would promise more than there is.
        if bytes > gpu.adapter.total {
            return Err(exhausted());
        }
        let allocate = |length| match length <= most {
            true => match Buffer::new(gpu, length, Home::Device) {
                Err(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY) => Err(exhausted()),
                other => gpu.check("allocating memory", other),
            },
            false => Err(gpu.fault(format!("{length} bytes are needed in one piece, but it allows {most}"))),
        };
        let buffers = lengths.into_iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
        let pieces = places.into_iter().map(|(index, offset)| buffers[index].start + offset).collect();
        Ok(Self { pieces, _buffers: buffers })
    }
}

/// Page-locked RAM that the device copies to and from.
pub struct Mapped {
    buffer: Buffer,
    pointer: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapped {}

impl Mapped {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, Error> {
        let doing = format!("page-locking {bytes} bytes, which --chunk lowers,");
        let fits = if bytes <= gpu.adapter.most_allocated {
            Ok(())
        } else {
            Err(vk::Result::ERROR_OUT_OF_HOST_MEMORY)
        };
        let buffer = gpu.check(&doing, fits.and_then(|()| Buffer::new(gpu, bytes, Home::Host)))?;
        // SAFETY: the memory is visible to the host, and not yet mapped.
        let mapped =
            unsafe { gpu.raw.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
        let pointer = gpu.check(&doing, mapped)?.cast::<u8>();
        // SAFETY: it is this long.
        unsafe { pointer.write_bytes(0, bytes) };
        Ok(Self { buffer, pointer, bytes })
    }

    pub fn spot(&self) -> Spot {
        self.buffer.start
    }

    /// # Safety
    /// No queued work may use these bytes while the result lives.
    pub unsafe fn items<T: Pod>(&mut self, offset: usize, count: usize) -> &mut [T] {
        let len = count * size_of::<T>();
        assert!(offset + len <= self.bytes, "the step is larger than the plan allows");
        // SAFETY: the range lies in initialised memory, and the caller vouches for the rest.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.pointer.add(offset), len) })
    }
}

/// Imported RAM, with its first address.
struct Import(Buffer, usize);

impl Drop for Import {
    fn drop(&mut self) {
        lock(&self.0.gpu.imports).remove(&self.1);
    }
}

impl Gpu {
    /// Lets the device copy straight from some RAM, for as long as that exists.
    pub(crate) fn import(self: &Arc<Self>, memory: &Memory) -> Result<(), Error> {
        memory.pin(|pointer, len| {
            let (adapter, count) = (&self.adapter, lock(&self.imports).len());
            if !adapter.host_import || !(pointer.addr() | len).is_multiple_of(adapter.import_alignment) {
                return Err(self.fault("Forebay cannot import this RAM through its driver".into()));
            }
            if count + OWN_ALLOCATIONS >= adapter.limits.max_memory_allocation_count as usize {
                return Err(self.fault("its driver allows no more allocations".into()));
            }
            let buffer = self.check("importing RAM", Buffer::new(self, len, Home::Imported(pointer)))?;
            lock(&self.imports).insert(pointer.addr(), (len, buffer.start.buffer));
            Ok(Import(buffer, pointer.addr()))
        })
    }

    /// Where the device finds these bytes, if they are imported.
    pub(crate) fn imported(&self, bytes: &[u8]) -> Option<Spot> {
        let (imports, address) = (lock(&self.imports), bytes.as_ptr().addr());
        let (&start, &(len, buffer)) = imports.range(..=address).next_back()?;
        (address + bytes.len() <= start + len)
            .then(|| Spot { buffer, offset: 0, address: 0 } + (address - start))
    }
}
