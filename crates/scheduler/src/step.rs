//! One batch: every running reply reads its share, and those that reach their end choose a token.

use std::ops::ControlFlow;

use forebay_engine::{Engine, Error, Feed, Logits, Observer};

use crate::Inbox;
use crate::task::{Running, Task};

struct Chooser<'a> {
    task: &'a mut Task,
    /// Whether its reply is over.
    done: &'a mut bool,
    /// The tokens that it may choose and read after its first.
    further: usize,
}

struct Choosing<'a> {
    /// For each feed.
    choosers: Vec<Chooser<'a>>,
    context: usize,
    inbox: &'a Inbox,
    /// Counts those further tokens.
    generated: &'a mut usize,
}

impl Observer for Choosing<'_> {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        let Chooser { task, done, .. } = &mut self.choosers[feed];
        **done = !task.choose(row, self.context);
        ControlFlow::Continue(())
    }

    fn progress(&mut self, _: f64) -> ControlFlow<()> {
        let unwanted = self.inbox.is_closed() || self.choosers.iter().all(|it| it.task.writer.is_abandoned());
        if unwanted { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn further(&mut self, feed: usize) -> Option<u32> {
        let chooser = &mut self.choosers[feed];
        chooser.further = chooser.further.checked_sub(1).filter(|_| !*chooser.done)?;
        *self.generated += 1;
        chooser.task.tokens.last().copied()
    }
}

/// Each reads its count of tokens, and then chooses up to its `rounds`. It has room for those. All but the first
/// are added to `generated`.
pub fn run(
    engine: &mut Engine,
    running: &mut [Running],
    [counts, rounds]: [&[usize]; 2],
    inbox: &Inbox,
    generated: &mut usize,
) -> Result<(), Error> {
    let taking = running.iter_mut().zip(counts).zip(rounds).filter(|((_, count), _)| **count > 0);
    let taking: Vec<_> = taking.map(|((running, &count), &rounds)| (running, count, rounds)).collect();
    let pieces: Vec<_> =
        taking.iter().map(|(it, count, _)| it.task.tokens[it.position()..][..*count].to_vec()).collect();
    let mut choosing = Choosing { choosers: Vec::new(), context: engine.plan().context, inbox, generated };
    let mut feeds = Vec::new();
    for ((running, _, rounds), tokens) in taking.into_iter().zip(&pieces) {
        let logits = if tokens.len() == running.unread() { Logits::Last } else { Logits::None };
        choosing.choosers.push(Chooser {
            task: &mut running.task,
            done: &mut running.done,
            further: rounds - 1,
        });
        feeds.push(Feed { sequence: &mut running.sequence, tokens, logits });
    }
    let run = if rounds.iter().any(|&rounds| rounds > 1) { Engine::decode } else { Engine::run };
    run(engine, &mut feeds, &mut choosing)
}
