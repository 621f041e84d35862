//! Internal to Forebay: downloads from Hugging Face.
//!
//! Models go into the cache that the `huggingface_hub` Python package uses, so each reads what the
//! other fetched. A model that is complete there is used as it is, without asking for a newer revision.

mod cache;
mod client;
mod download;
mod error;
mod headers;
mod listing;
mod name;
mod select;
mod settings;

use std::path::PathBuf;

use cache::Cache;
use client::Client;
pub use download::{Download, Progress, Stage};
pub use error::Error;
use forebay_checkpoint::Checkpoint;
use forebay_checkpoint::layout::{INDEX, Index};
use headers::Headers;
pub use name::Name;
use select::select;
pub use settings::Settings;

/// A Hugging Face server and the local cache of it.
pub struct Hub {
    settings: Settings,
}

/// What is known of a model without downloading it.
#[derive(Debug)]
pub enum Survey {
    /// It is complete in the cache: its folder, or its first GGUF part.
    Cached(PathBuf),
    /// Its headers, which are good for a plan alone, and what the rest would take.
    Remote(Box<Checkpoint>, Download),
}

impl Hub {
    /// Uses the given settings alone.
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }

    /// Uses [`Settings::from_env`].
    pub fn from_env() -> Self {
        Self::new(Settings::from_env())
    }

    /// Downloads what the cache lacks of a model, and returns its folder or its first GGUF part.
    ///
    /// `progress` is not called if the model is already complete. Ending the process is safe at any
    /// point, and the next call resumes.
    pub fn fetch(&self, name: &Name, mut progress: impl FnMut(Progress)) -> Result<PathBuf, Error> {
        let cache = Cache::new(&self.settings.cache, name);
        match cache.find(name) {
            Err(_) if !self.settings.offline => {}
            found => return found,
        }
        let client = Client::new(&self.settings, name);
        let commit = client.main_commit()?;
        let listing = client.listing(&commit)?;
        let snapshot = cache.snapshot(&commit);
        let download = download::Job { client: &client, cache: &cache, commit: &commit, listing: &listing };

        let selection = select(name, listing.paths(), || {
            download.run(&[INDEX.into()], &mut |_| {})?;
            Ok(Index::read(&snapshot.join(INDEX))?)
        })?;
        download.run(&selection.files, &mut progress)?;
        cache.set_main(&commit)?;
        Ok(selection.path_in(snapshot))
    }

    /// Reads the headers of the files that [`Self::fetch`] would download. It writes nothing.
    pub fn survey(&self, name: &Name) -> Result<Survey, Error> {
        let cache = Cache::new(&self.settings.cache, name);
        match cache.find(name) {
            Err(_) if !self.settings.offline => {}
            found => return found.map(Survey::Cached),
        }
        let client = Client::new(&self.settings, name);
        let commit = client.main_commit()?;
        let listing = client.listing(&commit)?;
        let download = download::Job { client: &client, cache: &cache, commit: &commit, listing: &listing };

        let headers = Headers::new(&client, name, &commit, &listing);
        let selection = select(name, listing.paths(), || headers.index())?;
        Ok(Survey::Remote(headers.checkpoint(&selection)?.into(), download.weigh(&selection.files)?))
    }
}
