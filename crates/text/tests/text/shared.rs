//! Prompts that transformers and DeepSeek's own encoder produced.

use std::fs;

use forebay_checkpoint::{Checkpoint, read_json};
use forebay_testbed::shared;
use forebay_text::{CallFormat, ChatFormat, ChatOptions, Decoder, Message, Tokenizer, ToolCall};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::conversations::{Chat, check, script};
use crate::model::{Model, assert_encodes_like, marked_tokenizer};

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn list(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}

fn messages(value: &Value) -> Vec<Message> {
    let call = |call: &Value| ToolCall {
        id: call["id"].as_str().unwrap_or_default().into(),
        name: parse(&call["function"]["name"]),
        arguments: call["function"]["arguments"].clone(),
    };
    let message = |message: &Value| Message {
        role: parse(&message["role"]),
        content: message["content"].as_str().unwrap_or_default().into(),
        reasoning: parse(&message["reasoning_content"]),
        tool_calls: list(&message["tool_calls"]).iter().map(call).collect(),
        tool_call_id: parse(&message["tool_call_id"]),
        tools: list(&message["tools"]),
        task: parse(&message["task"]),
    };
    list(value).iter().map(message).collect()
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_oracle_chats() {
    let cases = fs::read_dir(shared("oracle")).unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = cases.filter(|path| path.is_dir()).collect();
    assert!(cases.len() >= 11);
    for case in cases {
        let chat = &read_json(&case.join("oracle.json")).unwrap()["chat"];
        let checkpoint = Checkpoint::open(&case).unwrap();
        let tokenizer = Tokenizer::load(&checkpoint).unwrap();
        let options = ChatOptions { thinking: Some(false), ..ChatOptions::default() };
        let format = ChatFormat::load(&checkpoint).unwrap();
        let prompt = format.prompt(&tokenizer, &messages(&chat["messages"]), &options).unwrap();
        assert_eq!(prompt.text, chat["prompt_text"], "{case:?}");
        assert_eq!(json!(prompt.ids), chat["prompt"], "{case:?}");
        assert!(!prompt.in_reasoning);

        let mut decoder = Decoder::default();
        let reply = parse::<Vec<u32>>(&chat["greedy"]);
        let text: String = reply.iter().map(|&id| decoder.push(tokenizer.bytes(id))).collect();
        assert_eq!(text + &decoder.finish(), chat["greedy_text"], "{case:?}");
        assert_encodes_like(&tokenizer, &read_json(&case.join("tokenizer.json")).unwrap());
    }
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_v4_prompt_vectors() {
    let read = |path: String| read_json(&shared(&format!("models/{path}"))).unwrap();
    for release in ["DeepSeek-V4-Flash", "DeepSeek-V4-Flash-0731"] {
        let model = Model::folder(json!({"config.json": read(format!("{release}/config.json"))}));
        let mut cases = list(&read(format!("{release}/encoding/more_cases.json")));
        for n in 1..=4 {
            let input = read(format!("DeepSeek-V4-Flash/encoding/test_input_{n}.json"));
            let output = shared(&format!("models/DeepSeek-V4-Flash/encoding/test_output_{n}.txt"));
            cases.push(json!({
                "name": n,
                "thinking_mode": if n == 4 { "chat" } else { "thinking" },
                "messages": input.get("messages").unwrap_or(&input),
                "tools": input.get("tools"),
                "prompt": fs::read_to_string(output).unwrap(),
            }));
        }
        assert!(cases.len() >= 15);
        for case in cases {
            let thinking = Some(case["thinking_mode"] == "thinking");
            let options = ChatOptions {
                thinking,
                effort: parse(&case["reasoning_effort"]),
                tools: list(&case["tools"]),
                ..ChatOptions::default()
            };
            let prompt = model.prompt(&messages(&case["messages"]), &options).unwrap();
            // DeepSeek's encoder opens no turn after a last reply.
            let mut expected: String = parse(&case["prompt"]);
            if expected.ends_with("<｜end▁of▁sentence｜>") {
                expected += if thinking == Some(true) {
                    "<｜Assistant｜><think>"
                } else {
                    "<｜Assistant｜></think>"
                };
            }
            assert_eq!(prompt.text, expected, "{release}: {}", case["name"]);
        }
    }
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_templates_hold_every_conversation() {
    for (name, oracle, format) in [
        ("DeepSeek-V2-Lite", "deepseek_v2", CallFormat::Hermes),
        ("DeepSeek-V3", "deepseek_v3", CallFormat::DeepSeekV3),
        ("DeepSeek-V3.2", "deepseek_v32_fp8", CallFormat::DeepSeekV32),
        ("DeepSeek-V4-Flash", "deepseek_v4", CallFormat::DeepSeekV4),
        ("Qwen3-30B-A3B", "qwen3_moe", CallFormat::Hermes),
        ("Qwen3.8-Flash-Next", "qwen4_exp", CallFormat::QwenXml),
        ("granite-3.1-1b-a400m-instruct", "granitemoe", CallFormat::Granite),
    ] {
        let [config, template] = ["config.json", "chat_template.jinja"]
            .map(|file| fs::read_to_string(shared(&format!("models/{name}/{file}"))).unwrap());
        let oracle = shared(&format!("oracle/{oracle}"));
        let model = Model::folder(json!({
            "config.json": config,
            "chat_template.jinja": template,
            "tokenizer.json": marked_tokenizer(),
            "tokenizer_config.json": read_json(&oracle.join("tokenizer_config.json")).unwrap(),
        }));
        // The oracle's vocabularies lack some of the markers.
        for checkpoint in [&model.checkpoint, &Checkpoint::open(&oracle).unwrap()] {
            check(&Chat::new(name, checkpoint), format);
        }
        // Work that grew with the square of this would use up a template's fuel.
        let long = script(&format!("su{}", "c12".repeat(500)));
        assert!(model.prompt(&long, &ChatOptions::default()).unwrap().text.contains("w1501."), "{name}");
    }
}
