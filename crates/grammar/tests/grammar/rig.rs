//! A small vocabulary whose tokens straddle the tags, and replies that are written under a guide.

use std::fs;

use forebay_checkpoint::Checkpoint;
use forebay_grammar::{Calls, Compiler, Demands, Error, Guide};
use forebay_text::{
    CallFormat, ChatFormat, ChatOptions, Message, Part, Prompt, ReplyParser, Role, Tokenizer,
};
use serde_json::{Value, json};

pub const FORMATS: [CallFormat; 7] = [
    CallFormat::DeepSeekV4,
    CallFormat::DeepSeekV32,
    CallFormat::DeepSeekV31,
    CallFormat::DeepSeekV3,
    CallFormat::QwenXml,
    CallFormat::Hermes,
    CallFormat::Granite,
];

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "\n\n", "  ", "\n  ", "{\"", "\":", "\": ", "\",", "\", \"", "\"}", "\"}}", "}}", "\"]", "}]", "{}", "[{", "[{\"",
    ">[", ">[{\"", ">[1", ">{", ">\n", ">\n{", "\n{\"", "{x", "\">", "\">\n", "</", "\n<", "\n</", "<tool", "_call",
    "<tool_call>\n{", "<tool_call>[{}", "<function", "=f", "=x", "</function>", "parameter", "</parameter>",
    "\n</parameter>\n", "</parameter><", "</｜DSML", "｜", "DSML｜tool", "<｜tool▁call", "s▁begin｜>", "▁begin｜>x",
    "null", "true", "12", "-3", "é", "🦀", "\\n", "\\\"", "```", " the",
];

pub struct Rig {
    pub tokenizer: Tokenizer,
    pub format: CallFormat,
    compiler: Compiler,
    prompt: Prompt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Answer,
    Reasoning,
    Undecided,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<(String, String)>,
}

pub fn tool(name: &str, strict: bool, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "strict": strict, "parameters": parameters}})
}

pub fn demands<'a>(tools: &'a [Value], calls: Calls<'a>) -> Demands<'a> {
    Demands { tools, calls, parallel: true, answer: None }
}

/// Each format, with its tags as tokens and as text.
pub fn rigs() -> impl Iterator<Item = Rig> {
    FORMATS.into_iter().flat_map(|format| [true, false].map(|markers| Rig::new(format, markers)))
}

impl Rig {
    pub fn new(format: CallFormat, markers: bool) -> Self {
        let mut substitutes = '\u{100}'..;
        let letter = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
            _ => substitutes.next().unwrap(),
        };
        let alphabet: Vec<char> = (0..=255).map(letter).collect();
        let words = WORDS.iter().map(|word| word.bytes().map(|byte| alphabet[usize::from(byte)]).collect());
        let vocab: Value = alphabet.iter().map(char::to_string).chain(words).zip(0..).collect();
        let added = ["<|im_end|>", "<|endoftext|>", "<|im_start|>", "<think>", "</think>"].iter();
        let added = added.chain(format.tags().markers.iter().filter(|_| markers)).zip(256 + WORDS.len()..);
        let tokenizer = json!({
            "added_tokens": added.map(|(text, id)| json!({"id": id, "content": text})).collect::<Value>(),
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        });

        let folder = tempfile::tempdir().unwrap();
        let header = br#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#;
        for (name, bytes) in [
            ("model.safetensors", &[&(header.len() as u64).to_le_bytes()[..], header, &[0; 4]].concat()[..]),
            ("config.json", br#"{"model_type": "toy"}"#),
            ("tokenizer.json", tokenizer.to_string().as_bytes()),
            ("chat_template.jinja", b"{{ messages[0].content }}"),
        ] {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        Self::of(&Checkpoint::open(folder.path()).unwrap(), format)
    }

    pub fn of(checkpoint: &Checkpoint, format: CallFormat) -> Self {
        let (tokenizer, chat) = (Tokenizer::load(checkpoint).unwrap(), ChatFormat::load(checkpoint).unwrap());
        let prompt =
            chat.prompt(&tokenizer, &[Message::new(Role::User, "Hi")], &ChatOptions::default()).unwrap();
        Self { compiler: Compiler::new(Some(format), tokenizer.vocab_size()), tokenizer, format, prompt }
    }

    fn prompt(&self, start: Start) -> Prompt {
        let mut prompt = self.prompt.clone();
        (prompt.in_reasoning, prompt.may_reason) = (start == Start::Reasoning, start == Start::Undecided);
        prompt
    }

    pub fn guide(&self, start: Start, demands: Demands) -> Result<Option<Guide>, Error> {
        let guide = self.compiler.guide(&self.tokenizer, Some(&self.prompt(start)), demands)?;
        Ok(guide.map(|guide| guide.dormant().wake().unwrap()))
    }

    pub fn allowed(&self, guide: &mut Guide) -> Vec<u32> {
        let mask = guide.mask().unwrap();
        let ids = 0..self.tokenizer.vocab_size() as u32;
        ids.filter(|&id| mask.is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1)).collect()
    }

    /// What the parser makes of a reply, whether or not calls were forbidden.
    pub fn parse(&self, start: Start, tools: &[Value], tokens: &[u32]) -> Reply {
        let format = Some(self.format).filter(|_| !tools.is_empty());
        let mut parser = ReplyParser::new(&self.tokenizer, &self.prompt(start), format, tools, &[]);
        let (mut parts, mut reply) = (Vec::new(), Reply::default());
        tokens.iter().for_each(|&token| parser.push(&self.tokenizer, token, &mut parts));
        parser.finish(&mut parts);
        for part in parts {
            match part {
                Part::Reasoning(text) => reply.reasoning += &text,
                Part::Text(text) => reply.text += &text,
                Part::Call(name) => reply.calls.push((name, String::new())),
                Part::Arguments(text) => reply.calls.last_mut().unwrap().1 += &text,
            }
        }
        reply
    }

    /// Spells a text with its markers, and otherwise with the longest tokens or with single bytes.
    pub fn spell(&self, text: &str, long: bool) -> Vec<u32> {
        let (tokenizer, mut tokens) = (&self.tokenizer, Vec::new());
        let ids = tokenizer.encode(text).unwrap();
        for run in ids.chunk_by(|&a, &b| !tokenizer.is_marker(a) && !tokenizer.is_marker(b)) {
            if !long || tokenizer.is_marker(run[0]) {
                tokens.extend(run);
                continue;
            }
            let text = tokenizer.decode(run);
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                let fitting =
                    (0..(256 + WORDS.len()) as u32).filter(|&id| rest.starts_with(tokenizer.bytes(id)));
                let id = fitting.max_by_key(|&id| tokenizer.bytes(id).len()).unwrap();
                rest = &rest[tokenizer.bytes(id).len()..];
                tokens.push(id);
            }
        }
        tokens
    }

    /// `Ok` if the tokens and then a stop token are allowed, or else the text up to the first that is not.
    pub fn follow(&self, mut guide: Guide, tokens: &[u32]) -> Result<(), String> {
        for (at, token) in tokens.iter().chain(&self.tokenizer.stop_ids()[..1]).enumerate() {
            if !self.allowed(&mut guide).contains(token) {
                return Err(self.tokenizer.decode(&tokens[..at]));
            }
            if at < tokens.len() {
                guide.push(&self.tokenizer, *token).unwrap();
            }
        }
        Ok(())
    }

    /// Calls as the format spells them.
    pub fn write(&self, calls: &[(&str, Value)]) -> String {
        let tags = self.format.tags();
        let call = |(name, arguments): &(&str, Value)| {
            let arguments = match (&tags.parameters, arguments.as_object().unwrap()) {
                (None, _) => arguments.to_string(),
                (Some(tags), fields) if fields.is_empty() => tags.none.into(),
                (Some(tags), fields) => {
                    let field = |(key, value): (&String, &Value)| match value.as_str() {
                        Some(text) => {
                            [tags.before_key, key, tags.before_string, text, tags.after_value].concat()
                        }
                        None => {
                            [tags.before_key, key, tags.before_json, &value.to_string(), tags.after_value]
                                .concat()
                        }
                    };
                    fields.iter().map(field).collect()
                }
            };
            [tags.before_name, name, tags.after_name, &arguments, tags.after_arguments].concat()
        };
        [tags.open, &calls.iter().map(call).collect::<Vec<_>>().join(tags.between), tags.close].concat()
    }
}
