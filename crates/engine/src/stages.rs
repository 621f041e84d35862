//! The state of all stages as one. Its bytes lie as those of the whole program, however that is split.

use std::ops::Range;

use forebay_device::{BlockId, PageId, StatePart};
use forebay_state::{Copied, Store};

use crate::Stage;

pub struct Stages(pub Vec<Stage>);

impl Stages {
    fn holding(&mut self, part: StatePart) -> impl Iterator<Item = &mut Stage> {
        self.0.iter_mut().filter(move |stage| !stage.portion.spans(part).is_empty())
    }

    /// Calls `copy` for each stage's share of some bytes, with its offset there and its place among them.
    fn each_span(
        &mut self,
        part: StatePart,
        bytes: Range<usize>,
        mut copy: impl FnMut(&mut Stage, usize, Range<usize>) -> Copied,
    ) -> Copied {
        for stage in &mut self.0 {
            for span in stage.portion.clone().spans(part) {
                let (start, end) = (span.whole.start.max(bytes.start), span.whole.end.min(bytes.end));
                if start < end {
                    copy(stage, span.own + start - span.whole.start, start - bytes.start..end - bytes.start)?;
                }
            }
        }
        Ok(())
    }
}

impl Store for Stages {
    fn copy_page(&mut self, from: PageId, to: PageId) -> Copied {
        self.holding(StatePart::Page(to)).try_for_each(|stage| stage.device().copy_page(from, to))
    }

    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Copied {
        self.holding(StatePart::Block(to)).try_for_each(|stage| stage.device().set_block(from, to))
    }

    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Copied {
        self.each_span(part, offset..offset + out.len(), |stage, offset, place| {
            stage.device().read_state(part, offset, &mut out[place])
        })
    }

    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Copied {
        self.each_span(part, offset..offset + bytes.len(), |stage, offset, place| {
            stage.device().write_state(part, offset, &bytes[place])
        })
    }
}
