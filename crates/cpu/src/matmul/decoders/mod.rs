//! The vector decoders of the integer formats. Each lane decodes a row of its own, so no kernel sums
//! across lanes, and the vector's width cannot change a bit.
//!
//! The scalar decoders in `forebay-format` describe the layouts. Every `unsafe` call here reads
//! within the unit that [`Decoder::chunk`]'s caller vouches for.
#![allow(clippy::undocumented_unsafe_blocks)]

/// `[0, 1, .. 7].map(|index| body)`, without a closure that might not be inlined.
macro_rules! eight {
    (|$index:ident| $body:expr) => {
        eight!(@ $index, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $body:expr, $($value:literal)*) => {
        [$({ let $index: usize = $value; $body }),*]
    };
}

/// Declares the [`Decoder`] of the format of the same name. The body sees the byte `at` which the
/// chunk begins, and hands each of its blocks to `sink`.
macro_rules! decoder {
    ($format:ident, $coding:expr, |$s:ident, $tile:ident, $at:ident, $blocks:pat_param, $sink:ident| $body:block) => {
        pub struct $format;

        impl Decoder for $format {
            const FORMAT: Format = Format::$format;
            const CODING: Coding = $coding;

            #[inline(always)]
            unsafe fn chunk<S: Simd>(
                $s: S,
                $tile: &Tile,
                blocks: std::ops::Range<usize>,
                $sink: &mut impl Sink<S>,
            ) {
                let ($at, $blocks) = (Self::FORMAT.row_bytes(blocks.start * 32), blocks);
                unsafe { $body }
            }
        }
    };
}

mod grids;
mod nested;
mod small;

use std::ops::Range;

use forebay_format::Format;
pub use grids::*;
pub use nested::*;
pub use small::*;

use crate::simd::{Coding, Lanes, Simd};

const NIBBLES: u32 = 0x0f0f_0f0f;

/// 32 weights of each lane's row.
#[derive(Clone, Copy)]
pub struct Blocks<S: Simd> {
    /// Vector `i` holds codes `4 * i..4 * i + 4`.
    pub codes: [S::I; 8],
    /// For each group.
    pub scales: [S::F; 2],
    /// For each group, if the format has them.
    pub minimums: [S::F; 2],
}

impl<S: Simd> Blocks<S> {
    #[inline(always)]
    pub fn scaled(codes: [S::I; 8], scale: S::F) -> Self {
        Self::halves(codes, [scale; 2])
    }

    #[inline(always)]
    fn halves(codes: [S::I; 8], scales: [S::F; 2]) -> Self {
        Self { codes, scales, minimums: scales }
    }
}

/// Takes the blocks of a chunk in order, each with its index in the chunk.
pub trait Sink<S: Simd> {
    /// Whether it takes the codes of a [`Decoder::BYTEWISE`] format in the order of [`Simd::loose32`].
    const LOOSE: bool;

    fn take(&mut self, index: usize, blocks: &Blocks<S>);
}

/// The rows that the lanes decode.
#[derive(Clone, Copy)]
pub struct Tile {
    pub data: Lanes,
    pub scales: Lanes,
    /// The matrix's.
    pub factor: f32,
}

pub trait Decoder {
    const FORMAT: Format;
    const CODING: Coding;
    /// The codes of each half come as weights 0, 2, .. and then 1, 3, ..
    const EVENS_FIRST: bool = matches!(Self::FORMAT, Format::Fp4 | Format::Nvfp4);

    /// Each code comes from the same byte of some runs of 32, so the decoder keeps any order of bytes.
    const BYTEWISE: bool =
        matches!(Self::FORMAT, Format::Q2K | Format::Q3K | Format::Q4K | Format::Q5K | Format::Q6K);

    /// Decodes the blocks of one chunk.
    ///
    /// # Safety
    /// The tile's rows have this format, and `blocks` is a chunk of them.
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>);
}

/// Codes from `-offset` to at most `offset`.
const fn centred(offset: u8) -> Coding {
    Coding::Unsigned { offset, largest: offset }
}

const fn up_to(largest: u8) -> Coding {
    Coding::Unsigned { offset: 0, largest }
}

/// A table for [`Simd::lookup`].
const fn plus(levels: [i8; 16], offset: i8) -> [u8; 16] {
    let (mut table, mut code) = ([0; 16], 0);
    while code < 16 {
        table[code] = (levels[code] + offset) as u8;
        code += 1;
    }
    table
}

/// The low nibbles of 16 bytes, then their high ones.
#[inline(always)]
unsafe fn nibbles<S: Simd>(s: S, rows: &Lanes, at: usize) -> [S::I; 8] {
    let bytes = unsafe { s.gather16(rows, at) };
    eight!(|i| s.and(s.shr(bytes[i % 4], i / 4 * 4), NIBBLES))
}

/// The f16 in the low or high half of each lane.
#[inline(always)]
fn f16<S: Simd>(s: S, word: S::I, half: usize) -> S::F {
    s.widen_f16(if half == 0 { s.and(word, 0xffff) } else { s.shr(word, 16) })
}

/// Field `index` of each lane, of `bits` bits.
#[inline(always)]
fn field<S: Simd>(s: S, word: S::I, bits: usize, index: usize) -> S::I {
    s.and(s.shr(word, index * bits), (1 << bits) - 1)
}

/// The same field of each byte, moved to bit `to`.
#[inline(always)]
fn byte_fields<S: Simd>(s: S, bytes: S::I, bits: usize, index: usize, to: usize) -> S::I {
    s.shl(s.and(s.shr(bytes, index * bits), ((1 << bits) - 1) * 0x0101_0101), to)
}

/// Makes byte `j` of vector `index` `value` or 0, by bit `4 * index + j` of a word of flags.
#[inline(always)]
fn flagged<S: Simd>(s: S, flags: S::I, index: usize, value: u8) -> S::I {
    s.where_set(s.spread(flags, index / 2), 0x0804_0201 << (index % 2 * 4), value)
}
