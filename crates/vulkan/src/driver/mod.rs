//! The Vulkan API, as far as the back end uses it. Nothing here knows a program.

mod adapter;
mod commands;
mod gpu;
mod instance;
mod matrices;
mod memory;
mod queue;

pub use adapter::{Adapter, Kind, adapters};
pub use commands::{Commands, Launch, PUSHED_BYTES};
pub use gpu::{Gpu, Trial};
pub use instance::Unavailable;
pub use memory::{Arena, Mapped, Spot};
pub use queue::{Lane, Mark, Recording, Stopwatch};
