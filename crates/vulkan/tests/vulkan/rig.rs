//! Loads one program on the processor and on `vulkan:0`, and gives both the same steps.

use std::fmt::Debug;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use forebay_checkpoint::Checkpoint;
use forebay_cpu::{Cpu, Crew, Isa};
use forebay_device::{Allotment, Precision};
use forebay_engine::plan::{Card, Host, Outputs, Plan, Settings, Split};
use forebay_engine::{Engine, Error, Feed, Logits, Sequence, Start};
use forebay_experts::{Access, Files, Source};
use forebay_program::Program;
use forebay_testbed::Case;
use forebay_vulkan::{Gpu, Kind, Schedule, Trial, Vulkan};

const GIB: usize = 1 << 30;

const HOST: Host =
    Host { total: 64 * GIB, available: 32 * GIB, reserved: 0, working_bytes: Cpu::working_bytes };

pub const PRECISIONS: [Precision; 2] = [Precision::Fast, Precision::Exact];

pub static GPU: LazyLock<Arc<Gpu>> = LazyLock::new(|| open(Trial::default()));

/// A software rasteriser must run under the validation layers. A GPU does if they are installed.
pub fn open(trial: Trial) -> Arc<Gpu> {
    let gpu = Gpu::open_for(0, Trial { validate: true, ..trial }).or_else(|error| {
        let gpu = Gpu::open_for(0, trial)?;
        if gpu.adapter().kind == Kind::Software { Err(error) } else { Ok(gpu) }
    });
    gpu.unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
pub fn assert_no_complaints() {
    let complaints = Gpu::complaints();
    assert!(complaints.is_empty(), "{} messages of the layers, first {}", complaints.len(), complaints[0]);
}

/// How many tokens each sequence gets, and which yield logits.
pub type Step = (Vec<usize>, Logits);

pub fn together<const N: usize>(counts: &[[usize; N]]) -> Vec<Step> {
    counts.iter().map(|counts| (counts.to_vec(), Logits::All)).collect()
}

pub fn alone(counts: &[usize]) -> Vec<Step> {
    together(counts.as_chunks::<1>().0)
}

/// Every expert cached, and room for these steps.
pub fn fitting(steps: &[Step], precision: Precision) -> Settings {
    let sequences = steps[0].0.len();
    Settings {
        ram: None,
        slots: None,
        vram: Some(3 * GIB),
        vram_slots: None,
        pinned: None,
        cpu_share: None,
        context: (0..sequences).map(|index| steps.iter().map(|step| step.0[index]).sum()).max(),
        chunk: steps.iter().map(|step| step.0.iter().sum()).max(),
        threads: 1,
        precision,
        sequences,
        snapshots: 0,
        sharing: None,
        outputs: Outputs::All,
    }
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

impl Rig {
    pub fn of_path(path: &Path) -> Self {
        let checkpoint = Checkpoint::open(path).unwrap();
        let program = Arc::new(forebay_models::build(&checkpoint).unwrap());
        Self {
            name: path.display().to_string(),
            gpu: GPU.clone(),
            source: Arc::new(Files::open(checkpoint.files(), Access::Cached).unwrap()),
            tokens: program.vocab,
            parts: vec![("the logits".into(), program.vocab)],
            program,
            _folder: None,
        }
    }

    pub fn of_case(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rig = Self::of_path(case.write_draft(folder.path(), 1)["path"].as_str().unwrap().as_ref());
        Self { name: case.name().into(), _folder: Some(folder), ..rig }
    }

    pub fn on_gpu(&self, settings: Settings, replay: bool) -> Engine {
        self.allotted(settings, replay, |_| {}).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// As a discrete GPU, whatever it is. `alter` may depart from the plan.
    pub fn allotted(
        &self,
        settings: Settings,
        replay: bool,
        alter: impl FnOnce(&mut Allotment),
    ) -> Result<Engine, Error> {
        let (schedule, adapter) =
            (Schedule::new(&self.gpu, self.program.clone(), settings.precision), self.gpu.adapter());
        let card = Card::discrete(&adapter.name, &adapter.model, 4 * GIB, schedule.clone());
        let plan = Split::whole(
            &self.program,
            Plan::accelerated(&self.program, Settings { cpu_share: Some(0.0), ..settings }, HOST, card)
                .unwrap(),
        );
        let vulkan = |mut allotment| {
            alter(&mut allotment);
            Ok(Box::new(Vulkan::new(self.gpu.clone(), schedule, allotment, replay)?) as _)
        };
        Engine::load(plan, self.source.clone(), vec![Start::Accelerator(Box::new(vulkan))], &mut |_| {})
    }

    /// Continues sequence `i` with endless random text `i`, and appends the logits to `out`.
    pub fn step(
        &self,
        engine: &mut Engine,
        sequences: &mut [Sequence],
        step: &Step,
        out: &mut Vec<f32>,
    ) -> Result<(), Error> {
        let text = |(text, (sequence, &count)): (usize, (&Sequence, &usize))| {
            let token =
                |at: usize| fastrand::Rng::with_seed((text << 32 | at) as u64).u32(..self.tokens as u32);
            (sequence.tokens().len()..).take(count).map(token).collect()
        };
        let texts: Vec<Vec<u32>> = sequences.iter().zip(&step.0).enumerate().map(text).collect();
        let feeds = sequences.iter_mut().zip(&texts).map(|(sequence, tokens)| Feed {
            sequence,
            tokens,
            logits: step.1,
        });
        let result =
            engine.run(&mut feeds.collect::<Vec<_>>(), &mut |_, row: &[f32]| out.extend_from_slice(row));
        assert_no_complaints();
        result
    }

    /// The logits of each step, from new sequences.
    pub fn play(&self, engine: &mut Engine, steps: &[Step]) -> Vec<Vec<f32>> {
        let mut sequences: Vec<_> = steps[0].0.iter().map(|_| engine.start().unwrap()).collect();
        let mut logits = vec![Vec::new(); steps.len()];
        for (step, out) in steps.iter().zip(&mut logits) {
            self.step(engine, &mut sequences, step, out)
                .unwrap_or_else(|error| panic!("{}, {step:?}: {error}", self.name));
        }
        logits
    }

    /// What the processor gives, which is the scalar reference's bits.
    pub fn wanted(&self, steps: &[Step], precision: Precision) -> Vec<Vec<f32>> {
        let threads = share_of_cores();
        let plan = Split::whole(
            &self.program,
            Plan::new(&self.program, Settings { threads, ..fitting(steps, precision) }, HOST).unwrap(),
        );
        let cpu = |loaded| {
            Ok(Box::new(Cpu::new(self.program.clone(), loaded, precision, Crew::new(threads, Isa::best())?)?)
                as _)
        };
        self.play(
            &mut Engine::load(plan, self.source.clone(), vec![Start::Host(Box::new(cpu))], &mut |_| {})
                .unwrap(),
            steps,
        )
    }

    /// Errors are relative to the wanted value or, if that is small, to the median size in its part. In `fast`, an
    /// activation may round the other way, which moves one row by far more than float rounding does.
    pub fn assert_close(&self, got: &[Vec<f32>], want: &[Vec<f32>], precision: Precision, what: impl Debug) {
        let (got, want, width, mut start) = (got.concat(), want.concat(), self.program.vocab, 0);
        assert_eq!(got.len(), want.len(), "{}, {what:?}", self.name);
        for (name, end) in &self.parts {
            let columns = std::mem::replace(&mut start, *end)..*end;
            let mut sizes: Vec<_> =
                want.chunks(width).flat_map(|row| &row[columns.clone()]).map(|it| it.abs()).collect();
            sizes.retain(|&size| size > 0.0);
            assert!(!sizes.is_empty(), "{}: {name} is always zero", self.name);
            let middle = sizes.len() / 2;
            let usual = *sizes.select_nth_unstable_by(middle, f32::total_cmp).1;
            let worst = |(got, want): (&[f32], &[f32])| {
                columns
                    .clone()
                    .map(|at| (got[at] - want[at]).abs() / usual.max(want[at].abs()))
                    .fold(0.0, f32::max)
            };
            let rows: Vec<_> = got.chunks(width).zip(want.chunks(width)).map(worst).collect();
            let off = |bound: f32| rows.iter().filter(|&&error| error > bound).count();
            let allowed = if precision == Precision::Fast { rows.len().div_ceil(4) } else { 0 };
            assert!(
                off(2e-4) <= allowed && off(3e-2) == 0,
                "{}, {what:?}: rows of {name} are off by {rows:?}",
                self.name
            );
        }
    }

    pub fn assert_plays(&self, engine: &mut Engine, steps: &[Step], want: &[Vec<f32>], what: impl Debug) {
        self.assert_close(&self.play(engine, steps), want, engine.plan().settings.precision, what);
    }

    #[track_caller]
    pub fn assert_same_bits(&self, got: &[f32], want: &[f32], what: impl Debug) {
        let first = got.iter().zip(want).position(|(got, want)| got.to_bits() != want.to_bits());
        let place = first.map(|at| (at / self.program.vocab, at % self.program.vocab, got[at], want[at]));
        assert!(
            got.len() == want.len() && place.is_none(),
            "{}, {what:?}: row, column and bits {place:?}",
            self.name
        );
    }

    /// Against the processor, and then against itself in other steps, which take other kernels.
    pub fn check_in(&self, steps: &[Step], precision: Precision) {
        let settings = fitting(steps, precision);
        let got = self.play(&mut self.on_gpu(settings, true), steps);
        self.assert_close(&got, &self.wanted(steps, precision), precision, precision);
        let chunk = settings.chunk.map(|longest| if longest > 100 { 37 } else { 1 });
        let again = self.play(&mut self.on_gpu(Settings { chunk, ..settings }, true), steps);
        self.assert_same_bits(&again.concat(), &got.concat(), (precision, chunk));
    }

    pub fn check(&self, steps: &[Step]) {
        each(&PRECISIONS, |&precision| self.check_in(steps, precision));
    }
}

fn share_of_cores() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(3))
}

/// Checks all items on a few threads, and goes on after a failure so that each is reported.
pub fn each<T: Debug + Sync>(items: &[T], check: impl Fn(&T) + Sync) {
    let fails = |item: &&T| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(item))).is_err();
    let failed: Vec<_> = std::thread::scope(|scope| {
        let parts = items.chunks(items.len().div_ceil(share_of_cores()));
        let threads: Vec<_> =
            parts.map(|part| scope.spawn(move || part.iter().filter(fails).collect::<Vec<_>>())).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "{} of {} failed: {failed:?}", failed.len(), items.len());
}
