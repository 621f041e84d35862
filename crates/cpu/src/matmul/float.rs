//! Weights of any format times f32 activations, in tiles of four rows by up to three tokens.

use std::ops::Range;

use forebay_device::reference::math::LANES;
use forebay_format::{BLOCK, Format, View};

use super::{INPUT_BYTES, MOST_TOKENS, Scratch, Task, float_ahead, fp8, integer, paired, spaced};
use crate::float_room;
use crate::simd::{Floats, Lanes, Simd, aligned_room, compiled_for};

pub const ROWS: usize = 4;
const TOKENS: usize = 3;

/// The columns must be a multiple of this.
pub const STEP: usize = 2 * LANES;

/// Rows are cut at multiples of this, since no format has a longer unit or run.
const GRAIN: usize = 256;

/// Weights that are decoded at one time. They stay in the first-level cache.
const DECODED: usize = 4096;

/// Rows whose partial sums are carried from one range of columns to the next.
pub const CARRIED_ROWS: usize = 64;

pub const SCRATCH_BYTES: usize = (paired::DECODED + CARRIED_ROWS * MOST_TOKENS * LANES) * size_of::<f32>();

/// A format whose rows are read as they are stored.
trait Plain: Copy {
    const BYTES: usize;
    /// Columns over which [`Plain::factor`] is constant.
    const RUN: usize = usize::MAX;
    /// Bytes before the weights of each run.
    const HEADER: usize = 0;
    /// Whether the rows were written just now, and need no prefetching.
    const CACHED: bool = false;

    /// The first or second eight of [`STEP`] weights.
    ///
    /// # Safety
    /// All of them are readable at `at`.
    unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, factor: S::Eight) -> S::Eight;

    /// What multiplies the weights in a run of a row.
    ///
    /// # Safety
    /// The run's header is readable at `at`.
    #[inline(always)]
    unsafe fn factor<S: Floats>(self, s: S, _: &View, _row: usize, _run: usize, _at: *const u8) -> S::Eight {
        s.splat8(1.0)
    }
}

macro_rules! plain {
    ($name:ident, $bytes:literal, $load:ident $(, cached: $cached:literal)?) => {
        #[derive(Clone, Copy)]
        struct $name;

        impl Plain for $name {
            const BYTES: usize = $bytes;
            $(const CACHED: bool = $cached;)?

            #[inline(always)]
            unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, _: S::Eight) -> S::Eight {
                // SAFETY: the caller vouches for the bytes.
                unsafe { s.$load(at.add(half * LANES * $bytes)) }
            }
        }
    };
}

plain!(F32, 4, load8_f32);
plain!(Decoded, 4, load8_f32, cached: true);
plain!(F16, 2, load8_f16);
plain!(Bf16, 2, load8_bf16);

#[derive(Clone, Copy)]
struct Fp8;

impl Plain for Fp8 {
    const BYTES: usize = 1;
    const RUN: usize = fp8::TILE;

    #[inline(always)]
    unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, factor: S::Eight) -> S::Eight {
        // SAFETY: the caller vouches for the bytes.
        s.mul8(unsafe { s.load8_f16(s.load16_e4m3(at)[half * LANES..].as_ptr().cast()) }, factor)
    }

    #[inline(always)]
    unsafe fn factor<S: Floats>(self, s: S, weight: &View, row: usize, run: usize, _: *const u8) -> S::Eight {
        s.splat8(fp8::factor(weight, row, run))
    }
}

/// What GGUF files use for the small matrices whose inputs are never rounded.
#[derive(Clone, Copy)]
struct Q8_0;

impl Plain for Q8_0 {
    const BYTES: usize = 1;
    const RUN: usize = BLOCK;
    const HEADER: usize = 2;

    #[inline(always)]
    unsafe fn load<S: Floats>(s: S, at: *const u8, half: usize, factor: S::Eight) -> S::Eight {
        // SAFETY: the caller vouches for the bytes.
        s.mul8(unsafe { s.load8_i8(at.add(half * LANES)) }, factor)
    }

    #[inline(always)]
    unsafe fn factor<S: Floats>(self, s: S, _: &View, _: usize, _: usize, at: *const u8) -> S::Eight {
        // SAFETY: the caller vouches for the bytes.
        unsafe { s.splat8_f16(at) }
    }
}

/// Whether [`multiply`] takes this matrix.
pub fn takes(weight: &View) -> bool {
    weight.cols().is_multiple_of(STEP) && !matches!(weight.format(), Format::I32 | Format::I64)
}

pub fn multiply<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    assert!(takes(&task.weight));
    let f = s.floats();
    match (task.weight.format(), task.tokens.len()) {
        _ if paired::pays::<S>(task) => paired::multiply(s, task, scratch),
        (Format::F32, _) => in_place(s, F32, task, scratch),
        (Format::F16, _) => in_place(s, F16, task, scratch),
        (Format::Bf16, _) => in_place(s, Bf16, task, scratch),
        (Format::Fp8(_) | Format::Fp8Whole(_), 1) => {
            compiled_for!(f, fp8::lone(f, task, float_ahead::<S>(), &mut scratch.decoded))
        }
        (Format::Q8_0, 1) => compiled_for!(f, lone(f, Q8_0, task, float_ahead::<S>())),
        _ => decoded(s, task, scratch),
    }
}

/// Writes the weights of some rows, `stride` apart. Unless the matrix is one that [`multiply`] takes, the
/// columns are all of them. Otherwise they may begin and end at multiples of [`GRAIN`].
pub fn decode<S: Simd>(
    s: S,
    weight: &View,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &mut [f32],
    stride: usize,
) {
    let f = s.floats();
    macro_rules! by_row {
        (|$row:ident, $out:ident| $body:expr) => {
            compiled_for!(
                f,
                for ($row, out) in rows.zip(out.chunks_mut(stride)) {
                    let $out = &mut out[..cols.len()];
                    $body
                }
            )
        };
    }
    match weight.format() {
        _ if !takes(weight) => by_row!(|row, out| weight.decode_row(row, out)),
        Format::F32 => by_row!(|row, out| widen(f, F32, weight, row, cols.start, out)),
        Format::F16 => by_row!(|row, out| widen(f, F16, weight, row, cols.start, out)),
        Format::Bf16 => by_row!(|row, out| widen(f, Bf16, weight, row, cols.start, out)),
        Format::Fp8(_) | Format::Fp8Whole(_) => {
            by_row!(|row, out| widen(f, Fp8, weight, row, cols.start, out))
        }
        Format::Q8_0 => by_row!(|row, out| widen(f, Q8_0, weight, row, cols.start, out)),
        _ => integer::decode(s, weight, rows, cols, out, stride),
    }
}

fn in_place<S: Simd, P: Plain>(s: S, format: P, task: &Task, scratch: &mut Scratch) {
    let f = s.floats();
    if task.tokens.len() == 1 {
        return compiled_for!(f, lone(f, format, task, float_ahead::<S>()));
    }
    let stride = task.weight.cols() * P::BYTES;
    for (cols, rows) in parts(task, usize::MAX) {
        let data = &task.weight.data()[rows.start * stride + cols.start * P::BYTES..];
        Panel { task, data, stride, first_carried: rows.start, rows, cols }
            .multiply::<S::Floats, P>(f, &mut scratch.carried);
    }
}

/// Decoding costs more than the products of a tile, so all tokens share it.
fn decoded<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    let (weight, format) = (&task.weight, task.weight.format());
    for (cols, all) in parts(task, DECODED / S::LANES) {
        let (height, bytes) = (DECODED / cols.len() / S::LANES * S::LANES, format.row_bytes(cols.len()));
        for first in all.clone().step_by(height) {
            let rows = first..all.end.min(first + height);
            for row in rows.clone() {
                let ahead = (row + height) * format.row_bytes(weight.cols()) + format.row_bytes(cols.start);
                for at in (ahead..ahead + bytes).step_by(64) {
                    s.prefetch(weight.data().as_ptr().wrapping_add(at));
                }
            }
            let decoded = aligned_room(&mut scratch.decoded, rows.len() * cols.len());
            decode(s, weight, rows.clone(), cols.clone(), decoded, cols.len());
            let (data, stride) = (bytemuck::cast_slice(decoded), cols.len() * Decoded::BYTES);
            Panel { task, data, stride, first_carried: all.start, rows, cols: cols.clone() }
                .multiply::<S::Floats, Decoded>(s.floats(), &mut scratch.carried);
        }
    }
}

/// Cuts a task into ranges of at most `widest` columns whose inputs stay in the cache, and gives their rows.
pub fn parts(task: &Task, widest: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let (cols, rows) = (task.weight.cols(), task.rows.clone());
    let width = widest.min(INPUT_BYTES / size_of::<f32>() / task.tokens.len());
    let (width, height) =
        if cols <= width { (cols, rows.len()) } else { (width / GRAIN * GRAIN, CARRIED_ROWS) };
    rows.clone().step_by(height).flat_map(move |row| {
        (0..cols).step_by(width).map(move |col| (col..cols.min(col + width), row..rows.end.min(row + height)))
    })
}

/// Decodes a row from column `start`.
#[inline(always)]
fn widen<S: Floats, P: Plain>(s: S, format: P, weight: &View, row: usize, start: usize, out: &mut [f32]) {
    assert!(start.is_multiple_of(GRAIN) && start + out.len() <= weight.cols());
    let mut at = weight.row_data(row)[weight.format().row_bytes(start)..].as_ptr();
    for (run, out) in (start / P::RUN..).zip(out.chunks_mut(P::RUN)) {
        // SAFETY: the row has these runs, and each array has a whole step.
        unsafe {
            let factor = format.factor(s, weight, row, run, at);
            at = at.add(P::HEADER);
            for out in out.as_chunks_mut::<STEP>().0 {
                for half in 0..2 {
                    s.store8(out.as_mut_ptr().add(half * LANES), P::load(s, at, half, factor));
                }
                at = at.add(STEP * P::BYTES);
            }
        }
    }
}

#[inline(always)]
fn lone<S: Floats, P: Plain>(s: S, format: P, task: &Task, ahead: usize) {
    let (weight, x) = (&task.weight, task.input(0).as_chunks::<STEP>().0);
    // SAFETY: all results are written through it.
    let results = unsafe { task.results() };
    for tile in spaced(task.rows.clone(), ROWS) {
        let data = tile.lanes(weight.data(), weight.format().row_bytes(weight.cols()), ROWS);
        let (mut sums, mut at) = ([s.splat8(0.0); ROWS], 0);
        for (run, x) in x.chunks(P::RUN / STEP).enumerate() {
            let mut factors = sums;
            for (r, factor) in factors.iter_mut().enumerate() {
                // SAFETY: each row has a run for these inputs.
                *factor = unsafe { format.factor(s, weight, tile.row(r), run, data.at(r, at)) };
            }
            at += P::HEADER;
            let lines = x.chunks_exact(P::RUN.min(64 / P::BYTES) / STEP);
            let rest = lines.remainder();
            for line in lines {
                (0..ROWS).for_each(|r| s.prefetch(data.at(r, at + ahead)));
                // SAFETY: the run has as many weights of `P::BYTES` as it has inputs.
                at = unsafe { add_steps::<S, P>(s, data, at, factors, line, &mut sums) };
            }
            // SAFETY: as above.
            at = unsafe { add_steps::<S, P>(s, data, at, factors, rest, &mut sums) };
        }
        for (r, total) in s.totals8(sums).into_iter().enumerate() {
            results[tile.row(r) - task.rows.start] = total;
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
    factors: [S::Eight; ROWS],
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

/// Some rows and columns of a task, in a format without factors.
struct Panel<'a> {
    task: &'a Task<'a>,
    data: &'a [u8],
    stride: usize,
    rows: Range<usize>,
    cols: Range<usize>,
    /// The row whose partial sums come first among those that are carried.
    first_carried: usize,
}

impl Panel<'_> {
    fn multiply<S: Floats, P: Plain>(&self, s: S, carried: &mut Vec<f32>) {
        assert!((self.rows.len() - 1) * self.stride + self.cols.len() * P::BYTES <= self.data.len());
        let (tokens, whole) = (self.task.tokens.len(), self.cols.len() == self.task.weight.cols());
        let carried = float_room(carried, if whole { 0 } else { tokens * CARRIED_ROWS * LANES });
        let carried = carried.as_chunks_mut().0;
        for token in (0..tokens).step_by(TOKENS) {
            match tokens - token {
                1 => compiled_for!(s, self.tiles::<S, P, 1>(s, token, carried)),
                2 => compiled_for!(s, self.tiles::<S, P, 2>(s, token, carried)),
                _ => compiled_for!(s, self.tiles::<S, P, TOKENS>(s, token, carried)),
            }
        }
    }

    #[inline(always)]
    fn tiles<S: Floats, P: Plain, const T: usize>(&self, s: S, token: usize, carried: &mut [[f32; LANES]]) {
        let (task, cols, zero) = (self.task, self.cols.len(), s.splat8(0.0));
        let x: [&[f32]; T] = std::array::from_fn(|t| &task.input(token + t)[self.cols.clone()]);
        for first in self.rows.clone().step_by(ROWS) {
            let count = ROWS.min(self.rows.end - first);
            // Spare rows repeat the last one.
            let data: [*const u8; ROWS] = std::array::from_fn(|r| {
                self.data.as_ptr().wrapping_add((first - self.rows.start + r.min(count - 1)) * self.stride)
            });
            // The next tile, if it is all of one piece.
            let ahead =
                data[0].wrapping_add(if self.stride == cols * P::BYTES { ROWS * self.stride } else { 0 });
            let place = token * CARRIED_ROWS + (first - self.first_carried) * T;
            let mut sums = [[zero; ROWS]; T];
            if self.cols.start > 0 {
                for (sum, from) in sums.as_flattened_mut().iter_mut().zip(&carried[place..][..T * ROWS]) {
                    // SAFETY: the array has eight entries.
                    *sum = unsafe { s.load8_f32(from.as_ptr().cast()) };
                }
            }
            for col in (0..cols / STEP).map(|step| step * STEP) {
                for line in 0..if P::CACHED { 0 } else { ROWS * STEP * P::BYTES / 64 } {
                    s.prefetch(ahead.wrapping_add(col * ROWS * P::BYTES + line * 64));
                }
                unrolled!(for half in [0, 1] {
                    let mut inputs = [zero; T];
                    for t in 0..T {
                        // SAFETY: each input has `cols` entries.
                        inputs[t] = unsafe { s.load8_f32(x[t].as_ptr().add(col + half * LANES).cast()) };
                    }
                    for r in 0..ROWS {
                        // SAFETY: `multiply` checked that each row has `cols` weights of `P::BYTES`.
                        let weights = unsafe { P::load(s, data[r].add(col * P::BYTES), half, zero) };
                        for t in 0..T {
                            sums[t][r] = s.settle8(s.fma8(weights, inputs[t], sums[t][r]));
                        }
                    }
                });
            }
            if self.cols.end < task.weight.cols() {
                for (&sum, to) in sums.as_flattened().iter().zip(&mut carried[place..][..T * ROWS]) {
                    // SAFETY: the array has eight entries.
                    unsafe { s.store8(to.as_mut_ptr(), sum) };
                }
                continue;
            }
            let mut totals = [[0.0; ROWS]; T];
            for t in 0..T {
                totals[t] = s.totals8(sums[t]);
            }
            for (t, totals) in totals.iter().enumerate() {
                match count == ROWS {
                    true => task.write(token + t, first, totals),
                    false => task.write(token + t, first, &totals[..count]),
                }
            }
        }
    }
}
