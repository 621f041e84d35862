//! State that goes from one scheduler to another gives the same bits, and state that does not is no loss.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use forebay_program::PAGE;
use forebay_scheduler::{CHANNEL, Claim, Cut, Fetch, Handoff, Hold, Job, Queue};
use forebay_testbed::Case;
use tokio::sync::{mpsc, oneshot};

use crate::rig::{CONTEXT, Client, KINDS, Pending, Rig, job, random, recorder, roomy, settings, submit};

const NEVER: Duration = Duration::from_secs(3600);
const REPLY: usize = 3;

type Offer = oneshot::Sender<Claim>;

fn hold_for(client: &Client, prompt: &[u32], lifetime: Duration, grace: Duration) -> Offer {
    let ((offer, claim), (writer, pending)) = (oneshot::channel(), recorder(1));
    let handoff = Some(Handoff::Hold(Hold { claim, lifetime, grace, request: Default::default() }));
    client.inbox.submit(Job { handoff, ..job(prompt, writer) }).unwrap();
    let outcome = pending.wait();
    assert_eq!((outcome.tokens, outcome.cut), (vec![], Some(Cut::Held)));
    offer
}

fn hold(client: &Client, prompt: &[u32]) -> Offer {
    hold_for(client, prompt, NEVER, NEVER)
}

fn claim(client: &Client, offer: Offer, skipped: usize) -> Vec<Vec<u8>> {
    let (pieces, mut channel) = mpsc::channel(CHANNEL);
    assert!(offer.send(Claim { skipped, pieces }).is_ok(), "the state was given up");
    let next = || {
        client.inbox.stir();
        channel.blocking_recv()
    };
    std::iter::from_fn(next).collect()
}

/// A reply whose scheduler waits for pieces.
struct Fetching {
    /// `None` if it needs no state.
    skipped: Option<usize>,
    pieces: mpsc::Sender<Result<Vec<u8>, String>>,
    pending: Pending,
}

impl Fetching {
    fn start(client: &Client, prompt: &[u32]) -> Self {
        let ((begin, begun), (sender, pieces)) = (oneshot::channel(), mpsc::channel(CHANNEL));
        let (writer, pending) = recorder(REPLY);
        let handoff = Some(Handoff::Fetch(Fetch { peer: "the test".into(), begin, pieces }));
        client.inbox.submit(Job { handoff, ..job(prompt, writer) }).unwrap();
        Self { skipped: begun.blocking_recv().ok(), pieces: sender, pending }
    }

    /// Ends the pieces as a connection does, and returns the reply.
    fn finish(self, client: &Client, pieces: Vec<Vec<u8>>) -> Vec<u32> {
        for piece in pieces.into_iter().map(Ok).chain([Err("no more came".into())]) {
            // It stops listening once the state is whole, or of no use.
            let _ = self.pieces.blocking_send(piece);
            client.inbox.stir();
        }
        let outcome = self.pending.wait();
        assert_eq!(outcome.cut, None);
        outcome.tokens
    }
}

/// Checks that the receiver computes one token and has the right reply. Returns the pages that it skipped.
#[track_caller]
fn receive(rig: &Rig, from: &Client, offer: Offer, to: &Client, prompt: &[u32]) -> Option<usize> {
    let before = to.figure("prefill_tokens_total");
    let fetching = Fetching::start(to, prompt);
    let skipped = fetching.skipped;
    let pieces = skipped.map_or(Vec::new(), |skipped| claim(from, offer, skipped));
    assert_eq!(fetching.finish(to, pieces), rig.alone(prompt, REPLY), "{} tokens", prompt.len());
    assert_eq!(to.figure("prefill_tokens_total") - before, 1);
    skipped
}

fn pair(rig: &Rig, test: impl FnOnce(&Client, &Client)) {
    rig.serve(roomy(), None, |prefill| rig.serve(roomy(), None, |decode| test(prefill, decode)));
}

#[track_caller]
fn settles(client: &Client, name: &str, value: usize) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while client.figure(name) != value {
        assert!(Instant::now() < deadline, "{name} stays at {}", client.figure(name));
        client.inbox.stir();
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
fn holds_nothing(client: &Client) {
    for name in
        ["handoffs_held", "handoff_held_bytes", "handoffs_arriving", "state_pages_used", "state_slots_used"]
    {
        settles(client, name, 0);
    }
}

#[test]
fn the_reply_has_the_same_bits_wherever_the_prompt_ends() {
    for case in KINDS {
        let rig = Rig::new(case);
        pair(&rig, |prefill, decode| {
            let lens = [1, 2, 7, PAGE, PAGE + 1, PAGE + 2];
            for len in lens {
                let prompt = random(len as u64, len);
                let skipped = receive(&rig, prefill, hold(prefill, &prompt), decode, &prompt);
                assert_eq!(skipped, (len > 1).then_some(0));
            }
            assert_eq!(prefill.figure("prefill_tokens_total"), lens.iter().map(|len| len - 1).sum::<usize>());
            assert_eq!(prefill.figure("generated_tokens_total"), 0);
            holds_nothing(prefill);
            holds_nothing(decode);
        });
    }
}

#[test]
fn pages_that_the_receiver_has_are_not_sent() {
    for case in KINDS {
        let (rig, prompt) = (Rig::new(case), random(1, PAGE + 60));
        pair(&rig, |prefill, decode| {
            let turn = |len| {
                let before = decode.figure("handoff_received_bytes_total");
                let skipped = receive(&rig, prefill, hold(prefill, &prompt[..len]), decode, &prompt[..len]);
                (skipped, decode.figure("handoff_received_bytes_total") - before)
            };
            let [first, second, repeat] = [PAGE + 20, PAGE + 60, PAGE + 60].map(turn);
            assert_eq!([first.0, second.0, repeat.0], [Some(0), Some(1), None]);
            assert!(second.1 + rig.layout().page_bytes() <= first.1 && repeat.1 == 0);
            assert!(prefill.figure("prefill_tokens_total") < prompt.len() + 10, "the sender forgot a turn");
            holds_nothing(prefill);
        });
    }
}

#[test]
fn what_another_prompt_left_in_a_page_is_not_sent() {
    for case in KINDS {
        let (rig, prompt) = (Rig::new(case), random(1, 10));
        let sent = |earlier: Option<Vec<u32>>| {
            rig.serve(roomy(), None, |client| {
                // It starts alike, so the prompt resumes from a copy of its page.
                earlier.iter().for_each(|earlier| drop(client.ask(&earlier[..8], 1)));
                earlier.iter().for_each(|earlier| drop(client.ask(earlier, 1)));
                claim(client, hold(client, &prompt), 0).swap_remove(1)
            })
        };
        assert!(sent(None) == sent(Some([&prompt[..6], &random(2, 140)].concat())));
    }
}

#[test]
fn state_that_is_not_whole_and_right_is_computed_instead() {
    type Harm = fn(&mut Vec<Vec<u8>>);
    let harms: [Harm; 9] = [
        |pieces| pieces[0][3] ^= 1,
        // A token in the page's label, a bit of its state, and the last checksum.
        |pieces| pieces[1][60] ^= 1,
        |pieces| pieces[1][500] ^= 1,
        |pieces| *pieces.last_mut().unwrap().last_mut().unwrap() ^= 1,
        |pieces| pieces.clear(),
        |pieces| drop(pieces.pop()),
        |pieces| pieces[1].truncate(30),
        |pieces| pieces[1].push(0),
        |pieces| pieces.insert(1, pieces[0].clone()),
    ];
    for case in KINDS {
        let rig = Rig::new(case);
        pair(&rig, |prefill, decode| {
            for (index, harm) in harms.into_iter().enumerate() {
                let prompt = [&[index as u32 + 1][..], &random(1, 11)].concat();
                let mut pieces = claim(prefill, hold(prefill, &prompt), 0);
                harm(&mut pieces);
                let reply = Fetching::start(decode, &prompt).finish(decode, pieces);
                assert_eq!(reply, rig.alone(&prompt, REPLY), "harm {index}");
                assert_eq!(decode.figure("handoff_failures_total"), index + 1);
                assert_eq!(decode.figure("prefill_tokens_total"), (index + 1) * prompt.len());
            }
            let (prompt, other) = (random(2, 12), random(3, 12));
            let pieces = claim(prefill, hold(prefill, &other), 0);
            assert_eq!(Fetching::start(decode, &prompt).finish(decode, pieces), rig.alone(&prompt, REPLY));
            assert_eq!(decode.figure("handoffs_received_total"), 0);
            holds_nothing(decode);
        });
    }
}

#[test]
fn a_stalled_fetch_holds_up_no_other_reply_and_ends_with_its_client() {
    let rig = Rig::new(Case::Qwen4ExpGguf);
    rig.serve(roomy(), None, |client| {
        let fetching = Fetching::start(client, &random(1, 300));
        client.ask(&random(2, 20), REPLY);
        assert_eq!(client.figure("handoffs_arriving"), 1);
        fetching.pending.abandoned.store(true, Relaxed);
        holds_nothing(client);
        assert!(fetching.pieces.is_closed());
    });
}

#[test]
fn a_running_reply_takes_the_pages_of_a_stalled_fetch() {
    let rig = Rig::new(Case::Granite);
    rig.serve(settings(2, 0), None, |client| {
        // Of the ten pages, it has eight and leaves the other reply two.
        let (long, short) = (random(1, CONTEXT - PAGE + 1), random(2, 2 * PAGE));
        let fetching = Fetching::start(client, &long);
        let (mut writer, pending) = recorder(REPLY);
        let (abandoned, mut tokens) = (fetching.pending.abandoned.clone(), 0);
        writer.hook = Box::new(move || {
            tokens += 1;
            abandoned.store(tokens > 1, Relaxed);
        });
        client.inbox.submit(job(&short, writer)).unwrap();
        assert_eq!(pending.wait().tokens, rig.alone(&short, REPLY));
        assert_eq!(client.figure("handoff_failures_total"), 1);
        holds_nothing(client);
    });
}

#[test]
fn state_is_freed_when_it_expires_or_nobody_wants_it() {
    let rig = Rig::new(Case::DeepseekV4Gguf);
    rig.serve(roomy(), None, |client| {
        let offer = hold_for(client, &random(1, 9), Duration::from_millis(20), NEVER);
        holds_nothing(client);
        assert!(offer.is_closed());

        let offer = hold(client, &random(2, 9));
        assert_eq!(
            client.figure("handoff_held_bytes"),
            rig.layout().page_bytes() + rig.layout().block_bytes()
        );
        drop(offer);
        holds_nothing(client);

        let (pieces, mut channel) = mpsc::channel(1);
        assert!(hold(client, &random(3, 9)).send(Claim { skipped: 0, pieces }).is_ok());
        client.inbox.stir();
        channel.blocking_recv().unwrap();
        drop(channel);
        holds_nothing(client);
        assert_eq!(["handoffs_expired_total", "handoffs_sent_total"].map(|it| client.figure(it)), [1, 0]);
    });
}

#[test]
fn held_state_stays_within_the_pool_and_half_of_the_prefix_cache() {
    let rig = Rig::new(Case::Qwen4ExpGguf);
    let block = rig.layout().block_bytes().next_multiple_of(forebay_device::ALIGN);
    let prompts = Vec::from_iter((0..6).map(|seed| random(seed, 9)));
    // One block on the device, and two in RAM.
    rig.serve(settings(1, 4 * block), None, |prefill| {
        let offers = Vec::from_iter(prompts.iter().map(|it| hold_for(prefill, it, NEVER, Duration::ZERO)));
        assert_eq!(["handoffs_held", "handoffs_expired_total"].map(|it| prefill.figure(it)), [3, 3]);
        let figures = prefill.inbox.figures();
        let cache = figures.iter().find(|it| it.name == "prefix_cache_bytes" && it.tier == Some("ram"));
        assert!(cache.unwrap().value as usize <= 2 * block);
        rig.serve(roomy(), None, |decode| {
            for (offer, prompt) in offers.into_iter().zip(&prompts).filter(|(it, _)| !it.is_closed()) {
                receive(&rig, prefill, offer, decode, prompt);
            }
            assert_eq!(decode.figure("handoffs_received_total"), 3);
        });
        holds_nothing(prefill);
    });
}

#[test]
fn a_prompt_waits_for_the_room_of_state_that_is_in_its_grace() {
    let (rig, first, second) = (Rig::new(Case::DeepseekV4Gguf), random(1, 9), random(2, 9));
    rig.serve(settings(1, 0), None, |prefill| {
        let (offer, waiting) = (hold(prefill, &first), submit(prefill.inbox, &second, REPLY));
        assert!(waiting.news.recv_timeout(Duration::from_millis(100)).is_err());
        rig.serve(roomy(), None, |decode| receive(&rig, prefill, offer, decode, &first));
        assert_eq!(waiting.wait().tokens, rig.alone(&second, REPLY));
        assert_eq!(prefill.figure("handoffs_expired_total"), 0);
    });
}

#[test]
fn the_state_that_will_be_fetched_last_is_given_up_first() {
    let rig = Rig::new(Case::Qwen4ExpGguf);
    rig.serve(settings(3, 0), None, |prefill| {
        let offers = [0, 1, 2, 3, 4].map(|seed| hold_for(prefill, &random(seed, 9), NEVER, Duration::ZERO));
        assert_eq!(offers.map(|offer| !offer.is_closed()), [true, true, false, false, true]);
    });
}
