//! The sender's side.

use std::collections::VecDeque;
use std::mem::take;
use std::ops::Range;

use forebay_device::{StateLayout, StatePart};
use forebay_program::{LogId, PAGE, Program};
use forebay_state::{Error, Page, Sequence, Store};

use super::{STATE_IN_PIECE, labels};
use crate::Prefixes;
use crate::record::{self, Encoder};
use crate::tiers::Loan;
use crate::tree::{self, Key, Kind, Label};

const IN_MEMORY: &str = "writing to memory cannot fail";

/// State that is kept for another engine, whatever the cache forgets. Each part is freed once it is sent.
pub struct Outgoing {
    /// Until it is sent.
    root: Option<Key>,
    records: VecDeque<(Label, Place)>,
    /// The first record's, with the bytes of state that it has had.
    encoder: Option<(Encoder<Vec<u8>>, usize)>,
    layout: StateLayout,
    /// What the tokens leave unused of the last page. Another conversation's state may lie there.
    unused: Vec<Range<usize>>,
}

enum Place {
    Page(Page),
    Block(Sequence),
    Ram(Loan),
}

impl Place {
    fn read(&self, device: &mut dyn Store, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        match self {
            Self::Page(page) => device.read_state(StatePart::Page(page.id()), offset, out)?,
            Self::Block(sequence) => device.read_state(StatePart::Block(sequence.block()), offset, out)?,
            Self::Ram(loan) => out.copy_from_slice(&loan.bytes[offset..][..out.len()]),
        }
        Ok(())
    }
}

impl Outgoing {
    /// Takes over a sequence's state, where it lies.
    pub fn new(sequence: Sequence, program: &Program, prefixes: &Prefixes, fingerprint: [u8; 16]) -> Self {
        let (root, layout) = (tree::root(fingerprint), prefixes.tiers.layout.clone());
        let len = sequence.tokens().len();
        let unused = program.logs.iter().enumerate().map(|(index, log)| {
            let entry = log.width * layout.precision().log_bytes();
            let byte = |position| layout.log(LogId(index)) + position / log.stride * entry;
            byte(len % PAGE)..byte(PAGE)
        });
        let labels = labels(root, sequence.tokens(), prefixes.needs_snapshots());
        let pages = sequence.pages()[..len.div_ceil(PAGE)].to_vec();
        let places = pages.into_iter().map(Place::Page).chain([Place::Block(sequence)]);
        let (records, unused) = (labels.into_iter().zip(places).collect(), unused.collect());
        Self { root: Some(root), records, encoder: None, layout, unused }
    }

    /// The state that it still holds, wherever that lies.
    pub fn bytes(&self) -> usize {
        self.records.iter().map(|(label, _)| label.kind.bytes(&self.layout)).sum()
    }

    /// Leaves out the first pages. This comes before the first piece.
    pub fn skip(&mut self, pages: usize) {
        let held = self.records.iter().filter(|(label, _)| label.kind == Kind::Page).count();
        self.records.drain(..pages.min(held));
    }

    /// Whether it keeps a block of the device from other sequences.
    pub fn has_block(&self) -> bool {
        matches!(self.records.back(), Some((_, Place::Block(_))))
    }

    /// Whether any of it lies on the device. Parts leave from the end.
    pub fn is_on_device(&self) -> bool {
        matches!(self.records.front(), Some((_, Place::Page(_) | Place::Block(_))))
    }

    /// Moves its last part on the device to the cache's RAM, and says whether there was room. The first
    /// pages are the likeliest to be shared, so moving them would free the least.
    pub fn step_aside(&mut self, device: &mut dyn Store, prefixes: &mut Prefixes) -> Result<bool, Error> {
        let last = self.records.iter_mut().rfind(|(_, place)| !matches!(place, Place::Ram(_)));
        let Some((label, place)) = last else { return Ok(false) };
        let Some(mut loan) = prefixes.tiers.lend(device, label.kind)? else { return Ok(false) };
        place.read(device, 0, &mut loan.bytes)?;
        *place = Place::Ram(loan);
        Ok(true)
    }

    /// Whether the last piece has been taken.
    pub fn is_sent(&self) -> bool {
        self.root.is_none() && self.records.is_empty()
    }

    /// The next piece, of which there must be one.
    pub fn next_piece(&mut self, device: &mut dyn Store) -> Result<Vec<u8>, Error> {
        if let Some(root) = self.root.take() {
            return Ok(root.into());
        }
        let (label, place) = &self.records[0];
        let (mut encoder, start) =
            self.encoder.take().unwrap_or_else(|| (Encoder::new(Vec::new(), label).expect(IN_MEMORY), 0));
        let len = label.kind.bytes(&self.layout);
        let end = len.min(start + STATE_IN_PIECE);
        let mut state = vec![0; end - start];
        place.read(device, start, &mut state)?;
        if label.kind == Kind::Page && label.tokens.len() < PAGE {
            let within = |byte: usize| byte.clamp(start, end) - start;
            self.unused.iter().for_each(|unused| state[within(unused.start)..within(unused.end)].fill(0));
        }
        encoder.out.reserve_exact(state.len() + record::CHECKSUM);
        encoder.write(&state).expect(IN_MEMORY);
        if end == len {
            self.records.pop_front();
            return Ok(encoder.finish().expect(IN_MEMORY));
        }
        let piece = take(&mut encoder.out);
        self.encoder = Some((encoder, end));
        Ok(piece)
    }
}
