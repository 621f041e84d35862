//! A span of keys or values as f32, and the small product that attention and selection run on it.
//!
//! Lanes hold different results, so every sum runs in order, as the reference's does.

use forebay_device::reference::attention::SPAN;
use forebay_device::reference::state::Stored;

use crate::float_room;
use crate::simd::{Floats, Lanes, MOST_LANES, Simd, compiled_for};

/// Vectors in a row of a tile.
const VECTORS: usize = 4;

/// The stride of a staged row: whole tiles, and then a cache line so that rows spread over the cache.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(VECTORS * MOST_LANES) + 16
}

/// Up to [`SPAN`] rows, [`padded`] apart. Beyond the rows and columns last set lie stale numbers,
/// which only reach results that no one reads.
#[derive(Default)]
pub struct Stage {
    rows: Vec<f32>,
    width: usize,
}

impl Stage {
    /// Makes room for rows of `width`.
    pub fn reset(&mut self, width: usize) {
        self.width = width;
        float_room(&mut self.rows, SPAN * padded(width));
    }

    /// The rows from `row` on.
    pub fn from(&self, row: usize) -> Strided<'_> {
        Strided { entries: &self.rows[row * padded(self.width)..], stride: padded(self.width) }
    }

    #[inline(always)]
    pub fn set<S: Simd>(&mut self, s: S, row: usize, values: Stored) {
        let out = &mut self.rows[row * padded(self.width)..][..self.width];
        match values {
            Stored::F16(values) if values.len().is_multiple_of(8) => {
                for (out, values) in out.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0) {
                    // SAFETY: both have eight entries.
                    unsafe {
                        s.floats().store8(out.as_mut_ptr(), s.floats().load8_f16(values.as_ptr().cast()))
                    };
                }
            }
            _ => values.widen(out),
        }
    }

    /// The first `rows` rows as columns: `[width][SPAN]`.
    #[inline(always)]
    pub fn transposed<'a, S: Simd>(&self, s: S, rows: usize, out: &'a mut Vec<f32>) -> Strided<'a> {
        assert!(rows <= SPAN);
        let out = float_room(out, self.width.next_multiple_of(4) * SPAN);
        let stride = padded(self.width);
        for first in (0..rows).step_by(S::LANES) {
            let lanes = Lanes {
                first: self.rows[first * stride..][..S::LANES * stride].as_ptr().cast(),
                stride: stride * 4,
            };
            for (quad, out) in out.chunks_exact_mut(4 * SPAN).enumerate() {
                // SAFETY: the lanes divide the span, and rows are padded to a multiple of four.
                for (index, column) in unsafe { s.gather16(&lanes, quad * 16) }.into_iter().enumerate() {
                    // SAFETY: `first + S::LANES` is within the span.
                    unsafe { s.store(out.as_mut_ptr().add(index * SPAN + first), s.reinterpret(column)) };
                }
            }
        }
        Strided { entries: out, stride: SPAN }
    }
}

/// Rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub entries: &'a [f32],
    pub stride: usize,
}

/// `out = a * b`, where `a` is `[rows, depth]` and `b` is `[depth, cols]`. `cols` is rounded up to
/// whole tiles, which `b` and `out` must have room for.
pub fn product<S: Simd>(
    s: S,
    a: Strided,
    b: Strided,
    [rows, depth, cols]: [usize; 3],
    out: &mut [f32],
    stride: usize,
) {
    let cols = cols.next_multiple_of(VECTORS * S::LANES);
    let holds =
        |len: usize, stride: usize, rows: usize, cols: usize| rows > 0 && (rows - 1) * stride + cols <= len;
    assert!(holds(a.entries.len(), a.stride, rows, depth) && holds(b.entries.len(), b.stride, depth, cols));
    assert!(holds(out.len(), stride, rows, cols));
    compiled_for!(s, {
        for col in (0..cols).step_by(VECTORS * S::LANES) {
            let b = Strided { entries: &b.entries[col..], ..b };
            for row in (0..rows).step_by(3) {
                let (a, out) =
                    (Strided { entries: &a.entries[row * a.stride..], ..a }, &mut out[row * stride + col..]);
                // SAFETY: the assertions above cover every tile.
                unsafe {
                    match rows - row {
                        1 => tile::<S, 1>(s, a, b, depth, out, stride),
                        2 => tile::<S, 2>(s, a, b, depth, out, stride),
                        _ => tile::<S, 3>(s, a, b, depth, out, stride),
                    }
                }
            }
        }
    });
}

/// # Safety
/// `a` and `out` hold `ROWS` rows, `b` holds `depth`, and those of `b` and `out` are a tile wide.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize>(
    s: S,
    a: Strided,
    b: Strided,
    depth: usize,
    out: &mut [f32],
    stride: usize,
) {
    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    for k in 0..depth {
        let mut factors = [s.splat(0.0); ROWS];
        for (row, factor) in factors.iter_mut().enumerate() {
            // SAFETY: by the contract.
            *factor = s.splat(unsafe { *a.entries.get_unchecked(row * a.stride + k) });
        }
        for vector in 0..VECTORS {
            // SAFETY: by the contract.
            let b = unsafe { s.load(b.entries.as_ptr().add(k * b.stride + vector * S::LANES)) };
            for (sums, &factor) in sums.iter_mut().zip(&factors) {
                sums[vector] = s.fma(factor, b, sums[vector]);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            // SAFETY: by the contract.
            unsafe { s.store(out.as_mut_ptr().add(row * stride + vector * S::LANES), sum) };
        }
    }
}
