//! Many clients at once get what each gets alone on a cold server.

use std::sync::Barrier;
use std::time::Duration;

use forebay_testbed::Case;
use serde_json::{Value, json};

use super::{CHAT, Server, cached, outcome, tools, words};
use crate::Place;

const CLIENTS: usize = 64;

fn request(client: usize) -> Value {
    let mut random = fastrand::Rng::with_seed(client as u64);
    let system = words(&mut fastrand::Rng::with_seed(client as u64 % 3), 20 + 90 * (client % 3));
    let letters = random.usize(1..if client.is_multiple_of(8) { 300 } else { 60 });
    let mut request = json!({
        "messages": [{ "role": "system", "content": system }, { "role": "user", "content": words(&mut random, letters) }],
        "seed": client,
        "temperature": 0.5 * random.usize(0..4) as f64,
        "top_p": 0.95,
        "frequency_penalty": 0.5,
        "max_tokens": random.usize(4..40),
        "logprobs": true,
        "top_logprobs": 2,
        "n": if client % 9 == 1 { 3 } else { 1 },
        "chat_template_kwargs": { "enable_thinking": client % 5 == 4 },
    });
    match client % 16 {
        2 => (request["tools"], request["tool_choice"]) = (tools(), "required".into()),
        3 => request["tools"] = tools(),
        5 | 6 => request["response_format"] = json!({ "type": "json_object" }),
        7 => request["stop"] = json!(["e", "th"]),
        _ => {}
    }
    request
}

fn check(case: Case, device: &str, starved: &str) {
    let place = Place::new(case);
    // Without RAM for snapshots, every request finds this server cold.
    let alone = Server::new(&place, &format!("{device} --parallel 1 --prefix-cache 0"));
    let replies: Vec<_> = (0..CLIENTS).map(|client| alone.post(CHAT, &request(client))).collect();
    assert!(replies.iter().all(|reply| cached(reply) == 0));

    let server = Server::new(&place, &format!("{device} {starved} --parallel 24 --context 2048"));
    let start = Barrier::new(CLIENTS);
    std::thread::scope(|scope| {
        for (client, expected) in replies.iter().enumerate() {
            let (server, start) = (&server, &start);
            scope.spawn(move || {
                start.wait();
                if client % 4 == 0 {
                    let mut endless = request(client);
                    (endless["max_tokens"], endless["ignore_eos"]) = (2000.into(), true.into());
                    assert_eq!(server.stream(CHAT, &endless).take(client % 12).count(), client % 12);
                }
                assert_eq!(
                    outcome(&server.post(CHAT, &request(client))),
                    outcome(expected),
                    "client {client}"
                );
            });
        }
    });
    assert!(server.metric("cached_tokens_total") > 0.0);
    assert!(
        server.metric("generated_tokens_total") > 3.0 * server.metric("steps_total"),
        "few steps were shared"
    );
    let held = || {
        ["replies_running", "replies_waiting", "state_pages_used", "state_slots_used"]
            .map(|it| server.metric(it))
    };
    let settles = (0..600).any(|_| {
        std::thread::sleep(Duration::from_millis(50));
        held() == [0.0; 4]
    });
    assert!(settles, "{:?}", held());
    server.stop();
}

#[test]
fn sixty_four_clients_on_v4() {
    check(Case::DeepseekV4Gguf, "--device cpu", "--ram-slots 7");
}

#[test]
fn sixty_four_clients_on_qwen_in_two_stages() {
    check(Case::Qwen4ExpGguf, "--device cpu,cpu", "--chunk 100");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn hardware_sixty_four_clients_with_graphs() {
    for case in [Case::DeepseekV4Gguf, Case::Qwen4ExpGguf] {
        check(case, "--device cuda:0 --graphs on", "");
        check(case, "--device cuda:0 --graphs on", "--vram-slots 7");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU, and Vulkan"]
fn hardware_sixty_four_clients_on_a_split() {
    for devices in ["cuda:0,cuda:0", "cuda:0,vulkan:0", "vulkan:0,cpu"] {
        check(Case::DeepseekV4Gguf, &format!("--device {devices} --split 1,1"), "--vram-slots 7");
    }
}
