//! Which of a repository's files a name means.

use std::collections::BTreeSet;
use std::path::PathBuf;

use forebay_checkpoint::layout::{CONFIG, GgufName, INDEX, Index, SINGLE, gguf_models, stays_inside};

use crate::{Error, Name};

/// No model that the engine runs is published without these.
pub(crate) const TOKENIZER: [&str; 2] = ["tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 2] = ["generation_config.json", "chat_template.jinja"];

pub(crate) struct Selection {
    /// Each is in the repository and stays inside its folder. The weights come last.
    pub files: Vec<String>,
    pub is_gguf: bool,
}

impl Selection {
    pub fn path_in(&self, snapshot: PathBuf) -> PathBuf {
        if self.is_gguf { snapshot.join(&self.files[0]) } else { snapshot }
    }
}

/// `index` is asked for the repository's index, if that is needed.
pub(crate) fn select<'a>(
    name: &Name,
    paths: impl Iterator<Item = &'a str>,
    index: impl FnOnce() -> Result<Index, Error>,
) -> Result<Selection, Error> {
    let paths: BTreeSet<_> = paths.filter(|path| stays_inside(path)).collect();
    let ggufs = Ggufs::new(gguf_models(paths.iter().copied()));
    let has_safetensors = paths.contains(CONFIG) && (paths.contains(SINGLE) || paths.contains(INDEX));
    let repository = name.repository.clone();

    let files: Vec<String> = match (&name.quant, has_safetensors, ggufs.models.is_empty()) {
        (None, true, _) => {
            let small = [CONFIG].into_iter().chain(TOKENIZER).chain(OPTIONAL);
            let mut files: Vec<_> = small.filter(|path| paths.contains(path)).map(String::from).collect();
            if paths.contains(SINGLE) {
                files.push(SINGLE.into());
            } else {
                files.extend([INDEX].into_iter().chain(index()?.shards()).map(String::from));
            }
            files
        }
        (_, false, true) => return Err(Error::NoModel { repository }),
        (Some(quant), true, true) => return Err(Error::NoGguf { repository, quant: quant.clone() }),
        (None, false, false) => return Err(ggufs.choose(name, "has only GGUF models".into(), &ggufs.models)),
        (Some(quant), _, false) => match &ggufs.matching(quant)[..] {
            [model] => model.parts().collect(),
            [] => return Err(ggufs.choose(name, format!("has no {quant}"), &ggufs.models)),
            several => {
                return Err(ggufs.choose(name, format!("has several models that match {quant}"), several));
            }
        },
    };
    match files.iter().find(|file| !paths.contains(file.as_str())) {
        Some(file) => Err(Error::Incomplete { repository, file: file.clone() }),
        None => Ok(Selection { files, is_gguf: name.quant.is_some() }),
    }
}

struct Ggufs<'a> {
    models: Vec<GgufName<'a>>,
    /// The length of the whole words that begin every model's file name.
    common: usize,
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

impl<'a> Ggufs<'a> {
    fn new(models: Vec<GgufName<'a>>) -> Self {
        let first = models.first().map_or("", |model| file_name(model.stem));
        let word_ends = first.rmatch_indices(['-', '.']).map(|(at, _)| at + 1);
        let mut shared =
            word_ends.filter(|&end| models.iter().all(|m| file_name(m.stem).starts_with(&first[..end])));
        Self { common: shared.next().unwrap_or(0), models }
    }

    /// What tells a model from the others, such as `UD-Q4_K_XL`.
    fn label(&self, model: GgufName<'a>) -> &'a str {
        &file_name(model.stem)[self.common..]
    }

    /// The models that the strictest successful rule finds.
    fn matching(&self, quant: &str) -> Vec<GgufName<'a>> {
        let rules: [&dyn Fn(GgufName<'a>) -> bool; 3] = [
            &|model| GgufName::parse(quant) == Some(model),
            &|model| self.label(model).eq_ignore_ascii_case(quant),
            &|model| has_word(&model.stem.to_ascii_lowercase(), &quant.to_ascii_lowercase()),
        ];
        let mut found =
            rules.iter().map(|rule| self.models.iter().copied().filter(|&model| rule(model)).collect());
        found.find(|models: &Vec<_>| !models.is_empty()).unwrap_or_default()
    }

    /// Offers for each model a text that selects it alone.
    fn choose(&self, name: &Name, problem: String, models: &[GgufName<'a>]) -> Error {
        let choice = |&model: &GgufName<'a>| {
            let label = self.label(model);
            let twins = self.models.iter().filter(|&&other| self.label(other).eq_ignore_ascii_case(label));
            if twins.count() == 1 && !label.is_empty() {
                label.into()
            } else {
                model.parts().take(1).collect()
            }
        };
        Error::Choose {
            repository: name.repository.clone(),
            problem,
            choices: models.iter().map(choice).collect(),
        }
    }
}

/// An underscore may begin a word but not end it, so that `Q4_K` does not find `Q4_K_M`.
fn has_word(text: &str, word: &str) -> bool {
    text.match_indices(word).any(|(at, _)| {
        let (before, after) = (&text[..at], &text[at + word.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 12] = [
        "README.md",
        "M-1.5B-BF16.gguf",
        "M-1.5B-F16.gguf",
        "M-1.5B-Q4_K_M.gguf",
        "M-1.5B-UD-Q4_K_M.gguf",
        "M-1.5B-UD-IQ1_S.gguf",
        "Q8_0/M-1.5B-Q8_0-00002-of-00002.gguf",
        "Q8_0/M-1.5B-Q8_0-00001-of-00002.gguf",
        "M-1.5B-Q6_K-00001-of-00002.gguf",
        "old/M-1.5B-Q5_0.gguf",
        "new/M-1.5B-Q5_0.gguf",
        "mmproj-M-1.5B-F32.gguf",
    ];

    fn files(name: &str, paths: &[&str]) -> Result<Vec<String>, String> {
        let selection = select(&Name::parse(name).unwrap(), paths.iter().copied(), || unreachable!());
        selection.map(|selection| selection.files).map_err(|error| error.to_string())
    }

    #[test]
    fn a_quant_selects_one_model() {
        for (quant, file) in
            [("f16", 2), ("BF16", 1), ("q4_k_m", 3), ("UD-Q4_K_M", 4), ("IQ1_S", 5), ("old", 9)]
        {
            assert_eq!(files(&format!("a/b:{quant}"), &FILES).unwrap(), [FILES[file]]);
        }
        assert_eq!(files("a/b:Q8_0", &FILES).unwrap(), [FILES[7], FILES[6]]);
        assert_eq!(files("a/b:new/M-1.5B-Q5_0.gguf", &FILES).unwrap(), [FILES[10]]);
        assert_eq!(files("a/b:Q4_0", &["m_q4_0.gguf", "m_q8_0.gguf"]).unwrap(), ["m_q4_0.gguf"]);
    }

    #[test]
    fn anything_else_lists_what_exists() {
        let twins = "new/M-1.5B-Q5_0.gguf, old/M-1.5B-Q5_0.gguf";
        let all = format!("one of BF16, F16, Q4_K_M, Q6_K, UD-IQ1_S, UD-Q4_K_M, Q8_0, {twins}");
        for (name, problem, end) in [
            ("a/b", "only GGUF", &*all),
            ("a/b:Q4_K", "has no Q4_K", &all),
            ("a/b:F32", "has no F32", &all),
            ("a/b:Q5_0", "several", &format!("one of {twins}")),
            ("a/b:Q6_K", "lacks \"M-1.5B-Q6_K-00002-of-00002.gguf\"", ""),
        ] {
            let message = files(name, &FILES).unwrap_err();
            assert!(message.contains(problem) && message.ends_with(end), "{message}");
        }
        assert!(files("a/b:Q8_0", &[CONFIG, SINGLE]).unwrap_err().contains("leave out `:Q8_0`"));
        assert!(files("a/b", &[CONFIG, "pytorch_model.bin"]).unwrap_err().contains("neither"));
    }
}
