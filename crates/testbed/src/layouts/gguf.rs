//! GGUF version 3, whole or split.

use forebay_format::Format;
use serde_json::{Map, Value, json};

use super::Model;
use crate::tensors::Tensor;
use crate::vocabulary::{self, Vocabulary};

const ALIGNMENT: usize = 32;

/// The types of values.
#[derive(Clone, Copy)]
enum Kind {
    U16 = 2,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    String = 8,
    Array = 9,
}

pub(super) fn files(model: &Model, parts: usize) -> Vec<(String, Vec<u8>)> {
    let mut keys = Map::new();
    keys.insert("general.architecture".to_owned(), model.architecture.into());
    keys.insert("general.quantization_version".to_owned(), 2.into());
    for (key, value) in model.gguf_keys.as_object().expect("an object") {
        keys.insert(format!("{}.{key}", model.architecture), value.clone());
    }
    keys.extend(tokenizer(model.vocabulary));
    if parts == 1 {
        return vec![("model.gguf".to_owned(), part(&keys, &model.tensors))];
    }
    let total = model.tensors.len();
    let file = |(number, tensors)| {
        // Only the first part has the model's keys.
        let mut keys = std::mem::take(&mut keys);
        for (key, value) in [("split.no", number), ("split.count", parts), ("split.tensors.count", total)] {
            keys.insert(key.to_owned(), value.into());
        }
        (format!("model-{:05}-of-{parts:05}.gguf", number + 1), part(&keys, tensors))
    };
    model.tensors.chunks(total.div_ceil(parts)).enumerate().map(file).collect()
}

fn tokenizer(vocabulary: &Vocabulary) -> impl Iterator<Item = (String, Value)> {
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    const USER_DEFINED: i32 = 4;
    const UNUSED: i32 = 5;
    let mut tokens = vocabulary.tokens();
    let mut types = vec![NORMAL; tokens.len() - vocabulary.special.len() - vocabulary.plain.len()];
    types.extend(
        vocabulary.special.iter().map(|_| CONTROL).chain(vocabulary.plain.iter().map(|_| USER_DEFINED)),
    );
    types.resize(vocabulary::SIZE, UNUSED);
    tokens.extend((tokens.len()..vocabulary::SIZE).map(|id| format!("[PAD{id}]")));
    [
        ("ggml.model", json!("gpt2")),
        ("ggml.pre", json!("gpt-2")),
        ("ggml.tokens", json!(tokens)),
        ("ggml.token_type", json!(types)),
        ("ggml.merges", json!(vocabulary.merges())),
        ("ggml.bos_token_id", json!(vocabulary.bos.map(|token| vocabulary.id(token)))),
        ("ggml.eos_token_id", json!(vocabulary.id(vocabulary.eos))),
        ("ggml.add_bos_token", json!(false)),
        ("chat_template", json!(vocabulary.template)),
    ]
    .into_iter()
    .filter(|(_, value)| !value.is_null())
    .map(|(key, value)| (format!("tokenizer.{key}"), value))
}

fn part(keys: &Map<String, Value>, tensors: &[Tensor]) -> Vec<u8> {
    let mut out = b"GGUF\x03\0\0\0".to_vec();
    put_count(&mut out, tensors.len());
    put_count(&mut out, keys.len());
    for (key, value) in keys {
        let integer = match key.as_str() {
            "split.no" | "split.count" => Kind::U16,
            "split.tensors.count" => Kind::I32,
            _ => Kind::U32,
        };
        put_string(&mut out, key);
        let kind = kind(value, integer);
        out.extend((kind as u32).to_le_bytes());
        put_value(&mut out, kind, value);
    }
    let mut data = Vec::new();
    for tensor in tensors {
        put_string(&mut out, &tensor.gguf_name);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&size| put_count(&mut out, size));
        out.extend(type_number(tensor.format).to_le_bytes());
        put_count(&mut out, data.len());
        data.extend_from_slice(&tensor.data);
        data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out.append(&mut data);
    out
}

fn type_number(format: Format) -> u32 {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q5_0 => 6,
        Format::Q8_0 => 8,
        Format::Q4K => 12,
        Format::Q5K => 13,
        Format::Q6K => 14,
        Format::I32 => 26,
        Format::I64 => 27,
        Format::Bf16 => 30,
        Format::Mxfp4 => 39,
        _ => panic!("GGUF has no {format}"),
    }
}

fn kind(value: &Value, integer: Kind) -> Kind {
    match value {
        Value::Bool(_) => Kind::Bool,
        Value::String(_) => Kind::String,
        Value::Array(_) => Kind::Array,
        _ if value.is_f64() => Kind::F32,
        _ => integer,
    }
}

fn put_value(out: &mut Vec<u8>, of: Kind, value: &Value) {
    let integer = || value.as_i64().expect("an integer").to_le_bytes();
    match of {
        Kind::U16 => out.extend(&integer()[..2]),
        Kind::U32 | Kind::I32 => out.extend(&integer()[..4]),
        Kind::F32 => out.extend((value.as_f64().expect("a number") as f32).to_le_bytes()),
        Kind::Bool => out.push(u8::from(value == true)),
        Kind::String => put_string(out, value.as_str().expect("a string")),
        Kind::Array => {
            let items = value.as_array().expect("an array");
            // As llama.cpp's converter has it, integers in arrays are signed.
            let kind = kind(&items[0], Kind::I32);
            out.extend((kind as u32).to_le_bytes());
            put_count(out, items.len());
            items.iter().for_each(|item| put_value(out, kind, item));
        }
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend_from_slice(text.as_bytes());
}
