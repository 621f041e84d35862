//! Formats of 256 weights in which an index picks a run of eight or four from a grid.
//!
//! Each begins with an f16 factor, except IQ1_M. A stored scale `s` stands for `2 * s + 1`.

use std::array::from_fn;

use super::codebooks::{IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};
use super::{BLOCK, Block, field};
use crate::floats::f16_at;

/// 2: the low bytes of 32 indices. 34: a u16 for each part, with the three high bits of its four indices,
/// a 3-bit scale, and a bit that makes the shift negative.
#[inline(always)]
pub fn iq1_s(unit: &[u8], part: usize) -> Block {
    let word = u16_at(unit, 34 + part * 2);
    let indices = from_fn(|run| usize::from(unit[2 + part * 4 + run]) | ((word >> (run * 3)) & 7) << 8);
    Block::scaled(shifted(indices, [word >> 15 != 0; 4]), f16_at(unit, 0) * odd((word >> 12) & 7) * 0.125)
}

/// 0: the low bytes of 32 indices. 32: a nibble for each, with its three high bits and a bit that makes the
/// shift negative. 48: four u16, each with four 3-bit scales and then a nibble of the f16, lowest first.
#[inline(always)]
pub fn iq1_m(unit: &[u8], part: usize) -> Block {
    let factor = (0..4).map(|i| u16::from(unit[49 + i * 2] >> 4) << (i * 4)).sum::<u16>();
    let factor = f16_at(&factor.to_le_bytes(), 0);
    let high: [u8; 4] = from_fn(|run| field(&unit[32..], 4, part * 4 + run));
    let indices = from_fn(|run| usize::from(unit[part * 4 + run]) | usize::from(high[run] & 7) << 8);
    let scales = u16_at(unit, 48 + part / 2 * 2) >> (part % 2 * 6);
    Block::halves(
        shifted(indices, high.map(|nibble| nibble & 8 != 0)),
        from_fn(|half| factor * odd((scales >> (half * 3)) & 7) * 0.125),
    )
}

/// 2: for each part four indices of a byte, then [`signs_and_scale`].
#[inline(always)]
pub fn iq2_xxs(unit: &[u8], part: usize) -> Block {
    let (signs, scale) = signs_and_scale(unit, 6 + part * 8);
    let runs: [_; 4] = from_fn(|run| IQ2_XXS_GRID[usize::from(unit[2 + part * 8 + run])].to_le_bytes());
    Block::scaled(signed(runs.as_flattened(), &signs), f16_at(unit, 0) * scale * 0.125)
}

/// 2: 32 u16, each a 9-bit index and then seven signs. 66: 16 nibbles of scales.
#[inline(always)]
pub fn iq2_xs(unit: &[u8], part: usize) -> Block {
    let words: [_; 4] = from_fn(|run| u16_at(unit, 2 + part * 8 + run * 2));
    let runs = words.map(|word| IQ2_XS_GRID[word & 511].to_le_bytes());
    Block::halves(
        signed(runs.as_flattened(), &words.map(|word| with_parity(word >> 9))),
        from_fn(|half| f16_at(unit, 0) * odd(field(&unit[66..], 4, part * 2 + half).into()) * 0.125),
    )
}

/// 2: the low bytes of 32 indices. 34: 256 signs. 66: the indices' high bit pairs. 74: 16 nibbles of scales.
#[inline(always)]
pub fn iq2_s(unit: &[u8], part: usize) -> Block {
    let index = |run: usize| usize::from(unit[2 + run]) | usize::from(field(&unit[66..], 2, run)) << 8;
    let runs: [_; 4] = from_fn(|run| IQ2_S_GRID[index(part * 4 + run)].to_le_bytes());
    Block::halves(
        signed(runs.as_flattened(), &unit[34 + part * 4..]),
        from_fn(|half| f16_at(unit, 0) * odd(field(&unit[74..], 4, part * 2 + half).into()) * 0.125),
    )
}

/// 2: 64 indices of a byte. 66: [`signs_and_scale`] for each part.
#[inline(always)]
pub fn iq3_xxs(unit: &[u8], part: usize) -> Block {
    let (signs, scale) = signs_and_scale(unit, 66 + part * 4);
    let runs: [_; 8] = from_fn(|run| IQ3_XXS_GRID[usize::from(unit[2 + part * 8 + run])].to_le_bytes());
    Block::scaled(signed(runs.as_flattened(), &signs), f16_at(unit, 0) * scale * 0.25)
}

/// 2: the low bytes of 64 indices. 66: their ninth bits. 74: 256 signs. 106: 8 nibbles of scales.
#[inline(always)]
pub fn iq3_s(unit: &[u8], part: usize) -> Block {
    let index = |run: usize| usize::from(unit[2 + run]) | usize::from(field(&unit[66..], 1, run)) << 8;
    let runs: [_; 8] = from_fn(|run| IQ3_S_GRID[index(part * 8 + run)].to_le_bytes());
    let scale = odd(field(&unit[106..], 4, part).into());
    Block::scaled(signed(runs.as_flattened(), &unit[74 + part * 4..]), f16_at(unit, 0) * scale)
}

#[inline(always)]
fn u16_at(unit: &[u8], at: usize) -> usize {
    u16::from_le_bytes([unit[at], unit[at + 1]]).into()
}

#[inline(always)]
fn odd(scale: usize) -> f32 {
    (2 * scale + 1) as f32
}

/// Four runs of IQ1's grid, each shifted by 1 or -1.
#[inline(always)]
fn shifted(indices: [usize; 4], negative: [bool; 4]) -> [i8; BLOCK] {
    let runs = indices.map(|index| IQ1_GRID[index].to_le_bytes());
    from_fn(|i| runs[i / 8][i % 8] as i8 + if negative[i / 8] { -1 } else { 1 })
}

/// A u32 with seven signs for each of four runs of eight, then a 4-bit scale.
#[inline(always)]
fn signs_and_scale(unit: &[u8], at: usize) -> ([u8; 4], f32) {
    let word = u16_at(unit, at) | u16_at(unit, at + 2) << 16;
    (from_fn(|run| with_parity((word >> (run * 7)) & 127)), odd(word >> 28))
}

/// The eighth sign makes the number of negative weights even.
#[inline(always)]
fn with_parity(seven: usize) -> u8 {
    seven as u8 | (seven.count_ones() as u8 & 1) << 7
}

/// Bit `i` of `signs` makes weight `i` negative.
#[inline(always)]
fn signed(magnitudes: &[u8], signs: &[u8]) -> [i8; BLOCK] {
    from_fn(|i| if field(signs, 1, i) == 0 { magnitudes[i] as i8 } else { -(magnitudes[i] as i8) })
}
