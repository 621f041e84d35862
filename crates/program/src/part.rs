//! Some neighbouring nodes of a program, as a program of their own.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::{
    BankId, CellId, Input, LogId, Node, Op, Operand, ParamId, Pooling, Program, Recent, Rows, Shape, Source,
    Value, WeightId, WindowId,
};

/// See [`Program::part`].
#[derive(Debug)]
pub struct Part {
    /// The nodes, with only the inputs, weights, banks and state that they use.
    pub program: Program,
    /// What each of its logs is in the whole.
    pub logs: Vec<LogId>,
    /// The same for its windows.
    pub windows: Vec<WindowId>,
    /// The same for its cells.
    pub cells: Vec<CellId>,
}

/// New numbers for the ids of one kind, in the order in which they are met.
#[derive(Default)]
struct Numbers {
    new: HashMap<usize, usize>,
    old: Vec<usize>,
}

impl Numbers {
    fn change(&mut self, id: &mut usize) {
        *id = *self.new.entry(*id).or_insert_with(|| {
            self.old.push(*id);
            self.old.len() - 1
        });
    }

    fn pick<T: Clone>(&self, all: &[T]) -> Vec<T> {
        self.old.iter().map(|&id| all[id].clone()).collect()
    }
}

#[derive(Default)]
struct Renumbering {
    values: Numbers,
    weights: Numbers,
    params: Numbers,
    banks: Numbers,
    logs: Numbers,
    windows: Numbers,
    cells: Numbers,
}

trait Holds {
    fn renumber(&mut self, all: &mut Renumbering);
}

macro_rules! kinds {
    ($($id:ty => $numbers:ident),*) => {$(
        impl Holds for $id {
            fn renumber(&mut self, all: &mut Renumbering) {
                all.$numbers.change(&mut self.0);
            }
        }
    )*};
}

kinds! {
    Value => values, WeightId => weights, ParamId => params, BankId => banks, LogId => logs,
    WindowId => windows, CellId => cells
}

impl<T: Holds> Holds for Option<T> {
    fn renumber(&mut self, all: &mut Renumbering) {
        self.iter_mut().for_each(|id| id.renumber(all));
    }
}

impl Holds for Operand {
    fn renumber(&mut self, all: &mut Renumbering) {
        match self {
            Self::Value(value) => value.renumber(all),
            Self::Param(param) => param.renumber(all),
        }
    }
}

impl Holds for Recent {
    fn renumber(&mut self, all: &mut Renumbering) {
        self.value.renumber(all);
        self.window.renumber(all);
    }
}

impl Holds for Op {
    fn renumber(&mut self, all: &mut Renumbering) {
        macro_rules! each {
            ($($id:expr),*) => {{ $($id.renumber(all);)* }};
        }
        match self {
            Self::Copy(x, _)
            | Self::Pick(x)
            | Self::Map(x, _)
            | Self::Sinkhorn { x, .. }
            | Self::Score(x, _)
            | Self::BestGroups(x, _)
            | Self::TopK(x, _) => each!(x),
            Self::Join(x, y, _)
            | Self::Dot(x, y, _)
            | Self::Rope(x, y, _)
            | Self::Weigh { scores: x, ids: y, .. } => each!(x, y),
            Self::Zip(x, y, _) => each!(x, y),
            Self::MatMul { x, weight, .. } | Self::Transposed { x, weight, .. } => each!(x, weight),
            Self::Norm(x, norm) => each!(x, norm.weight),
            Self::Mix { x, weights, base, .. } => each!(x, weights, base),
            Self::Store(x, log) => each!(x, log),
            Self::Keep(x) | Self::Pool { x, pooling: Pooling::Mean, .. } => each!(x),
            Self::Pool { x, pooling: Pooling::Gated { gates, bias, .. }, .. } => each!(x, gates, bias),
            Self::Select(op) => each!(op.queries, op.weights, op.keys),
            Self::Attend(op) => {
                each!(op.queries, op.sinks);
                for source in &mut op.sources {
                    match source {
                        Source::Window(recent) => each!(recent),
                        Source::Log { keys, values, selection } => {
                            each!(keys, values);
                            selection.iter_mut().for_each(|selection| each!(selection.ids));
                        }
                    }
                }
            }
            Self::Conv { x, kernel, .. } => each!(x, kernel),
            Self::DeltaRule(op) => each!(op.queries, op.keys, op.values, op.decay, op.beta, op.cell),
            Self::Request(ids, bank) => each!(ids, bank),
            Self::Experts { x, ids, bank, .. } => each!(x, ids, bank),
        }
    }
}

impl Program {
    /// The nodes of some layers. Those before the first layer and after the last belong to them.
    pub fn nodes_of(&self, layers: Range<usize>) -> Range<usize> {
        let start = |layer: usize| self.layers.get(layer).copied().unwrap_or(self.nodes.len());
        (if layers.start == 0 { 0 } else { start(layers.start) })..start(layers.end)
    }

    /// The values that the nodes before this one hand on to the rest.
    pub fn carried(&self, node: usize) -> Vec<Value> {
        let (before, rest) = self.nodes.split_at(node);
        let read = rest.iter().flat_map(|node| node.op.reads()).chain([self.logits]);
        let read: BTreeSet<_> = read.map(|value| value.0).collect();
        before.iter().map(|node| node.out).filter(|value| read.contains(&value.0)).collect()
    }

    /// Makes a program of some nodes, which do not part a `Request` from its `Experts`. It takes the values
    /// [`Program::carried`] to the first as inputs, and its logits are `results`, side by side.
    ///
    /// # Panics
    /// If there are no results, or they differ in their rows.
    pub fn part(&self, nodes: Range<usize>, results: &[Value]) -> Part {
        let (mut all, mut offset) = (Renumbering::default(), 0);
        let carried = self.carried(nodes.start).into_iter().map(|value| {
            offset += self.width(value);
            (value, Input::Carried(offset - self.width(value)))
        });
        let mut inputs: Vec<_> = self.inputs.iter().cloned().chain(carried).collect();
        let (mut kept, mut results) = (self.nodes[nodes.clone()].to_vec(), results.to_vec());
        for node in &mut kept {
            node.op.renumber(&mut all);
            node.out.renumber(&mut all);
        }
        results.iter_mut().for_each(|value| value.renumber(&mut all));
        inputs.retain(|(value, _)| all.values.new.contains_key(&value.0));
        for (value, input) in &mut inputs {
            value.renumber(&mut all);
            if let Input::Routes(_, bank) = input {
                bank.renumber(&mut all);
            }
        }

        let mut values = all.values.pick(&self.values);
        let rows = values[results[0].0].rows;
        assert!(results.iter().all(|value| values[value.0].rows == rows));
        let widths: Vec<_> = results.iter().map(|value| values[value.0].width).collect();
        let mut emit = |op, rows, width| {
            values.push(Shape { rows, width });
            kept.push(Node { op, out: Value(values.len() - 1) });
            Value(values.len() - 1)
        };
        let (mut logits, mut width) = (results[0], widths[0]);
        for (&result, more) in results.iter().zip(&widths).skip(1) {
            width += more;
            logits = emit(Op::Join(logits, result, 1), rows, width);
        }
        if rows == Rows::Tokens {
            logits = emit(Op::Pick(logits), Rows::Outputs, width);
        }
        let layers = self.layers.iter().filter(|first| nodes.contains(first));
        let program = Program {
            architecture: self.architecture.clone(),
            max_context: self.max_context,
            vocab: self.vocab,
            inputs,
            nodes: kept,
            layers: layers.map(|first| first - nodes.start).collect(),
            logits,
            values,
            weights: all.weights.pick(&self.weights),
            params: all.params.pick(&self.params),
            banks: all.banks.pick(&self.banks),
            logs: all.logs.pick(&self.logs),
            windows: all.windows.pick(&self.windows),
            cells: all.cells.pick(&self.cells),
        };
        Part {
            program,
            logs: all.logs.old.into_iter().map(LogId).collect(),
            windows: all.windows.old.into_iter().map(WindowId).collect(),
            cells: all.cells.old.into_iter().map(CellId).collect(),
        }
    }
}
