//! Saving sequences, and starting others from them.

use std::cmp::Reverse;

use forebay_device::{StateLayout, StatePart};
use forebay_program::PAGE;
use forebay_state::{Error, Page, Pool, Sequence, Store};

use crate::Folder;
use crate::tiers::{MOST_ENTRIES, PASSAGE, Tiers};
use crate::tree::{self, Key, Kind, Label, Occasion, Path, Tree};

/// A sequence that has read a start of the tokens asked for.
pub struct Resumed {
    /// It has room for all of them.
    pub sequence: Sequence,
    /// How many of the tokens the cache has seen in an earlier sequence, with a snapshot or not.
    pub common: usize,
}

/// What the cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Pages of the device that only the cache holds.
    pub idle_pages: usize,
    /// Their size.
    pub device_bytes: u64,
    /// Pages and snapshots in RAM.
    pub ram_bytes: u64,
    /// The folder's records, those of other models included.
    pub disk_bytes: u64,
}

/// The prefix cache of one engine.
pub struct Prefixes {
    pool: Pool,
    pub(crate) tiers: Tiers,
    most_idle: usize,
}

impl Prefixes {
    /// The RAM that it needs beside the state itself: tokens and indexes, and a buffer.
    pub const BOOKKEEPING: usize = MOST_ENTRIES * (PAGE * size_of::<u32>() + 512) + PASSAGE;

    /// Keeps up to a `context` of idle pages on the device, and `ram` bytes in RAM. The folder comes with
    /// the engine's fingerprint.
    pub fn new(
        pool: Pool,
        layout: StateLayout,
        context: usize,
        ram: usize,
        folder: Option<(Folder, [u8; 16])>,
    ) -> Self {
        let (folder, fingerprint) = folder.unzip();
        if ram < layout.block_bytes() && folder.is_none() {
            let mib = layout.block_bytes().div_ceil(1 << 20);
            log::warn!(
                "no prompt will be reused, since a snapshot takes {mib} MiB; raise --prefix-cache, or give --state-dir"
            );
        }
        let root = tree::root(fingerprint.unwrap_or_default());
        Self {
            pool,
            tiers: Tiers::new(Tree::new(root), layout, ram, folder),
            most_idle: context.div_ceil(PAGE),
        }
    }

    /// Whether the model resumes only where a snapshot was taken.
    pub fn needs_snapshots(&self) -> bool {
        self.tiers.layout.block_bytes() > 0
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        let idle_pages = self.tiers.idle().count();
        Usage {
            idle_pages,
            device_bytes: (idle_pages * self.tiers.layout.page_bytes()) as u64,
            ram_bytes: self.tiers.ram_bytes as u64,
            disk_bytes: self.tiers.folder.as_ref().map_or(0, Folder::bytes),
        }
    }

    /// The way to the furthest position before the last token at which a sequence can start, and that position.
    fn find(&self, tokens: &[u32]) -> (Path, usize) {
        let tree = &self.tiers.tree;
        let mut path = tree.find(&tokens[..tokens.len() - 1]);
        let snapshot = path.snapshots.last().and_then(|key| tree.get(key));
        let reach = if self.needs_snapshots() { snapshot.map_or(0, |entry| entry.end) } else { path.common };
        path.pages.truncate(reach.div_ceil(PAGE));
        (path, reach)
    }

    /// The same for the full pages alone, which are of use with a snapshot from elsewhere.
    pub(crate) fn find_full_pages(&self, tokens: &[u32]) -> (Path, usize) {
        let mut path = self.tiers.tree.find(&tokens[..tokens.len() - 1]);
        path.pages.truncate(path.common / PAGE);
        path.snapshots.clear();
        let reach = path.pages.len() * PAGE;
        (path, reach)
    }

    /// Ages all that it holds by some tokens that were computed.
    pub fn age(&mut self, tokens: usize) {
        self.tiers.tree.advance(tokens);
    }

    /// How many of these tokens [`Prefixes::resume`] would find read.
    pub fn reach(&self, tokens: &[u32]) -> usize {
        self.find(tokens).1
    }

    /// Starts a sequence as far into these tokens as possible, but before the last. `None` if the device
    /// lacks a block, or pages for all the tokens and `headroom` pages more.
    pub fn resume(
        &mut self,
        device: &mut dyn Store,
        tokens: &[u32],
        headroom: usize,
    ) -> Result<Option<Resumed>, Error> {
        self.assemble(device, tokens, headroom, Self::find)
    }

    pub(crate) fn assemble(
        &mut self,
        device: &mut dyn Store,
        tokens: &[u32],
        headroom: usize,
        find: fn(&Self, &[u32]) -> (Path, usize),
    ) -> Result<Option<Resumed>, Error> {
        loop {
            let (path, reach) = find(self, tokens);
            let held: Vec<_> = path.pages.iter().map(|key| self.tiers.device.get(key).cloned()).collect();
            let shared = held[..reach / PAGE].iter().flatten().count();
            let (free, needed) = (self.pool.free(), tokens.len().div_ceil(PAGE) - shared + headroom);
            if free.blocks == 0 || free.pages + self.tiers.idle().count() < needed {
                return Ok(None);
            }
            // A request ages the others even if it computes little.
            self.age(PAGE);
            let ends = path.pages.last().into_iter().chain(path.snapshots.last());
            ends.for_each(|&key| self.tiers.tree.touch(key, reach));

            self.tiers.pinned = path.pages.iter().chain(path.snapshots.last()).copied().collect();
            let restored = self.restore(device, &tokens[..reach], &path, held);
            self.tiers.pinned.clear();
            if let Some(mut sequence) = restored? {
                self.reserve(device, &mut sequence, tokens.len() - reach)?;
                return Ok(Some(Resumed { sequence, common: path.common }));
            }
        }
    }

    /// `None` if a record proved unusable, and is now forgotten.
    fn restore(
        &mut self,
        device: &mut dyn Store,
        tokens: &[u32],
        path: &Path,
        held: Vec<Option<Page>>,
    ) -> Result<Option<Sequence>, Error> {
        let mut pages = Vec::new();
        for (index, (key, held)) in path.pages.iter().zip(held).enumerate() {
            // The sequence will write to a page that it does not fill, so it gets a copy.
            let is_full = index < tokens.len() / PAGE;
            let page = if let Some(held) = held.as_ref().filter(|_| is_full) {
                held.clone()
            } else {
                self.page(device)?
            };
            match held {
                Some(_) if is_full => {}
                Some(held) => device.copy_page(held.id(), page.id())?,
                None if !self.tiers.fetch(device, key, StatePart::Page(page.id()))? => return Ok(None),
                None => self.tiers.device.extend(is_full.then(|| (*key, page.clone()))),
            }
            pages.push(page);
        }
        let sequence = self.pool.assemble(tokens, pages)?;
        let whole = match path.snapshots.last() {
            Some(key) => self.tiers.fetch(device, key, StatePart::Block(sequence.block()))?,
            None => device.set_block(None, sequence.block()).map(|()| true)?,
        };
        Ok(whole.then_some(sequence))
    }

    fn free_pages(&mut self, device: &mut dyn Store, count: usize) -> Result<(), Error> {
        while self.pool.free().pages < count {
            if !self.tiers.evict_page(device)? {
                return Err(Error::Exhausted);
            }
        }
        Ok(())
    }

    fn page(&mut self, device: &mut dyn Store) -> Result<Page, Error> {
        self.free_pages(device, 1)?;
        self.pool.page()
    }

    /// Makes room for `count` more tokens in a sequence, with idle pages if need be.
    pub fn reserve(
        &mut self,
        device: &mut dyn Store,
        sequence: &mut Sequence,
        count: usize,
    ) -> Result<(), Error> {
        let pages = (sequence.tokens().len() + count).div_ceil(PAGE);
        self.free_pages(device, pages.saturating_sub(sequence.pages().len()))?;
        self.pool.reserve(sequence, count)
    }

    /// Remembers a sequence as it is now. It may go on, since it only adds to the pages that are shared.
    pub fn save(
        &mut self,
        device: &mut dyn Store,
        sequence: &Sequence,
        occasion: Occasion,
    ) -> Result<(), Error> {
        sequence.check()?;
        let (tokens, needs_snapshot, tiers) = (sequence.tokens(), self.needs_snapshots(), &mut self.tiers);
        let (mut parent, mut last) = (tiers.tree.root(), None);
        for (tokens, page) in tokens.chunks(PAGE).zip(sequence.pages()) {
            let label = |kind| Label { parent, kind, tokens: tokens.into() };
            let key = tiers.tree.covering(&parent, tokens).unwrap_or_else(|| {
                let key = tiers.tree.insert(label(Kind::Page)).expect("its parent was just found or added");
                tiers.supersede(&key);
                key
            });
            if tiers.tree.get(&key).is_some_and(|entry| entry.label.tokens.len() == tokens.len()) {
                tiers.device.entry(key).or_insert_with(|| page.clone());
            }
            (last, parent) = (Some((parent, tokens)), key);
        }
        tiers.tree.touch(parent, tokens.len());

        if let Some((parent, own)) = last.filter(|_| needs_snapshot) {
            let label = Label { parent, kind: Kind::Snapshot(occasion), tokens: own.into() };
            let key = tiers.tree.insert(label).expect("its page was just found or added");
            tiers.tree.touch(key, tokens.len());
            tiers.tree.appraise(&tiers.tree.find(tokens).snapshots);
            tiers.keep(device, &key, StatePart::Block(sequence.block()))?;
        }
        tiers.limit_entries();
        Ok(())
    }

    /// Moves idle pages beyond a context's worth off the device, so that the pool touches no more memory than
    /// its sequences need.
    pub fn trim(&mut self, device: &mut dyn Store) -> Result<(), Error> {
        while self.tiers.idle().count() > self.most_idle && self.tiers.evict_page(device)? {}
        Ok(())
    }

    /// Writes to the folder the pages, and the snapshots from an occasion up, while `proceed` agrees.
    /// Says whether it came to an end.
    pub fn flush(
        &mut self,
        device: &mut dyn Store,
        least: Occasion,
        proceed: &dyn Fn() -> bool,
    ) -> Result<bool, Error> {
        let (tiers, tree) = (&self.tiers, &self.tiers.tree);
        let wanted = |key: &&Key| match tree.get(key).map(|entry| entry.label.kind) {
            Some(Kind::Snapshot(occasion)) if occasion < least => false,
            _ => tiers.folder.is_some() && !tiers.is_on_disk(key),
        };
        let mut keys: Vec<Key> = tree.keys().filter(wanted).copied().collect();
        keys.sort_by_cached_key(|key| Reverse(tree.rank(key)));
        for key in keys {
            if !proceed() {
                return Ok(false);
            }
            if let Some(origin) = self.tiers.origin(&key) {
                self.tiers.store(device, &key, origin)?;
                if self.tiers.write_failed {
                    break;
                }
            }
        }
        Ok(true)
    }
}
