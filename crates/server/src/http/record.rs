//! What became of a request, for the log and the metrics.

use std::fmt::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;

use super::{App, Error};

/// As nginx numbers a request whose client left before the answer was complete.
const CLIENT_LEFT: u16 = 499;

/// Shared by all that works on a request, and written down when the last of them is dropped.
pub struct Record {
    pub app: Arc<App>,
    /// The route's pattern. The path is the client's text, so it stays out of the log and the labels.
    route: String,
    began: Instant,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub struct Notes {
    pub status: Option<StatusCode>,
    code: Option<&'static str>,
    pub body_read: bool,
    pub streaming: bool,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub reply_tokens: usize,
    pub first_token: Option<Instant>,
    pub gathered: Option<OwnedSemaphorePermit>,
}

impl Notes {
    pub fn fail(&mut self, error: &Error) {
        self.status = Some(error.status);
        self.code = Some(error.code);
    }
}

impl Record {
    pub fn new(app: Arc<App>, route: &str) -> Arc<Self> {
        app.under_way.fetch_add(1, Relaxed);
        Arc::new(Self { app, route: route.into(), began: Instant::now(), notes: Mutex::default() })
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let notes = self.notes();
        let status = notes.status.filter(|_| !notes.streaming).map_or(CLIENT_LEFT, |status| status.as_u16());
        let total = self.began.elapsed().as_secs_f64();
        let first = notes.first_token.map(|at| (at - self.began).as_secs_f64());
        self.app.metrics.observe(&self.route, status, &notes, first, total);

        let mut line = format!("{} {status}", self.route);
        if let Some(code) = notes.code {
            let _ = write!(line, " error={code}");
        }
        if let Notes { prompt_tokens: prompt @ 1.., cached_tokens: cached, reply_tokens: reply, .. } = *notes
        {
            let _ = write!(line, " prompt={prompt} cached={cached} reply={reply}");
        }
        if let Some(first) = first {
            let _ = write!(line, " first_token={first:.3}s");
        }
        // Monitors and the page ask all the time, and would bury the rest.
        let is_routine =
            matches!(&*self.route, "/health" | "/metrics" | "/status") || self.route.starts_with("/page/");
        let is_probe = status == 200 && is_routine;
        log::log!(if is_probe { log::Level::Debug } else { log::Level::Info }, "{line} total={total:.3}s");
        self.app.under_way.fetch_sub(1, Relaxed);
    }
}
