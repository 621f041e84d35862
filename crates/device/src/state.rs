//! Where state lies. A page holds 256 positions of every log; a block holds one sequence's windows
//! and cells.

use std::ops::Range;

use forebay_program::{CellId, LogId, PAGE, Program, WindowId};

use crate::Precision;

/// An index into a device's pool of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageId(pub usize);

/// An index into a device's pool of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(pub usize);

/// A page or a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatePart {
    /// A page of logs.
    Page(PageId),
    /// A block of windows and cells.
    Block(BlockId),
}

/// The capacity of the two pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSize {
    /// Pages of logs.
    pub pages: usize,
    /// Blocks of windows and cells.
    pub blocks: usize,
}

/// The offsets of a program's state within a page and a block.
#[derive(Clone, Debug)]
pub struct StateLayout {
    precision: Precision,
    /// In bytes, with the page's size last.
    logs: Vec<usize>,
    /// In f32: windows, then cells, then the block's size.
    fixed: Vec<usize>,
    windows: usize,
}

fn offsets(sizes: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = sizes.scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

impl Precision {
    /// The size of one value in a log.
    pub const fn log_bytes(self) -> usize {
        match self {
            Self::Fast => 2,
            Self::Exact => 4,
        }
    }
}

impl StateLayout {
    /// Lays out a program's state.
    pub fn new(program: &Program, precision: Precision) -> Self {
        let logs = program.logs.iter().map(|log| PAGE / log.stride * log.width * precision.log_bytes());
        let windows = program.windows.iter().map(|window| window.len * window.width);
        let fixed = offsets(windows.chain(program.cells.iter().copied()));
        Self { precision, logs: offsets(logs), fixed, windows: program.windows.len() }
    }

    /// The precision that logs are stored in.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The size of a page.
    pub fn page_bytes(&self) -> usize {
        self.logs[self.logs.len() - 1]
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> usize {
        self.block_len() * size_of::<f32>()
    }

    /// The size of a page or a block.
    pub fn part_bytes(&self, part: StatePart) -> usize {
        match part {
            StatePart::Page(_) => self.page_bytes(),
            StatePart::Block(_) => self.block_bytes(),
        }
    }

    /// The size of both pools.
    pub fn bytes(&self, size: StateSize) -> usize {
        size.pages
            .saturating_mul(self.page_bytes())
            .saturating_add(size.blocks.saturating_mul(self.block_bytes()))
    }

    /// The byte at which a log begins in each page.
    pub fn log(&self, log: LogId) -> usize {
        self.logs[log.0]
    }

    /// Its bytes in each page.
    pub fn log_bytes(&self, log: LogId) -> Range<usize> {
        self.logs[log.0]..self.logs[log.0 + 1]
    }

    /// A window's f32 in the pool of blocks.
    pub fn window(&self, block: BlockId, window: WindowId) -> Range<usize> {
        self.fixed_part(block, window.0)
    }

    /// A cell's f32 in the pool of blocks.
    pub fn cell(&self, block: BlockId, cell: CellId) -> Range<usize> {
        self.fixed_part(block, self.windows + cell.0)
    }

    fn block_len(&self) -> usize {
        self.fixed[self.fixed.len() - 1]
    }

    fn fixed_part(&self, block: BlockId, index: usize) -> Range<usize> {
        let base = block.0 * self.block_len();
        base + self.fixed[index]..base + self.fixed[index + 1]
    }
}
