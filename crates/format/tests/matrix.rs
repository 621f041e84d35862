//! Parts of a matrix, in every format. The same matrices check the test bed's generator.

use std::ops::Range;

use forebay_format::Format::{self, Fp8, Q8_0};
use forebay_format::{Extent, Matrix};
use forebay_testbed::{random_factor, random_matrix};

const ROWS: usize = 300;

/// A matrix whose data, scales and factor lie at odd offsets in three files.
fn stored(format: Format) -> (Matrix, [Vec<u8>; 3]) {
    let cols = 288_usize.next_multiple_of(format.unit().0);
    let (data, scales) = random_matrix(format, ROWS, cols, 1);
    let factor = random_factor(format, cols, 1);
    let matrix = Matrix {
        name: "w".into(),
        format,
        rows: ROWS,
        cols,
        data: Extent { file: 0, offset: 3, len: data.len() },
        scales: format.scale_plane().map(|_| Extent { file: 1, offset: 5, len: scales.len() }),
        factor: format.factor().map(|_| Extent { file: 2, offset: 1, len: factor.len() }),
    };
    (matrix, [[vec![0; 3], data].concat(), [vec![0; 5], scales].concat(), [vec![0], factor].concat()])
}

fn values(matrix: &Matrix, files: &[Vec<u8>; 3]) -> Vec<f32> {
    let bytes = |extent: Extent| &files[extent.file][extent.offset as usize..][..extent.len];
    let view = matrix.view(bytes(matrix.data), matrix.scales.map_or(&[], bytes));
    let view = view.with_factor(matrix.factor.map_or(&[], bytes));
    let mut values = vec![0.0; matrix.rows * matrix.cols];
    values.chunks_mut(matrix.cols).enumerate().for_each(|(row, out)| view.decode_row(row, out));
    values
}

#[test]
fn slices_and_rows_decode_as_in_the_whole() {
    for &format in Format::ALL {
        let (matrix, files) = stored(format);
        assert_eq!(matrix.bytes(), files.concat().len() - 9);
        let whole = values(&matrix, &files);
        let check = |part: &Matrix, rows: Range<usize>| {
            let expected = &whole[rows.start * matrix.cols..rows.end * matrix.cols];
            assert!(values(part, &files) == expected, "{format}, rows {rows:?}");
        };
        for rows in [0..ROWS, 0..1, 0..129, 128..256, 256..ROWS] {
            check(&matrix.slice(rows.clone()).unwrap(), rows);
        }
        for row in [0, 1, 127, 128, 200, ROWS - 1] {
            check(&matrix.row(row), row..row + 1);
        }
        let tail = matrix.slice(128..ROWS).unwrap();
        check(&tail.slice(128..140).unwrap(), 256..268);
        check(&tail.row(130), 258..259);
        match (format, matrix.slice(7..200)) {
            (Fp8(_), result) => assert!(result.unwrap_err().to_string().contains("groups of 128")),
            (_, result) => check(&result.unwrap(), 7..200),
        }
    }
}

#[test]
fn slices_outside_the_matrix_are_refused() {
    let (matrix, _) = stored(Q8_0);
    for (start, end) in [(0, ROWS + 1), (5, 5), (9, 3), (ROWS, usize::MAX)] {
        assert!(matrix.slice(start..end).unwrap_err().to_string().contains("`w`"));
    }
}

#[test]
#[should_panic(expected = "`w` has no row 300")]
fn a_row_past_the_end_panics() {
    stored(Q8_0).0.row(ROWS);
}

#[test]
fn random_matrices_keep_the_size_of_their_input() {
    for &format in Format::ALL {
        let (matrix, files) = stored(format);
        let values = values(&matrix, &files);
        let mean = values.iter().sum::<f32>() / values.len() as f32 * (matrix.cols as f32).sqrt();
        let gain = values.iter().map(|value| value * value).sum::<f32>() / ROWS as f32;
        assert!(mean.abs() < 0.1 && (0.5..2.0).contains(&gain), "{format}: mean {mean}, gain {gain}");
    }
}
