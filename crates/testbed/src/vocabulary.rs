//! A byte-level BPE tokenizer with GPT-2's split: 256 bytes, a few merges, then a model's added tokens.

use serde_json::{Value, json};

/// The rows of every model's embedding. It is prime, so that no tile size divides it.
pub(crate) const SIZE: usize = 283;

pub(crate) struct Vocabulary {
    /// Added tokens that are not text.
    pub special: &'static [&'static str],
    /// Added tokens that are decoded as text.
    pub plain: &'static [&'static str],
    /// Rows of the embedding that have no token.
    pub spare: usize,
    pub bos: Option<&'static str>,
    pub eos: &'static str,
    pub template: Option<&'static str>,
}

/// GPT-2's alphabet: visible Latin-1 bytes stand for themselves, and the others take U+0100 onwards.
fn alphabet() -> impl Iterator<Item = char> {
    let mut substitutes = '\u{100}'..;
    (0..=255).map(move |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => substitutes.next().expect("a character"),
    })
}

impl Vocabulary {
    /// A space joins each of the first letters.
    fn merged_letters(&self) -> impl Iterator<Item = char> {
        ('a'..='z').take(SIZE - 256 - self.special.len() - self.plain.len() - self.spare)
    }

    pub fn merges(&self) -> Vec<String> {
        self.merged_letters().map(|letter| format!("Ġ {letter}")).collect()
    }

    pub fn tokens(&self) -> Vec<String> {
        let merged = self.merged_letters().map(|letter| format!("Ġ{letter}"));
        let added = self.special.iter().chain(self.plain).map(|&token| token.to_owned());
        alphabet().map(String::from).chain(merged).chain(added).collect()
    }

    pub fn id(&self, token: &str) -> usize {
        self.tokens().iter().position(|known| known == token).expect("a known token")
    }

    pub fn tokenizer_json(&self) -> Value {
        let mut vocab = serde_json::Map::new();
        let mut added = Vec::new();
        for (id, token) in self.tokens().into_iter().enumerate() {
            let special = self.special.contains(&token.as_str());
            if special || self.plain.contains(&token.as_str()) {
                added.push(json!({
                    "id": id, "content": token, "special": special,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            } else {
                vocab.insert(token, id.into());
            }
        }
        let bytes =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
        json!({
            "version": "1.0",
            "added_tokens": added,
            "normalizer": null,
            "pre_tokenizer": bytes,
            "post_processor": null,
            "decoder": bytes,
            "model": {"type": "BPE", "vocab": vocab, "merges": self.merges()},
        })
    }

    pub fn tokenizer_config(&self) -> Value {
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "add_bos_token": false,
            "bos_token": self.bos,
            "eos_token": self.eos,
        });
        if let Some(template) = self.template {
            config["chat_template"] = template.into();
        }
        config
    }
}
