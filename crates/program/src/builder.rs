//! Builds a program and checks its shapes.

mod inputs;
mod routing;
mod rowwise;
mod state;

use std::collections::HashMap;
use std::fmt::{Arguments, Display};

use forebay_format::{Extent, Format, Matrix};

use crate::{BankId, Node, Op, Operand, Param, Program, Rows, Shape, Value, WeightId};

/// The most entries in a row or a parameter. The product of two widths cannot overflow.
const MAX_WIDTH: usize = 1 << 24;

/// Shapes that disagree. The message names the layer, any tensor involved, and the figures.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", layer.map(|layer| format!("in layer {layer}, ")).unwrap_or_default())]
pub struct ShapeError {
    layer: Option<usize>,
    problem: String,
}

type Result<T> = std::result::Result<T, ShapeError>;

macro_rules! ensure {
    ($builder:expr, $holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($builder.error(format_args!($($message)+)));
        }
    };
}
use ensure;

/// What a value's entries mean.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Numbers,
    /// Ids of experts.
    Choices {
        among: usize,
    },
    /// Ids of the entries of a log.
    Entries {
        stride: usize,
    },
    /// The result of an op that only has an effect.
    Nothing,
}

/// Builds a program op by op. It infers each result's shape and refuses what a kernel could not run.
///
/// Values and other ids belong to the builder that returned them.
pub struct Builder {
    program: Program,
    /// For each value.
    kinds: Vec<Kind>,
    weights: HashMap<(Extent, Option<Extent>, Format, usize), WeightId>,
    /// For each window, its value until the window has been kept.
    unkept: Vec<Option<Value>>,
    requested: Option<(Value, BankId)>,
    banks_used: usize,
    /// Whether the layers have ended.
    picked: bool,
}

impl Builder {
    /// Starts an empty program.
    pub fn new(architecture: &str, vocab: usize, max_context: usize) -> Self {
        let program = Program {
            architecture: architecture.to_owned(),
            max_context,
            vocab,
            inputs: Vec::new(),
            nodes: Vec::new(),
            layers: Vec::new(),
            logits: Value(0),
            values: Vec::new(),
            weights: Vec::new(),
            params: Vec::new(),
            banks: Vec::new(),
            logs: Vec::new(),
            windows: Vec::new(),
            cells: Vec::new(),
        };
        Self {
            program,
            kinds: Vec::new(),
            weights: HashMap::new(),
            unkept: Vec::new(),
            requested: None,
            banks_used: 0,
            picked: false,
        }
    }

    /// The next op begins a layer. A program may be cut there, so no request or window may be open.
    pub fn layer(&mut self) -> Result<()> {
        self.settled()?;
        self.program.layers.push(self.program.nodes.len());
        Ok(())
    }

    /// The entries in a row of `value`.
    pub fn width(&self, value: Value) -> usize {
        self.program.width(value)
    }

    /// Ends the program with its result.
    pub fn finish(mut self, logits: Value) -> Result<Program> {
        self.settled()?;
        let (used, banks) = (self.banks_used, self.program.banks.len());
        ensure!(self, used == banks, "only {used} of {banks} banks of experts are used");
        ensure!(self, self.program.max_context > 0, "the longest context is 0, but at least 1 is needed");
        self.sized(logits, Rows::Outputs, self.program.vocab, "a row of logits")?;
        self.program.logits = logits;
        Ok(self.program)
    }

    fn error(&self, problem: Arguments) -> ShapeError {
        let layer = self.program.layers.len().checked_sub(1).filter(|_| !self.picked);
        ShapeError { layer, problem: problem.to_string() }
    }

    fn value(&mut self, rows: Rows, width: usize, kind: Kind) -> Result<Value> {
        self.bounded(width)?;
        Ok(self.declare(Shape { rows, width }, kind))
    }

    fn declare(&mut self, shape: Shape, kind: Kind) -> Value {
        self.program.values.push(shape);
        self.kinds.push(kind);
        Value(self.kinds.len() - 1)
    }

    fn node(&mut self, op: Op, rows: Rows, width: usize, kind: Kind) -> Result<Value> {
        let out = self.value(rows, width, kind)?;
        self.program.nodes.push(Node { op, out });
        Ok(out)
    }

    fn emit(&mut self, op: Op, rows: Rows, width: usize) -> Result<Value> {
        self.node(op, rows, width, Kind::Numbers)
    }

    fn effect(&mut self, op: Op) {
        let out = self.declare(Shape { rows: Rows::Tokens, width: 0 }, Kind::Nothing);
        self.program.nodes.push(Node { op, out });
    }

    fn answered(&self) -> Result<()> {
        ensure!(self, self.requested.is_none(), "a request is not followed by its experts");
        Ok(())
    }

    fn settled(&self) -> Result<()> {
        ensure!(self, self.unkept.iter().all(Option::is_none), "a window is never moved on");
        self.answered()
    }

    /// The shape of a value that must hold numbers.
    fn shape(&self, x: Value) -> Result<Shape> {
        ensure!(self, self.kinds[x.0] == Kind::Numbers, "an op needs numbers, but is given ids");
        Ok(self.program.values[x.0])
    }

    /// The width of numbers that must be there for these rows.
    fn operand(&self, x: Operand, rows: Rows) -> Result<usize> {
        match x {
            Operand::Param(param) => Ok(self.program.params[param.0].width()),
            Operand::Value(value) => {
                let Shape { rows: found, width } = self.shape(value)?;
                ensure!(self, found == rows, "an op needs rows for {rows:?}, but is given {found:?}");
                Ok(width)
            }
        }
    }

    /// The width of numbers that must be there for every token.
    fn tokens(&self, x: Value) -> Result<usize> {
        self.operand(x.into(), Rows::Tokens)
    }

    fn sized(&self, x: impl Into<Operand>, rows: Rows, needed: usize, role: &str) -> Result<()> {
        let x = x.into();
        let (name, width) = (self.describe(x, role), self.operand(x, rows)?);
        ensure!(self, width == needed, "{name} has {width} values, but {needed} are needed");
        Ok(())
    }

    /// An operand's tensor if it has one, or else its role.
    fn describe(&self, x: Operand, role: &str) -> String {
        match x {
            Operand::Param(id) if let Param::Stored(matrix, _) = &self.program.params[id.0] => {
                format!("`{}`", matrix.name)
            }
            _ => role.to_owned(),
        }
    }

    /// The size of each of `count` equal parts. `width` is positive.
    fn split(&self, what: impl Display, width: usize, count: usize, parts: &str) -> Result<usize> {
        let even = width.is_multiple_of(count);
        ensure!(self, even, "{what} has {width} values, which do not split into {count} {parts}");
        Ok(width / count)
    }

    /// The number of groups of `group` entries. `width` is positive.
    fn groups(&self, what: &str, width: usize, group: usize) -> Result<usize> {
        ensure!(self, width.is_multiple_of(group), "{what} has {width} values, no multiple of {group}");
        Ok(width / group)
    }

    fn bounded(&self, width: usize) -> Result<()> {
        let fits = (1..=MAX_WIDTH).contains(&width);
        ensure!(self, fits, "a row would have {width} values, but must have 1 to {MAX_WIDTH}");
        Ok(())
    }

    fn limit(&self, limit: f32) -> Result<()> {
        ensure!(self, limit > 0.0, "SwiGLU's limit is {limit}, but must be above 0");
        Ok(())
    }

    fn numbers(&self, matrix: &Matrix) -> Result<()> {
        self.typed(matrix, false)
    }

    fn integers(&self, matrix: &Matrix) -> Result<()> {
        self.typed(matrix, true)
    }

    fn typed(&self, matrix: &Matrix, integers: bool) -> Result<()> {
        let Matrix { ref name, format, rows, cols, .. } = *matrix;
        let needed = if integers { "integers" } else { "real numbers" };
        let fits = matches!(format, Format::I32 | Format::I64) == integers;
        ensure!(self, fits, "`{name}` is {format}, but must hold {needed}");
        ensure!(self, rows > 0 && cols > 0, "`{name}` is empty: {rows} rows of {cols}");
        Ok(())
    }
}
