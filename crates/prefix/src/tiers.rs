//! Where entries lie, and how they move down when a tier is full. An entry that lies nowhere is forgotten.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use forebay_device::{ALIGN, Error, Pages, StateLayout, StatePart};
use forebay_state::{Page, Store};

use crate::folder::Folder;
use crate::record::{self, Encoder};
use crate::tree::{Entry, Key, Kind, Label, Occasion, Tree};

/// What passes between the device and a file at a time.
pub const PASSAGE: usize = 1 << 20;

/// Enough for two million tokens with a snapshot in every page.
pub const MOST_ENTRIES: usize = 16_384;

/// Where the bytes of an entry are to be read.
#[derive(Clone, Copy)]
pub enum Origin {
    Device(StatePart),
    Ram,
}

enum Fault {
    Device(Error),
    File(io::Error),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::File(cause)
    }
}

/// RAM that the cache does without until this is dropped.
pub struct Loan {
    pub bytes: Pages,
    size: usize,
    lent: Arc<AtomicUsize>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.lent.fetch_sub(self.size, Relaxed);
    }
}

pub struct Tiers {
    pub tree: Tree,
    pub layout: StateLayout,
    /// Only pages stay on the device. Sequences may hold them too.
    pub device: BTreeMap<Key, Page>,
    ram: BTreeMap<Key, Pages>,
    pub ram_bytes: usize,
    ram_limit: usize,
    lent: Arc<AtomicUsize>,
    pub folder: Option<Folder>,
    /// What a sequence is being restored from.
    pub pinned: BTreeSet<Key>,
    /// Whether the last write failed, which has then been said.
    pub write_failed: bool,
}

impl Tiers {
    pub fn new(tree: Tree, layout: StateLayout, ram_limit: usize, folder: Option<Folder>) -> Self {
        let mut tiers = Self {
            tree,
            layout,
            device: BTreeMap::new(),
            ram: BTreeMap::new(),
            ram_bytes: 0,
            ram_limit,
            lent: Arc::default(),
            folder,
            pinned: BTreeSet::new(),
            write_failed: false,
        };
        tiers.adopt_records();
        tiers
    }

    /// Enters the folder's records that descend from this model's root, aged by their files' times.
    fn adopt_records(&mut self) {
        let records = self.folder.iter().flat_map(Folder::unclaimed);
        let whole =
            |(label, size): &(Label, u64)| *size == record::size(label, label.kind.bytes(&self.layout));
        let labels: Vec<_> = records.filter(whole).map(|(label, _)| label).collect();
        let Some(folder) = &mut self.folder else { return };
        let mut children = BTreeMap::<Key, Vec<&Label>>::new();
        labels.iter().for_each(|label| children.entry(label.parent).or_default().push(label));
        let mut parents = vec![self.tree.root()];
        while let Some(parent) = parents.pop() {
            let mut labels = children.remove(&parent).unwrap_or_default();
            labels.sort_by_key(|label| label.kind != Kind::Page);
            for key in labels.into_iter().filter_map(|label| self.tree.insert(label.clone())) {
                folder.claim(&key);
                parents.push(key);
            }
        }
        for label in &labels {
            let key = label.key();
            if let Some(end) = self.tree.get(&key).map(|entry| entry.end) {
                self.tree.advance(label.tokens.len());
                self.tree.touch(key, end);
            }
        }
        self.clear_disk(0, None);
        self.limit_entries();
    }

    fn ram_size(&self, kind: Kind) -> usize {
        kind.bytes(&self.layout).next_multiple_of(ALIGN)
    }

    fn kind(&self, key: &Key) -> Option<Kind> {
        self.tree.get(key).map(|entry| entry.label.kind)
    }

    pub fn is_on_disk(&self, key: &Key) -> bool {
        self.folder.as_ref().is_some_and(|folder| folder.holds(key))
    }

    pub fn origin(&self, key: &Key) -> Option<Origin> {
        match self.device.get(key) {
            _ if self.ram.contains_key(key) => Some(Origin::Ram),
            page => page.map(|page| Origin::Device(StatePart::Page(page.id()))),
        }
    }

    /// Removes an entry, and all that needs it, from every tier.
    pub fn forget(&mut self, key: &Key) {
        for (key, kind) in self.tree.remove(key) {
            self.device.remove(&key);
            self.ram_bytes -= self.ram.remove(&key).map_or(0, |_| self.ram_size(kind));
            self.folder.iter_mut().for_each(|folder| folder.remove(&key));
        }
    }

    /// Forgets the pages that a longer one makes needless. One on disk stays until the longer is there too.
    pub fn supersede(&mut self, key: &Key) {
        let Some(Entry { label, .. }) = self.tree.get(key).filter(|it| it.label.kind == Kind::Page) else {
            return;
        };
        for shorter in self.tree.covered(&label.parent, &label.tokens) {
            self.device.remove(&shorter);
            if self.is_on_disk(key) || !self.is_on_disk(&shorter) {
                self.forget(&shorter);
            }
        }
    }

    fn forget_if_nowhere(&mut self, key: &Key) {
        if self.origin(key).is_none() && !self.is_on_disk(key) {
            self.forget(key);
        }
    }

    fn lowest<'a>(&self, keys: impl Iterator<Item = &'a Key>) -> Option<Key> {
        keys.filter(|key| !self.pinned.contains(*key)).min_by_key(|key| self.tree.rank(key)).copied()
    }

    /// Whether `newcomer` is still known, and worth more than `key`.
    fn outranks(&self, newcomer: &Key, key: &Key) -> bool {
        self.tree.get(newcomer).is_some() && self.tree.rank(newcomer) > self.tree.rank(key)
    }

    pub fn limit_entries(&mut self) {
        while self.tree.keys().len() > MOST_ENTRIES
            && let Some(key) = self.lowest(self.tree.keys())
        {
            self.forget(&key);
        }
    }

    /// The pages on the device that no sequence holds.
    pub fn idle(&self) -> impl Iterator<Item = &Key> {
        self.device.iter().filter(|(_, page)| !page.is_shared()).map(|(key, _)| key)
    }

    /// Frees an idle page of the device, if there is one.
    pub fn evict_page(&mut self, device: &mut dyn Store) -> Result<bool, Error> {
        let Some(key) = self.lowest(self.idle()) else { return Ok(false) };
        let page = self.device.remove(&key).expect("an idle page");
        self.keep(device, &key, StatePart::Page(page.id())).map(|()| true)
    }

    /// Finds a place in RAM or on disk for an entry that the device is about to lose, or forgets it.
    pub fn keep(&mut self, device: &mut dyn Store, key: &Key, part: StatePart) -> Result<(), Error> {
        let result = match self.copy_to_ram(device, key, part) {
            Ok(false) => self.spill(device, key, Origin::Device(part)),
            other => other.map(drop),
        };
        self.forget_if_nowhere(key);
        result
    }

    fn copy_to_ram(&mut self, device: &mut dyn Store, key: &Key, part: StatePart) -> Result<bool, Error> {
        let Some(kind) = self.kind(key).filter(|_| !self.ram.contains_key(key)) else { return Ok(true) };
        let (size, limit) = (self.ram_size(kind), self.ram_limit - self.lent.load(Relaxed));
        // Whatever its worth, a new prompt gets a chance to be continued, though not the only place.
        let is_owed = matches!(kind, Kind::Snapshot(Occasion::Progress | Occasion::Prompt));
        while self.ram_bytes + size > limit {
            let duplicate = self.lowest(self.device.keys().filter(|key| self.ram.contains_key(*key)));
            let gives_way = |lowest: &Key| is_owed && self.ram.len() > 1 || self.outranks(key, lowest);
            let lesser = || self.lowest(self.ram.keys()).filter(gives_way);
            match duplicate.or_else(lesser) {
                Some(victim) if size <= limit => self.evict_from_ram(device, &victim)?,
                _ => return Ok(false),
            }
        }
        if self.tree.get(key).is_some() {
            let mut copy = Pages::new(kind.bytes(&self.layout))?;
            device.read_state(part, 0, &mut copy)?;
            self.ram.insert(*key, copy);
            self.ram_bytes += size;
        }
        Ok(true)
    }

    /// Gives up room in RAM for a page or a block, as long as the cache keeps half.
    pub fn lend(&mut self, device: &mut dyn Store, kind: Kind) -> Result<Option<Loan>, Error> {
        let size = self.ram_size(kind);
        let lent = self.lent.load(Relaxed) + size;
        if lent > self.ram_limit / 2 {
            return Ok(None);
        }
        while self.ram_bytes + lent > self.ram_limit {
            let victim = self.lowest(self.ram.keys()).expect("nothing is being restored");
            self.evict_from_ram(device, &victim)?;
        }
        let bytes = Pages::new(kind.bytes(&self.layout))?;
        self.lent.fetch_add(size, Relaxed);
        Ok(Some(Loan { bytes, size, lent: self.lent.clone() }))
    }

    fn evict_from_ram(&mut self, device: &mut dyn Store, key: &Key) -> Result<(), Error> {
        if !self.device.contains_key(key) {
            self.spill(device, key, Origin::Ram)?;
        }
        if let Some((kind, _)) = self.kind(key).zip(self.ram.remove(key)) {
            self.ram_bytes -= self.ram_size(kind);
            self.forget_if_nowhere(key);
        }
        Ok(())
    }

    /// Snapshots taken in passing are many and seldom used, so they are not worth the drive's wear.
    fn spill(&mut self, device: &mut dyn Store, key: &Key, from: Origin) -> Result<(), Error> {
        if self.kind(key) == Some(Kind::Snapshot(Occasion::Passing)) {
            Ok(())
        } else {
            self.store(device, key, from)
        }
    }

    /// Makes room on disk, at the cost of records worth less than the newcomer, and says whether it could.
    fn clear_disk(&mut self, bytes: u64, newcomer: Option<&Key>) -> bool {
        while let Some(folder) = self.folder.as_mut().filter(|folder| bytes <= folder.limit()) {
            if folder.clear_for(bytes) {
                return true;
            }
            let lowest = self.lowest(self.folder.iter().flat_map(Folder::keys));
            let Some(victim) = lowest.filter(|lowest| newcomer.is_none_or(|key| self.outranks(key, lowest)))
            else {
                break;
            };
            self.folder.iter_mut().for_each(|folder| folder.remove(&victim));
            self.forget_if_nowhere(&victim);
        }
        false
    }

    /// Writes an entry to disk if it is worth the room. A failed write costs only the record.
    pub fn store(&mut self, device: &mut dyn Store, key: &Key, from: Origin) -> Result<(), Error> {
        let Some(entry) = self.tree.get(key).filter(|_| !self.is_on_disk(key)) else { return Ok(()) };
        let len = entry.label.kind.bytes(&self.layout);
        let size = record::size(&entry.label, len);
        if !self.clear_disk(size, Some(key)) {
            return Ok(());
        }
        let (Some(folder), Some(entry)) = (&mut self.folder, self.tree.get(key)) else { return Ok(()) };
        let mut write = || {
            let mut encoder = Encoder::new(folder.create(key)?, &entry.label)?;
            match from {
                Origin::Ram => encoder.write(&self.ram[key])?,
                Origin::Device(part) => in_pieces(len, |offset, piece| {
                    device.read_state(part, offset, piece).map_err(Fault::Device)?;
                    Ok(encoder.write(piece)?)
                })?,
            }
            encoder.finish()?;
            Ok(folder.commit(key, size)?)
        };
        let written = write().inspect_err(|_| folder.abandon(key));
        let failed_before = std::mem::replace(&mut self.write_failed, written.is_err());
        match written {
            Err(Fault::Device(error)) => return Err(error),
            Err(Fault::File(cause)) if !failed_before => {
                log::warn!(
                    "cannot write {}, so some state will not be kept: {cause}",
                    folder.file(key).display()
                );
            }
            Err(Fault::File(_)) => {}
            Ok(()) => self.supersede(key),
        }
        Ok(())
    }

    /// Copies an entry to the device. If its record proves damaged or gone, forgets it and says no.
    pub fn fetch(&mut self, device: &mut dyn Store, key: &Key, to: StatePart) -> Result<bool, Error> {
        if let Some(bytes) = self.ram.get(key) {
            return device.write_state(to, 0, bytes).map(|()| true);
        }
        let folder = self.folder.as_ref().expect("an entry lies somewhere");
        let mut read = || {
            let (_, mut decoder) = folder.read(key)?;
            in_pieces(self.layout.part_bytes(to), |offset, piece| {
                decoder.read(piece)?;
                device.write_state(to, offset, piece).map_err(Fault::Device)
            })?;
            Ok(decoder.finish()?)
        };
        match read() {
            Ok(()) => Ok(true),
            Err(Fault::Device(error)) => Err(error),
            Err(Fault::File(cause)) => {
                log::warn!(
                    "cannot use {}, so its state is computed again: {cause}",
                    folder.file(key).display()
                );
                self.forget(key);
                Ok(false)
            }
        }
    }
}

fn in_pieces(len: usize, mut pass: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>) -> Result<(), Fault> {
    let mut buffer = vec![0; len.min(PASSAGE)];
    (0..len).step_by(PASSAGE).try_for_each(|offset| pass(offset, &mut buffer[..PASSAGE.min(len - offset)]))
}
