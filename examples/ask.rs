//! Plans a model, loads it, and streams its answer to a question:
//! `cargo run --release --example ask -- MODEL QUESTION`.

use std::io::{self, Write};
use std::ops::ControlFlow;

use forebay::{Generation, Message, Model, Options, Piece};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [model, question] = &arguments[..] else { return Err("give a model and a question".into()) };
    ask(model, question, &mut io::stdout())
}

pub(crate) fn ask(model: &str, question: &str, out: &mut impl Write) -> Outcome {
    // A model that cannot fit is refused here, before it is downloaded.
    let options = Options::default();
    writeln!(out, "{}\n", Model::preview(model, &options)?)?;

    let mut session = Model::open(model)?.load(&options)?;
    let mut generation = Generation::default();
    (generation.temperature, generation.max_tokens) = (Some(0.0), Some(100));

    let reply = session.chat(&[Message::user(question)], &generation, |piece| match piece {
        Piece::Text(text) if write!(out, "{text}").and_then(|()| out.flush()).is_err() => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    })?;
    Ok(writeln!(out, "\n\n{} tokens in {:.1?}", reply.reply_tokens, reply.decode_time)?)
}
