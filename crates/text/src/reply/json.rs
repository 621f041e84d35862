//! Calls that are written in JSON. Their arguments go out as the model spelled them.

use super::output::Output;
use super::symbols::Symbol;
use super::value::{escape, is_json};

/// Follows JSON's strings and brackets.
#[derive(Clone, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Whether the symbol starts a tag, which no JSON does: the model has left its call unfinished.
    fn is_left_by(&self, symbol: Symbol) -> bool {
        !self.in_string && matches!(symbol, Symbol::Marker(_) | Symbol::Char('<' | '`'))
    }

    /// Takes a symbol and writes it, with the escape that a bare newline or tab in a string lacks.
    fn push(&mut self, symbol: Symbol, out: &mut String) {
        let escaped = std::mem::take(&mut self.escaped);
        match symbol {
            _ if escaped => {}
            Symbol::Char('"') => self.in_string = !self.in_string,
            Symbol::Char('\\') if self.in_string => self.escaped = true,
            Symbol::Char(letter @ ..' ') if self.in_string => {
                return out.push_str(&escape(&letter.to_string()));
            }
            _ if self.in_string => {}
            Symbol::Char('{' | '[') => self.depth += 1,
            Symbol::Char('}' | ']') => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        symbol.write(out);
    }
}

/// What a symbol did to a call.
#[derive(PartialEq)]
pub(super) enum Progress {
    Continues,
    Ends,
    /// The call ended before it.
    Refused,
}

/// An object of arguments, from its opening brace.
#[derive(Clone, Default)]
pub(super) struct Arguments {
    nesting: Nesting,
    text: String,
}

impl Arguments {
    pub fn push(&mut self, symbol: Symbol, output: &mut Output) -> Progress {
        if self.nesting.is_left_by(symbol) {
            return Progress::Refused;
        }
        let sent = self.text.len();
        self.nesting.push(symbol, &mut self.text);
        output.arguments(&self.text[sent..]);
        if self.nesting.depth > 0 {
            return Progress::Continues;
        }
        output.whole_calls += usize::from(is_json(&self.text));
        Progress::Ends
    }
}

/// An object that holds a name and arguments, in either order, after its opening brace.
#[derive(Clone, Default)]
pub(super) struct CallObject {
    /// All that was read, until a name proves it a call.
    unproven: Option<String>,
    /// Within the current key or value.
    nesting: Nesting,
    text: String,
    /// The key, once its value is being read.
    key: Option<String>,
    /// Arguments that came before the name, or were not an object.
    held: Option<String>,
    streaming: Option<Arguments>,
    streamed: bool,
}

impl CallObject {
    pub fn new(head: String) -> Self {
        Self { unproven: Some(head), ..Self::default() }
    }

    pub fn is_call(&self) -> bool {
        self.unproven.is_none()
    }

    pub fn push(&mut self, symbol: Symbol, output: &mut Output) -> Progress {
        let at_arguments = matches!(self.key.as_deref(), Some("arguments" | "parameters"));
        if at_arguments
            && self.is_call()
            && !self.streamed
            && self.text.is_empty()
            && symbol == Symbol::Char('{')
        {
            (self.streaming, self.streamed) = (Some(Arguments::default()), true);
        }
        if let Some(arguments) = &mut self.streaming {
            match arguments.push(symbol, output) {
                Progress::Refused => return Progress::Refused,
                Progress::Ends => (self.streaming, self.key) = (None, None),
                Progress::Continues => {}
            }
            return Progress::Continues;
        }

        let outside = self.nesting.depth == 0 && !self.nesting.in_string;
        let fits = match symbol {
            _ if self.nesting.is_left_by(symbol) => false,
            Symbol::Char(']') => !outside,
            Symbol::Char('"' | ':' | ',' | '}') => true,
            _ => !outside || self.key.is_some() || symbol.is_space(),
        };
        if !fits {
            return Progress::Refused;
        }
        self.unproven.iter_mut().for_each(|read| symbol.write(read));
        match symbol {
            Symbol::Char(':') if outside && self.key.is_none() => {
                self.key = Some(serde_json::from_str(&std::mem::take(&mut self.text)).unwrap_or_default());
            }
            Symbol::Char(',' | '}') if outside => self.end_member(output),
            _ if outside && symbol.is_space() => {}
            _ => self.nesting.push(symbol, &mut self.text),
        }
        if outside && symbol == Symbol::Char('}') { Progress::Ends } else { Progress::Continues }
    }

    fn end_member(&mut self, output: &mut Output) {
        let text = std::mem::take(&mut self.text);
        match self.key.take().as_deref() {
            Some("name") if !self.is_call() => {
                if let Some(name) = serde_json::from_str::<String>(&text).ok().filter(|name| !name.is_empty())
                {
                    self.unproven = None;
                    output.call(name);
                }
            }
            Some("arguments" | "parameters") if text != "null" => {
                self.held = Some(serde_json::from_str::<String>(&text).unwrap_or(text));
            }
            _ => {}
        }
    }

    /// If the reply was `cut` here, more might have followed.
    pub fn end(mut self, cut: bool, output: &mut Output) {
        if !cut {
            self.end_member(output);
        }
        match (self.unproven, self.held) {
            (Some(_), _) if cut => {}
            (Some(read), _) => output.prose(&read),
            _ if self.streamed => {}
            (None, None) if cut => {}
            (None, held) => {
                let text = held.as_deref().map(str::trim_ascii).filter(|it| !it.is_empty()).unwrap_or("{}");
                output.arguments(text);
                output.whole_calls += usize::from(text.starts_with('{') && is_json(text));
            }
        }
    }
}
