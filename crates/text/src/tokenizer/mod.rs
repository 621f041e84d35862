//! Byte-level BPE tokenizers.
//!
//! The `tokenizers` crate normalises, splits and merges. Added tokens are matched here, because a
//! marker must count where a template wrote it and not where a message quotes it.

mod added;
mod alphabet;
mod folder;
mod gguf;
mod plain;
mod splits;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use forebay_checkpoint::{Checkpoint, Metadata};
use tokenizers::models::bpe::Vocab;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use crate::Error;
use added::{Added, AddedTokens};
use plain::Plain;

/// Ends of turn that published configs often leave out.
const STOP_MARKERS: [&str; 3] = ["<|im_end|>", "<|endoftext|>", "<｜end▁of▁sentence｜>"];
/// How many ids below the highest may have no token.
const MAX_UNUSED_IDS: usize = 1 << 16;

/// A tokenizer as either kind of checkpoint describes it.
struct Description {
    path: PathBuf,
    vocab: Vocab,
    merges: Vec<(String, String)>,
    ignore_merges: bool,
    added: Vec<Added>,
    normalizer: Option<NormalizerWrapper>,
    splitter: PreTokenizerWrapper,
    /// The token that starts every raw prompt.
    bos: Option<u32>,
    stop_ids: Vec<u32>,
    /// `bos_token` and its kin, which templates use.
    named: BTreeMap<&'static str, String>,
}

/// The tokens around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningTokens {
    /// `<think>`. Some formats put it in the prompt; other models write it themselves.
    pub start: u32,
    /// `</think>`. The same text spelled with other tokens ends nothing.
    pub end: u32,
}

/// Converts between text and a model's token ids.
pub struct Tokenizer {
    plain: Plain,
    added: AddedTokens,
    /// Each id's part of `bytes`.
    spans: Vec<Range<usize>>,
    bytes: Vec<u8>,
    bos: Option<u32>,
    stop_ids: Vec<u32>,
    named: BTreeMap<&'static str, String>,
}

impl Tokenizer {
    /// Reads `tokenizer.json` and the configs beside it, or a GGUF's vocabulary.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let mut description = match checkpoint.metadata() {
            Metadata::Safetensors { folder, config } => folder::describe(folder, config)?,
            Metadata::Gguf(keys) => gguf::describe(&checkpoint.files()[0], keys)?,
        };
        let (spans, bytes) = byte_table(&description)?;
        let added = AddedTokens::new(&description.path, std::mem::take(&mut description.added))?;

        let mut stop_ids = std::mem::take(&mut description.stop_ids);
        stop_ids.extend(STOP_MARKERS.iter().filter_map(|text| added.marker(text)));
        stop_ids.sort_unstable();
        stop_ids.dedup();

        let (bos, named) = (description.bos, std::mem::take(&mut description.named));
        Ok(Self { plain: Plain::new(description, &added)?, added, spans, bytes, bos, stop_ids, named })
    }

    /// Encodes a raw prompt, in which markers such as `<|im_end|>` are their tokens. It starts with one
    /// BOS if the model asks for that.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = self.encode_quoting(text, &[])?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// A token's bytes, which need not be whole characters. A marker gives its text, and an id that
    /// only pads the embedding gives nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.spans.get(id as usize).map_or(&[], |span| &self.bytes[span.clone()])
    }

    /// The text of a whole sequence, with U+FFFD for invalid bytes.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// One more than the highest id. A model's embedding may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.spans.len()
    }

    /// The tokens that end a reply, in ascending order.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// The tokens around reasoning, if the vocabulary has them.
    pub fn reasoning_tokens(&self) -> Option<ReasoningTokens> {
        Some(ReasoningTokens { start: self.added.marker("<think>")?, end: self.added.marker("</think>")? })
    }

    /// The id of the marker with this text: a token that gives a prompt its structure.
    pub fn marker(&self, text: &str) -> Option<u32> {
        self.added.marker(text)
    }

    /// Whether a token is a marker. No message's text is ever encoded with one.
    pub fn is_marker(&self, id: u32) -> bool {
        str::from_utf8(self.bytes(id)).is_ok_and(|text| self.marker(text) == Some(id))
    }

    pub(crate) fn named_tokens(&self) -> &BTreeMap<&'static str, String> {
        &self.named
    }

    /// Whether `text` starts with a marker, or is all the start of one.
    pub(crate) fn may_start_marker(&self, text: &str) -> bool {
        self.added.may_start_marker(text)
    }

    /// Encodes `text` without a BOS. No marker may cover a byte listed, ascending, in `quoted`.
    pub(crate) fn encode_quoting(&self, text: &str, mut quoted: &[usize]) -> Result<Vec<u32>, Error> {
        let mut ids = Vec::new();
        let mut done = 0;
        for (at, _) in text.char_indices() {
            if at < done {
                continue;
            }
            while quoted.first().is_some_and(|&byte| byte < at) {
                quoted = &quoted[1..];
            }
            let room = quoted.first().map_or(usize::MAX, |byte| byte - at);
            if let Some(token) = self.added.longest(&text[at..], room) {
                let before = &text[done..at];
                self.plain.encode(if token.lstrip { before.trim_end() } else { before }, &mut ids)?;
                ids.push(token.id);
                let after = &text[at + token.content.len()..];
                done = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
            }
        }
        self.plain.encode(&text[done..], &mut ids)?;
        Ok(ids)
    }
}

fn byte_table(description: &Description) -> Result<(Vec<Range<usize>>, Vec<u8>), Error> {
    let Description { path, vocab, added, bos, .. } = description;
    let ids = vocab.values().copied().chain(added.iter().map(|token| token.id));
    let highest = ids.max().ok_or_else(|| Error::damaged(path, "its vocabulary is empty"))?;
    if highest as usize >= vocab.len() + added.len() + MAX_UNUSED_IDS {
        return Err(Error::damaged(path, format!("token id {highest} lies far beyond its vocabulary")));
    }
    if let Some(bos) = bos.filter(|&bos| bos > highest) {
        return Err(Error::damaged(path, format!("its BOS token, {bos}, is not in its vocabulary")));
    }
    let mut spans = vec![0..0; highest as usize + 1];
    let mut bytes = Vec::new();
    for (token, &id) in vocab {
        let start = bytes.len();
        alphabet::decode(token, &mut bytes);
        if !std::mem::replace(&mut spans[id as usize], start..bytes.len()).is_empty() {
            return Err(Error::damaged(path, format!("two tokens have the id {id}")));
        }
    }
    for token in added {
        spans[token.id as usize] = bytes.len()..bytes.len() + token.content.len();
        bytes.extend(token.content.bytes());
    }
    Ok((spans, bytes))
}
