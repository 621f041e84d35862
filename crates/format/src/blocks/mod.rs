//! The scalar decoders of the integer formats. The GGUF layouts are those that ggml defines.
//!
//! A decoder's comment lists a unit's fields by their first byte. A unit of 256 weights has eight parts,
//! each of which is one [`Block`].

pub mod codebooks;
mod grids;
mod nested;
mod small;

use std::array::from_fn;

use crate::Format;

/// Weights in a [`Block`], and activations that share one scale.
pub const BLOCK: usize = 32;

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
        Self::halves(codes, [scale; 2])
    }

    #[inline(always)]
    fn halves(codes: [i8; BLOCK], scales: [f32; 2]) -> Self {
        Self { codes, scales, minimums: [0.0; 2] }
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
        Format::Fp4 => small::fp4(unit, scales[index]),
        Format::Nvfp4 => small::nvfp4(unit, &scales[index * 2..], factor),
        Format::Iq4Nl => small::iq4_nl(unit),
        Format::Mxfp4 => small::mxfp4(unit),
        Format::Q4_0 => small::q4_0(unit),
        Format::Q4_1 => small::q4_1(unit),
        Format::Q5_0 => small::q5_0(unit),
        Format::Q5_1 => small::q5_1(unit),
        Format::Q8_0 => small::q8_0(unit),
        Format::Iq4Xs => nested::iq4_xs(unit, part),
        Format::Q2K => nested::q2_k(unit, part),
        Format::Q3K => nested::q3_k(unit, part),
        Format::Q4K => nested::q4_k(unit, part),
        Format::Q5K => nested::q5_k(unit, part),
        Format::Q6K => nested::q6_k(unit, part),
        Format::Iq1M => grids::iq1_m(unit, part),
        Format::Iq1S => grids::iq1_s(unit, part),
        Format::Iq2S => grids::iq2_s(unit, part),
        Format::Iq2Xs => grids::iq2_xs(unit, part),
        Format::Iq2Xxs => grids::iq2_xxs(unit, part),
        Format::Iq3S => grids::iq3_s(unit, part),
        Format::Iq3Xxs => grids::iq3_xxs(unit, part),
        Format::F32
        | Format::F16
        | Format::Bf16
        | Format::I32
        | Format::I64
        | Format::Fp8(_)
        | Format::Fp8Whole(_) => panic!("{format} has no integer blocks"),
    }
}

/// Item `index` of a sequence of items of 1, 2 or 4 `bits`, the first in the lowest bits.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    (bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1)
}

/// Byte `j` holds weight `j` in its low nibble and weight `j + 16` in its high one.
#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    from_fn(|i| (bytes[i % 16] >> (i / 16 * 4)) & 15)
}

#[inline(always)]
fn look_up(levels: [i8; 16], nibbles: [u8; BLOCK]) -> [i8; BLOCK] {
    nibbles.map(|nibble| levels[usize::from(nibble & 15)])
}
