//! Plans for a server, whose sequences share one pool of pages and a prefix cache.

use forebay_device::{StateLayout, StateSize};
use forebay_program::{PAGE, Program};

use super::{Error, MIB, Plan, Settings, Split, largest};

/// Sequences that run together by default, unless their state would pass `DEFAULT_SEQUENCE_BYTES`.
pub const DEFAULT_SEQUENCES: usize = 8;
const DEFAULT_SEQUENCE_BYTES: usize = 256 * MIB;

/// By default the prefix cache has this part of the budget, and no more than these contexts could fill.
const PREFIX_PART: usize = 16;
const PREFIX_CONTEXTS: usize = 4;

/// A server's state, beyond the one whole context that it always has room for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    /// Further pages on the device.
    pub spare_pages: usize,
    /// RAM for the prefix cache.
    pub prefix_bytes: usize,
}

impl Sharing {
    /// A sequence can always fill the context. Each has a page more, to start from a copy of another's.
    pub(super) fn pages(self, in_context: usize, sequences: usize) -> usize {
        in_context + sequences + self.spare_pages
    }
}

impl Split {
    /// Chooses the counts that are `None`, and gives the pool whatever memory the experts have no use
    /// for. `plan` makes a plan for the devices.
    pub fn shared(
        program: &Program,
        settings: Settings,
        sequences: Option<usize>,
        prefix_bytes: Option<usize>,
        plan: impl Fn(Settings) -> Result<Self, Error>,
    ) -> Result<Self, Error> {
        let layout = StateLayout::new(program, settings.precision);
        let each = layout.bytes(StateSize { pages: 1, blocks: 1 }).max(1);
        let sharing = Sharing { spare_pages: 0, prefix_bytes: prefix_bytes.unwrap_or(0) };
        let with_sequences = |sequences| plan(Settings { sequences, sharing: Some(sharing), ..settings });
        let least = with_sequences(sequences.unwrap_or_else(|| {
            let most = DEFAULT_SEQUENCES.min(DEFAULT_SEQUENCE_BYTES / each);
            largest(most, |sequences| with_sequences(sequences).is_ok()).unwrap_or(1)
        }))?;

        let (pages, context) = (least.context.div_ceil(PAGE), Some(least.context));
        let with = |sharing| plan(Settings { sharing: Some(sharing), context, ..least.settings });
        let prefix_bytes = prefix_bytes.unwrap_or_else(|| {
            let useful = (PREFIX_CONTEXTS * pages).max(64) * each;
            let most = (least.budget / PREFIX_PART).max(4 * layout.block_bytes()).min(useful);
            let keeps_half = |mib| {
                let other = with(Sharing { prefix_bytes: mib * MIB, ..sharing });
                other.is_ok_and(|other| 2 * other.slots() >= least.slots() && 2 * other.chunk >= least.chunk)
            };
            largest(most.div_ceil(MIB), keeps_half).unwrap_or(0) * MIB
        });

        let with_pages = |spare_pages| with(Sharing { spare_pages, prefix_bytes });
        let caches = |plan: &Plan| (plan.slots, plan.vram.as_ref().map(|it| (it.slots, it.settled)));
        let speed = |plan: &Self| (plan.chunk, plan.plans().map(caches).collect::<Vec<_>>());
        let unharmed = speed(&with_pages(0)?);
        let is_free = |pages| with_pages(pages).is_ok_and(|other| speed(&other) == unharmed);
        let mut chosen = with_pages(largest(pages * (least.sequences - 1), is_free).unwrap_or(0))?;
        chosen.settings.context = settings.context;
        Ok(chosen)
    }
}
