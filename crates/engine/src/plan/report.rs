//! A plan as people and programs read it: what goes where, what a token costs, and why.

use std::fmt;

use bytesize::ByteSize;
use forebay_device::{Precision, StateLayout};
use forebay_program::{Input, Op, PAGE, Program, Rows};
use serde::Serialize;

use super::refusal::kinds;
use super::{DEFAULT_CONTEXT, Fixed, Item, Plan, Speed, VramFixed, VramPlan};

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
    tensors: Vec<Item>,
    reasons: Vec<String>,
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
    fn new(plan: &Plan, vram: &VramPlan, borrowed_by_prefill: usize) -> Self {
        let VramPlan { fixed, slots, slot_bytes, prefill_scratch, .. } = *vram;
        Self {
            model: vram.card.model.clone(),
            unified: vram.card.unified,
            budget_bytes: vram.budget,
            peak_bytes: vram.peak(),
            bytes: VramBytes { fixed, expert_cache: slots * slot_bytes, prefill_scratch },
            experts: Experts { total: plan.experts, slots, slot_bytes, borrowed_by_prefill },
            pinned_bytes: vram.staging + vram.pinned_slots * plan.slot_bytes,
        }
    }
}

impl Experts {
    fn line(&self) -> String {
        format!("expert cache: {} of {} experts, {} each", self.slots, self.total, size(self.slot_bytes))
    }
}

impl Report {
    /// Describes a plan of `program`.
    pub fn new(program: &Program, plan: &Plan) -> Self {
        let (mut tables, mut table_rows) = (0, 0);
        for (value, input) in &program.inputs {
            let parts = match input {
                Input::Embedding(table) | Input::Ngrams(table, _) => &table.0[..],
                Input::Routes(table, _) => std::slice::from_ref(table),
                Input::Angles { .. } | Input::Carried(_) => continue,
            };
            tables += parts.iter().map(|part| part.bytes()).sum::<usize>();
            table_rows += parts[0].format.row_bytes(program.width(*value));
        }
        let (mut all_experts, mut used) = (0, 0);
        for bank in &program.banks {
            let bytes: usize = bank.experts.iter().map(|expert| expert.bytes()).sum();
            (all_experts, used) = (all_experts + bytes, used + bytes / bank.experts.len() * bank.used);
        }
        let missed =
            |slots: usize| (used as f64 * (1.0 - slots as f64 / plan.experts.max(1) as f64)) as usize;
        let dense = program.weights.iter().map(|matrix| matrix.bytes()).sum::<usize>();
        let (in_vram, in_memory) = match &plan.vram {
            Some(vram) if vram.card.unified => (vram.slots, vram.slots),
            Some(vram) => (vram.slots, vram.slots + plan.slots),
            None => (0, plan.slots),
        };

        let borrowed = plan.borrowed_slots(plan.chunk.max(plan.sequences), plan.outputs);
        let prefill = plan.settings.prefill_bytes(&plan.scratch, plan.chunk);
        let prefill_scratch = match &plan.vram {
            Some(vram) => vram.staging,
            None => prefill.saturating_sub(borrowed * plan.slot_bytes),
        };
        let shared = plan.vram.as_ref().filter(|vram| vram.card.unified).map_or(0, VramPlan::peak);
        let expert_cache = plan.slots * plan.slot_bytes;
        Self {
            architecture: program.architecture.clone(),
            layers: program.layers.len(),
            device: plan.device_name().into(),
            vram: plan.vram.as_ref().map(|vram| Vram::new(plan, vram, borrowed)),
            precision: match plan.settings.precision {
                Precision::Fast => "fast",
                Precision::Exact => "exact",
            },
            threads: plan.settings.threads,
            context: plan.context,
            chunk: plan.chunk,
            budget_bytes: plan.budget,
            peak_bytes: plan.fixed.total() + expert_cache + prefill_scratch + shared,
            ram_bytes: Ram { fixed: plan.fixed, expert_cache, prefill_scratch },
            disk_bytes: Disk { experts: all_experts, tables },
            experts: Experts {
                total: plan.experts,
                slots: plan.slots,
                slot_bytes: plan.slot_bytes,
                borrowed_by_prefill: if plan.vram.is_some() { 0 } else { borrowed },
            },
            bytes_per_token: PerToken {
                vram: plan.vram.as_ref().map(|_| dense + used - missed(in_vram)),
                ram: if plan.vram.is_some() { missed(in_vram) } else { dense + used },
                disk: missed(in_memory) + table_rows,
                experts: used,
                state: StateLayout::new(program, plan.settings.precision).page_bytes() / PAGE,
            },
            multiply_adds_per_token: multiply_adds(program),
            estimated_decode: Speed::new(program, plan),
            tensors: kinds(&program.weights),
            reasons: reasons(program, plan, borrowed),
        }
    }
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

fn reasons(program: &Program, plan: &Plan, borrowed: usize) -> Vec<String> {
    let settings = &plan.settings;
    let budget = match settings.ram {
        Some(_) => "The budget is what --ram says.",
        None => {
            "The budget is the memory that this process can have now, less a small margin. --ram sets it."
        }
    };
    let cache = match settings.slots {
        _ if plan.vram.as_ref().is_some_and(|vram| vram.settled) => {
            "Every expert fits in VRAM, so all are loaded at the start, through a few slots of RAM."
        }
        _ if plan.vram.as_ref().is_some_and(|vram| vram.card.unified) => {
            "The GPU's slots are the one cache. Misses are read from disk through a few slots of RAM."
        }
        _ if plan.holds_all_experts() => "Every expert fits, so each is read once, through the page cache.",
        Some(slots) if slots == plan.slots => {
            "--ram-slots limits the cache. Misses are read directly from disk."
        }
        _ => "The cache has all the memory that is left. Misses are read directly from disk.",
    };
    let context = match settings.context {
        Some(_) => "The context is what was asked for.",
        None if plan.context == DEFAULT_CONTEXT => "The context is the default. --context sets it.",
        None if plan.context == program.max_context => "The context is the model's longest.",
        None => "The context is below the default, to leave memory for experts. --context sets it.",
    };
    let chunk = match settings.chunk {
        Some(_) => "The chunk is what --chunk says, within the context.",
        None if plan.vram.as_ref().is_some_and(|vram| !vram.settled) => {
            "The chunk is as long as memory allows, since each one uploads nearly every miss. --chunk sets it."
        }
        None if plan.holds_all_experts() && borrowed == 0 => "A longer chunk would save no reads.",
        None => "The chunk is long, since each one reads nearly every expert. --chunk sets it.",
    };
    let mut reasons = [budget, cache, context, chunk].map(String::from).to_vec();
    if let Some(vram) = &plan.vram {
        reasons.splice(1..1, vram_reasons(plan, vram).into_iter().map(String::from));
    }
    reasons.extend(
        (borrowed > 0).then(|| format!("A full chunk borrows the {borrowed} coldest slots for its scratch.")),
    );
    if !plan.holds_all_experts() {
        reasons.push(
            "The bytes from disk take experts to be equally likely. Real routing repeats, as the estimate assumes."
                .into(),
        );
    }
    reasons
}

fn vram_reasons(plan: &Plan, vram: &VramPlan) -> Vec<&'static str> {
    let settings = &plan.settings;
    let mut reasons = vec![match settings.vram {
        _ if vram.card.unified => "The GPU's memory is the host's, so that budget covers both.",
        Some(_) => "The budget in VRAM is what --vram says.",
        None => "The budget in VRAM is what is free now, less a margin. --vram sets it.",
    }];
    if vram.settled {
        return reasons;
    }
    reasons.push(match settings.vram_slots {
        Some(slots) if slots == vram.slots => "--vram-slots limits the cache in VRAM.",
        _ => "The cache in VRAM has all that is left there.",
    });
    if !vram.card.unified {
        reasons.push(match settings.cpu_share {
            Some(_) => "Its misses are uploaded or computed on the CPU, as --cpu-share says.",
            None => "Its misses are uploaded or computed on the CPU, by their measured speeds.",
        });
        if !plan.holds_all_experts() {
            reasons.push("RAM cannot hold every expert, so it holds other ones than VRAM does.");
        }
    }
    if vram.pinned_slots < plan.slots {
        reasons.push("--pinned leaves some slots of RAM unpinned, and uploads from those are slower.");
    }
    reasons
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: &[(usize, &str)]) -> fmt::Result {
    writeln!(f, "\n{title}")?;
    lines.iter().try_for_each(|(bytes, what)| writeln!(f, "{:>12}  {what}", size(*bytes)))
}

fn within(place: &str, peak: usize, budget: usize) -> String {
    format!("In {place}: at most {}, of a budget of {}", size(peak), size(budget))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WEIGHTS: &str = "weights that every token uses";
        let Self { architecture, layers, device, precision, threads, context, chunk, .. } = self;
        let Self { ram_bytes: ram, disk_bytes: disk, bytes_per_token: token, .. } = self;
        let model = self.vram.as_ref().map(|vram| format!(" ({})", vram.model)).unwrap_or_default();
        writeln!(f, "{architecture}, {layers} layers, on {device}{model} with {threads} threads")?;
        writeln!(f, "Precision {precision}, context {context}, chunk {chunk}")?;
        let (cache, scratch) = (self.experts.line(), ram.fixed.scratch + ram.prefill_scratch);
        let (cache, process) = ((ram.expert_cache, &*cache), (ram.fixed.process, "the process itself"));
        let title = within("RAM", self.peak_bytes, self.budget_bytes);
        if let Some(vram) = &self.vram {
            let VramBytes { fixed, expert_cache, prefill_scratch } = vram.bytes;
            let lines = [
                (fixed.weights, WEIGHTS),
                (expert_cache, &vram.experts.line()),
                (fixed.state, "state"),
                (fixed.scratch + prefill_scratch, "scratch"),
                (fixed.overhead, "the driver and the kernels"),
            ];
            section(f, &within("VRAM", vram.peak_bytes, vram.budget_bytes), &lines)?;
            let mut lines = vec![
                cache,
                (ram.fixed.weights, "weights on their way"),
                (scratch, "staging and scratch"),
                process,
            ];
            lines.extend((ram.fixed.state > 0).then_some((ram.fixed.state, "the prefix cache")));
            lines.extend(vram.unified.then_some((vram.peak_bytes, "all that is in VRAM")));
            section(f, &format!("{title}; up to {} is page-locked", size(vram.pinned_bytes)), &lines)?;
        } else {
            let state = (ram.fixed.state, "state");
            section(f, &title, &[(ram.fixed.weights, WEIGHTS), cache, state, (scratch, "scratch"), process])?;
        }
        section(f, "On disk", &[(disk.experts, "routed experts"), (disk.tables, "tables, read by row")])?;
        let mut costs = Vec::from_iter(token.vram.map(|bytes| (bytes, "read from VRAM")));
        costs.extend([
            (token.ram, "read from RAM"),
            (token.disk, "read from disk"),
            (token.state, "of state added"),
        ]);
        section(f, "A decoded token costs", &costs)?;
        write!(f, "\n{}\nWhy", self.estimated_decode)?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n  {reason}"))
    }
}
