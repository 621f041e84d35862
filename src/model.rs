//! From a checkpoint to a running engine.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use forebay_checkpoint::Checkpoint;
use forebay_engine::{Engine, plan};
use forebay_experts::Files;
use forebay_models::Overrides;
use forebay_program::Program;
use forebay_sampling::Scratch;
use forebay_scheduler::Scheduler;

use crate::backend::{Backends, Job};
use crate::options::bytes;
use crate::session::Text;
use crate::{Error, Options, Precision, Session};

/// As read, as a message, as rendered and as ids, for this turn and a trial of the next.
const PROMPT_COPIES: u64 = 12;

/// A checkpoint whose headers have been read and checked.
pub struct Model {
    pub(crate) checkpoint: Checkpoint,
}

/// How a model would use memory. It prints as `forebay plan` does.
pub struct Plan {
    pub(crate) plan: plan::Split,
    pub(crate) backends: Backends,
    files: Vec<PathBuf>,
}

/// What the memory is planned for.
#[derive(Clone, Copy)]
pub(crate) enum Workload {
    /// A conversation, with a tokenizer and a snapshot between turns.
    Text,
    /// The logits of every token of one sequence.
    Logits,
    /// This many sequences of token ids.
    Batch(usize),
    /// The logits of every token of some sequences, while the caller keeps `reserved` bytes.
    Trial { sequences: usize, reserved: usize },
    /// Many conversations, which share their state.
    Server(Serving),
}

/// A server's counts. `None` leaves one to the planner.
#[derive(Clone, Copy)]
pub(crate) struct Serving {
    pub parallel: Option<usize>,
    pub queue: usize,
    pub prefix_bytes: Option<usize>,
}

impl Model {
    /// Works out what [`Model::load`] would do, from the headers alone.
    pub fn plan(&self, options: &Options) -> Result<Plan, Error> {
        self.plan_for(options, Workload::Text)
    }

    /// Loads the tokenizer and the weights that every token uses. Experts are read when needed.
    pub fn load(self, options: &Options) -> Result<Session, Error> {
        let (plan, text) = (self.plan(options)?, Text::load(&self.checkpoint)?);
        drop(self);
        Ok(Session::new(plan.load(&mut |_| {})?, text))
    }

    pub(crate) fn plan_for(&self, options: &Options, workload: Workload) -> Result<Plan, Error> {
        self.plan_program(self.program(options)?, options, workload)
    }

    pub(crate) fn program(&self, options: &Options) -> Result<Program, Error> {
        options.check()?;
        let overrides = Overrides { index_topk: get(options.index_topk), context: get(options.context) };
        forebay_models::build_with(&self.checkpoint, overrides).map_err(Error::model)
    }

    /// Plans [`Model::program`], or a [`Program::part`] of it that starts with its first node.
    pub(crate) fn plan_program(
        &self,
        program: Program,
        options: &Options,
        workload: Workload,
    ) -> Result<Plan, Error> {
        let settings = plan::Settings {
            ram: options.ram.map(bytes),
            slots: get(options.ram_slots),
            vram: options.vram.map(bytes),
            vram_slots: get(options.vram_slots),
            pinned: options.pinned.map(bytes),
            cpu_share: options.cpu_share,
            context: get(options.context),
            chunk: get(options.chunk),
            threads: get(options.threads).unwrap_or_else(forebay_host::threads),
            precision: match options.precision {
                Precision::Fast => forebay_device::Precision::Fast,
                Precision::Exact => forebay_device::Precision::Exact,
            },
            sequences: match workload {
                Workload::Batch(sequences) | Workload::Trial { sequences, .. } => sequences,
                _ => 1,
            },
            snapshots: usize::from(matches!(workload, Workload::Text)),
            sharing: None,
            outputs: match workload {
                Workload::Logits | Workload::Trial { .. } => plan::Outputs::All,
                _ => plan::Outputs::Last,
            },
        };
        let text = match workload {
            Workload::Text => {
                forebay_text::memory_bound(&self.checkpoint)
                    + Scratch::memory_bound(program.vocab)
                    + PROMPT_COPIES * options.longest_prompt()
            }
            Workload::Server(Serving { parallel, queue, .. }) => {
                let context = settings.context.unwrap_or(plan::DEFAULT_CONTEXT).min(program.max_context);
                let running = parallel.unwrap_or(plan::DEFAULT_SEQUENCES);
                forebay_text::memory_bound(&self.checkpoint)
                    + forebay_server::memory_bound(program.vocab, context, running, queue)
                    + Scheduler::memory_bound(context, running, queue) as u64
            }
            Workload::Trial { reserved, .. } => reserved as u64,
            Workload::Logits | Workload::Batch(_) => 0,
        };
        let (reserved, program) = (header_bytes(&program) + bytes(text), Arc::new(program));
        let (plan, backends) = Job { program: &program, options, settings, workload, reserved }.plan()?;
        Ok(Plan { plan, backends, files: self.checkpoint.files().to_vec() })
    }
}

fn get(count: Option<NonZeroUsize>) -> Option<usize> {
    count.map(NonZeroUsize::get)
}

/// What the allocator may keep of parsed headers and of the program: a GGUF's header holds the
/// vocabulary and its merges, and a safetensors header up to nine tensors for each expert.
fn header_bytes(program: &Program) -> usize {
    program.vocab * 320 + program.experts() * 4096
}

impl Plan {
    /// The bytes that the process stays under.
    pub fn budget(&self) -> u64 {
        self.plan.budget as u64
    }

    /// Positions in a sequence.
    pub fn context(&self) -> usize {
        self.plan.context
    }

    pub(crate) fn report(&self) -> plan::Report {
        plan::Report::new(&self.plan)
    }

    /// Checks a sequence before anything is loaded for it.
    pub(crate) fn admit(&self, tokens: &[u32]) -> Result<(), Error> {
        self.plan.admit(0, tokens).map_err(Error::engine)
    }

    pub(crate) fn load(self, progress: &mut dyn FnMut(f64)) -> Result<Engine, Error> {
        let Self { plan, backends, files } = self;
        let files = Files::open(&files, plan.access()).map_err(|error| Error::Run(error.into()))?;
        backends.load(plan, Arc::new(files), progress).map_err(Error::engine)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report().fmt(f)
    }
}
