//! A program as tasks, with what each must wait for and where its values lie.

use std::collections::{BTreeSet, HashMap};

use forebay_device::Precision;
use forebay_format::Format;
use forebay_program::{
    BankId, LogId, Op, Pooling, Program, Rounding, Rows, Scratch, Shape, Source, Value, WindowId,
};

use crate::light::{Fused, Light};
use crate::planes::Kinds;
use crate::{CHUNK, Sizes};

/// What a task does. A number is the index of its node.
#[allow(missing_docs, reason = "the variants are named after their ops")]
pub enum Work {
    Light(Fused),
    /// A `MatMul`, with its rounded input if it has one, or a `Transposed`.
    Product(usize, Option<Value>),
    Attend(usize),
    Select(usize),
    DeltaRule(usize),
    Request(BankId),
    Experts(BankId),
}

/// One launch, or a few that belong together.
pub struct Task {
    /// What it does.
    pub work: Work,
    /// The earlier tasks whose results or state it uses.
    pub after: BTreeSet<usize>,
    values: Vec<Value>,
}

/// The values of a bank's `Experts` op.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the fields are those of the op, and the buffers of its kernels")]
pub struct Layer {
    pub x: Value,
    pub ids: Value,
    pub out: Value,
    pub limit: f32,
    /// `x`, if any expert takes it rounded.
    pub rounded: Option<Value>,
    pub hidden: Value,
    pub rounded_hidden: Value,
    pub tiles: Value,
    pub choices: Value,
}

/// A whole program, for one kind of step.
pub struct Tasks {
    /// In an order in which they may run.
    pub tasks: Vec<Task>,
    /// The program's values, and then those of the kernels. Inputs have no room here.
    pub shapes: Vec<Shape>,
    /// Where the values lie.
    pub scratch: Scratch,
    /// For each bank.
    pub layers: Vec<Layer>,
    /// For each node at which a run may begin or end, the task that comes next.
    pub boundaries: HashMap<usize, usize>,
}

/// What orders tasks besides values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    Log(LogId),
    Window(WindowId),
    Workspace,
}

struct Builder<'a> {
    program: &'a Program,
    alone: bool,
    sizes: Sizes,
    tasks: Vec<Task>,
    shapes: Vec<Shape>,
    makers: HashMap<Value, usize>,
    last_users: HashMap<Resource, usize>,
    rounded: HashMap<(Value, usize), Value>,
}

/// Whether a matrix takes its input rounded.
pub fn rounds(precision: Precision, format: Format) -> bool {
    precision == Precision::Fast && format.grouping().is_some()
}

fn resources(op: &Op) -> Vec<Resource> {
    use Resource::{Log, Window, Workspace};
    match *op {
        Op::Store(_, log) => vec![Log(log)],
        Op::Pool { x, pooling: Pooling::Gated { gates, .. }, .. } => {
            vec![Window(x.window), Window(gates.window)]
        }
        Op::Keep(x) | Op::Conv { x, .. } | Op::Pool { x, .. } => vec![Window(x.window)],
        Op::Select(select) => vec![Log(select.keys), Workspace],
        Op::Attend(ref attend) => {
            let sources = attend.sources.iter().flat_map(|source| match *source {
                Source::Window(recent) => vec![Window(recent.window)],
                Source::Log { keys, values, .. } => vec![Log(keys), Log(values)],
            });
            sources.chain([Workspace]).collect()
        }
        _ => Vec::new(),
    }
}

impl Builder<'_> {
    /// The floats that the records of `width` activations take.
    fn record_floats(&self, width: usize) -> usize {
        width.div_ceil(CHUNK) * self.sizes.record / size_of::<f32>()
    }

    fn value(&mut self, rows: Rows, width: usize) -> Value {
        self.shapes.push(Shape { rows, width });
        Value(self.shapes.len() - 1)
    }

    fn awaited(&self, reads: &[Value], resources: &[Resource]) -> BTreeSet<usize> {
        let users = resources.iter().filter_map(|resource| self.last_users.get(resource));
        reads.iter().filter_map(|value| self.makers.get(value)).chain(users).copied().collect()
    }

    fn record(&mut self, task: usize, reads: &[Value], writes: &[Value], resources: &[Resource]) {
        let after = self.awaited(reads, resources);
        self.tasks[task].after.extend(after.into_iter().filter(|&other| other != task));
        self.tasks[task].values.extend(reads.iter().chain(writes));
        self.makers.extend(writes.iter().map(|&value| (value, task)));
        self.last_users.extend(resources.iter().map(|&resource| (resource, task)));
    }

    fn push(&mut self, work: Work, reads: &[Value], writes: &[Value], resources: &[Resource]) -> usize {
        self.tasks.push(Task { work, after: BTreeSet::new(), values: Vec::new() });
        self.record(self.tasks.len() - 1, reads, writes, resources);
        self.tasks.len() - 1
    }

    /// Joins the latest launch that the op must wait for, or else starts one.
    fn light(&mut self, op: Light, reads: &[Value], out: Value, resources: &[Resource]) {
        let manner = op.manner(self.program, self.alone);
        if let Some(&latest) = self.awaited(reads, resources).last()
            && let Work::Light(fused) = &mut self.tasks[latest].work
        {
            let shared = reads.iter().copied().filter(|value| self.makers.get(value) == Some(&latest));
            if fused.admit(op, &manner, &shared.collect::<Vec<_>>()) {
                return self.record(latest, reads, &[out], resources);
            }
        }
        self.push(Work::Light(Fused::new(op, &manner)), reads, &[out], resources);
    }

    fn round(&mut self, x: Value, group: usize) -> Value {
        if let Some(&out) = self.rounded.get(&(x, group)) {
            return out;
        }
        let Shape { rows, width } = self.shapes[x.0];
        let out = self.value(rows, width / group * self.record_floats(group));
        self.light(Light::Round { x, group, out }, &[x], out, &[]);
        self.rounded.insert((x, group), out);
        out
    }

    /// Of the `Experts` op that answers the request at `node`.
    fn layer(&mut self, node: usize, kinds: &[Kinds], precision: Precision) -> Layer {
        let answer = self.program.nodes[node..].iter().find_map(|node| match node.op {
            Op::Experts { x, ids, bank, limit } => Some((x, ids, bank, limit, node.out)),
            _ => None,
        });
        let (x, ids, bank, limit, out) = answer.expect("the builder checks that requests are answered");
        let rounding = |matrices: std::ops::Range<usize>| {
            let mut planes = kinds[bank.0].layouts.iter().flat_map(|layout| &layout[matrices.clone()]);
            planes.any(|planes| rounds(precision, planes.format))
        };
        let (used, inner) =
            (self.program.banks[bank.0].used, self.program.banks[bank.0].experts[0].gate.rows);
        let rounded = rounding(0..2).then(|| self.round(x, self.program.width(x)));
        let widths = [2 * inner, self.record_floats(inner), self.sizes.tile / size_of::<f32>(), 1];
        let [hidden, rounded_hidden, tiles, choices] = widths.map(|it| self.value(Rows::Tokens, used * it));
        Layer { x, ids, out, limit, rounded, hidden, rounded_hidden, tiles, choices }
    }
}

impl Tasks {
    /// `alone` is for steps in which each row is a sequence of its own. Their tasks may run in any order that
    /// [`Task::after`] allows within an epoch, which ends with each `Experts` task; so no room is reused in one.
    pub fn new(program: &Program, kinds: &[Kinds], precision: Precision, alone: bool, sizes: Sizes) -> Self {
        let mut builder = Builder {
            program,
            alone,
            sizes,
            tasks: Vec::new(),
            shapes: program.values.clone(),
            makers: HashMap::new(),
            last_users: HashMap::new(),
            rounded: HashMap::new(),
        };
        let (mut layers, mut boundaries) = (Vec::<Layer>::new(), HashMap::from([(0, 0)]));
        for (index, node) in program.nodes.iter().enumerate() {
            let (mut reads, resources) = (node.op.reads(), resources(&node.op));
            let work = match node.op {
                Op::MatMul { x, weight, rounding, .. } => {
                    let matrix = &program.weights[weight.0];
                    let round = rounding == Rounding::Allowed && rounds(precision, matrix.format);
                    let rounded = round.then(|| builder.round(x, matrix.cols));
                    reads = vec![rounded.unwrap_or(x)];
                    Work::Product(index, rounded)
                }
                Op::Transposed { .. } => Work::Product(index, None),
                Op::Attend(_) => Work::Attend(index),
                Op::Select(_) => Work::Select(index),
                Op::DeltaRule(_) => Work::DeltaRule(index),
                Op::Request(ids, bank) => {
                    let layer = builder.layer(index, kinds, precision);
                    // The processor's rows may arrive at any time from here on.
                    let task = builder.push(Work::Request(bank), &[ids, layer.x], &[layer.out], &[]);
                    boundaries.insert(index, task + 1);
                    layers.push(layer);
                    continue;
                }
                Op::Experts { bank, .. } => {
                    let Layer { out, rounded, hidden, rounded_hidden, tiles, choices, .. } = layers[bank.0];
                    reads.extend(rounded.into_iter().chain([out]));
                    let writes = [out, hidden, rounded_hidden, tiles, choices];
                    let task = builder.push(Work::Experts(bank), &reads, &writes, &[]);
                    boundaries.extend([(index, task), (index + 1, task + 1)]);
                    continue;
                }
                _ => {
                    builder.light(Light::Node(index), &reads, node.out, &resources);
                    continue;
                }
            };
            builder.push(work, &reads, &[node.out], &resources);
        }
        let Builder { tasks, mut shapes, .. } = builder;
        boundaries.insert(program.nodes.len(), tasks.len());

        let (mut lives, mut moment) = (vec![(usize::MAX, 0); shapes.len()], 0);
        for task in &tasks {
            task.values.iter().for_each(|value| lives[value.0] = (lives[value.0].0.min(moment), moment));
            moment += usize::from(!alone || matches!(task.work, Work::Experts(_)));
        }
        lives[program.logits.0].1 = moment;
        program.inputs.iter().for_each(|(value, _)| shapes[value.0].width = 0);
        Self { scratch: Scratch::with_lives(&shapes, &lives), tasks, shapes, layers, boundaries }
    }
}
