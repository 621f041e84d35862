//! A fault in one reply leaves the others whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_engine::plan::Settings;
use forebay_experts::{Files, ReadError, Source};
use forebay_format::Extent;
use forebay_program::Input;
use forebay_scheduler::{Cut, Inbox, Queue};
use forebay_testbed::Case;

use crate::rig::{Rig, job, random, recorder, roomy, submit};

#[test]
fn a_prompt_that_meets_a_damaged_weight_fails_alone() {
    let rig = Rig::new(Case::Qwen4Exp);
    let Some((_, Input::Embedding(table))) =
        rig.program.inputs.iter().find(|it| matches!(it.1, Input::Embedding(_)))
    else {
        panic!("the model has an embedding");
    };
    let row = table.row(0).unwrap().data;
    forebay_testbed::overwrite(&rig.files[row.file], row.offset, &vec![0xff; row.len]);

    let (inbox, mut prompts) = (Inbox::new(64), [1, 2, 3].map(|seed| random(seed, 40 * seed as usize)));
    prompts[1][70] = 0;
    let pending = prompts.each_ref().map(|prompt| submit(&inbox, prompt, 10));
    rig.serve_on(rig.engine(roomy()), inbox, None, |client| {
        let [first, damaged, last] = pending.map(|pending| pending.wait());
        assert!(matches!(&damaged.cut, Some(Cut::Fault(it)) if it.contains("not finite")), "{damaged:?}");
        assert_eq!([first.tokens, last.tokens], [0, 2].map(|index| rig.alone(&prompts[index], 10)));
        // The pages that held its NaNs serve others.
        client.ask(&prompts[1][..70], 10);
        assert_eq!(client.figure("faults_total"), 1);
    });
}

/// Fails one read of an expert.
pub struct Flaky {
    pub files: Files,
    pub good_reads: Arc<AtomicUsize>,
}

impl Source for Flaky {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        if self.good_reads.fetch_sub(1, Ordering::Relaxed) == 0 {
            return Err(ReadError::Failed {
                path: "weights".into(),
                cause: std::io::Error::other("a hiccup"),
            });
        }
        self.files.read_aligned(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.files.read_small(extent)
    }

    fn bytes_read(&self) -> u64 {
        self.files.bytes_read()
    }
}

#[test]
fn a_batch_outlives_one_failed_read() {
    let (rig, inbox, good_reads) =
        (Rig::new(Case::DeepseekV4Gguf), Inbox::new(64), Arc::new(AtomicUsize::new(usize::MAX)));
    let flaky = |files| Arc::new(Flaky { files, good_reads: good_reads.clone() }) as _;
    let engine = rig.engine_on(Settings { slots: Some(2), ..roomy() }, flaky);
    let prompts = [1, 2].map(|seed| random(seed, 30));
    let ((mut first, pending), mut tokens, trigger) = (recorder(10), 0, good_reads.clone());
    first.hook = Box::new(move || {
        tokens += 1;
        if tokens == 4 {
            trigger.store(0, Ordering::Relaxed);
        }
    });
    inbox.submit(job(&prompts[0], first)).unwrap();
    let pending = [pending, submit(&inbox, &prompts[1], 10)];
    rig.serve_on(engine, inbox, None, |client| {
        assert_eq!(
            pending.map(|pending| pending.wait().tokens),
            prompts.each_ref().map(|it| rig.alone(it, 10))
        );
        assert!(client.figure("prefill_tokens_total") > 60, "no step failed");
    });
}

#[test]
fn a_writer_that_panics_fails_alone() {
    let (rig, inbox) = (Rig::new(Case::Granite), Inbox::new(64));
    let (mut faulty, failing) = recorder(5);
    faulty.hook = Box::new(|| panic!("planted"));
    inbox.submit(job(&[1, 2], faulty)).unwrap();
    let sound = submit(&inbox, &[3, 4], 5);
    rig.serve_on(rig.engine(roomy()), inbox, None, |_| {
        assert!(matches!(failing.wait().cut, Some(Cut::Fault(_))));
        assert_eq!(sound.wait().tokens, rig.alone(&[3, 4], 5));
    });
}
