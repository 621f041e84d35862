//! The public library.

use std::ops::ControlFlow;

use forebay::{End, Error, Generation, Message, Model, Options, Piece, Session};
use forebay_testbed::Case;

use crate::Place;

#[expect(dead_code, reason = "its `main` only passes on the arguments")]
#[path = "../../examples/ask.rs"]
mod example;

fn load(place: &Place) -> Session {
    Model::open(&place.model).unwrap().load(&Options::default()).unwrap()
}

fn generation(thinking: bool) -> Generation {
    let mut generation = Generation::default();
    (generation.seed, generation.max_tokens, generation.thinking) = (Some(9), Some(15), Some(thinking));
    generation
}

#[test]
fn a_chat_keeps_its_state_and_answers_as_a_new_session_does() {
    for (case, thinking) in
        [(Case::Granite, false), (Case::DeepseekV4, false), (Case::DeepseekV4, true), (Case::Qwen4Exp, true)]
    {
        let (place, generation) = (Place::new(case), generation(thinking));
        let (mut session, mut messages, mut previous) = (load(&place), vec![Message::system("Be brief.")], 0);
        for question in ["Why is the sea salty?", "And lakes?", "Are you sure?"] {
            messages.push(Message::user(question.repeat(6)));
            let mut streamed = (String::new(), String::new());
            let listener = |piece: Piece| {
                match piece {
                    Piece::Reasoning(text) => streamed.0 += text,
                    Piece::Text(text) => streamed.1 += text,
                    _ => {}
                }
                ControlFlow::Continue(())
            };
            let reply = session.chat(&messages, &generation, listener).unwrap();
            let cold = load(&place).chat(&messages, &generation, |_| ControlFlow::Continue(())).unwrap();
            assert_eq!((&reply.reasoning, &reply.text), (&cold.reasoning, &cold.text), "{case:?}");
            assert_eq!(streamed, (cold.reasoning, cold.text));
            assert!(
                reply.reused_tokens + 4 >= previous,
                "{case:?} kept {} of {previous}",
                reply.reused_tokens
            );
            previous = reply.prompt_tokens;
            messages.push(reply.into());
        }
    }
}

#[test]
fn a_listener_stops_a_prefill_or_a_reply_and_the_session_goes_on() {
    let place = Place::new(Case::DeepseekV4);
    let (mut session, generation) = (load(&place), generation(false));
    let want = session.complete("Once upon a time", &generation, |_| ControlFlow::Continue(())).unwrap();
    for in_prefill in [true, false] {
        let stop = |piece: Piece| match matches!(piece, Piece::Prefill(_)) == in_prefill {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        let stopped = session.complete("Once upon a time", &generation, stop).unwrap();
        assert_eq!((stopped.end, stopped.reply_tokens), (End::Stopped, usize::from(!in_prefill)));
        assert_eq!(
            session.complete("Once upon a time", &generation, |_| ControlFlow::Continue(())).unwrap().text,
            want.text
        );
    }
}

#[test]
fn the_example_prints_the_plan_and_then_the_commands_answer() {
    let (place, mut out) = (Place::new(Case::Granite), Vec::new());
    example::ask(place.model.to_str().unwrap(), "Why?", &mut out).unwrap();
    let (out, answer) =
        (String::from_utf8(out).unwrap(), place.succeed("run Why? --temperature 0 --max-tokens 100"));
    assert!(answer.stdout.len() > 10 && out.starts_with("granitemoe, "), "{out}");
    assert!(out.contains(&format!("\n\n{}\n", answer.stdout)), "{out}");
}

#[test]
fn a_preview_refuses_a_local_model_that_would_not_open() {
    let place = Place::new(Case::Granite);
    std::fs::remove_file(place.model.join("model.safetensors")).unwrap();
    assert!(matches!(Model::preview(&place.model, &Options::default()), Err(Error::Model(_))));
}

#[test]
fn a_refusal_is_typed_and_itemised() {
    let place = Place::new(Case::GraniteGguf);
    let mut options = Options::default();
    options.ram = Some(1 << 20);
    let Err(Error::DoesNotFit(refusal)) = Model::open(&place.model).unwrap().load(&options) else {
        panic!("it fits")
    };
    assert!(refusal.items.iter().any(|item| item.format == Some("Q6_K") && item.tensors > 0));
    options.ram = Some(refusal.needed as u64);
    assert_eq!(Model::open(&place.model).unwrap().plan(&options).unwrap().context(), 256);
}
