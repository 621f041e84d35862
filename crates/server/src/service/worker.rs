//! The thread that renders, encodes and compiles. There is one, so that its memory can be planned.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use tokio::sync::{Semaphore, oneshot};

use crate::request::Failure;

/// Compiling a schema recurses for each of its properties and references. Untouched pages cost nothing.
const STACK: usize = 64 << 20;

type Task = Box<dyn FnOnce() + Send>;

pub struct Worker {
    tasks: mpsc::Sender<Task>,
    /// Requests wait for this in their own tasks, so that one that is dropped leaves nothing behind.
    turn: Arc<Semaphore>,
}

impl Worker {
    pub fn new() -> Self {
        let (tasks, queue) = mpsc::channel::<Task>();
        let work = move || queue.into_iter().for_each(|task| drop(catch_unwind(AssertUnwindSafe(task))));
        if let Err(error) = thread::Builder::new().name("prepare".into()).stack_size(STACK).spawn(work) {
            log::error!("cannot start the thread that prepares requests: {error}");
        }
        Self { tasks, turn: Arc::new(Semaphore::new(1)) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let turn = self.turn.clone().acquire_owned().await;
        let (sender, result) = oneshot::channel();
        // If either send fails, nobody is left to tell, or `result` says so.
        drop(self.tasks.send(Box::new(move || drop((sender.send(work()), turn)))));
        result.await.unwrap_or_else(|_| Err(lost()))
    }

    /// For the engine's thread. It goes before the requests that wait, so it waits for one task at most.
    pub fn run_next<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, result) = mpsc::channel();
        drop(self.tasks.send(Box::new(move || drop(sender.send(work())))));
        result.recv().unwrap_or_else(|_| Err(lost()))
    }
}

fn lost() -> Failure {
    Failure::Internal("preparing the request failed".into())
}
