//! Internal to Forebay: a program as the tasks that a GPU runs.
//!
//! Fusing, the order of tasks and the layout of matrices know no vendor.

mod extent;
mod function;
mod light;
mod planes;
mod tasks;

pub use extent::{Extent, MOST_DECODED};
pub use function::Function;
pub use light::{Fused, Light, common_multiple};
pub use planes::{ALIGNMENT, Cursor, Kinds, Planes};
pub use tasks::{Layer, Task, Tasks, Work, rounds};

/// Light ops in one launch.
pub const MOST_OPS: usize = 12;

/// Activations in a record of rounded ones.
pub const CHUNK: usize = 256;

/// The bytes of what a back end's kernels keep among the values.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// A record of rounded activations.
    pub record: usize,
    /// A tile of an expert's choices.
    pub tile: usize,
}
