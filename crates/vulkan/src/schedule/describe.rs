//! What the shaders read about each task. It holds for steps of every size, so it is uploaded once.

use forebay_device::BlockId;
use forebay_program::{
    Attend, NormKind, Op, Operand, Pairing, Pooling, Recent, Rows, Scoring, Select, Sharing, Source, Value,
};

use super::{Function, Light, Schedule, Tasks, Work};
use crate::params::{self, Kind, Ref, RowOp, WORD};

pub struct Describer<'a> {
    pub schedule: &'a Schedule,
    pub tasks: &'a Tasks,
}

impl Describer<'_> {
    /// For each task. Products and experts have none, since their push constants say all.
    pub fn all(&self) -> impl Iterator<Item = Vec<u8>> {
        self.tasks.tasks.iter().map(|task| match task.work {
            Work::Light(ref fused) => {
                fused.ops.iter().flat_map(|&op| bytemuck::bytes_of(&self.row_op(op)).to_vec()).collect()
            }
            Work::Attend(node) | Work::Select(node) | Work::DeltaRule(node) => self.heavy(node),
            Work::Product(..) | Work::Request(_) | Work::Experts(_) => Vec::new(),
        })
    }

    fn refer(&self, operand: impl Into<Operand>) -> Ref {
        match operand.into() {
            Operand::Param(param) => Ref::param(self.schedule.constants.params[param.0] / WORD),
            Operand::Value(value) => match self.schedule.locate(self.tasks, value) {
                (Rows::Tokens, words) => Ref::of_tokens(words),
                (Rows::Outputs, words) => Ref::of_outputs(words),
            },
        }
    }

    fn width(&self, operand: impl Into<Operand>) -> usize {
        match operand.into() {
            Operand::Param(param) => self.schedule.program.params[param.0].width(),
            Operand::Value(value) => self.schedule.program.width(value),
        }
    }

    /// The floats from one row to the next.
    fn pitch(&self, operand: Operand) -> u32 {
        if matches!(operand, Operand::Value(_)) { self.width(operand) as u32 } else { 0 }
    }

    /// A window's offset in a block, and its depth.
    fn window(&self, x: Recent) -> [usize; 2] {
        [
            self.schedule.layout.window(BlockId(0), x.window).start,
            self.schedule.program.windows[x.window.0].len,
        ]
    }

    /// `shaders/rows` says what each op keeps in `n` and `f`.
    pub fn row_op(&self, op: Light) -> RowOp {
        let (program, layout) = (&self.schedule.program, &self.schedule.layout);
        let (x, out) = match op {
            Light::Node(node) => (program.nodes[node].op.reads()[0], program.nodes[node].out),
            Light::Round { x, out, .. } => (x, out),
        };
        let own = if matches!(op, Light::Node(_)) && self.width(out) > 0 { out } else { x };
        let width = self.width(own);
        let of = |kind: Kind, n: &[usize], b: Option<Operand>, f: &[f32]| RowOp {
            kind: kind as u32,
            width: width as u32,
            a_width: self.width(x) as u32,
            b_width: b.map_or(0, |b| self.pitch(b)),
            result: self.refer(out),
            a: self.refer(x),
            b: b.map(|b| self.refer(b)).unwrap_or_default(),
            c: Ref::default(),
            n: std::array::from_fn(|index| n.get(index).map_or(0, |&n| n as u32)),
            f: std::array::from_fn(|index| f.get(index).copied().unwrap_or(0.0)),
        };
        let entries = |(function, f): (Function, [f32; 2]), b: Operand| {
            of(Kind::Entries, &[function as usize, self.width(b)], Some(b), &f)
        };
        let value = |value: Value| Some(value.into());
        let node = match op {
            Light::Node(node) => &program.nodes[node],
            Light::Round { group, .. } => {
                return of(Kind::Round, &[group, self.tasks.shapes[out.0].width], None, &[]);
            }
        };
        match node.op {
            Op::Copy(_, runs) => of(Kind::Copy, &[runs.offset, runs.len, runs.stride], None, &[]),
            Op::Pick(_) => of(Kind::Pick, &[0, width], None, &[]),
            Op::Join(a, b, parts) => of(Kind::Join, &[a, b].map(|it| self.width(it) / parts), value(b), &[]),
            Op::Score(_, Scoring::Softmax) => of(Kind::Softmax, &[], None, &[]),
            Op::Map(..) | Op::Score(..) => entries(Function::of(&node.op), x.into()),
            Op::Zip(_, b, _) => entries(Function::of(&node.op), b),
            Op::Dot(_, b, group) => of(Kind::Dots, &[group], value(b), &[]),
            Op::Norm(_, norm) => {
                let kind = match norm.kind {
                    NormKind::Rms => 0,
                    NormKind::L2 => 1,
                    NormKind::Layer => 2,
                };
                let weight = norm.weight.map(Operand::Param);
                of(
                    Kind::Norm,
                    &[kind, norm.group, weight.map_or(0, |it| self.width(it))],
                    weight,
                    &[norm.eps, norm.group as f32],
                )
            }
            Op::Rope(_, angles, rope) => {
                let n = [rope.head, rope.start, (rope.pairing == Pairing::Halves).into()];
                of(Kind::Rope, &n, value(angles), &[if rope.inverse { -1.0 } else { 1.0 }])
            }
            Op::Mix { weights, parts, base, .. } => {
                let (part, c) = (self.width(x) / parts, base.map(|it| self.refer(it)).unwrap_or_default());
                RowOp { c, ..of(Kind::Mix, &[parts, part, width / part], Some(weights), &[]) }
            }
            Op::Sinkhorn { rounds, eps, .. } => of(Kind::Sinkhorn, &[width.isqrt(), rounds], None, &[eps]),
            Op::BestGroups(_, it) => of(Kind::BestGroups, &[it.count, it.kept, it.judged_by], None, &[]),
            Op::TopK(..) => of(Kind::TopK, &[], None, &[]),
            Op::Weigh { ids, normalise, scale, .. } => {
                of(Kind::Weigh, &[normalise.into()], value(ids), &[scale])
            }
            Op::Store(_, log) => {
                let shift = program.logs[log.0].stride.ilog2() as usize;
                of(Kind::Store, &[layout.log(log), shift, layout.precision().log_bytes()], None, &[])
            }
            Op::Keep(x) => of(Kind::Keep, &[&[0, width, 0][..], &self.window(x)].concat(), None, &[]),
            Op::Conv { x, kernel, dilation } => {
                let n = [self.window(x), [self.width(kernel) / width, dilation]].concat();
                RowOp { c: self.refer(kernel), ..of(Kind::Conv, &n, None, &[]) }
            }
            Op::Pool { x, stride, pooling: Pooling::Mean } => {
                of(Kind::Pool, &[&self.window(x)[..], &[stride]].concat(), None, &[])
            }
            Op::Pool { x, stride, pooling: Pooling::Gated { gates, bias, .. } } => {
                let n = [&self.window(x)[..], &[stride], &self.window(gates)].concat();
                RowOp { c: self.refer(bias), ..of(Kind::Pool, &n, value(gates.value), &[]) }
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

    fn heavy(&self, node: usize) -> Vec<u8> {
        let node = &self.schedule.program.nodes[node];
        match node.op {
            Op::Attend(ref op) => bytemuck::bytes_of(&self.attention(op, node.out)).to_vec(),
            Op::Select(op) => bytemuck::bytes_of(&self.selection(op, node.out)).to_vec(),
            Op::DeltaRule(rule) => {
                let heads = self.width(rule.beta);
                let delta = params::Delta {
                    queries: self.refer(rule.queries),
                    keys: self.refer(rule.keys),
                    values: self.refer(rule.values),
                    decay: self.refer(rule.decay),
                    beta: self.refer(rule.beta),
                    result: self.refer(node.out),
                    cell: self.schedule.layout.cell(BlockId(0), rule.cell).start as u32,
                    heads: heads as u32,
                    key_heads: rule.key_heads as u32,
                    value_width: (self.width(rule.values) / heads) as u32,
                    cyclic: (rule.sharing == Sharing::Cyclic).into(),
                };
                bytemuck::bytes_of(&delta).to_vec()
            }
            _ => unreachable!("the task is attention, a selection or DeltaNet"),
        }
    }

    fn source(&self, source: Source) -> params::Source {
        let (logs, layout, none) =
            (&self.schedule.program.logs, &self.schedule.layout, params::Source::default());
        match source {
            Source::Window(recent) => {
                let ([offset, depth], value) =
                    (self.window(recent).map(|it| it as u32), self.refer(recent.value));
                let widths = [self.width(recent.value) as u32; 2];
                params::Source {
                    value,
                    widths,
                    offsets: [offset; 2],
                    reach: depth,
                    bytes: WORD as u32,
                    ..none
                }
            }
            Source::Log { keys, values, selection } => params::Source {
                ids: selection.map(|it| self.refer(it.ids)).unwrap_or_default(),
                id_count: selection.map_or(0, |it| self.width(it.ids) as u32),
                id_block: selection.map_or(1, |it| it.block as u32),
                widths: [keys, values].map(|log| logs[log.0].width as u32),
                offsets: [keys, values].map(|log| layout.log(log) as u32),
                reach: logs[keys.0].stride.ilog2(),
                bytes: layout.precision().log_bytes() as u32,
                ..none
            },
        }
    }

    pub fn attention(&self, op: &Attend, out: Value) -> params::Attention {
        params::Attention {
            sources: [0, 1].map(|index| op.sources.get(index).map(|&it| self.source(it)).unwrap_or_default()),
            source_count: op.sources.len() as u32,
            queries: self.refer(op.queries),
            result: self.refer(out),
            sinks: op.sinks.map(|it| self.refer(it)).unwrap_or_default(),
            heads: op.heads as u32,
            kv_heads: op.kv_heads as u32,
            key_width: (self.width(op.queries) / op.heads) as u32,
            value_width: op.value_width as u32,
            scale: op.scale,
        }
    }

    pub fn selection(&self, op: Select, out: Value) -> params::Selection {
        let (log, layout) = (self.schedule.program.logs[op.keys.0], &self.schedule.layout);
        params::Selection {
            queries: self.refer(op.queries),
            weights: self.refer(op.weights),
            weights_width: self.pitch(op.weights),
            result: self.refer(out),
            heads: (self.width(op.queries) / log.width) as u32,
            width: log.width as u32,
            offset: layout.log(op.keys) as u32,
            shift: log.stride.ilog2(),
            bytes: layout.precision().log_bytes() as u32,
            count: op.count as u32,
        }
    }
}
