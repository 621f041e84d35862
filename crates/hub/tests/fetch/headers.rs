//! Surveys, which read headers alone.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use forebay_checkpoint::Checkpoint;
use forebay_hub::{Download, Error, Hub, Name, Survey};
use serde_json::{Map, json};

use crate::mock::{Reply, Request};
use crate::{INDEX, Setup};

const WEIGHT_BYTES: usize = 1 << 20;
const GGUF: &str = "m-Q4_K_M.gguf";

fn shard_name(shard: usize) -> String {
    format!("model-{shard:05}.safetensors")
}

/// One tensor, after a header of at least `padding` bytes.
fn shard(tensor: &str, padding: usize, bytes: usize) -> Vec<u8> {
    let table = json!({tensor: {"dtype": "U8", "shape": [bytes], "data_offsets": [0, bytes]}});
    let header = table.to_string() + &" ".repeat(padding);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; bytes]].concat()
}

/// One tensor of f32, after a key with `text` bytes.
fn gguf(text: usize, bytes: usize) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: u32| number.to_le_bytes().to_vec();
    let string = |text: &str| [long(text.len()), text.into()].concat();
    let key = [string("text"), short(8), string(&"x".repeat(text))].concat();
    let tensor = [string("t"), short(1), long(bytes / 4), short(0), long(0)].concat();
    let mut file = [b"GGUF".to_vec(), short(3), long(1), long(1), key, tensor].concat();
    file.resize(file.len().next_multiple_of(32) + bytes, 0);
    file
}

impl Setup {
    /// A model whose second shard has a long header.
    fn sharded(shards: usize) -> Self {
        let setup = Self::new();
        let mut map = Map::new();
        for index in 0..shards {
            let (tensor, padding) = (format!("t{index}"), if index == 1 { 100_000 } else { 0 });
            setup.publish(&shard_name(index), shard(&tensor, padding, WEIGHT_BYTES));
            map.insert(tensor, shard_name(index).into());
        }
        setup.publish(INDEX, json!({"weight_map": map}).to_string());
        setup.publish("config.json", "{}");
        setup
    }

    fn publish(&self, file: &str, contents: impl Into<Vec<u8>>) {
        self.mock.state().files.insert(file.into(), contents.into());
    }

    fn survey(&self, name: &str) -> Result<Survey, Error> {
        Hub::new(self.settings.clone()).survey(&Name::parse(name).unwrap())
    }

    #[track_caller]
    fn remote(&self, name: &str) -> (Checkpoint, Download) {
        let Survey::Remote(checkpoint, download) = self.survey(name).unwrap() else { panic!("it is cached") };
        (*checkpoint, download)
    }

    #[track_caller]
    fn unsurveyed(&self, name: &str, words: &[&str]) {
        let message = self.survey(name).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in {message:?}");
    }

    /// The first and last byte of each request for a file, since the last call.
    fn ranges(&self, file: &str) -> Vec<(usize, usize)> {
        let requests = self.mock.take_requests();
        requests.iter().filter(|request| stored(request) == Some(file)).map(|r| r.range().unwrap()).collect()
    }
}

fn stored(request: &Request) -> Option<&str> {
    Some(request.path.strip_prefix("/store/")?.split_once('?')?.0)
}

#[test]
fn a_survey_asks_for_each_header_once_and_writes_nothing() {
    let setup = Setup::sharded(20);
    let (checkpoint, download) = setup.remote("o/m");
    assert_eq!((checkpoint.names().count(), checkpoint.shape("t19")), (20, Some(&[WEIGHT_BYTES][..])));
    assert_eq!(fs::read_dir(setup.home.path()).unwrap().count(), 0);

    let requests: Vec<_> = setup.mock.take_requests().into_iter().filter(|r| stored(r).is_some()).collect();
    let asked: usize = requests.iter().map(|r| r.range().map(|(from, to)| to + 1 - from).unwrap()).sum();
    assert!(asked < 21 * (64 << 10), "{asked}");
    // The index, the configuration, and one more for the long header.
    assert_eq!(requests.len(), 20 + 3);

    let files = fs::read_dir(setup.fetch("o/m").unwrap()).unwrap();
    let total: u64 = files.map(|file| file.unwrap().path().metadata().unwrap().len()).sum();
    assert_eq!((download.total, download.needed, download.fits()), (total, total, true));
}

#[test]
fn a_cached_model_needs_no_network_and_a_part_counts_towards_the_download() {
    let mut setup = Setup::sharded(2);
    let folder = setup.fetch("o/m").unwrap();
    setup.mock.take_requests();
    assert!(matches!(setup.survey("o/m").unwrap(), Survey::Cached(path) if path == folder));
    assert_eq!(setup.mock.take_requests().len(), 0);

    let lost = folder.join(shard_name(0));
    let size = lost.metadata().unwrap().len();
    fs::remove_file(lost.canonicalize().unwrap()).unwrap();
    let (_, download) = setup.remote("o/m");
    assert!(download.needed == size && download.total > 2 * size, "{download:?}");
    setup.settings.offline = true;
    setup.unsurveyed("o/m", &["HF_HUB_OFFLINE", &shard_name(0)]);
}

#[test]
fn a_gguf_header_is_read_in_growing_ranges_whether_or_not_the_server_heeds_them() {
    let (setup, file) = (Setup::new(), gguf(3 << 20, 8 << 20));
    setup.publish(GGUF, &*file);
    let ranges = [(0, 64 << 10), (64 << 10, 2 << 20), (2 << 20, 4 << 20)].map(|(from, end)| (from, end - 1));
    let (heeded, _) = setup.remote("o/m:Q4_K_M");
    assert_eq!((heeded.shape("t"), setup.ranges(GGUF)), (Some(&[2 << 20][..]), ranges.into()));

    // A client that waited for the weights would time out.
    setup.mock.fault("/store/", move |reply| {
        *reply = Reply { cut: Some((4 << 20) + 1), stall: true, ..Reply::new(200, &*file) };
    });
    let (ignored, _) = setup.remote("o/m:Q4_K_M");
    assert_eq!(format!("{ignored:?}"), format!("{heeded:?}"));
    assert_eq!(setup.ranges(GGUF), ranges);
}

#[test]
fn a_dropped_range_resumes_a_bounded_number_of_times() {
    let setup = Setup::sharded(1);
    setup.mock.fault("/store/model-00000", |reply| reply.cut = Some(30_000));
    setup.remote("o/m");
    assert_eq!(setup.ranges(&shard_name(0)), [0, 30_000, 60_000].map(|from| (from, 65_535)));
    setup.mock.fault("/store/model-00000", |reply| reply.cut = Some(1));
    setup.unsurveyed("o/m", &["cannot fetch", &shard_name(0)]);
    assert_eq!(setup.ranges(&shard_name(0)).len(), 3);
    setup.mock.fault("/store/config.json", |reply| *reply = Reply::new(503, ""));
    assert!(matches!(setup.survey("o/m"), Err(Error::Status { status: 503, .. })));
}

#[test]
fn other_shards_are_read_while_one_is_silent() {
    let mut setup = Setup::sharded(3);
    setup.settings.stall = Duration::from_secs(1);
    setup.mock.fault("/store/model-00000", |reply| (reply.cut, reply.stall) = (Some(0), true));
    setup.unsurveyed("o/m", &[&shard_name(0)]);
    assert_eq!(setup.ranges(&shard_name(2)).len(), 1);
}

#[test]
fn a_gated_model_is_refused_without_trying_every_shard() {
    let setup = Setup::sharded(20);
    setup.mock.fault("/model-000", |reply| *reply = Reply::new(401, "").header("x-error-code", "GatedRepo"));
    setup.unsurveyed("o/m", &["o/m is gated", "HF_TOKEN"]);
    let requests = setup.mock.take_requests();
    let tried: BTreeSet<_> =
        requests.iter().map(|r| &r.path).filter(|path| path.contains("/model-000")).collect();
    assert!((1..=8).contains(&tried.len()), "{tried:?}");
}

#[test]
fn damage_is_found_in_the_first_range() {
    let (setup, file) = (Setup::sharded(1), shard_name(0));
    let whole = shard("t0", 0, WEIGHT_BYTES);
    let with_length = |len: u64| [&len.to_le_bytes(), &whole[8..]].concat();
    for (contents, words) in [
        (with_length(u64::MAX), "bytes of header"),
        (with_length(100 << 20), "its header calls for at least 104857608; use another release"),
        (with_length(20), "not a table of tensors"),
        (whole[..whole.len() - 1].to_vec(), "its header calls for at least"),
        (whole.repeat(2), "but its header calls for"),
        (shard("other", 0, 1), "lacks tensor \"t0\""),
        (b"version https://git-lfs".to_vec(), "LFS pointer; use another release"),
    ] {
        setup.publish(&file, contents);
        setup.unsurveyed("o/m", &[&file, words]);
        assert!(setup.ranges(&file).iter().all(|&(_, last)| last < WEIGHT_BYTES / 8), "{words}");
    }
    setup.publish(&file, whole);
    setup.mock.fault("/store/model-00000", |reply| *reply = Reply::new(200, "<html>"));
    setup.unsurveyed("o/m", &[&file, "it has 6 bytes, but is listed with"]);

    let mut endless = gguf(1, WEIGHT_BYTES);
    endless[40..48].copy_from_slice(&(1_u64 << 40).to_le_bytes());
    setup.publish(GGUF, endless);
    setup.unsurveyed("o/m:Q4_K_M", &[GGUF, "bytes of header"]);
    assert_eq!(setup.ranges(GGUF).len(), 1);
}

#[test]
fn a_model_larger_than_the_disk_is_surveyed_and_said_not_to_fit() {
    const HUGE: u64 = 1 << 55;
    let (setup, file) = (Setup::new(), gguf(1, WEIGHT_BYTES));
    let size = file.len();
    setup.publish(GGUF, file);
    setup.mock.fault("", move |reply| match reply.status {
        200 => reply.replace(&format!(":{size}"), &format!(":{HUGE}")),
        206 => reply.headers = vec![("content-range", format!("bytes 0-65535/{HUGE}"))],
        _ => {}
    });
    let (_, download) = setup.remote("o/m:Q4_K_M");
    assert_eq!((download.needed, download.fits()), (HUGE, false));
}
