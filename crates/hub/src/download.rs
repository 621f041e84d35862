//! Bringing files into the cache: resumed, verified, and one process at a time.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::PathBuf;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::Error;
use crate::cache::{self, Cache};
use crate::client::Client;
use crate::listing::{Entry, Listing};

/// Retries in a row that gain no byte. With the default pauses they outlast a minute's outage.
const RETRIES: u32 = 7;
const BUFFER_BYTES: usize = 1 << 20;

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file at hand.
    pub file: &'a str,
    /// What is being done with it.
    pub stage: Stage,
    /// Bytes of the whole model, those of earlier runs included.
    pub done: u64,
    /// The size of the whole model.
    pub total: u64,
}

/// What is being done with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Another process is downloading it.
    Waiting,
    /// The part from an earlier run is being read for its hash.
    Resuming,
    /// It is arriving.
    Downloading,
    /// The connection failed and will be tried again.
    Retrying,
}

/// What fetching a model would take.
#[derive(Clone, Debug)]
pub struct Download {
    /// The size of the whole model.
    pub total: u64,
    /// The bytes of it that the cache lacks.
    pub needed: u64,
    /// The bytes that the cache's disk has free.
    pub free: u64,
    /// The cache's folder.
    pub cache: PathBuf,
}

impl Download {
    /// Whether the disk has room.
    pub fn fits(&self) -> bool {
        self.needed <= self.free
    }
}

/// Takes a stage and the bytes done of one file.
type Report<'a> = &'a mut dyn FnMut(Stage, u64);

pub(crate) struct Job<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a Cache,
    pub commit: &'a str,
    pub listing: &'a Listing,
}

struct Wanted<'a> {
    file: &'a str,
    hash: &'a str,
    entry: &'a Entry,
}

impl Job<'_> {
    /// Completes `files` in the commit's snapshot. Each must be in the listing.
    pub fn run(&self, files: &[String], progress: &mut dyn FnMut(Progress)) -> Result<(), Error> {
        let (download, missing) = self.prepare(files)?;
        if !download.fits() {
            let Download { cache, needed, free, .. } = download;
            return Err(Error::DiskSpace { cache, needed, free });
        }
        let total = download.total;
        let mut done = missing.iter().fold(total, |rest, wanted| rest.saturating_sub(wanted.entry.size));
        // Saved first, so that a snapshot that is cut short can be told from a complete one.
        self.cache.save_listing(self.commit, self.listing)?;

        for wanted in &missing {
            let (file, size) = (wanted.file, wanted.entry.size);
            let report = &mut |stage, bytes| progress(Progress { file, stage, done: done + bytes, total });
            let _lock = self.cache.lock(wanted.hash, || report(Stage::Waiting, 0))?;
            if !self.has(wanted) {
                self.complete_blob(wanted, report)?;
                self.cache.link(self.commit, file, wanted.hash)?;
            }
            report(Stage::Downloading, size);
            done += size;
        }
        Ok(())
    }

    fn has(&self, wanted: &Wanted) -> bool {
        cache::size(&self.cache.snapshot(self.commit).join(wanted.file)) == Some(wanted.entry.size)
    }

    /// What [`Self::run`] would take. It writes nothing.
    pub fn weigh(&self, files: &[String]) -> Result<Download, Error> {
        Ok(self.prepare(files)?.0)
    }

    fn prepare<'a>(&'a self, files: &'a [String]) -> Result<(Download, Vec<Wanted<'a>>), Error> {
        let (mut total, mut missing) = (0_u64, Vec::new());
        for file in files {
            let entry = &self.listing.files[file];
            let hash = entry.hash().ok_or_else(|| self.client.unusable(file, "its hash is malformed"))?;
            total = total.saturating_add(entry.size);
            missing.extend(Some(Wanted { file, hash, entry }).filter(|wanted| !self.has(wanted)));
        }
        let blobs: HashMap<_, _> = missing.iter().map(|wanted| (wanted.hash, wanted.entry.size)).collect();
        let needed = blobs.into_iter().fold(0_u64, |sum, (hash, size)| {
            let whole = cache::size(&self.cache.blob(hash)).filter(|&held| held == size);
            let held = whole.or_else(|| cache::size(&self.cache.partial(hash))).unwrap_or(0);
            sum.saturating_add(size.saturating_sub(held))
        });
        // The repository's folder may be a link to another disk.
        let blobs = self.cache.blob("");
        let existing = blobs.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
        let free = fs4::available_space(existing).map_err(Error::io(existing))?;
        Ok((Download { total, needed, free, cache: self.cache.root.clone() }, missing))
    }

    fn complete_blob(&self, wanted: &Wanted, report: Report) -> Result<(), Error> {
        let (Wanted { file, hash, entry }, blob) = (wanted, self.cache.blob(wanted.hash));
        match cache::size(&blob) {
            Some(size) if size == entry.size => return Ok(()),
            Some(size) => {
                log::warn!("fetching {file} again: the cached copy has {size} of {} bytes", entry.size)
            }
            None => {}
        }
        let mut partial = Partial::open(self.cache.partial(hash), entry, report)?;
        let resumed = partial.len > 0;
        self.receive(wanted, &mut partial, report)?;
        if resumed && partial.hash() != *hash {
            log::warn!("fetching {file} again: the part from an earlier run was damaged");
            partial.restart()?;
            self.receive(wanted, &mut partial, report)?;
        }
        let actual = partial.hash();
        if actual != *hash {
            partial.restart()?;
            return Err(Error::Corrupt { file: (*file).into(), expected: (*hash).into(), actual });
        }
        // A blob is never hashed again, so it must be on the disk before it gets its name.
        let Partial { file: handle, path, .. } = partial;
        handle.sync_all().map_err(Error::io(&path))?;
        drop(handle);
        fs::rename(path, &blob).map_err(Error::io(&blob))
    }

    fn receive(&self, wanted: &Wanted, partial: &mut Partial, report: Report) -> Result<(), Error> {
        let (mut furthest, mut retries, mut restarts) = (partial.len, 0, 0);
        while partial.len < wanted.entry.size {
            let attempt =
                self.client.file(self.commit, wanted.file, partial.len).and_then(|(body, start)| {
                    if start < partial.len {
                        if restarts == 0 {
                            log::warn!("the server cannot resume {}, so it starts again", wanted.file);
                        }
                        restarts += 1;
                        partial.restart()?;
                    }
                    self.copy(wanted, body, partial, report)
                });
            let Err(error) = attempt else { break };
            if partial.len > furthest {
                (furthest, retries) = (partial.len, 0);
            }
            if !error.is_transient() || retries.max(restarts) >= RETRIES {
                return Err(error);
            }
            report(Stage::Retrying, partial.len);
            self.client.pause(retries);
            retries += 1;
        }
        Ok(())
    }

    fn copy(
        &self,
        wanted: &Wanted,
        mut body: impl Read,
        partial: &mut Partial,
        report: Report,
    ) -> Result<(), Error> {
        let (file, size) = (wanted.file, wanted.entry.size);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            report(Stage::Downloading, partial.len);
            match body.read(&mut buffer) {
                Ok(0) if partial.len == size => return Ok(()),
                Ok(0) => {
                    return Err(self
                        .client
                        .network(file, format!("it ended at {} of {size} bytes", partial.len)));
                }
                Ok(len) if len as u64 > size - partial.len => {
                    partial.restart()?;
                    return Err(self.client.unusable(file, format!("more than its {size} bytes")));
                }
                Ok(len) => partial.append(&buffer[..len])?,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.client.network(file, cause)),
            }
        }
    }
}

/// The front of a blob, and the state of its hash.
struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
    digest: Context,
    empty_digest: Context,
}

impl Partial {
    fn open(path: PathBuf, entry: &Entry, report: Report) -> Result<Self, Error> {
        let mut digest = Context::new(&SHA256);
        if entry.lfs_sha256.is_none() {
            digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            digest.update(format!("blob {}\0", entry.size).as_bytes());
        }
        cache::create_parent(&path)?;
        let too_long = cache::size(&path).is_some_and(|len| len > entry.size);
        let file = File::options().read(true).write(true).create(true).truncate(too_long).open(&path);
        let file = file.map_err(Error::io(&path))?;
        let mut partial = Self { path, file, len: 0, empty_digest: digest.clone(), digest };
        partial.hash_existing(report).map_err(Error::io(&partial.path))?;
        Ok(partial)
    }

    fn hash_existing(&mut self, report: Report) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while (&self.file).take(BUFFER_BYTES as u64).read_to_end(&mut buffer)? > 0 {
            self.count(&buffer);
            report(Stage::Resuming, self.len);
            buffer.clear();
        }
        Ok(())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.count(bytes);
        self.file.write_all(bytes).map_err(Error::io(&self.path))
    }

    fn restart(&mut self) -> Result<(), Error> {
        (self.len, self.digest) = (0, self.empty_digest.clone());
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(Error::io(&self.path))
    }

    fn hash(&self) -> String {
        self.digest.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
