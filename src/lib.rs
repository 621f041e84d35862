//! Runs Mixture-of-Experts language models that do not fit in memory.
//!
//! For one model and [`Precision`], the logits are the same bits whatever the memory, the thread
//! count or the chunk, and on the CPU and CUDA alike.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use forebay::{Generation, Message, Model, Options, Piece};
//!
//! let model = Model::open("ibm-granite/granite-3.1-1b-a400m-instruct")?;
//! let options = Options::default();
//! println!("{}", model.plan(&options)?);
//!
//! let mut session = model.load(&options)?;
//! session.chat(&[Message::user("Why is the sea salty?")], &Generation::default(), |piece| {
//!     if let Piece::Text(text) = piece {
//!         print!("{text}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), forebay::Error>(())
//! ```

mod backend;
#[doc(hidden)]
pub mod cli;
mod error;
mod generation;
mod model;
mod options;
mod session;
mod source;

pub use error::{DoesNotFit, Error, Item};
pub use generation::{End, Generation, Message, Piece, Reply};
pub use model::{Model, Plan};
pub use options::{Device, Options, Precision};
pub use session::Session;
