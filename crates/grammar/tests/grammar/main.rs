//! Guides against the reply's parser and a validator of their own.

mod limits;
mod replies;
mod rig;
mod schemas;
mod valid;
mod walks;
