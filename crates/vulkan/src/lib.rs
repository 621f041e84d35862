//! Internal to Forebay: the Vulkan back end.
//!
//! A [`Schedule`] fuses a program's ops into tasks and lays out their memory. For each step, `launch` turns tasks
//! into dispatches, which [`Vulkan`] records and submits. The shaders, in `shaders/`, reach all memory by address.

mod accelerator;
mod device;
mod driver;
mod kernels;
mod launch;
mod model;
mod params;
mod recordings;
mod schedule;
mod uploads;

pub use device::Vulkan;
pub use driver::{Adapter, Gpu, Kind, Trial, Unavailable, adapters};
pub use schedule::Schedule;
