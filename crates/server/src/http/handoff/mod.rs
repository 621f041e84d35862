//! Hand-offs between workers: the field `kv_transfer_params`, and the state's way over HTTP.
//!
//! A body is a run of frames: a length of four bytes, little-endian, and a piece of that length. An empty
//! frame says that the sender is alive and its engine busy.

mod fetch;
mod offer;
mod peer;

use std::sync::Arc;

use forebay_scheduler::{Handoff, Hold};
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub use offer::{Line, Offers, routes};
pub use peer::Peer;

use super::App;
use super::record::Record;
use crate::api::fields::{Field, Fields, Items};
use crate::request::Failure;

const FIELD: &str = "kv_transfer_params";

/// The start of the paths under which state is held.
pub const PATH: &str = "/handoff/";

/// Names held state, and is all that it takes to read it beside the API key.
type Id = [u8; 16];

fn parse_id(text: &str) -> Option<Id> {
    hex::FromHex::from_hex(text).ok()
}

/// What a request asks of this worker, and what has been arranged for its prompts so far.
#[derive(Default)]
pub enum Role {
    #[default]
    Alone,
    Prefill(Vec<offer::Offer>, Arc<()>),
    Decode {
        /// Or why there is none.
        peer: Result<Peer, String>,
        /// One for each prompt that is still to be queued, the next one last.
        ids: Vec<Id>,
        fetches: Vec<fetch::Order>,
        /// The tokens of all prompts that the prefill worker did not compute either.
        cached: Option<usize>,
    },
}

impl Role {
    pub fn read(body: &Fields, peers: &[Peer]) -> Result<Self, Failure> {
        let Some(params) = body.optional::<Fields>(FIELD)? else { return Ok(Self::Alone) };
        if params.flag("do_remote_decode")? {
            let is_plain = !body.flag("stream")? && body.integer("n", 1..=usize::MAX)?.unwrap_or(1) == 1;
            let complaint = "cannot go with `stream`, or with `n` above 1, since it writes no reply";
            return if is_plain {
                Ok(Self::Prefill(Vec::new(), Arc::default()))
            } else {
                Err(params.invalid("do_remote_decode", complaint))
            };
        }
        if !params.flag("do_remote_prefill")? {
            return Ok(Self::Alone);
        }
        let id = |field: Field| {
            field.value.as_str().and_then(parse_id).ok_or_else(|| field.invalid("must be 32 hex digits"))
        };
        let ids = params.optional::<Items>("remote_ids")?.unwrap_or_default();
        let mut ids = ids.take(crate::api::MAX_CHOICES).map(id).collect::<Result<Vec<_>, _>>()?;
        ids.reverse();
        // Only what has passed as a URL reaches the log.
        let peer = match params.optional::<&str>("remote_url")?.and_then(|url| url.parse().ok()) {
            Some(named) if peers.contains(&named) => Ok(named),
            Some(named) => Err(format!("{named} is not among this worker's --peer URLs")),
            None => Err(format!("`{FIELD}` has no `remote_url` that a Forebay worker wrote")),
        };
        let cached = params.integer("remote_cached_tokens", 0..=usize::MAX)?;
        Ok(Self::Decode { peer, ids, fetches: Vec::new(), cached })
    }

    /// The most tokens that the answer may call cached. State that was handed over was not computed here,
    /// but a client is told what its request cost in all.
    pub fn most_cached(&self) -> usize {
        if let Self::Decode { cached: Some(cached), .. } = self { *cached } else { usize::MAX }
    }

    /// The part of the request's next prompt.
    pub fn next(&mut self, app: &App) -> Option<Handoff> {
        match self {
            Self::Alone => None,
            Self::Prefill(offers, request) => {
                let (offer, claim) = oneshot::channel();
                offers.push(offer);
                let (lifetime, grace) = (app.settings.hold, app.settings.peer_timeout);
                Some(Handoff::Hold(Hold { claim, lifetime, grace, request: request.clone() }))
            }
            Self::Decode { peer, ids, fetches, .. } => {
                let lacking = || format!("`{FIELD}` has no id for it");
                let (fetch, order) =
                    fetch::prepare(peer.clone().and_then(|it| Ok((it, ids.pop().ok_or_else(lacking)?))));
                fetches.extend(order);
                Some(Handoff::Fetch(fetch))
            }
        }
    }

    /// All the prompts were queued. Until now the peer's state was left alone, for a retry elsewhere.
    pub fn start(&mut self, app: &Arc<App>) {
        if let Self::Decode { fetches, .. } = self {
            fetches.drain(..).for_each(|order| drop(tokio::spawn(order.run(app.clone()))));
        }
    }

    /// Adds to a whole answer what the decode worker needs. This worker goes by the name that the router used.
    pub fn conclude(self, record: &Record, host: Option<&str>, answer: &mut String) -> Result<(), Failure> {
        let Self::Prefill(offers, _) = self else { return Ok(()) };
        if offers.is_empty() {
            return Ok(());
        }
        let ids = offers.into_iter().map(|offer| record.app.offers.publish(offer).map(hex::encode));
        let params: Value = json!({
            "do_remote_prefill": true,
            "do_remote_decode": false,
            "remote_url": host.map(|host| format!("http://{host}")),
            "remote_ids": ids.collect::<Result<Vec<_>, _>>()?,
            "remote_cached_tokens": record.notes().cached_tokens,
        });
        assert_eq!(answer.pop(), Some('}'), "every answer is an object");
        answer.push_str(&format!(",\"{FIELD}\":{params}}}"));
        Ok(())
    }
}
