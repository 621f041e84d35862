//! An agent's conversation computes little twice, and gets the replies of a cold server.

use forebay_checkpoint::Checkpoint;
use forebay_prefix::common_len;
use forebay_testbed::Case;
use forebay_text::{ChatFormat, ChatOptions, Message, Role, Tokenizer, ToolCall};
use serde_json::{Value, json};

use super::{CHAT, Server, cached, outcome, tools, words};
use crate::Place;

fn request(messages: &[Message], tools: Value) -> Value {
    let call = |call: &ToolCall| json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": call.arguments } });
    let message = |message: &Message| {
        json!({
            "role": message.role,
            "content": message.content,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id,
            "tool_calls": Vec::from_iter(message.tool_calls.iter().map(call)),
        })
    };
    json!({
        "messages": Vec::from_iter(messages.iter().map(message)),
        "tools": tools,
        "chat_template_kwargs": { "enable_thinking": true },
        "seed": 1,
        "max_tokens": 6,
        "logprobs": true,
    })
}

/// Random weights call no tools, so the client writes the history, with reasoning that a format may drop later.
fn check(case: Case) {
    let place = Place::new(case);
    let checkpoint = Checkpoint::open(&place.model).unwrap();
    let (tokenizer, format) = (Tokenizer::load(&checkpoint).unwrap(), ChatFormat::load(&checkpoint).unwrap());
    let options = ChatOptions {
        thinking: Some(true),
        tools: tools().as_array().unwrap().clone(),
        ..Default::default()
    };
    let flags = "--device cpu --state-dir state";
    let (mut server, cold) =
        (Server::new(&place, flags), Server::new(&place, "--device cpu --prefix-cache 0"));

    let mut random = fastrand::Rng::with_seed(1);
    let mut text = |letters| words(&mut random, letters);
    let mut messages = vec![Message::new(Role::System, text(300)), Message::new(Role::User, text(40))];
    let mut earlier: Vec<Vec<u32>> = Vec::new();
    for turn in 0..10 {
        let ids = format.prompt(&tokenizer, &messages, &options).unwrap().ids;
        let common = earlier.iter().map(|other| common_len(other, &ids)).max().unwrap_or(0);
        let before = server.metric("prefill_tokens_total");
        let reply = server.post(CHAT, &request(&messages, tools()));
        let computed = (server.metric("prefill_tokens_total") - before) as usize;
        assert_eq!(
            (reply["usage"]["prompt_tokens"].as_u64(), cached(&reply) + computed),
            (Some(ids.len() as u64), ids.len())
        );
        assert!(
            computed <= ids.len() - common + 256,
            "turn {turn}: {computed} of {}, after {common}",
            ids.len()
        );
        if [5, 9].contains(&turn) {
            assert_eq!(
                outcome(&reply),
                outcome(&cold.post(CHAT, &request(&messages, tools()))),
                "turn {turn}"
            );
        }

        let title = [Message::new(Role::System, "Write a title."), Message::new(Role::User, text(60))];
        server.post(CHAT, &request(&title, json!([])));
        if [4, 7].contains(&turn) {
            let log = server.stop();
            assert!(!log.contains(&messages[1].content), "{log}");
            server = Server::new(&place, flags);
        }
        let repeat = server.post(CHAT, &request(&messages, tools()));
        assert!(
            outcome(&repeat) == outcome(&reply) && cached(&repeat) + 32 >= ids.len(),
            "turn {turn}: {repeat}"
        );
        earlier.push(ids);

        let mut answer = Message { reasoning: Some(text(30)), ..Message::new(Role::Assistant, text(10)) };
        let mut next = Message::new(Role::User, text(20));
        if turn % 4 != 3 {
            let (id, arguments) = (format!("call_{turn}"), json!({ "path": text(6) }).to_string().into());
            next = Message { tool_call_id: Some(id.clone()), ..Message::new(Role::Tool, text(40)) };
            answer.tool_calls.push(ToolCall { id, name: "read".into(), arguments });
        }
        messages.extend([answer, next]);
    }
}

#[test]
fn ten_turns_on_v4() {
    check(Case::DeepseekV4Gguf);
}

#[test]
fn ten_turns_on_qwen() {
    check(Case::Qwen4ExpGguf);
}
