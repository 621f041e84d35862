//! Weights of any format times f32 activations, in tiles of four rows by up to three tokens.

use std::ops::Range;

use forebay_device::reference::math::LANES;
use forebay_format::{Format, Scale, View};

use super::{Scratch, Task};
use crate::float_room;
use crate::simd::{Simd, compiled_for};

const ROWS: usize = 4;
pub const TOKENS: usize = 3;

/// A format whose rows the kernel reads as they are stored.
trait Plain: Copy {
    const BYTES: usize;
    /// Columns over which [`Plain::factor`] is constant.
    const RUN: usize = usize::MAX;

    /// # Safety
    /// Eight weights are readable at `at`.
    unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::Eight;

    /// What multiplies the loaded weights in a run of a row.
    #[inline(always)]
    fn factor(self, _weight: &View, _row: usize, _run: usize) -> Option<f32> {
        None
    }
}

macro_rules! plain {
    ($name:ident, $bytes:literal, $load:ident) => {
        #[derive(Clone, Copy)]
        struct $name;

        impl Plain for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::Eight {
                // SAFETY: the caller vouches for the bytes.
                unsafe { s.$load(at) }
            }
        }
    };
}

plain!(F32, 4, load8_f32);
plain!(F16, 2, load8_f16);
plain!(Bf16, 2, load8_bf16);

#[derive(Clone, Copy)]
struct Fp8(Scale);

impl Plain for Fp8 {
    const BYTES: usize = 1;
    const RUN: usize = 128;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, at: *const u8) -> S::Eight {
        // SAFETY: the caller vouches for the bytes.
        unsafe { s.load8_e4m3(at) }
    }

    #[inline(always)]
    fn factor(self, weight: &View, row: usize, run: usize) -> Option<f32> {
        Some(self.0.read(weight.row_scales(row), run) * 256.0)
    }
}

/// The task's columns must be a multiple of [`LANES`].
pub fn multiply<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    let (weight, rows) = (&task.weight, task.rows.clone());
    match weight.format() {
        Format::F32 => panel(s, F32, task, weight, rows, 0),
        Format::F16 => panel(s, F16, task, weight, rows, 0),
        Format::Bf16 => panel(s, Bf16, task, weight, rows, 0),
        Format::Fp8(scale) if task.tokens.len() <= TOKENS => panel(s, Fp8(scale), task, weight, rows, 0),
        // Decoding costs more than the products of a tile, so all tokens share it.
        _ => {
            let cols = weight.cols();

            for first in rows.clone().step_by(ROWS) {
                let count = ROWS.min(rows.end - first);
                let decoded = float_room(&mut scratch.decoded, count * cols);
                compiled_for!(s, {
                    for (row, out) in decoded.chunks_exact_mut(cols).enumerate() {
                        weight.decode_row(first + row, out);
                    }
                });
                let decoded = View::new(Format::F32, count, cols, bytemuck::cast_slice(decoded), &[]);
                panel(s, F32, task, &decoded, 0..count, first);
            }
        }
    }
}

/// Multiplies rows of `weight`, whose row 0 is the task's row `base`.
fn panel<S: Simd, P: Plain>(s: S, format: P, task: &Task, weight: &View, rows: Range<usize>, base: usize) {
    assert!(weight.cols().is_multiple_of(LANES) && weight.format().row_bytes(1) == P::BYTES);
    for token in (0..task.tokens.len()).step_by(TOKENS) {
        let rows = rows.clone();
        match task.tokens.len() - token {
            1 => compiled_for!(s, tiles::<S, P, 1>(s, format, task, weight, rows, base, token)),
            2 => compiled_for!(s, tiles::<S, P, 2>(s, format, task, weight, rows, base, token)),
            _ => compiled_for!(s, tiles::<S, P, TOKENS>(s, format, task, weight, rows, base, token)),
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, P: Plain, const T: usize>(
    s: S,
    format: P,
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
        let row = |r: usize| first + r.min(count - 1);
        let data: [*const u8; ROWS] =
            std::array::from_fn(|r| weight.data()[row(r) * cols * P::BYTES..].as_ptr());
        let ahead = data[0].wrapping_add(ROWS * cols * P::BYTES);
        let mut sums = [[s.splat8(0.0); ROWS]; T];
        for (run, start) in (0..cols).step_by(P::RUN).enumerate() {
            let mut factors = [None; ROWS];
            for (r, factor) in factors.iter_mut().enumerate() {
                *factor = format.factor(weight, row(r), run);
            }
            for step in 0..P::RUN.min(cols - start) / LANES {
                let col = start + step * LANES;
                for line in 0..(ROWS * LANES * P::BYTES).div_ceil(64) {
                    s.prefetch(ahead.wrapping_add(col * ROWS * P::BYTES + line * 64));
                }
                let mut inputs = [s.splat8(0.0); T];
                for t in 0..T {
                    // SAFETY: each input has `cols` entries, a multiple of eight.
                    inputs[t] = unsafe { s.load8_f32(x[t].as_ptr().add(col).cast()) };
                }
                for r in 0..ROWS {
                    // SAFETY: each row has `cols` weights of `P::BYTES`.
                    let mut weights = unsafe { P::load(s, data[r].add(col * P::BYTES)) };
                    if let Some(factor) = factors[r] {
                        weights = s.mul8(weights, s.splat8(factor));
                    }
                    for t in 0..T {
                        sums[t][r] = s.fma8(weights, inputs[t], sums[t][r]);
                    }
                }
            }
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
