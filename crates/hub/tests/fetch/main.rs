//! Fetches models from a mock hub into a temporary cache.

mod cache;
mod faults;
mod headers;
mod mock;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use forebay_hub::{Error, Hub, Name, Progress, Settings};
use mock::Mock;
use tempfile::TempDir;

const SHARD: &str = "model-00001-of-000002.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const NEEDED: [&str; 8] = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    SHARD,
    "model-00002-of-000002.safetensors",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
];
const OTHERS: [&str; 6] = [
    "README.md",
    "consolidated.safetensors",
    "m-Q4_K_M.gguf",
    "mmproj-Q8_0.gguf",
    "big #1/m-Q8_0-00001-of-00002.gguf",
    "big #1/m-Q8_0-00002-of-00002.gguf",
];
const FILE_BYTES: usize = 10_000;

struct Setup {
    mock: Mock,
    home: TempDir,
    settings: Settings,
}

fn contents(file: &str) -> Vec<u8> {
    if file == INDEX {
        return format!(r#"{{"weight_map": {{"a": "{SHARD}", "b": "{}"}}}}"#, NEEDED[4]).into();
    }
    (0..).flat_map(|line| format!("{file} {line}\n").into_bytes()).take(FILE_BYTES).collect()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

impl Setup {
    fn new() -> Self {
        let mock =
            Mock::start(NEEDED.iter().chain(&OTHERS).map(|&file| (file.into(), contents(file))).collect());
        let home = tempfile::tempdir().unwrap();
        let settings = Settings {
            endpoint: format!("http://127.0.0.1:{}", mock.port),
            cache: home.path().join("hub"),
            token: None,
            offline: false,
            proxy: None,
            stall: Duration::from_secs(60),
            backoff: Duration::ZERO,
        };
        Self { mock, home, settings }
    }

    fn watch(&self, name: &str, progress: impl FnMut(Progress)) -> Result<PathBuf, Error> {
        Hub::new(self.settings.clone()).fetch(&Name::parse(name).unwrap(), progress)
    }

    fn fetch(&self, name: &str) -> Result<PathBuf, Error> {
        self.watch(name, |_| {})
    }

    /// Fetches the safetensors and checks every byte.
    #[track_caller]
    fn fetch_whole(&self) -> PathBuf {
        let folder = self.fetch("o/m").unwrap();
        assert_eq!(names(&folder), NEEDED);
        for file in NEEDED {
            assert!(fs::read(folder.join(file)).unwrap() == contents(file), "{file} differs");
        }
        folder
    }

    #[track_caller]
    fn refused(&self, name: &str, words: &[&str]) {
        let message = self.fetch(name).unwrap_err().to_string();
        for word in words {
            assert!(message.contains(word), "{word:?} is not in {message:?}");
        }
    }

    fn repository(&self) -> PathBuf {
        self.settings.cache.join("models--o--m")
    }

    fn shard_blob(&self) -> PathBuf {
        self.repository().join("blobs").join(mock::sha256(&contents(SHARD)))
    }

    /// Where each request for the shard began, since the last call.
    fn shard_requests(&self) -> Vec<usize> {
        let requests =
            self.mock.take_requests().into_iter().filter(|r| r.path.starts_with(&format!("/store/{SHARD}")));
        requests.map(|r| r.range().map_or(0, |(from, _)| from)).collect()
    }
}
