//! Tokenizers and prompt formats, loaded from files as a user's would be.

mod chat;
mod fetched;
mod model;
mod shared;
mod tokenizer;
