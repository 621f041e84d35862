//! Formats of 256 weights in which an index picks a run of eight or four from a grid.
//!
//! A grid has at most eight levels. Here an entry is one word of their numbers, weight `j` in the
//! low nibble of byte `j` and weight `4 + j` in the high one. Bit 3 of a nibble takes the sign, and
//! one lookup then gives the code.

use forebay_format::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};

use super::*;

/// A grid as words of level numbers.
macro_rules! numbered {
    ($grid:ident, $levels:expr) => {
        &const {
            let (mut words, mut entry) = ([0u32; $grid.len()], 0);
            while entry < words.len() {
                let (bytes, mut weight) = ($grid[entry].to_le_bytes(), 0);
                while weight < bytes.len() {
                    let mut number = 0;
                    while $levels[number] != bytes[weight] as i8 {
                        number += 1;
                    }
                    words[entry] |= (number as u32) << (weight % 4 * 8 + weight / 4 * 4);
                    weight += 1;
                }
                entry += 1;
            }
            words
        }
    };
}

const IQ1: &[u32; 2048] = numbered!(IQ1_GRID, [-8, 0, 8]);
/// Each level plus 1, or with bit 3 minus 1.
const IQ1_CODES: [u8; 16] = plus([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], 9);

const IQ2_LEVELS: [i8; 16] = mirrored([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ2_XXS: &[u32; 256] = numbered!(IQ2_XXS_GRID, IQ2_LEVELS);
const IQ2_XS: &[u32; 512] = numbered!(IQ2_XS_GRID, IQ2_LEVELS);
const IQ2_S: &[u32; 1024] = numbered!(IQ2_S_GRID, IQ2_LEVELS);
const IQ2_CODING: Coding = Coding::Signed { largest: 43 };

const IQ3_XXS_LEVELS: [i8; 16] = mirrored([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_XXS: &[u32; 256] = numbered!(IQ3_XXS_GRID, IQ3_XXS_LEVELS);
const IQ3_S_LEVELS: [i8; 16] = mirrored([1, 3, 5, 7, 9, 11, 13, 15]);
const IQ3_S: &[u32; 512] = numbered!(IQ3_S_GRID, IQ3_S_LEVELS);

const fn mirrored(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut number) = ([0; 16], 0);
    while number < 8 {
        (levels[number], levels[number + 8]) = (magnitudes[number], -magnitudes[number]);
        number += 1;
    }
    levels
}

/// `[0, 1, 2, 3].map(|run| body)` gives entries of eight; this splits them into vectors of four.
macro_rules! runs {
    ($s:ident, |$run:ident| $body:expr) => {{
        let entries = eight!(@ $run, $body, 0 1 2 3);
        eight!(|i| byte_fields($s, entries[i / 2], 4, i % 2, 0))
    }};
}

/// `factor * (2 * stored + 1) * step`.
#[inline(always)]
fn odd<S: Simd>(s: S, factor: S::F, stored: S::I, step: f32) -> S::F {
    s.mul(s.mul(factor, s.convert(s.add_bits(s.shl(stored, 1), 1))), s.splat(step))
}

/// The codes of level numbers, negative where their bit of `signs` is set.
#[inline(always)]
fn signed<S: Simd>(s: S, numbers: [S::I; 8], signs: S::I, codes: [u8; 16]) -> [S::I; 8] {
    eight!(|i| s.lookup(codes, s.or(numbers[i], flagged(s, signs, i, 8))))
}

/// Adds to the seven signs in each byte the eighth, which makes their number even.
#[inline(always)]
fn with_parity<S: Simd>(s: S, sevens: S::I) -> S::I {
    const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    s.or(sevens, s.lookup(ODD, s.and(s.xor(sevens, s.shr(sevens, 4)), NIBBLES)))
}

/// The 32 signs that a word's four fields of seven stand for.
#[inline(always)]
fn packed_signs<S: Simd>(s: S, word: S::I) -> S::I {
    let halves = s.or(s.and(word, 0x3fff), s.and(s.shl(word, 2), 0x3fff_0000));
    with_parity(s, s.or(s.and(halves, 0x007f_007f), s.and(s.shl(halves, 1), 0x7f00_7f00)))
}

/// Byte `index` of `low`, with `high` above it.
#[inline(always)]
fn joined<S: Simd>(s: S, low: S::I, index: usize, high: S::I) -> S::I {
    s.or(field(s, low, 8, index), s.shl(high, 8))
}

decoder!(Iq1S, centred(9), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (d, low, words) =
        (f16(s, s.gather4(rows, at), 0), s.gather32(rows, at + 2), s.gather16(rows, at + 34));
    for (part, low) in low.into_iter().enumerate() {
        let word = s.shr(words[part / 2], part % 2 * 16);
        let numbers = runs!(s, |run| s.entries(IQ1, joined(s, low, run, field(s, word, 3, run))));
        let negative = s.where_set(s.spread(word, 1), 0x8080_8080, 8);
        let codes = eight!(|i| s.lookup(IQ1_CODES, s.or(numbers[i], negative)));
        sink.take(part, &Blocks::scaled(codes, odd(s, d, field(s, word, 3, 4), 0.125)));
    }
});

decoder!(Iq1M, centred(9), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (low, high) = (s.gather32(rows, at), s.gather16(rows, at + 32));
    let scales = [s.gather4(rows, at + 48), s.gather4(rows, at + 52)];
    let mut d = s.splat_bits(0);
    for nibble in 0..4 {
        d = s.or(d, s.shl(field(s, scales[nibble / 2], 4, 3 + nibble % 2 * 4), nibble * 4));
    }
    let d = s.widen_f16(d);
    for (part, low) in low.into_iter().enumerate() {
        let high = s.shr(high[part / 2], part % 2 * 16);
        let numbers = runs!(s, |run| {
            let entry = s.entries(IQ1, joined(s, low, run, s.and(s.shr(high, run * 4), 7)));
            s.or(entry, s.where_set(s.spread(high, run / 2), 0x0808_0808 << (run % 2 * 4), 0x88))
        });
        let pair = s.shr(scales[part / 4], part / 2 % 2 * 16 + part % 2 * 6);
        sink.take(
            part,
            &Blocks::halves(
                eight!(|i| s.lookup(IQ1_CODES, numbers[i])),
                [odd(s, d, field(s, pair, 3, 0), 0.125), odd(s, d, field(s, pair, 3, 1), 0.125)],
            ),
        );
    }
});

decoder!(Iq2Xxs, IQ2_CODING, |s, tile, at, _, sink| {
    let d = f16(s, s.gather4(&tile.data, at), 0);
    for pair in 0..4 {
        let words = s.gather16(&tile.data, at + 2 + pair * 16);
        for (index, &[indices, word]) in words.as_chunks().0.iter().enumerate() {
            let numbers = runs!(s, |run| s.entries(IQ2_XXS, field(s, indices, 8, run)));
            let codes = signed(s, numbers, packed_signs(s, word), const { plus(IQ2_LEVELS, 0) });
            sink.take(pair * 2 + index, &Blocks::scaled(codes, odd(s, d, s.shr(word, 28), 0.125)));
        }
    }
});

decoder!(Iq2Xs, IQ2_CODING, |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (d, scales) = (f16(s, s.gather4(rows, at), 0), [s.gather4(rows, at + 66), s.gather4(rows, at + 70)]);
    for pair in 0..4 {
        let words = s.gather16(rows, at + 2 + pair * 16);
        for (index, words) in words.as_chunks::<2>().0.iter().enumerate() {
            let numbers = runs!(s, |run| s.entries(IQ2_XS, s.shr(words[run / 2], run % 2 * 16)));
            let first = s.or(s.and(s.shr(words[0], 9), 0x7f), s.and(s.shr(words[0], 17), 0x7f00));
            let second = s.or(s.and(s.shl(words[1], 7), 0x7f_0000), s.and(s.shr(words[1], 1), 0x7f00_0000));
            let scales = s.shr(scales[pair / 2], pair % 2 * 16 + index * 8);
            sink.take(
                pair * 2 + index,
                &Blocks::halves(
                    signed(s, numbers, with_parity(s, s.or(first, second)), const { plus(IQ2_LEVELS, 0) }),
                    [odd(s, d, field(s, scales, 4, 0), 0.125), odd(s, d, field(s, scales, 4, 1), 0.125)],
                ),
            );
        }
    }
});

decoder!(Iq2S, IQ2_CODING, |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (d, low, signs) =
        (f16(s, s.gather4(rows, at), 0), s.gather32(rows, at + 2), s.gather32(rows, at + 34));
    let rest = s.gather16(rows, at + 66);
    for part in 0..8 {
        let (high, scales) = (s.shr(rest[part / 4], part % 4 * 8), s.shr(rest[2 + part / 4], part % 4 * 8));
        let numbers = runs!(s, |run| s.entries(IQ2_S, joined(s, low[part], run, s.shr(high, run * 2))));
        sink.take(
            part,
            &Blocks::halves(
                signed(s, numbers, signs[part], const { plus(IQ2_LEVELS, 0) }),
                [odd(s, d, field(s, scales, 4, 0), 0.125), odd(s, d, field(s, scales, 4, 1), 0.125)],
            ),
        );
    }
});

decoder!(Iq3Xxs, Coding::Signed { largest: 62 }, |s, tile, at, _, sink| {
    let (d, words) = (f16(s, s.gather4(&tile.data, at), 0), s.gather32(&tile.data, at + 66));
    for (pair, words) in words.as_chunks::<2>().0.iter().enumerate() {
        let indices = s.gather16(&tile.data, at + 2 + pair * 16);
        for (index, (indices, &word)) in indices.as_chunks::<2>().0.iter().zip(words).enumerate() {
            let numbers = eight!(|i| s.entries(IQ3_XXS, s.shr(indices[i / 4], i % 4 * 8)));
            let codes = signed(s, numbers, packed_signs(s, word), const { plus(IQ3_XXS_LEVELS, 0) });
            sink.take(pair * 2 + index, &Blocks::scaled(codes, odd(s, d, s.shr(word, 28), 0.25)));
        }
    }
});

decoder!(Iq3S, centred(15), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (d, ninth) = (f16(s, s.gather4(rows, at), 0), [s.gather4(rows, at + 66), s.gather4(rows, at + 70)]);
    let (signs, scales) = (s.gather32(rows, at + 74), s.gather4(rows, at + 106));
    for pair in 0..4 {
        let low = s.gather16(rows, at + 2 + pair * 16);
        for (index, low) in low.as_chunks::<2>().0.iter().enumerate() {
            let part = pair * 2 + index;
            let ninth = s.shr(ninth[part / 4], part % 4 * 8);
            let numbers = eight!(|i| s.entries(IQ3_S, joined(s, low[i / 4], i % 4, s.shr(ninth, i))));
            let codes = signed(s, numbers, signs[part], const { plus(IQ3_S_LEVELS, 15) });
            sink.take(part, &Blocks::scaled(codes, odd(s, d, field(s, scales, 4, part), 1.0)));
        }
    }
});
