//! One sequence's state, as ops see it.

use std::ops::Range;

use forebay_program::{Log, LogId, PAGE, Program};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{PageId, Precision, StateLayout};

/// A value's rows by position: those of the step, and before them those of a window.
#[derive(Clone, Copy)]
pub struct History<'a> {
    /// The sequence's rows in this step.
    pub rows: &'a [f32],
    /// The position of the first of them.
    pub start: usize,
    /// The window's ring of rows.
    pub window: &'a [f32],
    /// Entries in a row.
    pub width: usize,
}

impl<'a> History<'a> {
    /// The rows that the window holds.
    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.window.len() / self.width
    }

    /// The row of a position in the step or the window.
    #[inline(always)]
    pub fn at(&self, position: usize) -> &'a [f32] {
        match position.checked_sub(self.start) {
            Some(row) => &self.rows[row * self.width..][..self.width],
            None => &self.window[position % self.depth() * self.width..][..self.width],
        }
    }
}

/// [`Op::Keep`](forebay_program::Op::Keep), for the rows of one sequence from position `start`.
pub fn keep(rows: &[f32], start: usize, width: usize, window: &mut [f32]) {
    let depth = window.len() / width;
    for (index, row) in rows.chunks_exact(width).enumerate().rev().take(depth) {
        window[(start + index) % depth * width..][..width].copy_from_slice(row);
    }
}

/// Values as they are stored.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    /// In windows, and in the logs of `exact`.
    F32(&'a [f32]),
    /// In the logs of `fast`.
    F16(&'a [f16]),
}

impl Stored<'_> {
    /// Some of the values.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
        }
    }

    /// Writes the values as f32.
    #[inline(always)]
    pub fn widen(self, out: &mut [f32]) {
        match self {
            Self::F32(values) => out.copy_from_slice(values),
            Self::F16(values) => values.convert_to_f32_slice(out),
        }
    }
}

/// Where one sequence's entries of one log lie in the pool of pages.
#[derive(Clone, Copy)]
pub struct Entries<'a> {
    /// The log's geometry.
    pub log: Log,
    pages: &'a [PageId],
    page_bytes: usize,
    offset: usize,
    precision: Precision,
}

impl<'a> Entries<'a> {
    /// A log, through a sequence's page table.
    pub fn new(program: &Program, layout: &StateLayout, log: LogId, pages: &'a [PageId]) -> Self {
        let (page_bytes, offset) = (layout.page_bytes(), layout.log(log));
        Self { log: program.logs[log.0], pages, page_bytes, offset, precision: layout.precision() }
    }

    /// How many entries exist once `position` is stored.
    #[inline(always)]
    pub fn count(&self, position: usize) -> usize {
        (position + 1) / self.log.stride
    }

    #[inline(always)]
    fn bytes(&self, entry: usize) -> Range<usize> {
        // A stride divides the page, so it is a power of two.
        let shift = PAGE.ilog2() - self.log.stride.ilog2();
        let (page, index) = (entry >> shift, entry & ((1 << shift) - 1));
        let len = self.log.width * self.precision.log_bytes();
        let start = self.pages[page].0 * self.page_bytes + self.offset + index * len;
        start..start + len
    }

    /// An entry.
    #[inline(always)]
    pub fn get<'p>(&self, pool: &'p [u8], entry: usize) -> Stored<'p> {
        let bytes = &pool[self.bytes(entry)];
        match self.precision {
            Precision::Exact => Stored::F32(bytemuck::cast_slice(bytes)),
            Precision::Fast => Stored::F16(bytemuck::cast_slice(bytes)),
        }
    }

    /// [`Op::Store`](forebay_program::Op::Store). f16 rounds to nearest and saturates.
    pub fn store(&self, pool: &mut [u8], position: usize, row: &[f32]) {
        if !(position + 1).is_multiple_of(self.log.stride) {
            return;
        }
        let bytes = &mut pool[self.bytes(position / self.log.stride)];
        match self.precision {
            Precision::Exact => bytemuck::cast_slice_mut(bytes).copy_from_slice(row),
            Precision::Fast => {
                let entry: &mut [f16] = bytemuck::cast_slice_mut(bytes);
                entry.convert_from_f32_slice(row);
                for (stored, x) in entry.iter_mut().zip(row) {
                    // The largest f16 is one step below its infinity.
                    let overflowed = stored.is_infinite() & x.is_finite();
                    *stored = f16::from_bits(stored.to_bits() - u16::from(overflowed));
                }
            }
        }
    }
}
