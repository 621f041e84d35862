//! Checkpoints that other programs wrote.

use std::collections::BTreeMap;
use std::fs;

use forebay_checkpoint::{Checkpoint, read_json};
use forebay_format::{Format, Scale};
use forebay_testbed::shared;

use crate::safetensors::{folder, write_raw};

#[test]
#[ignore = "needs the shared test data"]
fn shared_oracles_open_with_their_formats() {
    let dense = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight";
    let expert = "layers.0.ffn.experts.0.w1.weight";
    let qwen = "model.language_model.layers.0.mlp.experts";
    let table = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding.shard_15.weight";
    for (case, name, format) in [
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight", Format::Bf16),
        ("qwen3_moe", "model.layers.0.self_attn.q_proj.weight", Format::Bf16),
        ("deepseek_v2", dense, Format::Bf16),
        ("deepseek_v3", dense, Format::Bf16),
        ("deepseek_v3_fp8", dense, Format::Fp8(Scale::F32)),
        ("deepseek_v32_fp8", dense, Format::Fp8(Scale::F32)),
        ("deepseek_v4", "layers.0.ffn.gate.tid2eid", Format::I64),
        ("deepseek_v4_native", expert, Format::Fp4),
        ("deepseek_v4_nvfp4", "layers.0.attn.wkv.weight", Format::Fp8(Scale::E8m0)),
        ("deepseek_v4_nvfp4", expert, Format::Nvfp4),
        ("qwen4_exp_fp8", table, Format::Fp8Whole(Scale::Bf16)),
        ("qwen4_exp", &format!("{qwen}.gate_up_proj"), Format::Bf16),
        ("qwen4_exp_fp8", &format!("{qwen}.0.up_proj.weight"), Format::Fp8(Scale::Bf16)),
    ] {
        let checkpoint = Checkpoint::open(&shared(&format!("oracle/{case}"))).unwrap();
        assert_eq!(checkpoint.matrix(name).unwrap().format, format, "{case}");
    }
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_real_v4_shard_pairs_every_byte() {
    let model = shared("models/DeepSeek-V4-Flash-0731-REAP-160");
    let path = model.join("header-00004-of-00048.json");
    let header = read_json(&path).unwrap();
    let header = header.as_object().unwrap();
    let data_len = header.values().filter_map(|entry| entry["data_offsets"][1].as_u64()).max().unwrap();
    let folder = folder(read_json(&model.join("config.json")).unwrap());
    write_raw(&folder.path().join("model.safetensors"), &fs::read_to_string(path).unwrap(), data_len);

    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let mut bytes = BTreeMap::<Format, u64>::new();
    for name in header.keys().filter(|name| !name.ends_with(".scale") && *name != "__metadata__") {
        let matrix = checkpoint.matrix(name).unwrap();
        *bytes.entry(matrix.format).or_default() += matrix.bytes() as u64;
    }
    assert_eq!(bytes[&Format::Fp4], 160 * 13_369_344);
    assert_eq!(bytes.values().sum::<u64>(), data_len);
    let down = checkpoint.matrix("layers.2.ffn.experts.159.w2.weight").unwrap();
    assert_eq!((down.rows, down.cols), (4096, 2048));
}
