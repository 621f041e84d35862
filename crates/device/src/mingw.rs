//! A fused multiply-add for MinGW, whose own rounds more than once.

/// What `f32::mul_add` calls in code that is not compiled for the instruction.
#[unsafe(no_mangle)]
extern "C" fn fmaf(a: f32, b: f32, c: f32) -> f32 {
    libm::fmaf(a, b, c)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_multiply_add_rounds_once() {
        // Products and sums of these are exact in f64.
        let value = |seed: u32| f32::from_bits(0x3f80_0000 | (seed.wrapping_mul(0x9e37_79b9) >> 9));
        for seed in 0..1000 {
            let [a, b, c] = std::hint::black_box([value(seed), value(seed + 1000), -value(seed + 2000)]);
            assert_eq!(a.mul_add(b, c), (f64::from(a) * f64::from(b) + f64::from(c)) as f32);
        }
    }
}
