//! Who may ask.

use std::net::{Ipv4Addr, Ipv6Addr};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::Error;

pub struct Guard {
    pub key: Option<String>,
    /// Whether the server listens on a loopback address only.
    pub loopback: bool,
}

impl Guard {
    /// Refuses web pages from elsewhere, and those whose own name has been pointed at this machine.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<(), Error> {
        let refuse = |code, message| Err(Error::new(StatusCode::FORBIDDEN, code, message));
        let host = headers.get(HOST).map(|host| host.as_bytes());
        let is_own = |origin: &[u8]| {
            let site = origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"));
            site.zip(host).is_some_and(|(site, host)| site.eq_ignore_ascii_case(host))
        };
        if !headers.get_all(ORIGIN).iter().all(|origin| is_own(origin.as_bytes())) {
            return refuse("foreign_origin", "web pages from other origins may not use this server");
        }

        let Some(host) = host else { return Ok(()) };
        let name = Authority::try_from(host).map(|host| host.host().trim_end_matches('.').to_lowercase());
        if self.loopback && !name.as_deref().is_ok_and(is_this_machine) {
            return refuse(
                "foreign_host",
                "the Host header must be localhost or an IP address; to serve other names, pass --host",
            );
        }
        // A browser names the origin of every POST, so this catches rebinding and spares other clients.
        if headers.contains_key(ORIGIN) && self.key.is_none() && !name.as_deref().is_ok_and(is_private) {
            return refuse(
                "foreign_host",
                "web pages under a public name may use this server only if it has an --api-key",
            );
        }
        Ok(())
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), Error> {
        let Some(key) = &self.key else { return Ok(()) };
        let bearers = headers.get_all(AUTHORIZATION).into_iter().filter_map(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
        });
        let keys = headers.get_all("x-api-key").into_iter().map(|value| value.as_bytes());
        if bearers.chain(keys).any(|offered| offered.ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        Err(Error::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        ))
    }
}

/// Addresses, and the names that a machine and its containers have for it. No DNS server chooses these.
fn is_this_machine(name: &str) -> bool {
    name.parse::<Ipv4Addr>().is_ok()
        || name.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok()
        || matches!(name, "localhost" | "host.docker.internal" | "host.containers.internal")
        || name.ends_with(".localhost")
}

/// Names that nobody can register in the public DNS.
fn is_private(name: &str) -> bool {
    is_this_machine(name)
        || !name.contains('.')
        || [".local", ".internal", ".home.arpa"].iter().any(|suffix| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_only_pages_under_public_names_need_a_key() {
        let admits = |key: Option<&str>, host: &str, origin: Option<&str>| {
            let mut headers = HeaderMap::from_iter([(HOST, host.parse().unwrap())]);
            headers.extend(origin.map(|origin| (ORIGIN, origin.parse().unwrap())));
            Guard { key: key.map(String::from), loopback: false }.check_origin(&headers).is_ok()
        };
        for host in ["192.0.2.1:8080", "[2001:db8::1]:80", "my_worker:8080", "box.local", "llm.example.com"] {
            let own = format!("http://{host}");
            assert!(admits(None, host, None) && admits(Some("key"), host, Some(&own)));
            assert_eq!(admits(None, host, Some(&own)), host != "llm.example.com");
            assert!(!admits(Some("key"), host, Some("http://page.example")));
        }
    }
}
