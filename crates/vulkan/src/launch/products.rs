//! Dispatches of matrix products.

use forebay_format::{BLOCK, Format};
use forebay_program::{Op, Value};

use crate::driver::{Gpu, Launch};
use crate::kernels::{Kernel, Shader, THREADS, format_constants};
use crate::model::Step;
use crate::params::{CHUNK, Product, RECORD, WORD};
use crate::schedule::Planes;

/// The most tokens in a tile of `few.comp`.
pub const FEW: usize = 4;

/// The threads of `many.comp` are a square with this side.
const SIDE: usize = 16;

/// The subgroups in a workgroup of `cooperative.comp`.
const SUBGROUPS: usize = 4;

/// The size of `cols` activations, rounded or not.
pub fn input_bytes(cols: usize, rounded: bool) -> usize {
    if rounded { cols.div_ceil(CHUNK) * RECORD } else { cols * WORD }
}

/// A product whose tiling is yet to be chosen.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub format: Format,
    pub rounded: bool,
    pub runs: usize,
    pub params: Product,
}

impl Matrices {
    pub(super) fn cooperative(self, gpu: &Gpu, [m, n, k]: [usize; 3], tile: usize, tiles: usize) -> Launch {
        let (rows, cols) = (self.params.rows as usize, self.params.cols as usize);
        let own = if gpu.large_tiles { 2 } else { 1 };
        let groups = rows.div_ceil(SUBGROUPS * own * m);
        let tiling = [true.into(), true.into(), own, tile / n, m, n, k];
        let kernel = Shader::Cooperative.with(&[&format_constants(self.format)[..], &tiling].concat());
        let threads = SUBGROUPS as u32 * gpu.adapter.subgroup_sizes[0];
        Launch::new(Kernel { threads, ..kernel }, [groups, tiles, self.runs], &self.params)
            .doing(rows * cols * tile * tiles * self.runs)
    }

    pub(super) fn many(self, gpu: &Gpu, transposed: bool, tile: usize, tiles: usize) -> Launch {
        let (rows, cols) = (self.params.rows as usize, self.params.cols as usize);
        let groups = |own: usize| if transposed { cols } else { rows }.div_ceil(own * SIDE);
        let plenty = groups(8) * tiles * self.runs >= gpu.adapter.processors;
        let own = if plenty && gpu.large_tiles { 8 } else { 2 };
        let whole = cols.is_multiple_of(BLOCK) && (!transposed || rows.is_multiple_of(BLOCK));
        let tiling = [whole.into(), self.rounded.into(), own, tile / SIDE, transposed.into()];
        let kernel = Shader::Many.with(&[format_constants(self.format), tiling].concat());
        Launch::new(kernel, [groups(own), tiles, self.runs], &self.params)
            .doing(rows * cols * tile * tiles * self.runs)
    }
}

impl Step<'_> {
    /// The params that a matrix decides.
    pub(super) fn of_matrix(&self, planes: Planes, rows: usize, cols: usize) -> Product {
        let [data, scales, factor] = planes.offsets.map(|offset| offset.unwrap_or(0) as u32);
        let scale = planes.format.scale_plane().map(|plane| plane.scale).or(planes.format.factor());
        Product {
            codebooks: self.model.constants().address,
            frame: self.frame().address,
            data,
            scales,
            factor,
            rows: rows as u32,
            cols: cols as u32,
            used: 1,
            scale_bytes: scale.map_or(0, |scale| scale.bytes() as u32),
            ..Product::default()
        }
    }

    /// The tokens in a tile of `many.comp` or `cooperative.comp`, when a matrix has about this many.
    pub(super) fn large_tile(&self, tokens: usize) -> usize {
        match tokens {
            _ if !self.model.gpu.large_tiles => 2 * SIDE,
            ..=16 => SIDE,
            17..=40 => 2 * SIDE,
            _ => 4 * SIDE,
        }
    }

    /// `tiles` tiles of up to `tile` tokens, which is 1, [`FEW`] or a [`Self::large_tile`].
    pub(super) fn product(&self, of: Matrices, tile: usize, tiles: usize) -> Launch {
        let gpu = &self.model.gpu;
        match self.model.matrices {
            Some(shape) if tile > FEW && of.rounded => return of.cooperative(gpu, shape, tile, tiles),
            _ if tile > FEW => return of.many(gpu, false, tile, tiles),
            _ => {}
        }
        let (rows, blocks) = (of.params.rows as usize, (of.params.cols as usize).div_ceil(BLOCK));
        let lanes = blocks.div_ceil(blocks.div_ceil(THREADS)).next_multiple_of(4);
        // A thread with more rows has more reads in flight, and reads the activations less often.
        let most = if of.rounded && tile == 1 { 4 } else { 2 };
        let plenty = rows * tiles * of.runs * lanes >= most * THREADS * 8 * self.schedule.processors;
        let own = if plenty && gpu.large_tiles { most } else { 1 };
        let teams = THREADS / lanes.max(own * tile);
        let whole = (of.params.cols as usize).is_multiple_of(BLOCK);
        let mut constants = format_constants(of.format).to_vec();
        constants.extend([whole.into(), of.rounded.into(), own, tile]);
        let params = Product { lanes: lanes as u32, teams: teams as u32, ..of.params };
        if self.is_specialised() {
            let Product { cols, source, used, lanes, teams, .. } = params;
            constants.extend([cols, source, used, lanes, teams].map(|it| it as usize));
        }
        Launch::new(Shader::Few.with(&constants), [rows.div_ceil(teams * own), tiles, of.runs], &params)
    }

    pub(super) fn dense(&self, node: usize, rounded: Option<Value>) -> Option<Launch> {
        let (program, node) = (&self.schedule.program, &self.schedule.program.nodes[node]);
        let (Op::MatMul { x, weight, rows: runs, .. } | Op::Transposed { x, weight, rows: runs }) = node.op
        else {
            unreachable!("the task is a product")
        };
        let tokens = Some(self.count(program.values[x.0].rows)).filter(|&tokens| tokens > 0)?;
        let (planes, x_run) = (
            self.schedule.weights[weight.0].0,
            input_bytes(program.width(x) / runs.count, rounded.is_some()),
        );
        let mut params = Product {
            base: self.model.weight(weight.0).address,
            x: self.offset(rounded.unwrap_or(x)) as u32,
            result: self.offset(node.out) as u32,
            first_row: runs.offset as u32,
            run_rows: runs.stride as u32,
            x_run: x_run as u32,
            x_stride: (x_run * runs.count) as u32,
            result_stride: (program.width(node.out) * WORD) as u32,
            tokens: tokens as u32,
            ..self.of_matrix(planes, runs.len, program.weights[weight.0].cols)
        };
        if let Format::Fp8Whole(_) = planes.format {
            // `load_weight` gets the factor as f32.
            params.scale_bytes = WORD as u32;
        }
        let of = Matrices { format: planes.format, rounded: rounded.is_some(), runs: runs.count, params };
        let large = self.large_tile(tokens);
        if let Op::Transposed { .. } = node.op {
            return Some(of.many(&self.model.gpu, true, large, tokens.div_ceil(large)));
        }
        // Large tiles pay only if there are enough of them to keep the device busy.
        let groups = runs.len.div_ceil(2 * SIDE) * tokens.div_ceil(large) * runs.count;
        let tile = match tokens {
            1 => 1,
            _ if tokens > 3 * FEW && 2 * groups >= self.schedule.processors => large,
            _ => FEW,
        };
        Some(self.product(of, tile, tokens.div_ceil(tile)))
    }
}
