//! One batch: every running reply reads its share, and those that reach their end choose a token.

use std::ops::ControlFlow;

use forebay_engine::{Engine, Error, Feed, Logits, Observer};

use crate::Inbox;
use crate::task::{Running, Task};

struct Choosing<'a> {
    /// For each feed, with whether its reply is over.
    tasks: Vec<(&'a mut Task, &'a mut bool)>,
    context: usize,
    inbox: &'a Inbox,
}

impl Observer for Choosing<'_> {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        let (task, done) = &mut self.tasks[feed];
        **done = !task.choose(row, self.context);
        ControlFlow::Continue(())
    }

    fn progress(&mut self, _: f64) -> ControlFlow<()> {
        let unwanted =
            self.inbox.is_closed() || self.tasks.iter().all(|(task, _)| task.writer.is_abandoned());
        if unwanted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Each reads its count of tokens, for which it has room.
pub fn run(
    engine: &mut Engine,
    running: &mut [Running],
    counts: &[usize],
    inbox: &Inbox,
) -> Result<(), Error> {
    let taking: Vec<_> = running.iter_mut().zip(counts).filter(|(_, count)| **count > 0).collect();
    let pieces: Vec<_> =
        taking.iter().map(|(it, count)| it.task.tokens[it.position()..][..**count].to_vec()).collect();
    let mut choosing = Choosing { tasks: Vec::new(), context: engine.plan().context, inbox };
    let mut feeds = Vec::new();
    for ((running, _), tokens) in taking.into_iter().zip(&pieces) {
        let logits = if tokens.len() == running.unread() { Logits::Last } else { Logits::None };
        choosing.tasks.push((&mut running.task, &mut running.done));
        feeds.push(Feed { sequence: &mut running.sequence, tokens, logits });
    }
    engine.run(&mut feeds, &mut choosing)
}
