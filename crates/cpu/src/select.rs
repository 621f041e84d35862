//! The indexer's selection. Scores exist for a few rows at a time, so their memory grows with the
//! context and not with its square.

use forebay_device::reference::attention::{SPAN, choose, index_scores, index_term};
use forebay_device::reference::state::Entries;
use forebay_program::Select;

use crate::attend::Scratch;
use crate::pool::Parted;
use crate::simd::{Isa, Simd, compiled_for, with_simd};
use crate::staging::{Strided, product};
use crate::step::Step;
use crate::{Threads, float_room};

/// Entries that a task scores.
const TASK_ENTRIES: usize = 4 * SPAN;

/// The scores of as many rows as there are threads.
#[derive(Default)]
pub struct Selector {
    scores: Vec<f32>,
}

impl Selector {
    /// An upper bound for each thread, with its share of the scores and its list of ids.
    pub fn bytes(entries: usize) -> usize {
        entries * (size_of::<f32>() + size_of::<u32>())
    }

    pub fn run(&mut self, isa: Isa, threads: &mut Threads, step: &Step, op: Select, out: &mut [f32]) {
        let keys = |row: usize| {
            let (segment, position) = step.batch.locate(row);
            let keys = step.entries(op.keys, segment);
            (keys, keys.count(position))
        };
        let at_once = threads.threads();
        for (group, out) in out.chunks_mut(at_once * op.count).enumerate() {
            let (first, rows) = (group * at_once, out.len() / op.count);
            let stride = (first..first + rows).map(|row| keys(row).1).max().unwrap_or(0);
            let scores = float_room(&mut self.scores, rows * stride);

            // A row that sees no more entries than it may choose needs no scores.
            let parts = if stride > op.count { stride.div_ceil(TASK_ENTRIES) } else { 0 };
            let parted = Parted::new(scores);
            threads.run(rows * parts, &|task, local| {
                let (row, start) = (task / parts, task % parts * TASK_ENTRIES);
                let (keys, count) = keys(first + row);
                if count <= op.count.max(start) {
                    return;
                }
                // SAFETY: tasks differ in row or start.
                let out = unsafe {
                    parted.part(row * stride + start..row * stride + count.min(start + TASK_ENTRIES))
                };
                let (queries, weights) =
                    (step.row(op.queries, first + row), step.operand(op.weights, first + row));
                let query = Query { queries, weights, pool: step.pages, keys };
                with_simd!(
                    isa,
                    |s| compiled_for!(s, query.score(s, start, &mut local.attend, out)),
                    index_scores(queries, weights, step.pages, keys, start, out)
                );
            });

            let (scores, out) = (&*scores, Parted::new(out));
            threads.run(rows, &|row, local| {
                // SAFETY: tasks differ in row.
                let ids = bytemuck::cast_slice_mut(unsafe { out.part(row * op.count..(row + 1) * op.count) });
                choose(&scores[row * stride..][..keys(first + row).1], &mut local.order, ids);
            });
        }
    }
}

struct Query<'a> {
    queries: &'a [f32],
    weights: &'a [f32],
    pool: &'a [u8],
    keys: Entries<'a>,
}

impl Query<'_> {
    #[inline(always)]
    fn score<S: Simd>(&self, s: S, first: usize, scratch: &mut Scratch, out: &mut [f32]) {
        let (heads, width) = (self.weights.len(), self.keys.log.width);
        let dots = float_room(&mut scratch.scores, heads * SPAN);
        scratch.keys.reset(width);
        for (span, out) in out.chunks_mut(SPAN).enumerate() {
            for index in 0..out.len() {
                scratch.keys.set(s, index, self.keys.get(self.pool, first + span * SPAN + index));
            }
            let keys = scratch.keys.transposed(s, out.len(), &mut scratch.transposed);
            product(
                s,
                Strided { entries: self.queries, stride: width },
                keys,
                [heads, width, out.len()],
                dots,
                SPAN,
            );
            out.fill(0.0);
            for (dots, &weight) in dots.chunks_exact(SPAN).zip(self.weights) {
                for (score, &dot) in out.iter_mut().zip(dots) {
                    *score = index_term(*score, dot, weight);
                }
            }
        }
    }
}
