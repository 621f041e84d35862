//! On several devices, streams choose several tokens in a step, and prompts pass in several pieces.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_engine::plan::Settings;
use forebay_scheduler::{Cut, Inbox, Queue};
use forebay_testbed::Case;

use crate::faults::Flaky;
use crate::rig::{KINDS, Rig, job, random, recorder, roomy, settings, submit};

#[test]
fn replies_are_those_of_one_device_in_fewer_steps() {
    for case in KINDS {
        // Replies cross the end of a page, end within a step, outgrow the pool and meet the end of the context.
        let (rig, inbox) = (Rig::new(case), Inbox::new(64));
        let asked = [(245, 30), (250, 21), (3, 50), (240, 37), (500, 40)];
        let prompts = asked.map(|(len, _)| random(len as u64, len));
        let pending: Vec<_> =
            prompts.iter().zip(asked).map(|(it, (_, count))| submit(&inbox, it, count)).collect();
        let tight = Settings { context: Some(512), ..settings(5, 64 << 20) };
        rig.serve_on(rig.engine_in(2, tight, |files| Arc::new(files)), inbox, None, |client| {
            let mut generated = 0;
            for ((prompt, pending), (len, count)) in prompts.iter().zip(pending).zip(asked) {
                let (outcome, most) = (pending.wait(), count.min(513 - len));
                assert_eq!(outcome.tokens, rig.alone(prompt, most), "{case:?}");
                assert_eq!(outcome.cut, (most < count).then_some(Cut::Context));
                generated += most;
            }
            let next = [&prompts[0][..], &rig.alone(&prompts[0], 30), &[1, 2]].concat();
            assert!(client.cached(&next) >= 245 + 29);
            assert_eq!(client.figure("generated_tokens_total"), generated + 3);
            assert!(client.figure("steps_total") < 50, "{}", client.figure("steps_total"));
        });
    }
}

#[test]
fn streams_outlive_a_failed_read_in_any_round() {
    let (rig, prompts) = (Rig::new(Case::DeepseekV4Gguf), [1, 2, 3, 4].map(|seed| random(seed, 30)));
    let want = prompts.each_ref().map(|prompt| rig.alone(prompt, 20));
    for fails_after in [2, 5, 9] {
        let (inbox, good_reads) = (Inbox::new(64), Arc::new(AtomicUsize::new(usize::MAX)));
        let flaky = |files| Arc::new(Flaky { files, good_reads: good_reads.clone() }) as _;
        let engine = rig.engine_in(2, Settings { slots: Some(4), ..roomy() }, flaky);
        let ((mut first, pending), mut tokens, trigger) = (recorder(20), 0, good_reads.clone());
        first.hook = Box::new(move || {
            tokens += 1;
            if tokens == fails_after {
                trigger.store(0, Ordering::Relaxed);
            }
        });
        inbox.submit(job(&prompts[0], first)).unwrap();
        let pending: Vec<_> =
            [pending].into_iter().chain(prompts[1..].iter().map(|it| submit(&inbox, it, 20))).collect();
        rig.serve_on(engine, inbox, None, |client| {
            assert_eq!(Vec::from_iter(pending.into_iter().map(|pending| pending.wait().tokens)), want);
            assert!(client.figure("prefill_tokens_total") > 120, "no step failed");
        });
    }
}
