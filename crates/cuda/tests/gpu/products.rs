//! Dense products in every format.

use forebay_device::Precision;
use forebay_format::{Format, Scale};
use forebay_program::{Rounding, Runs};

use crate::probe::{Built, Probe};
use crate::rig::{alone, each};

/// The least width from `cols` up that the format allows.
pub fn fitted(format: Format, cols: usize) -> usize {
    cols.next_multiple_of(format.unit().0)
}

/// Whole blocks of zeros, which round with a scale of zero, are common in this.
fn sparse(random: &mut fastrand::Rng) -> f32 {
    if random.u8(..40) == 0 { 200.0 * random.f32() - 100.0 } else { 0.0 }
}

fn whole(rows: usize) -> Runs {
    Runs { offset: 0, len: rows, stride: rows, count: 1 }
}

/// Shows the product with each rounding that makes a difference to the format.
fn product(p: &mut Probe, format: Format, rows: Runs, cols: usize, draw_sparse: bool) -> Built {
    let cols = fitted(format, cols);
    let matrix = p.matrix(format, rows.run(rows.count - 1).end, cols);
    let x = if draw_sparse { p.drawn(cols * rows.count, sparse) } else { p.input(cols * rows.count) }?;
    let roundings = [Rounding::Allowed, Rounding::Never];
    for &rounding in &roundings[..1 + usize::from(format.grouping().is_some())] {
        let y = p.matmul_rows(x, matrix.clone(), rows, rounding)?;
        p.show(format!("{rows:?} of {cols}, {rounding:?}"), y);
    }
    Ok(())
}

fn transposed(p: &mut Probe, format: Format, rows: Runs, cols: usize) -> Built {
    let (x, matrix) = (
        p.input(rows.len * rows.count)?,
        p.matrix(format, rows.run(rows.count - 1).end, fitted(format, cols)),
    );
    let y = p.transposed(x, matrix, rows)?;
    p.show(format!("{rows:?} of {cols}"), y);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_products_in_every_format() {
    each(Format::ALL, |&format| {
        let rig = Probe::rig(format.name(), |p| {
            product(p, format, whole(37), 640, false)?;
            product(p, format, whole(5), 1408, true)?;
            product(p, format, whole(3), 768, false)?;
            product(p, format, whole(19), 288, false)?;
            // The second run crosses into another tile of FP8 scales.
            product(p, format, Runs { offset: 3, len: 9, stride: 120, count: 2 }, 67, false)
        });
        rig.check_in(&alone(&[1, 3, 9, 70]), Precision::Fast);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_products_of_long_rows_and_many_rows() {
    each(&[Format::Bf16, Format::Fp8(Scale::E8m0), Format::Mxfp4, Format::Q4K], |&format| {
        let rig = Probe::rig(format.name(), |p| {
            product(p, format, whole(3), 4321, false)?;
            product(p, format, whole(131), 259, false)
        });
        rig.check(&alone(&[1, 17]));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_transposed_in_every_format() {
    each(Format::ALL, |&format| {
        let rig = Probe::rig(format.name(), |p| {
            transposed(p, format, whole(7), 515)?;
            transposed(p, format, Runs { offset: 3, len: 19, stride: 120, count: 2 }, 67)
        });
        rig.check_in(&alone(&[1, 3, 9]), Precision::Fast);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hardware_products_in_every_format() {
    each(Format::ALL, |&format| {
        let rig = Probe::rig(format.name(), |p| {
            product(p, format, whole(1155), 1408, false)?;
            product(p, format, whole(259), 4096, false)?;
            product(p, format, whole(3301), 1152, false)?;
            product(p, format, whole(67), 2560, true)?;
            product(p, format, whole(24), 16_384, false)?;
            product(p, format, Runs { offset: 3, len: 131, stride: 140, count: 5 }, 643, false)?;
            transposed(p, format, Runs { offset: 0, len: 128, stride: 256, count: 3 }, 512)
        });
        rig.check_in(&alone(&[1, 3, 9, 70, 1, 300]), Precision::Fast);
    });
}

/// With this many rows, fewer warps share each.
#[test]
#[ignore = "needs a GPU"]
fn hardware_products_of_tall_matrices() {
    each(&[Format::Fp8(Scale::E8m0), Format::Q8_0, Format::Q6K], |&format| {
        let rig = Probe::rig(format.name(), |p| product(p, format, whole(17_003), 1280, false));
        rig.check(&alone(&[1, 9, 70]));
    });
    let rig = Probe::rig("a head", |p| product(p, Format::Q4K, whole(68_001), 768, false));
    rig.check_in(&alone(&[1, 9]), Precision::Fast);
}
