//! Where the hub and its cache are.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How to reach the hub. It has no `Debug`, which would print the token.
#[derive(Clone)]
pub struct Settings {
    /// The server's URL, with no slash at the end.
    pub endpoint: String,
    /// The folder that holds `models--owner--name`.
    pub cache: PathBuf,
    /// Sent only to the endpoint's host.
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
    /// An HTTP or SOCKS proxy, with the hosts that bypass it.
    pub proxy: Option<ureq::Proxy>,
    /// How long a connection may stay silent before it is tried again.
    pub stall: Duration,
    /// The pause before the first retry. Each further one doubles it.
    pub backoff: Duration,
}

impl Settings {
    /// Reads the variables that the Python client reads: `HF_HUB_CACHE`, `HF_HOME`, `XDG_CACHE_HOME`,
    /// `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HUB_DISABLE_IMPLICIT_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`,
    /// `HF_HUB_DOWNLOAD_TIMEOUT`, their older names, and the usual ones for proxies.
    pub fn from_env() -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        Self {
            proxy: ureq::Proxy::try_from_env(),
            ..Self::from_variables(&home, |name| std::env::var_os(name))
        }
    }

    fn from_variables(home: &Path, lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let first =
            |names: &[&str]| names.iter().find_map(|name| lookup(name).filter(|value| !value.is_empty()));
        let text = |names: &[&str]| first(names).map(|value| value.to_string_lossy().into_owned());
        let flag = |names: &[&str]| {
            text(names).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        // Service files and Dockerfiles pass `~` on unexpanded.
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest)))
        };

        let user_cache = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| home.join(".cache"));
        let hf_home = path(&["HF_HOME"]).unwrap_or_else(|| user_cache.join("huggingface"));
        let token = || {
            let given = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(|token| trimmed(&token));
            given.or_else(|| read_token(&path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hf_home.join("token"))))
        };
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let stall = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| hf_home.join("hub")),
            token: if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) { None } else { token() },
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxy: None,
            stall: Duration::from_secs(stall.filter(|&seconds| seconds > 0).unwrap_or(30).into()),
            backoff: Duration::from_millis(500),
        }
    }
}

fn read_token(path: &Path) -> Option<String> {
    match std::fs::read_to_string(path) {
        Ok(text) => trimmed(&text),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            log::warn!("going on without a Hugging Face token: cannot read {}: {error}", path.display());
            None
        }
    }
}

fn trimmed(token: &str) -> Option<String> {
    Some(token.trim_start_matches('\u{feff}').trim()).filter(|token| !token.is_empty()).map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(home: &Path, variables: &[(&str, &str)]) -> Settings {
        Settings::from_variables(home, |name| {
            variables.iter().find(|(key, _)| *key == name).map(|v| v.1.into())
        })
    }

    #[test]
    fn the_most_specific_folder_wins() {
        let home = tempfile::tempdir().unwrap();
        let variables =
            [("HF_HUB_CACHE", "~/c"), ("HF_HOME", "~/h"), ("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "")];
        for (skip, cache) in ["c", "h/hub", "x/huggingface/hub", ".cache/huggingface/hub"].iter().enumerate()
        {
            assert_eq!(settings(home.path(), &variables[skip..]).cache, home.path().join(cache));
        }
    }

    #[test]
    fn the_token_comes_from_the_variable_or_else_the_file() {
        let home = tempfile::tempdir().unwrap();
        let token = |variables: &[(&str, &str)]| settings(home.path(), variables).token;
        std::fs::write(home.path().join("token"), "\u{feff}hf_file\r\n").unwrap();
        assert_eq!(token(&[]), None);
        assert_eq!(token(&[("HF_HOME", "~")]).unwrap(), "hf_file");
        assert_eq!(token(&[("HF_TOKEN_PATH", "~/token"), ("HF_TOKEN", "")]).unwrap(), "hf_file");
        assert_eq!(token(&[("HF_HOME", "~"), ("HF_TOKEN", "hf_given\n")]).unwrap(), "hf_given");
        assert_eq!(token(&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
    }

    #[test]
    fn the_server_and_its_switches_are_read() {
        let home = tempfile::tempdir().unwrap();
        let plain = settings(home.path(), &[("HF_HUB_OFFLINE", "0")]);
        assert_eq!(
            (&*plain.endpoint, plain.offline, plain.stall.as_secs()),
            ("https://huggingface.co", false, 30)
        );
        let variables = [
            ("HF_ENDPOINT", "https://m.example/"),
            ("HF_HUB_OFFLINE", "Yes"),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "7"),
        ];
        let set = settings(home.path(), &variables);
        assert_eq!((&*set.endpoint, set.offline, set.stall.as_secs()), ("https://m.example", true, 7));
    }
}
