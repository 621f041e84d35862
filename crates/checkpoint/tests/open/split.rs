//! GGUF models in several files, and folders of GGUF files.

use std::fs;
use std::path::PathBuf;

use forebay_checkpoint::Checkpoint;
use forebay_checkpoint::layout::{GgufName, gguf_models};
use tempfile::TempDir;

use crate::gguf_writer::{Gguf, STRING, string};
use crate::{refused, resize};

fn part(number: u16, count: u16, tensors: i32) -> Gguf {
    Gguf::new().key("split.no", 2, &number.to_le_bytes()).key("split.count", 2, &count.to_le_bytes()).key(
        "split.tensors.count",
        5,
        &tensors.to_le_bytes(),
    )
}

/// Three parts, the first with metadata only.
fn model() -> (TempDir, [PathBuf; 3]) {
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2, 3].map(|n| folder.path().join(format!("m-Q8_0-0000{n}-of-00003.gguf")));
    part(0, 3, 2).key("general.architecture", STRING, &string("x")).write(&paths[0]);
    part(1, 3, 2).tensor("a", &[8], 0, &[0; 32]).write(&paths[1]);
    part(2, 3, 2).tensor("b", &[8], 0, &[0; 32]).write(&paths[2]);
    (folder, paths)
}

#[test]
#[cfg(unix)]
fn any_part_or_the_folder_opens_through_links_to_blobs() {
    let (folder, paths) = model();
    let blobs = tempfile::tempdir().unwrap();
    for (path, hash) in paths.iter().zip(["c0", "a1", "b2"]) {
        fs::rename(path, blobs.path().join(hash)).unwrap();
        std::os::unix::fs::symlink(blobs.path().join(hash), path).unwrap();
    }
    for given in [folder.path(), &paths[0], &paths[1], &paths[2]] {
        let checkpoint = Checkpoint::open(given).unwrap();
        assert_eq!(checkpoint.files(), paths);
        assert_eq!(crate::gguf_writer::keys(&checkpoint)["general.architecture"], "x");
        assert_eq!(["a", "b"].map(|name| checkpoint.matrix(name).unwrap().data.file), [1, 2]);
    }
    fs::remove_file(blobs.path().join("c0")).unwrap();
    refused(
        Checkpoint::open(folder.path()),
        &["m-Q8_0-00001-of-00003.gguf is missing", "2 of the model's 3"],
    );
}

#[test]
fn a_faulty_part_is_named() {
    let (folder, [first, second, third]) = model();
    let open = || Checkpoint::open(&second);
    let b = |part: Gguf| part.tensor("b", &[8], 0, &[0; 32]).write(&third);
    resize(&third, 170);
    refused(open(), &["00003-of-00003.gguf is cut short", "170", "192"]);
    b(part(1, 3, 2));
    refused(open(), &["00003-of-00003.gguf", "part 2 of 3"]);
    b(part(2, 4, 2));
    refused(open(), &["00003-of-00003.gguf", "part 3 of 4"]);
    b(Gguf::new());
    refused(open(), &["00003-of-00003.gguf", "part 1 of 1"]);
    b(Gguf::new().key("split.count", STRING, &string("3")));
    refused(open(), &["split.count is not a count"]);
    b(part(2, 3, 5));
    refused(open(), &["00003-of-00003.gguf", "split.tensors.count is 5", "hold 2"]);
    part(2, 3, 2).tensor("a", &[8], 0, &[0; 32]).write(&third);
    refused(open(), &["00003-of-00003.gguf", r#""a" is also in"#, "00002-of-00003.gguf"]);
    fs::remove_file(&third).unwrap();
    refused(open(), &["00003-of-00003.gguf is missing"]);
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(first, &renamed).unwrap();
    refused(Checkpoint::open(&renamed), &["renamed.gguf", "-00001-of-00003.gguf"]);
}

#[test]
fn a_merged_model_is_whole() {
    assert_eq!(part(0, 0, 1).tensor("a", &[8], 0, &[0; 32]).open().unwrap().files().len(), 1);
}

#[test]
fn a_folder_must_hold_one_model() {
    let empty = tempfile::tempdir().unwrap();
    refused(Checkpoint::open(empty.path()), &["holds no model"]);
    let (folder, _) = model();
    for other in ["mmproj-F16.gguf", "._m.gguf", "m-imatrix.gguf", "config.json"] {
        fs::write(folder.path().join(other), "").unwrap();
    }
    assert_eq!(Checkpoint::open(folder.path()).unwrap().files().len(), 3);
    Gguf::new().write(&folder.path().join("m-Q4_K-imatrix.gguf"));
    let listed = "m-Q4_K-imatrix.gguf, m-Q8_0-00001-of-00003.gguf";
    refused(Checkpoint::open(folder.path()), &["several models", listed]);
}

#[test]
fn only_the_standard_numbering_means_a_split() {
    for name in ["m-1-of-2.gguf", "m-00003-of-00002.gguf", "m-00000-of-00000.gguf", "best-of-five.GGUF"] {
        assert_eq!(GgufName::parse(name).unwrap().parts().collect::<Vec<_>>(), [name]);
    }
    assert_eq!(gguf_models(["a/m-00002-of-00002.gguf", "b/m-00001-of-00002.gguf", "m.bin"]).len(), 2);
}
