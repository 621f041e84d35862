use serde_json::{Value, json};

use crate::rig::Server;
use crate::{COMPLETIONS, both_ways};

#[test]
fn text_and_ids_are_continued_as_they_are() {
    let server = Server::start(json!([{"ends_with": "XY", "reply": "<think>Z"}]));
    for prompt in [json!("XY"), json!([88, 89]), json!(["XY"]), json!([[88, 89]])] {
        let body = json!({"prompt": prompt, "echo": false, "suffix": "", "best_of": 1});
        let answer = both_ways(&server, COMPLETIONS, &body);
        assert_eq!(server.prompt(), "XY");
        assert!(answer["id"].as_str().unwrap().starts_with("cmpl-") && answer["object"] == "text_completion");
        let choice = json!({"index": 0, "text": "<think>Z", "logprobs": null, "finish_reason": "stop"});
        assert_eq!(answer["choices"], json!([choice]));
        assert_eq!(answer["usage"]["total_tokens"], 2 + 3);
    }
}

#[test]
fn the_default_limit_is_sixteen_tokens() {
    let server = Server::start(json!([{"reply": "A", "repeat": true}]));
    for (limit, length) in [(Value::Null, 16), (json!(20), 20)] {
        let answer = both_ways(&server, COMPLETIONS, &json!({"prompt": "X", "max_tokens": limit}));
        assert_eq!(answer["choices"][0]["text"], "A".repeat(length));
        assert_eq!(answer["choices"][0]["finish_reason"], "length");
    }
}

#[test]
fn choices_are_numbered_by_prompt_and_then_by_reply() {
    let server = Server::start(json!([{"contains": "X", "reply": "A", "delay_ms": 20}, {"reply": "BB"}]));
    let body = json!({"prompt": ["XXX", "YYYY"], "n": 2, "best_of": 2});
    let answer = both_ways(&server, COMPLETIONS, &body);
    let texts: Value =
        answer["choices"].as_array().unwrap().iter().map(|it| json!([it["index"], it["text"]])).collect();
    assert_eq!(texts, json!([[0, "A"], [1, "A"], [2, "BB"], [3, "BB"]]));
    let usage = &server.post(COMPLETIONS, &body).json(200)["usage"];
    let counts = [
        &usage["prompt_tokens"],
        &usage["completion_tokens"],
        &usage["prompt_tokens_details"]["cached_tokens"],
    ];
    assert_eq!(counts, [7, 10, 5]);
}

#[test]
fn a_refused_prompt_takes_the_others_with_it() {
    let server = Server::start(json!([{"contains": "X", "delay_ms": 600_000}, {"full": true}]));
    server.post(COMPLETIONS, &json!({"prompt": ["X", "Y"], "stream": true})).json(429);
    assert_eq!(server.prompt(), "X");
    crate::rig::eventually(|| server.queue.running() == 0);
}

#[test]
fn logprobs_have_the_legacy_shape() {
    let server = Server::start(json!([{"reply": "A bé!"}]));
    let answer = both_ways(&server, COMPLETIONS, &json!({"prompt": "X", "logprobs": 2, "max_tokens": 5}));
    let logprobs = &answer["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["A", " b", "bytes:\\xc3", "bytes:\\xa9", "!"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 3, 4, 4]));
    for at in 0..5 {
        let top = logprobs["top_logprobs"][at].as_object().unwrap();
        assert_eq!(
            (top.len(), &top[logprobs["tokens"][at].as_str().unwrap()]),
            (2, &logprobs["token_logprobs"][at])
        );
    }

    // The bias changes the token but not its logprob, and the chosen token is always listed.
    let body = json!({"prompt": "X", "logprobs": 0, "max_tokens": 1, "logit_bias": {"81": 100}});
    let logprobs = &both_ways(&server, COMPLETIONS, &body)["choices"][0]["logprobs"];
    assert_eq!(logprobs["top_logprobs"], json!([{"Q": -40.0}]));
}
