//! One GGUF file.

use forebay_checkpoint::Checkpoint;
use forebay_format::Format;
use serde_json::json;

use crate::gguf_writer::{ARRAY, Gguf, STRING, U32, array, keys, open_bytes, string};
use crate::{LFS_POINTER, refused};

fn one_tensor() -> Gguf {
    Gguf::new().tensor("a", &[16], 0, &[0; 64])
}

#[test]
fn unsupported_types_open_and_are_named_on_demand() {
    let checkpoint = Gguf::new()
        .tensor("tq", &[256, 3], 35, &[0; 198])
        .tensor("new", &[7], 1234, &[0; 9])
        .tensor("q.weight", &[32], 8, &[0; 34])
        .tensor("q.scale", &[1], 0, &[0; 4])
        .tensor("fine", &[32, 2, 3], 8, &[0; 204])
        .open()
        .unwrap();
    refused(checkpoint.matrix("tq"), &["`tq`", "TQ2_0"]);
    refused(checkpoint.matrix("new"), &["`new`", "type 1234"]);
    refused(checkpoint.matrix("q.weight"), &["Q8_0 with a separate `scale`"]);
    refused(checkpoint.matrix("absent"), &["no tensor `absent`"]);
    assert_eq!(checkpoint.shape("tq"), Some(&[3, 256][..]));
    assert_eq!(checkpoint.shape("absent"), None);
    let fine = checkpoint.matrix("fine").unwrap();
    assert_eq!((fine.format, fine.rows, fine.cols), (Format::Q8_0, 6, 32));
}

#[test]
fn floats_that_are_not_finite_stay_visible() {
    let infinities = [f64::INFINITY, f64::NEG_INFINITY].map(f64::to_le_bytes).concat();
    let file =
        Gguf::new().key("eps", 6, &f32::NAN.to_le_bytes()).key("ends", ARRAY, &array(12, 2, &infinities));
    assert_eq!(json!(keys(&file.open().unwrap())), json!({"eps": "NaN", "ends": ["inf", "-inf"]}));
}

#[test]
fn other_files_and_versions_are_named() {
    refused(open_bytes(LFS_POINTER.as_bytes()), &["model.gguf", "Git LFS pointer"]);
    refused(open_bytes(b"<!DOCTYPE html>"), &["<!DO", "not a GGUF"]);
    refused(open_bytes(b""), &["cut short", "0 bytes"]);
    refused(Gguf { version: 1, ..one_tensor() }.open(), &["version 1"]);
    refused(Gguf { version: 4, ..one_tensor() }.open(), &["version 4"]);
    refused(Gguf { version: 3 << 24, ..one_tensor() }.open(), &["big-endian"]);
    refused(Checkpoint::open("no/such.gguf".as_ref()), &["cannot read no/such.gguf"]);
}

#[test]
fn a_short_file_is_named_with_both_sizes() {
    let bytes = one_tensor().bytes();
    assert_eq!(bytes.len(), 128);
    refused(open_bytes(&bytes[..100]), &["model.gguf", "has 100 bytes", "at least 128"]);
    // The size of an unsupported type is checked too.
    refused(Gguf::new().tensor("iq", &[256], 16, &[0; 65]).open(), &["cut short"]);
}

#[test]
fn damaged_tensor_tables_are_refused() {
    let with =
        |name, dimensions: &[u64], kind, offset| one_tensor().entry(name, dimensions, kind, offset).open();
    refused(with("b", &[1], 0, 32), &[r#""a" and "b" overlap"#]);
    refused(with("b", &[1], 0, 1 << 40), &["cut short"]);
    refused(with("b", &[1], 999, 1 << 40), &["cut short"]);
    refused(with("b", &[1], 0, u64::MAX - 31), &[r#""b""#, "offset"]);
    refused(with("b", &[1], 0, 68), &["not a multiple of 32"]);
    refused(with("b", &[4, 0], 0, 64), &["empty shape [0, 4]"]);
    refused(with("b", &[1 << 32, 1 << 32], 0, 64), &["impossibly large shape"]);
    refused(with("b", &[1 << 62], 0, 64), &["impossibly large shape"]);
    refused(with("b", &[1; 5], 0, 64), &["5 dimensions"]);
    refused(with("b", &[128, 2], 12, 64), &["rows of 128", "Q4_K", "256"]);
    refused(with("", &[1], 0, 64), &["empty"]);
    refused(one_tensor().tensor("a", &[1], 0, &[0; 4]).open(), &[r#""a" appears twice"#]);
}

#[test]
fn damaged_keys_are_refused() {
    let with = |key, kind, value: &[u8]| one_tensor().key(key, kind, value).open();
    refused(with("k", 13, &[]), &[r#""k""#, "value type 13"]);
    refused(with("k", 7, &[2]), &["boolean"]);
    refused(with("k", STRING, &string(b"\xff")), &[r#""k""#, "UTF-8"]);
    for alignment in [0_u32, 24] {
        refused(with("general.alignment", U32, &alignment.to_le_bytes()), &["general.alignment"]);
    }
    refused(with("general.alignment", 10, &(1_u64 << 63).to_le_bytes()), &["general.alignment"]);
    refused(one_tensor().key("k", 0, &[1]).key("k", 0, &[1]).open(), &[r#""k" appears twice"#]);
}

#[test]
fn huge_counts_are_refused_before_anything_is_allocated() {
    for (at, what) in [(8, "tensors"), (16, "metadata keys"), (24, "bytes in a name")] {
        let mut bytes = one_tensor().bytes();
        bytes[at..at + 8].fill(0xff);
        refused(open_bytes(&bytes), &["more than", what]);
    }
    let with = |kind, value: &[u8]| Gguf::new().key("k", kind, value).open();
    refused(with(STRING, &u64::MAX.to_le_bytes()), &["bytes of header"]);
    refused(with(STRING, &100_000_000_u64.to_le_bytes()), &["cut short"]);
    refused(with(ARRAY, &array(STRING, u64::MAX, &[])), &["items in metadata arrays"]);
    refused(with(ARRAY, &array(STRING, 4_000_000, &[])), &["cut short"]);
}

#[test]
fn nesting_is_limited() {
    let nested = |depth: usize| {
        let value = [array(ARRAY, 1, &[]).repeat(depth - 1), array(0, 1, &[7])].concat();
        Gguf::new().key("k", ARRAY, &value).open()
    };
    assert_eq!(keys(&nested(8).unwrap())["k"], json!([[[[[[[[7]]]]]]]]));
    refused(nested(9), &["8 levels"]);
    refused(nested(100_000), &["8 levels"]);
}

#[test]
fn a_large_vocabulary_is_within_the_limits() {
    let tokens: Vec<u8> = (0..250_000).flat_map(|id| string(format!("t{id}"))).collect();
    let tokens = array(STRING, 250_000, &tokens);
    let checkpoint = one_tensor().key("tokens", ARRAY, &tokens).key("merges", ARRAY, &tokens).open().unwrap();
    assert_eq!(keys(&checkpoint)["merges"][249_999], "t249999");
}
