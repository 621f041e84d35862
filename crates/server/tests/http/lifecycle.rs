use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forebay_scheduler::{Figure, Job, Queue, Refusal};
use forebay_server::Settings;
use forebay_testbed::Case;
use serde_json::json;

use crate::rig::{Server, eventually};
use crate::{CHAT, COMPLETIONS, hello};

const FOR_EVER: u64 = 3_600_000;

#[test]
fn headers_come_before_the_first_token() {
    let settings = Settings { keep_alive: Duration::from_millis(FOR_EVER), ..Settings::default() };
    let server = Server::with(settings, json!([{"delay_ms": FOR_EVER}]));
    let head = server.begin(CHAT, &hello(json!({"stream": true}))).head();
    assert_eq!((head.status, head.header("cache-control")), (200, Some("no-cache")));
}

#[test]
fn a_silent_stream_is_kept_alive() {
    let settings = Settings { keep_alive: Duration::from_millis(10), ..Settings::default() };
    // Tokens that are held back for a stop string are as silent as a long prefill.
    let held = json!({"reply": "A", "repeat": true, "token_delay_ms": 5});
    let server = Server::with(settings, json!([{"contains": "X", "delay_ms": FOR_EVER}, held]));
    for prompt in ["X", "Y"] {
        let body = json!({"prompt": prompt, "stream": true, "stop": "A".repeat(1000), "max_tokens": 2000});
        let mut client = server.begin(COMPLETIONS, &body);
        client.head();
        (0..3).for_each(|_| assert_eq!(client.chunk().unwrap(), ": keep-alive\n\n"));
    }
}

#[test]
fn a_client_that_leaves_is_abandoned_without_a_write_to_find_out() {
    let settings = Settings { keep_alive: Duration::from_millis(FOR_EVER), ..Settings::default() };
    let server = Server::with(settings, json!([]));
    for rule in [json!({"delay_ms": FOR_EVER}), json!({"reply": "A", "repeat": true, "token_delay_ms": 100})]
    {
        server.queue.follow(json!([rule]));
        for stream in [false, true] {
            let client = server.begin(CHAT, &hello(json!({"stream": stream, "n": 2})));
            eventually(|| server.queue.running() == 2);
            drop(client);
            eventually(|| server.queue.running() == 0);
        }
    }
    let left = format!("forebay_http_requests_total{{route=\"{CHAT}\",status=\"499\"}} 4\n");
    eventually(|| server.get("/metrics").body.contains(&left));
    assert!(server.get("/metrics").body.contains("forebay_http_requests_open 0"));
}

#[test]
fn a_fault_is_a_500_or_an_error_event() {
    let server = Server::start(json!([{"reply": "AB", "fault": "the disk is gone"}]));
    let error = server.post(CHAT, &hello(json!({}))).json(500);
    assert_eq!(error["error"]["type"], "server_error");
    assert!(error["error"]["message"].as_str().unwrap().contains("the disk is gone"));
    let events = server.post(CHAT, &hello(json!({"stream": true}))).events();
    assert_eq!((&events[2]["choices"][0]["delta"]["content"], &events[3..]), (&json!("B"), &[error][..]));
}

#[test]
fn a_full_queue_says_when_to_retry() {
    let server = Server::start(json!([{"full": true}]));
    let answer = server.post(CHAT, &hello(json!({"stream": true})));
    assert_eq!(answer.json(429)["error"]["type"], "rate_limit_error");
    assert_eq!(answer.header("retry-after"), Some("1"));
}

#[test]
fn a_panic_fails_one_request() {
    struct PanicsOnce(Arc<dyn Queue>, AtomicBool);
    impl Queue for PanicsOnce {
        fn submit(&self, job: Job) -> Result<(), Refusal> {
            assert!(self.1.swap(true, Ordering::SeqCst), "this panic is the test's own");
            self.0.submit(job)
        }

        fn figures(&self) -> Vec<Figure> {
            Vec::new()
        }
    }
    let wrap = |queue| Arc::new(PanicsOnce(queue, false.into())) as Arc<dyn Queue>;
    let server = Server::behind(Case::DeepseekV4, Settings::default(), json!([{"reply": "A"}]), wrap);
    let mut client = server.connect();
    for status in [500, 200] {
        client.request(&format!("POST {CHAT}"), &[], hello(json!({})).to_string());
        client.answer().json(status);
    }
}

#[test]
fn a_stopping_server_finishes_its_replies_and_refuses_the_rest() {
    let settings = Settings { drain: Duration::from_millis(FOR_EVER), ..Settings::default() };
    let rules = json!([{"contains": "X", "delay_ms": FOR_EVER}, {"reply": "ABC", "token_delay_ms": 100}]);
    let server = Server::with(settings, rules);
    let mut idle = server.connect();
    let blocker = server.begin(COMPLETIONS, &json!({"prompt": "X"}));
    let mut clients = [false, true].map(|stream| server.begin(CHAT, &hello(json!({"stream": stream}))));
    eventually(|| server.queue.prompts().len() == 3);

    server.stop();
    eventually(|| server.get("/health").status == 503);
    let refused = server.post(CHAT, &hello(json!({})));
    assert_eq!(
        (&refused.json(503)["error"]["code"], refused.header("retry-after")),
        (&json!("shutting_down"), Some("5"))
    );
    assert_eq!(clients[0].answer().json(200)["choices"][0]["message"]["content"], "ABC");
    assert_eq!(clients[1].answer().events().pop().unwrap()["choices"][0]["finish_reason"], "stop");

    assert!(!server.has_returned());
    drop(blocker);
    eventually(|| server.has_returned());
    assert!(idle.is_closed());
}

#[test]
fn replies_that_outlast_the_drain_end_with_an_error() {
    let settings = Settings { drain: Duration::from_millis(50), ..Settings::default() };
    let server = Server::with(settings, json!([{"delay_ms": FOR_EVER}]));
    let mut clients = [false, true].map(|stream| server.begin(CHAT, &hello(json!({"stream": stream}))));
    eventually(|| server.queue.running() == 2);
    server.stop();
    let error = clients[0].answer().json(503);
    assert_eq!(clients[1].answer().events(), [error]);
    eventually(|| server.has_returned() && server.queue.running() == 0);
}
