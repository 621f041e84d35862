//! Walks through a reply's symbols, holding back those that may yet be part of a tag.

use std::mem::take;

use super::json::{Arguments, CallObject, Progress};
use super::output::Output;
use super::schema::Types;
use super::symbols::{Cursor, NEWLINE, Symbol, Tag, Undecided};
use super::syntax::{END_OF_REASONING, Parameters, Syntax};
use super::value::{ValueWriter, escape};

#[derive(Clone, Default)]
pub(super) struct Reader {
    held: Vec<Symbol>,
    state: State,
}

#[derive(Clone, Default)]
enum State {
    /// Reasoning or text.
    #[default]
    Prose,
    AfterCall,
    Object(CallObject),
    Arguments(Arguments),
    Tagged(Tagged),
}

/// A call whose arguments have tags of their own.
#[derive(Clone, Default)]
struct Tagged {
    name: String,
    has_arguments: bool,
    value: Option<ValueWriter>,
    /// Text between the arguments. It is sent after the call.
    stray: String,
}

impl Reader {
    pub fn read(&mut self, symbols: impl Iterator<Item = Symbol>, syntax: &Syntax, output: &mut Output) {
        self.held.extend(symbols);
        self.advance(false, syntax, output);
    }

    pub fn end(&mut self, cut: bool, syntax: &Syntax, output: &mut Output) {
        // What is held is the start of a tag. In prose, it takes a whole one to show that.
        let is_tag = |symbol: &Symbol| matches!(symbol, Symbol::Marker(_) | Symbol::Char('>'));
        if cut && (!matches!(self.state, State::Prose) || self.held.iter().any(is_tag)) {
            self.held.clear();
        }
        self.advance(true, syntax, output);
        match take(&mut self.state) {
            State::Object(object) => object.end(cut, output),
            State::Tagged(call) => call.end(cut, output),
            _ => {}
        }
    }

    fn advance(&mut self, ended: bool, syntax: &Syntax, output: &mut Output) {
        let mut done = 0;
        while done < self.held.len() && output.stopped().is_none() {
            match self.state.step(&self.held[done..], ended, syntax, output) {
                Ok(read) => done += read,
                Err(Undecided) => break,
            }
        }
        self.held.drain(..done);
    }
}

impl State {
    /// Reads some of the symbols and says how many, or moves to another state.
    fn step(
        &mut self,
        symbols: &[Symbol],
        ended: bool,
        syntax: &Syntax,
        output: &mut Output,
    ) -> Result<usize, Undecided> {
        let (symbol, mut cursor) = (symbols[0], Cursor::new(symbols, ended));
        match self {
            Self::Prose => {
                let mut ahead = cursor;
                ahead.skip_newlines(usize::from(output.reasoning && output.padded))?;
                if (output.reasoning || output.interrupted) && ahead.eat_symbol(END_OF_REASONING)? {
                    output.close_reasoning();
                    return Ok(ahead.at);
                }
                // In any format, a blank line is no answer if only calls follow it.
                let is_blank = !output.reasoning && !output.answered && !syntax.heads.is_empty();
                cursor.skip_newlines(if is_blank { 2 } else { syntax.gap })?;
                if let Some(read) = self.open_call(cursor, &syntax.heads, symbols, syntax, output)? {
                    return Ok(read);
                }
                output.prose(&text(&[symbol]));
                Ok(1)
            }
            Self::AfterCall => {
                cursor.skip_space()?;
                if cursor.peek()?.is_none() || cursor.eat_any(&syntax.tails)?.is_some() {
                    return Ok(cursor.at);
                }
                if output.interrupted && cursor.eat_symbol(END_OF_REASONING)? {
                    output.close_reasoning();
                    return Ok(cursor.at);
                }
                for heads in [&syntax.heads, &syntax.further_heads] {
                    if let Some(read) = self.open_call(cursor, heads, symbols, syntax, output)? {
                        return Ok(read);
                    }
                }
                *self = Self::Prose;
                Ok(0)
            }
            Self::Object(object) => {
                let progress = match symbol {
                    END_OF_REASONING if output.reasoning => Progress::Refused,
                    _ => object.push(symbol, output),
                };
                if progress != Progress::Continues {
                    let calls = output.calls - usize::from(object.is_call());
                    take(object).end(false, output);
                    *self = if output.calls > calls { Self::AfterCall } else { Self::Prose };
                }
                Ok(usize::from(progress != Progress::Refused))
            }
            Self::Arguments(arguments) => {
                let progress = arguments.push(symbol, output);
                if progress != Progress::Continues {
                    *self = Self::AfterCall;
                }
                Ok(usize::from(progress != Progress::Refused))
            }
            Self::Tagged(call) => {
                let tags = syntax.parameters.as_ref().expect("only such a format opens such a call");
                if call.value.is_some() {
                    return call.read_value(symbol, cursor, tags, output);
                }
                if cursor.eat_any(&tags.end)?.is_some() {
                    take(call).end(false, output);
                    *self = Self::AfterCall;
                    return Ok(cursor.at);
                }
                call.read_key(symbol, cursor, tags, syntax, output)
            }
        }
    }

    /// Enters the call that starts at the cursor, if one does, and says how many symbols that took.
    fn open_call(
        &mut self,
        mut cursor: Cursor,
        heads: &[Tag],
        symbols: &[Symbol],
        syntax: &Syntax,
        output: &mut Output,
    ) -> Result<Option<usize>, Undecided> {
        if cursor.eat_any(heads)?.is_none() {
            return Ok(None);
        }
        if syntax.after_name.is_empty() {
            *self = Self::Object(CallObject::new(text(&symbols[..cursor.at])));
            return Ok(Some(cursor.at));
        }
        let name = cursor.until(&syntax.after_name)?.map(|found| found.0.trim().to_owned());
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        output.call(name.clone());
        if syntax.parameters.is_some() {
            output.arguments("{");
            *self = Self::Tagged(Tagged { name, ..Tagged::default() });
            return Ok(Some(cursor.at));
        }
        *self = Self::Arguments(Arguments::default());
        // The brace that ended the name is the arguments' own.
        Ok(Some(cursor.at - 1))
    }
}

impl Tagged {
    fn read_key(
        &mut self,
        symbol: Symbol,
        mut cursor: Cursor,
        tags: &Parameters,
        syntax: &Syntax,
        output: &mut Output,
    ) -> Result<usize, Undecided> {
        let key = if cursor.eat(&tags.before_key)? { cursor.until(&tags.after_key)? } else { None };
        let Some((key, stated)) = key else {
            if !symbol.is_space() || !self.stray.is_empty() {
                symbol.write(&mut self.stray);
            }
            return Ok(1);
        };
        cursor.skip_newlines(usize::from(tags.loose))?;
        let comma = if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "" };
        output.arguments(&format!("{comma}\"{}\": ", escape(&key)));
        let types =
            syntax.schemas.get(&self.name).map_or(Types::ANY, |schema| Types::of_argument(schema, &key));
        self.value = Some(match stated {
            1 if types.meets(Types::STRING) => ValueWriter::new(Types::STRING),
            2 => ValueWriter::json(),
            _ => ValueWriter::new(types),
        });
        Ok(cursor.at)
    }

    fn read_value(
        &mut self,
        symbol: Symbol,
        mut cursor: Cursor,
        tags: &Parameters,
        output: &mut Output,
    ) -> Result<usize, Undecided> {
        if tags.loose {
            cursor.eat_symbol(NEWLINE)?;
        }
        let ends = match cursor.eat(&tags.after_value)? {
            // A value may quote the closing tag, but hardly with the next tag after it.
            true if tags.loose => {
                let mut ahead = cursor;
                ahead.skip_space()?;
                ahead.peek()?.is_none() || ahead.eat(&tags.before_key)? || ahead.eat_any(&tags.end)?.is_some()
            }
            true => true,
            false => { cursor }.eat_any(&tags.unclosed)?.is_some(),
        };
        if let Some(value) = self.value.take_if(|_| ends) {
            value.end(output);
            return Ok(cursor.at);
        }
        self.value.iter_mut().for_each(|value| value.push(&text(&[symbol]), output));
        Ok(1)
    }

    fn end(self, cut: bool, output: &mut Output) {
        match self.value {
            Some(mut value) => value.cut(output),
            None if cut => {}
            None => {
                output.arguments("}");
                output.whole_calls += 1;
            }
        }
        output.prose(self.stray.trim_end());
    }
}

fn text(symbols: &[Symbol]) -> String {
    let mut text = String::new();
    symbols.iter().for_each(|symbol| symbol.write(&mut text));
    text
}
