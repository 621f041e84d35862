//! The size of a step, as far as it decides the launches.

use forebay_device::Batch;
use forebay_program::PAGE;

/// The most rows in a step that is recorded and replayed.
pub const MOST_DECODED: usize = 64;

/// What a step's launches depend on, apart from what never changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Of tokens.
    pub rows: usize,
    /// Of logits.
    pub outputs: usize,
    /// That have rows.
    pub sequences: usize,
    /// No sequence is longer after the step.
    pub reach: usize,
    /// Whether it uses the tasks for decode, and can be replayed.
    pub decode: bool,
}

impl Extent {
    /// Of a batch, on a device that has room for sequences of `context` positions.
    pub fn new(batch: &Batch, context: usize) -> Self {
        let (rows, sequences) = (batch.rows(), batch.segments.len());
        let decode = rows == sequences && rows <= MOST_DECODED;
        let mut reach = batch.segments.iter().map(|it| it.position + it.rows.len()).fold(1, usize::max);
        if decode {
            // A recording serves until a sequence has doubled.
            reach = reach.max(reach.max(PAGE).next_power_of_two().min(context));
        }
        Self { rows, outputs: batch.outputs.len(), sequences, reach, decode }
    }
}
