use std::thread;
use std::time::Duration;

use forebay_server::Settings;
use serde_json::json;

use crate::COMPLETIONS;
use crate::rig::{CONTEXT, Server};

const TARGET: &str = "POST /v1/completions";
const BODY_LIMIT: usize = (4 << 20) + 16 * CONTEXT;

fn server() -> Server {
    Server::start(json!([{"reply": "A"}]))
}

/// A valid request of this length.
fn padded(length: usize) -> String {
    let request = r#"{"prompt": "X"}"#;
    " ".repeat(length - request.len()) + request
}

fn chunked(body: &str) -> String {
    format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len())
}

#[test]
fn a_body_that_is_no_json_object_is_refused() {
    let server = server();
    for body in [
        &b""[..],
        b"{",
        b"[]",
        b"null",
        b"{} {}",
        b"{\"prompt\": \"\xff\"}",
        b"\"\\ud8",
        b"]]",
        b"{\"n\": 1e999}",
    ] {
        assert_eq!(server.ask(TARGET, &[], body).json(400)["error"]["type"], "invalid_request_error");
    }
    server.ask(TARGET, &["Content-Encoding: gzip"], padded(20)).json(415);
    server.ask(TARGET, &["Transfer-Encoding: chunked"], "not a length\r\n").json(400);
    let mut client = server.connect();
    client.write("\x16\x03\x01 not HTTP\r\n\r\n");
    assert_eq!(client.head().status, 400);
}

#[test]
fn a_bom_and_half_a_surrogate_pair_are_accepted() {
    let server = server();
    server.ask(TARGET, &[], "\u{feff}{\"prompt\":\r\n\"\\ud83e\\udd80 \\ud83e\"}\r\n").json(200);
    assert_eq!(server.prompt(), "🦀 \u{fffd}");
}

#[test]
fn the_size_of_a_body_is_limited_however_it_is_framed() {
    let server = server();
    for (length, status) in [(BODY_LIMIT, 200), (BODY_LIMIT + 1, 413)] {
        server.ask(TARGET, &[], padded(length)).json(status);
        server.ask(TARGET, &["Transfer-Encoding: chunked"], chunked(&padded(length))).json(status);
    }
    let error = server.ask(TARGET, &["Content-Length: 1000000000000000"], "").json(413);
    assert!(error["error"]["message"].as_str().unwrap().contains(&BODY_LIMIT.to_string()));
    assert_eq!(server.ask(TARGET, &[&format!("X-Long: {}", "x".repeat(40_000))], "").status, 431);
}

#[test]
fn nesting_and_the_number_of_values_are_limited() {
    let server = server();
    let beside = |value: String| server.ask(TARGET, &[], format!(r#"{{"prompt": "[[[X", "x": {value}}}"#));
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    beside(nested(99)).json(200);
    assert!(beside(nested(100)).json(400)["error"]["message"].as_str().unwrap().contains("100 deep"));
    beside(nested(500_000)).json(400);
    beside(format!("[{}0]", "0,".repeat(500_000))).json(413);
    beside(format!("[{}0]", "{},".repeat(100_000))).json(413);
    server.post(COMPLETIONS, &json!({"prompt": vec![88; CONTEXT]})).json(200);
}

#[test]
fn bodies_that_do_not_fit_together_take_turns() {
    let server = server();
    // Clients that announce much and send little must hold nobody up.
    let mut idle = [(); 4].map(|()| server.connect());
    idle.iter_mut().for_each(|it| it.request(TARGET, &[&format!("Content-Length: {BODY_LIMIT}")], "{"));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| server.ask(TARGET, &[], padded(BODY_LIMIT)).json(200));
        }
    });
}

#[test]
fn a_queued_request_holds_none_of_the_room_for_bodies() {
    let server = Server::start(json!([{"delay_ms": 600_000}]));
    let body = json!({"prompt": "X", "x": vec![0; 100_000]});
    let _clients = [(); 3].map(|()| server.begin(COMPLETIONS, &body));
    crate::rig::eventually(|| server.queue.running() == 3);
}

#[test]
fn a_client_has_limited_time_to_send_but_not_to_wait() {
    let settings = Settings { receive: Duration::from_secs(1), ..Settings::default() };
    let server = Server::with(settings, json!([{"reply": "A", "delay_ms": 1500}]));
    let mut waiting = server.begin(COMPLETIONS, &json!({"prompt": "X"}));
    let [mut silent, mut in_head, mut in_body] = [(); 3].map(|()| server.connect());
    in_head.write("POST /v1/compl");
    in_body.request(TARGET, &["Content-Length: 100"], "{");
    in_body.answer().json(408);
    assert!(silent.is_closed() && in_head.is_closed() && in_body.is_closed());
    waiting.answer().json(200);
}

#[test]
fn a_reply_too_large_to_gather_is_refused_and_its_room_returns() {
    let server = Server::start(json!([{"reply": "A", "repeat": true, "token_delay_ms": 1}]));
    let ask = |max_tokens| {
        server.post(COMPLETIONS, &json!({"prompt": "X", "n": 8, "logprobs": 20, "max_tokens": max_tokens}))
    };
    assert_eq!(ask(4000).json(400)["error"]["code"], "reply_too_large");
    // This is no small reply, so it needs the room that the first one held.
    ask(20).json(200);
}
