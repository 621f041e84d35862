use std::sync::{Arc, Mutex};

use forebay_scheduler::{Figure, Job, Queue, Refusal};
use forebay_server::Settings;
use forebay_testbed::Case;
use serde_json::json;

use crate::rig::{CONTEXT, Server, eventually};
use crate::{CHAT, COMPLETIONS};

#[test]
fn a_router_finds_what_it_asks_a_worker_for() {
    let server = Server::start(json!([]));
    assert_eq!(server.get("/health").json(200), json!({"status": "ok"}));
    assert_eq!(server.get("/version").json(200)["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(server.ask("HEAD /", &[], "").status, 200);
    for path in ["/server_info", "/loads", "/v1/loads"] {
        assert_eq!(server.get(path).json(404)["error"]["code"], "not_found");
    }
}

#[test]
fn the_model_is_listed_and_answers_to_any_name() {
    let server = Server::start(json!([]));
    let card = server.get("/v1/models/scripted").json(200);
    assert_eq!(
        json!([card["id"], card["object"], card["type"], card["max_model_len"]]),
        json!(["scripted", "model", "model", CONTEXT])
    );
    let list = server.get("/v1/models?limit=1000").json(200);
    assert_eq!(json!([list["object"], list["data"], list["has_more"]]), json!(["list", [card], false]));
    for path in ["/v1/models/org/name", "/v1/models/org%2Fname"] {
        assert_eq!(server.get(path).json(200)["id"], "org/name");
    }
    server.get("/v1/models/%ff").json(404);
}

#[test]
fn wrong_routes_and_methods_get_the_error_shape_of_their_api() {
    let server = Server::start(json!([]));
    let anthropic = ["anthropic-version: 2023-06-01"];
    for (target, headers, status, is_anthropic) in [
        ("GET /v1/chat/completions", &anthropic[..], 405, false),
        ("GET /v1/messages", &[], 405, true),
        ("POST /v1/messages/batches", &[], 404, true),
        ("GET /v1/files", &[], 404, false),
        ("GET /v1/files", &anthropic, 404, true),
        ("DELETE /metrics", &[], 405, false),
    ] {
        let answer = server.ask(target, headers, "");
        let body = answer.json(status);
        assert!(body["error"]["message"].is_string() && body["error"]["type"].is_string());
        assert_eq!((body["type"] == "error", body["error"]["code"].is_null()), (is_anthropic, is_anthropic));
        assert_eq!(answer.header("allow").is_some(), status == 405, "{target}");
    }
}

#[test]
fn metrics_count_requests_and_show_the_queue() {
    struct Tiered(Arc<dyn Queue>);
    impl Queue for Tiered {
        fn submit(&self, job: Job) -> Result<(), Refusal> {
            self.0.submit(job)
        }

        fn figures(&self) -> Vec<Figure> {
            let figure = |name, tier, value| Figure { name, help: "Help.", tier, value };
            vec![
                figure("hits_total", Some("ram"), 1.0),
                figure("hits_total", Some("disk"), 2.0),
                figure("pages", None, 0.5),
            ]
        }
    }
    let wrap = |queue| Arc::new(Tiered(queue)) as Arc<dyn Queue>;
    let server = Server::behind(Case::DeepseekV4, Settings::default(), json!([{"reply": "AB"}]), wrap);
    for stream in [false, true] {
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": "XXXXX", "stream": stream})).status, 200);
    }
    server.post(CHAT, &json!({})).json(400);
    server.get("/private-path").json(404);

    let page = server.get("/metrics").body;
    for line in [
        r#"forebay_http_requests_total{route="/v1/completions",status="200"} 2"#,
        r#"forebay_http_requests_total{route="/v1/chat/completions",status="400"} 1"#,
        r#"forebay_http_requests_total{route="other",status="404"} 1"#,
        "forebay_http_prompt_tokens_total 10",
        "forebay_http_cached_tokens_total 4",
        "forebay_http_reply_tokens_total 6",
        "forebay_time_to_first_token_seconds_count 2",
        "forebay_request_duration_seconds_count 2",
        "# TYPE forebay_hits counter",
        r#"forebay_hits_total{tier="disk"} 2.0"#,
        "# TYPE forebay_pages gauge",
        "forebay_pages 0.5",
        "# EOF",
    ] {
        assert_eq!(page.lines().filter(|&written| written == line).count(), 1, "{line} in {page}");
    }
}

#[test]
fn the_log_has_a_line_for_each_request_and_nothing_that_was_said() {
    struct Lines(Mutex<Vec<String>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            self.0.lock().unwrap().push(record.args().to_string());
        }

        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Debug);

    let server = Server::start(json!([{"reply": "SECRET"}]));
    server.get("/SECRET").json(404);
    server.get("/v1/models/SECRET?SECRET").json(200);
    server.post(COMPLETIONS, &json!({"prompt": "X", "logit_bias": {"SECRET": 1}})).json(400);
    server
        .post(COMPLETIONS, &json!({"model": "SECRET", "prompt": "SECRET".repeat(37), "stream": true}))
        .events();
    let count = |text| LINES.0.lock().unwrap().iter().filter(|line| line.contains(text)).count();
    eventually(|| count("/v1/completions 200 prompt=222 cached=0 reply=7 first_token=") == 1);
    assert!(count("/v1/completions 400 error=invalid_request total=") > 0);
    assert_eq!(count("SECRET"), 0);
}
