//! The scalar decoders of the integer formats. The GGUF layouts are those that ggml defines.

use std::array::from_fn;

use crate::Format;
use crate::floats::{e4m3, e8m0, f16_at};

/// Weights in a [`Block`], and activations that share one scale.
pub const BLOCK: usize = 32;

/// Twice the value of each E2M1 code, which makes them all integers.
pub const FP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// 32 weights of an integer format. Weight `i` is `codes[i] * scales[i / 16] - minimums[i / 16]`.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The integer factors.
    pub codes: [i8; BLOCK],
    /// For each half. They are equal where a group is 32 wide.
    pub scales: [f32; 2],
    /// For each half. They are zero in a format without minimums.
    pub minimums: [f32; 2],
}

impl Block {
    #[inline(always)]
    fn scaled(codes: [i8; BLOCK], scale: f32) -> Self {
        Self { codes, scales: [scale; 2], minimums: [0.0; 2] }
    }

    /// The weights.
    #[inline(always)]
    pub fn values(&self) -> [f32; BLOCK] {
        let mut out = [0.0; BLOCK];
        for half in 0..2 {
            for (out, &code) in out[half * 16..][..16].iter_mut().zip(&self.codes[half * 16..]) {
                *out = f32::from(code) * self.scales[half] - self.minimums[half];
            }
        }
        out
    }
}

#[inline(always)]
pub(crate) fn unpack(format: Format, row: &[u8], scales: &[u8], factor: f32, index: usize) -> Block {
    let (weights, bytes) = format.unit();
    let (unit, part) = if weights == BLOCK { (index, 0) } else { (index / 8, index % 8) };
    let unit = &row[unit * bytes..][..bytes];
    match format {
        Format::Fp4 => fp4(from_fn(|i| unit[i / 2] >> (i % 2 * 4)), scales[index]),
        Format::Nvfp4 => Block {
            codes: from_fn(|i| FP4_DOUBLED[usize::from((unit[i / 2] >> (i % 2 * 4)) & 15)]),
            scales: from_fn(|half| e4m3(scales[index * 2 + half]) * factor * 0.5),
            minimums: [0.0; 2],
        },
        Format::Mxfp4 => fp4(split_nibbles(&unit[1..]), unit[0]),
        Format::Q8_0 => {
            let mut codes = [0; BLOCK];
            for (code, &byte) in codes.iter_mut().zip(&unit[2..2 + BLOCK]) {
                *code = byte as i8;
            }
            Block::scaled(codes, f16_at(unit, 0))
        }
        Format::Q5_0 => q5_0(unit),
        Format::Q4K => k_with_minimum(unit, part, &unit[16..], &[0; BLOCK]),
        Format::Q5K => k_with_minimum(unit, part, &unit[48..], &unit[16..]),
        Format::Q6K => q6_k(unit, part),
        Format::F32
        | Format::F16
        | Format::Bf16
        | Format::I32
        | Format::I64
        | Format::Fp8(_)
        | Format::Fp8Whole(_) => {
            panic!("{format} has no integer blocks")
        }
    }
}

/// Byte `j` holds weight `j` in its low nibble and weight `j + 16` in its high one.
#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    from_fn(|i| (bytes[i % 16] >> (i / 16 * 4)) & 15)
}

#[inline(always)]
fn fp4(nibbles: [u8; BLOCK], scale: u8) -> Block {
    Block::scaled(nibbles.map(|n| FP4_DOUBLED[usize::from(n & 15)]), e8m0(scale) * 0.5)
}

/// An f16 scale, 32 fifth bits, then the nibbles.
#[inline(always)]
fn q5_0(unit: &[u8]) -> Block {
    let low = split_nibbles(&unit[6..]);
    let codes = from_fn(|i| (low[i] | ((unit[2 + i / 8] >> (i % 8)) & 1) << 4) as i8 - 16);
    Block::scaled(codes, f16_at(unit, 0))
}

/// Two f16 factors, then eight 6-bit scales and minimums in 12 bytes. Each 32 bytes of `nibbles`
/// serve two parts, and each byte of `fifth` has one bit for every part.
#[inline(always)]
fn k_with_minimum(unit: &[u8], part: usize, nibbles: &[u8], fifth: &[u8]) -> Block {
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

/// 128 bytes of nibbles, 64 of bit pairs, 16 signed scales, then an f16 factor.
#[inline(always)]
fn q6_k(unit: &[u8], part: usize) -> Block {
    let (half, quarter) = (part / 4, part % 4);
    let low = &unit[half * 64 + quarter % 2 * BLOCK..][..BLOCK];
    let high = &unit[128 + half * BLOCK..][..BLOCK];
    let code = |i: usize| ((low[i] >> (quarter / 2 * 4)) & 15) | ((high[i] >> (quarter * 2)) & 3) << 4;
    Block {
        codes: from_fn(|i| code(i) as i8 - 32),
        scales: from_fn(|i| f16_at(unit, 208) * f32::from(unit[192 + part * 2 + i] as i8)),
        minimums: [0.0; 2],
    }
}
