//! Internal to Forebay: the HTTP APIs.

mod api;
mod http;
mod request;
mod service;

pub use http::{Peer, Settings, memory_bound, serve};
pub use service::Model;
