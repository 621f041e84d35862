//! A plan as people and programs read it: what goes where, what a token costs, and why.

use std::fmt;

use bytesize::ByteSize;
use forebay_device::{Precision, StateLayout};
use forebay_program::{Input, Op, PAGE, Program, Rows};
use serde::Serialize;

use super::refusal::kinds;
use super::{DEFAULT_CONTEXT, Fixed, Item, Plan};

pub(super) fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// Everything that `forebay plan` prints. Sizes are in bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    architecture: String,
    layers: usize,
    precision: &'static str,
    threads: usize,
    context: usize,
    chunk: usize,
    budget_bytes: usize,
    /// The most that the process will use.
    peak_bytes: usize,
    ram_bytes: Ram,
    disk_bytes: Disk,
    experts: Experts,
    bytes_per_token: PerToken,
    /// In the matrices of a prompt token that yields no logits.
    multiply_adds_per_token: usize,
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
    ram: usize,
    disk: usize,
    experts: usize,
    state: usize,
}

impl Report {
    /// Describes a plan of `program`.
    pub fn new(program: &Program, plan: &Plan) -> Self {
        let (mut tables, mut table_rows) = (0, 0);
        for (value, input) in &program.inputs {
            let parts = match input {
                Input::Embedding(table) | Input::Ngrams(table, _) => &table.0[..],
                Input::Routes(table, _) => std::slice::from_ref(table),
                Input::Angles { .. } => continue,
            };
            tables += parts.iter().map(|part| part.bytes()).sum::<usize>();
            table_rows += parts[0].format.row_bytes(program.width(*value));
        }
        let (mut all_experts, mut used) = (0, 0);
        for bank in &program.banks {
            let bytes: usize = bank.experts.iter().map(|expert| expert.bytes()).sum();
            (all_experts, used) = (all_experts + bytes, used + bytes / bank.experts.len() * bank.used);
        }
        let missed = used as f64 * (1.0 - plan.slots as f64 / plan.experts.max(1) as f64);

        let borrowed = plan.borrowed_slots(plan.chunk.max(plan.sequences), plan.outputs);
        let prefill = plan.settings.prefill_bytes(&plan.scratch, plan.chunk);
        let prefill_scratch = prefill.saturating_sub(borrowed * plan.slot_bytes);
        let expert_cache = plan.slots * plan.slot_bytes;
        Self {
            architecture: program.architecture.clone(),
            layers: program.layers.len(),
            precision: match plan.settings.precision {
                Precision::Fast => "fast",
                Precision::Exact => "exact",
            },
            threads: plan.settings.threads,
            context: plan.context,
            chunk: plan.chunk,
            budget_bytes: plan.budget,
            peak_bytes: plan.fixed.total() + expert_cache + prefill_scratch,
            ram_bytes: Ram { fixed: plan.fixed, expert_cache, prefill_scratch },
            disk_bytes: Disk { experts: all_experts, tables },
            experts: Experts {
                total: plan.experts,
                slots: plan.slots,
                slot_bytes: plan.slot_bytes,
                borrowed_by_prefill: borrowed,
            },
            bytes_per_token: PerToken {
                ram: program.weights.iter().map(|matrix| matrix.bytes()).sum::<usize>() + used,
                disk: missed as usize + table_rows,
                experts: used,
                state: StateLayout::new(program, plan.settings.precision).page_bytes() / PAGE,
            },
            multiply_adds_per_token: multiply_adds(program),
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
        None if plan.holds_all_experts() && borrowed == 0 => "A longer chunk would save no reads.",
        None => "The chunk is long, since each one reads nearly every expert. --chunk sets it.",
    };
    let mut reasons = [budget, cache, context, chunk].map(String::from).to_vec();
    reasons.extend(
        (borrowed > 0).then(|| format!("A full chunk borrows the {borrowed} coldest slots for its scratch.")),
    );
    if !plan.holds_all_experts() {
        reasons.push(
            "The disk figure takes experts to be equally likely. Real routing repeats, and reads less."
                .into(),
        );
    }
    reasons
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { architecture, layers, precision, threads, context, chunk, .. } = self;
        let Self { ram_bytes: ram, disk_bytes: disk, experts, bytes_per_token: token, .. } = self;
        writeln!(f, "{architecture}, {layers} layers, on cpu with {threads} threads")?;
        writeln!(f, "Precision {precision}, context {context}, chunk {chunk}")?;
        let cache = format!(
            "expert cache: {} of {} experts, {} each",
            experts.slots,
            experts.total,
            size(experts.slot_bytes)
        );
        let in_ram = [
            (ram.fixed.weights, "weights that every token uses"),
            (ram.expert_cache, &cache),
            (ram.fixed.state, "state"),
            (ram.fixed.scratch + ram.prefill_scratch, "scratch"),
            (ram.fixed.process, "the process itself"),
        ];
        let on_disk = [(disk.experts, "routed experts"), (disk.tables, "tables, read by row")];
        let per_token =
            [(token.ram, "read from RAM"), (token.disk, "read from disk"), (token.state, "of state added")];
        let peak =
            format!("In RAM: at most {}, of a budget of {}", size(self.peak_bytes), size(self.budget_bytes));
        for (title, lines) in
            [(&*peak, &in_ram[..]), ("On disk", &on_disk), ("A decoded token costs", &per_token)]
        {
            writeln!(f, "\n{title}")?;
            lines.iter().try_for_each(|(bytes, what)| writeln!(f, "{:>12}  {what}", size(*bytes)))?;
        }
        write!(f, "\nWhy")?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n  {reason}"))
    }
}
