//! The driver's entry points and constants, as `cuda.h` of CUDA 12 declares them.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use super::Unavailable;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The release that made the embedded PTX, as `cuDriverGetVersion` counts.
const OLDEST_DRIVER: i32 = 12_000;

pub type Status = i32;
pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const STUB_LIBRARY: Status = 34;
pub const NO_DEVICE: Status = 100;
pub const NOT_READY: Status = 600;

/// A context, stream, event, module, function, graph or node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: only the driver looks behind a handle, and it locks all but graphs, which `Graph` keeps to one
// thread while it builds them and `Stream::replay` leaves to its caller.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NONE: Self = Self(null_mut());
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub arguments: *mut *mut c_void,
    pub extra: *mut *mut c_void,
    pub kernel: Handle,
    pub context: Handle,
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    pub id: u32,
    pub padding: u32,
    pub value: [u64; 8],
}

/// `CUgraphEdgeData`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Edge {
    pub from_port: u8,
    pub to_port: u8,
    pub kind: u8,
    pub reserved: [u8; 5],
}

type AddEdges = unsafe extern "system" fn(Handle, *const Handle, *const Handle, *const Edge, usize) -> Status;

/// Targets, sources, lengths and their count; attributes, the first copy of each and their count; the copy that failed.
type CopyBatch = unsafe extern "system" fn(
    *const u64,
    *const *const u8,
    *const usize,
    usize,
    *const [u32; 6],
    *const usize,
    usize,
    *mut usize,
    Handle,
) -> Status;

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> Status,)*
            /// `cuGraphAddDependencies_v2`, which came with CUDA 12.3.
            pub add_edges: Option<AddEdges>,
            /// `cuMemcpyBatchAsync`, which came with CUDA 12.8.
            pub copy_batch: Option<CopyBatch>,
            _library: Library,
        }

        impl Api {
            fn resolve(library: Library) -> Result<Self, Unavailable> {
                // SAFETY: each type is that of the symbol, and the library is kept with the pointers.
                unsafe {
                    Ok(Self {
                        $($name: symbol(&library, stringify!($name))?,)*
                        add_edges: symbol(&library, "cuGraphAddDependencies_v2").ok(),
                        copy_batch: symbol(&library, "cuMemcpyBatchAsync").ok(),
                        _library: library,
                    })
                }
            }
        }
    };
}

entry_points! {
    cuInit(u32);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceGetPCIBusId(*mut c_char, i32, i32);
    cuDeviceGetAttribute(*mut i32, i32, i32);
    cuDevicePrimaryCtxSetFlags_v2(i32, u32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxSynchronize();
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut *mut u8, usize, u32);
    cuMemFreeHost(*mut u8);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut u8, u32);
    cuMemHostRegister_v2(*mut u8, usize, u32);
    cuMemHostUnregister(*mut u8);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuModuleLoadDataEx(*mut Handle, *const u8, u32, *mut i32, *mut *mut c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, i32, i32);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    cuGraphCreate(*mut Handle, u32);
    cuGraphDestroy(Handle);
    cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphUpload(Handle, Handle);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
}

/// # Safety
/// `F` is the symbol's type, and the result is not used once the library is dropped.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F, Unavailable> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| Unavailable::Other(format!("{LIBRARY} lacks {name}")))
}

impl Api {
    /// Loads the driver once, for the life of the process.
    pub fn get() -> Result<&'static Self, Unavailable> {
        static API: OnceLock<Result<Api, Unavailable>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, Unavailable> {
        // SAFETY: the driver's initialisers ask nothing of the process.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            Unavailable::NoDriver(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        // The version comes first, since an old driver lacks some of the other symbols.
        let mut version = 0;
        // SAFETY: this is the function's type, and it needs no `cuInit`.
        let status = unsafe {
            symbol::<unsafe extern "system" fn(*mut i32) -> Status>(&library, "cuDriverGetVersion")?(
                &mut version,
            )
        };
        match status {
            SUCCESS if version >= OLDEST_DRIVER => Self::resolve(library),
            SUCCESS => Err(Unavailable::OldDriver { major: version / 1000, minor: version % 1000 / 10 }),
            STUB_LIBRARY => Err(Unavailable::NoDriver(format!("{LIBRARY} is the toolkit's stub"))),
            _ => Err(Unavailable::Other(format!("cuDriverGetVersion returned error {status}"))),
        }
    }

    /// Says what a call answered, in the driver's own terms.
    pub fn describe(&self, call: &str, status: Status) -> String {
        let call = call.trim_end_matches("_v2");
        let mut name = null();
        // SAFETY: on success the driver points `name` at a static string.
        unsafe {
            match (self.cuGetErrorName)(status, &mut name) {
                SUCCESS => format!("{call} returned {}", CStr::from_ptr(name).to_string_lossy()),
                _ => format!("{call} returned error {status}"),
            }
        }
    }
}
