use serde_json::{Value, json};

use crate::rig::{Server, with};
use crate::{CHAT, COMPLETIONS, hello};

#[track_caller]
fn assert_refused(server: &Server, path: &str, body: &Value, field: &str) {
    let answer = server.post(path, body);
    assert_eq!(answer.status, 400, "{body}");
    let error = &answer.json(400)["error"];
    assert_eq!(json!([error["type"], error["param"]]), json!(["invalid_request_error", field]), "{body}");
    assert!(error["message"].as_str().unwrap().contains(&format!("`{field}`")), "{error}");
}

/// `cases` gives each field a list of values that it must not have. Null must mean absent.
fn assert_each_refused(server: &Server, path: &str, base: &Value, cases: &Value) {
    for (field, values) in cases.as_object().unwrap() {
        for value in values.as_array().unwrap() {
            assert_refused(server, path, &with(base, json!({field: value})), field);
        }
        let status = if base.get(field).is_some() && field != "model" { 400 } else { 200 };
        server.post(path, &with(base, json!({field: null}))).json(status);
    }
}

#[test]
fn a_field_of_the_wrong_type_or_range_is_named() {
    let server = Server::start(json!([{"reply": "A"}]));
    let biases: Value = (0..5000).map(|id| (id.to_string(), 1)).collect();
    let shared = json!({
        "model": [5], "user": [5], "stream": ["true", 1], "stream_options": [true], "ignore_eos": [1],
        "temperature": ["1", -0.1, 2.1, 1e300, true], "top_p": [-1, 1.5], "min_p": [-1, 1.5],
        "top_k": [-2, 1.5, "4"], "seed": [1.5, "1", 1e30], "n": [0, 129, -1, 1.5],
        "presence_penalty": [2.5], "frequency_penalty": [-2.5], "repetition_penalty": [0, -1],
        "max_tokens": [0, -1, 1.5, "5", 1e300], "max_completion_tokens": [0, []],
        "stop": [5, {}, vec!["a"; 65], "a".repeat(1025)], "response_format": ["json"],
        "logit_bias": [[], {"x": 1}, {"-1": 1}, {"4294967296": 1}, {"283": 1}, biases],
    });
    let chat = json!({
        "messages": ["Hello", [], {}], "logprobs": [1], "top_logprobs": [-1, 21, 1], "tools": [{}],
        "tool_choice": ["any", 1, "required"], "parallel_tool_calls": ["no"], "store": [1],
        "reasoning_effort": ["huge", 1], "chat_template_kwargs": [[]], "continue_final_message": [1],
        "audio": [{}], "functions": [[]], "function_call": ["auto"], "web_search_options": [{}],
        "modalities": ["text"], "moderation": [{}],
    });
    let completions = json!({
        "prompt": [5, {}, [], vec!["X"; 129]], "logprobs": [true, -1, 21],
        "echo": [true, 0], "suffix": ["end", 1], "best_of": [2, 0],
    });
    assert_each_refused(&server, CHAT, &hello(json!({})), &with(&shared, chat));
    assert_each_refused(&server, COMPLETIONS, &json!({"prompt": "X"}), &with(&shared, completions));
}

#[test]
fn a_nested_field_is_named_by_its_path() {
    let server = Server::start(json!([{"reply": "A"}]));
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    let reply = |more| json!({"messages": [with(&json!({"role": "assistant"}), more)]});
    let call = |function| reply(json!({"tool_calls": [{"id": "c", "function": function}]}));
    let tool = |function| json!({"tools": [{"type": "function", "function": function}]});
    for (more, field) in [
        (json!({"messages": [null]}), "messages[0]"),
        (json!({"messages": [{"content": "x"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "robot", "content": "x"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "tool", "tool_call_id": 1}]}), "messages[0].tool_call_id"),
        (user(json!(null)), "messages[0].content"),
        (user(json!(5)), "messages[0].content"),
        (user(json!([{"type": "text"}])), "messages[0].content[0].text"),
        (user(json!([{"type": "text", "text": "x"}, {"type": "image_url"}])), "messages[0].content[1].type"),
        (user(json!([{"type": "input_audio"}])), "messages[0].content[0].type"),
        (reply(json!({"audio": {"id": "a"}})), "messages[0].audio"),
        (reply(json!({"reasoning_content": 1})), "messages[0].reasoning_content"),
        (call(json!({"arguments": "{}"})), "messages[0].tool_calls[0].function.name"),
        (call(json!({"name": "f", "arguments": 1})), "messages[0].tool_calls[0].function.arguments"),
        (json!({"tools": [{"type": "custom", "custom": {"name": "f"}}]}), "tools[0].type"),
        (tool(json!({"name": ""})), "tools[0].function.name"),
        (tool(json!({"name": "f", "parameters": "{}"})), "tools[0].function.parameters"),
        (tool(json!({"name": "f", "strict": 1})), "tools[0].function.strict"),
        (json!({"tool_choice": {"function": {"name": "f"}}}), "tool_choice.function.name"),
        (json!({"response_format": {"type": "xml"}}), "response_format.type"),
        (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema"),
        (json!({"modalities": ["text", "audio"]}), "modalities[1]"),
        (json!({"stop": ["a", 1]}), "stop[1]"),
        (json!({"logit_bias": {"5": 101}}), "logit_bias.5"),
        (json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage"),
        (json!({"chat_template_kwargs": {"enable_thinking": "no"}}), "chat_template_kwargs.enable_thinking"),
    ] {
        assert_refused(&server, CHAT, &hello(more), field);
    }
    for (prompt, field) in [
        (json!([1, "a"]), "prompt[1]"),
        (json!(["a", 1]), "prompt[1]"),
        (json!([-1]), "prompt[0]"),
        (json!([[1], [1, 4294967296u64]]), "prompt[1][1]"),
        (json!([[]]), "prompt[0]"),
        (json!([283]), "prompt"),
    ] {
        assert_refused(&server, COMPLETIONS, &json!({"prompt": prompt}), field);
    }
    assert_eq!(server.queue.prompts(), [""; 0]);
}
