//! Collects the parts, and ends the text at a stop string.

use super::Part;
use super::stops::Stops;

#[derive(Clone)]
pub(super) struct Output {
    pub parts: Vec<Part>,
    pub reasoning: bool,
    /// Whether the format sets reasoning apart with newlines.
    pub padded: bool,
    /// Whether a call ended the reasoning, whose closing token may then still come.
    pub interrupted: bool,
    /// Whether the answer has any text yet.
    pub answered: bool,
    /// How many of the next newlines are such padding.
    padding: usize,
    stops: Stops,
    pub calls: usize,
    pub whole_calls: usize,
}

impl Output {
    pub fn new(stop: &[String], padded: bool) -> Self {
        Self {
            parts: Vec::new(),
            reasoning: false,
            padded,
            interrupted: false,
            answered: false,
            padding: 0,
            stops: Stops::new(stop),
            calls: 0,
            whole_calls: 0,
        }
    }

    pub fn stopped(&self) -> Option<&str> {
        self.stops.matched()
    }

    pub fn open_reasoning(&mut self) {
        (self.reasoning, self.padding) = (true, usize::from(self.padded));
    }

    pub fn close_reasoning(&mut self) {
        (self.reasoning, self.interrupted) = (false, false);
        self.padding = if self.padded { usize::MAX } else { 0 };
    }

    /// Reasoning or text, whichever the model is writing.
    pub fn prose(&mut self, mut text: &str) {
        while self.padding > 0 && text.starts_with('\n') {
            (text, self.padding) = (&text[1..], self.padding - 1);
        }
        if !text.is_empty() {
            self.padding = 0;
        }
        if self.reasoning {
            self.add(Part::Reasoning, text);
        } else {
            self.answered |= !text.is_empty();
            let certain = self.stops.push(text);
            self.add(Part::Text, &certain);
        }
    }

    /// Sends the text that might have become a stop string.
    pub fn release(&mut self) {
        let held = self.stops.release();
        self.add(Part::Text, &held);
    }

    pub fn call(&mut self, name: String) {
        self.release();
        self.interrupted |= std::mem::take(&mut self.reasoning);
        self.parts.push(Part::Call(name));
        self.calls += 1;
    }

    pub fn arguments(&mut self, text: &str) {
        self.add(Part::Arguments, text);
    }

    fn add(&mut self, kind: fn(String) -> Part, text: &str) {
        match (self.parts.last_mut(), kind(String::new())) {
            _ if text.is_empty() => {}
            (Some(Part::Reasoning(last)), Part::Reasoning(_))
            | (Some(Part::Text(last)), Part::Text(_))
            | (Some(Part::Arguments(last)), Part::Arguments(_)) => last.push_str(text),
            _ => self.parts.push(kind(text.into())),
        }
    }
}
