//! One server's state fetched by another, with the test as the router and as the network between them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use forebay_testbed::Case;
use serde_json::{Value, json};

use super::{CHAT, Server, cached, outcome, tools, words};
use crate::Place;

const FIELD: &str = "kv_transfer_params";
const FLAGS: &str = "--device cpu --context 2048";

fn request(seed: u64, letters: usize) -> Value {
    let messages =
        json!([{ "role": "user", "content": words(&mut fastrand::Rng::with_seed(seed), letters) }]);
    json!({ "messages": messages, "seed": seed, "max_tokens": 6, "logprobs": true, "top_logprobs": 3 })
}

fn with(request: &Value, params: Value) -> Value {
    let mut request = request.clone();
    request[FIELD] = params;
    request
}

/// Has the prompt computed and held, and returns the request for the decode worker.
fn prefill(server: &Server, route: &str, request: &Value) -> Value {
    with(request, server.post(route, &with(request, json!({ "do_remote_decode": true })))[FIELD].take())
}

fn state_url(server: &Server, request: &Value) -> String {
    format!("{}/handoff/{}/0", server.url, request[FIELD]["remote_ids"][0].as_str().unwrap())
}

#[track_caller]
fn holds_nothing(server: &Server) {
    let names =
        ["handoffs_held", "handoffs_arriving", "state_pages_used", "state_slots_used", "http_requests_open"];
    let deadline = Instant::now() + Duration::from_secs(60);
    while names.iter().any(|name| server.metric(name) != 0.0) {
        assert!(Instant::now() < deadline, "{:?}", names.map(|name| (name, server.metric(name))));
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

fn was_called(listener: &TcpListener) -> bool {
    listener.set_nonblocking(true).unwrap();
    listener.accept().is_ok()
}

/// Reads a request's head, and returns its connection.
fn accept(listener: &TcpListener) -> TcpStream {
    let (socket, _) = listener.accept().unwrap();
    BufReader::new(&socket).lines().map(Result::unwrap).find(String::is_empty).unwrap();
    socket
}

#[test]
fn a_reply_is_that_of_one_server_and_any_server_takes_either_role() {
    for (case, precision) in [(Case::DeepseekV4Gguf, "exact"), (Case::Qwen4ExpGguf, "fast")] {
        let (place, flags) = (Place::new(case), format!("{FLAGS} --precision {precision}"));
        let (alone, first) = (Server::new(&place, &flags), Server::new(&place, &flags));
        let second = Server::new(&place, &format!("{flags} --peer http://localhost:1 --peer {}/", first.url));
        let third = Server::new(&place, &format!("{flags} --peer {}", second.url));

        let (mut turn, mut calls, mut choices) = (request(1, 300), request(2, 10), request(3, 10));
        let opening = turn.clone();
        turn["messages"].as_array_mut().unwrap().extend([
            json!({ "role": "assistant", "content": "Well." }),
            json!({ "role": "user", "content": "Go on." }),
        ]);
        (calls["tools"], calls["tool_choice"], calls["max_tokens"]) = (tools(), "required".into(), 20.into());
        for request in [&opening, &turn, &calls] {
            let (reply, expected) =
                (second.post(CHAT, &prefill(&first, CHAT, request)), alone.post(CHAT, request));
            assert_eq!((outcome(&reply), &reply["usage"]), (outcome(&expected), &expected["usage"]));
            assert_eq!(cached(&reply) > 256, request == &turn);
        }
        assert_eq!(second.metric("prefill_tokens_total"), 3.0);
        assert_eq!(second.metric("cached_tokens_total"), 256.0);
        assert_eq!(first.metric("generated_tokens_total"), 0.0);

        let mut handed = prefill(&second, CHAT, &choices);
        (handed["n"], choices["n"]) = (3.into(), 3.into());
        assert_eq!(outcome(&third.post(CHAT, &handed)), outcome(&alone.post(CHAT, &choices)));
        let texts = json!({ "prompt": ["one prompt", "x", "and another"], "seed": 1, "logprobs": 1 });
        let reply = third.post("/v1/completions", &prefill(&second, "/v1/completions", &texts));
        assert_eq!(reply["choices"], alone.post("/v1/completions", &texts)["choices"]);
        assert_eq!(third.metric("prefill_tokens_total"), 6.0);

        for server in [first, second, third] {
            holds_nothing(&server);
            assert!(!server.stop().contains("failed"));
        }
    }
}

#[test]
fn whatever_the_network_does_the_prompt_is_computed_instead() {
    let (place, (peer, url), (elsewhere, other_url)) = (Place::new(Case::DeepseekV4Gguf), listen(), listen());
    let source = Server::new(&place, FLAGS);
    let decode = Server::new(&place, &format!("{FLAGS} --peer {url}"));
    let impatient = Server::new(&place, &format!("{FLAGS} --peer {url} --peer-timeout 1"));
    let hasty = Server::new(&place, &format!("{FLAGS} --peer {url} --hold-time 1"));

    let ok = |body: &[u8]| [b"HTTP/1.1 200 OK\r\n\r\n", body].concat();
    let flip = |mut state: Vec<u8>, index: usize| {
        state[index] ^= 0x40;
        ok(&state)
    };
    let redirect = format!("HTTP/1.1 307 Elsewhere\r\nLocation: {other_url}/\r\nContent-Length: 0\r\n\r\n");
    type Answer<'a> = &'a dyn Fn(Vec<u8>) -> Vec<u8>;
    // The server, the answer to its fetch, whether the connection then stays open, and the cause in its log.
    let cases: [(&Server, Answer, bool, &str); 9] = [
        (&decode, &|state| ok(&state[..state.len() - 1]), false, "cut short"),
        (&decode, &|state| flip(state, 5000), true, "checksum is wrong"),
        (&decode, &|state| flip(state, 3), true, "a piece is too long"),
        (&decode, &|_| redirect.clone().into(), true, "status 307"),
        (&decode, &|_| b"no HTTP\r\n\r\n".into(), true, "cannot be reached"),
        (&decode, &|_| Vec::new(), false, "cannot be reached"),
        (&impatient, &|_| Vec::new(), true, "stalled"),
        (&impatient, &|state| ok(&state[..state.len() / 2]), true, "stalled"),
        (&hasty, &|_| ok(&[0; 40]), true, "within --hold-time"),
    ];
    for (index, (server, answer, stays_open, _)) in cases.iter().enumerate() {
        let request = request(index as u64, 30);
        let (mut handed, mut state) = (prefill(&source, CHAT, &request), Vec::new());
        let held = source.agent.get(state_url(&source, &handed)).call().unwrap();
        held.into_body().into_reader().read_to_end(&mut state).unwrap();
        // A slow machine may have put empty frames first.
        state.drain(..state.iter().position(|&byte| byte != 0).unwrap());
        handed[FIELD]["remote_url"] = url.clone().into();
        let reply = std::thread::scope(|scope| {
            let reply = scope.spawn(|| server.post(CHAT, &handed));
            let mut socket = accept(&peer);
            // The server hangs up as soon as it sees a fault.
            let _ = socket.write_all(&answer(state));
            if *stays_open {
                let _ = socket.read(&mut [0]);
            }
            drop(socket);
            reply.join().unwrap()
        });
        assert_eq!(outcome(&reply), outcome(&source.post(CHAT, &request)));
    }
    assert!(!was_called(&elsewhere));

    let causes =
        |of: &Server| Vec::from_iter(cases.iter().filter(|it| std::ptr::eq(it.0, of)).map(|it| it.3));
    let causes: [Vec<&str>; 3] = [&decode, &impatient, &hasty].map(causes);
    for (server, causes) in [decode, impatient, hasty].into_iter().zip(causes) {
        failed_because(server, &causes);
    }
}

/// Stops a server whose hand-offs have all failed, for these causes.
#[track_caller]
fn failed_because(server: Server, causes: &[&str]) {
    holds_nothing(&server);
    let counts = ["handoff_failures_total", "handoffs_received_total"].map(|name| server.metric(name));
    assert_eq!(counts, [causes.len() as f64, 0.0]);
    let log = server.stop();
    let lines =
        Vec::from_iter(log.lines().filter(|line| line.contains("so this worker computes the prompt")));
    let agree = lines.iter().zip(causes).all(|(line, cause)| line.contains(cause));
    assert!(agree && lines.len() == causes.len(), "{causes:?}: {log}");
}

#[test]
fn a_client_cannot_make_a_worker_call_anyone_but_its_peers() {
    let (place, (peer, url), (stranger, other)) = (Place::new(Case::Granite), listen(), listen());
    let (server, id) = (Server::new(&place, &format!("{FLAGS} --peer {url}")), "ab".repeat(16));
    let params =
        |url: &str, ids: Value| json!({ "do_remote_prefill": true, "remote_url": url, "remote_ids": ids });
    let cases = [
        (params(&other, json!([id])), "not among this worker's --peer"),
        (params(&format!("{url}@{}", &other["http://".len()..]), json!([id])), "no `remote_url`"),
        (params(&format!("{url}/v1/models?"), json!([id])), "no `remote_url`"),
        (params(&format!("{url}\nforged"), json!([id])), "no `remote_url`"),
        (params(&url, json!([])), "no id"),
        (json!({ "do_remote_prefill": true, "remote_host": "127.0.0.1" }), "no `remote_url`"),
    ];
    for (index, (params, _)) in cases.iter().enumerate() {
        let request = request(index as u64, 10);
        let reply = server.post(CHAT, &with(&request, params.clone()));
        assert_eq!(outcome(&reply), outcome(&server.post(CHAT, &request)));
    }

    let mut streamed = with(&request(0, 10), json!({ "do_remote_decode": true }));
    streamed["stream"] = true.into();
    let refused = [params(&url, json!(["../../v1/models"])), params(&url, json!(id)), json!(7)];
    for request in refused.map(|params| with(&request(0, 10), params)).into_iter().chain([streamed]) {
        let mut response = server.send(CHAT, &request);
        assert!(response.status() == 400 && response.body_mut().read_to_string().unwrap().contains(FIELD));
    }
    failed_because(server, &cases.map(|(_, cause)| cause));
    assert!(!was_called(&stranger) && !was_called(&peer));
    place.fail("serve --peer https://localhost/v1", &["--peer", "http://HOST:PORT"]);
}

#[test]
fn state_under_another_key_is_refused() {
    let [place, altered] = [(); 2].map(|()| Place::new(Case::DeepseekV4Gguf));
    forebay_testbed::overwrite(
        &altered.model,
        std::fs::metadata(&altered.model).unwrap().len() / 2,
        &[0; 64],
    );
    let others = [(&place, "--precision exact"), (&place, "--index-topk 3"), (&altered, "")]
        .map(|(place, flags)| Server::new(place, &format!("{FLAGS} {flags}")));
    let peers = String::from_iter(others.iter().map(|it| format!(" --peer {}", it.url)));
    let (alone, decode) = (Server::new(&place, FLAGS), Server::new(&place, &format!("{FLAGS}{peers}")));
    for (seed, other) in others.iter().enumerate() {
        let request = request(seed as u64, 40);
        let reply = decode.post(CHAT, &prefill(other, CHAT, &request));
        assert_eq!(outcome(&reply), outcome(&alone.post(CHAT, &request)));
        holds_nothing(other);
    }
    failed_because(decode, &["under another key"; 3]);
}

#[test]
fn state_is_given_out_once_for_the_api_key_until_it_expires() {
    let place = Place::new(Case::Granite);
    let source = Server::with_key(&place, FLAGS, "sesame");
    let brief = Server::with_key(&place, &format!("{FLAGS} --hold-time 1"), "sesame");
    let flags = format!("{FLAGS} --peer {} --peer {}", source.url, brief.url);
    let [right, wrong, late] =
        ["sesame", "barley", "sesame"].map(|key| Server::with_key(&place, &flags, key));

    let (request, other) = (request(1, 30), request(2, 30));
    let (handed, unclaimed) = (prefill(&source, CHAT, &request), prefill(&brief, CHAT, &other));
    assert_ne!(prefill(&brief, CHAT, &other)[FIELD]["remote_ids"], unclaimed[FIELD]["remote_ids"]);
    assert_eq!(source.agent.get(state_url(&source, &handed)).call().unwrap().status(), 401);
    let replies = [&wrong, &right, &late].map(|server| outcome(&server.post(CHAT, &handed)));
    assert_eq!(replies, [(); 3].map(|()| outcome(&source.post(CHAT, &request))));
    assert_eq!(right.metric("prefill_tokens_total"), 1.0);
    failed_because(wrong, &["refuses the key"]);

    holds_nothing(&brief);
    assert_eq!(brief.metric("handoffs_expired_total"), 2.0);
    assert_eq!(outcome(&late.post(CHAT, &unclaimed)), outcome(&source.post(CHAT, &other)));
    failed_because(late, &["does not hold the state"; 2]);
    assert!(brief.stop().contains("no worker fetched it within --hold-time"));
    assert!(!source.stop().contains(handed[FIELD]["remote_ids"][0].as_str().unwrap()));
}

#[test]
fn a_request_with_more_prompts_than_room_does_not_wait_for_itself() {
    let place = Place::new(Case::DeepseekV4Gguf);
    // Its layers are split otherwise, which state does not show.
    let first = Server::new(
        &place,
        "--device cpu,cpu --parallel 2 --prefix-cache 0 --peer-timeout 600 --hold-time 600",
    );
    let second = Server::new(&place, &format!("{FLAGS} --peer {}", first.url));
    let prompts: Vec<_> = (0..5).map(|seed| words(&mut fastrand::Rng::with_seed(seed), 20)).collect();
    let texts = json!({ "prompt": prompts, "seed": 1, "logprobs": 1, "max_tokens": 4 });
    let started = Instant::now();
    let reply = second.post("/v1/completions", &prefill(&first, "/v1/completions", &texts));
    assert!(started.elapsed() < Duration::from_secs(600), "it waited for the timeout");
    assert_eq!(reply["choices"], first.post("/v1/completions", &texts)["choices"]);
    assert_eq!(["handoffs_received_total", "handoff_failures_total"].map(|it| second.metric(it)), [2.0, 3.0]);
}
