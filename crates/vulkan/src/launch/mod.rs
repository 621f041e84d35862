//! From tasks to dispatches, for a step of a known size. Nothing here changes a result: it only chooses how the work
//! is tiled.

mod attention;
mod audition;
mod experts;
mod products;

use std::ops::Range;

pub use attention::workspace_bytes;
pub use audition::sound_matrices;
pub use experts::Sorted;
use forebay_program::Op;

use crate::driver::{Launch, Spot};
use crate::kernels::{Kernel, Shader, THREADS};
use crate::model::Step;
use crate::params::{Inspection, Pushed};
use crate::schedule::{Fused, Work};

/// Columns in a slice of light ops, if they allow so few.
const SLICE: usize = 512;

/// The light ops that `known.comp` has room for. Each adds to the time that a driver takes to compile it.
const MOST_KNOWN: usize = 4;

impl Step<'_> {
    /// The dispatches of some tasks, in levels. Those of one level do not depend on each other, so only levels need
    /// barriers between them. An `Experts` task must be of a settled bank.
    pub fn levels(&self, range: Range<usize>) -> Vec<Vec<Launch>> {
        let (mut levels, most_work) = (Vec::<Vec<Launch>>::new(), self.model.gpu.adapter.most_work);
        // The level after each task's last, and the first one that later tasks may take.
        let (mut ends, mut floor) = (Vec::with_capacity(range.len()), 0);
        for index in range.clone() {
            let task = &self.tasks.tasks[index];
            let awaited = task.after.range(range.start..).map(|other| ends[other - range.start]);
            let mut level = awaited.fold(floor, usize::max);
            for launch in self.launches(index).into_iter().flat_map(|launch| launch.parts(most_work)) {
                levels.resize_with(levels.len().max(level + 1), Vec::new);
                levels[level].push(launch);
                level += 1;
            }
            ends.push(level);
            // From here on, values may reuse the room of earlier ones.
            if !self.extent.decode || matches!(task.work, Work::Experts(_)) {
                floor = levels.len();
            }
        }
        levels
    }

    /// A task's dispatches, which run in turn.
    fn launches(&self, task: usize) -> Vec<Launch> {
        match self.tasks.tasks[task].work {
            Work::Light(ref fused) => self.light(task, fused).into_iter().collect(),
            Work::Product(node, rounded) => self.dense(node, rounded).into_iter().collect(),
            Work::Attend(node) => self.attend(task, node),
            Work::Select(node) => self.select(task, node),
            Work::DeltaRule(node) => vec![self.delta_rule(task, node)],
            Work::Request(_) => Vec::new(),
            Work::Experts(bank) => self.settled(bank),
        }
    }

    /// Whether its pipelines know their shapes. That pays in decode, unless the device compiles as slowly as it runs.
    fn is_specialised(&self) -> bool {
        self.model.gpu.large_tiles && self.extent.decode
    }

    /// A dispatch of a shader that reads its task's description.
    fn described(&self, task: usize, kernel: Kernel, grid: [usize; 3], n: [usize; 3]) -> Launch {
        let constants = self.model.constants();
        let pushed = Pushed {
            frame: self.frame().address,
            constants: constants.address,
            workspace: self.workspace().address,
            task: (constants + self.schedule.constants.tasks[usize::from(self.extent.decode)][task]).address,
            tokens: self.extent.rows as u32,
            outputs: self.extent.outputs as u32,
            results: self.results() as u32,
            n: n.map(|n| n as u32),
        };
        Launch::new(kernel, grid, &pushed)
    }

    fn light(&self, task: usize, fused: &Fused) -> Option<Launch> {
        let (rows, gpu) = (Some(self.count(fused.rows)).filter(|&rows| rows > 0)?, &self.model.gpu);
        let few = rows < 2 * self.schedule.processors;
        let slice = fused.grain.filter(|_| few).map_or(fused.width, |grain| SLICE.next_multiple_of(grain));
        let threads = match gpu.large_tiles {
            true if few && slice > SLICE && gpu.adapter.most_threads() >= 1024 => 1024,
            true => 256,
            false => 64,
        };
        // The first constant is the columns that a thread has in flight.
        let kernel = if self.is_specialised() && fused.ops.len() <= MOST_KNOWN {
            let describer = self.schedule.describer(self.extent.decode);
            let shapes = fused.ops.iter().flat_map(|&op| describer.row_op(op).shape());
            Shader::Known.with(&Vec::from_iter([1, fused.ops.len()].into_iter().chain(shapes)))
        } else {
            Shader::Rows.with(&[if gpu.large_tiles { 4 } else { 1 }])
        };
        let grid = [rows, fused.width.div_ceil(slice), 1];
        Some(self.described(task, Kernel { threads, ..kernel }, grid, [fused.ops.len(), slice, 0]))
    }

    /// Raises the word at `flag` unless all logits are finite.
    pub fn inspect(&self, flag: Spot) -> Launch {
        let logits = self.schedule.program.logits;
        let (values, count) = (self.spot(logits).address, self.len(logits));
        let params = Inspection { values, flag: flag.address, count: count as u32, each: SLICE as u32 };
        Launch::new(Shader::Inspect.with(&[]), [count.div_ceil(SLICE), 1, 1], &params)
    }

    fn delta_rule(&self, task: usize, node: usize) -> Launch {
        let program = &self.schedule.program;
        let Op::DeltaRule(rule) = program.nodes[node].op else { unreachable!("the task is DeltaNet") };
        let (heads, kernel) =
            (program.width(rule.beta), Shader::Delta.with(&[program.width(rule.keys) / rule.key_heads]));
        let grid = [self.extent.sequences, heads, (program.width(rule.values) / heads).div_ceil(THREADS / 8)];
        self.described(task, kernel, grid, [0; 3])
    }
}
