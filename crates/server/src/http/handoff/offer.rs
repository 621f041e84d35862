//! The prefill worker's side: the ids of held state, and the routes that give it out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get};
use axum::{Extension, Router};
use forebay_scheduler::{CHANNEL, Claim, TRANSFERS};
use futures_util::{Stream, StreamExt, stream};
use ring::rand::{SecureRandom, SystemRandom};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::{Id, PATH, parse_id};
use crate::http::record::Record;
use crate::http::{App, Error};
use crate::request::Failure;

/// The longest silence in a body.
const BEAT: Duration = Duration::from_millis(250);

/// Reaches state that the scheduler holds. Dropping it frees that.
pub type Offer = oneshot::Sender<Claim>;

/// Closes a request's connection. A body cannot, since it is not polled while its reader takes nothing.
#[derive(Clone, Default)]
pub struct Line(pub Arc<Notify>);

pub struct Offers {
    open: Mutex<HashMap<Id, (Offer, Instant)>>,
    /// A permit for each state that is being sent.
    turns: Arc<Semaphore>,
}

impl Offers {
    pub fn new() -> Self {
        Self { open: Mutex::default(), turns: Arc::new(Semaphore::new(TRANSFERS)) }
    }

    /// The scheduler bounds the states that it holds, and so these.
    fn open(&self) -> MutexGuard<'_, HashMap<Id, (Offer, Instant)>> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, (offer, _)| !offer.is_closed());
        open
    }

    pub fn publish(&self, offer: Offer) -> Result<Id, Failure> {
        let mut id = Id::default();
        SystemRandom::new()
            .fill(&mut id)
            .map_err(|_| Failure::Internal("the system gave no random bytes".into()))?;
        self.open().insert(id, (offer, Instant::now()));
        Ok(id)
    }

    /// Whether one is unclaimed and younger than this.
    pub fn has_newer(&self, age: Duration) -> bool {
        self.open().values().any(|(_, made)| made.elapsed() < age)
    }

    fn take(&self, id: &str) -> Result<Offer, Error> {
        parse_id(id).and_then(|id| self.open().remove(&id)).map(|(offer, _)| offer).ok_or_else(unknown)
    }
}

fn unknown() -> Error {
    Error::new(
        StatusCode::NOT_FOUND,
        "not_found",
        "no state is held under this id; it is fetched once, and expires",
    )
}

pub fn routes() -> Router {
    Router::new()
        .route(&format!("{PATH}{{id}}/{{page}}"), get(send))
        .route(&format!("{PATH}{{id}}"), delete(release))
}

async fn release(
    id: Result<Path<String>, PathRejection>,
    Extension(record): Extension<Arc<Record>>,
) -> Result<StatusCode, Error> {
    drop(record.app.offers.take(&id.map_err(|_| unknown())?)?);
    record.app.service.stir();
    Ok(StatusCode::NO_CONTENT)
}

async fn send(
    path: Result<Path<(String, usize)>, PathRejection>,
    Extension(record): Extension<Arc<Record>>,
    Extension(line): Extension<Line>,
) -> Result<Response, Error> {
    let Path((id, skipped)) = path.map_err(|_| unknown())?;
    let app = record.app.clone();
    let pieces = Box::pin(pieces(app.clone(), app.offers.take(&id)?, skipped));
    let (progress, watched) = watch::channel(());
    tokio::spawn(watch_reader(app, watched, line));
    let frames = stream::unfold((pieces, progress, record), |(mut pieces, progress, record)| async {
        let piece = timeout(BEAT, pieces.next()).await.unwrap_or(Some(Vec::new()))?;
        progress.send_replace(());
        let frame = [(piece.len() as u32).to_le_bytes().to_vec(), piece];
        Some((
            stream::iter(frame.map(|part| Ok::<_, Infallible>(Bytes::from(part)))),
            (pieces, progress, record),
        ))
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(frames.flatten())).into_response())
}

/// Waits for its turn, and then claims the state.
fn pieces(app: Arc<App>, offer: Offer, skipped: usize) -> impl Stream<Item = Vec<u8>> {
    let claim = async move {
        let turn = app.offers.turns.clone().acquire_owned().await;
        let (pieces, channel) = mpsc::channel(CHANNEL);
        // State that has expired meanwhile ends the stream early.
        drop(offer.send(Claim { skipped, pieces }));
        stream::unfold((app, channel, turn), |(app, mut channel, turn)| async {
            app.service.stir();
            Some((channel.recv().await?, (app, channel, turn)))
        })
    };
    stream::once(claim).flatten()
}

/// Hangs up on a reader that has stalled while no turn is free.
async fn watch_reader(app: Arc<App>, mut progress: watch::Receiver<()>, line: Line) {
    loop {
        match timeout(app.settings.peer_timeout, progress.changed()).await {
            Ok(Err(_)) => return,
            Err(_) if app.offers.turns.available_permits() == 0 => break,
            _ => {}
        }
    }
    log::warn!("a worker that stalled in fetching state was dropped");
    line.0.notify_one();
}
