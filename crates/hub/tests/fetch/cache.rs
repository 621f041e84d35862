//! What a fetch leaves in the cache, and what it finds there.

use std::fs::{self, File};

use forebay_hub::Stage;
use serde_json::{Value, json};

use crate::mock::{COMMIT, sha256};
use crate::{FILE_BYTES, INDEX, NEEDED, OTHERS, SHARD, Setup, contents, names};

#[test]
fn the_layout_is_the_python_clients() {
    let setup = Setup::new();
    setup.mock.state().files.insert("generation_config.json".into(), Vec::new());
    let (folder, hash) = (setup.fetch("o/m").unwrap(), sha256(&contents(SHARD)));
    assert_eq!(folder, setup.repository().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(setup.repository().join("refs/main")).unwrap(), COMMIT);
    // Most users of Windows may not make links.
    if cfg!(unix) {
        let target = |file| fs::read_link(folder.join(file)).unwrap().into_os_string();
        assert_eq!(target(SHARD), *format!("../../blobs/{hash}"));
        // Git's well-known id of the empty file.
        assert_eq!(target("generation_config.json"), "../../blobs/e69de29bb2d1d6434b8b29ae775ad8c2e48c5391");
        assert_eq!(names(&setup.repository().join("blobs")).len(), NEEDED.len());
    }

    let tree = fs::read(setup.repository().join(format!("trees/{COMMIT}.json"))).unwrap();
    let tree: Value = serde_json::from_slice(&tree).unwrap();
    let xet = "ab".repeat(32);
    let entry = json!({"size": FILE_BYTES, "blob_id": COMMIT, "lfs_sha256": hash, "lfs_size": FILE_BYTES, "xet_hash": xet});
    assert_eq!((&tree["format_version"], &tree["files"][SHARD]), (&json!(1), &entry));
}

#[test]
fn progress_rises_to_the_size_of_the_model() {
    let mut reports = Vec::new();
    Setup::new().watch("o/m", |progress| reports.push((progress.done, progress.total))).unwrap();
    let total = NEEDED.iter().map(|file| contents(file).len() as u64).sum();
    assert!(reports.is_sorted() && reports.iter().all(|report| report.1 == total), "{reports:?}");
    assert_eq!(reports.last(), Some(&(total, total)));
}

#[test]
fn a_split_gguf_in_a_subfolder_is_fetched_alone() {
    let setup = Setup::new();
    let first = setup.fetch("o/m:q8_0").unwrap();
    let snapshot = setup.repository().join("snapshots").join(COMMIT);
    assert_eq!(first, snapshot.join(OTHERS[4]));
    assert_eq!(names(&snapshot), ["big #1"]);
    for file in &OTHERS[4..] {
        assert_eq!(fs::read(snapshot.join(file)).unwrap(), contents(file));
    }
}

#[test]
fn a_complete_model_needs_no_network_with_or_without_a_listing() {
    let setup = Setup::new();
    let fetch = || ["o/m", "o/m:Q8_0"].map(|name| setup.fetch(name).unwrap());
    let paths = fetch();
    setup.mock.take_requests();
    assert_eq!(fetch(), paths);
    fs::remove_dir_all(setup.repository().join("trees")).unwrap();
    assert_eq!(fetch(), paths);
    assert_eq!(setup.mock.take_requests().len(), 0);
}

#[test]
fn an_incomplete_model_is_completed_unless_offline() {
    let cases = [("chat_template.jinja", true), (INDEX, true), ("tokenizer.json", false), (SHARD, false)];
    for (file, has_listing) in cases {
        let mut setup = Setup::new();
        let path = setup.fetch_whole().join(file);
        let keeps_blob = path.is_symlink();
        fs::remove_file(path).unwrap();
        if !has_listing {
            fs::remove_dir_all(setup.repository().join("trees")).unwrap();
        }
        setup.mock.take_requests();
        setup.settings.offline = true;
        setup.refused("o/m", &["HF_HUB_OFFLINE", "o/m", if has_listing { file } else { "a complete" }]);
        setup.refused("o/other", &["HF_HUB_OFFLINE", "o/other"]);
        assert_eq!(setup.mock.take_requests().len(), 0);
        setup.settings.offline = false;
        setup.fetch_whole();
        let only_asked = setup.mock.take_requests().iter().all(|request| request.path.starts_with("/api/"));
        assert_eq!(only_asked, keeps_blob);
    }
}

#[test]
fn a_blob_that_was_cut_short_is_replaced() {
    let setup = Setup::new();
    fs::write(setup.fetch_whole().join(SHARD), "short").unwrap();
    setup.fetch_whole();
    assert_eq!(setup.shard_requests(), [0, 0]);
}

#[test]
fn a_model_stays_usable_when_main_moves_on_but_other_branches_are_not_used() {
    let mut setup = Setup::new();
    let older = setup.fetch("o/m:Q4_K_M").unwrap();
    setup.mock.state().commit = "f".repeat(40);
    assert!(setup.fetch_whole().ends_with("f".repeat(40)));
    setup.settings.offline = true;
    assert_eq!(setup.fetch("o/m:Q4_K_M").unwrap(), older);
    fs::write(setup.repository().join("refs/experiment"), COMMIT).unwrap();
    setup.refused("o/m:Q4_K_M", &["m-Q4_K_M.gguf"]);
}

#[test]
fn a_second_process_waits_and_takes_the_first_ones_blob() {
    let setup = Setup::new();
    let locks = setup.settings.cache.join(".locks/models--o--m");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(sha256(&contents(SHARD)) + ".lock")).unwrap();
    lock.lock().unwrap();
    let mut lock = Some(lock);
    let finish_when_awaited = |progress: forebay_hub::Progress| {
        if progress.stage == Stage::Waiting {
            fs::write(setup.shard_blob(), contents(SHARD)).unwrap();
            drop(lock.take());
        }
    };
    setup.watch("o/m", finish_when_awaited).unwrap();
    setup.fetch_whole();
    assert_eq!(setup.shard_requests(), [0; 0]);
}

#[test]
fn fetches_side_by_side_download_each_file_once() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| setup.fetch_whole());
        }
    });
    let downloads = setup.mock.take_requests().into_iter().filter(|r| r.path.starts_with("/store/"));
    assert_eq!(downloads.count(), NEEDED.len());
}

#[test]
fn disk_space_is_checked_before_the_weights_are_asked_for() {
    let setup = Setup::new();
    setup.mock.fault("/tree/", |reply| reply.replace(":10000,", &format!(":{},", u64::MAX)));
    setup.refused("o/m:Q8_0", &["needs 16.0 EiB", "HF_HUB_CACHE"]);
    assert!(setup.mock.take_requests().iter().all(|request| request.path.starts_with("/api/")));
    assert_eq!(names(setup.home.path()), [""; 0]);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let setup = Setup::new();
    fs::write(&setup.settings.cache, "").unwrap();
    setup.refused("o/m", &[setup.settings.cache.to_str().unwrap(), "HF_HUB_CACHE"]);
}

#[test]
fn the_servers_names_cannot_leave_the_cache() {
    let setup = Setup::new();
    let absolute = setup.home.path().join("m-F16.gguf").into_os_string().into_string().unwrap();
    for file in ["../../../../m-F16.gguf", &absolute] {
        setup.mock.state().files.insert(file.into(), contents(file));
    }
    setup.refused("o/m:F16", &["has no F16"]);
    setup.mock.fault("/revision/", |reply| reply.replace(COMMIT, "../../../out"));
    setup.refused("o/m", &["commit id is malformed"]);
    setup.mock.fault("/tree/", |reply| reply.replace(&sha256(&contents(SHARD)), "../../../out"));
    setup.refused("o/m", &[SHARD, "hash is malformed"]);
    setup.mock.heal();
    setup
        .mock
        .state()
        .files
        .insert(INDEX.into(), br#"{"weight_map": {"a": "../../../../m-F16.gguf"}}"#.into());
    setup.refused("o/m", &["inside the model's folder"]);
    assert_eq!(names(setup.home.path()), ["hub"]);
}
