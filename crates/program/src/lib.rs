//! Internal to Forebay: a model as a flat list of ops.
//!
//! A [`Program`] is built once from a checkpoint's headers. Every value is `[rows, width]` and
//! only the row count varies, so prefill, decode and mixed batches run the same list.

mod builder;
mod input;
mod op;
mod part;
mod scratch;

pub use builder::{Builder, ShapeError};
use forebay_format::Matrix;
pub use input::{Input, Integers, NgramHash, Table};
pub use op::*;
pub use part::Part;
pub use scratch::{Place, Scratch};

/// Positions in a page of state. Every log's stride divides it.
pub const PAGE: usize = 256;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub usize);
    )*};
}

ids! {
    /// An index into [`Program::values`].
    Value,
    /// An index into [`Program::weights`].
    WeightId,
    /// An index into [`Program::params`].
    ParamId,
    /// An index into [`Program::banks`].
    BankId,
    /// An index into [`Program::logs`].
    LogId,
    /// An index into [`Program::windows`].
    WindowId,
    /// An index into [`Program::cells`].
    CellId,
}

/// Which rows of a step a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// One for each token.
    Tokens,
    /// One for each token whose logits are wanted.
    Outputs,
}

/// The shape of a value. Entries are 4 bytes: f32, or u32 where an op says that they are ids.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Which rows it has.
    pub rows: Rows,
    /// Entries in a row.
    pub width: usize,
}

/// A small vector of f32, such as a norm's weights, that is the same for every row.
#[derive(Clone, Debug)]
pub enum Param {
    /// Known from the configuration.
    Constant(Vec<f32>),
    /// All values of a tensor in storage order, transformed when it is loaded.
    Stored(Matrix, Transform),
}

/// What loading does to a stored [`Param`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transform {
    /// Nothing.
    None,
    /// `1 + x`.
    AddOne,
    /// `-exp(x)`.
    NegExp,
    /// Value `i` is repeated `counts[i]` times.
    Repeat(Vec<usize>),
}

impl Param {
    /// The number of values once loaded.
    pub fn width(&self) -> usize {
        match self {
            Self::Constant(values) => values.len(),
            Self::Stored(_, Transform::Repeat(counts)) => counts.iter().sum(),
            Self::Stored(matrix, _) => matrix.rows * matrix.cols,
        }
    }
}

impl Transform {
    /// Turns stored values into loaded ones.
    pub fn apply(&self, values: Vec<f32>) -> Vec<f32> {
        let values = values.into_iter();
        match self {
            Self::None => values.collect(),
            Self::AddOne => values.map(|x| 1.0 + x).collect(),
            Self::NegExp => values.map(|x| -f64::from(x).exp() as f32).collect(),
            Self::Repeat(counts) => {
                values.zip(counts).flat_map(|(x, &n)| std::iter::repeat_n(x, n)).collect()
            }
        }
    }
}

/// One routed expert: `down(swiglu(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Expert {
    /// `[inner, width]`.
    pub gate: Matrix,
    /// `[inner, width]`.
    pub up: Matrix,
    /// `[width, inner]`.
    pub down: Matrix,
}

impl Expert {
    /// Gate, up and down.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// The size as stored.
    pub fn bytes(&self) -> usize {
        self.matrices().map(Matrix::bytes).iter().sum()
    }
}

/// The routed experts of one layer. They have the same shapes, and may differ in format.
#[derive(Clone, Debug)]
pub struct Bank {
    /// By id.
    pub experts: Vec<Expert>,
    /// How many a token uses.
    pub used: usize,
}

/// State that grows: an entry for every `stride` positions, in pages. `fast` stores it as f16.
#[derive(Clone, Copy, Debug)]
pub struct Log {
    /// Values in an entry.
    pub width: usize,
    /// Entry `e` is written at position `(e + 1) * stride - 1`.
    pub stride: usize,
}

/// State that holds a value's rows for the latest `len` positions, in f32.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// Values in a row.
    pub width: usize,
    /// Rows kept. Position `p` is row `p % len`.
    pub len: usize,
}

/// An op and the value that it makes. Ops that only write state make a value of width 0.
#[derive(Clone, Debug)]
pub struct Node {
    /// What to compute.
    pub op: Op,
    /// Where the result goes.
    pub out: Value,
}

/// A whole model. Only [`Builder`] makes one, and it checks every width that kernels rely on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Program {
    /// The architecture's `model_type`.
    pub architecture: String,
    /// The longest sequence that the model was made for.
    pub max_context: usize,
    /// Token ids are below this, and it is the width of the logits.
    pub vocab: usize,
    /// Values that the host prepares before a step.
    pub inputs: Vec<(Value, Input)>,
    /// The ops, in order.
    pub nodes: Vec<Node>,
    /// The index of each layer's first node.
    pub layers: Vec<usize>,
    /// The result, with [`Rows::Outputs`].
    pub logits: Value,
    /// The shape of each value.
    pub values: Vec<Shape>,
    /// Matrices that every token uses. They stay in memory, packed as stored.
    pub weights: Vec<Matrix>,
    /// Small vectors.
    pub params: Vec<Param>,
    /// Routed experts, in the order of use.
    pub banks: Vec<Bank>,
    /// State that grows with the sequence.
    pub logs: Vec<Log>,
    /// State over recent positions.
    pub windows: Vec<Window>,
    /// State that ops update in place: the number of f32 in each. It starts as zeros.
    pub cells: Vec<usize>,
}

impl Program {
    /// The entries in a row of `value`.
    pub fn width(&self, value: Value) -> usize {
        self.values[value.0].width
    }

    /// The routed experts of all banks.
    pub fn experts(&self) -> usize {
        self.banks.iter().map(|bank| bank.experts.len()).sum()
    }

    /// The size of the params, once loaded.
    pub fn param_bytes(&self) -> usize {
        self.params.iter().map(|param| param.width() * size_of::<f32>()).sum()
    }

    /// The size of the weights that every token uses, as stored.
    pub fn weight_bytes(&self) -> usize {
        self.weights.iter().map(Matrix::bytes).sum()
    }
}
