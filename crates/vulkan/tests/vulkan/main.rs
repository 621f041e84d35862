//! The Vulkan back end against the processor, within rounding, and against itself, bit for bit.
//!
//! Every name begins with `vulkan_`. Those that contain `hardware_` are too large for a software rasteriser, and only
//! `vulkan_shared_` reads files that it has not written, so the binary can be run elsewhere.

mod rig;
mod vulkan_faults;
mod vulkan_models;
mod vulkan_paths;

// The probes of ops know no vendor, and are the CUDA back end's. Only the rig that judges them differs.
#[path = "../../../cuda/tests/gpu/probe.rs"]
mod probe;
#[path = "../../../cuda/tests/gpu/attention.rs"]
mod vulkan_attention;
#[path = "../../../cuda/tests/gpu/experts.rs"]
mod vulkan_experts;
#[path = "../../../cuda/tests/gpu/light.rs"]
mod vulkan_light;
#[path = "../../../cuda/tests/gpu/products.rs"]
mod vulkan_products;

use vulkan_products as products;
