//! A reply as characters and marker tokens, and the matching of tags in it.

/// How far a tag may reach, with its name and whitespace. It bounds the work at each symbol.
const LOOKAHEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symbol {
    Char(char),
    /// A real token. The same text in other tokens is characters.
    Marker(&'static str),
}

pub(super) const NEWLINE: Symbol = Symbol::Char('\n');

impl Symbol {
    pub fn write(self, out: &mut String) {
        match self {
            Self::Char(letter) => out.push(letter),
            Self::Marker(text) => out.push_str(text),
        }
    }

    pub fn is_space(self) -> bool {
        matches!(self, Self::Char(' ' | '\t' | '\r' | '\n'))
    }
}

/// A newline in a tag stands for any whitespace, or none.
pub(super) type Tag = Vec<Symbol>;

/// Only more symbols can tell.
pub(super) struct Undecided;

/// A place in the symbols that have not been sorted yet.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    symbols: &'a [Symbol],
    pub at: usize,
    /// Whether no more symbols will come into view.
    closed: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(symbols: &'a [Symbol], ended: bool) -> Self {
        let symbols = &symbols[..symbols.len().min(LOOKAHEAD)];
        Self { symbols, at: 0, closed: ended || symbols.len() == LOOKAHEAD }
    }

    pub fn peek(&self) -> Result<Option<Symbol>, Undecided> {
        match self.symbols.get(self.at) {
            None if !self.closed => Err(Undecided),
            symbol => Ok(symbol.copied()),
        }
    }

    pub fn eat_symbol(&mut self, symbol: Symbol) -> Result<bool, Undecided> {
        let found = self.peek()? == Some(symbol);
        self.at += usize::from(found);
        Ok(found)
    }

    pub fn skip_space(&mut self) -> Result<(), Undecided> {
        while self.peek()?.is_some_and(Symbol::is_space) {
            self.at += 1;
        }
        Ok(())
    }

    pub fn skip_newlines(&mut self, most: usize) -> Result<(), Undecided> {
        (0..most).try_for_each(|_| self.eat_symbol(NEWLINE).map(drop))
    }

    /// Passes the tag if it comes next.
    pub fn eat(&mut self, tag: &[Symbol]) -> Result<bool, Undecided> {
        let mut ahead = *self;
        for &symbol in tag {
            if symbol == NEWLINE {
                ahead.skip_space()?;
            } else if !ahead.eat_symbol(symbol)? {
                return Ok(false);
            }
        }
        *self = ahead;
        Ok(true)
    }

    /// Passes the first of the tags that comes next, and gives its index.
    pub fn eat_any(&mut self, tags: &[Tag]) -> Result<Option<usize>, Undecided> {
        for (index, tag) in tags.iter().enumerate() {
            if self.eat(tag)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// Reads on past one of the tags, in this line or at the start of the next.
    /// Gives the text before it and its index.
    pub fn until(&mut self, tags: &[Tag]) -> Result<Option<(String, usize)>, Undecided> {
        let mut text = String::new();
        loop {
            if let Some(index) = self.eat_any(tags)? {
                return Ok(Some((text, index)));
            }
            match self.peek()? {
                Some(Symbol::Char(letter)) if letter != '\n' => text.push(letter),
                _ => {
                    self.skip_space()?;
                    return Ok(self.eat_any(tags)?.map(|index| (text, index)));
                }
            }
            self.at += 1;
        }
    }
}
