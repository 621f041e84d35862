//! What the parser takes for each format: its tags, and the slips that models make in them.

use std::collections::HashMap;

use serde_json::Value;

use super::symbols::{Symbol, Tag};
use crate::{CallFormat, Tokenizer};

pub(super) const END_OF_REASONING: Symbol = Symbol::Marker("</think>");

/// The default has no calls.
#[derive(Default)]
pub(super) struct Syntax {
    markers: Vec<(u32, &'static str)>,
    /// How many newlines before a call belong to it.
    pub gap: usize,
    /// Each leads up to a call's name, or through the brace of an object that holds the name.
    pub heads: Vec<Tag>,
    /// Heads that count only after another call.
    pub further_heads: Vec<Tag>,
    /// What ends the name. There is none if an object holds it.
    pub after_name: Vec<Tag>,
    /// `None` if the arguments are JSON.
    pub parameters: Option<Parameters>,
    /// What may follow a call, and means nothing.
    pub tails: Vec<Tag>,
    /// Each tool's parameters, if values need them for their types.
    pub schemas: HashMap<String, Value>,
}

pub(super) struct Parameters {
    pub before_key: Tag,
    /// Before a value of no stated type, a string, and JSON.
    pub after_key: Vec<Tag>,
    pub after_value: Tag,
    pub end: Vec<Tag>,
    /// Whether values stand on lines of their own, between tags that they might well quote.
    pub loose: bool,
    /// Ends a value whose own closing tag was left out.
    pub unclosed: Vec<Tag>,
}

impl Syntax {
    pub fn new(tokenizer: &Tokenizer, format: Option<CallFormat>, tools: &[Value]) -> Self {
        let texts = format.iter().flat_map(|format| format.tags().markers).chain(&["</think>"]);
        let markers = texts.filter_map(|&text| Some((tokenizer.marker(text)?, text))).collect();
        let mut syntax = Self { markers, ..Self::default() };
        if let Some(format) = format {
            syntax.learn(format);
        }
        if syntax.parameters.is_some() {
            let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
            let schemas =
                functions.filter_map(|it| Some((it["name"].as_str()?.into(), it["parameters"].clone())));
            syntax.schemas = schemas.collect();
        }
        syntax
    }

    pub fn marker(&self, token: u32) -> Option<Symbol> {
        self.markers.iter().find(|marker| marker.0 == token).map(|marker| Symbol::Marker(marker.1))
    }

    fn learn(&mut self, format: CallFormat) {
        let tags = format.tags();
        self.gap = tags.gap.len();
        match format {
            CallFormat::DeepSeekV4 | CallFormat::DeepSeekV32 => {
                let [new, old] = [CallFormat::DeepSeekV4, CallFormat::DeepSeekV32].map(CallFormat::tags);
                let heads = [new.open, old.open, ""].map(|open| self.tag(&[open, tags.before_name].concat()));
                self.heads = heads.into();
                self.after_name = self.tags(&["\">"]);
                self.parameters = Some(Parameters {
                    before_key: self.tag("<｜DSML｜parameter name=\""),
                    after_key: self.tags(&["\">", "\" string=\"true\">", "\" string=\"false\">"]),
                    after_value: self.tag("</｜DSML｜parameter>"),
                    end: self.tags(&[tags.after_arguments, new.close, old.close]),
                    loose: false,
                    unclosed: self.tags(&[tags.after_arguments]),
                });
                self.tails = self.tags(&[new.close, old.close]);
            }
            CallFormat::DeepSeekV3 | CallFormat::DeepSeekV31 => {
                let heads = [[tags.open, "\n", tags.before_name].concat(), tags.before_name.into()];
                self.heads = heads.map(|head| self.tag(&head)).into();
                self.after_name = self.tags(&[&[tags.after_name, "\n{"].concat()]);
                self.tails = self.tags(&[tags.after_arguments, "<｜tool▁call▁end｜>", tags.close]);
            }
            CallFormat::QwenXml => {
                self.heads = self.tags(&[tags.before_name]);
                self.further_heads = self.tags(&["<function="]);
                self.after_name = self.tags(&[">"]);
                self.parameters = Some(Parameters {
                    before_key: self.tag("<parameter="),
                    after_key: self.tags(&[">"]),
                    after_value: self.tag("</parameter>"),
                    end: self.tags(&["</function>", "</tool_call>"]),
                    loose: true,
                    unclosed: self.tags(&[tags.after_arguments]),
                });
                self.tails = self.tags(&["</tool_call>"]);
            }
            CallFormat::Hermes => {
                self.heads = self.tags(&["<tool_call>\n{"]);
                self.further_heads = self.tags(&["{"]);
                self.tails = self.tags(&["</tool_call>"]);
            }
            CallFormat::Granite => {
                let openers = ["<|tool_call|>", "<tool_call>", "<|tool_call|>\n<tool_call>"];
                let heads =
                    openers.iter().flat_map(|opener| ["\n[\n{", "\n{"].map(|list| [opener, list].concat()));
                self.heads = heads.map(|head| self.tag(&head)).collect();
                self.further_heads = self.tags(&[",\n{"]);
                self.tails = self.tags(&["]", "</tool_call>"]);
            }
        }
    }

    fn tags(&self, texts: &[&str]) -> Vec<Tag> {
        texts.iter().map(|text| self.tag(text)).collect()
    }

    /// Where the vocabulary lacks a marker, its text stands for it.
    fn tag(&self, text: &str) -> Tag {
        let (mut rest, mut tag) = (text.trim(), Tag::new());
        while let Some(letter) = rest.chars().next() {
            let (symbol, len) = match self.markers.iter().find(|marker| rest.starts_with(marker.1)) {
                Some(&(_, marker)) => (Symbol::Marker(marker), marker.len()),
                None => (Symbol::Char(letter), letter.len_utf8()),
            };
            tag.push(symbol);
            rest = &rest[len..];
        }
        tag
    }
}
