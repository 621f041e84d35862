//! Who runs when.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use forebay_engine::plan::Settings;
use forebay_scheduler::{Cut, Inbox, Queue, Refusal};
use forebay_testbed::Case;

use crate::rig::{CONTEXT, KINDS, News, Rig, job, random, recorder, roomy, settings, submit};

#[test]
fn a_crowd_in_little_state_gets_the_replies_of_a_plain_run() {
    for case in KINDS {
        let rig = Rig::new(case);
        let mut rng = fastrand::Rng::with_seed(7);
        let shared = random(0, 500);
        let mut prompt = |seed| [&shared[..rng.usize(..500)], &random(seed, rng.usize(1..200))].concat();
        let prompts: Vec<_> = (1..=12).map(&mut prompt).collect();
        let expected: Vec<_> = prompts.iter().map(|prompt| rig.alone(prompt, 12)).collect();
        let layout = rig.layout();
        for (sequences, chunk, ram) in [(6, 100, 0), (3, 2, 2 * (layout.page_bytes() + layout.block_bytes()))]
        {
            let inbox = Inbox::new(64);
            let pending: Vec<_> = prompts.iter().map(|prompt| submit(&inbox, prompt, 12)).collect();
            let tight = Settings { context: Some(768), chunk: Some(chunk * 9), ..settings(sequences, ram) };
            let folder = rig.folder.path().join(format!("state{sequences}"));
            rig.serve_on(rig.engine(tight), inbox, Some((&folder, 3 * ram as u64)), |_| {
                let replies: Vec<_> = pending.into_iter().map(|pending| pending.wait().tokens).collect();
                assert_eq!(replies, expected, "{case:?}");
            });
        }
    }
}

#[test]
fn replies_that_outgrow_the_pool_take_turns() {
    for (case, ram) in KINDS.into_iter().zip([64 << 20, 0, 64 << 20]) {
        let rig = Rig::new(case);
        // Each starts in one page and ends in two, and the pool has six.
        let prompts: Vec<_> = (0..4).map(|seed| random(seed, 250)).collect();
        let inbox = Inbox::new(64);
        let pending: Vec<_> = prompts.iter().map(|prompt| submit(&inbox, prompt, 30)).collect();
        let tight = Settings { context: Some(512), ..settings(4, ram) };
        rig.serve_on(rig.engine(tight), inbox, None, |client| {
            for (prompt, pending) in prompts.iter().zip(pending) {
                assert_eq!(pending.wait().tokens, rig.alone(prompt, 30), "{case:?}");
            }
            assert!(client.figure("preemptions_total") > 0);
        });
    }
}

#[test]
fn a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt() {
    let rig = Rig::new(Case::Granite);
    let (inbox, order) = (Inbox::new(64), Arc::new(Mutex::new(String::new())));
    let pending = [('s', 1, 100), ('L', 1500, 1), ('t', 200, 1)].map(|(name, len, count)| {
        let ((mut recorder, pending), order) = (recorder(count), order.clone());
        recorder.hook = Box::new(move || order.lock().unwrap().push(name));
        inbox.submit(job(&random(len as u64, len), recorder)).unwrap();
        pending
    });
    let engine = rig.engine(Settings { chunk: Some(128), ..roomy() });
    rig.serve_on(engine, inbox, None, |_| drop(pending.map(|pending| pending.wait())));
    let order = order.lock().unwrap();
    let before = order.split_once('L').unwrap().0;
    assert!(before.contains('t') && before.len() > 1500 / 128, "{order}");
}

#[test]
fn prompts_that_arrive_together_compute_their_common_start_once() {
    for case in KINDS {
        let (rig, inbox, shared) = (Rig::new(case), Inbox::new(64), random(0, 700));
        let prompts = [1, 2, 2, 3].map(|seed| [shared.clone(), random(seed, 100)].concat());
        let pending = prompts.each_ref().map(|prompt| submit(&inbox, prompt, 2));
        rig.serve_on(rig.engine(roomy()), inbox, None, |client| {
            for (prompt, pending) in prompts.iter().zip(pending) {
                assert_eq!(pending.wait().tokens, rig.alone(prompt, 2));
            }
            let computed = client.figure("prefill_tokens_total");
            assert!((1000..1064).contains(&computed), "{case:?}: {computed}");
            assert_eq!(client.figure("cached_tokens_total"), 4 * 800 - computed);
        });
    }
}

#[test]
fn a_reply_ends_where_the_context_does() {
    let rig = Rig::new(Case::DeepseekV4Gguf);
    rig.serve(Settings { context: Some(300), ..settings(1, 1 << 20) }, None, |client| {
        for len in [295, 300, 300] {
            let outcome = submit(client.inbox, &random(0, len), 100).wait();
            assert_eq!(outcome.tokens, rig.alone(&random(0, len), 301 - len));
            assert_eq!(outcome.cut, Some(Cut::Context));
        }
    });
}

#[test]
fn the_queue_is_bounded_and_forgets_clients_that_left() {
    let inbox = Inbox::new(2);
    let (first, _second) = (submit(&inbox, &[1], 1), submit(&inbox, &[1], 1));
    assert_eq!(inbox.submit(job(&[1], recorder(1).0)), Err(Refusal::Full(2)));
    first.abandoned.store(true, Ordering::Relaxed);
    assert_eq!(inbox.submit(job(&[1], recorder(1).0)), Ok(()));
    inbox.close();
    assert_eq!(inbox.submit(job(&[1], recorder(1).0)), Err(Refusal::Stopping));
}

#[test]
fn a_client_that_leaves_during_prefill_leaves_its_progress() {
    for case in KINDS {
        let (rig, inbox, prompt) = (Rig::new(case), Inbox::new(64), random(0, 1500));
        let long = submit(&inbox, &prompt, 5);
        // A stream beside it counts the steps, and has the client leave after five.
        let ((mut clock, ticking), steps, leaves) =
            (recorder(8), AtomicUsize::new(0), long.abandoned.clone());
        clock.hook =
            Box::new(move || leaves.store(steps.fetch_add(1, Ordering::Relaxed) >= 4, Ordering::Relaxed));
        inbox.submit(job(&[1], clock)).unwrap();
        rig.serve_on(rig.engine(Settings { chunk: Some(101), ..roomy() }), inbox, None, |client| {
            assert_eq!((long.wait().tokens.len(), ticking.wait().tokens.len()), (0, 8));
            let cached = client.cached(&prompt);
            assert!((400..=500).contains(&cached), "{case:?}: {cached}");
        });
    }
}

#[test]
fn a_step_that_is_stopped_leaves_the_one_before_even_without_ram() {
    let (rig, prompt) = (Rig::new(Case::Qwen4ExpGguf), random(0, 1500));
    let folder = rig.folder.path().join("state");
    rig.serve(settings(1, 0), Some((&folder, 1 << 30)), |client| {
        let long = submit(client.inbox, &prompt, 5);
        while client.figure("steps_total") < 2 {
            std::thread::yield_now();
        }
        long.abandoned.store(true, Ordering::Relaxed);
        long.wait();
        assert!(client.cached(&prompt) >= 256);
    });
}

#[test]
fn closing_cuts_what_runs_and_what_waits() {
    let rig = Rig::new(Case::Granite);
    let pending = rig.serve(settings(1, 0), None, |client| {
        let (mut recorder, running) = recorder(CONTEXT);
        recorder.hook = Box::new(|| std::thread::sleep(std::time::Duration::from_millis(20)));
        client.inbox.submit(job(&[1], recorder)).unwrap();
        assert!(running.news.iter().any(|news| matches!(news, News::Token(_))));
        [running, submit(client.inbox, &[2], 1)]
    });
    assert_eq!(pending.map(|pending| pending.wait().cut), [Some(Cut::Stopping), Some(Cut::Stopping)]);
}
