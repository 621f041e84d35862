//! Launches of matrix products.

use forebay_format::{Format, Scale};
use forebay_program::{Op, Value};

use super::{MOST_SHARED, Step, launch};
use crate::driver::Launch;
use crate::params::{CHUNK, Product, RECORD};
use crate::schedule::Planes;

/// Tokens in a tile of the kernels for few and for many.
pub const FEW: usize = 8;
pub const MANY: usize = 64;

/// The most tokens that take turns in the kernel for one, which reads their weights once.
pub const TURNS: usize = 4;

const LONE_THREADS: usize = 128;
const LINE: usize = 128;

const WORD: usize = size_of::<f32>();

/// How a product's tokens are shared out.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// The most tokens in each.
    pub tile: usize,
    pub tiles: usize,
    pub runs: usize,
}

/// The size of `cols` activations, rounded or not.
pub fn input_bytes(cols: usize, rounded: bool) -> usize {
    if rounded { cols.div_ceil(CHUNK) * RECORD } else { cols * WORD }
}

/// The room in which a block's eight warps stage their weights. See `Stage` in `kernels/products/integer.cuh`.
fn staged_bytes(format: Format) -> usize {
    8 * 16 * ((format.row_bytes(CHUNK) + 35).div_ceil(16) | 1) * 16
}

/// See `Tall` in `kernels/products/tall.cuh`.
fn tall_bytes(format: Format) -> usize {
    let cols = if format == Format::F32 { 128 } else { 256 };
    2 * (cols * WORD + 16 * ((format.row_bytes(cols) + 19).div_ceil(16) | 1) * 16)
}

impl Step<'_> {
    /// A product with its matrix, at `base`, filled in.
    pub(super) fn of_matrix(&self, planes: Planes, base: u64, rows: usize, cols: usize) -> Product {
        let [data, scales, factor] = planes.offsets.map(|offset| offset.map_or(0, |it| base + it as u64));
        let scale_kind = match planes.format {
            // `load_weight` stores a dense weight's factor as f32.
            Format::Fp8Whole(_) if base == self.constants => 0,
            Format::Fp8(Scale::Bf16) | Format::Fp8Whole(Scale::Bf16) => 1,
            Format::Fp8(Scale::E8m0) | Format::Fp8Whole(Scale::E8m0) => 2,
            _ => 0,
        };
        let (rows, cols, grids) =
            (rows as u32, cols as u32, self.constants + self.schedule.constants.grids as u64);
        Product { data, scales, factor, grids, rows, cols, scale_kind, used: 1, ..Product::default() }
    }

    pub(super) fn product(&self, format: Format, rounded: bool, tiling: Tiling, product: Product) -> Launch {
        let (kernels, processors) = (self.kernels.products[&format], self.schedule.multiprocessors);
        let (rows, repeats) = (product.rows as usize, tiling.tiles * tiling.runs);
        let (chunks, row_bytes) =
            ((product.cols as usize).div_ceil(CHUNK), format.row_bytes(product.cols as usize));
        let lone_fits = chunks <= LONE_THREADS && (format.unit().0 == CHUNK || row_bytes.is_multiple_of(8));
        let lone_rows = LONE_THREADS / chunks;
        // The parts, the records, and the rows with their gaps and what is read before and after them.
        let lone_shared = LONE_THREADS * WORD
            + (chunks * (RECORD + 16)).next_multiple_of(LINE)
            + lone_rows * row_bytes
            + if format.row_bytes(CHUNK) == 128 { LONE_THREADS * 16 } else { 0 }
            + format.row_bytes(CHUNK)
            + LINE
            + 32;
        // Its lanes each go through half of a row, which takes long unless there are many.
        let tall = tiling.tile == 1
            && product.cols.is_multiple_of(32)
            && (format.unit().0 == CHUNK || row_bytes.is_multiple_of(4))
            && (rows * repeats >= 24 * processors || product.cols <= 1024);
        let (function, block_rows, split, threads, shared) = match (rounded, tiling.tile > FEW) {
            (true, true) => (kernels.integer_many, 128, 1, 256, staged_bytes(format) + MANY * (RECORD + 16)),
            (true, false) if tiling.tile <= TURNS && lone_shared <= MOST_SHARED && lone_fits => {
                (kernels.integer_lone, lone_rows, lone_rows, LONE_THREADS, lone_shared)
            }
            (true, false) => {
                // Warps share rows until there are enough of them to fill the GPU four times over.
                let enough = |&split: &usize| split >= chunks || rows * repeats * split >= processors * 1024;
                let split = [1, 2, 4].into_iter().find(enough).unwrap_or(8);
                (kernels.integer_few, 128 / split, split, 256, staged_bytes(format) + 2 * 256 * 4 * WORD)
            }
            (false, true) => (kernels.float_many, 64, 1, 256, (64 + 32) * (128 + 8) * WORD),
            (false, false) if tall => (kernels.float_tall, 16, 1, 32, tall_bytes(format)),
            (false, false) => {
                let enough = |&split: &usize| 2 * rows * repeats >= split * processors;
                let split = [8, 4].into_iter().find(enough).unwrap_or(2);
                (kernels.float_few, split, split, 320, (split + 1) * (256 / split * 36) * WORD)
            }
        };
        let grid = [rows.div_ceil(block_rows), tiling.tiles, tiling.runs];
        launch(function, grid, threads, shared, &Product { split: split as u32, ..product })
    }

    pub(super) fn dense(&self, node: usize, rounded: Option<Value>) -> Option<Launch> {
        let (program, node) = (self.program(), &self.program().nodes[node]);
        let (Op::MatMul { x, weight, rows: runs, .. } | Op::Transposed { x, weight, rows: runs }) = node.op
        else {
            unreachable!("the task is a product")
        };
        let tokens = Some(self.count(program.values[x.0].rows)).filter(|&tokens| tokens > 0)?;
        let (planes, cols) = (self.schedule.constants.weights[weight.0], program.weights[weight.0].cols);
        let x_run = input_bytes(program.width(x) / runs.count, rounded.is_some());
        let product = |tile: usize| Product {
            x: self.address(rounded.unwrap_or(x)),
            out: self.address(node.out),
            first_row: runs.offset as u32,
            run_rows: runs.stride as u32,
            x_stride: (x_run * runs.count) as u32,
            x_run: x_run as u32,
            out_stride: program.width(node.out) as u32,
            tokens: tokens as u32,
            tile: tile as u32,
            ..self.of_matrix(planes, self.constants, runs.len, cols)
        };
        if let Op::Transposed { .. } = node.op {
            let grid = [cols.div_ceil(512), tokens.div_ceil(4), runs.count];
            return Some(launch(self.kernels.products[&planes.format].transposed, grid, 64, 0, &product(4)));
        }
        // The kernels for many tokens have large tiles, and need enough of them to keep the GPU busy.
        let (few, many, block_rows, least) = if rounded.is_some() {
            (if tokens == 1 { 1 } else { FEW }, MANY, 128, FEW)
        } else {
            (1, 32, 64, 4)
        };
        let blocks = runs.len.div_ceil(block_rows) * tokens.div_ceil(many) * runs.count;
        let tile = if tokens > least && 3 * blocks >= self.schedule.multiprocessors { many } else { few };
        let tiling = Tiling { tile, tiles: tokens.div_ceil(tile), runs: runs.count };
        Some(self.product(planes.format, rounded.is_some(), tiling, product(tile)))
    }
}
