//! Replies whose state is arriving from another worker. Each has its place on the device already.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_prefix::{Incoming, TransferError};
use forebay_program::PAGE;
use forebay_state::{Sequence, Store};
use tokio::sync::mpsc::{self, error::TryRecvError};

use super::Fetch;
use crate::Figure;
use crate::task::Task;

struct Arriving {
    task: Task,
    state: Incoming,
    peer: String,
    pieces: mpsc::Receiver<Result<Vec<u8>, String>>,
    began: Instant,
    bytes: usize,
}

/// What came of a turn at the channels.
pub enum Arrival {
    Nothing,
    Pieces,
    /// A reply has its state, of which this many tokens' pages were here before.
    Whole(Task, Sequence, usize),
    /// A reply must compute its prompt, perhaps after this fault of the device.
    Failed(Task, Option<forebay_device::Error>),
}

#[derive(Default)]
pub struct Arrivals {
    /// The oldest first.
    arriving: Vec<Arriving>,
    received: usize,
    tokens: usize,
    bytes: usize,
    time: Duration,
    failures: usize,
}

impl Arrivals {
    pub fn len(&self) -> usize {
        self.arriving.len()
    }

    pub fn is_empty(&self) -> bool {
        self.arriving.is_empty()
    }

    /// Whether the state is arriving for another reply to this one's prompt.
    pub fn anticipates(&self, task: &Task) -> bool {
        self.arriving.iter().any(|other| Arc::ptr_eq(&other.task.tokens, &task.tokens))
    }

    pub fn begin(&mut self, task: Task, state: Incoming, Fetch { peer, begin, pieces }: Fetch) {
        // If nobody listens, the channel of pieces says why.
        let _ = begin.send(state.skipped());
        self.arriving.push(Arriving { task, state, peer, pieces, began: Instant::now(), bytes: 0 });
    }

    fn fail(&mut self, index: usize, cause: &str) -> Task {
        let Arriving { task, peer, .. } = self.arriving.remove(index);
        log::warn!("the hand-off from {peer} failed, so this worker computes the prompt: {cause}");
        self.failures += 1;
        task
    }

    /// Frees the youngest's place on the device.
    pub fn displace(&mut self) -> Option<Task> {
        let youngest = self.len().checked_sub(1)?;
        Some(self.fail(youngest, "a running reply needs its pages; lower --parallel, or give more memory"))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Task> {
        self.arriving.drain(..).map(|it| it.task)
    }

    /// Takes a piece of each state that has one waiting, until one comes to an end.
    pub fn receive(&mut self, device: &mut dyn Store) -> Arrival {
        self.arriving.retain(|it| !it.task.writer.is_abandoned());
        let mut outcome = Arrival::Nothing;
        for index in 0..self.len() {
            let arriving = &mut self.arriving[index];
            let piece = match arriving.pieces.try_recv() {
                Ok(Ok(piece)) => piece,
                Ok(Err(cause)) => return Arrival::Failed(self.fail(index, &cause), None),
                Err(TryRecvError::Empty) => continue,
                Err(TryRecvError::Disconnected) => {
                    return Arrival::Failed(self.fail(index, "the fetch was dropped"), None);
                }
            };
            (arriving.bytes, self.bytes) = (arriving.bytes + piece.len(), self.bytes + piece.len());
            if let Err(error) = arriving.state.take(device, piece) {
                let task = self.fail(index, &error.to_string());
                return Arrival::Failed(
                    task,
                    if let TransferError::Device(it) = error { Some(it) } else { None },
                );
            }
            if arriving.state.is_whole() {
                return self.finish(index);
            }
            outcome = Arrival::Pieces;
        }
        outcome
    }

    fn finish(&mut self, index: usize) -> Arrival {
        let Arriving { task, state, peer, began, bytes, .. } = self.arriving.remove(index);
        let (known, time) = (state.skipped() * PAGE, began.elapsed());
        let sequence = state.finish();
        let tokens = sequence.tokens().len() - known;
        log::info!("hand-off from {peer} tokens={tokens} bytes={bytes} total={:.3}s", time.as_secs_f64());
        (self.received, self.tokens, self.time) = (self.received + 1, self.tokens + tokens, self.time + time);
        Arrival::Whole(task, sequence, known)
    }

    pub fn figures(&self) -> [Figure; 6] {
        [
            ("handoffs_arriving", "States on their way from another worker.", self.len() as f64),
            ("handoffs_received_total", "States that arrived whole.", self.received as f64),
            ("handoff_received_tokens_total", "Prompt tokens whose pages they brought.", self.tokens as f64),
            ("handoff_seconds_total", "The time that they took.", self.time.as_secs_f64()),
            ("handoff_received_bytes_total", "Bytes of state received.", self.bytes as f64),
            (
                "handoff_failures_total",
                "Prompts computed here since a hand-off failed.",
                self.failures as f64,
            ),
        ]
        .map(|(name, help, value)| Figure { name, help, tier: None, value })
    }
}
