//! The interpreter: each op, over all rows of a step.

mod delta;

use forebay_device::reference::recurrent::{self, Delta};
use forebay_device::reference::{routing, rows, state};
use forebay_device::{Assignment, Layer, Precision};
use forebay_program::{DeltaRule, Op, Pooling, Rounding};

use crate::attend::attend;
use crate::matmul::{Lines, Product, multiply};
use crate::pool::Parted;
use crate::simd::Isa;
use crate::step::Step;
use crate::transposed::transposed;
use crate::{Cpu, Threads, each_row};

impl Cpu {
    /// Runs a node. `wave` is for an `Experts` op.
    pub(crate) fn run_node(&mut self, node: usize, wave: &[Assignment]) {
        let (isa, threads, model) = (self.crew.isa, &mut *self.crew.threads(), &self.model);
        let node = &model.program.nodes[node];
        let (mut step, out) =
            Step::new(model, &self.batch, bytemuck::cast_slice_mut(&mut self.scratch), node.out);
        let blocks: &mut [f32] = bytemuck::cast_slice_mut(&mut self.blocks);
        match node.op {
            Op::Store(x, log) => {
                for segment in &self.batch.segments {
                    let entries = step.entries(log, segment);
                    for (row, position) in
                        step.rows(x, segment).chunks_exact(entries.log.width).zip(segment.position..)
                    {
                        entries.store(&mut self.pages, position, row);
                    }
                }
                return;
            }
            Op::Keep(x) => {
                for segment in &self.batch.segments {
                    let window = &mut blocks[model.layout.window(segment.block, x.window)];
                    state::keep(
                        step.rows(x.value, segment),
                        segment.position,
                        model.program.width(x.value),
                        window,
                    );
                }
                return;
            }
            Op::DeltaRule(rule) => return delta_rule(isa, threads, &step, rule, blocks, out),
            _ if out.is_empty() => return,
            _ => (step.pages, step.blocks) = (&self.pages, blocks),
        }

        let (step, width) = (&step, model.program.width(node.out));
        let fast = model.layout.precision() == Precision::Fast;
        macro_rules! by_row {
            (|$row:ident, $out:ident| $body:expr) => {
                each_row!(isa, threads, out, width, |$row, $out| $body)
            };
        }
        match node.op {
            Op::Store(..) | Op::Keep(_) | Op::DeltaRule(_) | Op::Request(..) => {}
            Op::Copy(x, runs) => by_row!(|r, out| rows::copy(step.row(x, r), runs, out)),
            Op::Join(a, b, parts) => by_row!(|r, out| rows::join(step.row(a, r), step.row(b, r), parts, out)),
            Op::Pick(x) => by_row!(|r, out| out.copy_from_slice(step.row(x, step.batch.outputs[r]))),
            Op::Map(x, function) => by_row!(|r, out| rows::map(step.row(x, r), function, out)),
            Op::Zip(a, b, function) => {
                by_row!(|r, out| rows::zip(step.row(a, r), step.operand(b, r), function, out))
            }
            Op::Dot(a, b, group) => by_row!(|r, out| rows::dots(step.row(a, r), step.row(b, r), group, out)),
            Op::Norm(x, norm) => {
                let weight = norm.weight.map(|weight| step.param(weight));
                by_row!(|r, out| rows::norm(step.row(x, r), norm, weight, out));
            }
            Op::Rope(x, angles, rope) => {
                by_row!(|r, out| rows::rope(step.row(x, r), step.row(angles, r), rope, out))
            }
            Op::Mix { x, weights, parts, base } => by_row!(|r, out| {
                rows::mix(
                    step.row(x, r),
                    step.operand(weights, r),
                    parts,
                    base.map(|base| step.row(base, r)),
                    out,
                );
            }),
            Op::Sinkhorn { x, rounds, eps } => {
                by_row!(|r, out| rows::sinkhorn(step.row(x, r), rounds, eps, out))
            }
            Op::Score(x, scoring) => by_row!(|r, out| routing::score(step.row(x, r), scoring, out)),
            Op::BestGroups(x, groups) => by_row!(|r, out| routing::best_groups(step.row(x, r), groups, out)),
            Op::TopK(x, _) => by_row!(|r, out| routing::top_k(step.row(x, r), bytemuck::cast_slice_mut(out))),
            Op::Weigh { scores, ids, normalise, scale } => {
                by_row!(|r, out| routing::weigh(
                    step.row(scores, r),
                    step.ids(ids, r),
                    normalise,
                    scale,
                    out
                ));
            }
            Op::Conv { x, kernel, dilation } => by_row!(|r, out| {
                let (segment, position) = step.batch.locate(r);
                recurrent::conv(step.history(x, segment), position, step.param(kernel), dilation, out);
            }),
            Op::Pool { x, stride, pooling } => by_row!(|r, out| {
                let (segment, position) = step.batch.locate(r);
                let x = step.history(x, segment);
                match pooling {
                    Pooling::Mean => recurrent::pool_mean(x, position, stride, out),
                    Pooling::Gated { gates, bias, .. } => {
                        recurrent::pool_gated(
                            x,
                            step.history(gates, segment),
                            step.param(bias),
                            position,
                            stride,
                            out,
                        );
                    }
                }
            }),
            Op::Select(select) => self.selector.run(isa, threads, step, select, out),
            Op::Attend(ref op) => attend(isa, threads, step, op, out),
            Op::MatMul { x, weight, rows, rounding } => {
                let (weight, round) = (self.weights.view(weight.0), fast && rounding == Rounding::Allowed);
                let product = |group: usize| Product {
                    weight,
                    rows: rows.run(group),
                    tokens: out.len() / width,
                    inputs: Lines {
                        start: group * weight.cols(),
                        stride: rows.count * weight.cols(),
                        lines: None,
                    },
                    outputs: Lines { start: group * rows.len, stride: width, lines: None },
                };
                let products: Vec<_> = (0..rows.count).map(product).collect();
                // SAFETY: groups have different parts of a line, and tokens different lines.
                unsafe { multiply(isa, threads, &products, round, step.value(x), out) };
            }
            Op::Transposed { x, weight, rows } => {
                transposed(isa, threads, self.weights.view(weight.0), rows, step.value(x), out);
            }
            Op::Experts { x, bank, limit, .. } => {
                let layer =
                    Layer { x: step.value(x), used: model.program.banks[bank.0].used, limit, round: fast };
                self.experts.run(isa, threads, &layer, wave, out);
            }
        }
    }
}

/// One task for each head of each sequence, which goes through its positions in order.
fn delta_rule(
    isa: Isa,
    threads: &mut Threads,
    step: &Step,
    rule: DeltaRule,
    blocks: &mut [f32],
    out: &mut [f32],
) {
    let program = &step.model.program;
    let heads = program.width(rule.beta);
    let (key_width, width) = (program.width(rule.keys) / rule.key_heads, program.width(rule.values) / heads);
    let (blocks, out) = (Parted::new(blocks), Parted::new(out));
    threads.run(step.batch.segments.len() * heads, &|task, local| {
        let (segment, head) = (&step.batch.segments[task / heads], task % heads);
        let start = step.model.layout.cell(segment.block, rule.cell).start + head * key_width * width;
        // SAFETY: `begin` checked that segments have different blocks, and tasks differ in segment or head.
        let cell = unsafe { blocks.part(start..start + key_width * width) };
        let key = recurrent::key_head(head, heads, rule.key_heads, rule.sharing) * key_width;
        let (first, rows) = (segment.rows.start, segment.rows.len());
        let position = |row: usize| {
            let delta = Delta {
                query: &step.row(rule.queries, first + row)[key..][..key_width],
                key: &step.row(rule.keys, first + row)[key..][..key_width],
                value: &step.row(rule.values, first + row)[head * width..][..width],
                decay: step.row(rule.decay, first + row)[head],
                beta: step.row(rule.beta, first + row)[head],
            };
            let start = ((first + row) * heads + head) * width;
            // SAFETY: tasks differ in rows or head, and `advance` holds one position at a time.
            (delta, unsafe { out.part(start..start + width) })
        };
        delta::advance(isa, cell, width, rows, &position, &mut local.correction);
    });
}
