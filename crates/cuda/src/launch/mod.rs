//! From tasks to kernel launches, for a step of a known size. Nothing here changes a result: it only chooses
//! how the work is tiled.

mod attention;
mod delta;
mod experts;
mod products;
mod rows;
mod strands;

pub use attention::workspace_bytes;
use bytemuck::Pod;
pub use experts::Listed;
use forebay_program::{Operand, ParamId, Program, Rows, Value};

use crate::Schedule;
use crate::driver::{Function, Launch, MOST_SHARED};
use crate::kernels::Kernels;
use crate::params::Inspection;
use crate::schedule::{Extent, Header, Tasks, Work};

/// Where a step's memory lies.
pub struct Frame {
    pub extent: Extent,
    pub header: Header,
    /// The header's address.
    pub start: u64,
    pub workspace: u64,
    pub workspace_bytes: usize,
    pub values: u64,
}

pub struct Step<'a> {
    pub schedule: &'a Schedule,
    pub kernels: &'a Kernels,
    pub frame: &'a Frame,
    /// The address of the schedule's constants.
    pub constants: u64,
}

fn launch(function: Function, grid: [usize; 3], threads: usize, shared: usize, params: &impl Pod) -> Launch {
    // A count that does not fit is one that the driver refuses.
    let [x, y, z, threads, shared] =
        [grid[0], grid[1], grid[2], threads, shared].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
    Launch { function, grid: [x, y, z], threads, shared, params: bytemuck::bytes_of(params).to_vec() }
}

impl<'a> Step<'a> {
    fn program(&self) -> &'a Program {
        &self.schedule.program
    }

    pub fn tasks(&self) -> &'a Tasks {
        if self.frame.extent.decode { &self.schedule.decode } else { &self.schedule.mixed }
    }

    fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.frame.extent.rows,
            Rows::Outputs => self.frame.extent.outputs,
        }
    }

    pub fn address(&self, value: Value) -> u64 {
        let (Frame { extent, header, start, values, .. }, tasks) = (self.frame, self.tasks());
        if let Some(offset) = header.input(value) {
            return start + offset as u64;
        }
        let place = tasks.scratch.place_of(tasks.shapes[value.0], value, extent.rows, extent.outputs);
        values + (place.start * size_of::<f32>()) as u64
    }

    fn param(&self, param: ParamId) -> u64 {
        self.constants + self.schedule.constants.params[param.0] as u64
    }

    /// Its address, and the floats from one row to the next.
    fn operand(&self, operand: Operand) -> (u64, u32) {
        match operand {
            Operand::Value(value) => (self.address(value), self.program().width(value) as u32),
            Operand::Param(param) => (self.param(param), 0),
        }
    }

    /// Sets a word at `flag` if one of the step's `count` logits is not finite.
    pub fn inspect(&self, count: usize, flag: u64) -> Launch {
        let params = Inspection { values: self.address(self.program().logits), flag, count: count as u64 };
        let blocks = count.div_ceil(1024).clamp(1, 8 * self.schedule.multiprocessors);
        launch(self.kernels.inspect, [blocks, 1, 1], 256, 0, &params)
    }

    /// A task's launches, which run in turn. A request has none, and an `Experts` op must be of a settled bank.
    pub fn launches(&self, task: usize) -> Vec<Launch> {
        match self.tasks().tasks[task].work {
            Work::Light(ref fused) => self.light(fused).into_iter().collect(),
            Work::Product(node, rounded) => self.dense(node, rounded).into_iter().collect(),
            Work::Attend(node) => self.attend(node),
            Work::Select(node) => self.select(node),
            Work::DeltaRule(node) => vec![self.delta_rule(node)],
            Work::Request(_) => Vec::new(),
            Work::Experts(bank) => self.settled(bank),
        }
    }
}
