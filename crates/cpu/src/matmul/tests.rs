use forebay_format::Scale;
use forebay_testbed::random_matrix;

use super::*;

const FORMATS: [Format; 13] = [
    Format::F32,
    Format::F16,
    Format::Bf16,
    Format::Fp8(Scale::F32),
    Format::Fp8(Scale::Bf16),
    Format::Fp8(Scale::E8m0),
    Format::Fp4,
    Format::Mxfp4,
    Format::Q8_0,
    Format::Q5_0,
    Format::Q4K,
    Format::Q5K,
    Format::Q6K,
];

fn run(isa: Isa, threads: &mut Threads, weight: View, round: bool, x: &[f32]) -> Vec<f32> {
    let tokens = x.len() / weight.cols();
    let mut out = vec![f32::NAN; tokens * weight.rows()];
    let lines = |stride| Lines { start: 0, stride, lines: None };
    let (inputs, outputs) = (lines(weight.cols()), lines(weight.rows()));
    let product = Product { weight, rows: 0..weight.rows(), tokens, inputs, outputs };
    // SAFETY: there is one product, with a line for each token.
    unsafe { multiply(isa, threads, &[product], round, x, &mut out) };
    out
}

fn assert_same_bits(weight: View, x: &[f32]) {
    let threads = &mut Threads::new(3).unwrap();
    let bits = |values: Vec<f32>| values.into_iter().map(f32::to_bits).collect::<Vec<_>>();
    for round in [false, true] {
        let alone = x.chunks(weight.cols()).flat_map(|x| run(Isa::Scalar, threads, weight, round, x));
        let want = bits(alone.collect());
        for isa in Isa::supported() {
            for tokens in [1, 2, 3, 5, x.len() / weight.cols()] {
                let got = bits(run(isa, threads, weight, round, &x[..tokens * weight.cols()]));
                let (format, rows, cols) = (weight.format(), weight.rows(), weight.cols());
                assert!(
                    got == want[..got.len()],
                    "{format} {rows}x{cols}, {tokens} tokens, {isa:?}, round {round}"
                );
            }
        }
    }
}

fn activations(len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut x: Vec<_> = (0..len).map(|_| (random.f32() - 0.5) * 4f32.powi(random.i32(-2..2))).collect();
    x[..len.min(BLOCK)].fill(0.0);
    x
}

#[test]
fn every_kernel_gives_the_bits_of_the_reference() {
    for format in FORMATS {
        for (rows, cols) in [(1, 20), (13, 32), (131, 352), (37, 1408), (20, 4096)] {
            let cols = usize::next_multiple_of(cols, format.unit().0);
            let (data, scales) = random_matrix(format, rows, cols, 1);
            assert_same_bits(
                View::new(format, rows, cols, &data, &scales),
                &activations((MOST_TOKENS + 2) * cols),
            );
        }
    }
}

#[test]
fn extreme_codes_do_not_overflow() {
    for format in FORMATS.into_iter().filter(|format| format.grouping().is_some()) {
        for byte in [0x00, 0x77, 0x80, 0xbb, 0xff] {
            let (mut data, scales) = random_matrix(format, 8, 256, 2);
            let (_, unit) = format.unit();
            let codes = match format {
                Format::Fp4 => 0..unit,
                Format::Mxfp4 => 1..unit,
                Format::Q4K | Format::Q5K => 4..unit,
                Format::Q6K => 0..unit - 2,
                _ => 2..unit,
            };
            data.chunks_mut(unit).for_each(|unit| unit[codes.clone()].fill(byte));
            let x: Vec<_> = (0..6 * 256).map(|i| if i / 256 % 2 == 0 { 1.0 } else { -1.0 }).collect();
            assert_same_bits(View::new(format, 8, 256, &data, &scales), &x);
        }
    }
}

#[test]
fn rounding_stays_close_and_keeps_faults_visible() {
    let threads = &mut Threads::new(1).unwrap();
    for (format, isa) in
        FORMATS.into_iter().flat_map(|format| Isa::supported().into_iter().map(move |isa| (format, isa)))
    {
        let (data, scales) = random_matrix(format, 16, 512, 3);
        let (weight, mut x) = (View::new(format, 16, 512, &data, &scales), activations(512));
        let mut row = vec![0.0; 512];
        for (index, got) in run(isa, threads, weight, true, &x).into_iter().enumerate() {
            weight.decode_row(index, &mut row);
            let want: f64 = row.iter().zip(&x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            assert!((f64::from(got) - want).abs() < 0.03, "{format}: {got} for {want}");
        }
        for fault in [f32::NAN, f32::INFINITY] {
            x[100] = fault;
            assert!(
                run(isa, threads, weight, true, &x).iter().all(|y| !y.is_finite()),
                "{format} hides {fault}"
            );
        }
    }
}
