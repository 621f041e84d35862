//! Internal to Forebay: the HTTP APIs.

mod request;
