//! Internal to Forebay: the pages and blocks that hold what a sequence remembers.
//!
//! State can be forked but never cut back, since windows and cells forget the positions before.

use std::sync::{Arc, Mutex, PoisonError};

use forebay_device::{BlockId, PageId, Segment, StatePart, StateSize};
use forebay_program::PAGE;

/// Why state is not to be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The plan's pages or blocks are all in use.
    #[error("the state that the plan reserved is all in use; end a sequence first")]
    Exhausted,
    /// A step began and did not finish.
    #[error("this sequence's state was lost when a step failed or was stopped; start it again")]
    Broken,
    /// A copy failed.
    #[error(transparent)]
    Device(#[from] forebay_device::Error),
}

/// The devices that hold a model's state, as one. The methods are those of [`forebay_device::Device`].
#[allow(missing_docs)]
pub trait Store {
    fn copy_page(&mut self, from: PageId, to: PageId) -> Copied;
    fn set_block(&mut self, from: Option<BlockId>, to: BlockId) -> Copied;
    fn read_state(&mut self, part: StatePart, offset: usize, out: &mut [u8]) -> Copied;
    fn write_state(&mut self, part: StatePart, offset: usize, bytes: &[u8]) -> Copied;
}

/// The outcome of a copy.
pub type Copied = Result<(), forebay_device::Error>;

/// Unused indices. The latest returned is the next taken, so that little memory is touched.
#[derive(Clone)]
struct FreeList(Arc<Mutex<Vec<usize>>>);

/// An index that goes back to its list when dropped.
struct Held {
    index: usize,
    home: FreeList,
}

impl FreeList {
    fn new(count: usize) -> Self {
        Self(Arc::new(Mutex::new((0..count).rev().collect())))
    }

    fn len(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    fn take(&self) -> Result<Held, Error> {
        let index = self.0.lock().unwrap_or_else(PoisonError::into_inner).pop().ok_or(Error::Exhausted)?;
        Ok(Held { index, home: self.clone() })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.home.0.lock().unwrap_or_else(PoisonError::into_inner).push(self.index);
    }
}

/// A page of logs, which is free again when its last holder drops it.
#[derive(Clone)]
pub struct Page(Arc<Held>);

impl Page {
    /// Where it lies.
    pub fn id(&self) -> PageId {
        PageId(self.0.index)
    }

    /// Whether it has another holder.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// Hands out a device's pages and blocks. Its clones hand out the same ones.
#[derive(Clone)]
pub struct Pool {
    pages: FreeList,
    blocks: FreeList,
}

/// The tokens that a model has read, and its state after them. Dropping it frees the state.
pub struct Sequence {
    /// With those of steps that have begun and not finished.
    tokens: Vec<u32>,
    committed: usize,
    /// Full pages may be shared with other sequences. Others may only read the one that has room.
    pages: Vec<Page>,
    block: Held,
}

impl Pool {
    /// For a device with pools of this size.
    pub fn new(size: StateSize) -> Self {
        Self { pages: FreeList::new(size.pages), blocks: FreeList::new(size.blocks) }
    }

    /// The pages and blocks that nothing holds.
    pub fn free(&self) -> StateSize {
        StateSize { pages: self.pages.len(), blocks: self.blocks.len() }
    }

    /// A page with any contents.
    pub fn page(&self) -> Result<Page, Error> {
        Ok(Page(Arc::new(self.pages.take()?)))
    }

    /// A sequence whose pages hold these tokens' logs. The caller fills its block.
    pub fn assemble(&self, tokens: &[u32], pages: Vec<Page>) -> Result<Sequence, Error> {
        assert_eq!(pages.len(), tokens.len().div_ceil(PAGE));
        Ok(Sequence { tokens: tokens.to_vec(), committed: tokens.len(), pages, block: self.blocks.take()? })
    }

    /// An empty sequence.
    pub fn start(&self, device: &mut dyn Store) -> Result<Sequence, Error> {
        let sequence = self.assemble(&[], Vec::new())?;
        device.set_block(None, sequence.block())?;
        Ok(sequence)
    }

    /// An independent copy, which shares the full pages.
    pub fn fork(&self, device: &mut dyn Store, from: &Sequence) -> Result<Sequence, Error> {
        from.check()?;
        let full = from.tokens.len() / PAGE;
        let mut pages = from.pages[..full].to_vec();
        if !from.tokens.len().is_multiple_of(PAGE) {
            let page = self.page()?;
            device.copy_page(from.pages[full].id(), page.id())?;
            pages.push(page);
        }
        let fork = self.assemble(&from.tokens, pages)?;
        device.set_block(Some(from.block()), fork.block())?;
        Ok(fork)
    }

    /// Makes room for `count` more tokens.
    pub fn reserve(&self, sequence: &mut Sequence, count: usize) -> Result<(), Error> {
        sequence.check()?;
        while sequence.pages.len() * PAGE < sequence.tokens.len() + count {
            sequence.pages.push(self.page()?);
        }
        Ok(())
    }
}

impl Sequence {
    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[..self.committed]
    }

    /// Those, and then the tokens of steps under way.
    pub fn opened(&self) -> &[u32] {
        &self.tokens
    }

    /// The pages of its tokens, and then those reserved.
    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    /// Its windows and cells.
    pub fn block(&self) -> BlockId {
        BlockId(self.block.index)
    }

    /// Fails if a step left the state half written.
    pub fn check(&self) -> Result<(), Error> {
        if self.committed < self.tokens.len() { Err(Error::Broken) } else { Ok(()) }
    }

    /// Gives reserved positions to tokens, which are rows of a step from `first_row`. The sequence is broken until
    /// all that were opened are committed.
    pub fn open(&mut self, first_row: usize, tokens: &[u32]) -> Segment {
        let position = self.tokens.len();
        self.tokens.extend_from_slice(tokens);
        let pages = self.pages[..self.tokens.len().div_ceil(PAGE)].iter().map(Page::id).collect();
        Segment { rows: first_row..first_row + tokens.len(), position, pages, block: self.block() }
    }

    /// Records that a step has finished, with this many tokens.
    pub fn commit(&mut self, count: usize) {
        self.committed += count;
    }
}
