//! The files of a safetensors folder.

use std::fs;
use std::path::Path;

use forebay_checkpoint::{Checkpoint, Error, Metadata, read_json};
use forebay_format::{Extent, Format};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{LFS_POINTER, refused, resize};

pub type Entry<'a> = (&'a str, &'a str, &'a [usize]);

/// The data is a hole in the file.
pub fn write_raw(path: &Path, header: &str, data_len: u64) {
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    resize(path, 8 + header.len() as u64 + data_len);
}

pub fn write(path: &Path, entries: &[Entry]) {
    let mut header = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut end = 0;
    for &(name, dtype, shape) in entries {
        let bytes = [("64", 8), ("32", 4), ("16", 2)].iter().find(|(bits, _)| dtype.ends_with(bits));
        let begin = end;
        end += shape.iter().product::<usize>() * bytes.map_or(1, |(_, bytes)| *bytes);
        header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}));
    }
    write_raw(path, &Value::Object(header).to_string(), end as u64);
}

pub fn folder(config: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn write_index(folder: &TempDir, weight_map: Value) {
    let index = json!({"metadata": {"total_size": 16_388}, "weight_map": weight_map});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
}

/// A weight in one shard and its scale in the other.
fn sharded() -> TempDir {
    let folder = folder(json!({"model_type": "x"}));
    write(&folder.path().join("one.safetensors"), &[("w.weight", "F8_E4M3", &[128, 128])]);
    write(&folder.path().join("two.safetensors"), &[("w.scale", "F32", &[1, 1])]);
    write_index(&folder, json!({"w.scale": "two.safetensors", "w.weight": "one.safetensors"}));
    folder
}

fn open_raw(header: &str, data_len: u64) -> Result<Checkpoint, Error> {
    let folder = folder(json!({}));
    write_raw(&folder.path().join("model.safetensors"), header, data_len);
    Checkpoint::open(folder.path())
}

#[test]
fn offsets_count_from_the_end_of_the_header() {
    let header = r#"{"a":{"dtype":"BF16","shape":[2,3,5],"data_offsets":[4,64]},
                     "b":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}   "#;
    let checkpoint = open_raw(header, 64).unwrap();
    let (a, b) = (checkpoint.matrix("a").unwrap(), checkpoint.matrix("b").unwrap());
    assert_eq!((a.format, a.rows, a.cols, a.scales), (Format::Bf16, 6, 5, None));
    assert_eq!(a.data, Extent { file: 0, offset: 8 + header.len() as u64 + 4, len: 60 });
    assert_eq!((b.format, b.rows, b.cols), (Format::F32, 1, 1));
    assert_eq!(checkpoint.shape("a"), Some(&[2, 3, 5][..]));
}

#[test]
fn the_folder_or_any_shard_opens_the_model() {
    let model = sharded();
    for given in [model.path(), &model.path().join("two.safetensors")] {
        let checkpoint = Checkpoint::open(given).unwrap();
        let matrix = checkpoint.matrix("w.weight").unwrap();
        let files: Vec<_> = matrix.extents().map(|extent| checkpoint.files()[extent.file].clone()).collect();
        assert_eq!(files, ["one.safetensors", "two.safetensors"].map(|name| model.path().join(name)));
        let Metadata::Safetensors { folder, config } = checkpoint.metadata() else { panic!("read as GGUF") };
        assert_eq!((folder.as_path(), &config["model_type"]), (model.path(), &json!("x")));
    }
}

#[test]
fn a_faulty_shard_is_named() {
    let folder = sharded();
    let (open, two) = (|| Checkpoint::open(folder.path()), folder.path().join("two.safetensors"));
    let size = fs::metadata(&two).unwrap().len();
    resize(&two, size + 1);
    refused(open(), &["two.safetensors", &format!("has {} bytes", size + 1), &format!("for {size}")]);
    for len in [size - 1, 20, 3] {
        resize(&two, len);
        refused(open(), &["two.safetensors is cut short", &format!("has {len} bytes")]);
    }
    write(&two, &[("w.scale", "F32", &[1, 1])]);
    resize(&two, size - 2);
    refused(open(), &[&format!("at least {size}")]);
    fs::write(&two, LFS_POINTER).unwrap();
    refused(open(), &["two.safetensors is a Git LFS pointer"]);
    write(&two, &[("other", "F32", &[1])]);
    refused(open(), &["two.safetensors", r#"lacks tensor "w.scale""#]);
    write(&two, &[("w.scale", "F32", &[1, 1]), ("w.weight", "F32", &[1])]);
    refused(open(), &["two.safetensors", r#""w.weight" is also in"#, "one.safetensors"]);
    fs::remove_file(&two).unwrap();
    refused(open(), &["two.safetensors is missing", "1 of the model's 2", "16384 of 16388 bytes"]);
    fs::create_dir(&two).unwrap();
    refused(open(), &["two.safetensors", "regular file"]);
}

#[test]
fn an_index_must_name_shards_inside_the_folder() {
    let folder = sharded();
    let absolute = folder.path().join("one.safetensors");
    for name in ["../one.safetensors", absolute.to_str().unwrap(), "a/../../b", "..\\b", "C:b", ""] {
        write_index(&folder, json!({"w.weight": name}));
        refused(Checkpoint::open(folder.path()), &["index.json", "inside the model's folder"]);
    }
    write_index(&folder, json!({}));
    refused(Checkpoint::open(folder.path()), &["index.json", "no tensors"]);
    write_index(&folder, json!({"w.weight": 1}));
    refused(Checkpoint::open(folder.path()), &["index.json", "expected a string"]);
}

#[test]
fn damaged_headers_are_refused() {
    let with = |name: &str, shape: Value, offsets: Value| {
        let second = json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
        open_raw(
            &format!(r#"{{"a":{{"dtype":"F32","shape":[2],"data_offsets":[0,8]}},"{name}":{second}}}"#),
            16,
        )
    };
    assert!(with("b", json!([2]), json!([8, 16])).is_ok());
    refused(with("a", json!([2]), json!([8, 16])), &[r#""a" appears twice"#]);
    refused(with("b", json!([3]), json!([4, 16])), &[r#""a" and "b" overlap"#]);
    refused(with("b", json!([3]), json!([8, 16])), &["F32 [3]", "8..16"]);
    refused(with("b", json!([2]), json!([16, 8])), &["16..8"]);
    refused(with("b", json!([2]), json!([16, 24])), &["cut short"]);
    refused(with("b", json!([2]), json!([u64::MAX - 8, u64::MAX])), &["impossibly large offset"]);
    refused(with("b", json!([2, 0]), json!([8, 8])), &["empty shape"]);
    refused(with("b", json!([1_u64 << 63, 2]), json!([8, 16])), &["impossibly large shape"]);
    refused(with("b", json!([-2]), json!([8, 16])), &["model.safetensors is damaged"]);
    refused(open_raw("[]", 0), &["not a table of tensors"]);
    refused(open_raw(&format!(r#"{{"__metadata__":{}"#, "[".repeat(100_000)), 0), &["damaged"]);

    let folder = folder(json!({}));
    fs::write(folder.path().join("model.safetensors"), [0xff; 16]).unwrap();
    refused(Checkpoint::open(folder.path()), &["model.safetensors", "bytes of header"]);
}

#[test]
fn json_may_have_a_byte_order_mark_and_its_faults_name_the_file() {
    let folder = sharded();
    let config = folder.path().join("config.json");
    fs::write(&config, "\u{feff}{\r\n\"a\": 1\r\n}\r\n").unwrap();
    assert_eq!(read_json(&config).unwrap(), json!({"a": 1}));
    let deep = format!("{{\"a\":{}", "[".repeat(100_000));
    for (text, fault) in [("{\"a\":", "line 1"), ("[]", "map"), (&deep, "recursion"), (LFS_POINTER, "LFS")] {
        fs::write(&config, text).unwrap();
        refused(Checkpoint::open(folder.path()), &["config.json", fault]);
    }
    resize(&config, 1 << 30);
    refused(read_json(&config), &["config.json", "bytes of JSON"]);
    fs::remove_file(&config).unwrap();
    refused(Checkpoint::open(folder.path()), &["cannot read", "config.json"]);
}
