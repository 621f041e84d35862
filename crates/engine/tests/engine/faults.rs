//! A fault fails the request, and never alters this answer or a later one.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use forebay_cpu::Isa;
use forebay_engine::plan::Settings;
use forebay_engine::{Error, Feed, Logits, Observer};
use forebay_experts::{ReadError, Source};
use forebay_format::{Extent, Matrix};
use forebay_program::Input;
use forebay_testbed::Case;

use crate::late::{LateDevice, LateDrive};
use crate::rig::{PLAIN, Rig, append, assert_same_bits, logits};

/// Fails every read once a countdown has run out.
pub struct FailingDrive(pub LateDrive, pub Arc<AtomicIsize>);

impl Source for FailingDrive {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        if self.1.fetch_sub(1, Ordering::Relaxed) > 0 {
            return self.0.read_aligned(extent, buffer);
        }
        buffer.fill(0xff);
        Err(ReadError::Failed { path: "drive".into(), cause: std::io::Error::other("bad sector") })
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.0.read_small(extent)
    }

    fn bytes_read(&self) -> u64 {
        self.0.bytes_read()
    }
}

#[test]
fn a_failed_read_breaks_its_sequence_and_nothing_else() {
    let rig = Rig::new(Case::DeepseekV4);
    let tokens = &rig.tokens[..20];
    let want = logits(&mut rig.engine(PLAIN), tokens);
    for slots in [1, 9] {
        let countdown = Arc::new(AtomicIsize::new(isize::MAX));
        let drive = |files| Arc::new(FailingDrive(LateDrive::new(files), countdown.clone())) as _;
        let settings = Settings { slots: Some(slots), ..PLAIN };
        let mut engine = rig.custom(settings, Isa::best(), drive, |cpu| Box::new(LateDevice::new(cpu)));
        for good_reads in [0, 1, 7, 40] {
            countdown.store(good_reads, Ordering::Relaxed);
            let mut sequence = engine.start().unwrap();
            let error = append(&mut engine, &mut sequence, tokens).unwrap_err();
            assert!(error.to_string().contains("bad sector"), "{error}");
            countdown.store(isize::MAX, Ordering::Relaxed);
            assert!(matches!(append(&mut engine, &mut sequence, tokens), Err(Error::State(_))));
            drop(sequence);
            assert_same_bits(&logits(&mut engine, tokens), &want, (slots, good_reads));
        }
    }
}

#[test]
fn a_stopped_step_leaves_the_engine_usable() {
    struct StopHalfway;

    impl Observer for StopHalfway {
        fn logits(&mut self, _: usize, _: &[f32]) -> ControlFlow<()> {
            panic!("the step was stopped")
        }

        fn progress(&mut self, share: f64) -> ControlFlow<()> {
            if share > 0.5 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }

    let rig = Rig::new(Case::DeepseekV4);
    let mut engine = rig.engine(Settings { slots: Some(8), ..PLAIN });
    let want = logits(&mut engine, &rig.tokens);
    let mut sequence = engine.start().unwrap();
    let feed = Feed { sequence: &mut sequence, tokens: &rig.tokens, logits: Logits::Last };
    assert!(matches!(engine.run(&mut [feed], &mut StopHalfway), Err(Error::Stopped)));
    drop(sequence);
    assert_same_bits(&logits(&mut engine, &rig.tokens), &want, "after a stop");
}

#[test]
fn bad_tokens_are_refused_before_they_touch_the_state() {
    let rig = Rig::new(Case::Granite);
    let mut engine = rig.engine(Settings { context: Some(20), ..PLAIN });
    let want = logits(&mut engine, &rig.tokens[..20]);
    let mut sequence = engine.start().unwrap();
    append(&mut engine, &mut sequence, &rig.tokens[..10]).unwrap();
    let outside = append(&mut engine, &mut sequence, &[1, Case::VOCAB as u32]);
    assert!(matches!(outside, Err(Error::Token { position: 11, .. })));
    assert!(matches!(
        append(&mut engine, &mut sequence, &[1; 11]),
        Err(Error::Context { tokens: 21, context: 20 })
    ));
    assert!(matches!(engine.start(), Err(Error::State(_))));
    let got = append(&mut engine, &mut sequence, &rig.tokens[10..20]).unwrap();
    assert_same_bits(&got, &want[10 * Case::VOCAB..], "after refusals");
}

fn overwrite(rig: &Rig, matrix: &Matrix, byte: u8) {
    let path = &rig.checkpoint.files()[matrix.data.file];
    forebay_testbed::overwrite(path, matrix.data.offset, &vec![byte; matrix.data.len]);
}

fn first_error(rig: &Rig) -> Error {
    let mut engine = rig.engine(PLAIN);
    let mut sequence = engine.start().unwrap();
    append(&mut engine, &mut sequence, &rig.tokens).unwrap_err()
}

#[test]
fn a_hash_table_that_names_no_expert_is_reported() {
    for byte in [0x01, 0xff] {
        let rig = Rig::new(Case::DeepseekV4);
        for (_, input) in &rig.program.inputs {
            if let Input::Routes(table, _) = input {
                overwrite(&rig, table, byte);
            }
        }
        let error = first_error(&rig).to_string();
        assert!(error.contains("tid2eid") && error.contains("names expert"), "{error}");
    }
}

#[test]
fn weights_that_are_not_numbers_never_yield_logits() {
    let weights = Rig::new(Case::GraniteGguf).program.weights.len();
    for weight in 0..weights {
        let rig = Rig::new(Case::GraniteGguf);
        overwrite(&rig, &rig.program.weights[weight], 0xff);
        assert!(matches!(first_error(&rig), Error::NotFinite(_)), "{}", rig.program.weights[weight].name);
    }
}

/// The second sequence gets the pages of the first, whose later keys are all NaN.
#[test]
fn a_recycled_page_that_holds_nan_is_never_read() {
    for case in [Case::DeepseekV4, Case::Qwen4Exp] {
        let rig = Rig::new(case);
        let tokens: Vec<_> = rig.tokens[..70].iter().map(|&token| token.max(1)).collect();
        let want = logits(&mut rig.engine(PLAIN), &tokens);
        for (_, input) in &rig.program.inputs {
            if let Input::Embedding(table) = input {
                overwrite(&rig, &table.row(0).unwrap(), 0xff);
            }
        }
        let mut engine = rig.engine(PLAIN);
        let mut sequence = engine.start().unwrap();
        assert!(matches!(append(&mut engine, &mut sequence, &[0; 300]), Err(Error::NotFinite(0))));
        drop(sequence);
        assert_same_bits(&logits(&mut engine, &tokens), &want, case);
    }
}
