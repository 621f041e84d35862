//! Finds the op at which two trials part, by running both again with values shown in place of the logits.
//!
//! One probe shows the result of every layer, and a second every op of the layer that is to blame.

use std::fmt;
use std::ops::Range;

use forebay_program::{Op, Operand, Param, Program, Rows};
use serde::Serialize;

use super::lab::{Lab, Probe, Stop, Trial};
use super::trace::{Pair, relative_difference};

/// A difference stands out if it is this many times all before it.
const STANDS_OUT: f64 = 3.0;

/// The most entries in a row of a probe.
const WIDEST: usize = 1 << 20;

#[derive(Debug, Serialize)]
pub struct Location {
    /// `None` after the last layer.
    pub layer: Option<usize>,
    /// Its place among the ops of the layer.
    pub index: usize,
    pub op: String,
    pub tensor: Option<String>,
}

/// What the search came to.
pub enum Finding {
    At(Location),
    /// The difference grows from here on, with no step that stands out.
    From(Location),
    Vanished,
}

impl Location {
    fn of(program: &Program, layer: Option<usize>, first: usize, node: usize) -> Self {
        let op = &program.nodes[node].op;
        let stored = |param: &forebay_program::ParamId| match &program.params[param.0] {
            Param::Stored(matrix, _) => Some(matrix),
            Param::Constant(_) => None,
        };
        let matrix = match op {
            Op::MatMul { weight, .. } | Op::Transposed { weight, .. } => Some(&program.weights[weight.0]),
            Op::Norm(_, norm) => norm.weight.as_ref().and_then(stored),
            Op::Zip(_, Operand::Param(param), _) | Op::Conv { kernel: param, .. } => stored(param),
            _ => None,
        };
        let op = format!("{op:?}").chars().take_while(char::is_ascii_alphabetic).collect();
        Self { layer, index: node - first, op, tensor: matrix.map(|matrix| matrix.name.to_string()) }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = self.layer.map_or("the head".into(), |layer| format!("layer {layer}"));
        let tensor = self.tensor.as_ref().map(|name| format!(" of `{name}`")).unwrap_or_default();
        write!(f, "{layer}, op {}: {}{tensor}", self.index, self.op)
    }
}

/// The nodes of each layer, and then those of the head.
fn stretches(program: &Program) -> Vec<Range<usize>> {
    let head = program.nodes.iter().position(|node| program.values[node.out.0].rows == Rows::Outputs);
    let ends = program.layers[1..].iter().copied().chain(head).chain([program.nodes.len()]);
    ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect()
}

/// The executor refuses rows that are not finite, which those of `Select` and `BestGroups` are by design.
fn can_show(program: &Program, node: usize) -> bool {
    let node = &program.nodes[node];
    program.width(node.out) > 0 && !matches!(node.op, Op::Select(_) | Op::BestGroups(..))
}

/// How far apart two rows of an op are. Rounding may swap the ranks of two experts, which is no difference.
fn distance(program: &Program, op: &Op, a: &[f32], b: &[f32]) -> f64 {
    let unranked = |row: &[f32]| match *op {
        Op::Weigh { .. } => {
            let mut sorted = row.to_vec();
            sorted.sort_by(f32::total_cmp);
            sorted
        }
        Op::Experts { x, .. } => {
            let width = program.width(x);
            (0..width).map(|entry| row[entry..].iter().step_by(width).sum()).collect()
        }
        _ => row.to_vec(),
    };
    if let Op::TopK(..) = op {
        let lost = a.iter().filter(|id| !b.iter().any(|other| other.to_bits() == id.to_bits()));
        return lost.count() as f64 / a.len() as f64;
    }
    relative_difference(&unranked(a), &unranked(b))
}

/// The first of the differences that are the largest multiple of `floor` and of all before, and that multiple.
fn steepest(differences: &[f64], mut floor: f64) -> Option<(usize, f64)> {
    let mut best = None;
    for (index, &difference) in differences.iter().enumerate() {
        if difference / floor > best.map_or(1.0, |(_, rise)| rise) {
            best = Some((index, difference / floor));
        }
        floor = floor.max(difference);
    }
    best
}

pub struct Search<'a, 'b> {
    pub lab: &'a mut Lab<'b>,
    pub trials: [&'a Trial; 2],
    /// The relative difference that rounding alone gives. `None` if no bit may differ.
    pub noise: Option<f64>,
}

impl Search<'_, '_> {
    pub fn run(&mut self) -> Result<Finding, Stop> {
        let (program, noise) = (&self.lab.program, self.noise.unwrap_or(f64::MIN_POSITIVE));
        let stretches = stretches(program);
        let shown = |nodes: &Range<usize>| nodes.clone().filter(|&it| can_show(program, it)).collect();
        let shown: Vec<Vec<_>> = stretches.iter().map(shown).collect();
        let head = shown.len() - 1;
        let results: Vec<_> = shown[..head].iter().map(|nodes| nodes[nodes.len() - 1]).collect();

        let by_layer = self.differences(&results)?;
        let floor = |layer: usize| by_layer[..layer].iter().copied().fold(noise, f64::max);
        let steep = steepest(&by_layer, noise).filter(|&(_, rise)| rise >= STANDS_OUT).map(|it| it.0);
        let gentle = by_layer.iter().position(|&difference| difference > noise);
        for layer in steep.map_or([Some(head), gentle], |layer| [Some(layer), None]).into_iter().flatten() {
            let by_op = self.differences(&shown[layer])?;
            let Some((index, rise)) = steepest(&by_op, floor(layer)) else { continue };
            let (start, node) = (stretches[layer].start, shown[layer][index]);
            let location = Location::of(&self.lab.program, (layer < head).then_some(layer), start, node);
            if rise >= STANDS_OUT {
                return Ok(Finding::At(location));
            } else if layer < head {
                return Ok(Finding::From(location));
            }
        }
        Ok(Finding::Vanished)
    }

    /// The difference at each node, up to one that is infinite. Nodes that cannot be shown together are halved.
    fn differences(&mut self, nodes: &[usize]) -> Result<Vec<f64>, Stop> {
        let program = &self.lab.program;
        let width: usize = nodes.iter().map(|&node| program.width(program.nodes[node].out)).sum();
        if width <= WIDEST || nodes.len() == 1 {
            match self.probe(nodes) {
                Err(Stop::NotFinite(_)) if nodes.len() == 1 => return Ok(vec![f64::INFINITY]),
                Err(Stop::NotFinite(_) | Stop::Unable(_)) if nodes.len() > 1 => {}
                other => return other,
            }
        }
        let (first, second) = nodes.split_at(nodes.len() / 2);
        let mut differences = self.differences(first)?;
        if differences.iter().all(|difference| difference.is_finite()) {
            differences.extend(self.differences(second)?);
        }
        Ok(differences)
    }

    fn probe(&mut self, nodes: &[usize]) -> Result<Vec<f64>, Stop> {
        let program = &self.lab.program;
        // It ends with a layer, and has experts for the caches to hold.
        let experts = program.nodes.iter().position(|node| matches!(node.op, Op::Experts { .. }));
        let last = nodes[nodes.len() - 1].max(experts.unwrap_or(0));
        let end = stretches(program).into_iter().find(|it| it.contains(&last)).map_or(0, |it| it.end);
        let probe = Probe { nodes: 0..end, values: nodes.iter().map(|&it| program.nodes[it].out).collect() };

        self.lab.clock.expected +=
            self.trials.map(|it| self.lab.seconds(it, Some(&probe))).iter().sum::<f64>();
        let first = self.lab.run(self.trials[0], Some(&probe))?;
        let second = self.lab.run(self.trials[1], Some(&probe))?;
        let (pair, program) = (Pair(&first, &second), &self.lab.program);
        let difference = |(span, &node): (usize, &usize)| match self.noise {
            None if pair.differing(span).is_empty() => 0.0,
            None => f64::INFINITY,
            Some(_) => pair.spread(span, |a, b| distance(program, &program.nodes[node].op, a, b))[0],
        };
        Ok(nodes.iter().enumerate().map(difference).collect())
    }
}
