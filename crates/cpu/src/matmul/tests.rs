use forebay_format::Scale;
use forebay_testbed::{random_factor, random_matrix};

use super::*;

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
    let bits =
        |values: Vec<f32>| values.into_iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>();
    for round in [false, true] {
        let alone = x.chunks(weight.cols()).flat_map(|x| run(Isa::Scalar, threads, weight, round, x));
        let want = bits(alone.collect());
        for isa in Isa::supported() {
            let all = x.len() / weight.cols();
            for tokens in [1, 2, 3, 5, 19, 21].into_iter().filter(|&some| some < all).chain([all]) {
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
    for format in Format::ALL.iter().copied() {
        for (rows, cols) in [(1, 20), (13, 32), (40, 48), (131, 352), (37, 1408), (33, 4096), (70, 1280)] {
            let cols = usize::next_multiple_of(cols, format.unit().0);
            let (data, scales) = random_matrix(format, rows, cols, 1);
            assert_same_bits(
                View::new(format, rows, cols, &data, &scales).with_factor(&random_factor(format, cols, 1)),
                &activations((MOST_TOKENS + 2) * cols),
            );
        }
    }
}

#[test]
fn more_tokens_than_a_task_takes_keep_their_bits() {
    let (data, scales) = random_matrix(Format::Q6K, 40, 512, 5);
    let x = activations((integer::MOST_TOKENS + 3) * 512);
    assert_same_bits(View::new(Format::Q6K, 40, 512, &data, &scales), &x);
}

/// A row of one repeated byte has extreme codes among others, and every scale that a byte can spell.
#[test]
fn extreme_codes_do_not_overflow_and_invalid_scales_stay_invalid() {
    for &format in Format::ALL {
        let (data, scales) = random_matrix(format, 256, 256, 2);
        let by_row = |len: usize| (0..len).map(|at| (at * 256 / len) as u8).collect::<Vec<_>>();
        let x: Vec<_> = (0..6 * 256).map(|i| if i / 256 % 2 == 0 { 1.0 } else { -1.0 }).collect();
        assert_same_bits(View::new(format, 256, 256, &by_row(data.len()), &scales), &x);
        if format.scale_plane().is_some_and(|plane| plane.tile_rows == 1) {
            assert_same_bits(View::new(format, 256, 256, &data, &by_row(scales.len())), &x);
        }
    }
}

/// A lone token may move FP8's scales into its inputs, which is exact only while nothing leaves f32's range.
#[test]
fn extreme_inputs_and_scales_of_fp8_keep_their_bits() {
    let format = Format::Fp8(Scale::E8m0);
    let (data, scales) = random_matrix(format, 130, 144, 4);
    for (scale, size) in [(120, 1.0), (90, 1e-30), (160, 1e26), (3, 1e10), (70, 1e-15)] {
        let x: Vec<_> = activations(5 * 144).iter().map(|x| x * size).collect();
        assert_same_bits(View::new(format, 130, 144, &data, &vec![scale; scales.len()]), &x);
    }
}

#[test]
fn rounding_stays_close_and_keeps_faults_visible() {
    let threads = &mut Threads::new(1).unwrap();
    for (format, isa) in Format::ALL
        .iter()
        .copied()
        .flat_map(|format| Isa::supported().into_iter().map(move |isa| (format, isa)))
    {
        let (data, scales) = random_matrix(format, 40, 512, 3);
        let weight = View::new(format, 40, 512, &data, &scales).with_factor(&random_factor(format, 512, 3));
        let mut x = activations(512);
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
