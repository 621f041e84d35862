use std::time::Duration;

use forebay_server::Settings;
use serde_json::{Value, json};

use crate::CHAT;
use crate::rig::{Server, with};

const PATH: &str = "/v1/responses";

fn ask(more: Value) -> Value {
    with(&json!({"model": "any name", "input": "Hello", "unknown": [1], "temperature": null}), more)
}

/// DeepSeek V4's spelling of calls that each have one string, named `input`.
pub fn calls(calls: &[(&str, &str)]) -> String {
    let invoke = |(name, input): &(&str, &str)| {
        let parameter =
            format!("<｜DSML｜parameter name=\"input\" string=\"true\">{input}</｜DSML｜parameter>");
        format!("<｜DSML｜invoke name=\"{name}\">\n{parameter}\n</｜DSML｜invoke>\n")
    };
    format!("\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", calls.iter().map(invoke).collect::<String>())
}

/// A stream's events, each of which must be named after its type.
pub fn named_events(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    let answer = server.post(path, &with(body, json!({"stream": true})));
    let events = answer.events();
    let names: Vec<_> = answer.body.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
    assert_eq!(events.iter().map(|event| &event["type"]).collect::<Vec<_>>(), names);
    events
}

/// The types of events, without repeats.
pub fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.dedup();
    kinds.join(" ").replace("response.", "")
}

/// Without what differs between two answers to one request.
pub fn steady(value: &Value) -> Value {
    let varies =
        ["id", "call_id", "created_at", "input_tokens", "input_tokens_details", "cache_read_input_tokens"];
    match value {
        Value::Array(items) => items.iter().map(steady).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, _)| !varies.contains(&key.as_str()))
            .map(|(key, it)| (key, steady(it)))
            .collect(),
        other => other.clone(),
    }
}

/// Returns the whole answer, if the stream's deltas, its items and its last event all say the same.
#[track_caller]
fn both_ways(server: &Server, more: Value) -> Value {
    let body = ask(more);
    let whole = server.post(PATH, &body).json(200);
    let events = named_events(server, PATH, &body);
    let last = events.last().unwrap();
    assert_eq!(last["type"], format!("response.{}", whole["status"].as_str().unwrap()));
    assert_eq!(steady(&last["response"]), steady(&whole));
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));

    for (index, item) in last["response"]["output"].as_array().unwrap().iter().enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["output_index"] == index).collect();
        let [added, inside @ .., done] = &own[..] else { panic!("{own:?}") };
        assert_eq!((&added["item"]["id"], &added["item"]["status"]), (&item["id"], &json!("in_progress")));
        assert_eq!(&done["item"], item);
        assert!(inside.iter().all(|event| event["item_id"] == item["id"]));
        let deltas = || inside.iter().filter(|event| event["delta"].is_string());
        let holder = item.get("content").map_or(item, |parts| &parts[0]);
        let text: String = deltas().map(|event| event["delta"].as_str().unwrap()).collect();
        assert_eq!(["text", "arguments", "input"].iter().find_map(|key| holder.get(key)).unwrap(), &text);
        let logprobs: Value =
            deltas().flat_map(|event| event["logprobs"].as_array().unwrap().clone()).collect();
        assert_eq!(holder.get("logprobs").unwrap_or(&json!([])), &logprobs);
    }
    whole
}

fn tools() -> Value {
    let grammar = json!({"type": "grammar", "syntax": "regex", "definition": "[a-z]+"});
    json!([
        {"type": "web_search"},
        {"type": "function", "name": "run", "description": null, "parameters": null, "strict": null},
        {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [
            {"type": "function", "name": "get"}, {"type": "function", "name": "run"},
        ]},
        {"type": "custom", "name": "patch", "format": grammar},
    ])
}

#[test]
fn a_stream_tells_each_step_of_each_item() {
    let server = Server::start(json!([{"reply": format!("Hm</think>So🦀{}", calls(&[("run", "ls")]))}]));
    let more = json!({"tools": tools(), "reasoning": {"effort": "low"}, "metadata": {"a": "b"}});
    let whole = both_ways(&server, more.clone());
    let expected = json!([
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}], "status": "completed"},
        {"type": "message", "role": "assistant", "status": "completed",
         "content": [{"type": "output_text", "text": "So🦀", "annotations": [], "logprobs": []}]},
        {"type": "function_call", "name": "run", "arguments": "{\"input\": \"ls\"}", "status": "completed"},
    ]);
    assert_eq!(steady(&whole["output"]), expected);
    assert_eq!((&whole["object"], &whole["metadata"]), (&json!("response"), &more["metadata"]));
    assert_eq!(
        kinds(&named_events(&server, PATH, &ask(more))),
        "created in_progress \
         output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done \
         output_item.done \
         output_item.added content_part.added output_text.delta output_text.done content_part.done \
         output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done output_item.done \
         completed"
    );
}

#[test]
fn usage_and_logprobs_are_those_of_chat() {
    let server = Server::start(json!([{"reply": format!("Hm</think>So🦀{}", calls(&[("run", "ls")]))}]));
    let sampling =
        json!({"top_logprobs": 2, "seed": 7, "top_k": 3, "logit_bias": {"70": 100}, "frequency_penalty": 2});
    for sampling in [json!({"top_logprobs": 2}), sampling] {
        let more = json!({"tools": [tools()[1]], "reasoning": {"effort": "low"}, "max_output_tokens": 200});
        let whole = both_ways(&server, with(&sampling, more.clone()));
        let again = server.post(PATH, &ask(with(&sampling, more))).json(200);
        let function = json!({"name": "run", "parameters": {"type": "object", "properties": {}}});
        let more = json!({
            "messages": [{"role": "user", "content": "Hello"}], "tools": [{"type": "function", "function": function}],
            "reasoning_effort": "low", "logprobs": true, "max_tokens": 200,
        });
        let chat = server.post(CHAT, &with(&sampling, more)).json(200);

        let holders =
            whole["output"].as_array().unwrap().iter().map(|it| it.get("content").map_or(it, |it| &it[0]));
        let tokens: Value = holders.flat_map(|it| it["logprobs"].as_array().unwrap().clone()).collect();
        assert_eq!(tokens, chat["choices"][0]["logprobs"]["content"]);
        let usage = &chat["usage"];
        let cached = usage["prompt_tokens"].as_u64().unwrap() - 1;
        let expected = json!({
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        });
        assert_eq!(again["usage"], expected);
    }
}

#[test]
fn items_give_the_prompt_of_the_same_chat() {
    let server = Server::start(json!([{"reply": "A"}]));
    let text = |kind: &str, text: &str| json!([{"type": kind, "text": text}]);
    let input = json!([
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "f"}]},
        {"role": "developer", "content": text("input_text", "Rules")},
        {"type": "message", "role": "user", "content": "Go"},
        {"type": "reasoning", "summary": text("summary_text", "Short"), "content": text("reasoning_text", "Long")},
        {"type": "message", "id": "m", "role": "assistant", "content": text("output_text", "Well")},
        {"type": "web_search_call", "id": "w"},
        {"type": "function_call", "call_id": "1", "namespace": "goals", "name": "get", "arguments": "{\"a\": "},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "x\"y"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": text("input_text", "Second")},
        {"type": "function_call_output", "call_id": "1", "output": "First"},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "f", "description": "New"}]},
        {"type": "configuration_update", "reasoning": {"effort": "max"}},
        {"type": "reasoning", "summary": text("summary_text", "Short"), "encrypted_content": null},
        {"role": "assistant", "content": "Half"},
    ]);
    both_ways(&server, json!({"instructions": "Be brief", "input": input, "reasoning": {"effort": "none"}}));
    let prompt = server.prompt();

    let call = |id, name, arguments| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let messages = json!([
        {"role": "system", "content": "Be brief"},
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Well", "reasoning_content": "Long",
         "tool_calls": [call("1", "goals.get", "{\"a\": "), call("2", "patch", r#"{"input": "x\"y"}"#)]},
        {"role": "tool", "tool_call_id": "1", "content": "First"},
        {"role": "tool", "tool_call_id": "2", "content": "Second"},
        {"role": "assistant", "content": "Half", "reasoning_content": "Short"},
    ]);
    let function =
        json!({"name": "f", "description": "New", "parameters": {"type": "object", "properties": {}}});
    let chat = json!({"messages": messages, "tools": [{"function": function}], "reasoning_effort": "max"});
    server.post(CHAT, &chat).json(200);
    assert_eq!(prompt, server.prompt());
    assert!(prompt.ends_with("<｜Assistant｜><think>"), "{prompt}");
}

#[test]
fn calls_come_back_under_the_names_that_the_client_gave() {
    let made = [("goals.run", "a"), ("run", "b"), ("get", "c"), ("patch", "\"d\"\n"), ("not.there", "e")];
    let server = Server::start(json!([{"reply": calls(&made)}]));
    let whole = both_ways(&server, json!({"tools": tools()}));
    let called: Value = whole["output"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["namespace"], it["name"], it["input"]]))
        .collect();
    let expected = json!([
        ["goals", "run", null],
        [null, "run", null],
        ["goals", "get", null],
        [null, "patch", "\"d\"\n"],
        [null, "not.there", null],
    ]);
    assert_eq!(called, expected);
    let prompt = server.prompt();
    assert_eq!(
        ["\"goals.get\"", "Aims.", "[a-z]+", "web_search"].map(|it| prompt.matches(it).count()),
        [1, 1, 1, 0]
    );
}

#[test]
fn a_choice_of_tools_is_obeyed() {
    let server = Server::start(json!([{"reply": calls(&[("run", "a"), ("patch", "b")])}]));
    let first = |choice: Value| {
        let more =
            json!({"tools": tools(), "tool_choice": choice, "max_output_tokens": 200, "temperature": 0});
        let item = both_ways(&server, more)["output"][0].take();
        json!([item["type"], item["namespace"], item["name"]])
    };
    assert_eq!(first(json!("none")), json!(["message", null, null]));
    assert_eq!(first(json!({"type": "function", "name": "get"})), json!(["function_call", "goals", "get"]));
    assert_eq!(first(json!({"type": "custom", "name": "patch"})), json!(["custom_tool_call", null, "patch"]));
    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "goals"}]});
    assert_eq!(first(allowed)[1], "goals");
    assert!(!server.prompt().contains("patch"));

    let one = both_ways(&server, json!({"tools": tools(), "parallel_tool_calls": false}));
    assert_eq!(one["output"].as_array().unwrap().len(), 1);
}

#[test]
fn a_format_and_a_stop_string_are_obeyed() {
    let server = Server::start(json!([{"reply": "Plain text"}]));
    let text = |more| both_ways(&server, more)["output"][0]["content"][0]["text"].take();
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 12}});
    let formatted = text(json!({"text": {"format": format}, "temperature": 0}));
    assert_eq!(formatted.as_str().map(str::trim), Some("12"));
    assert_eq!(text(json!({"stop": " te"})), "Plain");
}

#[test]
fn a_limit_anywhere_leaves_the_response_incomplete() {
    let server =
        Server::start(json!([{"reply": format!("Hm</think>So{}", calls(&[("run", "a"), ("patch", "b")]))}]));
    let more = json!({"tools": tools(), "reasoning": {"effort": "low"}, "logprobs": true});
    let tokens = both_ways(&server, more.clone())["usage"]["output_tokens"].as_u64().unwrap();
    for limit in (1..tokens).step_by(7) {
        let whole = both_ways(&server, with(&more, json!({"max_output_tokens": limit})));
        assert_eq!(whole["incomplete_details"], json!({"reason": "max_output_tokens"}));
        assert_eq!(whole["output"].as_array().unwrap().last().unwrap()["status"], "incomplete");
    }
}

#[test]
fn a_slow_stream_stays_alive_and_a_fault_finishes_no_call() {
    let settings = Settings { keep_alive: Duration::from_millis(10), ..Settings::default() };
    let server = Server::with(settings, json!([{"reply": "A", "delay_ms": 600_000}]));
    let mut client = server.begin(PATH, &ask(json!({"stream": true})));
    client.head();
    let mut seen = String::new();
    while seen.matches("event: response.in_progress").count() < 3 {
        seen += &client.chunk().unwrap();
    }

    let reply = calls(&[("run", "rm")]);
    let server =
        Server::start(json!([{"reply": reply.split_once("m<").unwrap().0, "fault": "the drive is gone"}]));
    let events = named_events(&server, PATH, &ask(json!({"tools": tools()})));
    assert_eq!(kinds(&events), "created in_progress output_item.added function_call_arguments.delta failed");
    let response = &events.last().unwrap()["response"];
    assert_eq!((&response["status"], &response["error"]["code"]), (&json!("failed"), &json!("server_error")));
    assert_eq!(response["output"][0]["status"], "incomplete");
}

#[test]
fn a_stream_does_not_hold_logprobs_without_bound() {
    let server = Server::start(json!([{"reply": "A", "repeat": true, "token_delay_ms": 1}]));
    let body = server.post(PATH, &ask(json!({"top_logprobs": 20, "stream": true}))).body;
    let last = &body[body.rfind("event: ").unwrap()..];
    assert!(last.starts_with("event: response.failed") && last.contains("too large"), "{}", &last[..500]);
}

#[test]
fn a_refusal_names_its_field() {
    let server = Server::start(json!([{"reply": "A"}]));
    let image = json!([{"type": "input_image", "image_url": "data:,"}]);
    let function = json!({"type": "function", "name": "f"});
    for (more, field) in [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"conversation": {"id": "c"}}), "conversation"),
        (json!({"background": true}), "background"),
        (json!({"input": [{"type": "item_reference", "id": "m"}]}), "input[0]"),
        (json!({"input": [{"id": "m"}]}), "input[0]"),
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": 5}), "input"),
        (json!({"input": [{"type": "compaction"}]}), "input[0].type"),
        (json!({"input": [{"role": "tool", "content": ""}]}), "input[0].role"),
        (json!({"input": [{"role": "user", "content": image}]}), "input[0].content[0].type"),
        (json!({"input": [{"type": "function_call_output", "output": image}]}), "input[0].output[0].type"),
        (json!({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}), "input[0].call_id"),
        (json!({"instructions": ["a"]}), "instructions"),
        (json!({"tools": [function, function]}), "tools[1].name"),
        (json!({"tools": [{"type": "namespace", "name": "n".repeat(257), "tools": []}]}), "tools[0].name"),
        (json!({"tools": [{"type": "function", "name": "f", "parameters": 1}]}), "tools[0].parameters"),
        (json!({"tools": [function], "tool_choice": {"type": "function", "name": "g"}}), "tool_choice.name"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "web_search"}}), "tool_choice.type"),
        (json!({"text": {"format": {"type": "json_schema"}}}), "text.format.schema"),
        (json!({"text": {"format": {"type": "json_schema", "schema": {"type": "nonsense"}}}}), "text.format"),
        (json!({"reasoning": {"effort": "much"}}), "reasoning.effort"),
        (json!({"max_output_tokens": 0}), "max_output_tokens"),
        (json!({"top_logprobs": 21}), "top_logprobs"),
        (json!({"min_p": 2}), "min_p"),
        (json!({"n": 2}), "n"),
        (json!({"metadata": {"a": 1}}), "metadata"),
        (json!({"stream": "yes"}), "stream"),
    ] {
        assert_eq!(server.post(PATH, &ask(more.clone())).json(400)["error"]["param"], field, "{more}");
    }
    assert!(server.queue.prompts().is_empty());
}
