//! From a path or a name to a checkpoint.

use std::path::{Path, PathBuf};

use forebay_checkpoint::Checkpoint;
use forebay_hub::{Hub, Name, Progress};

use crate::{Error, Model};

/// `None` for a path that exists.
fn hub_name(model: &Path) -> Result<Option<Name>, Error> {
    match model.to_str().and_then(Name::parse) {
        _ if model.exists() => Ok(None),
        Some(name) => Ok(Some(name)),
        None => {
            let remedy = "give a folder, a GGUF file, or a Hugging Face name such as owner/name";
            Err(Error::Fetch(format!("{} does not exist; {remedy}", model.display()).into()))
        }
    }
}

fn download(model: &Path, progress: impl FnMut(Progress)) -> Result<PathBuf, Error> {
    match hub_name(model)? {
        Some(name) => Hub::from_env().fetch(&name, progress).map_err(|error| Error::Fetch(error.into())),
        None => Ok(model.to_owned()),
    }
}

impl Model {
    /// Opens a folder, a GGUF file, or a Hugging Face name (`owner/name` or `owner/name:QUANT`),
    /// which is downloaded unless it is cached. A path that exists wins over a name.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, Error> {
        Self::fetch(model.as_ref(), |_| {})
    }

    pub(crate) fn fetch(model: &Path, progress: impl FnMut(Progress)) -> Result<Self, Error> {
        Ok(Self { checkpoint: Checkpoint::open(&download(model, progress)?).map_err(Error::model)? })
    }

    /// For a model that will only be planned.
    pub(crate) fn survey(model: &Path) -> Result<Self, Error> {
        Ok(Self { checkpoint: Checkpoint::survey(&download(model, |_| {})?).map_err(Error::model)? })
    }
}
