//! The ops. The scalar reference in `forebay-device` fixes the order of every sum in them.

use std::ops::Range;

use crate::{BankId, CellId, LogId, ParamId, Value, WeightId, WindowId};

/// A value, or a vector that is the same for every row.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    /// Differs by row.
    Value(Value),
    /// The same for every row.
    Param(ParamId),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<ParamId> for Operand {
    fn from(param: ParamId) -> Self {
        Self::Param(param)
    }
}

/// A function of one entry.
#[derive(Clone, Copy, Debug)]
pub enum Unary {
    /// `x * factor`.
    Scale(f32),
    /// `sigmoid(x) * scale + bias`.
    Sigmoid {
        /// The factor.
        scale: f32,
        /// The addend.
        bias: f32,
    },
    /// `x * sigmoid(x)`.
    Silu,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// `exp(x)`.
    Exp,
    /// `sign(x) * sqrt(max(|x|, floor))`.
    SignedSqrt {
        /// The least magnitude under the root.
        floor: f32,
    },
}

/// A function of two entries.
#[derive(Clone, Copy, Debug)]
pub enum Binary {
    /// `a + b * factor`.
    AddScaled(f32),
    /// `a * b`.
    Mul,
    /// `silu(min(a, limit)) * clamp(b, -limit, limit)`. The limit may be infinite.
    SwiGlu {
        /// The bound.
        limit: f32,
    },
}

/// `count` runs of `len` entries: run `i` starts at `offset + i * stride`. A stride of 0 repeats.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    /// The start of the first.
    pub offset: usize,
    /// Entries in each.
    pub len: usize,
    /// From one start to the next.
    pub stride: usize,
    /// How many.
    pub count: usize,
}

impl Runs {
    /// The entries of one run.
    pub fn run(self, index: usize) -> Range<usize> {
        let start = self.offset + index * self.stride;
        start..start + self.len
    }
}

/// What a matrix product may do to its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// `fast` may round it.
    Allowed,
    /// It stays f32 in every precision: for routers, hyper-connections and compressors.
    Never,
}

/// What a norm divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `sqrt(mean(x^2) + eps)`.
    Rms,
    /// `sqrt(sum(x^2) + eps)`.
    L2,
    /// As [`NormKind::Rms`], after the mean has been subtracted.
    Layer,
}

/// Normalises each group of a row, then multiplies by a weight.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// The divisor.
    pub kind: NormKind,
    /// Entries in a group.
    pub group: usize,
    /// Added under the root.
    pub eps: f32,
    /// As wide as a group or as the row.
    pub weight: Option<ParamId>,
}

/// Which entries a rotation pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` with `2i + 1`.
    Adjacent,
    /// `i` with `i + span / 2`.
    Halves,
}

/// Rotates a span of each head. The span is as wide as the angles' value.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// Entries in a head.
    pub head: usize,
    /// Where the span starts in a head.
    pub start: usize,
    /// Which entries turn together.
    pub pairing: Pairing,
    /// Turn backwards.
    pub inverse: bool,
}

/// A value together with its rows from earlier steps.
///
/// Ops read the window and then the step's own rows; an [`Op::Keep`] updates the window afterwards.
#[derive(Clone, Copy, Debug)]
pub struct Recent {
    /// The rows of this step.
    pub value: Value,
    /// The rows before them.
    pub window: WindowId,
}

/// How [`Op::Pool`] reduces a group of positions.
#[derive(Clone, Copy, Debug)]
pub enum Pooling {
    /// The mean.
    Mean,
    /// A sum weighted by a softmax over positions, for each channel, of `gates + bias`.
    Gated {
        /// As wide as the pooled value.
        gates: Recent,
        /// `[stride, width]`, indexed by position modulo the stride.
        bias: ParamId,
        /// Pool the first half of the channels of the previous group, if there is one, with the
        /// second half of this group's. The result is half as wide.
        overlap: bool,
    },
}

/// Keys and values that a query attends to.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The latest positions, as many as the window holds, the query's own included. Keys are also
    /// values.
    Window(Recent),
    /// The entries that are written at or before the query's position.
    Log {
        /// `[kv_heads, key_width]` in each entry.
        keys: LogId,
        /// `[kv_heads, value_width]` in each entry. It may be the same log: a head's value is then
        /// the start of its key.
        values: LogId,
        /// See only some of them.
        selection: Option<Selection>,
    },
}

/// Entries chosen by an [`Op::Select`].
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// The ids.
    pub ids: Value,
    /// Id `i` stands for entries `i * block..(i + 1) * block`. Entries after the last whole block
    /// are always seen.
    pub block: usize,
}

/// Softmax attention over one or two sources together.
#[derive(Clone, Debug)]
pub struct Attend {
    /// `[heads, key_width]`.
    pub queries: Value,
    /// Query heads.
    pub heads: usize,
    /// Query head `h` uses key head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Entries in a head of the result.
    pub value_width: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// For each head, an unscaled score that adds only to the denominator.
    pub sinks: Option<ParamId>,
    /// In the order in which they are summed.
    pub sources: Vec<Source>,
}

/// Ids: the `count` visible entries with the highest `sum(weight[h] * relu(query[h] . key))`.
///
/// Ties go to the lowest id. The ids ascend, and [`NO_ID`] pads them if too few are visible.
#[derive(Clone, Copy, Debug)]
pub struct Select {
    /// `[heads, key width]`.
    pub queries: Value,
    /// `[heads]`.
    pub weights: Operand,
    /// One key in each entry.
    pub keys: LogId,
    /// How many to choose.
    pub count: usize,
}

/// Pads the result of an [`Op::Select`].
pub const NO_ID: u32 = u32::MAX;

/// Which key head a value head uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Head `h` uses `h / (heads / key_heads)`.
    Neighbours,
    /// Head `h` uses `h % key_heads`.
    Cyclic,
}

/// Gated DeltaNet. For each value head, with `S` its `[key_width, value_width]` part of the cell:
/// `S *= decay; S += k (v - S'k)' beta`, and the result is `S'q`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// `[key_heads, key_width]`.
    pub queries: Value,
    /// `[key_heads, key_width]`.
    pub keys: Value,
    /// `[heads, value_width]`.
    pub values: Value,
    /// `[heads]`: factors, not logarithms.
    pub decay: Value,
    /// `[heads]`.
    pub beta: Value,
    /// A divisor of the number of heads.
    pub key_heads: usize,
    /// How they are shared.
    pub sharing: Sharing,
    /// The matrices.
    pub cell: CellId,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    /// `sqrt(softplus(x))`.
    SqrtSoftplus,
    /// `sigmoid(x)`.
    Sigmoid,
}

/// Equal groups of neighbouring scores, of which only the best take part in a choice.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    /// How many there are: at most [`Groups::MOST`].
    pub count: usize,
    /// How many are kept. Ties go to the lowest.
    pub kept: usize,
    /// A group is judged by the sum of this many of its largest scores: 1 or 2.
    pub judged_by: usize,
}

impl Groups {
    /// The most groups in a row.
    pub const MOST: usize = 256;
}

/// One step of a program.
#[derive(Clone, Debug)]
pub enum Op {
    /// Runs of a row, side by side.
    Copy(Value, Runs),
    /// Both rows are cut into this many parts. Each part of the first is followed by the second's.
    Join(Value, Value, usize),
    /// The rows whose logits are wanted.
    Pick(Value),
    /// A function of each entry.
    Map(Value, Unary),
    /// A function of each pair of entries. A narrower second operand repeats.
    Zip(Value, Operand, Binary),
    /// The dot product of each group of this many entries.
    Dot(Value, Value, usize),
    /// `weight * x`.
    MatMul {
        /// The input.
        x: Value,
        /// The matrix.
        weight: WeightId,
        /// Run `g` of the matrix's rows turns part `g` of the input into part `g` of the result.
        /// Runs do not overlap. A plain product has one run of all rows.
        rows: Runs,
        /// Whether the input may be rounded.
        rounding: Rounding,
    },
    /// `x * weight`, in f32: `out[c] = sum(x[r] * weight[r][c])` over the rows `r` of a run.
    Transposed {
        /// The input.
        x: Value,
        /// The matrix.
        weight: WeightId,
        /// As in [`Op::MatMul`].
        rows: Runs,
    },
    /// See [`Norm`].
    Norm(Value, Norm),
    /// Rotates the first value by the second, which holds cosines and then sines.
    Rope(Value, Value, Rope),
    /// Part `j` of the result is `base[j] + sum(weights[i][j] * x[i])` over the parts `i` of `x`.
    Mix {
        /// `[parts, width]`.
        x: Value,
        /// `[parts, parts of the result]`.
        weights: Operand,
        /// The number of parts in `x`.
        parts: usize,
        /// As wide as the result. Zeros if absent.
        base: Option<Value>,
    },
    /// On a square matrix: a softmax along each row, plus `eps`; then `rounds` divisions by column
    /// sums, with one by row sums between each two. Every divisor has `eps` added.
    Sinkhorn {
        /// The logits, row by row.
        x: Value,
        /// Divisions by column sums.
        rounds: usize,
        /// Keeps divisors positive.
        eps: f32,
    },
    /// Appends to a log the rows whose position ends one of its strides.
    Store(Value, LogId),
    /// Moves a window past this step's rows.
    Keep(Recent),
    /// For a position that ends a group of `stride`, the group pooled. Zeros for the others.
    Pool {
        /// What is pooled.
        x: Recent,
        /// Positions in a group.
        stride: usize,
        /// How.
        pooling: Pooling,
    },
    /// See [`Select`].
    Select(Select),
    /// See [`Attend`].
    Attend(Attend),
    /// A causal depthwise convolution, with zeros before the start.
    Conv {
        /// The input.
        x: Recent,
        /// `[width, taps]`. The last tap meets the current position.
        kernel: ParamId,
        /// Positions between taps.
        dilation: usize,
    },
    /// See [`DeltaRule`].
    DeltaRule(DeltaRule),
    /// A router's scores.
    Score(Value, Scoring),
    /// The scores, with minus infinity in all groups but the best.
    BestGroups(Value, Groups),
    /// Ids: the indices of the largest entries, largest first. Ties go to the lowest index.
    TopK(Value, usize),
    /// The scores of the chosen experts.
    Weigh {
        /// For all experts.
        scores: Value,
        /// Ids.
        ids: Value,
        /// Divide by their sum.
        normalise: bool,
        /// Then multiply by this.
        scale: f32,
    },
    /// Shows the host which experts the next [`Op::Experts`] needs. The ops between the two, such
    /// as a shared expert, run while the misses load.
    Request(Value, BankId),
    /// `[used, width]`: each chosen expert applied to the row, in the order of the ids.
    Experts {
        /// The input.
        x: Value,
        /// Ids. One may appear twice.
        ids: Value,
        /// The experts.
        bank: BankId,
        /// Of their [`Binary::SwiGlu`].
        limit: f32,
    },
}

impl Operand {
    fn value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            Self::Param(_) => None,
        }
    }
}

impl Op {
    /// The values that it reads.
    pub fn reads(&self) -> Vec<Value> {
        let and = |x: Value, more: &[Option<Value>]| {
            std::iter::once(x).chain(more.iter().flatten().copied()).collect()
        };
        match *self {
            Self::Copy(x, _)
            | Self::Pick(x)
            | Self::Map(x, _)
            | Self::MatMul { x, .. }
            | Self::Transposed { x, .. }
            | Self::Norm(x, _)
            | Self::Sinkhorn { x, .. }
            | Self::Store(x, _)
            | Self::Score(x, _)
            | Self::BestGroups(x, _)
            | Self::TopK(x, _)
            | Self::Request(x, _) => vec![x],
            Self::Keep(x) | Self::Conv { x, .. } | Self::Pool { x, pooling: Pooling::Mean, .. } => {
                vec![x.value]
            }
            Self::Pool { x, pooling: Pooling::Gated { gates, .. }, .. } => vec![x.value, gates.value],
            Self::Dot(x, y, _)
            | Self::Join(x, y, _)
            | Self::Rope(x, y, _)
            | Self::Weigh { scores: x, ids: y, .. }
            | Self::Experts { x, ids: y, .. } => vec![x, y],
            Self::Zip(x, y, _) | Self::Select(Select { queries: x, weights: y, .. }) => and(x, &[y.value()]),
            Self::Mix { x, weights, base, .. } => and(x, &[weights.value(), base]),
            Self::DeltaRule(rule) => vec![rule.queries, rule.keys, rule.values, rule.decay, rule.beta],
            Self::Attend(ref attend) => {
                let sources = attend.sources.iter().map(|source| match source {
                    Source::Window(recent) => Some(recent.value),
                    Source::Log { selection, .. } => selection.map(|selection| selection.ids),
                });
                and(attend.queries, &sources.collect::<Vec<_>>())
            }
        }
    }
}
