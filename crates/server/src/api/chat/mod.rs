//! OpenAI's Chat Completions API.

mod reply;
mod request;

use axum::response::Response;

use super::choices;
use crate::http::{Error, Exchange};

pub async fn create(mut exchange: Exchange) -> Result<Response, Error> {
    let (request, shape) = exchange.read(request::parse).await?;
    let replies = exchange.submit(request).await?;
    choices::answer::<reply::Reply>(exchange, replies, shape).await
}
