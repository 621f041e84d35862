use std::time::Duration;

use forebay_server::Settings;
use serde_json::{Value, json};

use crate::CHAT;
use crate::responses::{calls, kinds, named_events, steady};
use crate::rig::{CONTEXT, Server, with};

const PATH: &str = "/v1/messages?beta=true";
const COUNT: &str = "/v1/messages/count_tokens";

fn ask(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    with(
        &json!({"model": "any name", "max_tokens": 300, "messages": messages, "context_management": {}}),
        more,
    )
}

fn tools() -> Value {
    let schema = json!({"type": "object", "properties": {"input": {"enum": ["a"]}}, "required": ["input"]});
    json!([
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "run", "input_schema": schema, "cache_control": {"type": "ephemeral"}},
        {"type": "custom", "name": "walk", "input_schema": schema},
    ])
}

/// Returns the whole answer, if the stream adds up to it.
#[track_caller]
fn both_ways(server: &Server, more: Value) -> Value {
    let body = ask(more);
    let whole = server.post(PATH, &body).json(200);
    let events = named_events(server, PATH, &body);
    let [start, blocks @ .., end, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!(stop["type"], "message_stop");
    assert_eq!(start["message"]["usage"]["input_tokens"], end["usage"]["input_tokens"]);

    let mut content: Vec<Value> = Vec::new();
    for block in blocks.chunk_by(|a, b| a["index"] == b["index"]) {
        let [open, deltas @ .., close] = block else { panic!("{block:?}") };
        assert_eq!((&close["type"], &close["index"]), (&json!("content_block_stop"), &json!(content.len())));
        let mut sum = open["content_block"].clone();
        for key in ["text", "thinking", "signature", "partial_json"] {
            let text: String = deltas.iter().filter_map(|it| it["delta"][key].as_str()).collect();
            match key {
                _ if text.is_empty() => {}
                "partial_json" => sum["input"] = serde_json::from_str(&text).unwrap_or(json!({})),
                _ => sum[key] = format!("{}{text}", sum[key].as_str().unwrap()).into(),
            }
        }
        content.push(sum);
    }
    let sum = with(
        &with(&start["message"], end["delta"].clone()),
        json!({"content": content, "usage": end["usage"]}),
    );
    assert_eq!(steady(&sum), steady(&whole));
    whole
}

#[test]
fn a_message_has_thinking_text_and_calls() {
    let reply = format!("Hm</think>So🦀{}", calls(&[("run", "a"), ("run", "b")]));
    let server = Server::start(json!([{"reply": reply}]));
    let more = json!({"tools": tools(), "thinking": {"type": "enabled", "budget_tokens": 1024}});
    let whole = both_ways(&server, more.clone());
    let expected = json!([
        {"type": "thinking", "thinking": "Hm", "signature": "forebay:"},
        {"type": "text", "text": "So🦀"},
        {"type": "tool_use", "name": "run", "input": {"input": "a"}},
        {"type": "tool_use", "name": "run", "input": {"input": "b"}},
    ]);
    assert_eq!((steady(&whole["content"]), &whole["stop_reason"]), (expected, &json!("tool_use")));
    assert_ne!(whole["content"][2]["id"], whole["content"][3]["id"]);
    assert!(!server.prompt().contains("web_search"));

    let tokens = server.queue.tokenizer.encode(&server.prompt()).unwrap().len();
    let counts = |usage: &Value| json!([usage["input_tokens"], usage["cache_read_input_tokens"]]);
    assert_eq!(counts(&whole["usage"]), json!([tokens, 0]));
    let events = named_events(&server, PATH, &ask(more.clone()));
    assert_eq!(counts(&events[0]["message"]["usage"]), json!([1, tokens - 1]));
    let count = ask(with(&more, json!({"max_tokens": null})));
    assert_eq!(server.post(COUNT, &count).json(200), json!({"input_tokens": tokens}));
}

#[test]
fn blocks_give_the_prompt_of_the_same_chat() {
    let server = Server::start(json!([{"reply": "A"}]));
    let text = |text: &str| json!({"type": "text", "text": text});
    let document = json!({"type": "document", "title": "Notes", "source": {"type": "text", "data": "Data"}});
    let messages = json!([
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Go"},
        {"role": "system", "content": [text("Late")]},
        {"role": "assistant", "content": [
            {"type": "redacted_thinking", "data": "xyz"},
            {"type": "thinking", "thinking": "Hm", "signature": "another's"},
            {"type": "web_search_tool_result", "content": []},
            text("Well"),
            {"type": "tool_use", "id": "1", "name": "run", "input": {"z": 1, "a": "b"}},
        ]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "2", "name": "run", "input": "{\"cut"}]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "1", "content": [text("No such file")], "is_error": true},
            {"type": "tool_result", "tool_use_id": "2"},
            text("And?"),
        ]},
        {"role": "assistant", "content": ""},
    ]);
    let call = |id, arguments| json!({"id": id, "function": {"name": "run", "arguments": arguments}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Notes\n\nData\n\nGo"},
            {"role": "system", "content": "Late"},
            {"role": "assistant", "content": "Well", "reasoning_content": "Hm",
             "tool_calls": [call("1", r#"{"z": 1, "a": "b"}"#), call("2", "{\"cut")]},
            {"role": "tool", "tool_call_id": "1", "content": "Error: No such file"},
            {"role": "tool", "tool_call_id": "2"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"function": {"name": "run", "parameters": tools()[1]["input_schema"]}}],
        "reasoning_effort": "max",
    });
    server.post(CHAT, &chat).json(200);
    let prompt = server.prompt();

    for system in [
        json!("Be brief"),
        json!([text("x-anthropic-billing-header: cch=1;"), text("Be brief")]),
        json!([text("x-anthropic-billing-header: cch=2;\nBe brief")]),
        json!("x-anthropic-billing-header: cch=3;\r\n\r\nBe brief"),
    ] {
        let config = json!({"effort": "max"});
        both_ways(
            &server,
            json!({"system": system, "messages": messages, "tools": [tools()[1]], "output_config": config}),
        );
        assert_eq!(server.prompt(), prompt);
    }
}

#[test]
fn thinking_can_be_turned_off_or_hidden() {
    let server =
        Server::start(json!([{"ends_with": "</think>", "reply": "No"}, {"reply": "Secret</think>Yes"}]));
    let off =
        both_ways(&server, json!({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}));
    assert_eq!(off["content"], json!([{"type": "text", "text": "No"}]));

    let more = json!({"thinking": {"type": "adaptive", "display": "omitted"}, "tools": tools()});
    let hidden = both_ways(&server, more.clone());
    assert_eq!(
        (&hidden["content"][0]["thinking"], &hidden["content"][1]["text"]),
        (&json!(""), &json!("Yes"))
    );
    let first = server.prompt();
    let user = json!({"role": "user", "content": "Hello"});
    both_ways(&server, with(&more, json!({"messages": [user, hidden, user]})));
    assert!(server.prompt().starts_with(&format!("{first}Secret</think>Yes")));
}

#[test]
fn a_last_assistant_message_is_continued_up_to_a_stop_sequence() {
    let server = Server::start(json!([{"ends_with": "Once", "reply": " upon a time"}]));
    let messages = json!([{"role": "user", "content": "A tale"}, {"role": "assistant", "content": "Once"}]);
    let whole = both_ways(&server, json!({"messages": messages, "stop_sequences": ["x", " a t"]}));
    assert_eq!(whole["content"], json!([{"type": "text", "text": " upon"}]));
    assert_eq!((&whole["stop_reason"], &whole["stop_sequence"]), (&json!("stop_sequence"), &json!(" a t")));
}

#[test]
fn constraints_and_sampling_fields_are_obeyed() {
    let server = Server::start(json!([{"reply": calls(&[("run", "b"), ("run", "b")])}]));
    let content = |more| steady(&both_ways(&server, with(&json!({"temperature": 0}), more))["content"]);
    let named = json!({"type": "tool", "name": "walk", "disable_parallel_tool_use": true});
    assert_eq!(content(json!({"tools": tools(), "tool_choice": named}))[0]["name"], "walk");
    assert_eq!(content(json!({"tools": tools(), "tool_choice": {"type": "none"}}))[0]["type"], "text");
    let strict = with(&tools()[1], json!({"strict": true}));
    let one = json!({"type": "auto", "disable_parallel_tool_use": true});
    let expected = json!([{"type": "tool_use", "name": "run", "input": {"input": "a"}}]);
    assert_eq!(content(json!({"tools": [strict], "tool_choice": one})), expected);

    server.queue.follow(json!([{"reply": "Plain"}]));
    assert_eq!(content(json!({"tools": tools(), "tool_choice": {"type": "any"}}))[0]["type"], "tool_use");
    let format = json!({"type": "json_schema", "schema": {"const": 12}});
    let formatted = content(json!({"output_config": {"format": format}}));
    assert_eq!(formatted[0]["text"].as_str().map(str::trim), Some("12"));
    let x = server.queue.tokenizer.encode("x").unwrap().pop().unwrap().to_string();
    assert_eq!(content(json!({"logit_bias": {x: 100}, "max_tokens": 3}))[0]["text"], "xxx");
}

#[test]
fn a_whole_answer_spells_numbers_as_the_model_did() {
    let numbers = "[123456789012345678901234567890, 1.10, 1e999]";
    let server = Server::start(json!([{"reply": calls(&[("other", numbers)]).replace("true", "false")}]));
    let body = server.post(PATH, &ask(json!({"tools": tools()}))).body;
    assert!(
        body.contains(&format!(r#""input":{{"input": {numbers}}}}}],"stop_reason":"tool_use""#)),
        "{body}"
    );
    let tools = json!([{"type": "function", "name": "other"}]);
    let response = server.post("/v1/responses", &json!({"input": "Hello", "tools": tools})).json(200);
    assert_eq!(response["output"][0]["status"], "completed");
}

#[test]
fn each_limit_has_its_stop_reason() {
    let reply = calls(&[("run", "a long value")]);
    let server = Server::start(json!([{"reply": reply}]));
    let inside = server.queue.tokenizer.encode(reply.split_once("value").unwrap().0).unwrap().len();
    let cut = both_ways(&server, json!({"tools": tools(), "max_tokens": inside}));
    assert_eq!(steady(&cut["content"]), json!([{"type": "tool_use", "name": "run", "input": {}}]));
    assert_eq!(cut["stop_reason"], "max_tokens");
    let warming = both_ways(&server, json!({"max_tokens": 0}));
    assert_eq!((&warming["content"], &warming["stop_reason"]), (&json!([]), &json!("max_tokens")));

    let long =
        |length| json!({"messages": [{"role": "user", "content": "x".repeat(length)}], "max_tokens": 32000});
    assert_eq!(both_ways(&server, long(CONTEXT - 10))["stop_reason"], "model_context_window_exceeded");
    let tokens = server.post(COUNT, &long(CONTEXT)).json(200)["input_tokens"].take();
    let refusal = server.post(PATH, &with(&long(CONTEXT), json!({"stream": true}))).json(400);
    let message = refusal["error"]["message"].as_str().unwrap();
    assert!(
        message.starts_with(&format!("prompt is too long: {tokens} tokens > {CONTEXT} maximum")),
        "{message}"
    );
}

#[test]
fn a_slow_stream_is_pinged_and_a_fault_is_an_error_event() {
    let settings = Settings { keep_alive: Duration::from_millis(10), ..Settings::default() };
    let server = Server::with(settings, json!([{"reply": "A", "delay_ms": 600_000}]));
    let mut client = server.begin(PATH, &ask(json!({"stream": true})));
    assert_eq!(client.head().status, 200);
    assert_eq!(client.chunk().unwrap(), "event: ping\ndata: {\"type\":\"ping\"}\n\n");

    let server = Server::start(json!([{"reply": "A", "fault": "the drive is gone"}]));
    let events = named_events(&server, PATH, &ask(json!({})));
    assert_eq!(kinds(&events), "message_start content_block_start content_block_delta error");
    assert_eq!(events.last().unwrap()["error"]["type"], "api_error");
    assert_eq!(events.last().unwrap(), &server.post(PATH, &ask(json!({}))).json(500));
}

#[test]
fn a_refusal_names_its_field() {
    let server = Server::start(json!([{"reply": "A"}]));
    let said = |role: &str, block: Value| json!({"messages": [{"role": role, "content": [block]}]});
    let image = json!({"type": "image", "source": {}});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": [image]});
    let call = json!({"type": "tool_use", "id": "1", "name": "f", "input": 5});
    let format = json!({"type": "json_schema", "schema": {"type": "nonsense"}});
    for (more, field) in [
        (json!({"max_tokens": null}), "max_tokens"),
        (json!({"max_tokens": -1}), "max_tokens"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": [{"role": "tool", "content": ""}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user", "content": 1}]}), "messages[0].content"),
        (said("user", image), "messages[0].content[0].type"),
        (said("user", result), "messages[0].content[0].content[0].type"),
        (
            said("user", json!({"type": "document", "source": {"type": "base64"}})),
            "messages[0].content[0].source.type",
        ),
        (said("user", call.clone()), "messages[0].content[0].type"),
        (said("assistant", call), "messages[0].content[0].input"),
        (json!({"system": 1}), "system"),
        (json!({"thinking": {"type": "deep"}}), "thinking.type"),
        (json!({"output_config": {"effort": 1}}), "output_config.effort"),
        (json!({"output_config": {"format": format}}), "output_config.format"),
        (json!({"tools": [{"name": "f"}]}), "tools[0].input_schema"),
        (json!({"tools": [tools()[1], tools()[1]]}), "tools[1].name"),
        (json!({"tool_choice": "auto"}), "tool_choice"),
        (
            json!({"tools": tools(), "tool_choice": {"type": "tool", "name": "web_search"}}),
            "tool_choice.name",
        ),
        (json!({"stop_sequences": [1]}), "stop_sequences[0]"),
        (json!({"top_p": 2}), "top_p"),
        (json!({"logprobs": true}), "logprobs"),
        (json!({"n": 2}), "n"),
    ] {
        let refusal = server.post(PATH, &ask(more)).json(400);
        assert_eq!(
            (&refusal["type"], &refusal["error"]["type"]),
            (&json!("error"), &json!("invalid_request_error"))
        );
        assert!(refusal["error"]["message"].as_str().unwrap().contains(&format!("`{field}`")), "{refusal}");
    }
    assert!(server.queue.prompts().is_empty());
}
