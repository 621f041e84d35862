//! GGUF version 3, whole or split.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use forebay_format::Format;
use serde_json::{Map, Value, json};

use super::{Model, create};
use crate::tensors::{self, Tensor};
use crate::vocabulary::Vocabulary;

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
    U64 = 10,
}

/// Returns the first part.
pub(super) fn write(model: &Model, folder: &Path, parts: usize) -> io::Result<PathBuf> {
    let mut keys = Map::new();
    keys.insert("general.architecture".to_owned(), model.architecture.into());
    keys.insert("general.quantization_version".to_owned(), 2.into());
    for (key, value) in
        model.gguf_keys.as_object().expect("an object").iter().filter(|entry| !entry.1.is_null())
    {
        keys.insert(format!("{}.{key}", model.architecture), value.clone());
    }
    keys.extend(tokenizer(model.vocabulary, model.vocab));
    let path = |number: usize| match parts {
        1 => folder.join("model.gguf"),
        _ => folder.join(format!("model-{:05}-of-{parts:05}.gguf", number + 1)),
    };
    let total = model.tensors.list.len();
    for (number, tensors) in model.tensors.list.chunks(total.div_ceil(parts)).enumerate() {
        // Only the first part has the model's keys.
        let mut keys = std::mem::take(&mut keys);
        if parts > 1 {
            for (key, value) in [("split.no", number), ("split.count", parts), ("split.tensors.count", total)]
            {
                keys.insert(key.to_owned(), value.into());
            }
        }
        create(&path(number), |file| part(file, &keys, tensors))?;
    }
    Ok(path(0))
}

fn tokenizer(vocabulary: &Vocabulary, rows: usize) -> impl Iterator<Item = (String, Value)> {
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    const USER_DEFINED: i32 = 4;
    const UNUSED: i32 = 5;
    let mut tokens = vocabulary.tokens();
    let mut types = vec![NORMAL; tokens.len() - vocabulary.special.len() - vocabulary.plain.len()];
    types.extend(
        vocabulary.special.iter().map(|_| CONTROL).chain(vocabulary.plain.iter().map(|_| USER_DEFINED)),
    );
    types.resize(rows, UNUSED);
    tokens.extend((tokens.len()..rows).map(|id| format!("[PAD{id}]")));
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

fn part(file: &mut dyn Write, keys: &Map<String, Value>, tensors: &[Tensor]) -> io::Result<()> {
    let mut out = b"GGUF\x03\0\0\0".to_vec();
    put_count(&mut out, tensors.len());
    put_count(&mut out, keys.len());
    for (key, value) in keys {
        let integer = match key.as_str() {
            "split.no" | "split.count" => Kind::U16,
            "split.tensors.count" => Kind::I32,
            _ if key.contains(".ple.head_") || key.ends_with(".ple.layer_multipliers") => Kind::U64,
            // As llama.cpp's converter has it, other integers in arrays are signed.
            _ if value.is_array() => Kind::I32,
            _ => Kind::U32,
        };
        put_string(&mut out, key);
        out.extend((kind(value, integer) as u32).to_le_bytes());
        put_value(&mut out, value, integer);
    }
    let mut offset = 0;
    for tensor in tensors {
        put_string(&mut out, &tensor.gguf_name);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&size| put_count(&mut out, size));
        let tensors::Kind::Whole(format) = tensor.kind else { panic!("GGUF has only whole matrices") };
        out.extend(type_number(format).to_le_bytes());
        put_count(&mut out, offset);
        offset += tensor.data.len.next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    file.write_all(&out)?;
    for Tensor { data, .. } in tensors {
        data.write(file)?;
        file.write_all(&[0; ALIGNMENT][..data.len.next_multiple_of(ALIGNMENT) - data.len])?;
    }
    Ok(())
}

fn type_number(format: Format) -> u32 {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::Q4_0 => 2,
        Format::Q4_1 => 3,
        Format::Q5_0 => 6,
        Format::Q5_1 => 7,
        Format::Q8_0 => 8,
        Format::Q2K => 10,
        Format::Q3K => 11,
        Format::Q4K => 12,
        Format::Q5K => 13,
        Format::Q6K => 14,
        Format::Iq2Xxs => 16,
        Format::Iq2Xs => 17,
        Format::Iq3Xxs => 18,
        Format::Iq1S => 19,
        Format::Iq4Nl => 20,
        Format::Iq3S => 21,
        Format::Iq2S => 22,
        Format::Iq4Xs => 23,
        Format::I32 => 26,
        Format::I64 => 27,
        Format::Iq1M => 29,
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

fn put_value(out: &mut Vec<u8>, value: &Value, integer: Kind) {
    let bytes = || value.as_i64().expect("an integer").to_le_bytes();
    match kind(value, integer) {
        Kind::U16 => out.extend(&bytes()[..2]),
        Kind::U32 | Kind::I32 => out.extend(&bytes()[..4]),
        Kind::U64 => out.extend(bytes()),
        Kind::F32 => out.extend((value.as_f64().expect("a number") as f32).to_le_bytes()),
        Kind::Bool => out.push(u8::from(value == true)),
        Kind::String => put_string(out, value.as_str().expect("a string")),
        Kind::Array => {
            let items = value.as_array().expect("an array");
            out.extend((kind(&items[0], integer) as u32).to_le_bytes());
            put_count(out, items.len());
            items.iter().for_each(|item| put_value(out, item, integer));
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
