//! OpenAI's Responses API, without anything that needs stored responses.

mod input;
mod output;
mod request;
mod tools;
mod wire;

use axum::response::Response;

use crate::http::{Error, Exchange};
use output::Writer;

pub async fn create(mut exchange: Exchange) -> Result<Response, Error> {
    let model = exchange.service().name().to_owned();
    let asked = exchange.read(|body| request::parse(body, model)).await?;
    let replies = exchange.submit(asked.request).await;
    let replies =
        replies.map_err(|it| it.renaming("messages", "input").renaming("response_format", "text.format"))?;
    let mut writer = Writer::new(asked.echo, asked.names, replies.prompt_tokens);
    if asked.stream {
        return Ok(replies.stream(writer));
    }
    replies.gather(|_, event| writer.take(event, &mut None)).await?;
    exchange.json(&writer.response())
}
