//! Where matrices lie in the GPU's memory. They keep the bytes that the checkpoint has.

use forebay_format::{Format, Matrix};
use forebay_program::Bank;

/// Planes and buffers begin at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// Kernels read whole pieces, and so up to this far past a plane's end.
const SLACK: usize = 32;

/// Hands out offsets.
#[derive(Default)]
pub struct Cursor(pub usize);

impl Cursor {
    /// The offset of this many bytes.
    pub fn take(&mut self, bytes: usize) -> usize {
        let start = self.0;
        self.0 += (bytes + SLACK).next_multiple_of(ALIGNMENT);
        start
    }

    /// The offsets of a matrix.
    pub fn matrix(&mut self, matrix: &Matrix) -> Planes {
        let planes = [Some(matrix.data), matrix.scales, matrix.factor];
        Planes { format: matrix.format, offsets: planes.map(|plane| plane.map(|it| self.take(it.len))) }
    }
}

/// Where a matrix lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Planes {
    /// How it is stored.
    pub format: Format,
    /// Of the data, the scales and the factor.
    pub offsets: [Option<usize>; 3],
}

/// The layouts of a bank's experts in their slots. Experts with the same formats are of one kind.
pub struct Kinds {
    /// Gate, up and down.
    pub layouts: Vec<[Planes; 3]>,
    /// For each expert.
    pub kind_of: Vec<usize>,
    /// The largest.
    pub bytes: usize,
}

impl Kinds {
    /// Lays out every expert.
    pub fn new(bank: &Bank) -> Self {
        let mut kinds = Self { layouts: Vec::new(), kind_of: Vec::new(), bytes: 0 };
        for expert in &bank.experts {
            let mut cursor = Cursor::default();
            let layout = expert.matrices().map(|matrix| cursor.matrix(matrix));
            let kind = kinds.layouts.iter().position(|known| *known == layout).unwrap_or_else(|| {
                kinds.layouts.push(layout);
                kinds.layouts.len() - 1
            });
            kinds.kind_of.push(kind);
            kinds.bytes = kinds.bytes.max(cursor.0);
        }
        kinds
    }
}
