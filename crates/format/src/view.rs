//! A matrix in memory.

use crate::floats::{bf16, e4m3, f16_at};
use crate::{BLOCK, Block, Format, Scale, blocks};

/// The bytes of a matrix, checked against its geometry. Kernels rely on that check.
#[derive(Clone, Copy)]
pub struct View<'a> {
    format: Format,
    rows: usize,
    cols: usize,
    data: &'a [u8],
    scales: &'a [u8],
    factor: f32,
}

impl<'a> View<'a> {
    /// `scales` is empty for a format without a scale plane.
    ///
    /// # Panics
    /// If the lengths disagree with the geometry.
    pub fn new(format: Format, rows: usize, cols: usize, data: &'a [u8], scales: &'a [u8]) -> Self {
        assert!(cols.is_multiple_of(format.unit().0), "a {format} row cannot have {cols} weights");
        assert_eq!(data.len(), rows * format.row_bytes(cols));
        let plane = format.scale_plane();
        assert_eq!(scales.len(), plane.map_or(0, |p| rows.div_ceil(p.tile_rows) * p.row_bytes(cols)));
        Self { format, rows, cols, data, scales, factor: 1.0 }
    }

    /// Sets the factor from its stored bytes, which are empty for a format without one.
    ///
    /// # Panics
    /// If the length disagrees with [`Format::factor`].
    pub fn with_factor(self, bytes: &[u8]) -> Self {
        let stored = self.format.factor();
        assert_eq!(bytes.len(), stored.map_or(0, Scale::bytes));
        Self { factor: stored.map_or(1.0, |scale| scale.read(bytes, 0)), ..self }
    }

    /// What multiplies the whole tensor, 1 by default. Blocks and decoded rows already include it.
    #[inline(always)]
    pub fn factor(&self) -> f32 {
        self.factor
    }

    /// How the values are stored.
    #[inline(always)]
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of outputs.
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    #[inline(always)]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The stored bytes of all rows, less any scale plane.
    #[inline(always)]
    pub fn data(&self) -> &'a [u8] {
        self.data
    }

    /// The whole scale plane.
    #[inline(always)]
    pub fn scales(&self) -> &'a [u8] {
        self.scales
    }

    /// The stored bytes of a row.
    #[inline(always)]
    pub fn row_data(&self, row: usize) -> &'a [u8] {
        let len = self.format.row_bytes(self.cols);
        &self.data[row * len..][..len]
    }

    /// The entries of the scale plane that a row uses.
    #[inline(always)]
    pub fn row_scales(&self, row: usize) -> &'a [u8] {
        let Some(plane) = self.format.scale_plane() else { return &[] };
        let len = plane.row_bytes(self.cols);
        &self.scales[row / plane.tile_rows * len..][..len]
    }

    /// Weights `32 * index..` of a row, as integers and scales.
    ///
    /// # Panics
    /// If the format has no [`Format::grouping`].
    #[inline(always)]
    pub fn block(&self, row: usize, index: usize) -> Block {
        blocks::unpack(self.format, self.row_data(row), self.row_scales(row), self.factor, index)
    }

    /// Decodes a row into `out`, which has `cols` entries.
    #[inline(always)]
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        let (data, scales) = (self.row_data(row), self.row_scales(row));
        match self.format {
            Format::F32 => convert(data, out, f32::from_le_bytes),
            Format::F16 => convert(data, out, |bytes: [u8; 2]| f16_at(&bytes, 0)),
            Format::Bf16 => convert(data, out, bf16),
            Format::I32 => convert(data, out, |bytes| i32::from_le_bytes(bytes) as f32),
            Format::I64 => convert(data, out, |bytes| i64::from_le_bytes(bytes) as f32),
            Format::Fp8(scale) => {
                for (tile, (data, out)) in data.chunks(128).zip(out.chunks_mut(128)).enumerate() {
                    let scale = scale.read(scales, tile);
                    convert(data, out, |[byte]| e4m3(byte) * scale);
                }
            }
            Format::Fp8Whole(_) => convert(data, out, |[byte]| e4m3(byte) * self.factor),
            format => {
                for (index, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                    *out = blocks::unpack(format, data, scales, self.factor, index).values();
                }
            }
        }
    }

    /// A row's exact values, if the format is I32 or I64.
    pub fn integers(&self, row: usize) -> Option<Vec<i64>> {
        let data = self.row_data(row);
        match self.format {
            Format::I32 => Some(data.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b).into()).collect()),
            Format::I64 => Some(data.as_chunks().0.iter().map(|&b| i64::from_le_bytes(b)).collect()),
            _ => None,
        }
    }
}

#[inline(always)]
fn convert<const N: usize>(data: &[u8], out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(data.as_chunks().0) {
        *out = decode(bytes);
    }
}
