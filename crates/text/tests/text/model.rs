//! Writes checkpoints that hold a tokenizer and next to no weights.

use std::fs;

use forebay_checkpoint::Checkpoint;
use forebay_text::{ChatFormat, ChatOptions, Error, Message, Prompt, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// Ids of the toy vocabulary's added tokens, which follow 256 bytes and 4 merges.
pub const BOS: u32 = 260;
pub const END: u32 = 261;
pub const USER: u32 = 262;
pub const THINK: u32 = 263;
pub const END_THINK: u32 = 264;
pub const WORD: u32 = 265;

pub fn alphabet() -> Vec<String> {
    let mut letters: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    letters.sort();
    letters
}

pub fn toy_tokenizer() -> Value {
    let merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["1", "2"]];
    let tokens = alphabet().into_iter().chain(merges.map(|pair| pair.concat()));
    let added = ["<s>", "<|end|>", "<｜User｜>", "<think>", "</think>", "да"].into_iter().zip(BOS..).map(
        |(text, id)| {
            json!({"id": id, "content": text, "special": id <= END, "normalized": false,
            "lstrip": false, "rstrip": false, "single_word": false})
        },
    );
    json!({
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
        "model": {"type": "BPE", "vocab": tokens.zip(0..).collect::<Value>(), "merges": merges},
    })
}

/// The markers of every family.
pub const MARKERS: [&str; 23] = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<|start_of_role|>",
    "<|end_of_role|>",
    "<|end_of_text|>",
    "<|tool_call|>",
];

/// Bytes, a merge of two newlines, and the markers.
pub fn marked_tokenizer() -> Value {
    let tokens = alphabet().into_iter().chain(["ĊĊ".into()]);
    let added = MARKERS.iter().zip(257..).map(|(text, id)| json!({"id": id, "content": text}));
    json!({
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
        "model": {"type": "BPE", "vocab": tokens.zip(0..).collect::<Value>(), "merges": [["Ċ", "Ċ"]]},
    })
}

/// The keys that llama.cpp's converter writes for a `tokenizer.json`.
pub fn gguf_keys(tokenizer: &Value, pre: &str) -> Value {
    let vocab = tokenizer["model"]["vocab"].as_object().unwrap();
    let mut tokens: std::collections::BTreeMap<_, _> =
        vocab.iter().map(|(text, id)| (id.as_u64(), (text.as_str(), 1))).collect();
    for token in tokenizer["added_tokens"].as_array().unwrap() {
        let kind = if token["special"] == true { 3 } else { 4 };
        tokens.insert(token["id"].as_u64(), (token["content"].as_str().unwrap(), kind));
    }
    let merges =
        tokenizer["model"]["merges"].as_array().unwrap().iter().map(|merge| match merge.as_array() {
            Some(pair) => format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()).into(),
            None => merge.clone(),
        });
    json!({
        "general.architecture": "toy",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens.values().map(|token| token.0).collect::<Value>(),
        "tokenizer.ggml.token_type": tokens.values().map(|token| token.1).collect::<Value>(),
        "tokenizer.ggml.merges": merges.collect::<Value>(),
    })
}

pub struct Model {
    pub checkpoint: Checkpoint,
    _folder: TempDir,
}

impl Model {
    /// A folder with the toy tokenizer, unless `files` replaces it. A string is written as it is.
    pub fn folder(files: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let defaults = json!({"config.json": {"model_type": "toy"}, "tokenizer.json": toy_tokenizer()});
        let mut all = defaults.as_object().unwrap().clone();
        all.extend(files.as_object().unwrap().clone());
        for (name, contents) in all.iter().filter(|file| !file.1.is_null()) {
            let text = contents.as_str().map_or_else(|| contents.to_string(), str::to_owned);
            fs::write(folder.path().join(name), text).unwrap();
        }
        let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
        let weights = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat();
        fs::write(folder.path().join("model.safetensors"), weights).unwrap();
        Self { checkpoint: Checkpoint::open(folder.path()).unwrap(), _folder: folder }
    }

    /// A GGUF with the toy tokenizer's keys, overridden by `keys`. Null removes one.
    pub fn gguf(keys: Value) -> Self {
        let mut all = gguf_keys(&toy_tokenizer(), "gpt-2").as_object().unwrap().clone();
        all.extend(keys.as_object().unwrap().clone());
        all.retain(|_, value| !value.is_null());
        let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(all.len() as u64).to_le_bytes()].concat();
        for (key, value) in all {
            write_value(&key.into(), &mut bytes);
            bytes.extend(type_code(&value).to_le_bytes());
            write_value(&value, &mut bytes);
        }
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        fs::write(&path, bytes).unwrap();
        Self { checkpoint: Checkpoint::open(&path).unwrap(), _folder: folder }
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::load(&self.checkpoint).unwrap()
    }

    pub fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt, Error> {
        ChatFormat::load(&self.checkpoint)?.prompt(&self.tokenizer(), messages, options)
    }
}

fn type_code(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ if value.is_f64() => 6,
        _ => 5,
    }
}

fn write_value(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => out.extend((text.len() as u64).to_le_bytes().into_iter().chain(text.bytes())),
        Value::Array(items) => {
            out.extend(type_code(&items[0]).to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            items.iter().for_each(|item| write_value(item, out));
        }
        _ if value.is_f64() => out.extend((value.as_f64().unwrap() as f32).to_le_bytes()),
        _ => out.extend((value.as_i64().unwrap() as i32).to_le_bytes()),
    }
}

/// Checks `ours` against the `tokenizers` crate's whole pipeline, on short texts and on one long enough
/// to be cut into stretches.
pub fn assert_encodes_like(ours: &Tokenizer, file: &Value) {
    let reference: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let words = "the| the|The|it's|I'LL|12|2024|3.14| |  |\n|\n\n|\r\n|\t|(|_x|.|<|>|é|e\u{301}|ü|你好|，|。|かな|да|हिन्दी|🦀|²|\0";
    let added =
        file["added_tokens"].as_array().unwrap().iter().map(|token| token["content"].as_str().unwrap());
    let parts: Vec<_> =
        words.split('|').chain(added.filter(|text| !text.contains("place")).take(30)).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    for case in 0..200 {
        let (len, parts) = if case == 0 { (6000, &parts[..19]) } else { (case % 20, &parts[..]) };
        let text: String = (0..len).map(|_| *rng.choice(parts).unwrap()).collect();
        let ids = ours.encode(&text).unwrap();
        assert_eq!(ids, reference.encode(text.as_str(), false).unwrap().get_ids(), "{text:?}");
        if file["normalizer"]["type"] != "NFC" {
            assert_eq!(ours.decode(&ids), text);
        }
    }
}
