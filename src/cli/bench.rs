//! `forebay bench`.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use forebay_cpu::Isa;
use forebay_engine::plan::Remedy;
use forebay_engine::{Engine, Feed, Logits, Observer, Sequence};
use forebay_experts::Traffic;
use serde::Serialize;
use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use super::{Failure, Preload, Progress, Stats, args, interrupt, load, open, print, print_json};
use crate::Error;
use crate::model::Workload;

/// Rates are totals over the batch, and 0 for a phase without tokens.
#[derive(Serialize)]
struct Run {
    prefill_tok_s: f64,
    decode_tok_s: f64,
    disk_bytes_per_token: u64,
    #[serde(flatten)]
    gpu: Option<GpuRun>,
    logits_hash: String,
}

/// Of decode.
#[derive(Serialize)]
struct GpuRun {
    upload_bytes_per_token: u64,
    cpu_experts_per_token: f64,
    vram_hit_rate: f64,
}

impl GpuRun {
    fn between(before: Traffic, after: Traffic, tokens: u64) -> Self {
        let (hits, misses) =
            (after.counts.hits - before.counts.hits, after.counts.misses - before.counts.misses);
        Self {
            upload_bytes_per_token: (after.uploaded_bytes - before.uploaded_bytes) / tokens.max(1),
            cpu_experts_per_token: (after.cpu_experts - before.cpu_experts) as f64 / tokens.max(1) as f64,
            vram_hit_rate: hits as f64 / (hits + misses).max(1) as f64,
        }
    }

    fn describe(&self) -> String {
        format!(
            "{:.1}% hits in VRAM, {:.1} MB uploaded, {:.1} experts on the CPU and ",
            self.vram_hit_rate * 100.0,
            self.upload_bytes_per_token as f64 / 1e6,
            self.cpu_experts_per_token
        )
    }
}

pub fn run(arguments: &args::Bench) -> Result<(), Failure> {
    let common = &arguments.common;
    let length = arguments.prompt_tokens as usize + arguments.gen_tokens as usize;
    let Some(length) = NonZeroUsize::new(length) else {
        return Err(Failure::Input("there is nothing to time; raise --prompt-tokens or --gen-tokens".into()));
    };
    let (stats, mut options) = (Stats::open(common)?, common.options());
    let context = *options.context.get_or_insert(length);
    if length > context {
        return Err(forebay_engine::Error::Context { tokens: length.get(), context: context.get() }.into());
    }
    let mut plan = open(common)?.plan_for(&options, Workload::Batch(arguments.batch.into()));
    if let Err(Error::DoesNotFit(refusal)) = &mut plan
        && context == length
    {
        refusal.reword(|remedy| match remedy {
            Remedy::Context(length) => format!("--prompt-tokens and --gen-tokens that add up to {length}"),
            other => other.to_string(),
        });
    }
    let mut engine = load(plan?, Preload::All)?;
    let result = repeat(&mut engine, arguments);
    stats.conclude(&engine, result)
}

fn repeat(engine: &mut Engine, arguments: &args::Bench) -> Result<(), Failure> {
    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let mut runs = Vec::new();
    for _ in 0..arguments.repeat.get() {
        let run = once(engine, arguments, &mut random)?;
        match arguments.json {
            true => runs.push(run),
            false => print(&format!(
                "prefill {:.2} tok/s, decode {:.2} tok/s, {}{:.1} MB from disk a token, logits {}",
                run.prefill_tok_s,
                run.decode_tok_s,
                run.gpu.as_ref().map(GpuRun::describe).unwrap_or_default(),
                run.disk_bytes_per_token as f64 / 1e6,
                run.logits_hash
            ))?,
        }
    }
    if !arguments.json {
        return Ok(());
    }
    print_json(&json!({
        "prompt_tokens": arguments.prompt_tokens,
        "gen_tokens": arguments.gen_tokens,
        "batch": arguments.batch,
        "threads": engine.plan().settings.threads,
        "kernels": Isa::best().name(),
        "slots": engine.plan().slots(),
        "device": engine.plan().device_names(),
        "vram_slots": engine.plan().vram_slots(),
        "runs": runs,
    }))
}

/// Draws the tokens, and hashes logits in the order of positions and then of sequences, which no setting changes.
struct Watcher<'a> {
    random: &'a mut fastrand::Rng,
    vocab: u32,
    hash: Xxh3,
    /// The time spent on that, which is no work of the engine's and so not in its rates.
    hashing: Duration,
    progress: Progress,
    /// The tokens drawn in decode, and how many it is to have. Both are 0 in prefill.
    decoded: (u64, u64),
}

impl Observer for Watcher<'_> {
    fn logits(&mut self, _: usize, row: &[f32]) -> ControlFlow<()> {
        let started = Instant::now();
        self.hash.update(bytemuck::cast_slice(row));
        self.hashing += started.elapsed();
        ControlFlow::Continue(())
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        match self.decoded {
            (_, 0) => self.progress.show(share, format_args!("timing prefill")),
            (drawn, all) => self.progress.show(drawn as f64 / all as f64, format_args!("timing decode")),
        }
        interrupt::check()
    }

    fn further(&mut self, _: usize) -> Option<u32> {
        (self.decoded.0 < self.decoded.1).then(|| {
            self.decoded.0 += 1;
            self.random.u32(..self.vocab)
        })
    }
}

/// Gives each sequence `count` tokens, and in decode as many more as the watcher has.
fn feed(
    engine: &mut Engine,
    sequences: &mut [Sequence],
    count: u32,
    watcher: &mut Watcher,
) -> Result<(), Failure> {
    let mut draw = || (0..count).map(|_| watcher.random.u32(..watcher.vocab)).collect();
    let tokens: Vec<Vec<u32>> = sequences.iter().map(|_| draw()).collect();
    let feeds = sequences.iter_mut().zip(&tokens);
    let mut feeds: Vec<_> =
        feeds.map(|(sequence, tokens)| Feed { sequence, tokens, logits: Logits::Last }).collect();
    let run = if watcher.decoded.1 > 0 { Engine::decode } else { Engine::run };
    Ok(run(engine, &mut feeds, watcher)?)
}

fn once(engine: &mut Engine, arguments: &args::Bench, random: &mut fastrand::Rng) -> Result<Run, Failure> {
    let mut sequences = (0..arguments.batch).map(|_| engine.start()).collect::<Result<Vec<Sequence>, _>>()?;
    let total = |count: u32| u64::from(count) * u64::from(arguments.batch);
    let rate = |count: u32, since: Instant, watcher: &mut Watcher| {
        let took = since.elapsed().saturating_sub(std::mem::take(&mut watcher.hashing));
        total(count) as f64 / took.as_secs_f64().max(1e-9)
    };

    let (vocab, (hash, hashing, progress, decoded)) = (engine.program().vocab as u32, Default::default());
    let (mut watcher, started) =
        (Watcher { random, vocab, hash, hashing, progress, decoded }, Instant::now());
    feed(engine, &mut sequences, arguments.prompt_tokens, &mut watcher)?;
    let prefill_tok_s = rate(arguments.prompt_tokens, started, &mut watcher);

    let (read, traffic, started) = (engine.bytes_read(), engine.traffic(), Instant::now());
    let first = arguments.gen_tokens.min(1);
    watcher.decoded = (total(first), total(arguments.gen_tokens));
    feed(engine, &mut sequences, first, &mut watcher)?;
    Ok(Run {
        prefill_tok_s,
        decode_tok_s: rate(arguments.gen_tokens, started, &mut watcher),
        disk_bytes_per_token: (engine.bytes_read() - read)
            .checked_div(total(arguments.gen_tokens))
            .unwrap_or(0),
        gpu: traffic
            .zip(engine.traffic())
            .map(|(before, after)| GpuRun::between(before, after, total(arguments.gen_tokens))),
        logits_hash: format!("{:016x}", watcher.hash.digest()),
    })
}
