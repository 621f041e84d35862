//! Launches of light ops. `kernels/rows` says what each keeps in `n` and `f`.

use forebay_device::BlockId;
use forebay_program::{NormKind, Op, Operand, Pairing, Pooling, Recent, Scoring, Value};

use super::{Step, launch};
use crate::driver::Launch;
use crate::params::{CHUNK, Kind, RowOp, Rows};
use crate::schedule::{Function, Fused, Light};

/// Columns in a slice, if the ops allow so few: four for each thread.
const SLICE: usize = 1024;

/// The most groups, and pieces of 256 entries, that a norm takes at a time, unless one group has more.
const NORM_TERMS: usize = 256;

impl RowOp {
    fn of(self, kind: Kind, n: &[usize]) -> Self {
        let n = std::array::from_fn(|index| n.get(index).map_or(0, |&n| n as u32));
        Self { kind: kind as u32, n, ..self }
    }

    fn with(self, (b, b_width): (u64, u32)) -> Self {
        Self { b, b_width, ..self }
    }

    /// Lets it move four floats at a time if its widths, and these, allow.
    fn vector_if(self, counts: &[usize]) -> Self {
        let widths = [self.width, self.a_width].map(|width| width as usize);
        Self { vector: widths.iter().chain(counts).all(|count| count.is_multiple_of(4)).into(), ..self }
    }

    fn shared_words(&self) -> usize {
        match self.kind {
            kind if kind == Kind::Sinkhorn as u32 => 2 * self.width as usize,
            kind if kind == Kind::TopK as u32 => 1 + self.a_width.div_ceil(2) as usize,
            kind if kind == Kind::BestGroups as u32 => self.n[0] as usize,
            kind if kind == Kind::Norm as u32 => {
                2 * NORM_TERMS + (self.n[3] * self.n[1].div_ceil(256)) as usize
            }
            _ => 0,
        }
    }

    fn entries(self, (function, f): (Function, [f32; 2]), b_width: usize) -> Self {
        let repeated = if b_width == 1 { 0 } else { b_width };
        Self { f, ..self.of(Kind::Entries, &[function as usize, b_width]) }.vector_if(&[repeated])
    }
}

impl Step<'_> {
    fn reading(&self, x: Value, width: usize, out: u64) -> RowOp {
        let (a, a_width) = self.operand(x.into());
        RowOp { out, a, a_width, width: width as u32, ..RowOp::default() }
    }

    /// A window's offset in a block, and its depth.
    pub(super) fn window(&self, x: Recent) -> [usize; 2] {
        [self.schedule.layout.window(BlockId(0), x.window).start, self.program().windows[x.window.0].len]
    }

    fn row_op(&self, op: Light) -> RowOp {
        let program = self.program();
        let node = match op {
            Light::Node(node) => &program.nodes[node],
            Light::Round { x, group, out } => {
                let (width, out) = (program.width(x), self.address(out));
                let records = width / group * group.div_ceil(CHUNK);
                return self.reading(x, width, out).of(Kind::RoundToRecords, &[group, records]);
            }
        };
        let (x, value) = (node.op.reads()[0], |value: Value| self.operand(value.into()));
        let width = program.width(if matches!(node.op, Op::Store(..) | Op::Keep(_)) { x } else { node.out });
        let op = self.reading(x, width, self.address(node.out));
        let width_of = |operand| match operand {
            Operand::Value(value) => program.width(value),
            Operand::Param(param) => program.params[param.0].width(),
        };
        match node.op {
            Op::Copy(_, runs) => {
                let n = [runs.offset, runs.len, runs.stride];
                op.of(Kind::Copy, &n).vector_if(&n)
            }
            Op::Pick(_) => {
                let rows = self.frame.start + self.frame.header.outputs as u64;
                op.of(Kind::Copy, &[0, width]).with((rows, 0)).vector_if(&[])
            }
            Op::Join(a, b, parts) => {
                let n = [program.width(a) / parts, program.width(b) / parts];
                op.of(Kind::Join, &n).with(value(b)).vector_if(&n)
            }
            Op::Score(_, Scoring::Softmax) => op.of(Kind::Softmax, &[]),
            Op::Map(..) | Op::Score(..) => op.entries(Function::of(&node.op), 0),
            Op::Zip(_, b, _) => op.with(self.operand(b)).entries(Function::of(&node.op), width_of(b)),
            Op::Dot(_, b, group) => op.of(Kind::Dots, &[group]).with(value(b)),
            Op::Norm(_, norm) => {
                let kinds = [NormKind::Rms, NormKind::L2, NormKind::Layer];
                let kind = kinds.iter().take_while(|&&kind| kind != norm.kind).count();
                let weight = norm.weight.map(Operand::Param);
                let together = (NORM_TERMS / norm.group.div_ceil(256)).max(1);
                let op = op.of(Kind::Norm, &[kind, norm.group, weight.map_or(0, width_of), together]);
                RowOp { f: [norm.eps, 0.0], ..op.with(weight.map_or((0, 0), |it| self.operand(it))) }
                    .vector_if(&[norm.group])
            }
            Op::Rope(_, angles, rope) => {
                let op =
                    op.of(Kind::Rope, &[rope.head, rope.start, (rope.pairing == Pairing::Halves).into()]);
                RowOp { f: [if rope.inverse { -1.0 } else { 1.0 }, 0.0], ..op.with(value(angles)) }
                    .vector_if(&[rope.head, rope.start, program.width(angles)])
            }
            Op::Mix { weights, parts, base, .. } => {
                let part = program.width(x) / parts;
                let op = op.of(Kind::Mix, &[parts, part, width / part]).with(self.operand(weights));
                RowOp { c: base.map_or(0, |base| self.address(base)), ..op }.vector_if(&[part])
            }
            Op::Sinkhorn { rounds, eps, .. } => {
                RowOp { f: [eps, 0.0], ..op.of(Kind::Sinkhorn, &[width.isqrt(), rounds]) }
            }
            Op::BestGroups(_, it) => op.of(Kind::BestGroups, &[it.count, it.kept, it.judged_by]),
            Op::TopK(..) => op.of(Kind::TopK, &[]),
            Op::Weigh { ids, normalise, scale, .. } => {
                RowOp { f: [scale, 0.0], ..op.of(Kind::Weigh, &[normalise.into()]).with(value(ids)) }
            }
            Op::Store(_, log) => {
                let (layout, shift) = (&self.schedule.layout, program.logs[log.0].stride.ilog2() as usize);
                op.of(Kind::Store, &[layout.log(log), shift, layout.precision().log_bytes()])
            }
            Op::Keep(x) => {
                let [offset, depth] = self.window(x);
                op.of(Kind::Keep, &[offset, depth]).vector_if(&[offset])
            }
            Op::Conv { x, kernel, dilation } => {
                let ([offset, depth], taps) = (self.window(x), width_of(kernel.into()) / width);
                RowOp { c: self.param(kernel), ..op.of(Kind::Conv, &[offset, depth, taps, dilation]) }
            }
            Op::Pool { x, stride, pooling } => {
                let own = [&self.window(x)[..], &[stride]].concat();
                let Pooling::Gated { gates, bias, .. } = pooling else { return op.of(Kind::Pool, &own) };
                let op = op.of(Kind::Pool, &[&own[..], &self.window(gates)].concat());
                RowOp { c: self.param(bias), ..op.with(value(gates.value)) }
            }
            Op::MatMul { .. }
            | Op::Transposed { .. }
            | Op::Select(_)
            | Op::Attend(_)
            | Op::DeltaRule(_)
            | Op::Request(..)
            | Op::Experts { .. } => unreachable!("these have tasks of their own"),
        }
    }

    fn rows(&self, ops: &[RowOp], rows: usize, width: usize, grain: Option<usize>) -> Launch {
        if let Some(launch) = self.frame.extent.decode.then(|| self.strands(ops, rows)).flatten() {
            return launch;
        }
        let few = rows < 2 * self.schedule.multiprocessors;
        let slice = grain.filter(|_| few).map_or(width, |grain| SLICE.next_multiple_of(grain).min(width));
        // A block of 1,024 needs a whole multiprocessor, and so waits for others to leave it.
        let threads = match few {
            true if slice >= 4096 => 1024,
            true => slice.next_multiple_of(64).clamp(128, 512),
            false => slice.div_ceil(4).next_multiple_of(64).clamp(128, 256),
        };
        let shared = ops.iter().map(RowOp::shared_words).fold(0, usize::max) * size_of::<f32>();
        let mut params = Rows {
            places: self.frame.start,
            count: ops.len() as u32,
            slice: slice as u32,
            ..Rows::default()
        };
        params.ops[..ops.len()].copy_from_slice(ops);
        // With a thread to spare for each entry, functions are quicker one at a time.
        for op in params.ops.iter_mut().filter(|op| op.kind == Kind::Entries as u32) {
            op.vector &= u32::from(slice.min(op.width as usize) > threads);
        }
        launch(self.kernels.rows, [rows, width.div_ceil(slice), 1], threads, shared, &params)
    }

    pub(super) fn light(&self, fused: &Fused) -> Option<Launch> {
        let (ops, rows): (Vec<_>, _) =
            (fused.ops.iter().map(|&op| self.row_op(op)).collect(), self.count(fused.rows));
        (rows > 0).then(|| self.rows(&ops, rows, fused.width, fused.grain))
    }

    /// Copies values of every token to other addresses, such as the host's.
    pub fn expose(&self, values: &[(Value, u64)]) -> Launch {
        let copy = |&(value, to): &(Value, u64)| {
            let width = self.program().width(value);
            self.reading(value, width, to).of(Kind::Copy, &[0, width]).vector_if(&[])
        };
        let ops: Vec<_> = values.iter().map(copy).collect();
        let width = ops.iter().map(|op| op.width as usize).fold(1, usize::max);
        self.rows(&ops, self.frame.extent.rows, width, Some(4))
    }
}
