//! The address of another worker.

use std::fmt;
use std::str::FromStr;

use axum::http::Uri;

/// A name in the DNS is shorter.
const LONGEST: usize = 300;

/// A worker that state may be fetched from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// `host:port`, in lower case.
    pub(super) authority: String,
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let uri: Uri = Some(url).filter(|url| url.len() <= LONGEST)?.to_lowercase().parse().ok()?;
            let (authority, host) = (uri.authority()?, uri.host().filter(|host| !host.is_empty())?);
            let port = match authority.as_str().strip_prefix(host)? {
                "" => 80,
                rest => rest.strip_prefix(':')?.parse::<u16>().ok()?,
            };
            let is_bare = uri.scheme_str() == Some("http") && uri.path() == "/" && uri.query().is_none();
            is_bare.then(|| Self { authority: format!("{host}:{port}") })
        };
        parse().ok_or("give a worker's address as http://HOST:PORT, without a path; workers do not speak TLS")
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::Peer;

    #[test]
    fn a_peer_is_a_host_and_a_port_and_no_more() {
        let parse = |url: &str| url.parse::<Peer>().ok().map(|peer| peer.authority);
        assert_eq!(parse("HTTP://Box.example/").unwrap(), "box.example:80");
        assert_eq!(parse("http://[::1]:8101").unwrap(), "[::1]:8101");
        let others = [
            "",
            "a:1",
            "https://a",
            "http://a/v1",
            "http://a?b",
            "http://a:1@b",
            "http://a:1@a",
            "http://a:70000",
            "http://:1",
            "http://a\nb",
        ];
        others.into_iter().for_each(|url| assert_eq!(parse(url), None, "{url}"));
    }
}
