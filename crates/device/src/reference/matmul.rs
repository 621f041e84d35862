//! Products of a matrix row and an activation row.
//!
//! With f32 activations, the product is [`dot`](super::math::dot) of the decoded row. In `fast`,
//! integer formats use [`integer_dot`] instead.

use forebay_format::{BLOCK, View};

/// Blocks whose terms are summed from zero before they join the total. A row's last chunk may be
/// short. Chunks let a GPU split a row between threads with the same result.
pub const CHUNK: usize = 8;

/// Below this, a block's largest magnitude has no finite inverse, and its codes are zero.
pub const SMALLEST_BLOCK: f32 = 1e-30;

/// 32 activations, rounded to `codes * scale`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounded {
    /// From -127 to 127.
    pub codes: [i8; BLOCK],
    /// Not finite if an activation was not.
    pub scale: f32,
}

/// The scale of a block with this largest magnitude, and the factor that makes its codes.
#[inline(always)]
pub fn scale_and_inverse(largest: f32) -> (f32, f32) {
    (largest / 127.0, if largest > SMALLEST_BLOCK { 127.0 / largest } else { 0.0 })
}

/// Rounds a block of activations, ties to even.
#[inline(always)]
pub fn round(x: &[f32; BLOCK]) -> Rounded {
    // Comparing bits puts NaN above every number.
    let largest = f32::from_bits(x.iter().map(|x| x.abs().to_bits()).fold(0, u32::max));
    let (scale, inverse) = scale_and_inverse(largest);
    Rounded { codes: x.map(|x| (x * inverse).round_ties_even() as i8), scale }
}

/// A row of an integer format times rounded activations.
///
/// Each group of weights gives an exact integer dot product, which is one float term; a format with
/// minimums adds a second term right after it.
///
/// # Panics
/// If the format has no grouping.
#[inline(always)]
pub fn integer_dot(weight: &View, row: usize, x: &[Rounded]) -> f32 {
    let grouping = weight.format().grouping().expect("an integer format");
    let mut total = 0.0;
    for (chunk, x) in x.chunks(CHUNK).enumerate() {
        let mut part = 0.0f32;
        for (index, x) in x.iter().enumerate() {
            let block = weight.block(row, chunk * CHUNK + index);
            let groups = block.codes.chunks(grouping.width).zip(x.codes.chunks(grouping.width));
            for (group, (weights, codes)) in groups.enumerate() {
                let dot: i32 = weights.iter().zip(codes).map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
                part = (dot as f32).mul_add(block.scales[group] * x.scale, part);
                if grouping.minimum {
                    let sum: i32 = codes.iter().map(|&x| i32::from(x)).sum();
                    part = block.minimums[group].mul_add(-(sum as f32 * x.scale), part);
                }
            }
        }
        total += part;
    }
    total
}
