//! Formats of 256 weights in which an index picks a run of eight or four from a grid.
//!
//! A grid has at most eight levels. Here an entry is one word of their numbers, weight `j` in the
//! low nibble of byte `j` and weight `4 + j` in the high one. Bit 3 of a nibble takes the sign, and
//! one lookup then gives the code.

use forebay_format::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};

use super::*;
use crate::simd::Table;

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
            Table::new(words)
        }
    };
}

const IQ1: &Table<2048> = numbered!(IQ1_GRID, [-8, 0, 8]);
/// Each level plus 1, or with bit 3 minus 1.
const IQ1_CODES: [u8; 16] = plus([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], 9);

const IQ2_LEVELS: [i8; 16] = mirrored([8, 25, 43, 0, 0, 0, 0, 0]);
const IQ2_XXS: &Table<256> = numbered!(IQ2_XXS_GRID, IQ2_LEVELS);
const IQ2_XS: &Table<512> = numbered!(IQ2_XS_GRID, IQ2_LEVELS);
const IQ2_S: &Table<1024> = numbered!(IQ2_S_GRID, IQ2_LEVELS);
const IQ2_CODES: [u8; 16] = plus(IQ2_LEVELS, 43);

const IQ3_XXS_LEVELS: [i8; 16] = mirrored([4, 12, 20, 28, 36, 44, 52, 62]);
const IQ3_XXS: &Table<256> = numbered!(IQ3_XXS_GRID, IQ3_XXS_LEVELS);
const IQ3_S_LEVELS: [i8; 16] = mirrored([1, 3, 5, 7, 9, 11, 13, 15]);
const IQ3_S: &Table<512> = numbered!(IQ3_S_GRID, IQ3_S_LEVELS);

const fn mirrored(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut number) = ([0; 16], 0);
    while number < 8 {
        (levels[number], levels[number + 8]) = (magnitudes[number], -magnitudes[number]);
        number += 1;
    }
    levels
}

/// Splits entries of eight into vectors of four.
#[inline(always)]
fn split<S: Simd>(s: S, entries: [S::I; 4]) -> [S::I; 8] {
    eight!(|i| byte_fields(s, entries[i / 2], 4, i % 2, 0))
}

/// `factor * (2 * stored + 1) * step`.
#[inline(always)]
fn odd<S: Simd>(s: S, factor: S::F, stored: S::I, step: f32) -> S::F {
    s.mul(s.mul(factor, s.convert(s.add_bits(s.shl(stored, 1), 1))), s.splat(step))
}

/// The scales of a block's halves, from two fields of `bits`.
#[inline(always)]
fn odd_pair<S: Simd>(s: S, factor: S::F, pair: S::I, bits: usize) -> [S::F; 2] {
    [odd(s, factor, field(s, pair, bits, 0), 0.125), odd(s, factor, field(s, pair, bits, 1), 0.125)]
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

/// Four indices in 16-bit fields: the even ones, then the odd ones. Each is a byte of `low`, with
/// `bits` of `high` above it. Those lie `stride` apart.
#[inline(always)]
fn joined<S: Simd>(s: S, low: S::I, high: S::I, bits: usize, stride: usize) -> [S::I; 2] {
    let (two, above) = ((1 << (2 * stride)) - 1, ((1 << bits) - 1) * 0x0100_0100);
    let high = s.or(s.and(high, two), s.and(s.shl(high, 16 - 2 * stride), two << 16));
    eight!(@ odd, s.or(s.and(s.shr(low, odd * 8), 0x00ff_00ff), s.and(s.shl(high, 8 - odd * stride), above)), 0 1)
}

/// The entries of [`joined`] indices, which must lie in the table.
#[inline(always)]
unsafe fn joined_entries<S: Simd, const LEN: usize>(
    s: S,
    table: &Table<LEN>,
    [even, odd]: &[S::I; 2],
) -> [S::I; 4] {
    let ([a, c], [b, d]) = unsafe { (s.entries(table, even), s.entries(table, odd)) };
    [a, b, c, d]
}

/// Puts a chunk's indices in memory before any is used. A scalar load of a vector that was stored just
/// before stalls for longer than the lookups take.
#[inline(always)]
fn stored<T>(indices: &T) -> &T {
    std::hint::black_box(indices)
}

decoder!(Iq1S, centred(9), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (d, low, words) = (s.gather_f16(rows, at), s.gather32(rows, at + 2), s.gather16(rows, at + 34));
    let words = eight!(|part| s.shr(words[part / 2], part % 2 * 16));
    let indices = eight!(|part| joined(s, low[part], words[part], 3, 3));
    for (part, (indices, &word)) in stored(&indices).iter().zip(&words).enumerate() {
        let negative = s.where_set(s.spread(word, 1), 0x8080_8080, 0x88);
        let entries = joined_entries(s, IQ1, indices);
        let numbers = split(s, eight!(@ run, s.or(entries[run], negative), 0 1 2 3));
        let codes = eight!(|i| s.lookup(IQ1_CODES, numbers[i]));
        sink.take(part, &Blocks::scaled(codes, odd(s, d, field(s, word, 3, 4), 0.125)));
    }
});

decoder!(Iq1M, centred(9), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (low, high) = (s.gather32(rows, at), s.gather16(rows, at + 32));
    let high = eight!(|part| s.shr(high[part / 2], part % 2 * 16));
    let indices = eight!(|part| joined(s, low[part], high[part], 3, 4));
    let indices = stored(&indices);
    let scales = [s.gather4(rows, at + 48), s.gather4(rows, at + 52)];
    let mut d = s.splat_bits(0);
    for nibble in 0..4 {
        d = s.or(d, s.shl(field(s, scales[nibble / 2], 4, 3 + nibble % 2 * 4), nibble * 4));
    }
    let d = s.widen_f16(d);
    let pairs = eight!(|part| s.shr(scales[part / 4], part / 2 % 2 * 16 + part % 2 * 6));
    for part in 0..8 {
        let mut entries = joined_entries(s, IQ1, &indices[part]);
        for (run, entry) in entries.iter_mut().enumerate() {
            *entry =
                s.or(*entry, s.where_set(s.spread(high[part], run / 2), 0x0808_0808 << (run % 2 * 4), 0x88));
        }
        let numbers = split(s, entries);
        sink.take(
            part,
            &Blocks::halves(eight!(|i| s.lookup(IQ1_CODES, numbers[i])), odd_pair(s, d, pairs[part], 3)),
        );
    }
});

decoder!(Iq2Xxs, centred(43), |s, tile, at, _, sink| {
    let words = [s.gather32(&tile.data, at + 2), s.gather32(&tile.data, at + 34)];
    let (words, d) = (stored(&words), s.gather_f16(&tile.data, at));
    for (part, [indices, word]) in words.as_flattened().as_chunks().0.iter().enumerate() {
        let numbers = split(s, s.entries(IQ2_XXS, indices));
        let codes = signed(s, numbers, packed_signs(s, *word), IQ2_CODES);
        sink.take(part, &Blocks::scaled(codes, odd(s, d, s.shr(*word, 28), 0.125)));
    }
});

decoder!(Iq2Xs, centred(43), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let words = [s.gather32(rows, at + 2), s.gather32(rows, at + 34)];
    let words: &[[S::I; 2]] = words.as_flattened().as_chunks().0;
    let indices = eight!(|part| [s.and(words[part][0], 0x01ff_01ff), s.and(words[part][1], 0x01ff_01ff)]);
    let indices = stored(&indices);
    let signs = eight!(|part| {
        let [a, b] = words[part];
        let first = s.or(s.and(s.shr(a, 9), 0x7f), s.and(s.shr(a, 17), 0x7f00));
        with_parity(s, s.or(first, s.or(s.and(s.shl(b, 7), 0x7f_0000), s.and(s.shr(b, 1), 0x7f00_0000))))
    });
    let (d, scales) = (s.gather_f16(rows, at), [s.gather4(rows, at + 66), s.gather4(rows, at + 70)]);
    let pairs = eight!(|part| s.shr(scales[part / 4], part % 4 * 8));
    for part in 0..8 {
        let ([a, b], [c, e]) = (s.entries(IQ2_XS, &indices[part][0]), s.entries(IQ2_XS, &indices[part][1]));
        let numbers = split(s, [a, b, c, e]);
        sink.take(
            part,
            &Blocks::halves(signed(s, numbers, signs[part], IQ2_CODES), odd_pair(s, d, pairs[part], 4)),
        );
    }
});

decoder!(Iq2S, centred(43), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let (low, rest) = (s.gather32(rows, at + 2), s.gather16(rows, at + 66));
    let indices = eight!(|part| joined(s, low[part], s.shr(rest[part / 4], part % 4 * 8), 2, 2));
    let indices = stored(&indices);
    let (d, signs) = (s.gather_f16(rows, at), s.gather32(rows, at + 34));
    let pairs = eight!(|part| s.shr(rest[2 + part / 4], part % 4 * 8));
    for part in 0..8 {
        let numbers = split(s, joined_entries(s, IQ2_S, &indices[part]));
        sink.take(
            part,
            &Blocks::halves(signed(s, numbers, signs[part], IQ2_CODES), odd_pair(s, d, pairs[part], 4)),
        );
    }
});

decoder!(Iq3Xxs, centred(62), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let indices = [s.gather32(rows, at + 2), s.gather32(rows, at + 34)];
    let indices: &[[S::I; 2]] = stored(&indices).as_flattened().as_chunks().0;
    let (d, words) = (s.gather_f16(rows, at), s.gather32(rows, at + 66));
    let signs = eight!(|part| packed_signs(s, words[part]));
    for part in 0..8 {
        let halves = eight!(@ half, s.entries::<4, _>(IQ3_XXS, &indices[part][half]), 0 1);
        let numbers = eight!(|i| halves[i / 4][i % 4]);
        let codes = signed(s, numbers, signs[part], const { plus(IQ3_XXS_LEVELS, 62) });
        sink.take(part, &Blocks::scaled(codes, odd(s, d, s.shr(words[part], 28), 0.25)));
    }
});

decoder!(Iq3S, centred(15), |s, tile, at, _, sink| {
    let rows = &tile.data;
    let low = [s.gather32(rows, at + 2), s.gather32(rows, at + 34)];
    let ninth = [s.gather4(rows, at + 66), s.gather4(rows, at + 70)];
    let indices = eight!(@ half, eight!(|i| joined(s, low[half][i], s.shr(ninth[half], i * 4), 1, 1)), 0 1);
    let indices: &[[[S::I; 2]; 2]] = stored(&indices).as_flattened().as_chunks().0;
    let (d, signs, scales) = (s.gather_f16(rows, at), s.gather32(rows, at + 74), s.gather4(rows, at + 106));
    for part in 0..8 {
        let halves = eight!(@ half, joined_entries(s, IQ3_S, &indices[part][half]), 0 1);
        let numbers = eight!(|i| halves[i / 4][i % 4]);
        let codes = signed(s, numbers, signs[part], const { plus(IQ3_S_LEVELS, 15) });
        sink.take(part, &Blocks::scaled(codes, odd(s, d, field(s, scales, 4, part), 1.0)));
    }
});
