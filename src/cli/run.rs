//! `forebay run`: one reply, or a chat.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use rustyline::error::ReadlineError;

use super::{Failure, Preload, Progress, Stats, args, console, interrupt, load, open, read_text};
use crate::session::{Request, Text};
use crate::{End, Error, Generation, Message, Piece, Reply, Session};

pub fn run(arguments: &args::Run) -> Result<(), Failure> {
    let args::Run { max_tokens, temperature, top_k, top_p, min_p, seed, think, no_think, .. } = *arguments;
    let thinking = (think || no_think).then_some(think);
    let generation = Generation { max_tokens, temperature, top_k, top_p, min_p, seed, thinking };
    let limit = arguments.common.options().longest_prompt();
    let prompt = match (&arguments.prompt, &arguments.prompt_file) {
        (Some(prompt), _) => Some(prompt.clone()),
        (None, Some(path)) => Some(read_text(File::open(path), path, limit)?),
        (None, None) if io::stdin().is_terminal() && arguments.raw => {
            return Err(Failure::Input("--raw continues a text, and cannot chat; give a prompt".into()));
        }
        (None, None) if io::stdin().is_terminal() => None,
        (None, None) => Some(read_text(Ok(io::stdin()), "the piped prompt".as_ref(), limit)?),
    };
    if prompt.as_ref().is_some_and(String::is_empty) {
        return Err(Failure::Input(
            "the prompt is empty; give one as an argument, or with --prompt-file".into(),
        ));
    }

    // Whatever can be refused is refused before the weights are read.
    let (stats, model) = (Stats::open(&arguments.common)?, open(&arguments.common)?);
    let (plan, text) = (model.plan(&arguments.common.options())?, Text::load(&model.checkpoint)?);
    drop(model);
    let history = arguments.system.iter().map(Message::system).collect();
    let mut talk = Talk { history, raw: arguments.raw, generation };
    let first = talk.request(&text, prompt.as_deref().unwrap_or("."))?;
    plan.admit(&first.ids)?;

    let mut session = Session::new(load(plan, Preload::None)?, text);
    let result = match prompt {
        Some(_) => talk.answer(&mut session, first.last()).and_then(|reply| match reply.end {
            End::Stopped => Err(Failure::Interrupted),
            _ => Ok(()),
        }),
        None => talk.chat(&mut session),
    };
    stats.conclude(&session.engine, result)
}

struct Talk {
    history: Vec<Message>,
    raw: bool,
    generation: Generation,
}

impl Talk {
    fn request(&self, text: &Text, prompt: &str) -> Result<Request, Error> {
        match self.raw {
            true => text.raw(prompt, &self.generation),
            false => text
                .chat(&[&self.history[..], &[Message::user(prompt)]].concat(), &self.generation)
                .map_err(advise),
        }
    }

    fn chat(&mut self, session: &mut Session) -> Result<(), Failure> {
        let terminal = |cause| Failure::Input(format!("cannot read from the terminal: {cause}"));
        let config =
            rustyline::Config::builder().auto_add_history(true).behavior(rustyline::Behavior::PreferTerm);
        let mut editor = rustyline::DefaultEditor::with_config(config.build()).map_err(terminal)?;
        console::say("Ctrl-C stops a reply, and Ctrl-D ends the chat.");
        loop {
            let line = match editor.readline("> ") {
                Ok(line) if !line.trim().is_empty() => line,
                Ok(_) | Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(cause) => return Err(terminal(cause)),
            };
            interrupt::clear();
            let request = self.request(&session.text, &line).map_err(Failure::from);
            match request.and_then(|request| self.answer(session, request)) {
                Ok(reply) if reply.reply_tokens == 0 => {}
                Ok(reply) => self.history.extend([Message::user(line), reply.into()]),
                // The chat so far is not lost to a turn that is too long.
                Err(Failure::Library(Error::Request(cause))) => console::say(&format!("error: {cause}")),
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Streams a reply, then the closing line.
    fn answer(&self, session: &mut Session, request: Request) -> Result<Reply, Failure> {
        let (before, read) = (session.engine.counts(), session.engine.bytes_read());
        let (mut printer, mut written) = (Printer::new(), Ok(()));
        let reply = session.reply(request, &mut |piece| {
            written = std::mem::replace(&mut written, Ok(())).and_then(|()| printer.print(piece));
            if written.is_err() { ControlFlow::Break(()) } else { interrupt::check() }
        });
        let written = written.and_then(|()| printer.finish());
        let reply = reply?;
        written.map_err(Failure::Stdout)?;

        let after = session.engine.counts();
        let (hits, misses) = (after.hits - before.hits, after.misses - before.misses);
        let hit_rate = 100.0 * hits as f64 / (hits + misses).max(1) as f64;
        let read = ByteSize(session.engine.bytes_read() - read);
        console::say(&format!(
            "{}; {hit_rate:.1}% expert hits, {read} read{}",
            speeds(&reply),
            ending(reply.end)
        ));
        Ok(reply)
    }
}

/// Names the way round a template that is missing or at fault.
fn advise(error: Error) -> Error {
    let advised = format!("{error}; pass --raw to do without one");
    match &error {
        Error::Model(cause) if cause.is::<Arc<forebay_text::Error>>() => Error::model(advised),
        Error::Request(cause) if matches!(cause.downcast_ref(), Some(forebay_text::Error::Template(_))) => {
            Error::request(advised)
        }
        _ => error,
    }
}

fn speeds(reply: &Reply) -> String {
    let rate = |tokens: usize, time: Duration| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1} tok/s", tokens as f64 / time.as_secs_f64()),
    };
    let Reply { prompt_tokens, reused_tokens, reply_tokens, .. } = *reply;
    let unfinished = reply.end == End::Stopped && reply_tokens == 0;
    let prefill = rate(if unfinished { 0 } else { prompt_tokens - reused_tokens }, reply.prefill_time);
    let kept = if reused_tokens > 0 { format!(" ({reused_tokens} kept)") } else { String::new() };
    // The first token's logits came from the prefill.
    let decode = rate(reply_tokens.saturating_sub(1), reply.decode_time);
    format!("prompt {prompt_tokens} tokens{kept}{prefill}; reply {reply_tokens} tokens{decode}")
}

fn ending(end: End) -> &'static str {
    match end {
        End::Finished => "",
        End::MaxTokens => "; cut off by --max-tokens",
        End::Context => "; cut off by the context",
        End::Stopped => "; stopped",
    }
}

/// Sends the answer to stdout, and progress and reasoning to stderr.
struct Printer {
    progress: Option<Progress>,
    terminal: bool,
    reasoning_open: bool,
    answer_open: bool,
}

impl Printer {
    fn new() -> Self {
        let terminal = io::stdout().is_terminal();
        Self { progress: Some(Progress::default()), terminal, reasoning_open: false, answer_open: false }
    }

    fn print(&mut self, piece: Piece) -> io::Result<()> {
        match piece {
            Piece::Prefill(share) => {
                self.progress.iter_mut().for_each(|it| it.show(share, format_args!("reading the prompt")))
            }
            Piece::Reasoning("") | Piece::Text("") => {}
            Piece::Reasoning(text) => {
                console::write(text);
                self.reasoning_open = true;
            }
            Piece::Text(text) => {
                self.end_stderr();
                self.answer_open = !text.ends_with('\n');
                let mut stdout = io::stdout().lock();
                stdout.write_all(
                    if self.terminal { console::harmless(text) } else { text.into() }.as_bytes(),
                )?;
                stdout.flush()?;
            }
        }
        Ok(())
    }

    fn end_stderr(&mut self) {
        self.progress = None;
        if std::mem::take(&mut self.reasoning_open) {
            console::write("\n");
        }
    }

    fn finish(mut self) -> io::Result<()> {
        self.end_stderr();
        if self.answer_open { writeln!(io::stdout()) } else { Ok(()) }
    }
}
