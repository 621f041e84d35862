use forebay_server::Settings;
use serde_json::json;

use crate::rig::Server;
use crate::{CHAT, hello};

fn status(server: &Server, headers: &[&str]) -> u16 {
    let answer = server.ask(&format!("POST {CHAT}"), headers, hello(json!({})).to_string());
    assert!(!answer.headers.iter().any(|header| header.starts_with("access-control")));
    answer.status
}

fn locked() -> Server {
    Server::with(Settings { api_key: Some("sesame".into()), ..Settings::default() }, json!([{"reply": "A"}]))
}

#[test]
fn either_header_may_bring_the_key() {
    let server = locked();
    for (headers, expected) in [
        (&["Authorization: Bearer sesame"][..], 200),
        (&["authorization: bearer  sesame"], 200),
        (&["x-api-key: sesame"], 200),
        (&["Authorization: Bearer other", "x-api-key: sesame"], 200),
        (&["Authorization: Bearer sesame", "x-api-key: other"], 200),
        (&[], 401),
        (&["Authorization: Bearer sesam"], 401),
        (&["Authorization: Bearer sesame1"], 401),
        (&["Authorization: Bearer SESAME"], 401),
        (&["Authorization: Digest sesame"], 401),
        (&["Authorization: Bearer", "x-api-key:"], 401),
        (&["x-api-key: sésame"], 401),
    ] {
        assert_eq!(status(&server, headers), expected, "{headers:?}");
    }
}

#[test]
fn of_the_json_routes_only_health_and_version_need_no_key() {
    let server = locked();
    server.get("/health").json(200);
    server.get("/version").json(200);
    for path in ["/status", "/metrics", "/v1/models", "/v1/models/x", "/nowhere", "/health/../metrics", CHAT]
    {
        let answer = server.get(path);
        assert_eq!(answer.json(401)["error"]["code"], "invalid_api_key");
        assert_eq!(answer.header("www-authenticate"), Some("Bearer"));
    }
    assert_eq!(server.post("/v1/messages", &json!({})).json(401)["type"], "error");
}

#[test]
fn the_key_is_checked_before_the_body_is_read() {
    let server = locked();
    let target = format!("POST {CHAT}");
    let unsent = server.ask(&target, &["Content-Length: 1000", "Expect: 100-continue"], "");
    assert_eq!((unsent.status, unsent.header("connection")), (401, Some("close")));
    // A client that sends all before it reads still gets the answer.
    server.ask(&target, &[], vec![b' '; 3 << 20]).json(401);
}

#[test]
fn a_page_from_elsewhere_is_refused() {
    let server = Server::start(json!([{"reply": "A"}]));
    let own = format!("Origin: http://{}", server.address);
    for (headers, expected) in [
        (&[][..], 200),
        (&["Content-Type: application/x-www-form-urlencoded"], 200),
        (&[&own], 200),
        (&["Host: LocalHost:1", "Origin: http://localhost:1"], 200),
        (&["Host: [::1]:1"], 200),
        (&["Host: host.docker.internal:1"], 200),
        (&["Origin: https://page.example", "Content-Type: text/plain"], 403),
        (&["Origin: null"], 403),
        (&[&own, "Origin: null"], 403),
        (&["Host: localhost:1", "Origin: http://localhost:2"], 403),
        (&["Host: page.example:1", "Origin: http://page.example:1"], 403),
        (&["Host: page.example"], 403),
        (&["Host: localhost.page.example"], 403),
        (&["Host: 127.0.0.1.page.example"], 403),
        (&["Host: "], 403),
    ] {
        assert_eq!(status(&server, headers), expected, "{headers:?}");
    }
    let preflight = ["Origin: https://page.example", "Access-Control-Request-Method: POST"];
    server.ask(&format!("OPTIONS {CHAT}"), &preflight, "").json(403);
}
