//! Which files make up a model, on disk or on a hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Error;
use crate::json::{self, Members};

/// The settings of a safetensors model.
pub const CONFIG: &str = "config.json";
/// The weights of a safetensors model in one file. It wins over an index, as in transformers.
pub const SINGLE: &str = "model.safetensors";
/// The list of a safetensors model's shards.
pub const INDEX: &str = "model.safetensors.index.json";

pub(crate) enum Layout {
    Safetensors { folder: PathBuf },
    Gguf { part: PathBuf },
}

/// Links are never resolved: in the Hugging Face cache only the link has a meaningful name.
pub(crate) fn detect(path: &Path) -> Result<Layout, Error> {
    if !fs::metadata(path).map_err(Error::io(path))?.is_dir() {
        if is_safetensors(path) || is_header_dump(path) || path.ends_with(CONFIG) {
            let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            return Ok(Layout::Safetensors { folder: folder.unwrap_or(Path::new(".")).into() });
        }
        return Ok(Layout::Gguf { part: path.into() });
    }
    let names = list(path)?;
    if names.iter().any(|name| name == SINGLE || name == INDEX) {
        return Ok(Layout::Safetensors { folder: path.into() });
    }
    match &gguf_models(names.iter().map(String::as_str))[..] {
        [] if names.iter().any(|name| name == CONFIG) => Ok(Layout::Safetensors { folder: path.into() }),
        [] => Err(Error::NoModel { folder: path.into() }),
        [model] => Ok(Layout::Gguf { part: path.join(model.part(0)) }),
        several => {
            let names = several.iter().map(|model| model.part(0)).collect();
            Err(Error::SeveralModels { folder: path.into(), names })
        }
    }
}

fn list(folder: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(folder).map_err(Error::io(folder))?;
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    names.collect::<Result<_, _>>().map_err(Error::io(folder))
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors")
}

/// Whether a file is named as the JSON of a shard's header, saved alone: `header*.json`.
pub(crate) fn is_header_dump(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| name.starts_with("header") && name.ends_with(".json"))
}

/// The shards in a folder that has no index, or else its saved headers.
pub(crate) fn loose_headers(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let visible = list(folder)?.into_iter().filter(|name| !name.starts_with('.'));
    let mut paths: Vec<_> = visible.map(|name| folder.join(name)).collect();
    let wanted = if paths.iter().any(|path| is_safetensors(path)) { is_safetensors } else { is_header_dump };
    paths.retain(|path| wanted(path));
    paths.sort();
    Ok(paths)
}

/// A GGUF model's name: `STEM.gguf`, or `STEM-00001-of-00003.gguf` and its siblings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GgufName<'a> {
    /// All before the numbers and the extension.
    pub stem: &'a str,
    split: Option<usize>,
    extension: &'a str,
}

impl<'a> GgufName<'a> {
    /// Takes the name of any part.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, extension) = name.rsplit_once('.').filter(|(_, end)| end.eq_ignore_ascii_case("gguf"))?;
        let five_digits = |text: &str| {
            text.parse::<usize>().ok().filter(|_| text.len() == 5 && text.bytes().all(|b| b.is_ascii_digit()))
        };
        let split = stem.rsplit_once("-of-").and_then(|(front, count)| {
            let (stem, number) = front.rsplit_once('-')?;
            let (number, count) = (five_digits(number)?, five_digits(count)?);
            (1..=count).contains(&number).then_some(Self { stem, split: Some(count), extension })
        });
        Some(split.unwrap_or(Self { stem, split: None, extension }))
    }

    /// The names of all parts, in order.
    pub fn parts(self) -> impl Iterator<Item = String> {
        (0..self.split.unwrap_or(1)).map(move |index| self.part(index))
    }

    fn part(self, index: usize) -> String {
        let Self { stem, split, extension } = self;
        match split {
            Some(count) => format!("{stem}-{:05}-of-{count:05}.{extension}", index + 1),
            None => format!("{stem}.{extension}"),
        }
    }
}

/// The GGUF models among some file names, sorted. Image projectors (`mmproj`), importance matrices and
/// hidden files are not models.
pub fn gguf_models<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<GgufName<'a>> {
    let is_model = |name: &GgufName| {
        let stem = name.stem.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let is_imatrix = stem.starts_with("imatrix") || (stem.ends_with("imatrix") && !names_a_type(&stem));
        !(stem.starts_with('.') || stem.contains("mmproj") || is_imatrix)
    };
    let models: BTreeSet<_> = names.into_iter().filter_map(GgufName::parse).filter(is_model).collect();
    models.into_iter().collect()
}

/// `model-Q4_K-imatrix.gguf` is a model that was made with a matrix; `model-imatrix.gguf` is the matrix.
fn names_a_type(stem: &str) -> bool {
    stem.split(['-', '.', '_']).any(|word| {
        let bits = word.strip_prefix('i').unwrap_or(word).strip_prefix('q');
        bits.is_some_and(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
    })
}

/// Whether a name from a model's publisher stays inside the folder that it is joined to, on any system.
pub fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']))
}

/// The contents of [`INDEX`].
#[derive(Debug)]
pub struct Index {
    pub(crate) shards: BTreeMap<String, Vec<String>>,
    pub(crate) total_size: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct StoredIndex {
    weight_map: Members<String>,
    #[serde(default)]
    metadata: serde_json::Value,
}

impl Index {
    /// Reads an index, and checks that its shards stay inside the model's folder.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::check(path, json::read(path)?)
    }

    /// As [`Self::read`], for `size` bytes that `path` only names.
    pub fn parse(path: &Path, size: u64, bytes: impl Read) -> Result<Self, Error> {
        Self::check(path, json::parse(path, size, bytes)?)
    }

    pub(crate) fn check(path: &Path, stored: StoredIndex) -> Result<Self, Error> {
        let mut shards = BTreeMap::<String, Vec<String>>::new();
        for (tensor, shard) in stored.weight_map.0 {
            shards.entry(shard).or_default().push(tensor);
        }
        if shards.is_empty() {
            return Err(Error::damaged(path, "it names no tensors"));
        }
        if let Some(shard) = shards.keys().find(|shard| !stays_inside(shard)) {
            let reason =
                format!("it names the shard {shard:?}, which is not a file inside the model's folder");
            return Err(Error::UnsupportedFile { path: path.into(), reason });
        }
        Ok(Self { shards, total_size: stored.metadata["total_size"].as_u64() })
    }

    /// The shards' names, sorted.
    pub fn shards(&self) -> impl Iterator<Item = &str> {
        self.shards.keys().map(String::as_str)
    }
}
