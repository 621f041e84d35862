//! Servers and connections that misbehave.

use std::fs;
use std::time::Duration;

use crate::mock::{Reply, sha256};
use crate::{FILE_BYTES, SHARD, Setup, contents};

const STORED_SHARD: &str = "/store/model-00001";

#[test]
fn a_connection_that_keeps_dropping_resumes_while_it_gains() {
    let setup = Setup::new();
    setup.mock.fault(STORED_SHARD, |reply| reply.cut = Some(500));
    setup.fetch_whole();
    assert_eq!(setup.shard_requests(), (0..FILE_BYTES).step_by(500).collect::<Vec<_>>());
}

#[test]
fn a_stalled_connection_is_given_up_and_resumed() {
    let mut setup = Setup::new();
    setup.settings.stall = Duration::from_secs(1);
    setup.mock.fault(STORED_SHARD, |reply| {
        if reply.status == 200 {
            (reply.cut, reply.stall) = (Some(4000), true);
        }
    });
    setup.fetch_whole();
    assert_eq!(setup.shard_requests().last(), Some(&4000));
}

#[test]
fn retries_are_bounded_and_the_next_run_resumes() {
    let setup = Setup::new();
    setup.mock.fault(STORED_SHARD, |reply| reply.cut = Some(if reply.status == 200 { 3000 } else { 0 }));
    setup.refused("o/m", &[SHARD, "run again to resume"]);
    assert_eq!(setup.shard_requests().len(), 8);
    assert!(!setup.shard_blob().exists());
    setup.mock.heal();
    setup.fetch_whole();
    assert_eq!(setup.shard_requests(), [3000]);
}

#[test]
fn whatever_an_earlier_run_left_ends_as_the_right_file() {
    let whole = contents(SHARD);
    let cases = [(whole.clone(), &[][..]), (vec![0; 100], &[100, 0]), (whole.repeat(2), &[0])];
    for (left, requests) in cases {
        let setup = Setup::new();
        fs::create_dir_all(setup.repository().join("blobs")).unwrap();
        fs::write(setup.shard_blob().with_extension("incomplete"), left).unwrap();
        setup.fetch_whole();
        assert_eq!(setup.shard_requests(), requests);
    }
}

#[test]
fn a_server_that_ignores_ranges_starts_again_a_bounded_number_of_times() {
    let setup = Setup::new();
    let mut cut = 0;
    setup.mock.fault(STORED_SHARD, move |reply| {
        cut += 1;
        *reply = Reply { cut: Some(cut), ..Reply::new(200, contents(SHARD)) };
    });
    setup.refused("o/m", &[SHARD]);
    assert_eq!(setup.shard_requests().len(), 8);
    setup.mock.fault(STORED_SHARD, |reply| *reply = Reply::new(200, contents(SHARD)));
    setup.fetch_whole();
    assert_eq!(setup.shard_requests(), [8]);
}

#[test]
fn wrong_bytes_never_become_a_blob() {
    let setup = Setup::new();
    setup.mock.fault("/store/config.json", |reply| reply.body[9] ^= 1);
    setup.refused("o/m", &["config.json", "hash"]);
    setup.mock.fault(STORED_SHARD, |reply| reply.body[9] ^= 1);
    setup.refused("o/m", &[SHARD, &sha256(&contents(SHARD))]);
    setup.mock.fault(STORED_SHARD, |reply| reply.body.push(0));
    setup.refused("o/m", &[SHARD, "more than its 10000 bytes"]);
    setup.mock.fault(STORED_SHARD, |reply| reply.body.clear());
    setup.refused("o/m", &[SHARD, "0 of 10000 bytes"]);
    setup
        .mock
        .fault(STORED_SHARD, |reply| *reply = Reply::new(206, "x").header("content-range", "bytes 5-5/9"));
    setup.refused("o/m", &[SHARD, "bytes 5-5/9"]);
    assert!(!setup.shard_blob().exists());
    setup.mock.heal();
    setup.fetch_whole();
}

#[test]
fn passing_server_errors_are_retried() {
    let setup = Setup::new();
    let mut count = 0;
    setup.mock.fault("", move |reply| {
        count += 1;
        if count % 3 == 1 {
            *reply = Reply::new([503, 429][count % 2], "");
        }
    });
    setup.fetch_whole();
}

#[test]
fn refusals_are_explained() {
    let setup = Setup::new();
    setup.refused("o/absent", &["o/absent was not found", "404", "spelling"]);
    assert_eq!(setup.mock.take_requests().len(), 1);
    let bad_token = ("x-error-message", "Invalid credentials in Authorization header");
    for (route, status, (name, value), words) in [
        ("/api/", 401, ("x-error-message", "Invalid username or password."), "private, set HF_TOKEN"),
        ("/api/", 401, bad_token, "rejected the token"),
        ("/api/", 403, ("x-error-message", "Blocked"), "403 for o/m (Blocked); set HF_TOKEN"),
        ("/api/", 429, ("retry-after", "300"), "wait a few minutes"),
        ("/api/", 200, ("content-type", "text/html"), "not the hub's JSON"),
        ("/resolve/", 401, ("x-error-code", "GatedRepo"), "accept its terms"),
        ("/resolve/", 403, ("x-error-code", "GatedRepo"), "accept its terms"),
        ("/resolve/", 404, ("x-error-code", "EntryNotFound"), "404 for model.safetensors.index.json"),
    ] {
        setup.mock.fault(route, move |reply| *reply = Reply::new(status, "<html>").header(name, value));
        setup.refused("o/m", &[words]);
    }
    setup.mock.fault("/tree/", |reply| reply.replace(&sha256(&contents(SHARD)), &"*".repeat(64)));
    setup.refused("o/m", &["o/m is gated"]);
    setup
        .mock
        .fault("/tree/", |reply| reply.headers = vec![("link", "<?recursive=true>; rel=\"next\"".into())]);
    setup.refused("o/m", &["more than 100 pages"]);
    setup.mock.heal();
    setup.mock.state().files.remove(SHARD);
    setup.refused("o/m", &["incomplete", SHARD]);
}

#[test]
fn the_token_goes_only_to_the_endpoints_host() {
    let mut setup = Setup::new();
    setup.settings.token = Some("hf_secret".into());
    setup.fetch_whole();
    let requests = setup.mock.take_requests();
    let (own, other): (Vec<_>, Vec<_>) =
        requests.iter().partition(|r| r.headers["host"].starts_with("127.0.0.1"));
    assert!(own.iter().all(|request| request.headers["authorization"] == "Bearer hf_secret"));
    assert_eq!(other.len(), 2);
    assert!(!format!("{other:?}").contains("hf_secret"));
}

#[test]
fn a_proxy_carries_every_request() {
    let mut setup = Setup::new();
    setup.settings.proxy = Some(ureq::Proxy::new(&setup.settings.endpoint).unwrap());
    setup.fetch_whole();
    let (routes, tunnels): (Vec<_>, Vec<_>) =
        setup.mock.take_requests().into_iter().partition(|r| r.path.starts_with('/'));
    assert_eq!(tunnels.len(), routes.len());
}
