//! Formats of 256 weights with a code for each, whose groups have small integer scales under an f16 factor.

use std::array::from_fn;

use super::codebooks::IQ4_LEVELS;
use super::{BLOCK, Block, field, look_up, split_nibbles};
use crate::floats::f16_at;

/// 0: a byte for each 16 weights, with the scale in its low nibble and the minimum in its high one.
/// 16: bit pairs. 80: the scales' f16 factor. 82: the minimums'.
#[inline(always)]
pub fn q2_k(unit: &[u8], part: usize) -> Block {
    Block {
        codes: bit_pairs(&unit[16..], part).map(|code| code as i8),
        scales: from_fn(|half| f16_at(unit, 80) * f32::from(unit[part * 2 + half] & 15)),
        minimums: from_fn(|half| f16_at(unit, 82) * f32::from(unit[part * 2 + half] >> 4)),
    }
}

/// 0: the third bits, of which each byte has one for every part. 32: bit pairs. Codes are offset by 4.
/// 96: the low nibbles of 16 scales. 104: their high bit pairs. Scales are offset by 32. 108: an f16 factor.
#[inline(always)]
pub fn q3_k(unit: &[u8], part: usize) -> Block {
    let low = bit_pairs(&unit[32..], part);
    let scale = |group: usize| {
        let low = (unit[96 + group % 8] >> (group / 8 * 4)) & 15;
        let high = (unit[104 + group % 4] >> (group / 4 * 2)) & 3;
        (low | high << 4) as i8 - 32
    };
    Block::halves(
        from_fn(|i| (low[i] | ((unit[i] >> part) & 1) << 2) as i8 - 4),
        from_fn(|half| f16_at(unit, 108) * f32::from(scale(part * 2 + half))),
    )
}

/// 0: factors and scales, as in [`with_minimum`]. 16: nibbles.
#[inline(always)]
pub fn q4_k(unit: &[u8], part: usize) -> Block {
    with_minimum(unit, part, &unit[16..], &[0; BLOCK])
}

/// 0: factors and scales, as in [`with_minimum`]. 16: fifth bits. 48: nibbles.
#[inline(always)]
pub fn q5_k(unit: &[u8], part: usize) -> Block {
    with_minimum(unit, part, &unit[48..], &unit[16..])
}

/// 0: nibbles. 128: bit pairs. Codes are offset by 32. 192: 16 signed scales. 208: an f16 factor.
#[inline(always)]
pub fn q6_k(unit: &[u8], part: usize) -> Block {
    let low = &unit[part / 4 * 64 + part % 2 * BLOCK..][..BLOCK];
    let high = bit_pairs(&unit[128..], part);
    Block::halves(
        from_fn(|i| (((low[i] >> (part % 4 / 2 * 4)) & 15) | high[i] << 4) as i8 - 32),
        from_fn(|half| f16_at(unit, 208) * f32::from(unit[192 + part * 2 + half] as i8)),
    )
}

/// 0: an f16 factor. 2: the high bit pairs of 8 scales. 4: their low nibbles. Scales are offset by 32.
/// 8: 16 bytes of split nibbles for each part.
#[inline(always)]
pub fn iq4_xs(unit: &[u8], part: usize) -> Block {
    let scale = (field(&unit[4..], 4, part) | field(&unit[2..], 2, part) << 4) as i8 - 32;
    Block::scaled(
        look_up(IQ4_LEVELS, split_nibbles(&unit[8 + part * 16..])),
        f16_at(unit, 0) * f32::from(scale),
    )
}

/// Each 32 bytes serve four parts, the first in their lowest bits.
#[inline(always)]
fn bit_pairs(bytes: &[u8], part: usize) -> [u8; BLOCK] {
    let bytes = &bytes[part / 4 * BLOCK..][..BLOCK];
    from_fn(|i| (bytes[i] >> (part % 4 * 2)) & 3)
}

/// Two f16 factors, then eight 6-bit scales and minimums in 12 bytes. Each 32 bytes of `nibbles`
/// serve two parts, and each byte of `fifth` has one bit for every part.
#[inline(always)]
fn with_minimum(unit: &[u8], part: usize, nibbles: &[u8], fifth: &[u8]) -> Block {
    let packed = &unit[4..16];
    let (scale, minimum) = if part < 4 {
        (packed[part] & 63, packed[part + 4] & 63)
    } else {
        let low = packed[part + 4];
        ((low & 15) | (packed[part - 4] >> 6) << 4, (low >> 4) | (packed[part] >> 6) << 4)
    };
    let (nibbles, fifth) = (&nibbles[part / 2 * BLOCK..][..BLOCK], &fifth[..BLOCK]);
    Block {
        codes: from_fn(|i| (((nibbles[i] >> (part % 2 * 4)) & 15) | ((fifth[i] >> part) & 1) << 4) as i8),
        scales: [f16_at(unit, 0) * f32::from(scale); 2],
        minimums: [f16_at(unit, 2) * f32::from(minimum); 2],
    }
}
