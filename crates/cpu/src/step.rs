//! What an op may read while it writes its result.

use forebay_device::reference::state::{Entries, History};
use forebay_device::{Batch, Segment, StateLayout};
use forebay_program::{LogId, Op, Operand, ParamId, Place, Program, Recent, Rows, Scratch, Value};

/// What stays the same from step to step.
pub struct Model {
    pub program: std::sync::Arc<Program>,
    pub scratch: Scratch,
    pub layout: StateLayout,
    pub params: Vec<Vec<f32>>,
}

impl Model {
    pub fn place(&self, batch: &Batch, value: Value) -> Place {
        self.scratch.place(&self.program, value, batch.rows(), batch.outputs.len())
    }

    /// Whether a node's rows that yield no logits go unused, as those of the last layer's experts do.
    pub fn only_outputs_follow(&self, node: usize) -> bool {
        self.program.nodes[node + 1..].iter().all(|later| {
            self.program.values[later.out.0].rows == Rows::Outputs
                || matches!(later.op, Op::Map(..) | Op::Zip(..) | Op::Mix { .. })
        })
    }
}

pub struct Step<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch,
    /// The pool of pages. Empty while an op writes to it.
    pub pages: &'a [u8],
    /// The pool of blocks. Empty while an op writes to it.
    pub blocks: &'a [f32],
    before: &'a [f32],
    after: &'a [f32],
    after_start: usize,
}

impl<'a> Step<'a> {
    /// Splits the scratch into the value `out` and everything else. The state is left out.
    pub fn new(
        model: &'a Model,
        batch: &'a Batch,
        scratch: &'a mut [f32],
        out: Value,
    ) -> (Self, &'a mut [f32]) {
        // A value of width 0 has no room of its own, and must not cut another in two.
        let place = Some(model.place(batch, out)).filter(|place| !place.is_empty()).unwrap_or(0..0);
        let (before, rest) = scratch.split_at_mut(place.start);
        let (out, after) = rest.split_at_mut(place.len());
        (Self { model, batch, pages: &[], blocks: &[], before, after, after_start: place.end }, out)
    }

    /// All rows of a value.
    #[inline]
    pub fn value(&self, value: Value) -> &'a [f32] {
        let place = self.model.place(self.batch, value);
        match place.start.checked_sub(self.after_start) {
            Some(start) => &self.after[start..][..place.len()],
            None => &self.before[place],
        }
    }

    #[inline]
    pub fn row(&self, value: Value, row: usize) -> &'a [f32] {
        let width = self.model.program.width(value);
        &self.value(value)[row * width..][..width]
    }

    /// The rows of one sequence.
    pub fn rows(&self, value: Value, segment: &Segment) -> &'a [f32] {
        let width = self.model.program.width(value);
        &self.value(value)[segment.rows.start * width..segment.rows.end * width]
    }

    #[inline]
    pub fn ids(&self, value: Value, row: usize) -> &'a [u32] {
        bytemuck::cast_slice(self.row(value, row))
    }

    #[inline]
    pub fn param(&self, param: ParamId) -> &'a [f32] {
        &self.model.params[param.0]
    }

    #[inline]
    pub fn operand(&self, operand: Operand, row: usize) -> &'a [f32] {
        match operand {
            Operand::Value(value) => self.row(value, row),
            Operand::Param(param) => self.param(param),
        }
    }

    pub fn history(&self, recent: Recent, segment: &Segment) -> History<'a> {
        History {
            rows: self.rows(recent.value, segment),
            start: segment.position,
            window: &self.blocks[self.model.layout.window(segment.block, recent.window)],
            width: self.model.program.width(recent.value),
        }
    }

    pub fn entries(&self, log: LogId, segment: &'a Segment) -> Entries<'a> {
        Entries::new(&self.model.program, &self.model.layout, log, &segment.pages)
    }
}
