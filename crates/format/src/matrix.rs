//! Where a matrix lies in a checkpoint.

use std::ops::Range;
use std::sync::Arc;

use crate::{Format, View};

/// A run of bytes in one of a checkpoint's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Extent {
    /// An index into the checkpoint's list of files.
    pub file: usize,
    /// From the start of the file. It has no particular alignment.
    pub offset: u64,
    /// The length in bytes.
    pub len: usize,
}

/// A matrix of `rows` outputs by `cols` inputs, described by headers alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The tensor's name in the checkpoint.
    pub name: Arc<str>,
    /// How it is stored.
    pub format: Format,
    /// The product of all dimensions but the innermost.
    pub rows: usize,
    /// The innermost dimension: a whole number of the format's units.
    pub cols: usize,
    /// `rows * format.row_bytes(cols)` bytes.
    pub data: Extent,
    /// Present exactly if the format has a scale plane.
    pub scales: Option<Extent>,
    /// One number, present exactly if the format has a [`Format::factor`]. Tensors may share it.
    pub factor: Option<Extent>,
}

/// A cut that a matrix's storage does not allow.
#[derive(Debug, thiserror::Error)]
#[error("cannot take rows {rows:?} of `{name}`: it has {total} rows, scaled in groups of {tile}")]
pub struct GeometryError {
    name: Arc<str>,
    rows: Range<usize>,
    total: usize,
    tile: usize,
}

impl Extent {
    fn part(self, items: Range<usize>, item_bytes: usize) -> Self {
        let offset = self.offset + (items.start * item_bytes) as u64;
        Self { file: self.file, offset, len: items.len() * item_bytes }
    }
}

impl Matrix {
    /// The data, then any scales, then any factor.
    pub fn extents(&self) -> impl Iterator<Item = Extent> + use<> {
        std::iter::once(self.data).chain(self.scales).chain(self.factor)
    }

    /// The size as stored.
    pub fn bytes(&self) -> usize {
        self.extents().map(|extent| extent.len).sum()
    }

    /// Some rows as a matrix of their own. The first must begin a tile of scales.
    pub fn slice(&self, rows: Range<usize>) -> Result<Self, GeometryError> {
        let tile = self.format.scale_plane().map_or(1, |plane| plane.tile_rows);
        if rows.is_empty() || rows.end > self.rows || !rows.start.is_multiple_of(tile) {
            return Err(GeometryError { name: self.name.clone(), rows, total: self.rows, tile });
        }
        Ok(self.cut(rows))
    }

    /// One row as a matrix of its own.
    ///
    /// # Panics
    /// If there is no such row.
    pub fn row(&self, row: usize) -> Self {
        assert!(row < self.rows, "`{}` has no row {row}", self.name);
        self.cut(row..row + 1)
    }

    fn cut(&self, rows: Range<usize>) -> Self {
        let scales = self.scales.zip(self.format.scale_plane()).map(|(extent, plane)| {
            let tiles = rows.start / plane.tile_rows..rows.end.div_ceil(plane.tile_rows);
            extent.part(tiles, plane.row_bytes(self.cols))
        });
        let data = self.data.part(rows.clone(), self.format.row_bytes(self.cols));
        Self { rows: rows.len(), data, scales, ..self.clone() }
    }

    /// Joins this description to the bytes of its data and scales. [`View::with_factor`] adds the third
    /// extent.
    pub fn view<'a>(&self, data: &'a [u8], scales: &'a [u8]) -> View<'a> {
        View::new(self.format, self.rows, self.cols, data, scales)
    }
}
