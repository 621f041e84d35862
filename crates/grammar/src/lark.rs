//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never goes back. So text that may begin like other text is written as one
//! terminal, together with whatever tells the two apart.

use std::collections::HashMap;
use std::fmt::Write;

use forebay_text::Tokenizer;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

/// Between JSON's tokens: enough to indent, too little to pad with.
const WHITESPACE: &str = r" {1,2}|\n[ \t]{0,40}";

pub(crate) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    markers: &'a [&'a str],
    text: String,
    /// The name of each rule and terminal, by its body.
    names: HashMap<(bool, String), String>,
    schemas: Vec<GrammarWithLexer>,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer, markers: &'a [&'a str]) -> Self {
        Self { tokenizer, markers, text: String::new(), names: HashMap::new(), schemas: Vec::new() }
    }

    pub fn has_marker(&self, text: &str) -> bool {
        pieces(self.tokenizer, self.markers, text).iter().any(|(_, marker)| marker.is_some())
    }

    pub fn rule(&mut self, body: String) -> String {
        self.define(false, body)
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.define(true, body)
    }

    fn define(&mut self, terminal: bool, body: String) -> String {
        let name = format!("{}{}", if terminal { 'T' } else { 'r' }, self.names.len());
        let entry = self.names.entry((terminal, body)).or_insert_with_key(|(_, body)| {
            let _ = writeln!(self.text, "{name}: {body}");
            name
        });
        entry.clone()
    }

    /// A format's own text, whose first terminal begins with the terminal expression `lead`. Where
    /// the text is JSON's punctuation, its spaces are optional.
    pub fn tag(&mut self, lead: &str, text: &str) -> String {
        let (mut lead, mut parts) = (lead.to_owned(), Vec::new());
        for (text, marker) in pieces(self.tokenizer, self.markers, text).into_iter().chain([("", None)]) {
            if marker.is_none() && !text.is_empty() {
                let pattern = regex_syntax::escape(text).replace(": ", ": ?").replace(", ", ", ?");
                lead = format!("{lead} {}", regex(&pattern));
                continue;
            }
            if !lead.is_empty() {
                parts.push(self.terminal(std::mem::take(&mut lead)));
            }
            parts.extend(marker.map(|id| format!("<[{id}]>")));
        }
        parts.join(" ")
    }

    /// JSON that a whole schema allows.
    pub fn json(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] =
            json!({"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": true});
        let name = format!("s{}", self.schemas.len());
        self.schemas.push(GrammarWithLexer {
            name: Some(name.clone()),
            ..GrammarWithLexer::from_json_schema(schema)
        });
        format!("@{name}")
    }

    /// The grammar of any of `starts`, after up to `gap` newlines.
    pub fn finish(self, gap: usize, starts: &[String]) -> TopLevelGrammar {
        let gap = if gap == 0 { String::new() } else { format!(r"/\n{{1,{gap}}}/?") };
        let mut grammar =
            TopLevelGrammar::from_lark(format!("start: {gap} ({})\n{}", starts.join(" | "), self.text));
        grammar.grammars.extend(self.schemas);
        grammar
    }
}

pub(crate) fn literal(text: &str) -> String {
    // Lark's strings are JSON's, but for this one character.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(crate) fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ""))
}

/// Splits a tag into text, and those of the markers that the vocabulary has.
pub(crate) fn pieces<'t>(
    tokenizer: &Tokenizer,
    markers: &[&str],
    mut text: &'t str,
) -> Vec<(&'t str, Option<u32>)> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let found = markers.iter().filter_map(|it| Some((text.find(it)?, it.len(), tokenizer.marker(it)?)));
        let (len, marker) = match found.min() {
            Some((0, len, id)) => (len, Some(id)),
            Some((at, ..)) => (at, None),
            None => (text.len(), None),
        };
        pieces.push((&text[..len], marker));
        text = &text[len..];
    }
    pieces
}
