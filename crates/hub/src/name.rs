//! Names of models on the hub.

use std::fmt;

/// `owner/name` for safetensors, or `owner/name:QUANT` for one of a repository's GGUF models.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub(crate) repository: String,
    pub(crate) quant: Option<String>,
}

impl Name {
    /// Returns `None` for text that can only be a path. `models/granite` can be either, so look for a
    /// file or folder first.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        let (owner, name) = repository.split_once('/')?;
        let valid = match quant {
            Some(quant) => !quant.is_empty(),
            None => !name.ends_with(".gguf") && !name.ends_with(".safetensors"),
        };
        (valid && is_id(owner) && is_id(name))
            .then(|| Self { repository: repository.into(), quant: quant.map(Into::into) })
    }
}

/// The hub's rule for either half of a repository's name.
fn is_id(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && text.trim_matches(['.', '-']) == text
        && !text.contains("--")
        && !text.contains("..")
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.quant.as_ref().map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_from_paths() {
        for name in ["ibm-granite/granite-3.1-1b", "a/b_c:UD-Q4_K_XL", "a/b.gguf:Q8_0", "a/b:big/m.gguf"] {
            assert_eq!(Name::parse(name).unwrap().to_string(), name);
        }
        let paths =
            ["a", "/a", "./a", "../a", "a/", "a/..", "a/b/c", "~/a", "a/m.gguf", "C:/a", "a/b:", "a--b/c"];
        for path in paths.into_iter().chain(["a/b c", "a/b?x", "a/model.safetensors", "https://a/b"]) {
            assert_eq!(Name::parse(path), None, "{path}");
        }
    }
}
