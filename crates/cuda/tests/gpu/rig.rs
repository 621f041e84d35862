//! Loads one program on the processor and on the GPU, and gives both the same steps.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use forebay_checkpoint::Checkpoint;
use forebay_cpu::{Cpu, Crew, Helper, Isa};
use forebay_cuda::{Cuda, Gpu, Schedule};
use forebay_device::{Allotment, Precision};
use forebay_engine::plan::{Card, Host, Outputs, Plan, Settings, Split};
use forebay_engine::{Engine, Error, Feed, Logits, Sequence, Start};
use forebay_experts::{Access, Files, Source};
use forebay_program::Program;
use forebay_testbed::Case;

const GIB: usize = 1 << 30;

pub const PRECISIONS: [Precision; 2] = [Precision::Fast, Precision::Exact];

/// Every expert cached, and a step for each run.
pub const PLAIN: Settings = Settings {
    ram: None,
    slots: None,
    vram: Some(3 * GIB),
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

pub static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| Gpu::open(0).unwrap_or_else(|error| panic!("{error}")));

/// How many tokens each sequence gets, and which yield logits.
pub type Step = (Vec<usize>, Logits);

/// Steps of one sequence.
pub fn alone(counts: &[usize]) -> Vec<Step> {
    counts.iter().map(|&count| (vec![count], Logits::All)).collect()
}

/// Steps of several sequences.
pub fn together<const N: usize>(counts: &[[usize; N]]) -> Vec<Step> {
    counts.iter().map(|counts| (counts.to_vec(), Logits::All)).collect()
}

/// Settings with room for these steps.
pub fn fitting(steps: &[Step], precision: Precision) -> Settings {
    let sequences = steps[0].0.len();
    let context = (0..sequences).map(|index| steps.iter().map(|step| step.0[index]).sum()).max();
    let chunk = steps.iter().map(|step| step.0.iter().sum()).max();
    Settings { context, chunk, sequences, precision, ..PLAIN }
}

pub struct Rig {
    pub name: String,
    pub gpu: Arc<Gpu>,
    pub program: Arc<Program>,
    pub source: Arc<dyn Source>,
    /// Tokens are below this.
    pub tokens: usize,
    /// Where each named part of a row of logits ends.
    pub parts: Vec<(String, usize)>,
    pub _folder: Option<tempfile::TempDir>,
}

fn host(working_bytes: fn(&Program, usize, usize) -> usize) -> Host {
    Host { total: 64 * GIB, available: 32 * GIB, reserved: 0, working_bytes }
}

impl Rig {
    pub fn of_case(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // Unlike `write`, this does not read the case's reference.
        let draft = case.write_draft(folder.path(), 1);
        let checkpoint = Checkpoint::open(draft["path"].as_str().unwrap().as_ref()).unwrap();
        Self {
            name: case.name().into(),
            program: Arc::new(forebay_models::build(&checkpoint).unwrap()),
            source: Arc::new(Files::open(checkpoint.files(), Access::Cached).unwrap()),
            tokens: Case::VOCAB,
            parts: vec![("the logits".into(), Case::VOCAB)],
            gpu: GPU.clone(),
            _folder: Some(folder),
        }
    }

    pub fn on_cpu(&self, settings: Settings) -> Engine {
        let threads = (cores() / 4).max(1);
        let settings = Settings { slots: None, threads, ..settings };
        let plan = Split::whole(
            &self.program,
            Plan::new(&self.program, settings, host(Cpu::working_bytes)).unwrap(),
        );
        let cpu = |loaded| {
            Ok(Box::new(Cpu::new(
                self.program.clone(),
                loaded,
                settings.precision,
                Crew::new(threads, Isa::best())?,
            )?) as _)
        };
        Engine::load(plan, self.source.clone(), vec![Start::Host(Box::new(cpu))], &mut |_| {}).unwrap()
    }

    pub fn on_gpu(&self, settings: Settings, graphs: bool) -> Engine {
        self.allotted(settings, graphs, |_| {}).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// `alter` may depart from the plan.
    pub fn allotted(
        &self,
        settings: Settings,
        graphs: bool,
        alter: impl FnOnce(&mut Allotment),
    ) -> Result<Engine, Error> {
        let (schedule, total) = (
            Schedule::new(&self.gpu, self.program.clone(), settings.precision),
            self.gpu.memory().unwrap().1,
        );
        let card = Card::discrete(self.gpu.name(), self.gpu.model(), total, schedule.clone());
        let card = Card { unified: self.gpu.is_integrated(), ..card };
        let plan = Split::whole(
            &self.program,
            Plan::accelerated(&self.program, settings, host(Helper::working_bytes), card).unwrap(),
        );
        let cuda = |mut allotment| {
            alter(&mut allotment);
            let helper = Box::new(Helper::new(Crew::new(settings.threads, Isa::best())?));
            Ok(Box::new(Cuda::new(self.gpu.clone(), schedule, allotment, graphs, helper)?) as _)
        };
        Engine::load(plan, self.source.clone(), vec![Start::Accelerator(Box::new(cuda))], &mut |_| {})
    }

    /// Part of one of many endless random texts.
    pub fn text(&self, text: usize, positions: Range<usize>) -> Vec<u32> {
        let token =
            |position| fastrand::Rng::with_seed((text << 32 | position) as u64).u32(..self.tokens as u32);
        positions.map(token).collect()
    }

    /// Continues sequence `i` with text `i`, and appends the logits to `out`.
    pub fn step(
        &self,
        engine: &mut Engine,
        sequences: &mut [Sequence],
        (counts, logits): &Step,
        out: &mut Vec<f32>,
    ) -> Result<(), Error> {
        let starts = sequences.iter().map(|sequence| sequence.tokens().len());
        let texts: Vec<_> = starts
            .zip(counts)
            .enumerate()
            .map(|(text, (at, count))| self.text(text, at..at + count))
            .collect();
        let feeds = sequences.iter_mut().zip(&texts).map(|(sequence, tokens)| Feed {
            sequence,
            tokens,
            logits: *logits,
        });
        engine.run(&mut feeds.collect::<Vec<_>>(), &mut |_, row: &[f32]| out.extend_from_slice(row))
    }

    /// The logits of each step, from new sequences.
    pub fn play(&self, engine: &mut Engine, steps: &[Step]) -> Vec<Vec<f32>> {
        let mut sequences: Vec<_> = steps[0].0.iter().map(|_| engine.start().unwrap()).collect();
        let play = |step| {
            let mut out = Vec::new();
            if let Err(error) = self.step(engine, &mut sequences, step, &mut out) {
                panic!(
                    "{} on {}, {:?}, {step:?}: {error}",
                    self.name,
                    engine.plan().device_names(),
                    engine.plan().settings
                );
            }
            out
        };
        steps.iter().map(play).collect()
    }

    /// What the processor gives.
    pub fn wanted(&self, steps: &[Step], precision: Precision) -> Vec<Vec<f32>> {
        let want = self.play(&mut self.on_cpu(fitting(steps, precision)), steps);
        for (name, end) in &self.parts {
            let mut rows = want.iter().flat_map(|step| step.chunks(self.program.vocab));
            assert!(rows.any(|row| row[end - 1] != 0.0), "{}: {name} is always zero", self.name);
        }
        want
    }

    pub fn assert_plays(&self, engine: &mut Engine, steps: &[Step], want: &[Vec<f32>], what: impl Debug) {
        for (index, (got, want)) in self.play(engine, steps).iter().zip(want).enumerate() {
            self.assert_same_bits(got, want, format_args!("{what:?}, step {index} of {:?}", steps[index].0));
        }
    }

    pub fn check_in(&self, steps: &[Step], precision: Precision) {
        let mut engine = self.on_gpu(fitting(steps, precision), true);
        self.assert_plays(&mut engine, steps, &self.wanted(steps, precision), precision);
    }

    pub fn check(&self, steps: &[Step]) {
        PRECISIONS.into_iter().for_each(|precision| self.check_in(steps, precision));
    }

    pub fn assert_same_bits(&self, got: &[f32], want: &[f32], what: impl Debug) {
        assert_eq!(got.len(), want.len(), "{}, {what:?}", self.name);
        if bytemuck::cast_slice::<_, u32>(got) == bytemuck::cast_slice::<_, u32>(want) {
            return;
        }
        let (width, mut start, mut report) = (self.program.vocab, 0, String::new());
        for (name, end) in &self.parts {
            let indices = (0..got.len()).step_by(width).flat_map(|row| row + start..row + end);
            let mut differing = indices.filter(|&index| got[index].to_bits() != want[index].to_bits());
            if let Some(first) = differing.next() {
                let (count, row, column) = (1 + differing.count(), first / width, first % width - start);
                let (got, want) = (got[first], want[first]);
                report += &format!("\n  {name}: {count} differ; [{row}, {column}] is {got:e}, not {want:e}");
            }
            start = *end;
        }
        panic!("{}, {what:?}:{report}", self.name);
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Checks all items on a few threads, and goes on after a failure so that each is reported.
pub fn each<T: Sync + Debug>(items: &[T], check: impl Fn(&T) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || {
        let items = std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed)));
        let fails =
            |item: &&T| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(item))).is_err();
        items.filter(fails).collect::<Vec<_>>()
    };
    let failed: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..cores().div_ceil(3)).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "{} of {} failed: {failed:?}", failed.len(), items.len());
}
