//! Runs Mixture-of-Experts language models that do not fit in memory.
//!
//! For one model and [`Precision`], the logits are the same bits whatever the memory, the thread
//! count or the chunk, and on the CPU and CUDA alike.
//!
//! ```no_run
//! use std::io::Write;
//! use std::ops::ControlFlow;
//!
//! use forebay::{Generation, Message, Model, Options, Piece};
//!
//! let (name, options) = ("ibm-granite/granite-3.1-1b-a400m-instruct", Options::default());
//! println!("{}", Model::preview(name, &options)?);
//!
//! let mut session = Model::open(name)?.load(&options)?;
//! session.chat(&[Message::user("Why is the sea salty?")], &Generation::default(), |piece| {
//!     if let Piece::Text(text) = piece {
//!         print!("{text}");
//!         std::io::stdout().flush().ok();
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), forebay::Error>(())
//! ```
//!
//! | To | Call |
//! |---|---|
//! | See what would go where, before a download | [`Model::preview`] |
//! | Download a model if need be, and check its headers | [`Model::open`] |
//! | Bound the memory, or choose devices | [`Model::load`] with [`Options`] |
//! | Reply to a conversation, or continue a text | [`Session::chat`], [`Session::complete`] |
//! | Stream a reply, or stop it | Their listener, which hears each [`Piece`] |
//!
//! Calls block, and need no async runtime. Warnings, such as that of a slower fallback, go to the
//! [`log`] crate.

mod backend;
#[doc(hidden)]
pub mod cli;
mod error;
mod generation;
mod model;
mod options;
mod session;
mod source;
mod verify;

pub use error::{DoesNotFit, Error, Item};
pub use generation::{End, Generation, Message, Piece, Reply};
pub use model::{Model, Plan};
pub use options::{Device, Options, Precision, Split};
pub use session::Session;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
