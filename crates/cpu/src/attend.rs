//! Attention. A task stages each span of one key head once, for all the queries that it holds.

use std::ops::Range;

use forebay_device::reference::attention::{self, Chosen, Head, Keys, SPAN, Softmax, spans};
use forebay_program::{Attend, Source};

use crate::pool::Parted;
use crate::simd::{Isa, Simd, compiled_for, with_simd};
use crate::staging::{Stage, Strided, padded, product};
use crate::step::Step;
use crate::{Threads, float_room};

/// Query heads in a task, over all its rows.
const MOST_QUERIES: usize = 96;

/// A thread's buffers.
#[derive(Default)]
pub struct Scratch {
    pub keys: Stage,
    pub transposed: Vec<f32>,
    pub scores: Vec<f32>,
    values: Stage,
    queries: Vec<f32>,
    parts: Vec<f32>,
}

impl Scratch {
    /// An upper bound, for heads up to `width` wide.
    pub fn bytes(width: usize) -> usize {
        (3 * SPAN + 3 * MOST_QUERIES) * padded(width) * size_of::<f32>()
    }
}

/// Rows of one sequence, by query heads of one key head.
struct Task {
    rows: Range<usize>,
    heads: Range<usize>,
}

struct Work<'a> {
    step: &'a Step<'a>,
    op: &'a Attend,
    out: Parted<'a>,
}

pub fn attend(isa: Isa, threads: &mut Threads, step: &Step, op: &Attend, out: &mut [f32]) {
    let group = op.heads / op.kv_heads;
    let selected = op.sources.iter().any(|source| matches!(source, Source::Log { selection: Some(_), .. }));
    // With few rows, the heads of a group are split so that every thread has work.
    let splits = threads.threads().div_ceil(step.batch.rows() * op.kv_heads);
    let heads = group.div_ceil(splits).min(MOST_QUERIES);
    let rows = if selected { 1 } else { MOST_QUERIES / heads };
    let mut tasks = Vec::new();
    for end in (1..=op.kv_heads).map(|kv_head| kv_head * group) {
        for head in (end - group..end).step_by(heads) {
            for segment in &step.batch.segments {
                let task = |row| Task {
                    rows: row..segment.rows.end.min(row + rows),
                    heads: head..end.min(head + heads),
                };
                tasks.extend(segment.rows.clone().step_by(rows).map(task));
            }
        }
    }
    let work = Work { step, op, out: Parted::new(out) };
    threads.run(tasks.len(), &|task, local| {
        let task = &tasks[task];
        with_simd!(isa, |s| compiled_for!(s, work.vector(s, task, &mut local.attend)), work.scalar(task));
    });
}

impl<'a> Work<'a> {
    fn query(&self, row: usize, heads: Range<usize>) -> &'a [f32] {
        let all = self.step.row(self.op.queries, row);
        let width = all.len() / self.op.heads;
        &all[heads.start * width..heads.end * width]
    }

    /// # Safety
    /// The row and head belong to the caller's task, which holds one such slice at a time.
    #[inline(always)]
    unsafe fn output(&self, row: usize, head: usize) -> &'a mut [f32] {
        let start = (row * self.op.heads + head) * self.op.value_width;
        // SAFETY: tasks differ in rows or heads.
        unsafe { self.out.part(start..start + self.op.value_width) }
    }

    fn sink(&self, head: usize) -> Option<f32> {
        self.op.sinks.map(|sinks| self.step.param(sinks)[head])
    }

    /// The sources as `row` sees them, and the columns that query head `head` uses.
    fn sources(&self, row: usize, head: usize) -> impl Iterator<Item = (Keys<'a>, Head)> {
        let (step, op) = (self.step, self.op);
        let (segment, position) = step.batch.locate(row);
        op.sources.iter().map(move |source| {
            let keys = match *source {
                Source::Window(recent) => Keys::Window(step.history(recent, segment)),
                Source::Log { keys, values, selection } => {
                    let (keys, values) = (step.entries(keys, segment), step.entries(values, segment));
                    let chosen = selection
                        .map(|it| Chosen::new(step.ids(it.ids, row), it.block, keys.count(position)));
                    Keys::Log { pool: step.pages, keys, values, chosen }
                }
            };
            (keys, keys.head(head / (op.heads / op.kv_heads), op.kv_heads, op.value_width))
        })
    }

    fn scalar(&self, task: &Task) {
        for row in task.rows.clone() {
            for head in task.heads.clone() {
                let (query, position) = (self.query(row, head..head + 1), self.step.batch.locate(row).1);
                // SAFETY: both are the task's.
                let out = unsafe { self.output(row, head) };
                attention::attend(
                    query,
                    position,
                    self.sources(row, head),
                    self.op.scale,
                    self.sink(head),
                    out,
                );
            }
        }
    }

    #[inline(always)]
    fn vector<S: Simd>(&self, s: S, task: &Task, scratch: &mut Scratch) {
        let (rows, heads) = (task.rows.len(), task.heads.len());
        let (width, value_width) = (self.query(0, 0..1).len(), self.op.value_width);
        let first_position = self.step.batch.locate(task.rows.start).1;
        // SAFETY: queries number the task's rows and heads, and no slice outlives its statement.
        let output =
            |row: usize, head: usize| unsafe { self.output(task.rows.start + row, task.heads.start + head) };

        let mut running = [Softmax::start(None); MOST_QUERIES];
        let mut weights = running;
        let queries = float_room(&mut scratch.queries, rows * heads * width);
        for (row, queries) in queries.chunks_exact_mut(heads * width).enumerate() {
            queries.copy_from_slice(self.query(task.rows.start + row, task.heads.clone()));
            for head in 0..heads {
                running[row * heads + head] = Softmax::start(self.sink(task.heads.start + head));
                output(row, head).fill(0.0);
            }
        }
        let queries = Strided { entries: queries, stride: width };
        let scores = float_room(&mut scratch.scores, rows * heads * SPAN);
        let stride = padded(value_width);
        let parts = float_room(&mut scratch.parts, rows * heads * stride);
        scratch.keys.reset(width);
        scratch.values.reset(value_width);

        for (source, head) in self.sources(task.rows.start, task.heads.start) {
            let all = source.visible(first_position).start..source.visible(first_position + rows - 1).end;
            for span in spans(all) {
                for (index, key) in span.clone().enumerate() {
                    let [key, value] = source.get(key, head);
                    scratch.keys.set(s, index, key);
                    scratch.values.set(s, index, value);
                }
                let keys = scratch.keys.transposed(s, span.len(), &mut scratch.transposed);
                product(s, queries, keys, [rows * heads, width, span.len()], scores, SPAN);

                // Neighbouring rows that see the same keys of the span share a product.
                let seen = |row: usize| {
                    let visible = source.visible(first_position + row);
                    let within = |key: usize| key.clamp(span.start, span.end) - span.start;
                    within(visible.start)..within(visible.end)
                };
                let mut end = 0;
                while end < rows {
                    let (start, keys) = (end, seen(end));
                    end = (start..rows).find(|&row| seen(row) != keys).unwrap_or(rows);
                    if keys.is_empty() {
                        continue;
                    }
                    for query in start * heads..end * heads {
                        weights[query] =
                            Softmax::span(&mut scores[query * SPAN..][keys.clone()], self.op.scale);
                    }
                    let scores =
                        Strided { entries: &scores[start * heads * SPAN + keys.start..], stride: SPAN };
                    let shape = [(end - start) * heads, keys.len(), value_width];
                    product(s, scores, scratch.values.from(keys.start), shape, parts, stride);
                    for row in start..end {
                        for head in 0..heads {
                            let (query, part) =
                                (row * heads + head, &parts[((row - start) * heads + head) * stride..]);
                            running[query].merge(weights[query], part, output(row, head));
                        }
                    }
                }
            }
        }
        for (query, running) in running[..rows * heads].iter().enumerate() {
            running.finish(output(query / heads, query % heads));
        }
    }
}
