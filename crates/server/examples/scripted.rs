//! The real server in front of a scripted model, for testing clients.
//!
//! `scripted MODEL RULES.json [--port N] [--context N] [--api-key KEY]`. MODEL is a checkpoint, of which
//! only the tokenizer and the template are read, or the name of a test model such as `deepseek_v4`.
//! `tests/support/script.rs` describes the rules, for example
//! `[{"contains": "weather", "reply": "Sunny."}, {"reply": "Hello!", "token_delay_ms": 50}]`.

#[path = "../tests/support/script.rs"]
mod script;

use std::error::Error;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use forebay_server::Settings;
use forebay_testbed::Case;

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    rules: PathBuf,
    /// 0 picks a free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    #[arg(long, default_value_t = 131_072)]
    context: usize,
    #[arg(long)]
    api_key: Option<String>,
    /// The longest silence in a stream
    #[arg(long)]
    keep_alive_ms: Option<u64>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { model, rules, port, context, api_key, keep_alive_ms } = Arguments::parse();
    let folder = tempfile::tempdir()?;
    let case = Case::ALL.into_iter().find(|case| model.as_os_str() == case.name());
    let path = case.map_or(model, |case| case.write(folder.path()));
    let (model, queue) = script::scripted(&path, context, serde_json::from_slice(&std::fs::read(rules)?)?);
    folder.close()?;

    let defaults = Settings::default();
    let keep_alive = keep_alive_ms.map_or(defaults.keep_alive, Duration::from_millis);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    Ok(forebay_server::serve(listener, model, queue, Settings { api_key, keep_alive, ..defaults }, || false)?)
}
