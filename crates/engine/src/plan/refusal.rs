//! Why there is no plan, and what would give one.

use std::collections::BTreeMap;
use std::fmt;

use forebay_device::Precision;
use forebay_format::Matrix;
use forebay_program::Program;

use super::report::size;
use super::{Costs, Host, MIB, Settings, largest};

/// Kinds of tensor that a message names. The smaller ones are summed.
const NAMED_KINDS: usize = 10;

/// Settings that no plan can meet.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The budget is too small.
    #[error("{0}")]
    DoesNotFit(Box<DoesNotFit>),
    /// The budget is more than the machine or container has.
    #[error("--ram {} is more than the {} that this process can ever have; lower it, or leave it out", size(*ram), size(*total))]
    OverTotal {
        /// The request.
        ram: usize,
        /// The limit.
        total: usize,
    },
    /// The budget is more than the accelerator has.
    #[error("--vram {} is more than the {} that {device} has; lower it, or leave it out", size(*vram), size(*total))]
    OverVram {
        /// As `--device` spells it.
        device: String,
        /// The request.
        vram: usize,
        /// The limit.
        total: usize,
    },
    /// The accelerator cannot address the values of so long a step.
    #[error(
        "--chunk {chunk} needs a larger allocation than {device} allows; give at most {most}, or leave it out"
    )]
    Chunk {
        /// As `--device` spells it.
        device: String,
        /// The request.
        chunk: usize,
        /// The limit.
        most: usize,
    },
    /// The context is longer than the model's.
    #[error(
        "a context of {context} is more than the {most} positions that this model was made for; ask for less"
    )]
    Context {
        /// The request.
        context: usize,
        /// The limit.
        most: usize,
    },
}

/// One use of memory.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Item {
    /// A tensor's name with `N` for its numbers, or a description.
    pub name: String,
    /// The format, for tensors.
    pub format: Option<&'static str>,
    /// How many tensors, or 0 for other uses.
    pub tensors: usize,
    /// The size of all of them.
    pub bytes: usize,
}

/// A model that does not fit its budget even with one expert cached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DoesNotFit {
    /// The bytes that it may use.
    pub budget: usize,
    /// The bytes that it needs.
    pub needed: usize,
    /// What they are for.
    pub items: Vec<Item>,
    /// Changes, of which any one would make it fit.
    pub remedies: Vec<String>,
    memory: Memory,
    changes: Vec<Remedy>,
    notes: Vec<String>,
}

/// A kind of memory with a budget of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The process's.
    Ram,
    /// The accelerator's.
    Vram,
    /// Page-locked RAM.
    Pinned,
}

/// A budget that is too small.
#[derive(Clone, Debug)]
pub struct Raise {
    pub(super) memory: Memory,
    pub(super) needed: usize,
    pub(super) available: usize,
    pub(super) total: usize,
    /// For several GPUs, the MiB of each.
    pub(super) each: Vec<usize>,
}

/// A change that makes a model fit. It prints as flags.
#[derive(Clone, Debug)]
pub enum Remedy {
    /// Larger budgets. Those also weigh the devices of a split, so it has the flags that keep its map of layers.
    Raise(Vec<Raise>, Option<String>),
    /// A shorter context.
    Context(usize),
    /// A shorter chunk.
    Chunk(usize),
    /// Fewer sequences.
    Batch(usize),
    /// A prefix cache of fewer MiB.
    Prefixes(usize),
    /// Fewer threads.
    Threads(usize),
    /// [`Precision::Fast`].
    Fast,
}

/// Tensors by name and format, largest first.
pub(super) fn kinds<'a>(matrices: impl IntoIterator<Item = &'a Matrix>) -> Vec<Item> {
    let mut kinds = BTreeMap::<_, (usize, usize)>::new();
    let mut previous = None;
    for matrix in matrices {
        let parts = matrix.name.split('.').map(|part| if part.parse::<u64>().is_ok() { "N" } else { part });
        let (tensors, bytes) = kinds.entry((parts.collect::<Vec<_>>(), matrix.format.name())).or_default();
        *tensors += usize::from(previous.replace(&matrix.name) != Some(&matrix.name));
        *bytes += matrix.bytes();
    }
    let item = |((name, format), (tensors, bytes)): ((Vec<&str>, _), _)| Item {
        name: name.join("."),
        format: Some(format),
        tensors,
        bytes,
    };
    let mut items: Vec<_> = kinds.into_iter().map(item).collect();
    items.sort_by_key(|item| std::cmp::Reverse(item.bytes));
    items
}

/// The largest kinds of weight, and the rest of `bytes` as one.
pub(super) fn weight_items(program: &Program, bytes: usize) -> Vec<Item> {
    let mut items = kinds(&program.weights);
    items.truncate(NAMED_KINDS);
    let named: usize = items.iter().map(|item| item.bytes).sum();
    items.push(Item::other("other weights", bytes.saturating_sub(named)));
    items
}

impl Item {
    pub(super) fn other(name: impl Into<String>, bytes: usize) -> Self {
        Self { name: name.into(), format: None, tensors: 0, bytes }
    }

    pub(super) fn expert(program: &Program, bytes: usize) -> Self {
        let experts = program.banks.iter().flat_map(|bank| &bank.experts);
        let format = experts.max_by_key(|expert| expert.bytes()).map(|expert| expert.gate.format.name());
        Self { format, ..Self::other("one routed expert", bytes) }
    }

    pub(super) fn state(settings: &Settings, context: usize, bytes: usize) -> Self {
        let sequences = settings.sequences;
        match settings.sharing {
            Some(_) => Self::other(format!("state for {context} positions, shared by {sequences}"), bytes),
            None => Self::other(format!("state for {sequences} x {context} positions"), bytes),
        }
    }

    pub(super) fn prefixes(settings: &Settings) -> Option<Self> {
        Some(Self::other("the prefix cache", settings.prefix_bytes())).filter(|item| item.bytes > 0)
    }
}

impl Raise {
    pub(super) fn ram(needed: usize, host: &Host) -> Self {
        let Host { total, available, .. } = *host;
        Self { memory: Memory::Ram, needed, available, total, each: Vec::new() }
    }

    /// From what each GPU needs and has.
    pub(super) fn for_each_gpu(self, sizes: impl Iterator<Item = (usize, usize)>) -> Self {
        Self { each: sizes.map(|(needed, has)| needed.div_ceil(MIB).max(has / MIB)).collect(), ..self }
    }
}

impl fmt::Display for Raise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (flag, larger) = match self.memory {
            Memory::Ram => ("--ram", "machine (this process can have"),
            Memory::Vram => ("--vram", "GPU (this one has"),
            Memory::Pinned => ("--pinned", "machine (this process can have"),
        };
        let one = [self.needed.div_ceil(MIB)];
        let sizes =
            if self.each.is_empty() { &one[..] } else { &self.each }.iter().map(|mib| format!("{mib}MiB"));
        write!(f, "{flag} {}", sizes.collect::<Vec<_>>().join(","))?;
        if self.needed > self.total {
            write!(f, " on a larger {larger} {})", size(self.total))?;
        } else if self.needed > self.available {
            write!(f, " after freeing memory ({} is free)", size(self.available))?;
        }
        Ok(())
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raise(all, map) => f.write_str(
                &all.iter().map(Raise::to_string).chain(map.clone()).collect::<Vec<_>>().join(" and "),
            ),
            Self::Context(context) => write!(f, "--context {context}"),
            Self::Chunk(chunk) => write!(f, "--chunk {chunk}"),
            Self::Batch(sequences) => write!(f, "--batch {sequences}"),
            Self::Prefixes(mib) => write!(f, "--prefix-cache {mib}MiB"),
            Self::Threads(threads) => write!(f, "--threads {threads}"),
            Self::Fast => f.write_str("--precision fast"),
        }
    }
}

impl Remedy {
    /// The settings after it. They have room for one size of VRAM, which is that of the first GPU that is short.
    pub fn apply(&self, mut settings: Settings) -> Settings {
        match *self {
            Self::Raise(ref all, _) => {
                for raise in all {
                    *match raise.memory {
                        Memory::Ram => &mut settings.ram,
                        Memory::Vram => &mut settings.vram,
                        Memory::Pinned => &mut settings.pinned,
                    } = Some(raise.needed.next_multiple_of(MIB));
                }
            }
            Self::Context(context) => settings.context = Some(context),
            Self::Chunk(chunk) => settings.chunk = Some(chunk),
            Self::Batch(sequences) => settings.sequences = sequences,
            Self::Prefixes(mib) => settings.sharing.iter_mut().for_each(|it| it.prefix_bytes = mib * MIB),
            Self::Threads(threads) => settings.threads = threads,
            Self::Fast => settings.precision = Precision::Fast,
        }
        settings
    }
}

impl DoesNotFit {
    pub(super) fn new(costs: &Costs, settings: &Settings, budget: usize) -> Self {
        let context = costs.least_context(settings);
        let (fixed, needed) = (costs.fixed(settings, context), costs.least(settings, context));
        let chunk = Costs::least_chunk(settings, context);
        let scratch = fixed.scratch + settings.prefill_bytes(&costs.scratch, chunk);
        let mut items = weight_items(costs.program, fixed.weights);
        items.extend([
            Item::expert(costs.program, costs.slot_bytes),
            Item::state(settings, context, fixed.state - settings.prefix_bytes()),
            Item::other(format!("scratch for a chunk of {chunk}"), scratch),
            Item::other("the process itself", fixed.process),
        ]);
        items.extend(Item::prefixes(settings));
        let fits = |settings: &Settings| costs.least(settings, costs.least_context(settings)) <= budget;
        Self::with(vec![Raise::ram(needed, &costs.host)], None, budget, items, settings, &fits)
    }

    /// The budget and the items are those of the first memory that is `short`.
    pub(super) fn with(
        short: Vec<Raise>,
        map: Option<String>,
        budget: usize,
        items: Vec<Item>,
        settings: &Settings,
        fits: &dyn Fn(&Settings) -> bool,
    ) -> Self {
        let Raise { memory, needed, .. } = short[0];
        let works = |remedy: &Remedy| fits(&remedy.apply(*settings));
        let lower = |from: Option<usize>, remedy: fn(usize) -> Remedy| {
            largest(from?, |value| works(&remedy(value))).map(remedy)
        };
        let changes = [
            Some(Remedy::Raise(short, map)),
            lower(settings.context, Remedy::Context),
            lower(settings.chunk, Remedy::Chunk),
            lower(Some(settings.sequences), Remedy::Batch),
            lower(Some(settings.prefix_bytes() / MIB), Remedy::Prefixes),
            lower(Some(settings.threads), Remedy::Threads),
            Some(Remedy::Fast).filter(works),
        ];
        let changes: Vec<_> = changes.into_iter().flatten().collect();
        Self {
            budget,
            needed,
            items,
            remedies: changes.iter().map(Remedy::to_string).collect(),
            memory,
            changes,
            notes: Vec::new(),
        }
    }

    /// Of the first memory that is short.
    pub(super) fn shortfall(&self) -> Raise {
        let Remedy::Raise(all, _) = &self.changes[0] else { unreachable!("raising comes first") };
        all[0].clone()
    }

    /// Adds a line to the message.
    #[doc(hidden)]
    pub fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }

    /// The memory that `budget` and `needed` are of.
    #[doc(hidden)]
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The remedies, in the same order.
    #[doc(hidden)]
    pub fn changes(&self) -> &[Remedy] {
        &self.changes
    }

    /// For a command that has other flags for some remedies.
    #[doc(hidden)]
    pub fn reword(&mut self, words: impl Fn(&Remedy) -> String) {
        self.remedies = self.changes.iter().map(words).collect();
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12}  {:<6} {}", size(self.bytes), self.format.unwrap_or_default(), self.name)?;
        if self.tensors > 1 { write!(f, " ({} tensors)", self.tensors) } else { Ok(()) }
    }
}

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (needed, budget) = (size(self.needed), size(self.budget));
        let place = match self.memory {
            Memory::Ram => "",
            Memory::Vram => " in VRAM",
            Memory::Pinned => " in page-locked RAM",
        };
        writeln!(
            f,
            "the model does not fit{place}: it needs {needed} ({} bytes), and the budget is {budget}",
            self.needed
        )?;
        self.items.iter().try_for_each(|item| writeln!(f, "{item}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))?;
        writeln!(f, "That is the least that runs. More memory buys a longer context and more speed.")?;
        write!(f, "It would fit with {}.", self.remedies.join(", or "))
    }
}
