//! What the prefix cache finds, and what it keeps.

use forebay_engine::plan::{Settings, Sharing};
use forebay_program::PAGE;
use forebay_testbed::Case;

use crate::rig::{KINDS, Rig, random, roomy, settings, submit};

#[test]
fn every_architecture_resumes_in_mid_page_with_the_same_bits() {
    for case in Case::ALL {
        let (rig, prompt) = (Rig::new(case), random(0, 270));
        rig.serve(Settings { context: Some(512), ..roomy() }, None, |client| {
            let (reply, _) = client.ask(&prompt, 3);
            assert!(client.cached(&prompt) >= 267, "{case:?}");
            assert_eq!(client.cached(&[prompt, reply, vec![5]].concat()), 272, "{case:?}");
        });
    }
}

#[test]
fn a_prompt_that_parts_anywhere_loses_less_than_a_page() {
    for case in KINDS {
        let (rig, first) = (Rig::new(case), random(0, 900));
        rig.serve(roomy(), None, |client| {
            assert_eq!(client.cached(&first), 0);
            for common in [899, 897, 768, 767, 513, 256, 130] {
                let cached = client.cached(&[&first[..common], &[0, 0, 0, 0, 0]].concat());
                let lost = if case == Case::Granite { 0 } else { PAGE - 1 };
                assert!(
                    (common.saturating_sub(lost)..=common).contains(&cached),
                    "{case:?}: {cached} of {common}"
                );
            }
        });
    }
}

#[test]
fn a_short_prompt_gets_a_snapshot_and_a_respelled_reply_loses_its_tail() {
    let (rig, prompt) = (Rig::new(Case::Qwen4ExpGguf), random(0, 20));
    rig.serve(roomy(), None, |client| {
        let (reply, _) = client.ask(&prompt, 280);
        assert_eq!(client.cached(&[&prompt[..18], &[0, 0, 0]].concat()), 17);
        assert_eq!(client.cached(&[&prompt[..], &reply[..278], &[0, 0]].concat()), 256);
    });
}

#[test]
fn side_requests_do_not_evict_a_long_conversation() {
    for case in KINDS {
        let (rig, mut conversation) = (Rig::new(case), random(0, 1300));
        let layout = rig.layout();
        // Too little for all the snapshots, or for the side requests' pages beside the conversation's.
        let ram =
            2 * layout.block_bytes().next_multiple_of(4096) + layout.page_bytes().next_multiple_of(4096);
        rig.serve(settings(1, ram), None, |client| {
            client.ask(&conversation, 3);
            for turn in 0..3 {
                (0..3).for_each(|side| drop(client.ask(&random(100 + 3 * turn + side, 150), 3)));
                let known = conversation.len();
                conversation.extend(random(turn + 1, 40));
                assert!(client.cached(&conversation) >= known - 3, "{case:?}, turn {turn}");
            }
        });
    }
}

fn room_for_snapshots(rig: &Rig, count: usize) -> Settings {
    let sharing =
        Sharing { spare_pages: 16, prefix_bytes: count * rig.layout().block_bytes().next_multiple_of(4096) };
    Settings { sharing: Some(sharing), ..settings(1, 0) }
}

#[test]
fn side_requests_that_quote_the_conversation_do_not_displace_it() {
    let (rig, mut conversation) = (Rig::new(Case::Qwen4ExpGguf), random(0, 600));
    rig.serve(room_for_snapshots(&rig, 3), None, |client| {
        client.ask(&conversation, 1);
        for turn in 1..6 {
            submit(client.inbox, &[conversation.clone(), random(100 + turn, 40)].concat(), 1).wait();
            let known = conversation.len();
            conversation.extend(random(turn, 30));
            assert!(submit(client.inbox, &conversation, 1).wait().cached >= known - 3, "turn {turn}");
        }
    });
}

#[test]
fn a_cache_full_of_long_prompts_takes_in_a_short_one() {
    let rig = Rig::new(Case::Qwen4ExpGguf);
    rig.serve(room_for_snapshots(&rig, 2), None, |client| {
        (0..2).for_each(|seed| drop(submit(client.inbox, &random(seed, 700), 1).wait()));
        assert_eq!([0; 2].map(|_| client.cached(&random(9, 20))), [0, 17]);
    });
}

#[test]
fn conversations_that_do_not_fit_the_device_return_from_ram() {
    for case in KINDS {
        let (rig, prompts) = (Rig::new(case), [0, 1, 2].map(|seed| random(seed, 500)));
        for (ram, found) in [(64 << 20, true), (0, false)] {
            rig.serve(Settings { context: Some(512), ..settings(1, ram) }, None, |client| {
                prompts.iter().for_each(|prompt| drop(client.ask(prompt, 1)));
                assert!(prompts.iter().all(|prompt| client.cached(prompt) >= 497) == found, "{case:?}");
            });
        }
    }
}
