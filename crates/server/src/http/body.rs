//! Reads and parses bodies, inside a fixed amount of memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::{Error, json, limits};

pub struct Bodies {
    max_bytes: usize,
    max_cost: usize,
    /// A permit for each byte that has arrived, so a client that stalls holds only what it has sent.
    arrived: Semaphore,
    /// Room for one more whole body. Without it, bodies that had half arrived could wait for each other.
    spare: Semaphore,
    /// A permit for each byte of the parsed values.
    parsed: Arc<Semaphore>,
}

/// Room for a parsed body and for one request that is made from it. Keep it until that is submitted.
pub struct Room {
    _permit: OwnedSemaphorePermit,
}

impl Bodies {
    pub fn new(context: usize) -> Self {
        let (max_bytes, max_cost) = (limits::body(context), limits::parsed(context));
        Self {
            max_bytes,
            max_cost,
            arrived: Semaphore::new(max_bytes),
            spare: Semaphore::new(1),
            parsed: Arc::new(Semaphore::new(max_cost)),
        }
    }

    /// Waits for room whenever there is none. That wait does not count against `time`.
    pub async fn read(&self, body: Body, time: Duration) -> Result<(Value, Room), Error> {
        let too_long = || too_large(format!("the body is longer than the limit of {} bytes", self.max_bytes));
        let declared = body.size_hint().lower();
        if declared > self.max_bytes as u64 {
            return Err(too_long());
        }

        let mut chunks = body.into_data_stream();
        let mut text = Vec::with_capacity(declared as usize);
        let mut share = self.arrived.acquire_many(0).await.map_err(|_| Error::stopping())?;
        let mut spare = None;
        let mut deadline = Instant::now() + time;
        while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(|_| too_slow(time))? {
            let chunk = chunk.map_err(|cause| invalid(format!("the body could not be read: {cause}")))?;
            if text.len() + chunk.len() > self.max_bytes {
                return Err(too_long());
            }
            if spare.is_none() {
                let asked = Instant::now();
                tokio::select! {
                    biased;
                    Ok(more) = self.arrived.acquire_many(chunk.len() as u32) => share.merge(more),
                    Ok(whole) = self.spare.acquire() => spare = Some(whole),
                }
                deadline += asked.elapsed();
            }
            text.extend_from_slice(&chunk);
        }

        let cost = json::prepare(&mut text)?;
        if cost > self.max_cost {
            return Err(too_large(format!(
                "the body has too many JSON values: parsed, it would take {cost} bytes, and the limit is {}",
                self.max_cost
            )));
        }
        let permit = self.parsed.clone().acquire_many_owned(cost as u32).await;
        let room = Room { _permit: permit.map_err(|_| Error::stopping())? };
        let value = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|cause| invalid(format!("the body is not valid JSON: {cause}")))?;
        Ok((value, room))
    }
}

fn invalid(message: String) -> Error {
    Error::new(StatusCode::BAD_REQUEST, "invalid_json", message)
}

fn too_large(message: String) -> Error {
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

fn too_slow(time: Duration) -> Error {
    let message = format!("the body did not arrive within {time:?}");
    Error::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}
