//! A sequence's state on its way to another engine, in pieces that each take a moment to copy.
//!
//! The first piece is the root of the sender's keys. The [records](crate::record) of the pages follow, and then
//! the snapshot's if the model has one. A piece has up to [`STATE_IN_PIECE`] bytes of one record's state, with
//! the record's header if they are its first, and its checksum if they are its last.

mod incoming;
mod outgoing;

use forebay_program::PAGE;

pub use incoming::{Incoming, TransferError};
pub use outgoing::Outgoing;

use crate::record;
use crate::tree::{Key, Kind, Label, Occasion};

const STATE_IN_PIECE: usize = 256 << 10;

/// The size of the longest piece.
pub const PIECE: usize = STATE_IN_PIECE + record::overhead(PAGE);

/// The labels of these tokens' pages, and then of their snapshot.
fn labels(root: Key, tokens: &[u32], with_snapshot: bool) -> Vec<Label> {
    let mut parent = root;
    let page = |tokens: &[u32]| {
        let label = Label { parent, kind: Kind::Page, tokens: tokens.into() };
        parent = label.key();
        label
    };
    let mut labels: Vec<_> = tokens.chunks(PAGE).map(page).collect();
    let last = labels.last().filter(|_| with_snapshot).cloned();
    labels.extend(last.map(|page| Label { kind: Kind::Snapshot(Occasion::Prompt), ..page }));
    labels
}
