//! Internal to Forebay: each architecture, as a function from checkpoint to program.
//!
//! An architecture in `arch` is written once, with the keys and tensor names of its safetensors
//! release. `source` finds them in whatever the checkpoint is, and `blocks` holds what
//! architectures have in common.

mod arch;
mod blocks;
mod error;
mod net;
mod source;

pub use error::Error;
use forebay_checkpoint::Checkpoint;
use forebay_program::Program;

type Result<T> = std::result::Result<T, Error>;

/// Describes a checkpoint's model from its headers. No tensor is read.
pub fn build(checkpoint: &Checkpoint) -> Result<Program> {
    let (architecture, config, tensors) = source::open(checkpoint)?;
    let mut net = net::Net::new(architecture.model_type, &config, tensors)?;
    let logits = (architecture.describe)(&mut net, &config)?;
    net.finish(logits)
}
