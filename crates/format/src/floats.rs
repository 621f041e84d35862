//! Small floating-point types. E4M3 and E8M0 follow the Open Compute Project's definitions.

use crate::Scale;

/// Decodes an E4M3 byte: no infinities, and a largest value of 448.
#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    let magnitude = u32::from(byte & 0x7f);
    let value = match magnitude {
        0..8 => magnitude as f32 / 512.0,
        0x7f => f32::NAN,
        _ => f32::from_bits((magnitude << 20) + (120 << 23)),
    };
    if byte < 0x80 { value } else { -value }
}

/// Decodes an E8M0 byte as `2^(byte - 127)`. The invalid 255 becomes infinity.
#[inline(always)]
pub fn e8m0(byte: u8) -> f32 {
    f32::from_bits((u32::from(byte) << 23).max(1 << 22))
}

#[inline(always)]
pub(crate) fn f16_at(bytes: &[u8], at: usize) -> f32 {
    half::f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32_const()
}

#[inline(always)]
pub(crate) fn bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

impl Scale {
    /// Decodes entry `index` of a plane.
    #[inline(always)]
    pub fn read(self, plane: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(plane.as_chunks().0[index]),
            Self::Bf16 => bf16(plane.as_chunks().0[index]),
            Self::E8m0 => e8m0(plane[index]),
            Self::E4m3 => e4m3(plane[index]),
        }
    }
}
