//! Integer weights times rounded activations: one kernel for every format and token count.
//!
//! A block of each of a tile's rows is decoded into registers once, and then meets all tokens.

use std::marker::PhantomData;

use forebay_device::reference::matmul::CHUNK;
use forebay_format::{BLOCK, Format, Grouping};

use super::decoders::{self, Blocks, Decoder, Sink, Tile};
use super::{MOST_TOKENS, Scratch, Task};
use crate::simd::{MOST_LANES, Simd, compiled_for};

/// A block of rounded activations, as the kernel reads it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Prepared {
    codes: [i8; BLOCK],
    scale: f32,
    /// For each group: what undoes the coding, or the bits of what multiplies the minimum.
    extra: [u32; 2],
}

pub fn multiply<S: Simd>(s: S, task: &Task, scratch: &mut Scratch) {
    macro_rules! decoders {
        ($($format:ident)*) => {
            match task.weight.format() {
                $(Format::$format => run::<S, decoders::$format>(s, task, scratch),)*
                other => unreachable!("{other} has no vector decoder"),
            }
        };
    }
    decoders!(
        Fp4 Nvfp4 Mxfp4 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K
        Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S Iq4Nl Iq4Xs
    )
}

fn run<S: Simd, D: Decoder>(s: S, task: &Task, scratch: &mut Scratch) {
    if scratch.needs(task) {
        compiled_for!(s, prepare::<S, D>(s, task, &mut scratch.prepared));
    }
    // With one token known at compile time, its sums stay in registers.
    match task.tokens.len() {
        1 => compiled_for!(s, tiles::<S, D, 1>(s, task, &scratch.prepared, 1)),
        tokens => compiled_for!(s, tiles::<S, D, MOST_TOKENS>(s, task, &scratch.prepared, tokens)),
    }
}

#[inline(always)]
fn grouping<D: Decoder>() -> Grouping {
    const { D::FORMAT.grouping().unwrap() }
}

/// Rounds the task's inputs, as `[block][token]`.
#[inline(always)]
fn prepare<S: Simd, D: Decoder>(s: S, task: &Task, prepared: &mut Vec<Prepared>) {
    let tokens = task.tokens.len();
    let len = task.weight.cols() / BLOCK * tokens;
    prepared.resize(len.max(prepared.len()), Prepared::default());
    for token in 0..tokens {
        for (block, x) in task.input(token).as_chunks().0.iter().enumerate() {
            let x = s.round(x, D::EVENS_FIRST);
            let [first, second] = x.sums;
            let whole = [first[0] + second[0], first[1] + second[1]];
            let mut extra = [0; 2];
            for (extra, sums) in
                extra.iter_mut().zip(if grouping::<D>().width == BLOCK { [whole; 2] } else { x.sums })
            {
                *extra = match grouping::<D>().minimum {
                    true => (-(f32::from(sums[0] + sums[1]) * x.scale)).to_bits(),
                    false => s.correction(D::CODING, sums),
                };
            }
            prepared[block * tokens + token] = Prepared { codes: x.codes, scale: x.scale, extra };
        }
    }
}

/// Adds each block's terms to every token's sum for the chunk.
struct Terms<'a, S: Simd, D> {
    s: S,
    x: &'a [Prepared],
    sums: &'a mut [S::F],
    /// Walks through the next tile, which directly follows this one, at the pace of this one.
    ahead: *const u8,
    decoder: PhantomData<D>,
}

impl<S: Simd, D: Decoder> Sink<S> for Terms<'_, S, D> {
    #[inline(always)]
    fn take(&mut self, blocks: &Blocks<S>) {
        let s = self.s;
        let step = const { D::FORMAT.row_bytes(CHUNK * BLOCK) * S::LANES / CHUNK };
        for line in 0..step.div_ceil(64) {
            s.prefetch(self.ahead.wrapping_add(line * 64));
        }
        self.ahead = self.ahead.wrapping_add(step);

        let Grouping { width, minimum } = grouping::<D>();
        let x;
        (x, self.x) = self.x.split_at(self.sums.len());
        for (sum, x) in self.sums.iter_mut().zip(x) {
            for group in 0..BLOCK / width {
                let codes = &blocks.codes[group * width / 4..][..width / 4];
                let dot = s.dot(D::CODING, codes, &x.codes[group * width..][..width], x.extra[group]);
                *sum = s.fma(s.convert(dot), s.mul(blocks.scales[group], s.splat(x.scale)), *sum);
                if minimum {
                    *sum = s.fma(blocks.minimums[group], s.splat(f32::from_bits(x.extra[group])), *sum);
                }
            }
        }
    }
}

#[inline(always)]
fn tiles<S: Simd, D: Decoder, const ROOM: usize>(s: S, task: &Task, x: &[Prepared], tokens: usize) {
    let weight = task.weight;
    assert_eq!(weight.format(), D::FORMAT);
    let blocks = weight.cols() / BLOCK;
    let (sums, totals) = (&mut [s.splat(0.0); ROOM][..tokens], &mut [s.splat(0.0); ROOM][..tokens]);
    for first in task.rows.clone().step_by(S::LANES) {
        let rows = S::LANES.min(task.rows.end - first);
        let nowhere = [std::ptr::null(); MOST_LANES];
        let mut tile = Tile { data: nowhere, scales: nowhere, factor: weight.factor() };
        for lane in 0..S::LANES {
            // Spare lanes repeat the last row.
            let row = first + lane.min(rows - 1);
            tile.data[lane] = weight.data()[row * D::FORMAT.row_bytes(weight.cols())..].as_ptr();
            if const { D::FORMAT.scale_plane().is_some() } {
                tile.scales[lane] = weight.row_scales(row).as_ptr();
                let len = weight.row_scales(row).len();
                (0..len)
                    .step_by(64)
                    .for_each(|at| s.prefetch(tile.scales[lane].wrapping_add(S::LANES * len + at)));
            }
        }
        let ahead = tile.data[0].wrapping_add(S::LANES * D::FORMAT.row_bytes(weight.cols()));
        let mut terms = Terms::<S, D> { s, x, sums, ahead, decoder: PhantomData };
        for chunk in (0..blocks).step_by(CHUNK) {
            // SAFETY: the view has `D`'s format and whole units, and the tile points at its rows.
            unsafe { D::chunk(s, &tile, chunk..blocks.min(chunk + CHUNK), &mut terms) };
            for (total, sum) in totals.iter_mut().zip(terms.sums.iter_mut()) {
                *total = s.add(*total, std::mem::replace(sum, s.splat(0.0)));
            }
        }
        for (token, total) in totals.iter_mut().enumerate() {
            let mut lanes = [0.0; MOST_LANES];
            // SAFETY: the array holds a vector.
            unsafe { s.store(lanes.as_mut_ptr(), std::mem::replace(total, s.splat(0.0))) };
            match rows == S::LANES {
                true => task.write(token, first, &lanes[..S::LANES]),
                false => task.write(token, first, &lanes[..rows]),
            }
        }
    }
}
