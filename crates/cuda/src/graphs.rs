//! Decode steps, recorded once for each size and replayed.
//!
//! A graph holds only addresses that are the same in every step of its size. Positions, page tables and inputs
//! are data in the step's header, and experts are reached through tables.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use forebay_device::Error;

use crate::driver::{Gpu, Graph, Launch};
use crate::schedule::{Extent, Tasks, Work};

/// The sizes of step whose graphs are kept.
pub const MOST_SHAPES: usize = 8;

/// For each size, the most recently used first, the graph of each range of tasks.
#[derive(Default)]
pub struct Graphs(VecDeque<(Extent, HashMap<Range<usize>, Graph>)>);

impl Graphs {
    /// The graph of some tasks. If it is new, `launches` gives each task's.
    pub fn get(
        &mut self,
        gpu: &Arc<Gpu>,
        extent: Extent,
        tasks: &Tasks,
        range: Range<usize>,
        launches: impl Fn(usize) -> Vec<Launch>,
    ) -> Result<&Graph, Error> {
        let known =
            self.0.iter().position(|(size, _)| *size == extent).and_then(|index| self.0.remove(index));
        self.0.truncate(MOST_SHAPES - 1);
        self.0.push_front(known.unwrap_or((extent, HashMap::new())));
        let graphs = &mut self.0[0].1;
        if !graphs.contains_key(&range) {
            graphs.insert(range.clone(), Graph::new(gpu, &nodes(tasks, range.clone(), launches))?);
        }
        Ok(&graphs[&range])
    }
}

/// Launches, each with the fewest others that it must wait for. An epoch waits for all of the one before.
fn nodes(
    tasks: &Tasks,
    range: Range<usize>,
    launches: impl Fn(usize) -> Vec<Launch>,
) -> Vec<(Launch, Vec<usize>)> {
    let mut nodes = Vec::new();
    // For this epoch's tasks: the nodes with which each ends. For its nodes: all that come before each.
    let (mut ends, mut ancestors) =
        (HashMap::<usize, Vec<usize>>::new(), HashMap::<usize, BTreeSet<usize>>::new());
    // The nodes that no other waits for yet, and those with which the last epoch ended.
    let (mut open, mut barrier) = (BTreeSet::new(), Vec::new());
    for index in range {
        let task = &tasks.tasks[index];
        let direct: BTreeSet<_> =
            task.after.iter().filter_map(|task| ends.get(task)).flatten().copied().collect();
        let mut before: BTreeSet<_> = direct.iter().flat_map(|node| &ancestors[node]).copied().collect();
        let mut after: Vec<_> = direct.difference(&before).copied().collect();
        for launch in launches(index) {
            before.extend(&after);
            let awaited = if after.is_empty() { barrier.clone() } else { after };
            open.retain(|node| !awaited.contains(node));
            open.insert(nodes.len());
            ancestors.insert(nodes.len(), before.clone());
            after = vec![nodes.len()];
            nodes.push((launch, awaited));
        }
        ends.insert(index, after);
        if let Work::Experts(_) = task.work {
            barrier = open.iter().copied().collect();
            ends.clear();
            ancestors.clear();
        }
    }
    nodes
}
