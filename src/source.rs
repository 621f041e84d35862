//! From a path or a name to a checkpoint.

use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_hub::{Download, Hub, Name, Progress, Survey};

use crate::{Error, Model, Options, Plan};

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

fn unfetched(error: forebay_hub::Error) -> Error {
    use forebay_hub::Error::{Checkpoint, Damaged, HugeHeaders};
    match error {
        Checkpoint(_) | Damaged { .. } | HugeHeaders { .. } => Error::model(error),
        other => Error::Fetch(other.into()),
    }
}

impl Model {
    /// Opens a folder, a GGUF file, or a Hugging Face name (`owner/name` or `owner/name:QUANT`),
    /// which is downloaded unless it is cached. A path that exists wins over a name.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, Error> {
        Self::fetch(model.as_ref(), |_| {})
    }

    /// Plans what [`Model::open`] and [`Model::load`] would do, but downloads no weights: of a
    /// Hugging Face model that is not cached, only the headers are read.
    pub fn preview(model: impl AsRef<Path>, options: &Options) -> Result<Plan, Error> {
        let (model, _) = Self::survey(model.as_ref())?;
        match model.checkpoint.gap() {
            Some(gap) => Err(Error::model(gap.to_string())),
            None => model.plan(options),
        }
    }

    pub(crate) fn fetch(model: &Path, progress: impl FnMut(Progress)) -> Result<Self, Error> {
        let path = match hub_name(model)? {
            Some(name) => Hub::from_env().fetch(&name, progress).map_err(unfetched)?,
            None => model.to_owned(),
        };
        Ok(Self { checkpoint: Checkpoint::open(&path).map_err(Error::model)? })
    }

    /// For a model that will only be planned. Its weights may be missing, or still on the hub.
    pub(crate) fn survey(model: &Path) -> Result<(Self, Option<Download>), Error> {
        let path = match hub_name(model)?.map(|name| Hub::from_env().survey(&name).map_err(unfetched)) {
            None => model.to_owned(),
            Some(survey) => match survey? {
                Survey::Cached(path) => path,
                Survey::Remote(checkpoint, download) => {
                    return Ok((Self { checkpoint: *checkpoint }, Some(download)));
                }
            },
        };
        Ok((Self { checkpoint: Checkpoint::survey(&path).map_err(Error::model)? }, None))
    }
}
