//! Weights of any format times f32 activations, in tiles of four rows by up to three tokens.

use std::ops::Range;

use forebay_device::reference::math::LANES;
use forebay_format::{Format, Scale, View};

use super::{AHEAD, Scratch, Task, spaced};
use crate::float_room;
use crate::simd::{Floats, Lanes, compiled_for};

pub const ROWS: usize = 4;
pub const TOKENS: usize = 3;

/// The columns must be a multiple of this.
pub const STEP: usize = 2 * LANES;

/// A format whose rows are read as they are stored.
trait Plain: Copy {
    const BYTES: usize;
    /// Columns over which [`Plain::factor`] is constant.
    const RUN: usize = usize::MAX;

    /// The first or second eight of [`STEP`] weights.
    ///
    /// # Safety
    /// All of them are readable at `at`.
    unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, factor: f32) -> S::Eight;

    /// What multiplies the weights in a run of a row.
    #[inline(always)]
    fn factor(self, _weight: &View, _row: usize, _run: usize) -> f32 {
        1.0
    }
}

macro_rules! plain {
    ($name:ident, $bytes:literal, $load:ident) => {
        #[derive(Clone, Copy)]
        struct $name;

        impl Plain for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, _: f32) -> S::Eight {
                // SAFETY: the caller vouches for the bytes.
                unsafe { s.$load(at.add(half * LANES * $bytes)) }
            }
        }
    };
}

plain!(F32, 4, load8_f32);
plain!(F16, 2, load8_f16);
plain!(Bf16, 2, load8_bf16);

/// With the type of its tiles' scales, or with one factor for the whole matrix.
#[derive(Clone, Copy)]
struct Fp8(Option<Scale>);

impl Plain for Fp8 {
    const BYTES: usize = 1;
    const RUN: usize = 128;

    #[inline(always)]
    unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, factor: f32) -> S::Eight {
        // SAFETY: the caller vouches for the bytes.
        s.mul8(unsafe { s.load16_e4m3(at) }[half], s.splat8(factor))
    }

    #[inline(always)]
    fn factor(self, weight: &View, row: usize, run: usize) -> f32 {
        let Some(scale) = self.0 else { return weight.factor() * 256.0 };
        // The tiles are square.
        scale.read(weight.scales(), row / Self::RUN * weight.cols().div_ceil(Self::RUN) + run) * 256.0
    }
}

pub fn multiply<S: Floats>(s: S, task: &Task, scratch: &mut Scratch) {
    let (weight, rows) = (&task.weight, task.rows.clone());
    assert!(weight.cols().is_multiple_of(STEP));
    let fp8 = match weight.format() {
        Format::F32 => return panel(s, F32, task, weight, rows, 0),
        Format::F16 => return panel(s, F16, task, weight, rows, 0),
        Format::Bf16 => return panel(s, Bf16, task, weight, rows, 0),
        Format::Fp8(scale) => Some(Fp8(Some(scale))),
        Format::Fp8Whole(_) => Some(Fp8(None)),
        _ => None,
    };
    if let (Some(fp8), 1) = (fp8, task.tokens.len()) {
        return compiled_for!(s, lone(s, fp8, task, weight, rows, 0));
    }
    // Decoding costs more than the products of a tile, so all tokens share it.
    let cols = weight.cols();
    for first in rows.clone().step_by(ROWS) {
        let count = ROWS.min(rows.end - first);
        let decoded = float_room(&mut scratch.decoded, count * cols);
        compiled_for!(s, {
            for (row, out) in (first..).zip(decoded.chunks_exact_mut(cols)) {
                let data = weight.row_data(row);
                (0..data.len())
                    .step_by(64)
                    .for_each(|at| s.prefetch(data.as_ptr().wrapping_add(data.len() + at)));
                match fp8 {
                    Some(fp8) => widen(s, fp8, weight, row, out),
                    None => weight.decode_row(row, out),
                }
            }
        });
        let decoded = View::new(Format::F32, count, cols, bytemuck::cast_slice(decoded), &[]);
        panel(s, F32, task, &decoded, 0..count, first);
    }
}

#[inline(always)]
fn widen<S: Floats>(s: S, format: Fp8, weight: &View, row: usize, out: &mut [f32]) {
    for (run, (data, out)) in weight.row_data(row).chunks(Fp8::RUN).zip(out.chunks_mut(Fp8::RUN)).enumerate()
    {
        let factor = format.factor(weight, row, run);
        for (data, out) in data.as_chunks::<STEP>().0.iter().zip(out.as_chunks_mut::<STEP>().0) {
            for half in 0..2 {
                // SAFETY: both arrays have a whole step.
                unsafe {
                    s.store8(out.as_mut_ptr().add(half * LANES), Fp8::load(s, data.as_ptr(), half, factor))
                };
            }
        }
    }
}

/// Multiplies rows of `weight`, which has no factors, and whose row 0 is the task's row `base`.
fn panel<S: Floats, P: Plain>(s: S, format: P, task: &Task, weight: &View, rows: Range<usize>, base: usize) {
    assert_eq!(weight.format().row_bytes(1), P::BYTES);
    for token in (0..task.tokens.len()).step_by(TOKENS) {
        let rows = rows.clone();
        match task.tokens.len() - token {
            1 if token == 0 => compiled_for!(s, lone(s, format, task, weight, rows, base)),
            1 => compiled_for!(s, tiles::<S, P, 1>(s, task, weight, rows, base, token)),
            2 => compiled_for!(s, tiles::<S, P, 2>(s, task, weight, rows, base, token)),
            _ => compiled_for!(s, tiles::<S, P, TOKENS>(s, task, weight, rows, base, token)),
        }
    }
}

#[inline(always)]
fn lone<S: Floats, P: Plain>(s: S, format: P, task: &Task, weight: &View, rows: Range<usize>, base: usize) {
    let (cols, x) = (weight.cols(), task.input(0).as_chunks::<STEP>().0);
    for tile in spaced(rows, ROWS) {
        let data = tile.lanes(weight.data(), cols * P::BYTES, ROWS);
        let (mut sums, mut at) = ([s.splat8(0.0); ROWS], 0);
        for (run, x) in x.chunks(P::RUN / STEP).enumerate() {
            let mut factors = [1.0; ROWS];
            for (r, factor) in factors.iter_mut().enumerate() {
                *factor = format.factor(weight, tile.row(r), run);
            }
            let lines = x.chunks_exact(64 / P::BYTES / STEP);
            let rest = lines.remainder();
            for line in lines {
                (0..ROWS).for_each(|r| s.prefetch(data.at(r, at + AHEAD)));
                // SAFETY: each row has as many weights of `P::BYTES` as the input has entries.
                at = unsafe { add_steps::<S, P>(s, data, at, factors, line, &mut sums) };
            }
            // SAFETY: as above.
            at = unsafe { add_steps::<S, P>(s, data, at, factors, rest, &mut sums) };
        }
        for (r, total) in s.totals8(sums).into_iter().enumerate() {
            task.write(0, base + tile.row(r), &[total]);
        }
    }
}

/// Returns the byte after those that it used.
///
/// # Safety
/// Each row has a weight for each input, from byte `at` on.
#[inline(always)]
unsafe fn add_steps<S: Floats, P: Plain>(
    s: S,
    rows: Lanes,
    mut at: usize,
    factors: [f32; ROWS],
    x: &[[f32; STEP]],
    sums: &mut [S::Eight; ROWS],
) -> usize {
    for x in x {
        for r in 0..ROWS {
            for half in 0..2 {
                // SAFETY: by the contract, and the array has a whole step.
                let (weights, x) = unsafe {
                    (
                        P::load(s, rows.at(r, at), half, factors[r]),
                        s.load8_f32(x[half * LANES..].as_ptr().cast()),
                    )
                };
                sums[r] = s.settle8(s.fma8(weights, x, sums[r]));
            }
        }
        at += STEP * P::BYTES;
    }
    at
}

#[inline(always)]
fn tiles<S: Floats, P: Plain, const T: usize>(
    s: S,
    task: &Task,
    weight: &View,
    rows: Range<usize>,
    base: usize,
    token: usize,
) {
    let cols = weight.cols();
    let x: [&[f32]; T] = std::array::from_fn(|t| &task.input(token + t)[..cols]);
    for first in rows.clone().step_by(ROWS) {
        let count = ROWS.min(rows.end - first);
        // Spare rows repeat the last one.
        let data: [*const u8; ROWS] =
            std::array::from_fn(|r| weight.data()[(first + r.min(count - 1)) * cols * P::BYTES..].as_ptr());
        let ahead = data[0].wrapping_add(ROWS * cols * P::BYTES);
        let mut sums = [[s.splat8(0.0); ROWS]; T];
        for col in (0..cols / STEP).map(|step| step * STEP) {
            for line in 0..ROWS * STEP * P::BYTES / 64 {
                s.prefetch(ahead.wrapping_add(col * ROWS * P::BYTES + line * 64));
            }
            unrolled!(for half in [0, 1] {
                let mut inputs = [s.splat8(0.0); T];
                for t in 0..T {
                    // SAFETY: each input has `cols` entries.
                    inputs[t] = unsafe { s.load8_f32(x[t].as_ptr().add(col + half * LANES).cast()) };
                }
                for r in 0..ROWS {
                    // SAFETY: each row has `cols` weights of `P::BYTES`.
                    let weights = unsafe { P::load(s, data[r].add(col * P::BYTES), half, 1.0) };
                    for t in 0..T {
                        sums[t][r] = s.settle8(s.fma8(weights, inputs[t], sums[t][r]));
                    }
                }
            });
        }
        let mut totals = [[0.0; ROWS]; T];
        for t in 0..T {
            totals[t] = s.totals8(sums[t]);
        }
        for (t, totals) in totals.iter().enumerate() {
            match count == ROWS {
                true => task.write(token + t, base + first, totals),
                false => task.write(token + t, base + first, &totals[..count]),
            }
        }
    }
}
