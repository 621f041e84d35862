//! Whatever tokens a model takes under the mask, its reply keeps to the demands.

use forebay_grammar::{Calls, Demands, Guide};
use serde_json::{Value, json};

use crate::rig::{Reply, Rig, Start, demands, rigs, tool};
use crate::schemas::usual;
use crate::valid::is_valid;

const MAX_TOKENS: usize = 1500;

/// Mostly takes the long tokens, the markers and the punctuation, where mistakes would be. Now and
/// then it tries to say `bait`.
fn walk(rig: &Rig, mut guide: Guide, bait: &str, rng: &mut fastrand::Rng) -> Option<Vec<u32>> {
    let (tokenizer, mut tokens, mut saying) = (&rig.tokenizer, Vec::new(), Vec::new());
    while tokens.len() < MAX_TOKENS {
        let allowed = rig.allowed(&mut guide);
        if saying.is_empty() && rng.u8(..12) == 0 {
            let closers =
                ["</think>", "\"}", rig.format.tags().parameters.map_or("}", |tags| tags.after_value)];
            saying = rig.spell(if rng.bool() { bait } else { rng.choice(closers).unwrap() }, rng.bool());
            saying.reverse();
        }
        let telling = |&&id: &&u32| id >= 256 || b"\"<>{}[],\n".contains(&tokenizer.bytes(id)[0]);
        let telling: Vec<_> = allowed.iter().filter(telling).copied().collect();
        let token = match saying.pop().filter(|token| allowed.contains(token)) {
            Some(token) => token,
            None => {
                saying.clear();
                let among = if telling.is_empty() || rng.u8(..4) == 0 { &allowed } else { &telling };
                *rng.choice(among).unwrap()
            }
        };
        if tokenizer.stop_ids().contains(&token) {
            return Some(tokens);
        }
        guide.push(tokenizer, token).unwrap();
        tokens.push(token);
    }
    None
}

/// Checks what holds for every reply, and gives the replies.
fn replies(rig: &Rig, demands: Demands, walks: usize) -> Vec<Reply> {
    let mut rng = fastrand::Rng::with_seed(rig.format as u64);
    let bait = rig.write(&[("f0", json!({"wrong": 1}))]);
    let starts = [Start::Answer, Start::Reasoning, Start::Undecided];
    let guides = starts.map(|start| (start, rig.guide(start, demands).unwrap().unwrap()));
    let mut replies = Vec::new();
    for (start, guide) in guides.iter().cycle().take(walks) {
        let Some(tokens) = walk(rig, guide.clone(), &bait, &mut rng) else { continue };
        let reply = rig.parse(*start, demands.tools, &tokens);
        let context =
            format!("{:?}, {start:?}: {:?} gave {reply:?}", rig.format, rig.tokenizer.decode(&tokens));
        for (name, arguments) in &reply.calls {
            let tool = demands.tools.iter().find(|tool| tool["function"]["name"] == **name).expect(&context);
            let schema = &tool["function"]["parameters"];
            match serde_json::from_str::<Value>(arguments) {
                Ok(value) if tool["function"]["strict"] == false => assert!(value.is_object(), "{context}"),
                Ok(value) => assert!(value.is_object() && is_valid(schema, schema, &value), "{context}"),
                Err(error) => assert!(error.to_string().starts_with("number out of range"), "{context}"),
            }
        }
        match demands.answer {
            Some(schema) if reply.calls.is_empty() => {
                assert!(
                    is_valid(schema, schema, &serde_json::from_str(&reply.text).expect(&context)),
                    "{context}"
                );
            }
            _ if matches!(demands.calls, Calls::Required | Calls::Named(_)) || demands.answer.is_some() => {
                assert!(!reply.calls.is_empty() && reply.text.trim().is_empty(), "{context}");
            }
            _ => {}
        }
        assert!(demands.parallel || reply.calls.len() <= 1, "{context}");
        assert!(demands.calls != Calls::None || reply.calls.is_empty(), "{context}");
        replies.push(reply);
    }
    assert!(replies.len() >= walks * 3 / 4, "{:?}: only {} replies ended", rig.format, replies.len());
    replies
}

fn strict_tools() -> Vec<Value> {
    usual().into_iter().enumerate().map(|(index, schema)| tool(&format!("f{index}"), true, schema)).collect()
}

fn called(replies: &[Reply]) -> Vec<&str> {
    let mut names: Vec<_> =
        replies.iter().flat_map(|reply| &reply.calls).map(|call| call.0.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    names
}

#[test]
fn required_calls_fit_their_schemas() {
    let tools = strict_tools();
    let replies: Vec<_> =
        rigs().flat_map(|rig| replies(&rig, demands(&tools, Calls::Required), 15)).collect();
    assert!(called(&replies).len() == tools.len() && replies.iter().any(|reply| reply.calls.len() > 1));
}

#[test]
fn a_named_tool_is_called_once() {
    let tools = strict_tools();
    for rig in rigs() {
        let replies = replies(&rig, demands(&tools, Calls::Named("f3")), 4);
        assert!(called(&replies) == ["f3"] && replies.iter().all(|reply| reply.calls.len() == 1));
    }
}

#[test]
fn a_call_in_free_text_is_held_to_its_schema() {
    let tools = [strict_tools().swap_remove(0), tool("loose", false, json!({"not": {}}))];
    for rig in rigs() {
        let replies = replies(&rig, Demands { parallel: false, ..demands(&tools, Calls::Auto) }, 18);
        assert!(replies.iter().any(|reply| reply.calls.is_empty()));
        assert!(replies.iter().any(|reply| !reply.calls.is_empty() && !reply.text.is_empty()));
    }
}

#[test]
fn no_call_comes_out_when_none_may() {
    let tools = strict_tools();
    for rig in rigs() {
        replies(&rig, demands(&tools, Calls::None), 30);
    }
}

#[test]
fn a_reply_is_a_call_or_the_format() {
    let (tools, answer) =
        (&strict_tools()[4..], json!({"type": ["string", "array"], "items": {"type": "string"}}));
    for rig in rigs() {
        let both = replies(&rig, Demands { answer: Some(&answer), ..demands(tools, Calls::Auto) }, 15);
        assert!(!called(&both).is_empty() && both.iter().any(|reply| reply.calls.is_empty()));
    }
}

#[test]
fn an_answer_fits_its_schema() {
    let rig = rigs().next().unwrap();
    for schema in usual().into_iter().chain([json!({"type": "integer", "minimum": 3, "maximum": 99})]) {
        replies(&rig, Demands { answer: Some(&schema), ..demands(&[], Calls::Auto) }, 12);
    }
}

#[test]
fn unquoted_strings_keep_their_formats() {
    let rig = Rig::new(forebay_text::CallFormat::QwenXml, true);
    for format in ["date", "ipv4", "ipv6", "uuid"] {
        let schema = json!({"properties": {"a": {"type": "string", "format": format}}, "required": ["a"]});
        replies(&rig, demands(&[tool("f", true, schema)], Calls::Named("f")), 12);
    }
}
