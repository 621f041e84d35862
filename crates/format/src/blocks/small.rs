//! Formats whose unit is one block of 32 weights.

use std::array::from_fn;

use super::codebooks::{FP4_DOUBLED, IQ4_LEVELS};
use super::{BLOCK, Block, field, look_up, split_nibbles};
use crate::floats::{e4m3, e8m0, f16_at};

/// 16 bytes of nibbles in sequence. The E8M0 scale comes from the plane.
#[inline(always)]
pub fn fp4(unit: &[u8], scale: u8) -> Block {
    Block::scaled(look_up(FP4_DOUBLED, from_fn(|i| field(unit, 4, i))), e8m0(scale) * 0.5)
}

/// 16 bytes of nibbles in sequence. The two E4M3 scales come from the plane.
#[inline(always)]
pub fn nvfp4(unit: &[u8], scales: &[u8], factor: f32) -> Block {
    let scales = from_fn(|half| e4m3(scales[half]) * factor * 0.5);
    Block::halves(look_up(FP4_DOUBLED, from_fn(|i| field(unit, 4, i))), scales)
}

/// 0: an E8M0 scale. 1: split nibbles.
#[inline(always)]
pub fn mxfp4(unit: &[u8]) -> Block {
    Block::scaled(look_up(FP4_DOUBLED, split_nibbles(&unit[1..])), e8m0(unit[0]) * 0.5)
}

/// 0: an f16 scale. 2: split nibbles.
#[inline(always)]
pub fn iq4_nl(unit: &[u8]) -> Block {
    Block::scaled(look_up(IQ4_LEVELS, split_nibbles(&unit[2..])), f16_at(unit, 0))
}

/// 0: an f16 scale. 2: split nibbles, offset by 8.
#[inline(always)]
pub fn q4_0(unit: &[u8]) -> Block {
    Block::scaled(split_nibbles(&unit[2..]).map(|code| code as i8 - 8), f16_at(unit, 0))
}

/// 0: an f16 scale. 2: an f16 that is added. 4: split nibbles.
#[inline(always)]
pub fn q4_1(unit: &[u8]) -> Block {
    shifted(split_nibbles(&unit[4..]), unit)
}

/// 0: an f16 scale. 2: five-bit codes, offset by 16.
#[inline(always)]
pub fn q5_0(unit: &[u8]) -> Block {
    Block::scaled(five_bits(&unit[2..]).map(|code| code as i8 - 16), f16_at(unit, 0))
}

/// 0: an f16 scale. 2: an f16 that is added. 4: five-bit codes.
#[inline(always)]
pub fn q5_1(unit: &[u8]) -> Block {
    shifted(five_bits(&unit[4..]), unit)
}

/// 0: an f16 scale. 2: signed bytes.
#[inline(always)]
pub fn q8_0(unit: &[u8]) -> Block {
    let mut codes = [0; BLOCK];
    for (code, &byte) in codes.iter_mut().zip(&unit[2..2 + BLOCK]) {
        *code = byte as i8;
    }
    Block::scaled(codes, f16_at(unit, 0))
}

/// 0: the fifth bits in sequence. 4: split nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; BLOCK] {
    let low = split_nibbles(&bytes[4..]);
    from_fn(|i| low[i] | field(bytes, 1, i) << 4)
}

#[inline(always)]
fn shifted(codes: [u8; BLOCK], unit: &[u8]) -> Block {
    Block {
        codes: codes.map(|code| code as i8),
        scales: [f16_at(unit, 0); 2],
        minimums: [-f16_at(unit, 2); 2],
    }
}
