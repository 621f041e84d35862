//! Decode steps, recorded once for each size and replayed.
//!
//! A recording holds only addresses that are the same in every step of its size. Positions, page tables and inputs
//! are data in the step's header, and experts are reached through tables.

use std::collections::HashMap;
use std::ops::Range;

use crate::driver::{Lane, Recording};
use crate::schedule::Extent;

/// The sizes of step whose recordings are kept.
const MOST_SIZES: usize = 8;

/// By their range of nodes.
type Ranges = HashMap<Range<usize>, Recording>;

/// The most recently used size is the last.
#[derive(Default)]
pub struct Recordings(Vec<(Extent, Ranges)>);

impl Recordings {
    /// Those of one size. To make room for it, the lane may get others back.
    pub fn of(&mut self, extent: Extent, lane: &mut Lane) -> &mut Ranges {
        let known = self.0.iter().position(|(size, _)| *size == extent).map(|index| self.0.remove(index));
        if self.0.len() == MOST_SIZES {
            self.0.remove(0).1.into_values().for_each(|recording| lane.recycle(recording));
        }
        &mut self.0.push_mut(known.unwrap_or((extent, Ranges::new()))).1
    }
}
