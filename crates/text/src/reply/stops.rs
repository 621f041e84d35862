//! Finds stop strings in streaming text, by Aho and Corasick's method.
//!
//! The crate of that name does not tell how much of the text might still become a match.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

/// The prefixes of the stop strings. The first is the empty one.
#[derive(Default)]
struct Trie {
    nodes: Vec<Node>,
    edges: HashMap<(usize, char), usize>,
    strings: Vec<String>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    /// In characters.
    len: usize,
    /// Its longest proper suffix that is a node.
    suffix: usize,
    /// The longest stop string that it ends with.
    string: Option<usize>,
}

impl Trie {
    /// Grows a level at a time, so that a new node's suffixes are complete.
    fn new(strings: &[String]) -> Self {
        let mut trie = Self { nodes: vec![Node::default()], strings: strings.into(), ..Self::default() };
        let mut queue: VecDeque<_> =
            strings.iter().map(|it| it.chars()).enumerate().map(|it| (it, 0)).collect();
        while let Some(((index, mut letters), parent)) = queue.pop_front() {
            let Some(letter) = letters.next() else { continue };
            let node = trie.edges.get(&(parent, letter)).copied().unwrap_or_else(|| {
                let suffix = if parent == 0 { 0 } else { trie.next(trie.nodes[parent].suffix, letter) };
                trie.nodes.push(Node { len: trie.nodes[parent].len + 1, suffix, ..trie.nodes[suffix] });
                trie.edges.insert((parent, letter), trie.nodes.len() - 1);
                trie.nodes.len() - 1
            });
            if letters.as_str().is_empty() {
                trie.nodes[node].string = Some(index);
            }
            queue.push_back(((index, letters), node));
        }
        trie
    }

    fn next(&self, mut node: usize, letter: char) -> usize {
        loop {
            match self.edges.get(&(node, letter)) {
                Some(&next) => return next,
                None if node == 0 => return 0,
                None => node = self.nodes[node].suffix,
            }
        }
    }
}

/// The match that ends first counts, and of those that end together, the longest.
#[derive(Clone)]
pub(super) struct Stops {
    trie: Arc<Trie>,
    node: usize,
    held: VecDeque<char>,
}

impl Stops {
    pub fn new(strings: &[String]) -> Self {
        Self { trie: Arc::new(Trie::new(strings)), node: 0, held: VecDeque::new() }
    }

    pub fn matched(&self) -> Option<&str> {
        self.trie.nodes[self.node].string.map(|index| self.trie.strings[index].as_str())
    }

    /// Returns the text that is now known to come before any match.
    pub fn push(&mut self, text: &str) -> String {
        for letter in text.chars() {
            if self.matched().is_none() {
                self.node = self.trie.next(self.node, letter);
                self.held.push_back(letter);
            }
        }
        match self.matched().map(|string| string.chars().count()) {
            Some(len) => {
                self.held.truncate(self.held.len().saturating_sub(len));
                self.held.drain(..).collect()
            }
            None => self.held.drain(..self.held.len() - self.trie.nodes[self.node].len).collect(),
        }
    }

    /// Ends a stretch of text, which no match may run beyond.
    pub fn release(&mut self) -> String {
        if self.matched().is_none() {
            self.node = 0;
        }
        self.held.drain(..).collect()
    }
}
