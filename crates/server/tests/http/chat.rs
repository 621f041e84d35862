use forebay_server::Settings;
use forebay_testbed::Case;
use serde_json::{Value, json};

use crate::rig::{CONTEXT, Server, script};
use crate::{CHAT, both_ways, hello};

const CALLS: &str = "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n\
    <｜DSML｜parameter name=\"city\" string=\"true\">Köln</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
    <｜DSML｜invoke name=\"time\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>";

fn tools() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    json!([
        {"type": "function", "function": {"name": "weather", "description": null, "parameters": parameters}},
        {"type": "function", "function": {"name": "time"}},
    ])
}

fn choice(server: &Server, more: Value) -> Value {
    both_ways(server, CHAT, &hello(more))["choices"][0].take()
}

#[test]
fn an_answer_has_its_envelope_and_usage() {
    let server = Server::start(json!([{"reply": "Hi🦀\n"}]));
    let answer = both_ways(&server, CHAT, &hello(json!({"not_a_field": [1]})));
    assert!(answer["id"].as_str().unwrap().starts_with("chatcmpl-"));
    assert!(answer["created"].as_u64().unwrap() > 1_700_000_000);
    assert_eq!((&answer["object"], &answer["model"]), (&json!("chat.completion"), &json!("scripted")));
    let message = json!({"role": "assistant", "content": "Hi🦀\n"});
    assert_eq!(
        answer["choices"],
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}])
    );

    let prompt = server.queue.tokenizer.encode(&server.prompt()).unwrap().len();
    let usage = |cached| {
        json!({
            "prompt_tokens": prompt, "completion_tokens": 8, "total_tokens": prompt + 8,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": 0},
        })
    };
    assert_eq!(answer["usage"], usage(0));
    assert_eq!(server.post(CHAT, &hello(json!({}))).json(200)["usage"], usage(prompt - 1));

    let chunks = server.post(CHAT, &hello(json!({"stream": true}))).events();
    assert!(chunks.iter().all(|chunk| chunk.get("usage").is_none() && chunk["choices"][0]["index"] == 0));
    assert_eq!(chunks[0]["choices"][0]["delta"], json!({"role": "assistant"}));
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "stop");
}

#[test]
fn an_empty_reply_is_an_empty_string() {
    let server = Server::start(json!([{"reply": ""}]));
    assert_eq!(choice(&server, json!({}))["message"]["content"], "");
}

#[test]
fn reasoning_is_switched_by_effort_or_by_kwargs() {
    let server = Server::start(json!([{"ends_with": "</think>", "reply": "No"}, {"reply": "Hm</think>Yes"}]));
    let thought = json!({"role": "assistant", "content": "Yes", "reasoning_content": "Hm"});
    let plain = json!({"role": "assistant", "content": "No"});
    for (more, message) in [
        (json!({"reasoning_effort": "minimal"}), &thought),
        (json!({"reasoning_effort": "xhigh"}), &thought),
        (json!({"reasoning_effort": "none"}), &plain),
        (json!({"chat_template_kwargs": {"thinking": true}}), &thought),
        (json!({"chat_template_kwargs": {"reasoning_effort": "high"}}), &thought),
        (json!({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": false}}), &plain),
    ] {
        assert_eq!(&choice(&server, more.clone())["message"], message, "{more}");
    }
}

#[test]
fn kwargs_reach_a_template() {
    let server = Server::behind(Case::Qwen4Exp, Settings::default(), json!([{"reply": "A"}]), |queue| queue);
    choice(&server, json!({}));
    assert!(server.prompt().ends_with("<think>\n"));
    choice(&server, json!({"chat_template_kwargs": {"enable_thinking": false, "unused": 1}}));
    assert!(server.prompt().ends_with("</think>\n\n"));
}

#[test]
fn a_call_names_itself_once_and_then_only_its_index() {
    let server = Server::start(json!([{"reply": CALLS}]));
    let whole = choice(&server, json!({"tools": tools(), "tool_choice": "auto"}));
    assert_eq!((&whole["finish_reason"], &whole["message"]["content"]), (&json!("tool_calls"), &Value::Null));
    let calls = whole["message"]["tool_calls"].as_array().unwrap();
    let read = |call: &Value| {
        let arguments = call["function"]["arguments"].as_str().unwrap();
        json!([call["type"], call["function"]["name"], serde_json::from_str::<Value>(arguments).unwrap()])
    };
    let expected = json!([["function", "weather", {"city": "Köln"}], ["function", "time", {}]]);
    assert_eq!(calls.iter().map(read).collect::<Value>(), expected);
    assert_ne!(calls[0]["id"], calls[1]["id"]);

    let chunks = server.post(CHAT, &hello(json!({"tools": tools(), "stream": true}))).events();
    let mut opened = 0;
    for delta in chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].get(0)) {
        let arguments = delta["function"]["arguments"].as_str().unwrap();
        if delta["index"] == opened {
            assert!(delta["id"].is_string() && delta["function"]["name"].is_string());
            opened += 1;
        } else {
            assert_eq!(delta, &json!({"index": opened - 1, "function": {"arguments": arguments}}));
        }
    }
    assert_eq!(opened, 2);
}

#[test]
fn a_call_that_was_cut_ends_with_length_and_can_be_replayed() {
    let server = Server::start(json!([{"reply": CALLS}]));
    let limit = server.queue.tokenizer.encode(CALLS.split_once("ln<").unwrap().0).unwrap().len();
    let cut = choice(&server, json!({"tools": tools(), "max_tokens": limit}));
    assert_eq!(cut["finish_reason"], "length");
    let call = &cut["message"]["tool_calls"][0];
    assert!(call["function"]["arguments"].as_str().unwrap().ends_with("Kö"));
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Invalid JSON"});
    choice(&server, json!({"messages": [{"role": "user", "content": "Hello"}, cut["message"], result]}));
    assert!(server.prompt().contains("Kö"));
}

#[test]
fn tool_choices_are_followed() {
    let server = Server::start(json!([{"reply": CALLS}]));
    let names = |more: Value| {
        let more = crate::rig::with(&json!({"tools": tools(), "temperature": 0, "max_tokens": 300}), more);
        let calls = choice(&server, more)["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
        calls.iter().map(|call| call["function"]["name"].clone()).collect::<Value>()
    };
    let time = json!({"type": "function", "function": {"name": "time"}});
    assert_eq!(names(json!({"tool_choice": "none"})), json!([]));
    assert_eq!(names(json!({"tool_choice": "required"})), json!(["weather", "time"]));
    assert_eq!(names(json!({"parallel_tool_calls": false})), json!(["weather"]));
    assert_eq!(names(json!({"tool_choice": time}))[0], "time");
    assert!(server.prompt().contains("weather"));
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [time]}});
    assert_eq!(names(json!({"tool_choice": allowed}))[0], "time");
    assert!(!server.prompt().contains("weather"));
}

#[test]
fn a_response_format_overrules_the_model() {
    let server = Server::start(json!([{"reply": "No JSON"}]));
    let content = |format| {
        choice(&server, json!({"response_format": format, "temperature": 0, "max_tokens": 40}))["message"]["content"]
            .take()
    };
    let schema = json!({"name": "n", "strict": true, "schema": {"enum": ["only"]}});
    assert_eq!(content(json!({"type": "text"})), "No JSON");
    assert!(content(json!({"type": "json_object"})).as_str().unwrap().trim_start().starts_with('{'));
    assert_eq!(
        content(json!({"type": "json_schema", "json_schema": schema})).as_str().unwrap().trim(),
        "\"only\""
    );
}

#[test]
fn every_spelling_of_a_history_gives_one_prompt() {
    let server = Server::start(json!([{"reply": "A"}]));
    let prompt = |messages| {
        choice(&server, json!({"messages": messages, "tools": tools(), "reasoning_effort": "low"}));
        server.prompt()
    };
    let plain = prompt(json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One\n\nTwo"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask first.", "tool_calls": [
            {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}},
        ]},
        {"role": "tool", "tool_call_id": "c", "content": "Snow"},
    ]));
    assert!(
        ["Be brief.", "One\n\nTwo", "Ask first.", "Oslo", "Snow"].iter().all(|text| plain.contains(text))
    );
    assert!(
        plain.contains(r#"{"name": "weather", "parameters": {"type": "object", "properties""#),
        "{plain}"
    );
    let text = |text| json!({"type": "text", "text": text});
    let replayed = prompt(json!([
        {"role": "developer", "content": [text("Be brief.")]},
        {"role": "user", "name": "ada", "content": [text("One"), text("Two")]},
        {"role": "assistant", "content": null, "reasoning": "Ask first.", "reasoning_content": null,
         "refusal": null, "annotations": null, "audio": null, "function_call": null, "parsed": null,
         "tool_calls": [{"id": "c", "index": 0, "function":
            {"name": "weather", "arguments": {"city": "Oslo"}, "parsed_arguments": null}}]},
        {"role": "tool", "tool_call_id": "c", "content": [text("Snow")]},
    ]));
    assert_eq!(replayed, plain);
}

#[test]
fn a_last_assistant_message_is_continued_only_on_request() {
    let server = Server::start(json!([{"reply": "A"}]));
    let messages = json!([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well"}]);
    for continued in [false, true] {
        choice(&server, json!({"messages": messages, "continue_final_message": continued}));
        assert_eq!(server.prompt().ends_with("Well"), continued);
    }
}

#[test]
fn limits_and_stop_strings_end_a_reply() {
    let server = Server::start(json!([{"reply": "ABCDEF"}]));
    for (more, content, finish) in [
        (json!({"max_tokens": 2}), "AB", "length"),
        (json!({"max_tokens": 2, "max_completion_tokens": 3.0}), "ABC", "length"),
        (json!({"max_tokens": u64::MAX}), "ABCDEF", "stop"),
        (json!({"stop": "CD"}), "AB", "stop"),
        (json!({"stop": ["", "FG", "E"]}), "ABCD", "stop"),
        (json!({"stop": ["FG"]}), "ABCDEF", "stop"),
        (json!({"ignore_eos": true, "max_tokens": 20, "logprobs": true}), "ABCDEF", "length"),
    ] {
        let choice = choice(&server, more.clone());
        assert_eq!(
            json!([choice["message"]["content"], choice["finish_reason"]]),
            json!([content, finish]),
            "{more}"
        );
    }
}

#[test]
fn a_prompt_beyond_the_context_is_refused_in_the_words_that_agents_look_for() {
    let server = Server::start(json!([{"reply": "A", "repeat": true}]));
    let of_length = |length| json!([{"role": "user", "content": "x".repeat(length)}]);
    let fits = server.post(CHAT, &hello(json!({"messages": of_length(CONTEXT - 20), "max_tokens": 32000})));
    let fits = fits.json(200);
    assert_eq!(fits["choices"][0]["finish_reason"], "length");

    let tokens = fits["usage"]["prompt_tokens"].as_u64().unwrap() + 100;
    let long = server.post(CHAT, &hello(json!({"messages": of_length(CONTEXT + 80), "stream": true})));
    let error = &long.json(400)["error"];
    assert_eq!(
        json!([error["type"], error["code"]]),
        json!(["invalid_request_error", "context_length_exceeded"])
    );
    let message = error["message"].as_str().unwrap();
    assert!(
        message.contains("maximum context length is 8192 tokens") && message.contains(&format!(" {tokens} "))
    );
}

#[test]
fn every_token_has_its_logprobs() {
    let server = Server::start(json!([{"reply": "H</think>é"}]));
    let more = json!({"reasoning_effort": "low", "logprobs": true, "top_logprobs": 2});
    let answer = both_ways(&server, CHAT, &hello(more));
    let entries = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(answer["usage"]["completion_tokens"], entries.len());
    assert_eq!(answer["usage"]["completion_tokens_details"]["reasoning_tokens"], 2);
    let spelled: Value = entries[..4].iter().map(|entry| json!([entry["token"], entry["bytes"]])).collect();
    assert_eq!(
        spelled,
        json!([["H", [72]], ["</think>", b"</think>"], ["\u{fffd}", [0xc3]], ["\u{fffd}", [0xa9]]])
    );
    for entry in entries {
        let [first, second] = &entry["top_logprobs"].as_array().unwrap()[..] else { panic!("{entry}") };
        assert_eq!((&first["bytes"], &first["logprob"]), (&entry["bytes"], &entry["logprob"]));
        assert!(first["logprob"].as_f64().unwrap().abs() < 1e-6);
        assert_eq!(second["logprob"], -script::LOGIT);
    }
    let bare = choice(&server, json!({"logprobs": true}));
    assert_eq!(bare["logprobs"]["content"][0]["top_logprobs"], json!([]));
}

#[test]
fn sampling_settings_reach_the_sampler() {
    let server = Server::start(json!([{"reply": "A", "repeat": true}]));
    // The bias leaves B a little less likely than A.
    let text = |more| {
        let base = json!({"max_tokens": 32, "seed": -7, "temperature": 1, "logit_bias": {"66": 39.5}});
        choice(&server, crate::rig::with(&base, more))["message"]["content"].as_str().unwrap().to_owned()
    };
    let drawn = text(json!({"top_k": -1}));
    assert!(drawn.contains('A') && drawn.contains('B'));
    assert_eq!(text(json!({})), drawn);
    assert_ne!(text(json!({"seed": u64::MAX})), drawn);
    for greedy in
        [json!({"temperature": 0}), json!({"top_k": 1}), json!({"top_p": 0.5}), json!({"min_p": 0.9})]
    {
        assert_eq!(text(greedy), "A".repeat(32));
    }
    assert!(text(json!({"temperature": 0, "presence_penalty": 1})).starts_with("ABAA"));
    assert!(text(json!({"temperature": 0, "frequency_penalty": 1})).starts_with("ABAB"));
    assert!(text(json!({"temperature": 0, "repetition_penalty": 1.5})).starts_with("ABAA"));
}

#[test]
fn choices_differ_share_one_prompt_and_are_introduced_in_order() {
    let server = Server::start(json!([{"reply": "A", "repeat": true}]));
    let more = json!({"n": 3, "seed": 1, "max_tokens": 32, "logit_bias": {"66": 40}, "logprobs": true});
    both_ways(&server, CHAT, &hello(more.clone()));
    let answer = server.post(CHAT, &hello(more.clone())).json(200);
    let text = |index: usize| &answer["choices"][index]["message"]["content"];
    assert!(text(0) != text(1) && text(1) != text(2) && answer["choices"][2]["index"] == 2);
    let prompt = server.queue.tokenizer.encode(&server.prompt()).unwrap().len();
    assert_eq!(answer["usage"]["total_tokens"], prompt + 96);
    assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], prompt - 1);

    let chunks = server.post(CHAT, &crate::rig::with(&hello(more), json!({"stream": true}))).events();
    assert!((0..3).all(|index| chunks[index]["choices"][0]["index"] == index));
}
