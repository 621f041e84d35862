//! Tokenizers and prompt formats, loaded from files as a user's would be.

mod chat;
mod conversations;
mod fetched;
mod model;
mod replies;
mod shared;
mod tokenizer;
