//! Starting, stopping and dying.

use std::net::TcpListener;

use forebay_testbed::Case;
use serde_json::{Value, json};

use super::{CHAT, Server, cached, outcome, words};
use crate::Place;

fn request(seed: u64, letters: usize) -> Value {
    let content = words(&mut fastrand::Rng::with_seed(seed), letters);
    json!({ "messages": [{ "role": "user", "content": content }], "seed": 1, "max_tokens": 4, "logprobs": true })
}

fn state_files(place: &Place) -> Vec<String> {
    let files = std::fs::read_dir(place.path("state")).unwrap();
    files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn bad_flags_are_refused_with_a_remedy() {
    let place = Place::new(Case::Granite);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    place.write("file", "");
    place.fail(&format!("serve --port {}", taken.local_addr().unwrap().port()), &["cannot listen", "--port"]);
    place.fail("serve --port 0 --state-dir file/state", &["file/state", "--state-dir"]);
    place.fail("serve --port 0 --api-key=", &["API key is empty"]);
    place.fail("serve --port 0 --parallel 0", &["--parallel"]);
    place.fail(
        "serve --port 0 --device cpu --ram 1GiB --prefix-cache 2GiB",
        &["the prefix cache", "or --prefix-cache"],
    );
    place.fail(
        "serve --port 0 --device cpu --ram 400MiB --context 256 --parallel 4096",
        &["does not fit", "--ram"],
    );
}

#[test]
fn the_key_comes_from_the_environment_too() {
    let place = Place::new(Case::Granite);
    let mut command = place.command("serve --port 0 --device cpu");
    command.env("FOREBAY_API_KEY", "sesame");
    let server = Server::start(command);
    assert!(server.url.starts_with("http://127.0.0.1:"));
    let models =
        |key| server.agent.get(format!("{}/v1/models", server.url)).header("x-api-key", key).call().unwrap();
    assert_eq!(models("other").status(), 401);
    assert!(models("sesame").body_mut().read_to_string().unwrap().contains(r#""id":"model""#));
    assert!(!server.stop().contains("sesame"));
}

#[test]
fn sigterm_lets_a_stream_finish_and_saves_its_state() {
    let place = Place::new(Case::DeepseekV4Gguf);
    let server = Server::new(&place, "--device cpu --state-dir state --stats stats.json");
    let mut long = request(0, 100);
    (long["max_tokens"], long["ignore_eos"]) = (60.into(), true.into());
    let mut events = server.stream(CHAT, &long);
    events.next().unwrap();
    server.terminate();
    let rest: Vec<_> = events.collect();
    assert!(
        rest.iter().any(|event| event.contains(r#""finish_reason":"length""#))
            && rest.last().unwrap() == "[DONE]"
    );
    assert!(server.wait().0.success() && place.json("stats.json")["devices"][0]["name"] == "cpu");
    assert!(cached(&Server::new(&place, "--device cpu --state-dir state").post(CHAT, &long)) > 80);
}

#[test]
fn a_kill_while_saving_costs_only_the_cache() {
    let place = Place::new(Case::Qwen4ExpGguf);
    let requests = Vec::from_iter((0..6).map(|seed| request(seed, 150)));
    let mut first = None;
    for _ in 0..4 {
        let mut server = Server::new(&place, "--device cpu --state-dir state");
        assert!(state_files(&place).iter().all(|name| name.ends_with(".state")));
        let replies = Vec::from_iter(requests.iter().map(|request| outcome(&server.post(CHAT, request))));
        assert_eq!(&replies, first.get_or_insert_with(|| replies.clone()));
        server.terminate();
        while server.child.try_wait().unwrap().is_none()
            && state_files(&place).iter().all(|it| it.ends_with(".state"))
        {}
    }
}

/// Windows has no limit on the size of the files that a process writes.
#[test]
#[cfg(unix)]
fn a_disk_that_takes_no_more_costs_only_the_cache() {
    let place = Place::new(Case::DeepseekV4Gguf);
    let mut command = std::process::Command::new("sh");
    command.current_dir(place.folder.path()).args([
        "-c",
        r#"ulimit -f 2; exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_forebay"),
        "serve",
    ]);
    command.arg(&place.model).args("--port 0 --device cpu --state-dir state --prefix-cache 0".split(' '));
    let server = Server::start(command);
    let replies = [(); 2].map(|()| outcome(&server.post(CHAT, &request(0, 100))));
    assert_eq!(replies[0], replies[1]);
    assert_eq!(server.stop().matches("cannot write").count(), 1);
    assert_eq!(state_files(&place), [""; 0]);
}
