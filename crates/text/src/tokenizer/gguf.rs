//! A tokenizer from a GGUF's `tokenizer.ggml` keys.

use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::models::bpe::Vocab;

use super::added::Added;
use super::{Description, splits};
use crate::Error;

// Values of `token_type`, from the GGUF specification.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

pub(super) fn describe(path: &Path, keys: &Map<String, Value>) -> Result<Description, Error> {
    let get = |name: &str| keys.get(&format!("tokenizer.ggml.{name}"));
    let bad = |name: &str| Error::damaged(path, format!("tokenizer.ggml.{name} is missing or malformed"));
    let list = |name: &str| get(name).and_then(Value::as_array).ok_or_else(|| bad(name));
    let id = |name: &str| {
        let id =
            get(name).map(|id| id.as_u64().and_then(|id| u32::try_from(id).ok()).ok_or_else(|| bad(name)));
        id.transpose()
    };
    let unsupported = |name: &str, supported: String| {
        let found = get(name)
            .map_or(format!("no tokenizer.ggml.{name}"), |it| format!("tokenizer.ggml.{name} = {it}"));
        Error::unsupported(path, found, supported)
    };

    if get("model").is_none_or(|model| model != "gpt2") {
        return Err(unsupported("model", "gpt2 (byte-level BPE)".into()));
    }
    // The converter recognises a tokenizer by a sample text, on which Granite's cannot be told from
    // Refact's. But Granite's does not set digits apart first, which matters after a run of whitespace.
    let granite = keys.get("general.architecture").is_some_and(|name| name == "granitemoe");
    let (normalizer, splitter) = get("pre")
        .and_then(Value::as_str)
        .and_then(|name| splits::named(if granite && name == "refact" { "gpt-2" } else { name }))
        .ok_or_else(|| unsupported("pre", format!("one of {}", splits::NAMES.join(", "))))?;

    let (tokens, types) = (list("tokens")?, list("token_type")?);
    if tokens.len() != types.len() {
        return Err(Error::damaged(
            path,
            format!("it has {} tokens but {} token types", tokens.len(), types.len()),
        ));
    }
    let mut vocab = Vocab::with_capacity(tokens.len());
    let mut added = Vec::new();
    for ((token, kind), id) in tokens.iter().zip(types).zip(0..) {
        let token = token.as_str().ok_or_else(|| bad("tokens"))?;
        let kind = kind.as_u64().ok_or_else(|| bad("token_type"))?;
        // Older converters type the embedding's padding as user-defined.
        if kind == UNUSED || (kind == USER_DEFINED && token == format!("[PAD{id}]")) {
            continue;
        }
        if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) {
            added.push(Added {
                id,
                content: token.into(),
                special: kind != USER_DEFINED,
                ..Added::default()
            });
        }
        vocab.entry(token.into()).or_insert(id);
    }
    let merges = list("merges")?.iter().map(|merge| {
        let (left, right) =
            merge.as_str().and_then(|merge| merge.split_once(' ')).ok_or_else(|| bad("merges"))?;
        Ok((left.into(), right.into()))
    });
    let merges = merges.collect::<Result<_, Error>>()?;

    let mut named = std::collections::BTreeMap::new();
    for (name, key) in [
        ("bos_token", "bos_token_id"),
        ("eos_token", "eos_token_id"),
        ("pad_token", "padding_token_id"),
        ("unk_token", "unknown_token_id"),
    ] {
        named.extend(id(key)?.and_then(|id| Some((name, tokens.get(id as usize)?.as_str()?.to_owned()))));
    }
    let bos = match get("add_bos_token") {
        Some(Value::Bool(true)) => Some(id("bos_token_id")?.ok_or_else(|| bad("bos_token_id"))?),
        Some(Value::Bool(false)) | None => None,
        Some(_) => return Err(bad("add_bos_token")),
    };
    let stop_ids =
        [id("eos_token_id")?, id("eot_token_id")?, id("eom_token_id")?].into_iter().flatten().collect();
    let path = path.into();
    Ok(Description {
        path,
        vocab,
        merges,
        ignore_merges: false,
        added,
        normalizer,
        splitter,
        bos,
        stop_ids,
        named,
    })
}
