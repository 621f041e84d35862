//! Ops on one row at a time.

use forebay_format::Matrix;

use super::{Builder, Result, ensure};
use crate::{Binary, Norm, Op, Operand, Rope, Rounding, Rows, Runs, Unary, Value, WeightId};

/// Where the last run ends.
fn end(runs: Runs) -> usize {
    let last = runs.count.saturating_sub(1).saturating_mul(runs.stride);
    last.saturating_add(runs.offset).saturating_add(runs.len)
}

impl Builder {
    /// See [`Op::Copy`].
    pub fn copy(&mut self, x: Value, runs: Runs) -> Result<Value> {
        let shape = self.shape(x)?;
        let (end, width) = (end(runs), shape.width);
        ensure!(self, end <= width, "a copy reads up to entry {end} of a row of {width}");
        self.emit(Op::Copy(x, runs), shape.rows, runs.len.saturating_mul(runs.count))
    }

    /// Entries `offset..offset + len` of each row.
    pub fn slice(&mut self, x: Value, offset: usize, len: usize) -> Result<Value> {
        self.copy(x, Runs { offset, len, stride: 0, count: 1 })
    }

    /// Each row `count` times, side by side.
    pub fn repeat(&mut self, x: Value, count: usize) -> Result<Value> {
        self.copy(x, Runs { offset: 0, len: self.width(x), stride: 0, count })
    }

    /// See [`Op::Join`].
    pub fn join(&mut self, x: Value, y: Value, parts: usize) -> Result<Value> {
        let shape = self.shape(x)?;
        let other = self.operand(y.into(), shape.rows)?;
        for width in [shape.width, other] {
            self.split("a join's input", width, parts, "parts")?;
        }
        self.emit(Op::Join(x, y, parts), shape.rows, shape.width + other)
    }

    /// See [`Op::Pick`].
    pub fn pick(&mut self, x: Value) -> Result<Value> {
        let width = self.tokens(x)?;
        self.picked = true;
        self.emit(Op::Pick(x), Rows::Outputs, width)
    }

    /// See [`Op::Map`].
    pub fn map(&mut self, x: Value, function: Unary) -> Result<Value> {
        let shape = self.shape(x)?;
        self.emit(Op::Map(x, function), shape.rows, shape.width)
    }

    /// See [`Op::Zip`].
    pub fn zip(&mut self, x: Value, y: impl Into<Operand>, function: Binary) -> Result<Value> {
        let (shape, y) = (self.shape(x)?, y.into());
        let (wide, narrow) = (shape.width, self.operand(y, shape.rows)?);
        let name = self.describe(y, "an operand");
        ensure!(self, wide.is_multiple_of(narrow), "{name} has {narrow} values, which cannot fill {wide}");
        if let Binary::SwiGlu { limit } = function {
            self.limit(limit)?;
        }
        self.emit(Op::Zip(x, y, function), shape.rows, wide)
    }

    /// `x + y`.
    pub fn add(&mut self, x: Value, y: impl Into<Operand>) -> Result<Value> {
        self.zip(x, y, Binary::AddScaled(1.0))
    }

    /// `x * y`.
    pub fn mul(&mut self, x: Value, y: impl Into<Operand>) -> Result<Value> {
        self.zip(x, y, Binary::Mul)
    }

    /// See [`Op::Dot`].
    pub fn dot(&mut self, x: Value, y: Value, group: usize) -> Result<Value> {
        let shape = self.shape(x)?;
        self.sized(y, shape.rows, shape.width, "a dot product's operand")?;
        let groups = self.groups("a dot product's input", shape.width, group)?;
        self.emit(Op::Dot(x, y, group), shape.rows, groups)
    }

    /// An [`Op::MatMul`] by all rows, in `groups` equal runs.
    pub fn matmul(&mut self, x: Value, matrix: Matrix, groups: usize, rounding: Rounding) -> Result<Value> {
        self.numbers(&matrix)?;
        let len =
            self.split(format_args!("the output of `{}`", matrix.name), matrix.rows, groups, "groups")?;
        self.matmul_rows(x, matrix, Runs { offset: 0, len, stride: len, count: groups }, rounding)
    }

    /// See [`Op::MatMul`].
    pub fn matmul_rows(&mut self, x: Value, matrix: Matrix, rows: Runs, rounding: Rounding) -> Result<Value> {
        let (shape, width) = (self.shape(x)?, self.group_input(x, &matrix, rows)?);
        let (name, cols) = (&matrix.name, matrix.cols);
        ensure!(self, cols == width, "`{name}` has {cols} columns, but its input has {width} values");
        let weight = self.weight(matrix);
        self.emit(Op::MatMul { x, weight, rows, rounding }, shape.rows, rows.len * rows.count)
    }

    /// See [`Op::Transposed`].
    pub fn transposed(&mut self, x: Value, matrix: Matrix, rows: Runs) -> Result<Value> {
        let (shape, width) = (self.shape(x)?, self.group_input(x, &matrix, rows)?);
        let (name, len, cols) = (&matrix.name, rows.len, matrix.cols);
        ensure!(self, len == width, "`{name}` has runs of {len} rows, but its input has {width} values");
        let weight = self.weight(matrix);
        self.emit(Op::Transposed { x, weight, rows }, shape.rows, cols.saturating_mul(rows.count))
    }

    /// The width of the part of `x` that meets one run of the matrix's rows.
    fn group_input(&self, x: Value, matrix: &Matrix, runs: Runs) -> Result<usize> {
        self.numbers(matrix)?;
        let (name, rows, end) = (&matrix.name, matrix.rows, end(runs));
        ensure!(self, end <= rows, "a product reads up to row {end} of `{name}`, which has {rows}");
        ensure!(self, runs.count <= 1 || runs.stride >= runs.len, "runs of the rows of `{name}` overlap");
        self.split(format_args!("the input of `{name}`"), self.width(x), runs.count, "groups")
    }

    /// The same matrix asked for twice is one weight.
    fn weight(&mut self, matrix: Matrix) -> WeightId {
        let weights = &mut self.program.weights;
        let key = (matrix.data, matrix.scales, matrix.format, matrix.cols);
        *self.weights.entry(key).or_insert_with(|| {
            weights.push(matrix);
            WeightId(weights.len() - 1)
        })
    }

    /// See [`Norm`].
    pub fn norm(&mut self, x: Value, norm: Norm) -> Result<Value> {
        let shape = self.shape(x)?;
        let (width, group) = (shape.width, norm.group);
        self.groups("a norm's input", width, group)?;
        if let Some(weight) = norm.weight {
            let (name, len) =
                (self.describe(weight.into(), "a norm's weight"), self.program.params[weight.0].width());
            let fits = len == group || len == width;
            ensure!(self, fits, "{name} has {len} values, but a group has {group} and the row {width}");
        }
        self.emit(Op::Norm(x, norm), shape.rows, width)
    }

    /// See [`Rope`].
    pub fn rope(&mut self, x: Value, angles: Value, rope: Rope) -> Result<Value> {
        let (width, span) = (self.tokens(x)?, self.tokens(angles)?);
        self.groups("a rotation's input", width, rope.head)?;
        self.groups("a rotation's span", span, 2)?;
        let (end, head) = (rope.start.saturating_add(span), rope.head);
        ensure!(self, end <= head, "a rotation reaches entry {end} of a head of {head}");
        self.emit(Op::Rope(x, angles, rope), Rows::Tokens, width)
    }

    /// See [`Op::Mix`].
    pub fn mix(
        &mut self,
        x: Value,
        weights: impl Into<Operand>,
        parts: usize,
        base: Option<Value>,
    ) -> Result<Value> {
        let (shape, weights) = (self.shape(x)?, weights.into());
        let part = self.split("a mix's input", shape.width, parts, "parts")?;
        let count = self.operand(weights, shape.rows)?;
        let width = part * self.split(self.describe(weights, "a mix's weight"), count, parts, "parts")?;
        if let Some(base) = base {
            self.sized(base, shape.rows, width, "a mix's base")?;
        }
        self.emit(Op::Mix { x, weights, parts, base }, shape.rows, width)
    }

    /// See [`Op::Sinkhorn`].
    pub fn sinkhorn(&mut self, x: Value, rounds: usize, eps: f32) -> Result<Value> {
        let shape = self.shape(x)?;
        let width = shape.width;
        ensure!(self, width.isqrt().pow(2) == width, "Sinkhorn needs a square, but has {width} values");
        ensure!(self, rounds > 0, "Sinkhorn has 0 rounds, but at least 1 is needed");
        self.emit(Op::Sinkhorn { x, rounds, eps }, shape.rows, width)
    }
}
