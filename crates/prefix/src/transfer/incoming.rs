//! The receiver's side.

use std::collections::VecDeque;
use std::io;

use forebay_device::{StateLayout, StatePart};
use forebay_program::PAGE;
use forebay_state::{Error, Sequence, Store};

use super::{STATE_IN_PIECE, labels};
use crate::Prefixes;
use crate::record::{self, Decoder};
use crate::tree::{self, Key, Kind, Label};

/// Why state that arrives is of no use.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    /// The sender's fingerprint differs.
    #[error(
        "its state is under another key; give both workers the same weights, version, kind of device for each layer, \
         --precision and --index-topk"
    )]
    Key,
    /// The sender computed another prompt.
    #[error("its state is of other tokens than this request's")]
    Tokens,
    /// The bytes are not what an engine sends.
    #[error("its state is damaged: {0}")]
    Damaged(#[from] io::Error),
    /// A copy failed.
    #[error(transparent)]
    Device(#[from] forebay_device::Error),
}

/// A sequence whose state is arriving. Nothing else sees that state until all of it has been checked.
pub struct Incoming {
    sequence: Sequence,
    /// What the sequence will have read, beyond the pages that were here.
    rest: Vec<u32>,
    /// Until it has been compared.
    root: Option<Key>,
    expected: VecDeque<(Label, StatePart)>,
    /// The first record's, with the bytes of state that it has yielded.
    decoder: Option<(Decoder<VecDeque<u8>>, usize)>,
    layout: StateLayout,
}

impl Incoming {
    /// Prepares for the state of all but the last of these tokens, with the full pages that the cache has of
    /// them. `None` for want of room, as from [`Prefixes::resume`].
    pub fn new(
        device: &mut dyn Store,
        prefixes: &mut Prefixes,
        tokens: &[u32],
        headroom: usize,
        fingerprint: [u8; 16],
    ) -> Result<Option<Self>, Error> {
        let resumed = prefixes.assemble(device, tokens, headroom, Prefixes::find_full_pages)?;
        Ok(resumed.map(|it| it.sequence).map(|sequence| {
            let (root, tokens) = (tree::root(fingerprint), &tokens[..tokens.len() - 1]);
            let part = |(index, label): (usize, Label)| match label.kind {
                Kind::Page => (label, StatePart::Page(sequence.pages()[index].id())),
                Kind::Snapshot(_) => (label, StatePart::Block(sequence.block())),
            };
            let (known, labels) = (sequence.tokens().len(), labels(root, tokens, prefixes.needs_snapshots()));
            let expected = labels.into_iter().enumerate().skip(known / PAGE).map(part).collect();
            let (rest, layout) = (tokens[known..].to_vec(), prefixes.tiers.layout.clone());
            Self { sequence, rest, root: Some(root), expected, decoder: None, layout }
        }))
    }

    /// The first pages, which are not to be sent.
    pub fn skipped(&self) -> usize {
        self.sequence.tokens().len() / PAGE
    }

    /// Whether the last piece has been taken.
    pub fn is_whole(&self) -> bool {
        self.root.is_none() && self.expected.is_empty()
    }

    /// Takes the next piece, of which there must be one. After an error, it is only to be dropped.
    pub fn take(&mut self, device: &mut dyn Store, piece: Vec<u8>) -> Result<(), TransferError> {
        if let Some(root) = self.root.take() {
            return if piece == root { Ok(()) } else { Err(TransferError::Key) };
        }
        let (label, part) = &self.expected[0];
        let (mut decoder, start) = match self.decoder.take() {
            Some((mut decoder, start)) => {
                decoder.input = piece.into();
                (decoder, start)
            }
            None => match Decoder::new(piece.into())? {
                (sent, decoder) if sent == *label => (decoder, 0),
                _ => return Err(TransferError::Tokens),
            },
        };
        let len = self.layout.part_bytes(*part);
        let end = len.min(start + STATE_IN_PIECE);
        if decoder.input.len() != end - start + if end == len { record::CHECKSUM } else { 0 } {
            return Err(io::Error::other("a piece has the wrong length").into());
        }
        let mut state = vec![0; end - start];
        decoder.read(&mut state)?;
        device.write_state(*part, start, &state)?;
        if end == len {
            decoder.finish()?;
            self.expected.pop_front();
        } else {
            decoder.input = VecDeque::new();
            self.decoder = Some((decoder, end));
        }
        Ok(())
    }

    /// The sequence, with room for the last token.
    pub fn finish(mut self) -> Sequence {
        assert!(self.is_whole());
        self.sequence.open(0, &self.rest);
        self.sequence.commit(self.rest.len());
        self.sequence
    }
}
