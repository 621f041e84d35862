use forebay_server::Settings;
use serde_json::json;

use crate::rig::Server;

const BROWSER: &str = "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

#[test]
fn only_a_client_that_asks_for_json_gets_no_page() {
    let server = Server::start(json!([]));
    for headers in [&[][..], &["Accept: */*"], &[BROWSER]] {
        let page = server.ask("GET /", headers, "");
        assert_eq!((page.status, page.header("content-type")), (200, Some("text/html; charset=utf-8")));
        assert!(page.header("content-security-policy").unwrap().starts_with("default-src 'none';"));
    }
    let answer = server.ask("GET /", &["Accept: application/json, */*;q=0.1"], "");
    assert_eq!((&answer.json(200)["name"], answer.header("vary")), (&json!("forebay"), Some("accept")));
}

#[test]
fn the_page_and_each_of_its_files_need_no_key_but_the_status_does() {
    let server = Server::with(Settings { api_key: Some("sesame".into()), ..Settings::default() }, json!([]));
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/page")).unwrap().map(Result::unwrap)
    {
        let name = entry.file_name().into_string().unwrap();
        let target = if name == "index.html" { "GET /".into() } else { format!("GET /page/{name}") };
        let answer = server.ask(&target, &[BROWSER], "");
        assert_eq!((answer.status, answer.body), (200, std::fs::read_to_string(entry.path()).unwrap()));
    }
    for target in ["GET /status", "GET /page/../status", "GET /page/", "POST /"] {
        server.ask(target, &[BROWSER], "").json(401);
    }
    let status = server.ask("GET /status", &["x-api-key: sesame"], "").json(200);
    assert_eq!(json!([status["model"], status["figures"]]), json!(["scripted", {"replies_running": 0.0}]));
}
