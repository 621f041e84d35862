//! Builds engines with chosen settings, devices and drives.

use std::sync::Arc;

use forebay_checkpoint::Checkpoint;
use forebay_cpu::{Cpu, Crew, Isa};
use forebay_device::{Device, Precision};
use forebay_engine::plan::{Host, Outputs, Plan, Settings, Split};
use forebay_engine::{Engine, Error, Feed, Logits, Sequence, Start};
use forebay_experts::{Files, Source};
use forebay_program::Program;
use forebay_testbed::Case;

pub const GIB: usize = 1 << 30;

pub const HOST: Host =
    Host { total: 64 * GIB, available: 32 * GIB, reserved: 0, working_bytes: Cpu::working_bytes };

/// Everything cached, one thread, and the whole prompt in a chunk.
pub const PLAIN: Settings = Settings {
    ram: None,
    slots: None,
    vram: None,
    vram_slots: None,
    pinned: None,
    cpu_share: None,
    context: Some(512),
    chunk: Some(512),
    threads: 1,
    precision: Precision::Fast,
    sequences: 1,
    snapshots: 0,
    sharing: None,
    outputs: Outputs::All,
};

pub struct Rig {
    pub program: Arc<Program>,
    pub checkpoint: Checkpoint,
    pub tokens: Vec<u32>,
    _folder: tempfile::TempDir,
}

impl Rig {
    pub fn new(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::open(&case.write(folder.path())).unwrap();
        let program = Arc::new(forebay_models::build(&checkpoint).unwrap());
        Self { program, checkpoint, tokens: case.tokens(), _folder: folder }
    }

    pub fn engine(&self, settings: Settings) -> Engine {
        self.custom(settings, Isa::best(), |files| Arc::new(files), |cpu| Box::new(cpu))
    }

    pub fn custom(
        &self,
        settings: Settings,
        isa: Isa,
        source: impl FnOnce(Files) -> Arc<dyn Source>,
        device: impl FnOnce(Cpu) -> Box<dyn Device>,
    ) -> Engine {
        let plan = Split::whole(&self.program, Plan::new(&self.program, settings, HOST).unwrap());
        let source = source(Files::open(self.checkpoint.files(), plan.access()).unwrap());
        let cpu = |loaded| {
            Cpu::new(self.program.clone(), loaded, settings.precision, Crew::new(settings.threads, isa)?)
                .map(device)
        };
        Engine::load(plan, source, vec![Start::Host(Box::new(cpu))], &mut |_| {}).unwrap()
    }
}

/// The logits of every token.
pub fn append(engine: &mut Engine, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<f32>, Error> {
    let mut all = Vec::new();
    engine
        .run(&mut [Feed { sequence, tokens, logits: Logits::All }], &mut |_, row: &[f32]| all.extend(row))?;
    Ok(all)
}

/// The logits of every token of a new sequence.
pub fn logits(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    let mut sequence = engine.start().unwrap();
    append(engine, &mut sequence, tokens).unwrap()
}

#[track_caller]
pub fn assert_same_bits(got: &[f32], want: &[f32], what: impl std::fmt::Debug) {
    assert_eq!(got.len(), want.len(), "{what:?}");
    let differing = got.iter().zip(want).position(|(a, b)| a.to_bits() != b.to_bits());
    assert_eq!(differing.map(|index| index / Case::VOCAB), None, "the first row that differs, for {what:?}");
}
