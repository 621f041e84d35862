//! Encodes the text between added tokens.

use tokenizers::models::bpe::BPE;
use tokenizers::{
    Model, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::added::AddedTokens;
use super::{Description, alphabet};
use crate::Error;

/// Splitting takes some hundred bytes of memory for each byte of text, so long texts go through it in
/// stretches of about this size.
const STRETCH: usize = 4096;
/// The longest stretch that the memory bound covers. It is also far below the million repetitions at
/// which the regex engine silently gives up.
const MAX_STRETCH: usize = 100_000;

pub(super) struct Plain {
    normalizer: Option<NormalizerWrapper>,
    splitter: PreTokenizerWrapper,
    bpe: BPE,
    /// Bytes without a token, which BPE would drop without a word.
    missing: [bool; 256],
}

impl Plain {
    pub fn new(description: Description, added: &AddedTokens) -> Result<Self, Error> {
        let Description { path, mut vocab, mut merges, ignore_merges, normalizer, splitter, .. } =
            description;

        // Without its markers, BPE cannot turn quoted text into one.
        vocab.retain(|token, _| added.marker(token).is_none());
        let mut joined = String::new();
        let mut broken = None;
        merges.retain(|(left, right)| {
            joined.clone_from(left);
            joined.push_str(right);
            let absent = [&joined, left, right].into_iter().find(|token| !vocab.contains_key(*token));
            if let Some(token) = absent.filter(|token| added.marker(token).is_none()) {
                broken.get_or_insert_with(|| {
                    format!("a merge needs {token:?}, which is not in its vocabulary")
                });
            }
            absent.is_none()
        });
        if let Some(reason) = broken {
            return Err(Error::damaged(&path, reason));
        }

        let mut missing = [true; 256];
        for byte in vocab.keys().filter_map(|token| alphabet::byte(token.parse().ok()?)) {
            missing[usize::from(byte)] = false;
        }
        // The crate's word cache would grow in every thread that encodes, outside the memory plan.
        let bpe =
            BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(ignore_merges).cache_capacity(0);
        let bpe = bpe.build().map_err(|error| Error::damaged(&path, error))?;
        let plain = Self { normalizer, splitter, bpe, missing };

        let mut spelled = String::new();
        let probe = plain.each_word("a é\n1", |word| {
            spelled.push_str(word);
            Ok(())
        });
        if probe.is_err() || spelled != "aĠÃ©Ċ1" {
            let supported = "byte-level BPE that leaves the text whole";
            return Err(Error::unsupported(&path, "another kind of normalizer or pre-tokenizer", supported));
        }
        Ok(plain)
    }

    pub fn encode(&self, mut text: &str, ids: &mut Vec<u32>) -> Result<(), Error> {
        if let Some(at) = text.bytes().position(|byte| self.missing[usize::from(byte)]) {
            let letter = text[text.floor_char_boundary(at)..].chars().next().unwrap_or_default();
            return Err(Error::Unspellable(letter));
        }
        while !text.is_empty() {
            let (stretch, rest) = text.split_at(cut(text, STRETCH));
            if stretch.len() > MAX_STRETCH {
                return Err(Error::Unbroken(MAX_STRETCH));
            }
            self.each_word(stretch, |word| {
                ids.extend(self.bpe.tokenize(word)?.iter().map(|token| token.id));
                Ok(())
            })
            .map_err(|error| Error::Encode(error.to_string()))?;
            text = rest;
        }
        Ok(())
    }

    fn each_word(
        &self,
        text: &str,
        mut visit: impl FnMut(&str) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let mut words = PreTokenizedString::from(text);
        if let Some(normalizer) = &self.normalizer {
            words.normalize(|text| normalizer.normalize(text))?;
        }
        self.splitter.pre_tokenize(&mut words)?;
        words
            .get_splits(OffsetReferential::Normalized, OffsetType::None)
            .iter()
            .try_for_each(|word| visit(word.0))
    }
}

/// The first place past `from` where every supported model's patterns end a word whatever surrounds it,
/// or else the end.
fn cut(text: &str, from: usize) -> usize {
    let from = text.ceil_char_boundary(from.min(text.len()));
    let (mut earlier, mut last) = (' ', ' ');
    for (at, next) in text[from..].char_indices() {
        let word_ends = (last.is_ascii_alphanumeric() || ('一'..='龥').contains(&last))
            && (matches!(next, ' ' | '\n' | '，' | '。') || (next.is_ascii_punctuation() && next != '\''));
        let line_starts = !earlier.is_whitespace() && last == '\n' && next.is_alphabetic();
        if word_ends || line_starts {
            return from + at;
        }
        (earlier, last) = (last, next);
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::super::splits;
    use super::*;

    #[test]
    fn cuts_change_no_word_under_any_pattern() {
        let parts = [
            "a", "Zb", "s", "'", "1", "234", " ", " ", "\n", "\n", "\r", "\t", ".", "_", "(", "你", "，",
            "。", "é", "\u{301}", "\u{93e}", "я", "あ", "🦀", "\u{a0}", "²",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for name in splits::NAMES {
            let (normalizer, splitter) = splits::named(name).unwrap();
            let plain = Plain { normalizer, splitter, bpe: BPE::default(), missing: [false; 256] };
            let words = |text: &str| {
                let mut words = Vec::new();
                let keep = |word: &str| {
                    words.push(word.to_owned());
                    Ok(())
                };
                plain.each_word(text, keep).unwrap();
                words
            };
            let text: String = (0..6000).map(|_| *rng.choice(&parts).unwrap()).collect();
            let (mut rest, mut pieces) = (text.as_str(), Vec::new());
            while !rest.is_empty() {
                let (piece, after) = rest.split_at(cut(rest, 0));
                pieces.push(words(piece));
                rest = after;
            }
            assert!(pieces.len() > 300);
            assert_eq!(pieces.concat(), words(&text), "{name}");
        }
    }
}
