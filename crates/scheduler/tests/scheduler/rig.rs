//! A scheduler on a thread, and writers that report the bits of each row of logits.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use forebay_checkpoint::Checkpoint;
use forebay_cpu::{Cpu, Crew, Isa};
use forebay_device::{Precision, StateLayout};
use forebay_engine::plan::{Host, Outputs, Portion, Seat, Settings, Sharing, Split};
use forebay_engine::{Engine, Feed, Logits, Start};
use forebay_experts::{Files, Source};
use forebay_prefix::Folder;
use forebay_program::Program;
use forebay_scheduler::{Cut, Inbox, Job, Queue, Scheduler, Writer};
use forebay_testbed::Case;

pub const CONTEXT: usize = 2048;

/// Logs alone; logs with strides, and windows; and cells too.
pub const KINDS: [Case; 3] = [Case::Granite, Case::DeepseekV4Gguf, Case::Qwen4ExpGguf];

pub fn settings(sequences: usize, prefix_bytes: usize) -> Settings {
    Settings {
        ram: None,
        slots: None,
        vram: None,
        vram_slots: None,
        pinned: None,
        cpu_share: None,
        context: Some(CONTEXT),
        chunk: None,
        threads: 1,
        precision: Precision::Fast,
        sequences,
        snapshots: 0,
        sharing: Some(Sharing { spare_pages: 0, prefix_bytes }),
        outputs: Outputs::Last,
    }
}

pub fn roomy() -> Settings {
    settings(4, 256 << 20)
}

pub fn random(seed: u64, len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u32(1..Case::VOCAB as u32)).collect()
}

/// A token that any differing bit would probably change, and never 0.
fn choose(logits: &[f32]) -> u32 {
    let sum = logits.iter().fold(0u32, |sum, logit| sum.wrapping_mul(31).wrapping_add(logit.to_bits()));
    1 + sum % (Case::VOCAB as u32 - 1)
}

pub struct Rig {
    pub program: Arc<Program>,
    pub files: Vec<PathBuf>,
    plain: Mutex<Option<Engine>>,
    pub folder: tempfile::TempDir,
}

impl Rig {
    pub fn new(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::open(&case.write(folder.path())).unwrap();
        let program = Arc::new(forebay_models::build(&checkpoint).unwrap());
        Self { program, files: checkpoint.files().to_vec(), plain: Mutex::default(), folder }
    }

    pub fn layout(&self) -> StateLayout {
        StateLayout::new(&self.program, Precision::Fast)
    }

    pub fn engine_on(&self, settings: Settings, source: impl FnOnce(Files) -> Arc<dyn Source>) -> Engine {
        self.engine_in(1, settings, source)
    }

    /// On the processor, taken for so many different devices.
    pub fn engine_in(
        &self,
        lanes: usize,
        settings: Settings,
        source: impl FnOnce(Files) -> Arc<dyn Source>,
    ) -> Engine {
        let host =
            Host { total: 1 << 36, available: 1 << 35, reserved: 0, working_bytes: Cpu::working_bytes };
        let cut = |lane| self.program.layers.len() * lane / lanes;
        let portion = |lane| Portion::new(&self.program, cut(lane)..cut(lane + 1), settings.precision);
        let seats: Vec<_> = (0..lanes).map(|lane| Seat::new(portion(lane), host, None)).collect();
        let mut plan = Split::new(&self.program, &seats, settings).unwrap();
        plan.lanes = lanes;
        let starts = seats.iter().map(|Seat { portion, .. }| {
            Start::host(|it| {
                Cpu::new(portion.program.clone(), it, settings.precision, Crew::new(1, Isa::best())?)
            })
        });
        let source = source(Files::open(&self.files, plan.access()).unwrap());
        Engine::load(plan, source, starts.collect(), &mut |_| {}).unwrap()
    }

    pub fn engine(&self, settings: Settings) -> Engine {
        self.engine_on(settings, |files| Arc::new(files))
    }

    /// The reply of a new sequence, without a scheduler.
    pub fn alone(&self, prompt: &[u32], count: usize) -> Vec<u32> {
        let mut plain = self.plain.lock().unwrap();
        let engine = plain.get_or_insert_with(|| self.engine(settings(1, 0)));
        let (mut sequence, mut reply) = (engine.start().unwrap(), Vec::new());
        while reply.len() < count {
            let tokens = reply.last().map_or(prompt.to_vec(), |&token| vec![token]);
            let feed = Feed { sequence: &mut sequence, tokens: &tokens, logits: Logits::Last };
            engine.run(&mut [feed], &mut |_, row: &[f32]| reply.push(choose(row))).unwrap();
        }
        reply
    }

    /// Runs `test` against a scheduler, which then stops as a server's does.
    pub fn serve<T>(
        &self,
        settings: Settings,
        folder: Option<(&Path, u64)>,
        test: impl FnOnce(&Client) -> T,
    ) -> T {
        self.serve_on(self.engine(settings), Inbox::new(64), folder, test)
    }

    /// The inbox may hold jobs already, which then all arrive at once.
    pub fn serve_on<T>(
        &self,
        mut engine: Engine,
        inbox: Arc<Inbox>,
        folder: Option<(&Path, u64)>,
        test: impl FnOnce(&Client) -> T,
    ) -> T {
        let folder = folder.map(|(path, limit)| Folder::open(path, limit).unwrap());
        let scheduler = Scheduler::new(&mut engine, inbox.clone(), folder).unwrap();
        let result = std::thread::scope(|scope| {
            scope.spawn(|| scheduler.run().unwrap());
            let _closing = inbox.close_on_drop();
            test(&Client { rig: self, inbox: &inbox })
        });
        assert_eq!(engine.pool().free(), engine.plan().state, "state was leaked");
        result
    }
}

pub struct Client<'a> {
    rig: &'a Rig,
    pub inbox: &'a Inbox,
}

impl Client<'_> {
    /// Checks a reply against the plain one, and returns it with the count of cached tokens.
    #[track_caller]
    pub fn ask(&self, prompt: &[u32], count: usize) -> (Vec<u32>, usize) {
        let outcome = submit(self.inbox, prompt, count).wait();
        assert_eq!((&outcome.tokens, outcome.cut), (&self.rig.alone(prompt, count), None));
        (outcome.tokens, outcome.cached)
    }

    /// The tokens of a prompt that came from the cache.
    #[track_caller]
    pub fn cached(&self, prompt: &[u32]) -> usize {
        self.ask(prompt, 3).1
    }

    pub fn figure(&self, name: &str) -> usize {
        self.inbox.figures().iter().find(|figure| figure.name == name).unwrap().value as usize
    }
}

pub enum News {
    Start(usize),
    Token(u32),
    Cut(Cut),
}

pub struct Recorder {
    left: usize,
    news: Sender<News>,
    abandoned: Arc<AtomicBool>,
    /// Runs before each token.
    pub hook: Box<dyn FnMut() + Send>,
}

impl Writer for Recorder {
    fn start(&mut self, cached: usize) {
        let _ = self.news.send(News::Start(cached));
    }

    fn next(&mut self, logits: &[f32]) -> Option<u32> {
        (self.hook)();
        let token = choose(logits);
        let _ = self.news.send(News::Token(token));
        self.left -= 1;
        (self.left > 0).then_some(token)
    }

    fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    fn cut(&mut self, cut: Cut) {
        let _ = self.news.send(News::Cut(cut));
    }
}

pub struct Pending {
    pub news: Receiver<News>,
    pub abandoned: Arc<AtomicBool>,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub cached: usize,
    pub tokens: Vec<u32>,
    pub cut: Option<Cut>,
}

impl Pending {
    /// Until the scheduler has dropped the writer.
    pub fn wait(self) -> Outcome {
        let mut outcome = Outcome::default();
        for news in self.news {
            match news {
                News::Start(cached) => outcome.cached = cached,
                News::Token(token) => outcome.tokens.push(token),
                News::Cut(cut) => outcome.cut = Some(cut),
            }
        }
        outcome
    }
}

pub fn recorder(count: usize) -> (Recorder, Pending) {
    let ((sender, news), abandoned) = (channel(), Arc::<AtomicBool>::default());
    (
        Recorder { left: count, news: sender, abandoned: abandoned.clone(), hook: Box::new(|| {}) },
        Pending { news, abandoned },
    )
}

/// The last three tokens stand for a generation prompt.
pub fn job(prompt: &[u32], recorder: Recorder) -> Job {
    Job {
        prompt: prompt.into(),
        lasting: prompt.len().saturating_sub(3),
        writers: vec![Box::new(recorder)],
        handoff: None,
    }
}

pub fn submit(inbox: &Inbox, prompt: &[u32], count: usize) -> Pending {
    let (recorder, pending) = recorder(count);
    inbox.submit(job(prompt, recorder)).unwrap();
    pending
}
