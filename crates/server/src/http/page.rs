//! The page's files. They say nothing of this server, so they need no key.

use axum::Router;
use axum::extract::Request;
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

/// The page loads only these files and speaks only to this server, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        &[$($((concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name))),)+)+]
    };
}

/// Paths, media types and contents.
const FILES: &[(&str, &str, &str)] = files! {
    "text/css; charset=utf-8": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript; charset=utf-8":
        "api.js" "chat.js" "dom.js" "inline.js" "main.js" "map.js" "markdown.js" "panels.js";
};

fn file(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

pub fn index() -> Response {
    file("text/html; charset=utf-8", include_str!("../../page/index.html"))
}

pub fn routes() -> Router {
    let add = |router: Router, &(path, kind, text)| router.route(path, get(async move || file(kind, text)));
    FILES.iter().fold(Router::new(), add)
}

/// A client that asks for JSON by name gets the version instead.
pub fn is_wanted(headers: &HeaderMap) -> bool {
    let lists = headers.get_all(ACCEPT).into_iter().filter_map(|list| list.to_str().ok());
    let mut kinds = lists.flat_map(|list| list.split(',')).filter_map(|kind| kind.split(';').next());
    !kinds.any(|kind| kind.trim().eq_ignore_ascii_case("application/json"))
}

/// Whether a request is for the page or one of its files.
pub fn is_asked_for(request: &Request) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
        && match request.uri().path() {
            "/" => is_wanted(request.headers()),
            path => FILES.iter().any(|file| file.0 == path),
        }
}
