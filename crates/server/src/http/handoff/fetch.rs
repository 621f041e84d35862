//! The decode worker's side. It speaks to the peer's own address, so no proxy or redirect can lead elsewhere.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::{Method, Request, Response, StatusCode};
use forebay_scheduler::{CHANNEL, Fetch, PIECE};
use futures_util::StreamExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Id, PATH, Peer};
use crate::http::App;

/// What a connection reads at a time.
const BUFFER: usize = 64 << 10;

/// A permit for each peer that is being told of state that is not needed. Beyond these, it is left to expire.
static RELEASES: Semaphore = Semaphore::const_new(64);

/// The connections' end of a [`Fetch`].
pub struct Order {
    peer: Peer,
    id: Id,
    begin: oneshot::Receiver<usize>,
    pieces: mpsc::Sender<Result<Vec<u8>, String>>,
}

/// A fetch without a source fails in the scheduler, as any other does.
pub fn prepare(source: Result<(Peer, Id), String>) -> (Fetch, Option<Order>) {
    let ((begin, begun), (sender, pieces)) = (oneshot::channel(), mpsc::channel(CHANNEL));
    match source {
        Ok((peer, id)) => (
            Fetch { peer: peer.to_string(), begin, pieces },
            Some(Order { peer, id, begin: begun, pieces: sender }),
        ),
        Err(cause) => {
            sender.try_send(Err(cause)).expect("the channel is new");
            (Fetch { peer: "another worker".into(), begin, pieces }, None)
        }
    }
}

impl Order {
    pub async fn run(mut self, app: Arc<App>) {
        let Ok(skipped) = (&mut self.begin).await else {
            if let Ok(_permit) = RELEASES.try_acquire() {
                let mut connection = JoinSet::new();
                drop(
                    timeout(app.settings.peer_timeout, self.ask(&app, Method::DELETE, "", &mut connection))
                        .await,
                );
            }
            return;
        };
        let cause = tokio::select! {
            () = self.pieces.closed() => return,
            ended = timeout(app.settings.hold, self.relay(&app, skipped)) => match ended {
                Ok(Err(cause)) => cause,
                Err(_) => "its state did not arrive within --hold-time".into(),
            },
        };
        // The scheduler reads this only if the state was not whole by now.
        drop(self.pieces.send(Err(cause)).await);
        app.service.stir();
    }

    /// The connection lasts as long as its set.
    async fn ask(
        &self,
        app: &App,
        method: Method,
        tail: &str,
        connection: &mut JoinSet<()>,
    ) -> Result<Response<Incoming>, String> {
        let unreachable = |cause: &dyn std::fmt::Display| format!("it cannot be reached: {cause}");
        let path = format!("{PATH}{}{tail}", hex::encode(self.id));
        let mut request = Request::builder().method(method).uri(path).header(HOST, &self.peer.authority);
        if let Some(key) = &app.settings.api_key {
            request = request.header(AUTHORIZATION, format!("Bearer {key}"));
        }
        let request = request.body(Body::empty()).map_err(|cause| unreachable(&cause))?;
        let socket = TcpStream::connect(&self.peer.authority).await.map_err(|cause| unreachable(&cause))?;
        let handshake = http1::Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(socket));
        let (mut sender, driver) = handshake.await.map_err(|cause| unreachable(&cause))?;
        // Its errors reach the response or the body.
        connection.spawn(async { drop(driver.await) });
        sender.send_request(request).await.map_err(|cause| unreachable(&cause))
    }

    /// Passes pieces on until none comes. Only the scheduler knows which is the last.
    async fn relay(&self, app: &App, skipped: usize) -> Result<std::convert::Infallible, String> {
        let (time, mut connection) = (app.settings.peer_timeout, JoinSet::new());
        let response =
            in_time(time, self.ask(app, Method::GET, &format!("/{skipped}"), &mut connection)).await?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Err("it does not hold the state, which may have expired".into()),
            StatusCode::UNAUTHORIZED => {
                return Err("it refuses the key; give all workers one --api-key".into());
            }
            status => return Err(format!("it answered with the status {status}")),
        }
        let mut frames =
            Frames { body: Body::new(response.into_body()).into_data_stream(), unread: Bytes::new() };
        loop {
            let piece = in_time(time, frames.next()).await?;
            if !piece.is_empty() {
                drop(self.pieces.send(Ok(piece)).await);
                app.service.stir();
            }
        }
    }
}

async fn in_time<T>(time: Duration, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(time, work)
        .await
        .unwrap_or_else(|_| Err(format!("it stalled for the --peer-timeout of {time:?}")))
}

struct Frames {
    body: BodyDataStream,
    unread: Bytes,
}

impl Frames {
    async fn next(&mut self) -> Result<Vec<u8>, String> {
        let len = u32::from_le_bytes(self.read(4).await?.try_into().expect("four bytes were read")) as usize;
        if len > PIECE {
            return Err("its state is damaged: a piece is too long".into());
        }
        self.read(len).await
    }

    async fn read(&mut self, len: usize) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            if self.unread.is_empty() {
                self.unread = self.body.next().await.and_then(Result::ok).ok_or("its state was cut short")?;
            }
            bytes.extend_from_slice(&self.unread.split_to(self.unread.len().min(len - bytes.len())));
        }
        Ok(bytes)
    }
}
