//! The hub's HTTP interface.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read};
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};

use crate::listing::{Entry, Listing, is_commit};
use crate::{Error, Name, Settings};

/// Files whose headers are read at once.
pub(crate) const CONNECTIONS: usize = 8;
/// Few, so that someone with no network soon hears of it.
const API_RETRIES: u32 = 2;
const MAX_PAGE_BYTES: u64 = 16 << 20;
/// A page has up to 1,000 entries.
const MAX_PAGES: usize = 100;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_');

pub(crate) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    repository: &'a str,
}

/// An item of the `tree` route.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Item {
    File {
        path: String,
        size: u64,
        oid: String,
        lfs: Option<Lfs>,
        xet_hash: Option<String>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Only the query is kept: a mirror's link may name another host, which must not get the token.
fn next_query(response: &Response<Body>) -> Option<String> {
    let link = header(response, "link")?.split('<').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('>')?.0.split_once('?')?.1.into())
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, name: &'a Name) -> Self {
        // The system's store, or SSL_CERT_FILE and SSL_CERT_DIR where they are set.
        let roots = rustls_native_certs::load_native_certs();
        if let (None, Some(error)) = (roots.certs.first(), roots.errors.first()) {
            log::warn!("found no certificates to check the server with: {error}");
        }
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but AWS-LC is slow to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(roots.certs.iter().map(|der| Certificate::from_der(der).to_owned()).into());
        let stall = Some(settings.stall);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            // The hub redirects to a second host.
            .max_idle_connections(2 * CONNECTIONS)
            .max_idle_connections_per_host(CONNECTIONS)
            .timeout_resolve(stall)
            .timeout_connect(stall)
            .timeout_per_read(stall)
            .timeout_per_write(stall);
        Self { agent: config.build().into(), settings, repository: &name.repository }
    }

    pub fn main_commit(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let (Revision { sha }, _) = self.api("revision/main").map_err(|error| match error {
            // The hub does not tell strangers whether a repository is private or absent.
            Error::Status { endpoint, status: status @ (401 | 404), .. } => {
                Error::NotFound { repository: self.repository.into(), endpoint, status }
            }
            error => error,
        })?;
        if !is_commit(&sha) {
            return Err(self.unusable(self.repository, "its commit id is malformed"));
        }
        Ok(sha)
    }

    pub fn listing(&self, commit: &str) -> Result<Listing, Error> {
        let mut files = BTreeMap::new();
        let mut query = "recursive=true".to_owned();
        for _ in 0..MAX_PAGES {
            let (items, next) = self.api::<Vec<Item>>(&format!("tree/{commit}?{query}"))?;
            for item in items {
                let Item::File { path, size, oid: blob_id, lfs, xet_hash } = item else { continue };
                let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
                let entry = Entry { size, blob_id, lfs_sha256, lfs_size, xet_hash };
                if entry.is_masked() {
                    return Err(self.gated());
                }
                files.insert(path, entry);
            }
            match next {
                Some(next) => query = next,
                None => return Ok(Listing::new(files)),
            }
        }
        Err(self.unusable(self.repository, format!("its list of files has more than {MAX_PAGES} pages")))
    }

    /// A file's bytes and where they begin: at `from`, or at 0 if the server cannot resume.
    pub fn file(&self, commit: &str, file: &str, from: u64) -> Result<(impl Read + use<>, u64), Error> {
        let (response, start) = self.range(commit, file, from, None)?;
        Ok((response.into_body().into_reader(), start))
    }

    /// Lengthens `bytes`, which are the front of a file of `size` bytes, to `end`.
    pub fn front(
        &self,
        commit: &str,
        file: &str,
        size: u64,
        bytes: &mut Vec<u8>,
        end: u64,
    ) -> Result<(), Error> {
        self.retry(|| {
            let from = bytes.len() as u64;
            if from >= end {
                return Ok(());
            }
            let (response, start) = self.range(commit, file, from, Some(end))?;
            let total = match response.status().as_u16() {
                200 => response.body().content_length(),
                _ => {
                    header(&response, "content-range").and_then(|range| range.split_once('/')?.1.parse().ok())
                }
            };
            if let Some(total) = total.filter(|&total| total != size) {
                return Err(self.unusable(file, format!("it has {total} bytes, but is listed with {size}")));
            }
            let mut body = response.into_body().into_reader();
            // Asking for a byte more finds the end of a range, which frees the connection for the next.
            let read = io::copy(&mut body.by_ref().take(from - start), &mut io::sink())
                .and_then(|_| body.take(end - from + 1).read_to_end(bytes));
            bytes.truncate(end as usize);
            match (read, bytes.len() as u64) {
                (_, len) if len == end => Ok(()),
                (Ok(_), len) => Err(self.network(file, format!("it ended at {len} of {size} bytes"))),
                (Err(cause), _) => Err(self.network(file, cause)),
            }
        })
    }

    fn range(
        &self,
        commit: &str,
        file: &str,
        from: u64,
        end: Option<u64>,
    ) -> Result<(Response<Body>, u64), Error> {
        let route = format!("{}/resolve/{commit}/{}", self.repository, utf8_percent_encode(file, ESCAPED));
        let asked = match end {
            Some(end) => Some(format!("bytes={from}-{}", end - 1)),
            None => (from > 0).then(|| format!("bytes={from}-")),
        };
        let response = self.get(&route, file, asked)?;
        let range = header(&response, "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((response, 0)),
            206 if range.starts_with(&format!("bytes {from}-")) => Ok((response, from)),
            status => Err(self.unusable(file, format!("HTTP {status} with the range {range:?}"))),
        }
    }

    /// Waits before a retry. `retries` came before it.
    pub fn pause(&self, retries: u32) {
        std::thread::sleep(self.settings.backoff * (1 << retries));
    }

    /// One page, and the query for the next.
    fn api<T: DeserializeOwned>(&self, route: &str) -> Result<(T, Option<String>), Error> {
        let what = self.repository;
        self.retry(|| {
            let response = self.get(&format!("api/models/{what}/{route}"), what, None)?;
            let next = next_query(&response);
            let body = response.into_body().into_with_config().limit(MAX_PAGE_BYTES).read_to_vec();
            let value = serde_json::from_slice(&body.map_err(|cause| self.network(what, cause))?);
            Ok((value.map_err(|cause| self.unusable(what, format!("not the hub's JSON ({cause})")))?, next))
        })
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        for retries in 0..API_RETRIES {
            match attempt() {
                Err(error) if Error::is_transient(&error) => self.pause(retries),
                result => return result,
            }
        }
        attempt()
    }

    fn get(&self, route: &str, what: &str, range: Option<String>) -> Result<Response<Body>, Error> {
        let endpoint = self.settings.endpoint.clone();
        let mut request = self.agent.get(format!("{endpoint}/{route}")).header("accept-encoding", "identity");
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", range);
        }
        let response = request.call().map_err(|cause| self.network(what, cause))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, message) = (response.status().as_u16(), header(&response, "x-error-message"));
        Err(if header(&response, "x-error-code") == Some("GatedRepo") {
            self.gated()
        } else if message == Some("Invalid credentials in Authorization header") {
            Error::BadToken { endpoint }
        } else {
            let detail = message.map(|message| format!(" ({message})")).unwrap_or_default();
            Error::Status { endpoint, what: what.into(), status, detail }
        })
    }

    fn gated(&self) -> Error {
        Error::Gated { repository: self.repository.into(), endpoint: self.settings.endpoint.clone() }
    }

    pub fn network(&self, what: &str, cause: impl Display) -> Error {
        Error::Network {
            endpoint: self.settings.endpoint.clone(),
            what: what.into(),
            cause: cause.to_string(),
        }
    }

    pub fn unusable(&self, what: &str, fault: impl Into<String>) -> Error {
        Error::Answer { endpoint: self.settings.endpoint.clone(), what: what.into(), fault: fault.into() }
    }
}
