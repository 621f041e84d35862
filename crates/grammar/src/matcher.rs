//! llguidance, behind the few calls that a guide makes.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use forebay_text::Tokenizer;
use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{ParserFactory, TokenParser};

/// Starts the bytes of a token that no text can spell.
pub(crate) const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// Tokens that are allowed all at once wherever a string goes on. Each such class costs three more
/// copies of the trie, so there is one.
const ORDINARY: &str = r#"[^"\\<\x00-\x1F\x7F]{1,24}"#;
/// The trie cannot hold longer tokens. Their text can still be written with shorter ones.
const MAX_TOKEN_BYTES: usize = 255;

const FIXED_BYTES: usize = 64 << 10;
/// What a compiled grammar takes for each byte of its source, and for each rule and subschema.
const SOURCE_BYTES: usize = 24;
const RULE_BYTES: usize = 1024;
const SUBSCHEMA_BYTES: usize = 2560;
/// What the parser remembers of a byte, and of a lexeme.
const BYTE_BYTES: usize = 64;
const LEXEME_BYTES: usize = 512;
/// How much masks may add to the lexer before that is thrown away, beyond what a copy would take.
const LEXER_SLACK: usize = 256 << 10;

/// A vocabulary as llguidance walks it.
pub(crate) struct Trie(Arc<ParserFactory>);

/// A grammar as text, which takes a small part of the room that it takes once compiled.
#[derive(Clone)]
pub(crate) struct Source {
    factory: Arc<ParserFactory>,
    text: Arc<str>,
}

struct Environment(TokTrie);

impl TokenizerEnv for Environment {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// So no token is ever forced: the model splits fixed text as it is used to.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

impl Trie {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let stops = tokenizer.stop_ids();
        let stops = &stops[..stops.partition_point(|&id| (id as usize) < tokenizer.vocab_size())];
        let &first_stop = stops.first().ok_or("it has no token that ends a reply")?;
        let word = |id: u32| match tokenizer.bytes(id) {
            bytes if bytes.len() >= MAX_TOKEN_BYTES => Vec::new(),
            bytes if tokenizer.is_marker(id) || stops.contains(&id) => [&[MARK], bytes].concat(),
            bytes if bytes.contains(&MARK) => Vec::new(),
            bytes => bytes.into(),
        };
        let size = tokenizer.vocab_size() as u32;
        let mut factory = guarded(|| {
            let words: Vec<_> = (0..size).map(word).collect();
            let trie = TokTrie::from(&TokRxInfo::new(size, first_stop), &words).with_eos_tokens(stops);
            drop(words);
            let environment: TokEnv = Arc::new(Environment(trie));
            ParserFactory::new(&environment, InferenceCapabilities::default(), &[ORDINARY.into()])
                .map_err(|error| error.to_string())
        })?;
        *factory.quiet().limits_mut() = ParserLimits {
            initial_lexer_fuel: 500_000,
            max_grammar_size: 50_000,
            max_items_in_row: 10_000,
            step_max_items: 200_000,
            precompute_large_lexemes: false,
            // They would quote the reply.
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self(factory.into()))
    }

    pub fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher, String> {
        let text = serde_json::to_string(&grammar).map_err(|error| error.to_string())?.into();
        drop(grammar);
        Source { factory: self.0.clone(), text }.compile()
    }
}

impl Source {
    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    pub fn compile(&self) -> Result<Matcher, String> {
        let source = &*self.text;
        let grammar = serde_json::from_str(source).map_err(|error| error.to_string())?;
        let grammar_bytes = FIXED_BYTES
            + SOURCE_BYTES * source.len()
            + RULE_BYTES * source.matches("\\n").count()
            + SUBSCHEMA_BYTES * source.matches('{').count();
        let mut parser = self.factory.create_parser(grammar).map_err(|error| reason(&error.to_string()))?;
        parser.start_without_prompt();
        let mut matcher = Matcher { source: self.clone(), parser, lean: None, grammar_bytes };
        matcher.mask(&mut Vec::new()).map_err(|reason| format!("no text can begin it ({reason})"))?;
        matcher.parser.invalidate_bias_cache();
        Ok(matcher)
    }
}

/// A grammar, and how far a reply has come in it.
pub(crate) struct Matcher {
    pub source: Source,
    parser: TokenParser,
    /// A copy that takes the tokens but makes no masks. In a string of bounded length, each mask adds
    /// lexer states that are never used again, and starting over from this copy sheds them.
    lean: Option<TokenParser>,
    grammar_bytes: usize,
}

impl Clone for Matcher {
    fn clone(&self) -> Self {
        Self {
            source: self.source.clone(),
            parser: self.parser.deep_clone(),
            lean: self.lean.as_ref().map(TokenParser::deep_clone),
            ..*self
        }
    }
}

impl Matcher {
    /// The tokens that may follow. Stop tokens are among them if the text is complete.
    pub fn mask(&mut self, mask: &mut Vec<u32>) -> Result<(), String> {
        let slack = LEXER_SLACK + self.grammar_bytes;
        if lexer_bytes(&self.parser) > slack + self.lean.as_ref().map_or(0, lexer_bytes) {
            match &self.lean {
                Some(lean) => self.parser = lean.deep_clone(),
                None => self.lean = Some(self.parser.deep_clone()),
            }
        }
        let allowed = guarded(|| self.parser.compute_mask().map_err(|error| error.to_string()))?;
        allowed.as_slice().clone_into(mask);
        Ok(())
    }

    pub fn push(&mut self, token: u32) -> Result<(), String> {
        let mut parsers = self.lean.iter_mut().chain([&mut self.parser]);
        guarded(|| {
            parsers.try_for_each(|it| it.consume_token(token).map(drop)).map_err(|error| error.to_string())
        })
    }

    /// Markers in `bytes` start with [`MARK`].
    pub fn push_bytes(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.parser.token_env.tokenize_bytes(bytes).into_iter().try_for_each(|token| self.push(token))
    }

    /// What it would be after `bytes`. The two share their lexer's tables.
    pub fn after(&self, bytes: &[u8]) -> Result<Self, String> {
        let mut after =
            Self { source: self.source.clone(), parser: self.parser.clone(), lean: None, ..*self };
        after.push_bytes(bytes).map(|()| after)
    }

    /// Whether plain text may follow.
    pub fn would_take(&mut self, text: &[u8]) -> bool {
        let tokens = self.parser.token_env.tokenize_bytes(text);
        self.parser.token_env.tok_trie().decode_raw(&tokens) == text
            && guarded(|| self.parser.validate_tokens_raw(&tokens).map_err(|error| error.to_string()))
                == Ok(tokens.len())
    }

    /// An estimate from above.
    pub fn bytes(&self) -> usize {
        let each = |parser: &TokenParser| {
            self.grammar_bytes
                + lexer_bytes(parser)
                + BYTE_BYTES * parser.final_bytes().len()
                + LEXEME_BYTES * parser.parser_stats().num_lexemes
        };
        self.lean.iter().chain([&self.parser]).map(each).sum()
    }
}

/// The lexer's own count leaves out spare capacity.
fn lexer_bytes(parser: &TokenParser) -> usize {
    parser.parser.lexer_stats().num_bytes / 4 * 5
}

/// llguidance asserts freely. Its own catcher also keeps the message, which may quote a client, off stderr.
fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let result = catch_unwind(AssertUnwindSafe(|| Ok(work())));
    result.map_err(|error| error.to_string()).flatten().map_err(|error| reason(&error))
}

/// Leaves out the dumps that follow the first line.
fn reason(error: &str) -> String {
    let first = error.lines().next().unwrap_or_default();
    // Its own advice names options that a client cannot set.
    match first {
        _ if first.contains("coerce_one_of") => "the branches of a `oneOf` may overlap; use `anyOf`".into(),
        _ if first.contains("regex parse error") => "a pattern is not a plain regular expression".into(),
        _ => crate::brief(first).into(),
    }
}
