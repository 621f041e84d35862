//! Arithmetic with the same bits on every machine.
//!
//! It uses only operations that IEEE 754 rounds one way, and no FMA, which x86-64 may lack.
//! Probabilities are summed in fixed point, so no order of summation can change a bit.

use std::f32::consts::LOG2_E;
use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

/// The weight of the likeliest token.
pub(crate) const ONE: u64 = 1 << 40;

/// A number from 0 to 1, as the nearest multiple of `1 / ONE`.
#[inline(always)]
pub(crate) fn fixed(x: f32) -> u64 {
    // The last place of this f64 is worth 1 / ONE. Unlike a cast, the sum vectorises.
    const ROUND: f64 = 4096.0;
    (f64::from(x) + ROUND).to_bits().wrapping_sub(ROUND.to_bits())
}

/// `e^x` in fixed point, for `x` up to 0.
#[inline(always)]
pub(crate) fn exp(x: f32) -> u64 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // Short enough that its product with that integer is exact.
    const LN_2_HEAD: f32 = 355.0 / 512.0;
    const LN_2_TAIL: f32 = (LN_2 - LN_2_HEAD as f64) as f32;
    let x = larger(-32.0, x);
    let shifted = x * LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = x - n * LN_2_HEAD - n * LN_2_TAIL;
    let high = 1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * high))));
    fixed(f32::from_bits(series.to_bits().wrapping_add(shifted.to_bits() << 23)))
}

/// The logarithm of a fixed-point number above 0, as `n ln 2 + 2 atanh((m - 1) / (m + 1))`.
pub(crate) fn ln(x: u64) -> f64 {
    let bits = ((x as f64 * FRAC_1_SQRT_2).max(0.5).to_bits() >> 52) as i32 - 1022;
    let m = x as f64 / (1u128 << bits) as f64;
    let s = (m - 1.0) / (m + 1.0);
    let series = (0..10).rev().fold(0.0, |sum, k| sum * s * s + 1.0 / f64::from(2 * k + 1));
    f64::from(bits - ONE.ilog2() as i32) * LN_2 + 2.0 * s * series
}

/// The larger of two, or `a` if `b` is NaN. Unlike `f32::max`, it is one instruction.
#[inline(always)]
pub(crate) fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Runs `work`, which must be inlined, compiled for wider vectors if the CPU has them.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { wide(work) };
    }
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_ln_agree_with_the_standard_library() {
        assert_eq!((exp(0.0), exp(-0.0), exp(-29.0), exp(f32::NEG_INFINITY)), (ONE, ONE, 0, 0));
        assert_eq!(ln(ONE), 0.0);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let x = -30.0 * rng.f32().powi(3);
            let exact = f64::from(x).exp() * ONE as f64;
            assert!((exp(x) as f64 - exact).abs() <= 0.5 + 1.5e-7 * exact && exp(x) <= ONE, "exp({x})");
            let x = (rng.u64(..) >> rng.u32(..64)).max(1);
            assert!((ln(x) - (x as f64 / ONE as f64).ln()).abs() < 1e-13, "ln({x})");
        }
    }
}
