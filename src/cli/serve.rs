//! `forebay serve`.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use forebay_engine::Engine;
use forebay_engine::plan::Remedy;
use forebay_prefix::Folder;
use forebay_program::PAGE;
use forebay_scheduler::{Inbox, Scheduler};
use forebay_text::{ChatFormat, SamplingDefaults, Tokenizer};

use super::{Failure, Preload, Stats, args, console, interrupt, load, open};
use crate::Error;
use crate::model::{Serving, Workload};

fn bind(arguments: &args::Serve) -> Result<TcpListener, Failure> {
    let (host, port) = (arguments.host.trim_matches(['[', ']']), arguments.port);
    TcpListener::bind((host, port)).map_err(|cause| {
        Failure::Input(format!(
            "cannot listen on {host}, port {port}: {cause}; give another --host or --port"
        ))
    })
}

/// A Hugging Face name as it is, or the last part of a path.
fn model_name(model: &Path) -> String {
    let absolute = std::path::absolute(model).ok().filter(|path| path.exists());
    let name = absolute.as_deref().and_then(Path::file_name).unwrap_or(model.as_os_str()).to_string_lossy();
    name.trim_end_matches(".gguf").into()
}

pub fn run(arguments: &args::Serve) -> Result<(), Failure> {
    let common = &arguments.common;
    if arguments
        .api_key
        .as_ref()
        .is_some_and(|key| key.is_empty() || key.trim() != key || key.contains(char::is_control))
    {
        let remedy = "give one that a header can carry, or unset --api-key and FOREBAY_API_KEY";
        return Err(Failure::Input(format!(
            "the API key is empty, or has spaces around it or a line break; {remedy}"
        )));
    }
    // A port that is taken is reported before the long load, during which connections are refused.
    drop(bind(arguments)?);
    let folder = arguments.state_dir.as_deref().map(|path| Folder::open(path, arguments.state_dir_size));
    let (folder, stats) = (folder.transpose().map_err(Error::request)?, Stats::open(common)?);

    let model = open(common)?;
    let serving = Serving {
        parallel: arguments.parallel.map(usize::from),
        queue: arguments.queue.into(),
        prefix_bytes: arguments.prefix_cache.map(crate::options::bytes),
    };
    let mut plan = model.plan_for(&common.options(), Workload::Server(serving));
    if let Err(Error::DoesNotFit(refusal)) = &mut plan {
        refusal.reword(|remedy| match remedy {
            Remedy::Batch(sequences) => format!("--parallel {sequences}"),
            other => other.to_string(),
        });
    }
    let plan = plan?;
    let served = forebay_server::Model {
        name: model_name(&common.model),
        tokenizer: Tokenizer::load(&model.checkpoint).map_err(Error::model)?,
        format: ChatFormat::load(&model.checkpoint),
        defaults: SamplingDefaults::load(&model.checkpoint).map_err(Error::model)?,
        vocab: plan.plan.program.vocab,
        context: plan.context(),
    };
    drop(model);

    let mut engine = load(plan, Preload::Cpu)?;
    interrupt::catch_termination()?;
    let result = serve(&mut engine, served, folder, arguments);
    stats.conclude(&engine, result)
}

fn announce(engine: &Engine, name: &str) {
    let plan = engine.plan();
    console::say(&format!(
        "{name} on {}: context {}, {} replies at once with state for {} positions, {} of prefix cache in RAM",
        plan.device_names(),
        plan.context,
        plan.sequences,
        plan.state.pages * PAGE,
        ByteSize(plan.settings.prefix_bytes() as u64),
    ));
}

/// The engine stays on this thread, and the connections get another.
fn serve(
    engine: &mut Engine,
    model: forebay_server::Model,
    folder: Option<Folder>,
    arguments: &args::Serve,
) -> Result<(), Failure> {
    announce(engine, &model.name);
    let inbox = Inbox::new(arguments.queue.into());
    let scheduler = Scheduler::new(engine, inbox.clone(), folder)?;
    let failed = |cause| Failure::Input(format!("cannot serve: {cause}"));
    let listener = bind(arguments)?;
    let address = listener.local_addr().map_err(failed)?;
    if arguments.api_key.is_none() && !address.ip().to_canonical().is_loopback() {
        log::warn!("anyone who can reach {address} can use the model; set --api-key");
    }
    let settings = forebay_server::Settings {
        api_key: arguments.api_key.clone(),
        peers: arguments.peer.clone(),
        peer_timeout: Duration::from_secs(arguments.peer_timeout.into()),
        hold: Duration::from_secs(arguments.hold_time.into()),
        ..Default::default()
    };
    log::set_max_level(log::LevelFilter::Info);
    console::say(&format!("listening on http://{address}"));

    std::thread::scope(|scope| {
        let connections = std::thread::Builder::new().name("http".into()).spawn_scoped(scope, || {
            let _closing = inbox.close_on_drop();
            let stop = || interrupt::check().is_break() || inbox.is_closed();
            forebay_server::serve(listener, model, inbox.clone(), settings, stop)
        });
        let connections = connections.map_err(failed)?;
        scheduler.run()?;
        connections.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failed)
    })
}
