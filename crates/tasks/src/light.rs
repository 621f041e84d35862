//! Light ops, and which of them can share a launch.
//!
//! A block takes one row, or a slice of its columns, through all ops of a launch. So an op may use the results
//! of another in its launch only where that same block wrote them.

use forebay_program::{Op, Operand, Program, Rows, Value};

use crate::{CHUNK, MOST_OPS};

/// A row wider than this is worth a launch of its own to keep it in slices.
const WIDEST_WHOLE: usize = 8 << 10;

/// An op that works within a row.
#[derive(Clone, Copy)]
pub enum Light {
    /// One of the program's.
    Node(usize),
    /// Rounds each `group` entries of `x` into records.
    Round {
        /// The activations.
        x: Value,
        /// The columns of the matrix that takes them.
        group: usize,
        /// The records.
        out: Value,
    },
}

/// What fusing needs to know of an op.
pub(crate) struct Manner {
    rows: Rows,
    /// The columns that it goes through.
    pub width: usize,
    /// If it can be cut into slices, they are multiples of this.
    grain: Option<usize>,
    /// The inputs of which a slice reads only its own columns.
    in_step: Vec<Value>,
    /// Whether it reads other rows, or writes what they read.
    crosses_rows: bool,
    /// Whether the ops before it have urgent readers, which it would keep waiting.
    slow: bool,
    /// In a graph, its result if later ops may go on from it. It then joins only the op whose result it goes on
    /// from, and else starts a branch that runs beside the others.
    link: Option<Value>,
    /// Whether its own readers are urgent, or it is slow.
    last: bool,
}

impl Light {
    /// `alone` says that each row is a sequence of its own.
    pub(crate) fn manner(self, program: &Program, alone: bool) -> Manner {
        let plain = |of: Value, grain, in_step: &[Value]| Manner {
            rows: program.values[of.0].rows,
            width: program.width(of),
            grain,
            in_step: in_step.to_vec(),
            crosses_rows: false,
            slow: false,
            link: matches!(self, Self::Node(node) if alone && program.nodes[node].out == of).then_some(of),
            last: false,
        };
        let node = match self {
            Self::Round { x, group, .. } => {
                return plain(x, group.is_multiple_of(CHUNK).then_some(CHUNK), &[x]);
            }
            Self::Node(node) => &program.nodes[node],
        };
        let (out, any) = (node.out, Some(1));
        let historic = |of, in_step: &[Value]| Manner { crosses_rows: !alone, ..plain(of, any, in_step) };
        match node.op {
            Op::Copy(..) | Op::Join(..) => plain(out, any, &[]),
            Op::Pick(_) => Manner { crosses_rows: true, ..plain(out, any, &[]) },
            Op::Zip(a, Operand::Value(b), _) => plain(out, any, &[a, b]),
            Op::Map(x, _) | Op::Zip(x, ..) => plain(out, any, &[x]),
            Op::Norm(x, norm) => plain(out, Some(norm.group), &[x]),
            Op::Rope(x, angles, rope) if x != angles => plain(out, Some(rope.head), &[x]),
            Op::Mix { x, weights, base: Some(base), .. }
                if base != x && !matches!(weights, Operand::Value(weights) if weights == base) =>
            {
                plain(out, any, &[base])
            }
            Op::Mix { .. } => plain(out, any, &[]),
            Op::Store(x, _) => plain(x, any, &[x]),
            Op::Keep(x) => historic(x.value, &[x.value]),
            Op::Conv { x, .. } => historic(out, &[x.value]),
            Op::Pool { .. } => historic(out, &[]),
            Op::Sinkhorn { .. } => Manner { slow: true, last: true, ..plain(out, None, &[]) },
            Op::TopK(..) => Manner { last: true, ..plain(out, None, &[]) },
            _ => plain(out, None, &[]),
        }
    }
}

/// The ops of one launch.
pub struct Fused {
    /// In order.
    pub ops: Vec<Light>,
    /// The rows that they all have.
    pub rows: Rows,
    /// The widest op's columns.
    pub width: usize,
    /// If rows can be cut into slices, they are multiples of this.
    pub grain: Option<usize>,
    closed: bool,
    link: Option<Value>,
}

/// The least one.
pub fn common_multiple(a: usize, b: usize) -> usize {
    (1..=b).map(|times| a * times).find(|multiple| multiple.is_multiple_of(b)).unwrap_or(a * b)
}

impl Fused {
    pub(crate) fn new(op: Light, manner: &Manner) -> Self {
        let grain = manner.grain.map(|grain| common_multiple(grain, 4));
        Self {
            ops: vec![op],
            rows: manner.rows,
            width: manner.width,
            grain,
            closed: manner.last,
            link: manner.link,
        }
    }

    /// Appends an op if that is sound and likely to pay. `shared` lists its inputs that this launch makes.
    pub(crate) fn admit(&mut self, op: Light, manner: &Manner, shared: &[Value]) -> bool {
        let aligned = manner.width == self.width && shared.iter().all(|value| manner.in_step.contains(value));
        let grain = self.grain.zip(manner.grain).filter(|_| aligned).map(|(a, b)| common_multiple(a, b));
        let width = self.width.max(manner.width);
        let refused = self.closed || self.ops.len() == MOST_OPS || manner.rows != self.rows;
        let branches = manner.link.is_some() && self.link.is_some_and(|link| !shared.contains(&link));
        // In a graph, a launch of its own is quicker than a block that goes through a wider row.
        let widens = manner.link.is_some() && manner.width > self.width;
        if refused
            || branches
            || widens
            || manner.crosses_rows
            || manner.slow
            || grain.unwrap_or(width) > WIDEST_WHOLE
        {
            return false;
        }
        self.ops.push(op);
        self.link = manner.link.or(self.link);
        (self.width, self.grain, self.closed) = (width, grain, manner.last);
        true
    }
}
