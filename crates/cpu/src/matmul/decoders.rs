//! The vector decoders of the integer formats. Each lane decodes a row of its own, so no kernel sums
//! across lanes, and the vector's width cannot change a bit.
//!
//! `forebay-format` describes the layouts. Every `unsafe` call here reads within the block that
//! [`Decoder::chunk`]'s caller vouches for.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ops::Range;

use forebay_format::{FP4_DOUBLED, Format};

use crate::simd::{Coding, Lanes, Simd};

const NIBBLES: u32 = 0x0f0f_0f0f;

/// 32 weights of each lane's row.
pub struct Blocks<S: Simd> {
    /// Vector `i` holds codes `4 * i..4 * i + 4`.
    pub codes: [S::I; 8],
    /// For each group.
    pub scales: [S::F; 2],
    /// For each group, if the format has them.
    pub minimums: [S::F; 2],
}

/// Takes the blocks of a row in order.
pub trait Sink<S: Simd> {
    fn take(&mut self, blocks: &Blocks<S>);
}

/// The rows that the lanes decode.
pub struct Tile {
    pub data: Lanes,
    pub scales: Lanes,
}

pub trait Decoder {
    const FORMAT: Format;
    const CODING: Coding;
    /// Codes come as weights 0, 2, .. and then 1, 3, ..
    const EVENS_FIRST: bool = false;

    /// Decodes the blocks of one chunk.
    ///
    /// # Safety
    /// The tile's rows have this format, and `blocks` is a chunk of them.
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>);
}

/// The byte at which the unit that holds a block begins.
#[inline(always)]
fn unit<D: Decoder>(block: usize) -> usize {
    let (weights, bytes) = D::FORMAT.unit();
    block / (weights / 32) * bytes
}

#[inline(always)]
fn scaled<S: Simd>(codes: [S::I; 8], scale: S::F) -> Blocks<S> {
    Blocks { codes, scales: [scale; 2], minimums: [scale; 2] }
}

/// `[0, 1, .. 7].map(|index| body)`, without a closure that might not be inlined.
macro_rules! eight {
    (|$index:ident| $body:expr) => {
        eight!(@ $index, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $body:expr, $($value:literal)*) => {
        [$({ let $index: usize = $value; $body }),*]
    };
}

#[inline(always)]
unsafe fn gather32<S: Simd>(s: S, rows: &Lanes, at: usize) -> [S::I; 8] {
    let ([a, b, c, d], [e, f, g, h]) = unsafe { (s.gather16(rows, at), s.gather16(rows, at + 16)) };
    [a, b, c, d, e, f, g, h]
}

/// The low nibbles of 16 bytes, then their high ones.
#[inline(always)]
unsafe fn nibbles<S: Simd>(s: S, rows: &Lanes, at: usize) -> [S::I; 8] {
    let bytes = unsafe { s.gather16(rows, at) };
    eight!(|i| s.and(s.shr(bytes[i % 4], i / 4 * 4), NIBBLES))
}

/// The f16 that begins a unit.
#[inline(always)]
unsafe fn leading_f16<S: Simd>(s: S, rows: &Lanes, at: usize) -> S::F {
    s.widen_f16(s.and(unsafe { s.gather4(rows, at) }, 0xffff))
}

/// Byte `index` of each lane.
#[inline(always)]
fn byte<S: Simd>(s: S, word: S::I, index: usize) -> S::F {
    s.convert(s.and(s.shr(word, index * 8), 0xff))
}

const FP4_CODING: Coding = Coding::Unsigned { offset: 12, largest: 12 };

#[inline(always)]
fn fp4<S: Simd>(s: S, nibbles: [S::I; 8], exponents: S::I) -> Blocks<S> {
    const TABLE: [u8; 16] = {
        let (mut table, mut code) = ([0; 16], 0);
        while code < 16 {
            table[code] = (FP4_DOUBLED[code] + 12) as u8;
            code += 1;
        }
        table
    };
    let power = s.reinterpret(s.max(s.shl(exponents, 23), s.splat_bits(1 << 22)));
    scaled(eight!(|i| s.lookup(TABLE, nibbles[i])), s.mul(power, s.splat(0.5)))
}

pub struct Fp4;

impl Decoder for Fp4 {
    const FORMAT: Format = Format::Fp4;
    const CODING: Coding = FP4_CODING;
    const EVENS_FIRST: bool = true;

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        for block in blocks {
            let at = unit::<Self>(block);
            sink.take(&unsafe { fp4(s, nibbles(s, &tile.data, at), s.gather1(&tile.scales, block)) });
        }
    }
}

pub struct Mxfp4;

impl Decoder for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;
    const CODING: Coding = FP4_CODING;

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        for block in blocks {
            let at = unit::<Self>(block);
            sink.take(&unsafe {
                fp4(s, nibbles(s, &tile.data, at + 1), s.and(s.gather4(&tile.data, at), 0xff))
            });
        }
    }
}

pub struct Q8_0;

impl Decoder for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const CODING: Coding = Coding::Signed;

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        for block in blocks {
            let at = unit::<Self>(block);
            sink.take(&unsafe { scaled(gather32(s, &tile.data, at + 2), leading_f16(s, &tile.data, at)) });
        }
    }
}

pub struct Q5_0;

impl Decoder for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const CODING: Coding = Coding::Unsigned { offset: 16, largest: 16 };

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        const SIXTEEN_IF_SET: [u8; 16] = [0, 16, 16, 0, 16, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0];
        for block in blocks {
            let at = unit::<Self>(block);
            let (low, fifth) = unsafe { (nibbles(s, &tile.data, at + 6), s.gather4(&tile.data, at + 2)) };
            let codes = eight!(|i| {
                let bits = s.and(s.spread(s.shr(fifth, i % 2 * 4), i / 2), 0x0804_0201);
                s.or(low[i], s.lookup(SIXTEEN_IF_SET, bits))
            });
            sink.take(&scaled(codes, unsafe { leading_f16(s, &tile.data, at) }));
        }
    }
}

/// Q4_K, or with `FIFTH` bits Q5_K.
pub struct WithMinimum<const FIFTH: bool>;

impl<const FIFTH: bool> Decoder for WithMinimum<FIFTH> {
    const FORMAT: Format = if FIFTH { Format::Q5K } else { Format::Q4K };
    const CODING: Coding = Coding::Unsigned { offset: 0, largest: if FIFTH { 31 } else { 15 } };

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        let at = unit::<Self>(blocks.start);
        let [factors, a, b, c] = unsafe { s.gather16(&tile.data, at) };
        let (d, d_min) = (s.widen_f16(s.and(factors, 0xffff)), s.widen_f16(s.shr(factors, 16)));
        let scales = [s.and(a, 0x3f3f_3f3f), s.or(s.and(c, NIBBLES), s.and(s.shr(a, 2), 0x3030_3030))];
        let minimums =
            [s.and(b, 0x3f3f_3f3f), s.or(s.and(s.shr(c, 4), NIBBLES), s.and(s.shr(b, 2), 0x3030_3030))];
        let fifth = if FIFTH { unsafe { gather32(s, &tile.data, at + 16) } } else { [factors; 8] };
        for pair in 0..4 {
            let bytes = unsafe { gather32(s, &tile.data, at + if FIFTH { 48 } else { 16 } + pair * 32) };
            for nibble in 0..2 {
                let part = pair * 2 + nibble;
                let mut codes = eight!(|i| s.and(s.shr(bytes[i], nibble * 4), NIBBLES));
                if FIFTH {
                    codes = eight!(|i| s.or(codes[i], s.shl(s.and(s.shr(fifth[i], part), 0x0101_0101), 4)));
                }
                sink.take(&Blocks {
                    codes,
                    scales: [s.mul(d, byte(s, scales[part / 4], part % 4)); 2],
                    minimums: [s.mul(d_min, byte(s, minimums[part / 4], part % 4)); 2],
                });
            }
        }
    }
}

pub struct Q6K;

impl Decoder for Q6K {
    const FORMAT: Format = Format::Q6K;
    const CODING: Coding = Coding::Unsigned { offset: 32, largest: 32 };

    #[inline(always)]
    unsafe fn chunk<S: Simd>(s: S, tile: &Tile, blocks: Range<usize>, sink: &mut impl Sink<S>) {
        let (rows, at) = (&tile.data, unit::<Self>(blocks.start));
        let (scales, d) =
            unsafe { (s.gather16(rows, at + 192), s.widen_f16(s.shr(s.gather4(rows, at + 206), 16))) };
        for half in 0..2 {
            let low = unsafe { [gather32(s, rows, at + half * 64), gather32(s, rows, at + half * 64 + 32)] };
            let high = unsafe { gather32(s, rows, at + 128 + half * 32) };
            for quarter in 0..4 {
                let codes = eight!(|i| {
                    let low = s.and(s.shr(low[quarter % 2][i], quarter / 2 * 4), NIBBLES);
                    s.or(low, s.shl(s.and(s.shr(high[i], quarter * 2), 0x0303_0303), 4))
                });
                let pair = s.shl(scales[half * 2 + quarter / 2], 16 - quarter % 2 * 16);
                let scales =
                    [s.mul(d, s.convert(s.sar(s.shl(pair, 8), 24))), s.mul(d, s.convert(s.sar(pair, 24)))];
                sink.take(&Blocks { codes, scales, minimums: scales });
            }
        }
    }
}
