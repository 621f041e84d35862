//! The scalar decoders against the `gguf` Python package, and against the Open Compute Project's
//! definitions of E4M3, E2M1 and E8M0.

use forebay_format::{BLOCK, Format, Scale, View, e4m3, e8m0};

fn decode(view: View) -> Vec<f32> {
    let mut values = vec![f32::NAN; view.rows() * view.cols()];
    values.chunks_mut(view.cols()).enumerate().for_each(|(row, out)| view.decode_row(row, out));
    values
}

/// `scripts/format_vectors.py` makes the vectors: 1,024 packed weights, then their values.
#[test]
fn gguf_formats_match_the_gguf_package() {
    let packed = |format: &&Format| **format != Format::F32 && format.scale_plane().is_none();
    for &format in Format::ALL.iter().filter(packed).filter(|format| format.factor().is_none()) {
        let file =
            std::fs::read(format!("{}/tests/vectors/{format}.bin", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (data, expected) = file.split_at(format.row_bytes(1024));
        let expected: Vec<_> =
            expected.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let view = View::new(format, 2, 512, data, &[]);
        assert_eq!(decode(view), expected, "{format}");

        let Some(grouping) = format.grouping() else { continue };
        for (index, expected) in expected.chunks(BLOCK).enumerate() {
            let block = view.block(index / 16, index % 16);
            assert_eq!(block.values(), expected, "{format}");
            assert!(grouping.minimum || block.minimums == [0.0; 2], "{format}");
            let halves_agree = block.scales[0] == block.scales[1] && block.minimums[0] == block.minimums[1];
            assert!(grouping.width == 16 || halves_agree, "{format}");
        }
    }
}

/// The vectors are too short to reach every entry of a grid, so the script also sums a long run.
#[test]
fn whole_codebooks_match_the_gguf_package() {
    const WEIGHTS: usize = 1 << 18;
    let mut sweeps = Vec::new();
    for &format in Format::ALL.iter().filter(|format| format.name().starts_with("IQ")) {
        let states = std::iter::successors(Some(1_u64), |state| {
            Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1))
        });
        let data: Vec<_> =
            states.skip(1).take(format.row_bytes(WEIGHTS)).map(|state| (state >> 56) as u8).collect();
        let values = decode(View::new(format, 1, WEIGHTS, &data, &[]));
        let kept = values.into_iter().filter(|value| value.is_finite() && *value != 0.0);
        let sum =
            kept.fold(0_u64, |sum, value| sum.wrapping_mul(1_000_003).wrapping_add(value.to_bits().into()));
        sweeps.push(format!("{format} {sum}"));
    }
    let mut expected: Vec<_> = include_str!("vectors/sweeps.txt").lines().collect();
    sweeps.sort();
    expected.sort_unstable();
    assert_eq!(sweeps, expected);
}

/// A sign bit, then an exponent with the usual bias, then a mantissa. Exponent 0 is subnormal.
fn minifloat(code: u8, exponent_bits: u8, mantissa_bits: u8) -> f32 {
    let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1_u8 << mantissa_bits);
    let exponent = i32::from((code >> mantissa_bits) % (1 << exponent_bits));
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = (f32::from(exponent > 0) + fraction) * 2_f32.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
}

#[test]
fn every_e4m3_code() {
    assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xfe].map(e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0]);
    for code in 0..=255 {
        match code {
            0x7f | 0xff => assert!(e4m3(code).is_nan()),
            _ => assert_eq!(e4m3(code).to_bits(), minifloat(code, 4, 3).to_bits(), "{code:#x}"),
        }
    }
}

#[test]
fn every_e8m0_code() {
    for code in 0..255 {
        assert_eq!(f64::from(e8m0(code)), 2_f64.powi(i32::from(code) - 127));
    }
    assert!(!e8m0(255).is_finite());
}

#[test]
fn fp4_has_the_low_nibble_first_and_a_scale_for_each_32() {
    let data: Vec<u8> = (0..=255).collect();
    let scales: Vec<u8> = (120..136).collect();
    for (i, value) in decode(View::new(Format::Fp4, 4, 128, &data, &scales)).into_iter().enumerate() {
        let code = [data[i / 2] % 16, data[i / 2] / 16][i % 2];
        assert_eq!(value, minifloat(code, 2, 1) * 2_f32.powi(i as i32 / 32 - 7), "weight {i}");
    }
}

#[test]
fn nvfp4_is_the_product_of_a_nibble_a_scale_for_each_16_and_the_factor() {
    let data: Vec<u8> = (0..=255).collect();
    let scales: Vec<u8> = (0..32).map(|i| i * 4 + i % 3).collect();
    let view = View::new(Format::Nvfp4, 4, 128, &data, &scales);
    for (view, factor) in [(view, 1.0), (view.with_factor(&3e-4_f32.to_le_bytes()), 3e-4)] {
        assert_eq!(view.factor(), factor);
        for (i, value) in decode(view).into_iter().enumerate() {
            let code = [data[i / 2] % 16, data[i / 2] / 16][i % 2];
            assert_eq!(
                value,
                minifloat(code, 2, 1) * (minifloat(scales[i / 16], 4, 3) * factor),
                "weight {i}"
            );
            assert_eq!(value, view.block(i / 128, i % 128 / BLOCK).values()[i % BLOCK], "weight {i}");
        }
    }
}

#[test]
fn fp8_may_have_one_factor_for_the_whole_tensor() {
    let data: Vec<u8> = (0..600).map(|i| (i % 127 + i % 2 * 128) as u8).collect();
    for (scale, bytes, factor) in [
        (Scale::F32, &0.3_f32.to_le_bytes()[..], 0.3),
        (Scale::Bf16, &[0x40, 0x3f], 0.75),
        (Scale::E8m0, &[125], 0.25),
    ] {
        let expected: Vec<_> = data.iter().map(|&byte| minifloat(byte, 4, 3) * factor).collect();
        assert_eq!(
            decode(View::new(Format::Fp8Whole(scale), 2, 300, &data, &[]).with_factor(bytes)),
            expected
        );
    }
}

#[test]
fn fp8_scales_cover_128_by_128_even_when_the_last_blocks_are_short() {
    let (rows, cols) = (130, 300);
    let data: Vec<u8> = (0..rows * cols).map(|i| (i % 127 + i % 2 * 128) as u8).collect();
    let factors = [0.25_f32, 0.5, 1.0, 2.0, 4.0, 8.0];
    for (scale, plane) in [
        (Scale::F32, factors.map(f32::to_le_bytes).concat()),
        (Scale::Bf16, factors.map(|factor| half::bf16::from_f32(factor).to_le_bytes()).concat()),
        (Scale::E8m0, (125..131).collect()),
    ] {
        for (i, value) in
            decode(View::new(Format::Fp8(scale), rows, cols, &data, &plane)).into_iter().enumerate()
        {
            let factor = factors[i / cols / 128 * 3 + i % cols / 128];
            assert_eq!(value, minifloat(data[i], 4, 3) * factor, "{scale:?}, weight {i}");
        }
    }
}

#[test]
fn plain_numbers_are_little_endian_and_integers_exact() {
    let floats = [1.5_f32, -3e-40].map(f32::to_le_bytes).concat();
    let view = View::new(Format::F32, 2, 1, &floats, &[]);
    assert_eq!((decode(view), view.integers(0)), (vec![1.5, -3e-40], None));

    let narrow = [7_i32, -2].map(i32::to_le_bytes).concat();
    let view = View::new(Format::I32, 2, 1, &narrow, &[]);
    assert_eq!((decode(view), view.integers(1)), (vec![7.0, -2.0], Some(vec![-2])));

    let wide = [-7, i64::MAX - 2].map(i64::to_le_bytes).concat();
    let view = View::new(Format::I64, 2, 1, &wide, &[]);
    assert_eq!((decode(view)[0], view.integers(1)), (-7.0, Some(vec![i64::MAX - 2])));
}
