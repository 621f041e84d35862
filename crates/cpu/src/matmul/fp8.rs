//! FP8 weights times one token, which is bound by the instructions that widen them.

use std::hint::black_box;
use std::ops::Range;

use forebay_device::reference::math::LANES;
use forebay_format::{Format, View};

use super::float::{ROWS, STEP};
use super::{Task, spaced};
use crate::simd::{Floats, aligned_room};

/// The side of the square of weights that share a scale.
pub const TILE: usize = 128;

/// What multiplies the values of [`Floats::load16_e4m3`] in a run of [`TILE`] weights.
#[inline(always)]
pub fn factor(weight: &View, row: usize, run: usize) -> f32 {
    let Format::Fp8(scale) = weight.format() else { return weight.factor() * 256.0 };
    scale.read(weight.scales(), row / TILE * weight.cols().div_ceil(TILE) + run) * 256.0
}

/// Whether a product of two such numbers, or of one with a weight, can neither overflow nor underflow.
#[inline(always)]
fn moderate(x: f32) -> bool {
    (1e-18..1e18).contains(&x.abs())
}

/// Multiplying by a power of two is exact. So where the factors are such, as V4's are, they go into
/// the inputs once for all rows of a tile, with the same bits.
#[inline(always)]
pub fn lone<S: Floats>(s: S, task: &Task, ahead: usize, scratch: &mut Vec<f32>) {
    let (weight, x) = (&task.weight, task.input(0));
    let safe = x.iter().fold(true, |safe, &x| safe & (moderate(x) | (x == 0.0)));
    // SAFETY: all results are written through it.
    let results = unsafe { task.results() };
    for band in task.rows.start / TILE..task.rows.end.div_ceil(TILE) {
        let rows = task.rows.start.max(band * TILE)..task.rows.end.min((band + 1) * TILE);
        let results = &mut results[rows.start - task.rows.start..];
        let factors = (0..x.len().div_ceil(TILE)).map(|run| factor(weight, rows.start, run));
        if safe && factors.clone().all(|factor| moderate(factor) && factor.to_bits() << 9 == 0) {
            let scaled = aligned_room(scratch, x.len());
            for ((scaled, x), factor) in scaled.chunks_mut(TILE).zip(x.chunks(TILE)).zip(factors) {
                scaled.iter_mut().zip(x).for_each(|(scaled, x)| *scaled = x * factor);
            }
            products::<S, false>(s, weight, rows, ahead, scaled, results);
        } else {
            products::<S, true>(s, weight, rows, ahead, x, results);
        }
    }
}

/// A run of each row, as f16.
#[repr(align(64))]
struct Halves([[[u16; STEP]; ROWS]; TILE / STEP]);

/// The rows share their factors.
#[inline(always)]
fn products<S: Floats, const FACTORS: bool>(
    s: S,
    weight: &View,
    rows: Range<usize>,
    ahead: usize,
    x: &[f32],
    out: &mut [f32],
) {
    assert!(x.len() == weight.cols() && x.len().is_multiple_of(STEP));
    let Halves(halves) = &mut Halves([[[0; STEP]; ROWS]; TILE / STEP]);
    for tile in spaced(rows.clone(), ROWS) {
        let data = tile.lanes(weight.data(), x.len(), ROWS);
        let mut sums = [s.splat8(0.0); ROWS];
        for (run, x) in x.as_chunks::<STEP>().0.chunks(TILE / STEP).enumerate() {
            for r in 0..ROWS {
                (0..TILE).step_by(64).for_each(|at| s.prefetch(data.at(r, run * TILE + at + ahead)));
            }
            for (step, halves) in halves[..x.len()].iter_mut().enumerate() {
                for (r, halves) in halves.iter_mut().enumerate() {
                    // SAFETY: each row has a byte for each input.
                    *halves = unsafe { s.load16_e4m3(data.at(r, run * TILE + step * STEP)) };
                }
            }
            let factor = s.splat8(if FACTORS { factor(weight, rows.start, run) } else { 1.0 });
            // Widening from memory spares the shuffles that widening from registers needs.
            for (halves, x) in black_box(&*halves).iter().zip(x) {
                for half in [0, LANES] {
                    for (sum, halves) in sums.iter_mut().zip(halves) {
                        // SAFETY: both arrays have a whole step.
                        let (weights, x) = unsafe {
                            (
                                s.load8_f16(halves[half..].as_ptr().cast()),
                                s.load8_f32(x[half..].as_ptr().cast()),
                            )
                        };
                        *sum = s.fma8(if FACTORS { s.mul8(weights, factor) } else { weights }, x, *sum);
                    }
                }
            }
        }
        for (r, total) in s.totals8(sums).into_iter().enumerate() {
            out[tile.row(r) - rows.start] = total;
        }
    }
}
