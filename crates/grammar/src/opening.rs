//! Watches free text for the start of a call, wherever the reply's parser would see one.

use forebay_text::{CallFormat, Tokenizer};

use crate::matcher::MARK;

/// Each way to open a call, without whitespace, and the start of the grammar that it stands for.
/// A bare `<tool_call>` opens nothing, since models also talk about that tag.
fn table(format: CallFormat) -> &'static [(&'static str, &'static str)] {
    const CALLS: &str = "<｜tool▁calls▁begin｜>";
    const LIST: &str = "<tool_call>[{";
    match format {
        CallFormat::DeepSeekV4 | CallFormat::DeepSeekV32 => &[("<｜DSML｜", "<｜DSML｜")],
        CallFormat::DeepSeekV3 | CallFormat::DeepSeekV31 => {
            &[(CALLS, CALLS), ("<｜tool▁call▁begin｜>", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>")]
        }
        CallFormat::QwenXml => &[("<tool_call><function=", "<tool_call>\n<function=")],
        CallFormat::Hermes => &[("<tool_call>{", "<tool_call>\n{")],
        CallFormat::Granite => {
            &[(LIST, LIST), ("<tool_call>{", LIST), ("<|tool_call|>[{", LIST), ("<|tool_call|>{", LIST)]
        }
    }
}

pub(crate) struct Openings {
    /// The table's entries, with [`MARK`] before each marker.
    entries: Vec<(Vec<u8>, Vec<u8>)>,
    pub markers: Vec<u32>,
    /// Tokens that hold a whole opening.
    whole: Vec<(u32, Vec<u8>)>,
    /// Those, and tokens that start with the end of one.
    finishing: Vec<(u32, Vec<u8>)>,
}

/// How much of an entry the text ends with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    entry: usize,
    len: usize,
}

pub(crate) struct Opened<'a> {
    /// The start of the grammar that the opening stands for.
    pub start: &'a [u8],
    /// What the token holds beyond the opening.
    pub rest: &'a [u8],
}

impl Openings {
    pub fn new(tokenizer: &Tokenizer, format: CallFormat) -> Self {
        let markers = format.tags().markers;
        let spell = |text| -> Vec<u8> {
            let pieces = crate::lark::pieces(tokenizer, markers, text).into_iter();
            pieces.flat_map(|(text, marker)| marker.map(|_| MARK).into_iter().chain(text.bytes())).collect()
        };
        let mut openings = Self {
            entries: table(format).iter().map(|&(seen, meant)| (spell(seen), spell(meant))).collect(),
            markers: markers.iter().filter_map(|text| tokenizer.marker(text)).collect(),
            whole: Vec::new(),
            finishing: Vec::new(),
        };
        let ends: Vec<_> = openings.entries.iter().filter_map(|(seen, _)| seen.last().copied()).collect();
        let starts = openings.entries.iter().enumerate();
        let starts: Vec<_> =
            starts.flat_map(|(entry, it)| (0..it.0.len()).map(move |len| Progress { entry, len })).collect();
        for id in 0..tokenizer.vocab_size() as u32 {
            if !tokenizer.bytes(id).iter().any(|byte| ends.contains(byte)) {
                continue;
            }
            let bytes = openings.bytes(tokenizer, id);
            let opens = |mut progress| openings.read(&mut progress, &bytes).is_some();
            let (whole, finishing) = (opens(Progress::default()), starts.iter().copied().any(opens));
            openings.whole.extend(whole.then(|| (id, bytes.clone())));
            openings.finishing.extend(finishing.then_some((id, bytes)));
        }
        openings
    }

    pub fn bytes(&self, tokenizer: &Tokenizer, id: u32) -> Vec<u8> {
        // Neither MARK nor the byte below it is ever UTF-8.
        let text = tokenizer.bytes(id).iter().map(|&byte| byte.min(MARK - 1));
        self.markers.contains(&id).then_some(MARK).into_iter().chain(text).collect()
    }

    /// Takes a token's bytes, and says if they open a call.
    pub fn read<'a>(&'a self, progress: &mut Progress, bytes: &'a [u8]) -> Option<Opened<'a>> {
        for (at, &byte) in bytes.iter().enumerate() {
            let held = &self.entries[progress.entry].0[..progress.len];
            if byte.is_ascii_whitespace() && matches!(held.last(), Some(b'>' | b'[')) {
                continue;
            }
            let longer = |held: &[u8]| {
                let fits =
                    |(seen, _): &(Vec<u8>, _)| seen.get(held.len()) == Some(&byte) && seen.starts_with(held);
                Some(Progress { entry: self.entries.iter().position(fits)?, len: held.len() + 1 })
            };
            *progress = (0..=held.len()).find_map(|skip| longer(&held[skip..])).unwrap_or_default();
            let (seen, meant) = &self.entries[progress.entry];
            if progress.len == seen.len() {
                *progress = Progress::default();
                return Some(Opened { start: meant, rest: &bytes[at + 1..] });
            }
        }
        None
    }

    /// The tokens that would open a call now.
    pub fn openers(&self, progress: Progress) -> impl Iterator<Item = (u32, Opened<'_>)> {
        let tokens = if progress.len == 0 { &self.whole } else { &self.finishing };
        tokens.iter().filter_map(move |(id, bytes)| Some((*id, self.read(&mut { progress }, bytes)?)))
    }
}
