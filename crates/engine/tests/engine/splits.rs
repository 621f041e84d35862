//! A model whose layers are on several devices gives the bits, and has the state, of one on a single device.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use forebay_cpu::{Cpu, Crew, Isa};
use forebay_device::{Precision, StateLayout, StatePart};
use forebay_engine::plan::{Card, Outputs, Portion, Seat, Settings, Split, StagePlan};
use forebay_engine::{Engine, Error, Feed, Logits, Observer, Sequence, Start};
use forebay_experts::{Files, ReadError, Source};
use forebay_format::Extent;
use forebay_program::Input;
use forebay_testbed::Case;

use crate::late::LateDevice;
use crate::rig::{HOST, PLAIN, Rig, append, assert_same_bits, logits};
use crate::same_bits::CASES;
use crate::simulated::{Probe, card};

impl Rig {
    /// A seat for each letter: `c` is the processor, and any other a simulated card. All but the last have one layer.
    pub fn seats(&self, devices: &str, precision: Precision) -> Vec<Seat> {
        let seat = |(index, letter): (usize, char)| {
            let end = if index + 1 == devices.len() { self.program.layers.len() } else { index + 1 };
            let portion = Portion::new(&self.program, index..end, precision);
            let name = format!("sim:{letter}");
            let card = Card { identity: name.clone(), name, ..card(&portion.program, letter == 'u') };
            Seat::new(portion, HOST, Some(card).filter(|_| letter != 'c'))
        };
        devices.chars().enumerate().map(seat).collect()
    }

    fn split(&self, devices: &str, settings: Settings) -> (Engine, Vec<Arc<Probe>>) {
        self.split_on(devices, settings, |files| Arc::new(files))
    }

    fn split_on(
        &self,
        devices: &str,
        settings: Settings,
        source: impl FnOnce(Files) -> Arc<dyn Source>,
    ) -> (Engine, Vec<Arc<Probe>>) {
        let plan = Split::new(&self.program, &self.seats(devices, settings.precision), settings).unwrap();
        let (crew, mut probes) = (Crew::new(settings.threads, Isa::best()).unwrap(), Vec::new());
        let start = |stage: &StagePlan| {
            let (program, crew) = (stage.portion.program.clone(), crew.clone());
            if stage.plan.vram.is_none() {
                return Start::host(move |it| {
                    Cpu::new(program, it, settings.precision, crew).map(LateDevice::new)
                });
            }
            let (start, probe) = self.simulated(stage);
            probes.push(probe);
            start
        };
        let starts = plan.stages.iter().map(start).collect();
        let source = source(Files::open(self.checkpoint.files(), plan.access()).unwrap());
        (Engine::load(plan, source, starts, &mut |_| {}).unwrap(), probes)
    }

    /// A device for every layer.
    fn every_cut(&self, letters: &str) -> String {
        letters.chars().cycle().take(self.program.layers.len()).collect()
    }
}

/// The bytes of a sequence's first page and of its block, read in pieces that ignore where the stages part.
fn state(engine: &mut Engine, sequence: &Sequence) -> [(StatePart, Vec<u8>); 2] {
    let layout = StateLayout::new(engine.program(), engine.plan().settings.precision);
    [StatePart::Page(sequence.pages()[0].id()), StatePart::Block(sequence.block())].map(|part| {
        let mut bytes = vec![0xa5; layout.part_bytes(part)];
        for (index, piece) in bytes.chunks_mut(1000).enumerate() {
            engine.device().read_state(part, index * 1000, piece).unwrap();
        }
        (part, bytes)
    })
}

#[test]
fn every_cut_of_every_architecture_keeps_the_bits_and_the_state() {
    for (index, case) in CASES.into_iter().enumerate() {
        let (rig, precision) = (Rig::new(case), [Precision::Fast, Precision::Exact][index % 2]);
        let (plain, (first, rest)) =
            (Settings { precision, sequences: 2, ..PLAIN }, rig.tokens.split_at(256));
        let mut whole = rig.engine(plain);
        let mut sequence = whole.start().unwrap();
        let want = append(&mut whole, &mut sequence, first).unwrap();
        let kept = state(&mut whole, &sequence).map(|(_, bytes)| bytes);
        let want_rest = append(&mut whole, &mut sequence, rest).unwrap();

        let starved = Settings { slots: Some(9), vram_slots: Some(3), chunk: Some(37), threads: 2, ..plain };
        for (devices, settings) in [(rig.every_cut("cab"), starved), ("ac".into(), plain)] {
            let (mut engine, what) = (rig.split(&devices, settings).0, (case, &devices));
            let mut sequence = engine.start().unwrap();
            assert_same_bits(&append(&mut engine, &mut sequence, first).unwrap(), &want, what);
            assert!(state(&mut engine, &sequence).map(|(_, bytes)| bytes) == kept, "{what:?}");
            drop(sequence);

            // Other contents come first, so that bytes which were not written show.
            drop(logits(&mut engine, rest));
            let restored = engine.pool().assemble(first, vec![engine.pool().page().unwrap()]).unwrap();
            for ((part, _), bytes) in state(&mut engine, &restored).into_iter().zip(&kept) {
                engine.device().write_state(part, 0, bytes).unwrap();
            }
            let mut sequence = engine.fork(&restored).unwrap();
            let mut got = append(&mut engine, &mut sequence, &rest[..5]).unwrap();
            drop(restored);
            let mut fork = engine.fork(&sequence).unwrap();
            for tokens in rest[5..].chunks(1).take(4).chain([&rest[9..]]) {
                got.extend(append(&mut engine, &mut fork, tokens).unwrap());
            }
            assert_same_bits(&got, &want_rest, what);
        }
    }
}

#[test]
fn state_is_kept_under_the_kind_of_each_layers_device() {
    let rig = Rig::new(Case::DeepseekV4);
    let key = |devices| rig.split(devices, PLAIN).0.fingerprint().unwrap();
    assert_eq!([key("c"), key("a"), key("ac")], [key("ccc"), key("ab"), key("acc")]);
    let keys = ["c", "a", "ac", "aac", "ca"].map(key);
    assert!((1..keys.len()).all(|index| !keys[..index].contains(&keys[index])));
}

/// Gives each feed the rest of its text, a token at a time.
struct Reader<'a> {
    left: Vec<&'a [u32]>,
    rows: Vec<Vec<f32>>,
    /// The feed of each call, with whether it asked for a token.
    calls: Vec<(usize, bool)>,
}

impl Observer for Reader<'_> {
    fn logits(&mut self, feed: usize, row: &[f32]) -> ControlFlow<()> {
        self.rows[feed].extend(row);
        self.calls.push((feed, false));
        ControlFlow::Continue(())
    }

    fn further(&mut self, feed: usize) -> Option<u32> {
        self.calls.push((feed, true));
        self.left[feed].split_off_first().copied()
    }
}

#[test]
fn sequences_decode_in_a_batch_for_each_device() {
    let rig = Rig::new(Case::Qwen4Exp);
    let texts = [0..20, 20..40, 40..47, 50..70, 3..265].map(|range| &rig.tokens[range]);
    let want = texts.map(|text| logits(&mut rig.engine(PLAIN), text));
    for (devices, together) in [("c", 5), ("aa", 5), ("ac", 3), ("abc", 2)] {
        let mut engine = rig.split(devices, Settings { sequences: 5, vram_slots: Some(5), ..PLAIN }).0;
        let mut sequences = texts.map(|_| engine.start().unwrap());
        let mut rows = vec![Vec::new(); 5];
        rows[4] = append(&mut engine, &mut sequences[4], &texts[4][..250]).unwrap();
        let left = sequences.iter().zip(texts).map(|(sequence, text)| &text[sequence.tokens().len()..]);
        let (first, left): (Vec<_>, _) = left.map(|text| text.split_at(1)).unzip();
        let feeds = sequences.iter_mut().zip(first);
        let feeds = feeds.map(|(sequence, tokens)| Feed { sequence, tokens, logits: Logits::Last });
        let mut reader = Reader { left, rows, calls: Vec::new() };
        engine.decode(&mut feeds.collect::<Vec<_>>(), &mut reader).unwrap();
        reader.rows.iter().zip(&want).for_each(|(got, want)| assert_same_bits(got, want, devices));
        assert_eq!(reader.calls.iter().position(|&(_, asks)| asks), Some(together), "{devices}");
        assert!(sequences.iter().zip(texts).all(|(sequence, text)| sequence.tokens() == text));
    }
}

/// Holds up the reading of one token's embedding until another thread has met it.
struct Meeting {
    files: Files,
    row: Extent,
    met: Met,
}

/// Whether each of two sides has arrived.
#[derive(Clone, Default)]
struct Met(Arc<(Mutex<[bool; 2]>, Condvar)>);

impl Met {
    fn arrive(&self, side: usize) {
        let (mut arrived, changed) = (self.0.0.lock().unwrap(), &self.0.1);
        arrived[side] = true;
        changed.notify_all();
        let waited = changed.wait_timeout_while(arrived, Duration::from_secs(60), |it| !it[1 - side]);
        assert!(!waited.unwrap().1.timed_out(), "the stages did not work at the same time");
    }
}

impl Source for Meeting {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        self.files.read_aligned(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        if extent == self.row {
            self.met.arrive(0);
        }
        self.files.read_small(extent)
    }

    fn bytes_read(&self) -> u64 {
        self.files.bytes_read()
    }
}

impl Observer for Met {
    fn logits(&mut self, _: usize, _: &[f32]) -> ControlFlow<()> {
        assert_eq!(*self.0.0.lock().unwrap(), [true; 2], "the first step ended before the second began");
        ControlFlow::Continue(())
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        // A quarter is the first step on the first device.
        if share > 0.25 {
            self.arrive(1);
        }
        ControlFlow::Continue(())
    }
}

#[test]
fn a_prompt_is_cut_so_that_the_devices_work_at_once() {
    let (rig, met) = (Rig::new(Case::Qwen3Moe), Met::default());
    let Input::Embedding(table) = &rig.program.inputs[0].1 else { panic!("the embedding comes first") };
    let meeting = |files| Arc::new(Meeting { files, row: table.row(2).unwrap().data, met: met.clone() }) as _;
    let mut engine = rig.split_on("ac", Settings { chunk: None, ..PLAIN }, meeting).0;
    let (mut sequence, tokens) = (engine.start().unwrap(), [[1; 128], [2; 128]].concat());
    assert!(engine.plan().chunk >= tokens.len());
    engine
        .run(&mut [Feed { sequence: &mut sequence, tokens: &tokens, logits: Logits::All }], &mut met.clone())
        .unwrap();
}

#[test]
fn a_fault_on_one_device_breaks_only_the_sequences_under_way() {
    let rig = Rig::new(Case::DeepseekV4);
    let want = logits(&mut rig.engine(PLAIN), &rig.tokens[..60]);
    let settings = Settings { sequences: 2, chunk: Some(10), vram_slots: Some(4), ..PLAIN };
    for (device, good_calls) in [(0, 0), (0, 70), (1, 0), (1, 45), (2, 200)] {
        let (mut engine, probes) = rig.split("abd", settings);
        let [mut idle, mut struck] = [(); 2].map(|()| engine.start().unwrap());
        let mut got = append(&mut engine, &mut idle, &rig.tokens[..30]).unwrap();
        probes[device].good_calls.store(good_calls, Relaxed);
        let error = append(&mut engine, &mut struck, &rig.tokens).unwrap_err();
        assert!(matches!(error, Error::Device(_)) && struck.check().is_err(), "{error}");
        probes[device].good_calls.store(isize::MAX, Relaxed);
        got.extend(append(&mut engine, &mut idle, &rig.tokens[30..60]).unwrap());
        assert_same_bits(&got, &want, (device, good_calls));
    }
}

/// Stops once so much is done.
struct Watch {
    shares: Vec<f64>,
    until: f64,
}

impl Observer for Watch {
    fn logits(&mut self, _: usize, _: &[f32]) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        self.shares.push(share);
        if share < self.until { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

#[test]
fn progress_rises_and_a_run_can_be_stopped() {
    let rig = Rig::new(Case::DeepseekV4);
    let settings = Settings { chunk: Some(25), outputs: Outputs::Last, ..PLAIN };
    let (mut engine, want) = (rig.split("cac", settings).0, logits(&mut rig.engine(PLAIN), &rig.tokens[..9]));
    for until in [0.4, 2.0] {
        let (mut sequence, mut watch) = (engine.start().unwrap(), Watch { shares: Vec::new(), until });
        let feed = Feed { sequence: &mut sequence, tokens: &rig.tokens, logits: Logits::Last };
        let result = engine.run(&mut [feed], &mut watch);
        assert_eq!(matches!(result, Err(Error::Stopped)), until < 1.0);
        let last = watch.shares[watch.shares.len() - 1];
        assert!(
            watch.shares.is_sorted() && (until.min(0.95)..=until.min(0.9) + 0.1).contains(&last),
            "{last}"
        );
    }
    assert_same_bits(&logits(&mut engine, &rig.tokens[..9]), &want, "after a stop");
}
