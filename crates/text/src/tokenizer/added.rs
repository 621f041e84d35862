//! Tokens that are matched whole, before any splitting or merging.

use std::path::Path;

use serde::Deserialize;

use crate::Error;

/// Bounds the work at each position of a text.
const MAX_BYTES: usize = 1024;

/// An entry of `added_tokens` in `tokenizer.json`.
#[derive(Default, Deserialize)]
pub(super) struct Added {
    pub id: u32,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
}

impl Added {
    /// Whether the token gives a prompt its structure. `special` alone does not tell: DeepSeek leaves it
    /// off `<｜User｜>` and `</think>`, and also adds plain letters such as `ü`.
    fn is_marker(&self) -> bool {
        self.special
            || (self.content.contains(['<', '[', '|', '｜']) && self.content.contains(char::is_alphanumeric))
    }
}

/// Sorted by text, so that the tokens with a given prefix are neighbours.
pub(super) struct AddedTokens(Vec<Added>);

impl AddedTokens {
    pub fn new(path: &Path, mut tokens: Vec<Added>) -> Result<Self, Error> {
        if let Some(token) = tokens.iter().find(|token| token.single_word || token.content.len() > MAX_BYTES)
        {
            let found = format!("a single_word or overlong added token (id {})", token.id);
            return Err(Error::unsupported(path, found, format!("plain ones of at most {MAX_BYTES} bytes")));
        }
        tokens.retain(|token| !token.content.is_empty());
        tokens.sort_by(|a, b| a.content.cmp(&b.content));
        tokens.dedup_by(|a, b| a.content == b.content);
        Ok(Self(tokens))
    }

    pub fn marker(&self, text: &str) -> Option<u32> {
        let token = &self.0[self.0.binary_search_by(|token| token.content.as_str().cmp(text)).ok()?];
        token.is_marker().then_some(token.id)
    }

    /// The longest token that `text` starts with, leaving out markers of over `room` bytes.
    pub fn longest(&self, text: &str, room: usize) -> Option<&Added> {
        self.narrow(text)
            .filter_map(|(len, tokens)| Some(&tokens[0]).filter(|token| token.content.len() == len))
            .filter(|token| token.content.len() <= room || !token.is_marker())
            .last()
    }

    pub fn may_start_marker(&self, text: &str) -> bool {
        self.narrow(text).any(|(len, tokens)| {
            (tokens[0].content.len() == len && tokens[0].is_marker())
                || (len == text.len() && tokens.iter().any(Added::is_marker))
        })
    }

    /// For ever longer prefixes of `text`, the prefix's length and the tokens that start with it,
    /// while there are any. A token equal to the prefix comes first.
    fn narrow(&self, text: &str) -> impl Iterator<Item = (usize, &[Added])> {
        text.bytes().enumerate().scan(self.0.as_slice(), |tokens, (depth, byte)| {
            let at_depth = |token: &Added| token.content.as_bytes().get(depth).copied();
            *tokens = &tokens[tokens.partition_point(|token| at_depth(token) < Some(byte))..];
            *tokens = &tokens[..tokens.partition_point(|token| at_depth(token) == Some(byte))];
            (!tokens.is_empty()).then_some((depth + 1, *tokens))
        })
    }
}
