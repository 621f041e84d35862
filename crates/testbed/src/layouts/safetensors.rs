//! A Hugging Face folder.

use std::io::{self, Write};
use std::path::Path;

use forebay_format::{Format, Scale};
use serde_json::{Value, json};

use super::{Model, create};
use crate::bytes::Bytes;
use crate::tensors::{Kind, Tensor};

struct Entry<'a> {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: &'a Bytes,
}

pub(super) fn write(model: &Model, folder: &Path, shards: usize) -> io::Result<()> {
    let scale_name = if model.architecture == "deepseek4" { "scale" } else { "weight_scale_inv" };
    // The format promises no alignment, but published files have this much.
    let alignment = model.tensors.size.pick(1, 8);
    let mut entries: Vec<_> =
        model.tensors.list.iter().flat_map(|tensor| entries(tensor, scale_name)).collect();
    let total: usize = entries.iter().map(|entry| entry.bytes.len).sum();
    let mut index = json!({"metadata": {"total_size": total}, "weight_map": {}});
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
        create(&folder.join(file), |out| shard(out, entries, alignment))?;
    }
    let add = |name: &str, value: &Value| std::fs::write(folder.join(name), format!("{value:#}\n"));
    if shards > 1 {
        add("model.safetensors.index.json", &index)?;
    }
    add("config.json", &model.config)?;
    add("generation_config.json", &json!({"eos_token_id": model.vocabulary.id(model.vocabulary.eos)}))?;
    add("tokenizer.json", &model.vocabulary.tokenizer_json())?;
    add("tokenizer_config.json", &model.vocabulary.tokenizer_config())?;
    Ok(())
}

fn entries<'a>(tensor: &'a Tensor, scale_name: &str) -> Vec<Entry<'a>> {
    let entry = |dtype, shape| Entry { name: tensor.name.clone(), dtype, shape, bytes: &tensor.data };
    let format = match tensor.kind {
        Kind::Whole(format) => format,
        Kind::Part(dtype) => return vec![entry(dtype, tensor.shape.clone())],
    };
    let (dtype, shape) = match format {
        Format::Fp8(_) => ("F8_E4M3", tensor.shape.clone()),
        Format::Fp4 => ("I8", vec![tensor.shape[0], tensor.shape[1] / 2]),
        Format::F32 | Format::F16 | Format::Bf16 | Format::I32 | Format::I64 => {
            (format.name(), tensor.shape.clone())
        }
        format => panic!("safetensors has no {format}"),
    };
    let mut entries = vec![entry(dtype, shape)];
    if let Some(plane) = format.scale_plane() {
        let dtype = match plane.scale {
            Scale::F32 => "F32",
            Scale::Bf16 => "BF16",
            Scale::E8m0 => "F8_E8M0",
            Scale::E4m3 => "F8_E4M3",
        };
        entries.push(Entry {
            name: tensor.name.strip_suffix("weight").expect("a weight").to_owned() + scale_name,
            dtype,
            shape: vec![tensor.shape[0].div_ceil(plane.tile_rows), tensor.shape[1].div_ceil(plane.tile_cols)],
            bytes: &tensor.scales,
        });
    }
    entries
}

fn shard(out: &mut dyn Write, entries: &[Entry], alignment: usize) -> io::Result<()> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut offset = 0;
    for Entry { name, dtype, shape, bytes } in entries {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + bytes.len]});
        offset += bytes.len;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(alignment), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    entries.iter().try_for_each(|entry| entry.bytes.write(out))
}
