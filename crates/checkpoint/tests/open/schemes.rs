//! Pairing quantised safetensors with their scales.

use forebay_checkpoint::{Checkpoint, Error};
use forebay_format::{Format, Matrix, Scale};
use serde_json::{Value, json};

use crate::refused;
use crate::safetensors::{Entry, folder, write};

fn matrix_with(config: Value, entries: &[Entry]) -> Result<Matrix, Error> {
    let folder = folder(config);
    write(&folder.path().join("model.safetensors"), entries);
    Checkpoint::open(folder.path()).unwrap().matrix("m.weight")
}

fn matrix(entries: &[Entry]) -> Result<Matrix, Error> {
    matrix_with(json!({}), entries)
}

fn geometry(entries: &[Entry]) -> (Format, usize, usize, usize, usize) {
    let matrix = matrix(entries).unwrap();
    (matrix.format, matrix.rows, matrix.cols, matrix.data.len, matrix.scales.unwrap().len)
}

#[test]
fn fp8_takes_either_name_and_three_types_of_scale() {
    for name in ["m.scale", "m.weight_scale_inv"] {
        for (dtype, scale, len) in
            [("F32", Scale::F32, 40), ("BF16", Scale::Bf16, 20), ("F8_E8M0", Scale::E8m0, 10)]
        {
            let found = geometry(&[("m.weight", "F8_E4M3", &[576, 130]), (name, dtype, &[5, 2])]);
            assert_eq!(found, (Format::Fp8(scale), 576, 130, 576 * 130, len));
        }
    }
}

#[test]
fn fp4_has_its_logical_width() {
    for dtype in ["I8", "U8"] {
        let found = geometry(&[("m.weight", dtype, &[3, 32]), ("m.scale", "F8_E8M0", &[3, 2])]);
        assert_eq!(found, (Format::Fp4, 3, 64, 96, 6));
    }
    refused(matrix(&[("m.weight", "I8", &[3, 24]), ("m.scale", "F8_E8M0", &[3, 2])]), &["1 x 32"]);
    refused(matrix(&[("m.weight", "I8", &[3, 32]), ("m.scale", "F8_E8M0", &[3, 4])]), &["1 x 32"]);
}

#[test]
fn nvfp4_needs_a_scale_for_each_16_and_one_f32() {
    let (weight, scales): (Entry, Entry) =
        (("m.weight", "U8", &[3, 32]), ("m.weight_scale", "F8_E4M3", &[3, 4]));
    for shape in [&[][..], &[1]] {
        let entries = [weight, scales, ("m.weight_scale_2", "F32", shape), ("m.input_scale", "F32", &[])];
        assert_eq!(geometry(&entries), (Format::Nvfp4, 3, 64, 96, 12));
        assert_eq!(matrix(&entries).unwrap().bytes(), 96 + 12 + 4);
    }
    let factor: Entry = ("m.weight_scale_2", "F32", &[]);
    refused(matrix(&[weight, scales]), &["`weight_scale` of F8_E4M3 [3, 4]"]);
    refused(matrix(&[weight, scales, ("m.weight_scale_2", "F32", &[3])]), &["`weight_scale_2` of F32 [3]"]);
    refused(matrix(&[weight, scales, ("m.weight_scale_2", "BF16", &[])]), &["`weight_scale_2` of BF16"]);
    refused(matrix(&[weight, ("m.weight_scale", "F8_E4M3", &[3, 2]), factor]), &["NVFP4", "1 x 16"]);
}

#[test]
fn fp8_with_one_scale_may_share_it_between_the_shards_of_a_table() {
    let whole = matrix(&[("m.weight", "F8_E4M3", &[300, 8]), ("m.weight_scale", "F32", &[])]).unwrap();
    assert_eq!((whole.format, whole.scales, whole.bytes()), (Format::Fp8Whole(Scale::F32), None, 2404));

    let folder = folder(json!({}));
    let names = ["t.shard_0.weight", "t.shard_10.weight", "t.other.weight"];
    let mut entries: Vec<Entry> = names.map(|name| (name, "F8_E4M3", &[5, 8][..])).into();
    entries.push(("t.weight_scale", "BF16", &[1]));
    write(&folder.path().join("model.safetensors"), &entries);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let factor = checkpoint.matrix("t.weight_scale").unwrap().data;
    for name in &names[..2] {
        let shard = checkpoint.matrix(name).unwrap();
        assert_eq!((shard.format, shard.factor), (Format::Fp8Whole(Scale::Bf16), Some(factor)));
    }
    refused(checkpoint.matrix(names[2]), &["FP8 without"]);
}

#[test]
fn each_slice_of_a_stack_must_begin_a_tile() {
    let found = geometry(&[("m.weight", "F8_E4M3", &[3, 256, 64]), ("m.scale", "F32", &[3, 2, 1])]);
    assert_eq!(found, (Format::Fp8(Scale::F32), 768, 64, 768 * 64, 24));
    refused(matrix(&[("m.weight", "F8_E4M3", &[3, 200, 64]), ("m.scale", "F32", &[3, 2, 1])]), &["stacked"]);
}

#[test]
fn other_block_sizes_are_named_even_if_the_grid_agrees() {
    let entries: &[Entry] = &[("m.weight", "F8_E4M3", &[192, 192]), ("m.scale", "F32", &[2, 2])];
    let config = |size| json!({"quantization_config": {"weight_block_size": [size, size]}});
    assert!(matrix_with(config(128), entries).is_ok());
    refused(matrix_with(config(96), entries), &["[96,96]"]);
    refused(matrix_with(json!({"text_config": config(96)}), entries), &["[96,96]"]);
    refused(matrix(&[entries[0], ("m.scale", "F32", &[3, 3])]), &["F32 scales [3, 3]", "128 x 128"]);
}

#[test]
fn other_schemes_are_named() {
    let (fp8, one): (Entry, &[usize]) = (("m.weight", "F8_E4M3", &[8, 8]), &[1, 1]);
    let packed: Entry = ("m.weight", "U8", &[8, 8]);
    let cases: [(&[Entry], &str); 16] = [
        (&[packed, ("m.weight_scale", "F8_E4M3", &[8, 1]), ("m.weight_global_scale", "F32", &[])], "NVFP4"),
        (&[fp8, ("m.weight_scale", "F32", &[]), ("m.pre_quant_scale", "F32", &[8])], "`pre_quant_scale`"),
        (&[fp8, ("m.weight_scale", "F32", &[]), ("m.scale", "F32", one)], "two sets"),
        (&[("m.weight", "I8", &[8, 8]), ("m.weight_scale", "F32", &[])], "I8 with a `weight_scale`"),
        (&[("m.qweight", "I32", &[8, 1]), ("m.scales", "F16", one)], "AWQ and GPTQ"),
        (&[("m.weight_packed", "I32", &[8, 1])], "compressed-tensors"),
        (&[("m.weight", "U32", &[8, 1]), ("m.scales", "F16", one)], "MLX"),
        (&[packed, ("m.weight.absmax", "U8", &[1])], "bitsandbytes"),
        (&[fp8], "FP8 without"),
        (&[fp8, ("m.weight_scale", "F32", &[8, 1])], "`weight_scale` of F32 [8, 1]"),
        (&[fp8, ("m.scale", "F16", one)], "F16 scales"),
        (&[fp8, ("m.scale", "F32", one), ("m.weight_scale_inv", "F32", one)], "two sets"),
        (&[("m.weight", "BF16", &[8, 8]), ("m.weight_scale_inv", "F32", one)], "BF16 [8, 8] with F32 scales"),
        (&[("m.weight", "F8_E5M2", &[8, 8]), ("m.scale", "F32", one)], "F8_E5M2"),
        (&[packed], "as U8"),
        (&[("m.weight", "F3_NEW", &[8])], "as F3_NEW"),
    ];
    for (entries, words) in cases {
        refused(matrix(entries), &["`m.weight`", words]);
    }
    let awq = json!({"quantization_config": {"quant_method": "awq"}});
    refused(matrix_with(awq, cases[4].0), &[r#"quant_method "awq""#]);
}

#[test]
fn tensors_that_nobody_asks_for_may_have_any_type() {
    let entries: &[Entry] =
        &[("mtp.a", "F3_NEW", &[5]), ("visual.b", "BOOL", &[3]), ("m.weight", "F16", &[2])];
    assert_eq!(matrix(entries).unwrap().format, Format::F16);
}
