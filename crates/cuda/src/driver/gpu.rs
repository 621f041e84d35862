//! One GPU and its context.

use std::ffi::CStr;
use std::sync::Arc;

use forebay_device::Error;

use super::api::{Api, Handle, NO_DEVICE, OUT_OF_MEMORY, SUCCESS, Status};

const OLDEST_ARCHITECTURE: u32 = 75;

const MULTIPROCESSOR_COUNT: i32 = 16;
const INTEGRATED: i32 = 18;
const MEMORY_KILOHERTZ: i32 = 36;
const MEMORY_BUS_BITS: i32 = 37;
const CAPABILITY_MAJOR: i32 = 75;
const CAPABILITY_MINOR: i32 = 76;
const SCHEDULE_SPIN: u32 = 1;

/// Why a GPU cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    /// The driver's library is missing, for the reason given.
    #[error("NVIDIA's driver cannot be loaded ({0}); install it, or use --device cpu")]
    NoDriver(String),
    /// The driver cannot compile the embedded kernels.
    #[error(
        "NVIDIA's driver supports CUDA {major}.{minor}, and 12.0 is needed; install release 525 or later, or use --device cpu"
    )]
    OldDriver {
        /// Of its CUDA version.
        major: i32,
        /// Of its CUDA version.
        minor: i32,
    },
    /// The ordinal is too high.
    #[error(
        "there is no cuda:{ordinal}, as the driver's count of GPUs is {count}; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
    )]
    NoSuchGpu {
        /// What was asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },
    /// The GPU lacks instructions that the kernels use.
    #[error(
        "{model} is sm_{architecture}, and sm_75 (Turing) or later is needed; use another GPU or --device cpu"
    )]
    OldGpu {
        /// As the driver names it.
        model: String,
        /// Ten times its compute capability.
        architecture: u32,
    },
    /// The driver failed in the way given.
    #[error("NVIDIA's driver cannot start: {0}; check the GPU with nvidia-smi, or use --device cpu")]
    Other(String),
}

/// A GPU's primary context. All that is made in it keeps it alive.
pub struct Gpu {
    api: &'static Api,
    device: i32,
    context: Handle,
    name: String,
    model: String,
    architecture: u32,
    multiprocessors: usize,
    integrated: bool,
}

impl Gpu {
    /// Starts the driver and the context. Waits spin, since a decode step has many short ones.
    pub fn open(ordinal: usize) -> Result<Arc<Self>, Unavailable> {
        Self::open_as(ordinal, u32::MAX)
    }

    /// The same, using nothing newer than an architecture, so that one card can test the code of older ones.
    pub fn open_as(ordinal: usize, newest: u32) -> Result<Arc<Self>, Unavailable> {
        let api = Api::get()?;
        let check = |call, status| match status {
            SUCCESS => Ok(()),
            _ => Err(Unavailable::Other(api.describe(call, status))),
        };
        let (mut count, mut device, mut model) = (0, 0, [0u8; 256]);
        // SAFETY: the pointers are to locals, and the name's last byte stays zero.
        unsafe {
            let status = (api.cuInit)(0);
            if status != NO_DEVICE {
                check("cuInit", status)?;
                check("cuDeviceGetCount", (api.cuDeviceGetCount)(&mut count))?;
            }
            if ordinal >= count as usize {
                return Err(Unavailable::NoSuchGpu { ordinal, count: count as usize });
            }
            check("cuDeviceGet", (api.cuDeviceGet)(&mut device, ordinal as i32))?;
            check("cuDeviceGetName", (api.cuDeviceGetName)(model.as_mut_ptr().cast(), 255, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            let status = unsafe { (api.cuDeviceGetAttribute)(&mut value, which, device) };
            check("cuDeviceGetAttribute", status).map(|()| value as u32)
        };
        let model = text(&model);
        let architecture = newest.min(attribute(CAPABILITY_MAJOR)? * 10 + attribute(CAPABILITY_MINOR)?);
        if architecture < OLDEST_ARCHITECTURE {
            return Err(Unavailable::OldGpu { model, architecture });
        }
        let multiprocessors = attribute(MULTIPROCESSOR_COUNT)? as usize;
        let integrated = attribute(INTEGRATED)? != 0;
        let mut context = Handle::NONE;
        // SAFETY: the pointer is to a local.
        unsafe {
            check("cuDevicePrimaryCtxSetFlags", (api.cuDevicePrimaryCtxSetFlags_v2)(device, SCHEDULE_SPIN))?;
            check("cuDevicePrimaryCtxRetain", (api.cuDevicePrimaryCtxRetain)(&mut context, device))?;
        }
        let name = format!("cuda:{ordinal}");
        Ok(Arc::new(Self { api, device, context, name, model, architecture, multiprocessors, integrated }))
    }

    /// As `--device` spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// As the driver names it.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Like `0000:3b:00.0`, if the driver says.
    pub fn pci_address(&self) -> Option<String> {
        let mut address = [0u8; 32];
        // SAFETY: the pointer is to a local, whose last byte stays zero.
        let status = unsafe { (self.api.cuDeviceGetPCIBusId)(address.as_mut_ptr().cast(), 31, self.device) };
        (status == SUCCESS).then(|| text(&address).to_ascii_lowercase())
    }

    /// The N of sm_N.
    pub fn architecture(&self) -> u32 {
        self.architecture
    }

    /// How many it has.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(&self) -> bool {
        self.integrated
    }

    /// The peak bytes a second of its own memory, which moves data twice in a cycle. An integrated GPU has none.
    pub fn bandwidth(&self) -> Option<f64> {
        let [clock, bits] = [MEMORY_KILOHERTZ, MEMORY_BUS_BITS].map(|which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            let status = unsafe { (self.api.cuDeviceGetAttribute)(&mut value, which, self.device) };
            (status == SUCCESS && value > 0).then_some(f64::from(value))
        });
        (!self.integrated).then_some(2e3 * clock? * bits? / 8.0)
    }

    /// The free and the total bytes, as the driver reports them.
    pub fn memory(&self) -> Result<(usize, usize), Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Waits for all streams.
    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: it has no arguments.
        unsafe { call!(self, cuCtxSynchronize()) }
    }

    /// Makes the context this thread's. The driver is asked every time, since the process may have other
    /// users of it.
    pub(super) fn enter(&self) -> Result<&'static Api, Error> {
        let mut current = Handle::NONE;
        // SAFETY: the pointer is to a local, and the context is retained.
        unsafe {
            self.check("cuCtxGetCurrent", (self.api.cuCtxGetCurrent)(&mut current))?;
            if current != self.context {
                self.check("cuCtxSetCurrent", (self.api.cuCtxSetCurrent)(self.context))?;
            }
        }
        Ok(self.api)
    }

    pub(super) fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut cause = self.api.describe(call, status);
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        if status == OUT_OF_MEMORY && unsafe { (self.api.cuMemGetInfo_v2)(&mut free, &mut total) } == SUCCESS
        {
            cause += &format!(", with {free} of the GPU's {total} bytes free");
        }
        Err(self.fault(cause))
    }

    pub(super) fn fault(&self, cause: String) -> Error {
        Error::Driver { device: self.name.clone(), cause }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: this ends the hold that `open` took, and all that was made in the context is gone.
        unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

/// What the driver wrote into a zeroed buffer.
pub(super) fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().trim().to_owned()
}

/// Adds to a driver's fault what was being done.
pub(super) fn explain(mut error: Error, detail: &str) -> Error {
    if let Error::Driver { cause, .. } = &mut error {
        *cause = format!("{cause} {detail}");
    }
    error
}
