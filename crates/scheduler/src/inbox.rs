//! Where other threads meet the scheduler.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use forebay_prefix::Occasion;

use crate::task::Task;
use crate::{Figure, Job, Overview, Queue, Refusal};

/// The bounded queue of one scheduler.
pub struct Inbox {
    capacity: usize,
    shared: Mutex<Shared>,
    changed: Condvar,
    closed: AtomicBool,
}

#[derive(Default)]
struct Shared {
    /// Replies that are not running, in order of arrival.
    waiting: Vec<Task>,
    arrivals: u64,
    /// Whether there is news that the scheduler has not waited for yet.
    stirred: bool,
    figures: Vec<Figure>,
    overview: Option<Arc<Overview>>,
}

impl Inbox {
    /// It refuses jobs while `capacity` replies are waiting.
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            shared: Mutex::default(),
            changed: Condvar::new(),
            closed: AtomicBool::new(false),
        })
    }

    /// Refuses all further jobs, and has the scheduler cut its replies short, save its cache and return.
    pub fn close(&self) {
        let _shared = self.lock();
        self.closed.store(true, Ordering::Relaxed);
        self.changed.notify_all();
    }

    /// Closes it when the result is dropped, even by a panic.
    pub fn close_on_drop(&self) -> impl Drop {
        struct Closing<'a>(&'a Inbox);

        impl Drop for Closing<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }

        Closing(self)
    }

    /// Whether it was closed, by a caller or by a scheduler that failed.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes out the first reply that still has a client and that `wanted` accepts.
    pub(crate) fn take(&self, wanted: impl FnMut(&Task) -> bool) -> Option<Task> {
        let waiting = &mut self.lock().waiting;
        waiting.retain(|task| !task.writer.is_abandoned());
        waiting.iter().position(wanted).map(|index| waiting.remove(index))
    }

    /// Returns a reply to its place, even if the queue is full.
    pub(crate) fn put_back(&self, task: Task) {
        let waiting = &mut self.lock().waiting;
        waiting.insert(waiting.partition_point(|other| other.number < task.number), task);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        !self.lock().stirred && !self.is_closed()
    }

    /// Waits for a job, for news of a hand-off or for closing, and says whether one came in time.
    pub(crate) fn await_stir(&self, time: Duration) -> bool {
        let quiet = |shared: &mut Shared| !std::mem::take(&mut shared.stirred) && !self.is_closed();
        let waited = self.changed.wait_timeout_while(self.lock(), time, quiet);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(crate) fn publish(&self, figures: Vec<Figure>) {
        self.lock().figures = figures;
    }

    pub(crate) fn show(&self, overview: Overview) {
        self.lock().overview = Some(Arc::new(overview));
    }
}

impl Queue for Inbox {
    fn submit(&self, mut job: Job) -> Result<(), Refusal> {
        let tokens = Arc::new(job.prompt.to_vec());
        // An exact repeat must compute the last token again, for its logits.
        let lasting = job.lasting.min(tokens.len() - 1);
        let mut shared = self.lock();
        if self.is_closed() {
            return Err(Refusal::Stopping);
        }
        shared.waiting.retain(|task| !task.writer.is_abandoned());
        if shared.waiting.len() >= self.capacity {
            return Err(Refusal::Full(shared.waiting.len()));
        }
        for writer in job.writers {
            shared.arrivals += 1;
            let (number, tokens, stops) =
                (shared.arrivals, tokens.clone(), vec![(lasting, Occasion::Prompt)]);
            shared.waiting.push(Task {
                number,
                tokens,
                prompt_len: job.prompt.len(),
                stops,
                started: false,
                suspect_until: 0,
                writer,
                handoff: job.handoff.take(),
            });
        }
        drop(shared);
        self.stir();
        Ok(())
    }

    fn stir(&self) {
        self.lock().stirred = true;
        self.changed.notify_all();
    }

    fn figures(&self) -> Vec<Figure> {
        let shared = self.lock();
        let value = shared.waiting.iter().filter(|task| !task.writer.is_abandoned()).count() as f64;
        let waiting = Figure { name: "replies_waiting", help: "Replies in the queue.", tier: None, value };
        shared.figures.iter().copied().chain([waiting]).collect()
    }

    fn overview(&self) -> Option<Arc<Overview>> {
        self.lock().overview.clone()
    }
}
