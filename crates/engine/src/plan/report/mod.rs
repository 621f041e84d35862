//! A plan as people and programs read it: what goes where, what a token costs, and why.

mod reasons;
mod text;

use bytesize::ByteSize;
use forebay_device::{Precision, StateLayout};
use forebay_program::{Input, Op, PAGE, Program, Rows};
use serde::Serialize;

use super::refusal::kinds;
use super::{Fixed, Item, Plan, Speed, Split, StagePlan, VramFixed, VramPlan};

pub(super) fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// Everything that `forebay plan` prints. Sizes are in bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    architecture: String,
    layers: usize,
    device: String,
    precision: &'static str,
    threads: usize,
    context: usize,
    chunk: usize,
    /// They give the same layers to the same devices.
    flags: String,
    #[serde(flatten)]
    usage: Usage,
    /// Empty for one device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stages: Vec<Stage>,
    tensors: Vec<Item>,
    reasons: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
struct Stage {
    device: String,
    first_layer: usize,
    layers: usize,
    #[serde(skip)]
    description: String,
    #[serde(flatten)]
    usage: Usage,
}

/// The sums over some stages. A size of slot is the largest.
#[derive(Clone, Debug, Serialize)]
struct Usage {
    budget_bytes: usize,
    /// The most that the process will use.
    peak_bytes: usize,
    ram_bytes: Ram,
    #[serde(skip_serializing_if = "Option::is_none")]
    vram: Option<Vram>,
    disk_bytes: Disk,
    experts: Experts,
    bytes_per_token: PerToken,
    /// In the matrices of a prompt token that yields no logits.
    multiply_adds_per_token: usize,
    estimated_decode: Speed,
}

#[derive(Clone, Debug, Serialize)]
struct Ram {
    #[serde(flatten)]
    fixed: Fixed,
    expert_cache: usize,
    /// Beyond the scratch of decode and the borrowed slots.
    prefill_scratch: usize,
}

#[derive(Clone, Debug, Serialize)]
struct Vram {
    model: String,
    /// Whether it is a part of the RAM's budget and peak.
    unified: bool,
    /// How much of it is. The rest was set aside by firmware.
    #[serde(skip)]
    in_ram: usize,
    budget_bytes: usize,
    peak_bytes: usize,
    bytes: VramBytes,
    experts: Experts,
    /// The most page-locked RAM.
    pinned_bytes: usize,
}

#[derive(Clone, Debug, Serialize)]
struct VramBytes {
    #[serde(flatten)]
    fixed: VramFixed,
    expert_cache: usize,
    prefill_scratch: usize,
}

#[derive(Clone, Debug, Serialize)]
struct Disk {
    experts: usize,
    tables: usize,
}

#[derive(Clone, Debug, Serialize)]
struct Experts {
    total: usize,
    slots: usize,
    slot_bytes: usize,
    borrowed_by_prefill: usize,
}

/// For a decoded token, if every expert were equally likely.
#[derive(Clone, Debug, Serialize)]
struct PerToken {
    #[serde(skip_serializing_if = "Option::is_none")]
    vram: Option<usize>,
    ram: usize,
    disk: usize,
    experts: usize,
    state: usize,
}

impl Vram {
    fn new(stages: &[StagePlan]) -> Option<Self> {
        let all = || stages.iter().filter_map(|it| Some((&it.plan, it.plan.vram.as_ref()?)));
        let sum = |of: fn(&Plan, &VramPlan) -> usize| all().map(|(plan, vram)| of(plan, vram)).sum();
        let fixed = VramFixed {
            overhead: sum(|_, vram| vram.fixed.overhead),
            weights: sum(|_, vram| vram.fixed.weights),
            state: sum(|_, vram| vram.fixed.state),
            scratch: sum(|_, vram| vram.fixed.scratch),
        };
        Some(Self {
            experts: Experts {
                total: sum(|plan, _| plan.experts),
                slots: sum(|_, vram| vram.slots),
                slot_bytes: all().map(|(_, vram)| vram.slot_bytes).max()?,
                borrowed_by_prefill: sum(|plan, _| plan.most_borrowed()),
            },
            model: all().map(|(_, vram)| &*vram.card.model).collect::<Vec<_>>().join(" and "),
            unified: all().all(|(_, vram)| vram.card.unified),
            in_ram: sum(|_, vram| vram.card.in_ram(vram.peak())),
            budget_bytes: sum(|_, vram| vram.budget),
            peak_bytes: sum(|_, vram| vram.peak()),
            bytes: VramBytes {
                fixed,
                expert_cache: sum(|_, vram| vram.slots * vram.slot_bytes),
                prefill_scratch: sum(|_, vram| vram.prefill_scratch),
            },
            pinned_bytes: sum(|plan, vram| vram.staging + vram.pinned_slots * plan.slot_bytes),
        })
    }
}

/// The bytes of the tables that are read by row, and of a token's rows.
fn tables(program: &Program) -> (usize, usize) {
    let (mut tables, mut rows) = (0, 0);
    for (value, input) in &program.inputs {
        let parts = match input {
            Input::Embedding(table) | Input::Ngrams(table, _) => &table.0[..],
            Input::Routes(table, _) => std::slice::from_ref(table),
            Input::Angles { .. } | Input::Carried(_) => continue,
        };
        tables += parts.iter().map(|part| part.bytes()).sum::<usize>();
        rows += parts[0].format.row_bytes(program.width(*value));
    }
    (tables, rows)
}

/// The bytes of all routed experts, and of those that a token uses.
fn routed(program: &Program) -> (usize, usize) {
    program.banks.iter().fold((0, 0), |(all, used), bank| {
        let bytes: usize = bank.experts.iter().map(|expert| expert.bytes()).sum();
        (all + bytes, used + bytes / bank.experts.len() * bank.used)
    })
}

fn multiply_adds(program: &Program) -> usize {
    let nodes = program.nodes.iter().filter(|node| program.values[node.out.0].rows == Rows::Tokens);
    let counts = nodes.map(|node| match node.op {
        Op::MatMul { weight, .. } => program.width(node.out) * program.weights[weight.0].cols,
        Op::Experts { bank, .. } => 3 * program.width(node.out) * program.banks[bank.0].experts[0].gate.rows,
        _ => 0,
    });
    counts.sum()
}

impl PerToken {
    fn new(StagePlan { portion, plan }: &StagePlan) -> Self {
        let (program, (_, used)) = (&portion.program, routed(&portion.program));
        let missed =
            |slots: usize| (used as f64 * (1.0 - slots as f64 / plan.experts.max(1) as f64)) as usize;
        let (all, in_vram) = (program.weight_bytes() + used, plan.vram_slots());
        let in_ram = if plan.card().is_some_and(|card| card.unified) { 0 } else { plan.slots };
        Self {
            vram: plan.vram.as_ref().map(|_| all - missed(in_vram)),
            ram: if plan.vram.is_some() { missed(in_vram) } else { all },
            disk: missed(in_vram + in_ram) + tables(program).1,
            experts: used,
            state: StateLayout::new(program, plan.settings.precision).page_bytes() / PAGE,
        }
    }
}

impl Usage {
    fn new(stages: &[StagePlan]) -> Self {
        let sum = |of: fn(&Plan) -> usize| stages.iter().map(|it| of(&it.plan)).sum();
        let of_programs = |of: fn(&Program) -> usize| stages.iter().map(|it| of(&it.portion.program)).sum();
        let tokens: Vec<_> = stages.iter().map(PerToken::new).collect();
        let per_token = |of: fn(&PerToken) -> usize| tokens.iter().map(of).sum();
        let fixed = Fixed {
            process: sum(|plan| plan.fixed.process),
            weights: sum(|plan| plan.fixed.weights),
            state: sum(|plan| plan.fixed.state),
            scratch: sum(|plan| plan.fixed.scratch),
        };
        Self {
            budget_bytes: sum(|plan| plan.budget),
            peak_bytes: sum(Plan::peak),
            ram_bytes: Ram {
                fixed,
                expert_cache: sum(|plan| plan.slots * plan.slot_bytes),
                prefill_scratch: sum(Plan::prefill_scratch),
            },
            vram: Vram::new(stages),
            disk_bytes: Disk {
                experts: of_programs(|it| routed(it).0),
                tables: of_programs(|it| tables(it).0),
            },
            experts: Experts {
                total: sum(|plan| plan.experts),
                slots: sum(|plan| plan.slots),
                slot_bytes: stages.iter().map(|it| it.plan.slot_bytes).fold(0, usize::max),
                borrowed_by_prefill: sum(|plan| if plan.vram.is_some() { 0 } else { plan.most_borrowed() }),
            },
            bytes_per_token: PerToken {
                vram: tokens.iter().filter_map(|it| it.vram).reduce(|a, b| a + b),
                ram: per_token(|it| it.ram),
                disk: per_token(|it| it.disk),
                experts: per_token(|it| it.experts),
                state: per_token(|it| it.state),
            },
            multiply_adds_per_token: of_programs(multiply_adds),
            estimated_decode: Speed::of(stages),
        }
    }
}

impl Report {
    /// Describes a plan.
    pub fn new(split: &Split) -> Self {
        let (program, several) = (&split.program, split.stages.len() > 1);
        let stages = split.stages.iter().filter(|_| several).map(|stage| Stage {
            device: stage.plan.device_name().into(),
            first_layer: stage.portion.layers.start,
            layers: stage.portion.layers.len(),
            description: stage.portion.describe(),
            usage: Usage::new(std::slice::from_ref(stage)),
        });
        let mut reasons = reasons::common(split);
        let own = split.plans().flat_map(|plan| {
            let named =
                move |reason| if several { format!("{}: {reason}", plan.device_name()) } else { reason };
            reasons::own(plan).into_iter().map(named)
        });
        reasons.splice(1..1, own);
        Self {
            architecture: program.architecture.clone(),
            layers: program.layers.len(),
            device: split.device_names(),
            precision: match split.settings.precision {
                Precision::Fast => "fast",
                Precision::Exact => "exact",
            },
            threads: split.settings.threads,
            context: split.context,
            chunk: split.chunk,
            flags: split.flags(),
            usage: Usage::new(&split.stages),
            stages: stages.collect(),
            tensors: kinds(&program.weights),
            reasons,
        }
    }
}
