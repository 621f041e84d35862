//! Internal to Forebay: constrained decoding of tool calls and structured output.
//!
//! A [`Compiler`] turns what a request [`Demands`] into a [`Guide`], which masks each token of a reply.
//! Reasoning and free text are only watched for the start of a call. From there, or from the start of
//! an answer that has a form to keep, llguidance's parser decides.

mod calls;
mod guide;
mod lark;
mod matcher;
mod opening;
mod raw;
mod schema;

use std::sync::{Arc, OnceLock};

use forebay_text::{CallFormat, Prompt, Tokenizer};
use serde_json::{Value, json};

pub use guide::{Dormant, Guide};

use lark::Lark;
use matcher::{Matcher, Trie};
use opening::Openings;
use schema::{Budget, Schema};

/// What a reply must keep to.
#[derive(Clone, Copy)]
pub struct Demands<'a> {
    /// Each as `{"function": {"name", "parameters", "strict"}}`.
    pub tools: &'a [Value],
    /// Whether they are called.
    pub calls: Calls<'a>,
    /// Whether a reply may make several calls.
    pub parallel: bool,
    /// The JSON schema of an answer that is not a call.
    pub answer: Option<&'a Value>,
}

/// Whether a reply makes calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Calls<'a> {
    /// It may.
    Auto,
    /// It must not.
    None,
    /// It must.
    Required,
    /// It must make one, to this tool.
    Named(&'a str),
}

/// Why a reply cannot be constrained.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("the schema of the response format cannot be enforced: {0}")]
    Answer(String),
    #[error("the tool {name:?} cannot be enforced: {reason}")]
    Tool { name: String, reason: String },
    #[error("the tools cannot be enforced together: {0}")]
    Tools(String),
    #[error("this model's replies cannot be constrained: {0}")]
    Model(String),
    #[error("the reply's grammar failed: {0}; simplify its schema")]
    Reply(String),
}

/// Makes guides for one model. Its tables are built when a request first needs them.
pub struct Compiler {
    format: Option<CallFormat>,
    vocab: usize,
    openings: OnceLock<Arc<Openings>>,
    trie: OnceLock<Result<Trie, String>>,
}

/// A tool that may be called, with the schema that its arguments are held to, if any.
struct Tool<'a> {
    name: &'a str,
    strict: bool,
    schema: Option<Schema>,
}

/// The most that a compiler's tables take, while they are built too. A [`Guide`] tells its own size.
pub fn memory_bound(vocab: usize) -> u64 {
    (1 << 20) + 288 * vocab as u64
}

/// The most that compiling takes on top of that, for one request.
pub const COMPILE_BYTES: u64 = 16 << 20;

impl Compiler {
    /// For a model with this way of writing calls and this many logits.
    pub fn new(format: Option<CallFormat>, vocab: usize) -> Self {
        Self { format, vocab, openings: OnceLock::new(), trie: OnceLock::new() }
    }

    /// A guide for the reply to `prompt`, or `None` if any reply will do. Every call must pass the same
    /// tokenizer. Large schemas need a few megabytes of stack.
    pub fn guide(
        &self,
        tokenizer: &Tokenizer,
        prompt: Option<&Prompt>,
        demands: Demands,
    ) -> Result<Option<Guide>, Error> {
        let Demands { tools, calls, parallel, answer } = demands;
        let format = self.format.filter(|_| !tools.is_empty());
        let required = matches!(calls, Calls::Required | Calls::Named(_));
        if required && format.is_none() {
            return Err(Error::Tools("there is none that this model can call".into()));
        }
        let free = calls == Calls::Auto && parallel && !tools.iter().any(is_strict);
        if answer.is_none() && (format.is_none() || free) {
            return Ok(None);
        }

        let callable = format.filter(|_| calls != Calls::None);
        let bound = required || answer.is_some();
        let matcher = match bound || callable.is_some() {
            true => Some(self.matcher(tokenizer, callable, demands, required)?),
            false => None,
        };
        let openings = |format| self.openings.get_or_init(|| Openings::new(tokenizer, format).into()).clone();
        let rules = guide::Rules {
            vocab: self.vocab,
            stops: tokenizer.stop_ids().into(),
            reasoning: tokenizer.reasoning_tokens(),
            openings: format.map(openings),
            callable: callable.is_some(),
            bound,
        };
        Ok(Some(Guide::new(rules, matcher, prompt)))
    }

    fn matcher(
        &self,
        tokenizer: &Tokenizer,
        format: Option<CallFormat>,
        demands: Demands,
        required: bool,
    ) -> Result<Matcher, Error> {
        let trie = self.trie.get_or_init(|| Trie::new(tokenizer)).as_ref();
        let trie = trie.map_err(|reason| Error::Model(reason.clone()))?;
        let mut budget = Budget::default();
        let answer = demands.answer.filter(|_| !required).map(|schema| Schema::new(schema, &mut budget));
        let answer = answer.transpose().map_err(Error::Answer)?;
        let parallel = demands.parallel && !matches!(demands.calls, Calls::Named(_));
        let compile = |tools: &[Tool], answer: Option<&Schema>, budget: &mut Budget| {
            let mut lark = Lark::new(tokenizer, format.map_or(&[], |format| format.tags().markers));
            let mut starts = Vec::new();
            if let Some(format) = format.filter(|_| !tools.is_empty()) {
                starts.push(calls::rule(&mut lark, format, tools, parallel, budget)?);
            }
            if let Some(schema) = answer {
                starts.push(lark.json(schema.document(schema.root(), budget)?));
            }
            // Blank lines part an answer from its reasoning, and some formats put them before a call.
            let gap = format.map_or(0, |format| format.tags().gap.len());
            let gap = if tokenizer.reasoning_tokens().is_some() { 2 } else { gap };
            trie.compile(lark.finish(gap, &starts))
        };

        let mut tools = if format.is_some() { tools(demands, required, &mut budget)? } else { Vec::new() };
        let whole = compile(&tools, answer.as_ref(), &mut Budget::default());
        if tools.is_empty() || whole.is_ok() {
            return whole.map_err(Error::Answer);
        }

        // Each part is tried alone, to name the one at fault or to let it take any object.
        let mut budget = Budget::default();
        if answer.is_some() {
            compile(&[], answer.as_ref(), &mut budget).map_err(Error::Answer)?;
        }
        let mut failures = 0;
        for tool in &mut tools {
            match compile(std::slice::from_ref(tool), None, &mut budget) {
                Err(reason) if tool.strict || tool.schema.is_none() => return Err(blame(tool.name, reason)),
                Err(_) => (tool.schema, failures) = (None, failures + 1),
                Ok(_) => {}
            }
            if failures == MAX_FAILURES {
                break;
            }
        }
        compile(&tools, answer.as_ref(), &mut Budget::default()).or_else(|_| {
            tools.iter_mut().filter(|tool| !tool.strict).for_each(|tool| tool.schema = None);
            compile(&tools, answer.as_ref(), &mut Budget::default()).map_err(Error::Tools)
        })
    }
}

/// A schema may use up all the work that a grammar is allowed before it fails, so few get the chance.
const MAX_FAILURES: usize = 8;
const MAX_TOOLS: usize = 1024;

/// Unless a call is required, a tool that is not strict keeps the freedom that it has without a guide.
fn tools<'a>(demands: Demands<'a>, required: bool, budget: &mut Budget) -> Result<Vec<Tool<'a>>, Error> {
    let name = |tool: &'a Value| tool["function"]["name"].as_str().unwrap_or_default();
    let offered = |tool: &&'a Value| !matches!(demands.calls, Calls::Named(only) if only != name(tool));
    let mut offered: Vec<_> = demands.tools.iter().filter(offered).collect();
    if !(1..=MAX_TOOLS).contains(&offered.len()) {
        return Err(Error::Tools(format!("there must be from 1 to {MAX_TOOLS} to choose from")));
    }
    // The strict ones have the first claim on the budget.
    offered.sort_by_key(|tool| !is_strict(tool));
    let no_parameters = json!({"properties": {}});
    let prepare = |tool: &'a Value| {
        let (name, strict) = (name(tool), is_strict(tool));
        let parameters = Some(&tool["function"]["parameters"]).filter(|schema| !schema.is_null());
        let schema =
            (strict || required).then(|| Schema::of_arguments(parameters.unwrap_or(&no_parameters), budget));
        match schema {
            Some(Err(reason)) if strict => Err(blame(name, reason)),
            schema => Ok(Tool { name, strict, schema: schema.and_then(Result::ok) }),
        }
    };
    offered.into_iter().map(prepare).collect()
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

fn blame(name: &str, reason: String) -> Error {
    Error::Tool { name: brief(name).into(), reason }
}

/// As much of a client's text as an error quotes.
fn brief(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}
