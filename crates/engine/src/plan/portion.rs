//! The layers that one device has.

use std::ops::Range;
use std::sync::Arc;

use forebay_device::{BlockId, Precision, StateLayout, StatePart};
use forebay_program::{CellId, LogId, Program, WindowId};

/// Some neighbouring layers, as a program of their own. Unless they are the last, its logits are what they hand on.
#[derive(Debug)]
pub struct Portion {
    /// Among the model's.
    pub layers: Range<usize>,
    /// With only their weights, experts and state.
    pub program: Arc<Program>,
    page: Vec<Span>,
    block: Vec<Span>,
}

/// Bytes of a page or a block that lie together both in the whole model's and in a portion's.
#[derive(Debug)]
pub(crate) struct Span {
    pub whole: Range<usize>,
    pub own: usize,
}

/// From each piece's offset in the whole and its own bytes.
fn spans(pieces: impl Iterator<Item = (usize, Range<usize>)>) -> Vec<Span> {
    let mut spans = Vec::<Span>::new();
    for (start, own) in pieces.filter(|(_, own)| !own.is_empty()) {
        match spans.last_mut() {
            Some(last) if last.whole.end == start => last.whole.end += own.len(),
            _ => spans.push(Span { whole: start..start + own.len(), own: own.start }),
        }
    }
    spans
}

impl Portion {
    /// Cuts them out of a model.
    pub fn new(model: &Arc<Program>, layers: Range<usize>, precision: Precision) -> Arc<Self> {
        let (nodes, whole) = (model.nodes_of(layers.clone()), StateLayout::new(model, precision));
        if nodes.len() == model.nodes.len() {
            let [page, block] =
                [whole.page_bytes(), whole.block_bytes()].map(|len| spans([(0, 0..len)].into_iter()));
            return Arc::new(Self { layers, program: model.clone(), page, block });
        }
        let results =
            if nodes.end < model.nodes.len() { model.carried(nodes.end) } else { vec![model.logits] };
        let part = model.part(nodes, &results);
        let (own, block) = (StateLayout::new(&part.program, precision), BlockId(0));
        let logs = (0..).zip(part.logs).map(|(new, old)| (whole.log(old), own.log_bytes(LogId(new))));
        let windows = (0..).zip(part.windows);
        let windows = windows.map(|(new, old)| (whole.window(block, old), own.window(block, WindowId(new))));
        let cells =
            (0..).zip(part.cells).map(|(new, old)| (whole.cell(block, old), own.cell(block, CellId(new))));
        const WORD: usize = size_of::<f32>();
        let fixed =
            windows.chain(cells).map(|(whole, own)| (whole.start * WORD, own.start * WORD..own.end * WORD));
        Arc::new(Self { layers, page: spans(logs), block: spans(fixed), program: Arc::new(part.program) })
    }

    pub(crate) fn spans(&self, part: StatePart) -> &[Span] {
        match part {
            StatePart::Page(_) => &self.page,
            StatePart::Block(_) => &self.block,
        }
    }

    /// Counted from 0.
    pub(super) fn describe(&self) -> String {
        match self.layers {
            Range { start, end } if end == start + 1 => format!("layer {start}"),
            Range { start, end } => format!("layers {start} to {}", end - 1),
        }
    }
}

/// Deals out layers in order, in proportion to shares. Each share above 0 is offered at least one, and so there must
/// be as many. `takes` says how many of those on offer a device has room for. The last gets all that are left.
pub fn deal<E>(
    layers: usize,
    shares: &[f64],
    mut takes: impl FnMut(usize, Range<usize>) -> Result<usize, E>,
) -> Result<Vec<Range<usize>>, E> {
    let (mut dealt, mut start) = (Vec::new(), 0);
    for (index, &share) in shares[..shares.len() - 1].iter().enumerate() {
        let (left, later) =
            (layers - start, shares[index + 1..].iter().filter(|&&share| share > 0.0).count());
        let due = (left as f64 * share / shares[index..].iter().sum::<f64>()).round() as usize;
        let count = if share > 0.0 { takes(index, start..start + due.clamp(1, left - later))? } else { 0 };
        dealt.push(start..start + count);
        start += count;
    }
    dealt.push(start..layers);
    Ok(dealt)
}
