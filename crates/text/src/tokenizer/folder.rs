//! A tokenizer from `tokenizer.json` and the configs beside it.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::models::bpe::Vocab;

use super::Description;
use super::added::Added;
use crate::{Error, files};

const MAX_FILE_BYTES: usize = 128 << 20;

/// The parts of `tokenizer.json` that bear on a prompt; truncation and padding are settings left over
/// from training. Reading these directly takes a fraction of the memory of the crate's own loader.
#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocab,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge must be a string or a pair of strings")]
enum Merge {
    Spaced(String),
    Pair(String, String),
}

fn read(path: &Path) -> Result<Option<File>, Error> {
    let Some(text) = files::text(path, MAX_FILE_BYTES)? else { return Ok(None) };
    serde_json::from_str(&text).map(Some).or_else(|error| {
        Err(match forebay_checkpoint::read_json(path)?["model"]["type"].as_str() {
            Some("BPE") | None => Error::damaged(path, error),
            Some(kind) => Error::unsupported(path, format!("a {kind} model"), "byte-level BPE"),
        })
    })
}

pub(super) fn describe(folder: &Path, model_config: &Map<String, Value>) -> Result<Description, Error> {
    let path = folder.join(files::TOKENIZER);
    let file = read(&path)?.ok_or_else(|| Error::NoTokenizer(folder.into()))?;
    let Model { vocab, merges, ignore_merges, continuing_subword_prefix, end_of_word_suffix } = file.model;
    if [continuing_subword_prefix, end_of_word_suffix].iter().flatten().any(|affix| !affix.is_empty()) {
        return Err(Error::unsupported(&path, "BPE with word affixes", "byte-level BPE"));
    }
    let merges = merges.into_iter().map(|merge| match merge {
        Merge::Pair(left, right) => Ok((left, right)),
        Merge::Spaced(merge) => match merge.split_once(' ') {
            Some((left, right)) => Ok((left.into(), right.into())),
            None => Err(Error::damaged(&path, format!("the merge {merge:?} is not a pair"))),
        },
    });
    let merges = merges.collect::<Result<_, _>>()?;
    if file.pre_tokenizer.is_null() || mentions(&file.normalizer, "Precompiled") {
        return Err(Error::unsupported(&path, "a SentencePiece tokenizer", "byte-level BPE"));
    }
    let normalizer = serde_json::from_value(file.normalizer).map_err(|error| Error::damaged(&path, error))?;
    let splitter =
        serde_json::from_value(file.pre_tokenizer).map_err(|error| Error::damaged(&path, error))?;

    let config_path = folder.join(files::TOKENIZER_CONFIG);
    let config = files::json(&config_path)?;
    let named: BTreeMap<_, _> = ["bos_token", "eos_token", "pad_token", "unk_token"]
        .into_iter()
        .filter_map(|name| {
            Some((name, config[name].as_str().or(config[name]["content"].as_str())?.to_owned()))
        })
        .collect();
    let named_id = |name| {
        let text = named.get(name)?;
        let added = file.added_tokens.iter().find(|token| token.content == *text);
        added.map(|token| token.id).or(vocab.get(text).copied())
    };
    let bos = match config["add_bos_token"].as_bool() {
        Some(true) if named.contains_key("bos_token") => Some(
            named_id("bos_token")
                .ok_or_else(|| Error::damaged(&config_path, "bos_token is not in the vocabulary"))?,
        ),
        Some(_) => None,
        None => leading_token(&file.post_processor),
    };

    let generation = files::json(&folder.join(files::GENERATION_CONFIG))?;
    let mut stop_ids = Vec::from_iter(named_id("eos_token"));
    for (name, ids) in [
        (files::GENERATION_CONFIG, generation.get("eos_token_id")),
        ("config.json", model_config.get("eos_token_id")),
        ("config.json", model_config.get("text_config").and_then(|config| config.get("eos_token_id"))),
    ] {
        let Some(ids) = ids.filter(|ids| !ids.is_null()) else { continue };
        for id in ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice) {
            let malformed =
                |_| Error::damaged(&folder.join(name), format!("eos_token_id {id} is not a token id"));
            stop_ids.push(u32::deserialize(id).map_err(malformed)?);
        }
    }
    let added = file.added_tokens;
    Ok(Description { path, vocab, merges, ignore_merges, added, normalizer, splitter, bos, stop_ids, named })
}

/// Whether a normalizer has a step of this type. The crate panics on a malformed `Precompiled` one.
fn mentions(normalizer: &Value, kind: &str) -> bool {
    normalizer["type"] == kind
        || normalizer["normalizers"]
            .as_array()
            .is_some_and(|steps| steps.iter().any(|step| mentions(step, kind)))
}

/// The token that a post-processor puts before a single text.
fn leading_token(processor: &Value) -> Option<u32> {
    if let Some(steps) = processor["processors"].as_array() {
        return steps.iter().find_map(leading_token);
    }
    let name = processor["single"][0]["SpecialToken"]["id"].as_str()?;
    u32::deserialize(&processor["special_tokens"][name]["ids"][0]).ok()
}
