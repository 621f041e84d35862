//! Why there is no plan, and what would give one.

use std::collections::BTreeMap;
use std::fmt;

use forebay_device::Precision;
use forebay_format::Matrix;

use super::report::size;
use super::{Costs, MIB, Settings, largest};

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

impl DoesNotFit {
    pub(super) fn new(costs: &Costs, settings: &Settings, budget: usize) -> Self {
        let context = costs.least_context(settings);
        let (fixed, needed) = (costs.fixed(settings, context), costs.least(settings, context));
        let mut items = kinds(&costs.program.weights);
        items.truncate(NAMED_KINDS);
        let named: usize = items.iter().map(|item| item.bytes).sum();
        let experts = costs.program.banks.iter().flat_map(|bank| &bank.experts);
        let format = experts.max_by_key(|expert| expert.bytes()).map(|expert| expert.gate.format.name());
        let chunk = Costs::least_chunk(settings, context);
        let others = [
            ("other weights".into(), None, fixed.weights - named),
            ("one routed expert".into(), format, costs.slot_bytes),
            (format!("state for {} x {context} positions", settings.sequences), None, fixed.state),
            (
                format!("scratch for a chunk of {chunk}"),
                None,
                fixed.scratch + settings.prefill_bytes(&costs.scratch, chunk),
            ),
            ("the process itself".into(), None, fixed.process),
        ];
        items.extend(others.map(|(name, format, bytes)| Item { name, format, tensors: 0, bytes }));

        let fits = |settings: Settings| costs.least(&settings, costs.least_context(&settings)) <= budget;
        let lower = |flag: &str, from: Option<usize>, with: &dyn Fn(usize) -> Settings| {
            largest(from?, |value| fits(with(value))).map(|value| format!("{flag} {value}"))
        };
        let ram = format!("--ram {}MiB", needed.div_ceil(MIB));
        let ram = match costs.host {
            host if needed > host.total => {
                format!("{ram} on a larger machine (this process can have {})", size(host.total))
            }
            host if needed > host.available => {
                format!("{ram} after freeing memory ({} is free)", size(host.available))
            }
            _ => ram,
        };
        let remedies = [
            Some(ram),
            lower("--context", settings.context, &|context| Settings { context: Some(context), ..*settings }),
            lower("--chunk", settings.chunk, &|chunk| Settings { chunk: Some(chunk), ..*settings }),
            lower("--batch", Some(settings.sequences), &|sequences| Settings { sequences, ..*settings }),
            lower("--threads", Some(settings.threads), &|threads| Settings { threads, ..*settings }),
            fits(Settings { precision: Precision::Fast, ..*settings }).then(|| "--precision fast".into()),
        ];
        Self { budget, needed, items, remedies: remedies.into_iter().flatten().collect() }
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
        writeln!(
            f,
            "the model does not fit: it needs {needed} ({} bytes), and the budget is {budget}",
            self.needed
        )?;
        self.items.iter().try_for_each(|item| writeln!(f, "{item}"))?;
        write!(f, "It would fit with {}.", self.remedies.join(", or "))
    }
}
