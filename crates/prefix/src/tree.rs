//! Which state is known, by the tokens that lead to it, and what each piece is worth.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use forebay_device::StateLayout;
use forebay_program::PAGE;
use ring::digest::{Context, SHA256};

/// Names a piece of state: a digest of the model's fingerprint and of every token up to the piece's end.
pub type Key = [u8; 32];

/// Tokens of age at which an entry has lost half its worth.
const HALF_WORTH: u64 = 1024;

/// How much likelier a prompt is to resume at a chosen place than at any other.
const CHOSEN: u64 = 8;

/// Why a snapshot is taken, from the least likely to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Occasion {
    /// A step happened to end here.
    Passing,
    /// A prefill has come this far. It counts as passing once the prefill has come further.
    Progress,
    /// A reply ended here, or prompts have parted here.
    Fork,
    /// The conversation's next prompt should reach this far.
    Prompt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Page,
    Snapshot(Occasion),
}

impl Kind {
    /// The size of its state.
    pub fn bytes(self, layout: &StateLayout) -> usize {
        if self == Self::Page { layout.page_bytes() } else { layout.block_bytes() }
    }
}

/// The parent of every first page of the engines with this fingerprint.
pub fn root(fingerprint: [u8; 16]) -> Key {
    let mut root = Key::default();
    root[..16].copy_from_slice(&fingerprint);
    root
}

/// What a piece of state is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// The full page before it, or the root.
    pub parent: Key,
    pub kind: Kind,
    /// From the parent's end to its own: at least one, and at most a page.
    pub tokens: Box<[u32]>,
}

impl Label {
    /// A cryptographic digest, since clients choose the tokens.
    pub fn key(&self) -> Key {
        let mut digest = Context::new(&SHA256);
        digest.update(&self.parent);
        digest.update(&[u8::from(self.kind == Kind::Page)]);
        self.tokens.iter().for_each(|token| digest.update(&token.to_le_bytes()));
        digest.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
    }
}

pub struct Entry {
    pub label: Label,
    /// The position after its last token.
    pub end: usize,
    /// The tokens that losing it would cost. For a page, the longest sequence that has run through it.
    saves: usize,
    /// The clock when it was last of use.
    used: u64,
    /// For a prompt's snapshot, that of the prompt which it continued.
    earlier: Option<Key>,
}

/// The lowest is given up first. No page ranks below an entry that needs it.
pub type Rank = (u64, bool, Reverse<usize>);

/// How far some tokens are known.
#[derive(Default)]
pub struct Path {
    /// The last may hold other tokens after `common`.
    pub pages: Vec<Key>,
    /// In order of position.
    pub snapshots: Vec<Key>,
    /// The tokens that the pages have in common with those asked for.
    pub common: usize,
}

/// Every snapshot has a sibling page that starts with its tokens.
pub struct Tree {
    root: Key,
    entries: BTreeMap<Key, Entry>,
    children: BTreeMap<Key, Vec<Key>>,
    /// Counts the tokens that were computed, so that an idle server forgets nothing.
    clock: u64,
}

/// The length of the start that two lists share.
pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    let whole = a.chunks_exact(64).zip(b.chunks_exact(64)).take_while(|(a, b)| a == b).count() * 64;
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

impl Tree {
    pub fn new(root: Key) -> Self {
        Self { root, entries: BTreeMap::new(), children: BTreeMap::new(), clock: 0 }
    }

    pub fn root(&self) -> Key {
        self.root
    }

    pub fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.entries.keys()
    }

    fn children(&self, parent: &Key) -> impl Iterator<Item = (Key, &Entry)> {
        self.children.get(parent).into_iter().flatten().map(|key| (*key, &self.entries[key]))
    }

    /// The longest page after `parent` that starts with these tokens.
    pub fn covering(&self, parent: &Key, tokens: &[u32]) -> Option<Key> {
        let covers = |label: &Label| label.kind == Kind::Page && label.tokens.starts_with(tokens);
        let pages = self.children(parent).filter(|(_, entry)| covers(&entry.label));
        pages.max_by_key(|(_, entry)| entry.label.tokens.len()).map(|(key, _)| key)
    }

    /// The pages after `parent` that hold only a start of these tokens.
    pub fn covered(&self, parent: &Key, tokens: &[u32]) -> Vec<Key> {
        let covered = |label: &Label| {
            label.kind == Kind::Page && label.tokens.len() < tokens.len() && tokens.starts_with(&label.tokens)
        };
        self.children(parent).filter(|(_, entry)| covered(&entry.label)).map(|(key, _)| key).collect()
    }

    pub fn find(&self, tokens: &[u32]) -> Path {
        let (mut path, mut parent) = (Path::default(), self.root);
        for tokens in tokens.chunks(PAGE) {
            let mut best = (0, 0, parent);
            for (key, Entry { label, .. }) in self.children(&parent) {
                let common = common_len(&label.tokens, tokens);
                match label.kind {
                    Kind::Page => best = best.max((common, label.tokens.len(), key)),
                    Kind::Snapshot(_) if common == label.tokens.len() => path.snapshots.push(key),
                    _ => {}
                }
            }
            path.pages.extend((best.0 > 0).then_some(best.2));
            (path.common, parent) = (path.common + best.0, best.2);
            if best.0 < PAGE {
                break;
            }
        }
        path.snapshots.sort_by_key(|key| self.entries[key].end);
        path
    }

    /// Adds an entry, or raises the occasion of one that is there. Without the pages before it, does nothing.
    pub fn insert(&mut self, label: Label) -> Option<Key> {
        let start = match self.get(&label.parent) {
            Some(parent) if parent.label.kind == Kind::Page && parent.label.tokens.len() == PAGE => {
                parent.end
            }
            None if label.parent == self.root => 0,
            _ => return None,
        };
        let key = label.key();
        if let Kind::Snapshot(new) = label.kind {
            self.covering(&label.parent, &label.tokens)?;
            if let Some(Entry { label: Label { kind: Kind::Snapshot(old), .. }, .. }) =
                self.entries.get_mut(&key)
            {
                *old = new.max(*old);
            }
        }
        if !self.entries.contains_key(&key) {
            self.children.entry(label.parent).or_default().push(key);
            let end = start + label.tokens.len();
            self.entries.insert(key, Entry { label, end, saves: end, used: self.clock, earlier: None });
        }
        Some(key)
    }

    /// Removes an entry with all that needs it, and returns them.
    pub fn remove(&mut self, key: &Key) -> Vec<(Key, Kind)> {
        let Some(gone) = self.entries.get(key).map(|entry| &entry.label) else { return Vec::new() };
        let mut siblings = self.children.remove(&gone.parent).expect("an entry is listed under its parent");
        siblings.retain(|sibling| sibling != key);
        let supports = |page: &Label, snapshot: &Label| {
            page.kind == Kind::Page
                && snapshot.kind != Kind::Page
                && page.tokens.starts_with(&snapshot.tokens)
        };
        let label = |key: &Key| &self.entries[key].label;
        let lasts =
            |own: &Label| !supports(gone, own) || siblings.iter().any(|other| supports(label(other), own));
        let (kept, mut doomed): (Vec<Key>, _) = siblings.iter().partition(|sibling| lasts(label(sibling)));
        if !kept.is_empty() {
            self.children.insert(gone.parent, kept);
        }
        doomed.push(*key);
        let mut removed = Vec::new();
        while let Some(key) = doomed.pop() {
            doomed.extend(self.children.remove(&key).unwrap_or_default());
            removed.extend(self.entries.remove(&key).map(|entry| (key, entry.label.kind)));
        }
        removed
    }

    pub fn advance(&mut self, tokens: usize) {
        self.clock += tokens as u64;
    }

    /// Notes a use of an entry, and of the pages before it, by a sequence of this length.
    pub fn touch(&mut self, mut key: Key, len: usize) {
        while let Some(entry) = self.entries.get_mut(&key) {
            entry.used = self.clock;
            if entry.label.kind == Kind::Page {
                entry.saves = entry.saves.max(len);
            }
            key = entry.label.parent;
        }
    }

    /// Values the snapshots of a path, whose last is new. The latest two prompts stand for the whole
    /// conversation, since the newer may be a side request. Any other snapshot saves only the way from
    /// the one before, so they thin out as they age.
    pub fn appraise(&mut self, snapshots: &[Key]) {
        let is_prompt = |key: &&Key| self.entries[*key].label.kind == Kind::Snapshot(Occasion::Prompt);
        let prompts: Vec<Key> = snapshots.iter().filter(is_prompt).copied().collect();
        let latest = &prompts[prompts.len().saturating_sub(2)..];
        if let [earlier, newest] = *latest
            && snapshots.last() == Some(&newest)
        {
            // Others that continued the same prompt have proved to be side requests.
            let from = self.entries[&earlier].end;
            let rivals = self.entries.values_mut().filter(|entry| entry.earlier == Some(earlier));
            rivals.for_each(|entry| entry.saves = entry.end - from);
            self.entries.entry(newest).and_modify(|entry| entry.earlier = Some(earlier));
        }
        let (mut any, mut chosen) = (0, 0);
        for key in snapshots {
            let entry = self.entries.get_mut(key).expect("a path is of entries");
            if entry.label.kind == Kind::Snapshot(Occasion::Progress) && snapshots.last() != Some(key) {
                entry.label.kind = Kind::Snapshot(Occasion::Passing);
            }
            let from = match entry.label.kind {
                Kind::Snapshot(Occasion::Passing) => any,
                _ => std::mem::replace(&mut chosen, entry.end),
            };
            entry.saves = entry.end - if latest.contains(key) { 0 } else { from };
            any = entry.end;
        }
    }

    /// Worth falls with age. It grows with the root of what is saved: a long conversation outlasts many
    /// short requests, and yet gives way to a new one within a few turns.
    pub fn rank(&self, key: &Key) -> Rank {
        let Entry { label, end, saves, used, .. } = &self.entries[key];
        let weight = if label.kind == Kind::Snapshot(Occasion::Passing) { 1 } else { CHOSEN };
        let worth = ((((*saves as u64) << 16).isqrt() * weight) << 24) / (self.clock - used + HALF_WORTH);
        (worth, label.kind == Kind::Page, Reverse(*end))
    }
}
