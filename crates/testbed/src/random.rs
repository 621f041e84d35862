//! Random matrices in every format.

use forebay_format::{Format, Scale};
use half::{bf16, f16};

use crate::rng::Rng;

/// The data and the scale plane (empty if the format has none) of a seeded matrix.
///
/// Its values have a mean near 0 and a variance near `1 / cols`, given [`random_factor`] in a format
/// that has a factor. A quantised format gets every valid code and a different scale for each block. An
/// integer format gets values in `0..cols`.
///
/// # Panics
/// If `cols` is not a whole number of the format's units.
pub fn random_matrix(format: Format, rows: usize, cols: usize, seed: u64) -> (Vec<u8>, Vec<u8>) {
    matrix(format, rows, cols, (cols as f32).sqrt().recip(), &mut Rng::new(seed))
}

/// The stored factor that goes with [`random_matrix`]. It is empty if the format has none.
pub fn random_factor(format: Format, cols: usize, seed: u64) -> Vec<u8> {
    factor(format, (cols as f32).sqrt().recip(), &mut Rng::new(seed))
}

/// The root mean square of a random E4M3 byte.
const E4M3_SIZE: f32 = 100.0;
/// The root mean square of a random E2M1 nibble.
const E2M1_SIZE: f32 = 2.93;

/// A factor that brings a [`matrix`] of this format to about `deviation`.
pub(crate) fn factor(format: Format, deviation: f32, rng: &mut Rng) -> Vec<u8> {
    let size = if format == Format::Nvfp4 { E4M3_SIZE * E2M1_SIZE } else { E4M3_SIZE };
    let Some(scale) = format.factor() else { return Vec::new() };
    scales(scale, std::iter::once(deviation / size * (0.9 + 0.2 * rng.unit())))
}

pub(crate) fn matrix(
    format: Format,
    rows: usize,
    cols: usize,
    deviation: f32,
    rng: &mut Rng,
) -> (Vec<u8>, Vec<u8>) {
    assert!(cols.is_multiple_of(format.unit().0), "a {format} row cannot have {cols} weights");
    // The root mean square of a weight whose bits are all random and whose scale is 1.
    let code_size = match format {
        Format::F32 | Format::F16 | Format::Bf16 => {
            return (floats(format, (0..rows * cols).map(|_| rng.normal() * deviation)), Vec::new());
        }
        Format::I32 | Format::I64 => {
            return (integers(format, (0..rows * cols).map(|_| rng.below(cols) as i64)), Vec::new());
        }
        Format::Fp8Whole(_) => return (finite_e4m3(rng.bytes(rows * cols)), Vec::new()),
        Format::Nvfp4 => {
            let positive = rng.bytes(rows * cols / 16).into_iter().map(|byte| byte & 0x7f).collect();
            return (rng.bytes(rows * cols / 2), finite_e4m3(positive));
        }
        Format::Fp8(_) => E4M3_SIZE,
        Format::Fp4 | Format::Mxfp4 => E2M1_SIZE,
        Format::Q8_0 => 73.9,
        Format::Q5_0 => 9.25,
        Format::Q4K => 258.0,
        Format::Q5K => 527.0,
        Format::Q6K => 1366.0,
        Format::Q4_0 | Format::Q4_1 => 4.62,
        Format::Q5_1 => 9.23,
        Format::Q2K => 13.9,
        Format::Q3K => 43.3,
        Format::Iq1S | Format::Iq1M => 7.2,
        Format::Iq2Xxs | Format::Iq2Xs | Format::Iq2S => 55.0,
        Format::Iq3Xxs | Format::Iq3S => 142.0,
        Format::Iq4Nl => 67.6,
        Format::Iq4Xs => 1245.0,
    };
    let mut data = rng.bytes(rows * format.row_bytes(cols));
    let mut scale = || deviation / code_size * (0.5 + rng.unit());
    if let Some(plane) = format.scale_plane() {
        if let Format::Fp8(_) = format {
            data = finite_e4m3(data);
        }
        let tiles = rows.div_ceil(plane.tile_rows) * cols.div_ceil(plane.tile_cols);
        return (data, scales(plane.scale, (0..tiles).map(|_| scale())));
    }
    for unit in data.chunks_exact_mut(format.unit().1) {
        // ggml's quantisers write scales of either sign in the formats without minimums.
        let signed = if unit[0] & 1 == 0 { scale() } else { -scale() };
        let mut put =
            |at: usize, value| unit[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        // Two factors whose ratio is the mean code, so that weights lie around zero.
        let mut centre = |at: usize, ratio: f32| {
            put(at, signed.abs());
            put(at + 2, signed.abs() * ratio);
        };
        match format {
            Format::Mxfp4 => unit[0] = e8m0(signed.abs()),
            Format::Q2K => centre(80, 1.5),
            Format::Q4K => centre(0, 7.5),
            Format::Q5K => centre(0, 15.5),
            Format::Q4_1 => centre(0, -7.5),
            Format::Q5_1 => centre(0, -15.5),
            Format::Iq1M => {
                let bits = f16::from_f32(signed).to_bits();
                for (i, byte) in unit[49..].iter_mut().step_by(2).enumerate() {
                    *byte = *byte & 15 | ((bits >> (i * 4)) as u8) << 4;
                }
            }
            Format::Q3K => put(108, signed),
            Format::Q6K => put(208, signed),
            _ => put(0, signed),
        }
    }
    (data, Vec::new())
}

fn finite_e4m3(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.iter_mut().filter(|byte| **byte & 0x7f == 0x7f).for_each(|byte| *byte -= 1);
    bytes
}

fn scales(scale: Scale, values: impl Iterator<Item = f32>) -> Vec<u8> {
    match scale {
        Scale::F32 => floats(Format::F32, values),
        Scale::Bf16 => floats(Format::Bf16, values),
        Scale::E8m0 => values.map(e8m0).collect(),
        Scale::E4m3 => unreachable!("E4M3 scales are drawn as bytes"),
    }
}

/// The nearest power of two.
fn e8m0(value: f32) -> u8 {
    ((value.to_bits() + (1 << 22)) >> 23) as u8
}

pub(crate) fn floats(format: Format, values: impl Iterator<Item = f32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match format {
            Format::F32 => bytes.extend_from_slice(&value.to_le_bytes()),
            Format::F16 => bytes.extend_from_slice(&f16::from_f32(value).to_le_bytes()),
            Format::Bf16 => bytes.extend_from_slice(&bf16::from_f32(value).to_le_bytes()),
            _ => panic!("{format} is not a plain float"),
        }
    }
    bytes
}

pub(crate) fn integers(format: Format, values: impl Iterator<Item = i64>) -> Vec<u8> {
    values.flat_map(|value| value.to_le_bytes().into_iter().take(format.unit().1)).collect()
}
