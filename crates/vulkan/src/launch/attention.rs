//! Dispatches of attention and of the indexer. They share a workspace, and go in passes if it is too small.

use forebay_device::StepSize;
use forebay_device::reference::attention::SPAN;
use forebay_program::{Attend, Op, Program, Select, Source};

use crate::Schedule;
use crate::driver::Launch;
use crate::kernels::Shader;
use crate::model::Step;
use crate::params::WORD;

/// The heads of a workgroup.
const NARROW: usize = 8;
const WIDE: usize = 32;

/// Columns of the values in a slab.
const SLAB: usize = 128;

/// The most spans that a row sees, in a sequence this long.
fn most_spans(program: &Program, op: &Attend, reach: usize) -> usize {
    let spans = |source: &Source| match *source {
        Source::Window(recent) => (program.windows[recent.window.0].len - 1).div_ceil(SPAN) + 1,
        Source::Log { keys, selection, .. } => {
            let selected = selection.map_or(reach, |it| (program.width(it.ids) + 1) * it.block - 1);
            selected.min(reach / program.logs[keys.0].stride).div_ceil(SPAN)
        }
    };
    op.sources.iter().map(spans).sum()
}

/// Workgroups for one row, if each has this many heads.
fn head_tiles(op: &Attend, heads: usize) -> usize {
    op.kv_heads * (op.heads / op.kv_heads).div_ceil(heads)
}

/// Up to this many rows leave the device idle unless their spans are apart.
fn most_rows_apart(schedule: &Schedule, op: &Attend) -> usize {
    (2 * schedule.processors / head_tiles(op, WIDE)).max(1)
}

/// For one row and head: the running softmax, and what each span leaves. See `span_at` in `shaders/attention.glsl`.
fn line_bytes(op: &Attend) -> [usize; 2] {
    [4 * WORD, (op.value_width + 2) * WORD]
}

fn most_entries(program: &Program, op: Select, reach: usize) -> usize {
    (reach / program.logs[op.keys.0].stride).max(1)
}

/// The workspace that an op may use in steps up to a size.
fn op_workspace(schedule: &Schedule, op: &Op, size: StepSize) -> usize {
    // It shares one allocation with the step's values.
    let most = schedule.most_allocated / 64;
    match *op {
        Op::Attend(ref op) => {
            let ([running, span], lines) =
                (line_bytes(op), size.rows.min(most_rows_apart(schedule, op)) * op.heads);
            (lines * (running + most_spans(&schedule.program, op, size.context) * span)).min(most)
        }
        Op::Select(op) => {
            let row = most_entries(&schedule.program, op, size.context) * WORD;
            (size.rows * row).min(most).max(row)
        }
        _ => 0,
    }
}

pub fn workspace_bytes(schedule: &Schedule, size: StepSize) -> usize {
    schedule.program.nodes.iter().map(|node| op_workspace(schedule, &node.op, size)).max().unwrap_or(0)
}

impl Step<'_> {
    fn room(&self, op: &Op) -> usize {
        op_workspace(self.schedule, op, self.model.size(self.extent))
    }

    pub(super) fn attend(&self, task: usize, node: usize) -> Vec<Launch> {
        let (program, rows, processors) =
            (&self.schedule.program, self.extent.rows, self.schedule.processors);
        let node = &program.nodes[node];
        let Op::Attend(op) = &node.op else { unreachable!("the task is attention") };
        let told = self.schedule.describer(self.extent.decode).attention(op, node.out);
        // A window's offset counts floats, and a log's bytes.
        let aligned = told.sources.iter().zip(&op.sources).all(|(told, source)| {
            let four = if matches!(source, Source::Window(_)) { 4 } else { 4 * told.bytes };
            told.offsets.iter().all(|offset| offset.is_multiple_of(four))
        });
        let vector = aligned && (told.key_width | told.value_width).is_multiple_of(4);
        let (large, all_slabs) = (self.model.gpu.large_tiles, op.value_width.div_ceil(SLAB));
        let launch = |wide: bool, slabs: usize, spans: Option<usize>, n| {
            let heads = if wide && large && op.heads / op.kv_heads > NARROW { WIDE } else { NARROW };
            let slabs = if large { slabs.min(all_slabs).next_power_of_two() } else { 1 };
            let kernel = Shader::Attend.with(&[heads, vector.into(), slabs, spans.is_some().into()]);
            let grid = [rows * head_tiles(op, heads), spans.unwrap_or(1), all_slabs.div_ceil(slabs)];
            self.described(task, kernel, grid, n)
        };

        let (lines, all, [running, span]) =
            (rows * op.heads, most_spans(program, op, self.extent.reach), line_bytes(op));
        let spans = all.min((self.room(&node.op) / lines).saturating_sub(running) / span);
        if rows > most_rows_apart(self.schedule, op) || spans < 2 {
            let work = lines * all * SPAN * (told.key_width + told.value_width) as usize;
            return vec![launch(true, 4, None, [0; 3]).doing(work)];
        }
        // Small tiles repeat work, which costs nothing while processors are idle.
        let busy = rows * head_tiles(op, NARROW) * spans * all_slabs > 4 * processors;
        let passes = (0..all).step_by(spans).flat_map(|first| {
            let n = [first, spans, (first + spans >= all).into()];
            let merge = self.described(task, Shader::Merge.with(&[]), [lines, 1, 1], n);
            [launch(busy, if busy { 4 } else { 1 }, Some(spans), n), merge]
        });
        passes.collect()
    }

    pub(super) fn select(&self, task: usize, node: usize) -> Vec<Launch> {
        let (program, rows, mut launches) = (&self.schedule.program, self.extent.rows, Vec::new());
        let node = &program.nodes[node];
        let Op::Select(op) = node.op else { unreachable!("the task is a selection") };
        let told = self.schedule.describer(self.extent.decode).selection(op, node.out);
        let vector = told.width.is_multiple_of(4) && told.offset.is_multiple_of(4 * told.bytes);
        let heads = if self.model.gpu.large_tiles && told.heads as usize > NARROW { WIDE } else { NARROW };
        let entries = most_entries(program, op, self.extent.reach);
        let batch = self.room(&node.op) / (entries * WORD);
        for first in (0..rows).step_by(batch) {
            let (count, n) = (batch.min(rows - first), [first, entries, 0]);
            if entries > op.count {
                let kernel = Shader::Score.with(&[heads, vector.into()]);
                let work = count * entries * (told.heads * told.width) as usize;
                launches
                    .push(self.described(task, kernel, [count, entries.div_ceil(SPAN), 1], n).doing(work));
            }
            launches.push(self.described(task, Shader::Choose.with(&[]), [count, 1, 1], n));
        }
        launches
    }
}
