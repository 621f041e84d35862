//! The loader, which is opened at run time.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use ash::vk;

/// What to install for a loader, and for a driver.
const PACKAGES: [&str; 2] = cfg_select! {
    target_os = "linux" => ["libvulkan1 and the GPU's driver", "the GPU's, such as mesa-vulkan-drivers"],
    windows => ["the GPU's driver from its maker", "the GPU's, from its maker"],
    _ => ["the Vulkan SDK", "a conformant one"],
};

/// Why a device cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    /// The system lacks `libvulkan`.
    #[error("there is no Vulkan loader ({0}); install {what}, or use --device cpu", what = PACKAGES[0])]
    NoLoader(String),
    /// The loader found no driver that works.
    #[error("the Vulkan loader finds no driver; install {}, or use --device cpu", PACKAGES[1])]
    NoDriver,
    /// The ordinal is too high.
    #[error(
        "Vulkan's drivers see {0} device(s); choose one that `forebay devices` lists, or use --device cpu"
    )]
    NoSuchDevice(usize),
    /// The device or its driver is too old.
    #[error("{model} lacks {}; update its driver, or use --device cpu", missing.join(", "))]
    Lacks {
        /// As its maker names it.
        model: String,
        /// What the shaders need.
        missing: Vec<&'static str>,
    },
    /// A call failed.
    #[error("{0} failed with {1:?}; check the GPU and its driver, or use --device cpu")]
    Refused(&'static str, vk::Result),
}

/// What the validation layers have said in this process.
static COMPLAINTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn complaints() -> Vec<String> {
    COMPLAINTS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

unsafe extern "system" fn complain(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer's data is valid during the call.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default().to_string_lossy().into_owned();
    COMPLAINTS.lock().unwrap_or_else(PoisonError::into_inner).push(message);
    vk::FALSE
}

pub struct Instance {
    pub raw: ash::Instance,
    pub entry: ash::Entry,
}

impl Instance {
    /// With `validate`, the validation layers check every call, and synchronisation too.
    ///
    /// It lasts as long as the process. The loader unloads its drivers with the last instance, and NVIDIA's cannot be
    /// loaded again more than about ten times.
    pub fn get(validate: bool) -> Result<&'static Self, Unavailable> {
        static BOTH: Mutex<[Option<&'static Instance>; 2]> = Mutex::new([None; 2]);
        let own = &mut BOTH.lock().unwrap_or_else(PoisonError::into_inner)[usize::from(validate)];
        match *own {
            Some(instance) => Ok(instance),
            None => Ok(own.insert(Box::leak(Box::new(Self::new(validate)?)))),
        }
    }

    fn new(validate: bool) -> Result<Self, Unavailable> {
        // SAFETY: this is the system's Vulkan loader.
        let loader =
            unsafe { ash::Entry::load() }.map_err(|error| Unavailable::NoLoader(error.to_string()))?;
        let application =
            vk::ApplicationInfo::default().application_name(c"forebay").api_version(vk::API_VERSION_1_3);
        let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
        let extensions =
            [ash::ext::debug_utils::NAME, ash::ext::validation_features::NAME].map(|it| it.as_ptr());
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        if validate {
            info =
                info.enabled_layer_names(&layers).enabled_extension_names(&extensions).push_next(&mut checks);
        }
        // SAFETY: all that `info` points to is alive.
        let raw = unsafe { loader.create_instance(&info, None) }.map_err(|result| match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => Unavailable::NoDriver,
            _ if validate => Unavailable::Refused("starting the validation layers", result),
            _ => Unavailable::Refused("starting Vulkan", result),
        })?;
        let instance = Self { raw, entry: loader };
        if validate {
            use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Type};
            let utils = ash::ext::debug_utils::Instance::new(&instance.entry, &instance.raw);
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(Type::GENERAL | Type::VALIDATION | Type::PERFORMANCE)
                .pfn_user_callback(Some(complain));
            // SAFETY: the extension is enabled.
            let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) };
            messenger.map_err(|it| Unavailable::Refused("listening to the layers", it))?;
        }
        Ok(instance)
    }
}
