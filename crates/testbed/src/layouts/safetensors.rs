//! A Hugging Face folder.

use forebay_format::{Format, Scale};
use serde_json::{Value, json};

use super::Model;
use crate::tensors::Tensor;

struct Entry<'a> {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: &'a [u8],
}

pub(super) fn files(model: &Model, shards: usize) -> Vec<(String, Vec<u8>)> {
    let mut entries: Vec<_> = model.tensors.iter().flat_map(entries).collect();
    let total: usize = entries.iter().map(|entry| entry.bytes.len()).sum();
    let mut index = json!({"metadata": {"total_size": total}, "weight_map": {}});
    let mut files = Vec::new();
    let per_shard = entries.len().div_ceil(shards);
    for (number, entries) in (1..).zip(entries.chunks_mut(per_shard)) {
        let file = match shards {
            1 => "model.safetensors".to_owned(),
            _ => format!("model-{number:05}-of-{shards:05}.safetensors"),
        };
        // As in V4's shards, scales lie far from their matrices and experts sort as text.
        entries.sort_by_key(|entry| (!entry.name.ends_with(".scale"), entry.name.clone()));
        for entry in &*entries {
            index["weight_map"][&entry.name] = file.as_str().into();
        }
        files.push((file, shard(entries)));
    }
    let mut add =
        |name: &str, value: &Value| files.push((name.to_owned(), format!("{value:#}\n").into_bytes()));
    if shards > 1 {
        add("model.safetensors.index.json", &index);
    }
    add("config.json", &model.config);
    add("generation_config.json", &json!({"eos_token_id": model.vocabulary.id(model.vocabulary.eos)}));
    add("tokenizer.json", &model.vocabulary.tokenizer_json());
    add("tokenizer_config.json", &model.vocabulary.tokenizer_config());
    files
}

fn entries(tensor: &Tensor) -> Vec<Entry<'_>> {
    let (dtype, shape) = match tensor.format {
        Format::Fp8(_) => ("F8_E4M3", tensor.shape.clone()),
        Format::Fp4 => ("I8", vec![tensor.shape[0], tensor.shape[1] / 2]),
        Format::F32 | Format::F16 | Format::Bf16 | Format::I32 | Format::I64 => {
            (tensor.format.name(), tensor.shape.clone())
        }
        format => panic!("safetensors has no {format}"),
    };
    let mut entries = vec![Entry { name: tensor.name.clone(), dtype, shape, bytes: &tensor.data }];
    if let Some(plane) = tensor.format.scale_plane() {
        let (suffix, dtype) = match plane.scale {
            Scale::E8m0 => ("scale", "F8_E8M0"),
            Scale::F32 => ("weight_scale_inv", "F32"),
            Scale::Bf16 => ("weight_scale_inv", "BF16"),
            Scale::E4m3 => ("weight_scale", "F8_E4M3"),
        };
        entries.push(Entry {
            name: tensor.name.strip_suffix("weight").expect("a weight").to_owned() + suffix,
            dtype,
            shape: vec![tensor.shape[0].div_ceil(plane.tile_rows), tensor.shape[1].div_ceil(plane.tile_cols)],
            bytes: &tensor.scales,
        });
    }
    entries
}

/// Nothing is padded: the format promises no alignment.
fn shard(entries: &[Entry]) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut data = Vec::new();
    for Entry { name, dtype, shape, bytes } in entries {
        header[name] =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend_from_slice(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
