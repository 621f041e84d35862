//! Weights of any format times several f32 tokens, where a vector holds the eight partial sums of two tokens.

use std::ops::Range;

use forebay_device::reference::math::LANES;
use forebay_format::Format;

use super::float::{CARRIED_ROWS, decode, parts};
use super::{Scratch, Task};
use crate::simd::{Floats, MOST_LANES, Simd, aligned_room, compiled_for};

/// A tile has this many rows and pairs of tokens, whose sums fill 24 of the 32 registers.
pub const ROWS: usize = 8;
const PAIRS: usize = 3;

/// The columns that are decoded at one time.
const WIDTH: usize = 512;
pub const DECODED: usize = MOST_LANES * WIDTH;

/// For each row of a tile, the partial sums of a pair of tokens.
type Sums = [[[f32; LANES]; 2]; ROWS];

/// Whether the wider vectors gain more than it costs to decode weights that could be read in place.
pub fn pays<S: Simd>(task: &Task) -> bool {
    let in_place = matches!(task.weight.format(), Format::F32 | Format::F16 | Format::Bf16);
    S::LANES == 2 * LANES && task.tokens.len() >= if in_place { 16 } else { 5 }
}

pub fn multiply<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    assert!(pays::<S>(task));
    let (weight, format, pairs) = (&task.weight, task.weight.format(), task.tokens.len().div_ceil(2));
    // Integer formats are decoded a row to a lane.
    let height = if format.grouping().is_some() { S::LANES } else { ROWS };
    let decoded = aligned_room(&mut scratch.decoded, height * WIDTH);
    let carried = aligned_room(&mut scratch.carried, CARRIED_ROWS * pairs * S::LANES);
    let carried: &mut [Sums] = bytemuck::cast_slice_mut(carried);
    let mut panels = parts(task, WIDTH)
        .flat_map(|(cols, all)| all.step_by(height).map(move |first| (first, cols.clone())))
        .peekable();
    while let Some((first, cols)) = panels.next() {
        let rows = first..task.rows.end.min(first + height);
        decode(s, weight, rows.clone(), cols.clone(), decoded, WIDTH);
        // The next panel is fetched at the pace at which this one is used.
        let (next, col) = panels.peek().map_or((task.rows.end, 0), |(row, cols)| (*row, cols.start));
        let mut ahead =
            (next..next + height).map(|row| row * format.row_bytes(weight.cols()) + format.row_bytes(col));
        let (pace, bytes) = (ROWS.div_ceil(pairs.div_ceil(PAIRS)), format.row_bytes(cols.len()));
        for (first, weights) in rows.step_by(ROWS).zip(decoded.as_chunks().0) {
            let carried = &mut carried[(first - task.rows.start) % CARRIED_ROWS / ROWS * pairs..][..pairs];
            for (index, sums) in carried.chunks_mut(PAIRS).enumerate() {
                let tile = Tile { task, weights, first, cols: cols.clone(), token: index * 2 * PAIRS };
                compiled_for!(s, {
                    for start in ahead.by_ref().take(pace) {
                        let start = weight.data().as_ptr().wrapping_add(start);
                        (0..bytes.div_ceil(64)).for_each(|line| s.prefetch(start.wrapping_add(line * 64)));
                    }
                    match sums.len() {
                        1 => tile.add::<S, 1>(s, sums),
                        2 => tile.add::<S, 2>(s, sums),
                        _ => tile.add::<S, PAIRS>(s, sums),
                    }
                });
                if cols.end == weight.cols() {
                    compiled_for!(s, tile.write(s.floats(), sums));
                }
            }
        }
    }
}

struct Tile<'a> {
    task: &'a Task<'a>,
    /// Rows past the task's end hold anything.
    weights: &'a [f32; ROWS * WIDTH],
    first: usize,
    cols: Range<usize>,
    token: usize,
}

impl Tile<'_> {
    #[inline(always)]
    fn tokens(&self, pairs: usize) -> Range<usize> {
        self.token..self.task.tokens.len().min(self.token + 2 * pairs)
    }

    #[inline(always)]
    fn add<S: Simd, const P: usize>(&self, s: S, carried: &mut [Sums]) {
        assert!(self.cols.len() <= WIDTH);
        let (mut x, mut sums) = ([[std::ptr::null(); 2]; P], [[s.splat(0.0); ROWS]; P]);
        for (token, x) in (self.token..).zip(x.as_flattened_mut()) {
            // A token without a partner is its own.
            *x = self.task.input(token.min(self.task.tokens.len() - 1))[self.cols.clone()].as_ptr();
        }
        if self.cols.end == self.task.weight.cols() {
            self.tokens(P).for_each(|token| s.prefetch(self.task.destination(token, self.first)));
        }
        if self.cols.start > 0 {
            for (sum, from) in sums.as_flattened_mut().iter_mut().zip(carried[..P].as_flattened()) {
                // SAFETY: it holds a vector.
                *sum = unsafe { s.load(from.as_ptr().cast()) };
            }
        }
        for col in (0..self.cols.len() / LANES).map(|step| step * LANES) {
            let mut inputs = [s.splat(0.0); P];
            for p in 0..P {
                // SAFETY: each input has these columns.
                inputs[p] = unsafe { s.load_halves(x[p][0].add(col), x[p][1].add(col)) };
            }
            #[expect(clippy::needless_range_loop, reason = "the index is into the sums of each pair")]
            for r in 0..ROWS {
                // SAFETY: each row has `WIDTH` columns.
                let weights = unsafe { s.load_twice(self.weights.as_ptr().add(r * WIDTH + col)) };
                for p in 0..P {
                    sums[p][r] = s.fma(weights, inputs[p], sums[p][r]);
                }
            }
        }
        for (&sum, to) in sums.as_flattened().iter().zip(carried[..P].as_flattened_mut()) {
            // SAFETY: it holds a vector.
            unsafe { s.store(to.as_mut_ptr().cast(), sum) };
        }
    }

    #[inline(always)]
    fn write<F: Floats>(&self, f: F, sums: &[Sums]) {
        for token in self.tokens(sums.len()) {
            let fours = sums[(token - self.token) / 2].as_chunks::<4>().0;
            for (row, four) in (self.first..self.task.rows.end).step_by(4).zip(fours) {
                let mut own = [f.splat8(0.0); 4];
                for r in 0..4 {
                    // SAFETY: the array has eight entries.
                    own[r] = unsafe { f.load8_f32(four[r][token % 2].as_ptr().cast()) };
                }
                match (f.totals8(own), self.task.rows.end - row) {
                    (totals, 4..) => self.task.write(token, row, &totals),
                    (totals, count) => self.task.write(token, row, &totals[..count]),
                }
            }
        }
    }
}
