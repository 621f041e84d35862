//! The routes that belong to no API, and what every request passes through.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, VARY, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use forebay_scheduler::Figure;
use futures_util::FutureExt;
use serde_json::{Value, json};

use super::record::Record;
use super::{App, Error, Exchange, handoff, metrics, page, status};
use crate::api;

pub fn router(app: Arc<App>, apis: Router) -> Router {
    apis.route("/", get(root))
        .merge(page::routes())
        .merge(handoff::routes())
        .route("/status", get(status::status))
        .route("/version", get(version))
        .route("/health", get(async |exchange: Exchange| exchange.json(&json!({"status": "ok"}))))
        .route("/metrics", get(figures).with_state(app.clone()))
        .fallback(async || {
            let message = "there is no such route; the APIs are under /v1, as in /v1/chat/completions";
            Error::new(StatusCode::NOT_FOUND, "not_found", message)
        })
        .method_not_allowed_fallback(async || {
            let message = "this route takes another method; the Allow header names it";
            Error::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
        .layer(from_fn_with_state(app, attend))
}

async fn root(headers: HeaderMap, exchange: Exchange) -> impl IntoResponse {
    let answer = if page::is_wanted(&headers) { Ok(page::index()) } else { version(exchange).await };
    ([(VARY, "accept")], answer)
}

async fn version(exchange: Exchange) -> Result<Response, Error> {
    exchange.json(&json!({"name": "forebay", "version": env!("CARGO_PKG_VERSION")}))
}

async fn figures(State(app): State<Arc<App>>) -> Result<Response, Error> {
    let mut figures = app.service.figures();
    figures.push(Figure {
        name: "http_requests_open",
        help: "Requests under way, besides this one.",
        tier: None,
        value: (app.under_way.load(Relaxed) - 1) as f64,
    });
    let page = app.metrics.render(figures).map_err(|_| Error::panic())?;
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response())
}

async fn attend(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str);
    let record = Record::new(app.clone(), route);
    let shape = api::error_shape(request.uri().path(), request.headers());
    let has_body = !request.body().is_end_stream();
    request.extensions_mut().insert(record.clone());

    let answer = async {
        admit(&app, &request)?;
        tokio::select! {
            biased;
            response = AssertUnwindSafe(next.run(request)).catch_unwind() => response.map_err(|_| Error::panic()),
            () = app.closing() => Err(Error::stopping()),
        }
    };
    let mut response = answer.await.into_response();

    let mut notes = record.notes();
    notes.status = Some(response.status());
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        notes.fail(&error);
        response = refusal(&error, &shape(&error));
    }
    // The rest of the body is in the way of another request.
    if has_body && !notes.body_read {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn admit(app: &App, request: &Request) -> Result<(), Error> {
    app.guard.check_origin(request.headers())?;
    if !matches!(request.uri().path(), "/health" | "/version") && !page::is_asked_for(request) {
        app.guard.check_key(request.headers())?;
    }
    // A hand-off belongs to a request that was taken before.
    let is_new = !request.uri().path().starts_with(handoff::PATH);
    if is_new && app.stopping.load(Relaxed) { Err(Error::stopping()) } else { Ok(()) }
}

fn refusal(error: &Error, body: &Value) -> Response {
    let advice = match error.status {
        StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
        StatusCode::TOO_MANY_REQUESTS => Some([(RETRY_AFTER, "1")]),
        StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "5")]),
        _ => None,
    };
    (error.status, advice, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
