//! Commands and flags.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use crate::verify::{DEFAULT_TOKENS, LEAST_TOKENS};
use crate::{Device, Options, Precision, Split};

/// Runs Mixture-of-Experts language models that do not fit in memory.
#[derive(Parser)]
#[command(name = "forebay", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer a prompt, or with none on a terminal, chat
    Run(Run),
    /// Serve the OpenAI and Anthropic APIs
    Serve(Serve),
    /// Show what would go where in memory, and why
    Plan {
        #[command(flatten)]
        common: Common,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check that caches, batches, devices and rounding leave this model's answers as they should be
    Verify(Verify),
    /// Write the logits after each of some token ids
    Logits(Logits),
    /// Time prefill and decode on seeded random tokens
    Bench(Bench),
    /// List the processor and the GPUs, with their memory and features
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionName {
    /// Round the inputs of quantised weights to 8 bits, and keys and values to 16
    Fast,
    /// Keep activations and state in f32
    Exact,
}

#[derive(Clone, Copy, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Args)]
pub struct Common {
    /// A folder, a GGUF file, or a Hugging Face name: owner/name, or owner/name:QUANT for GGUF
    pub model: PathBuf,
    /// Memory for the whole process, such as 5GiB [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Engine")]
    ram: Option<u64>,
    /// Cache at most N experts in RAM
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Engine")]
    ram_slots: Option<NonZeroUsize>,
    /// Threads that compute [default: one for each core that may be used]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Engine")]
    threads: Option<NonZeroUsize>,
    /// Positions in a sequence [default: 32768, or what the model and memory allow]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Engine")]
    context: Option<NonZeroUsize>,
    /// Rows in a step of prefill [default: from the plan]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Engine")]
    chunk: Option<NonZeroUsize>,
    /// How much rounding the arithmetic allows
    #[arg(long, default_value = "fast", help_heading = "Engine")]
    precision: PrecisionName,
    /// Let sparse attention see N positions or entries, in place of the model's own number
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Engine")]
    index_topk: Option<NonZeroUsize>,
    /// Where to compute: auto, cpu, cuda:N or vulkan:N. Several, as in cuda:0,vulkan:1,cpu, split the layers
    #[arg(long, default_value = "auto", value_parser = device, value_delimiter = ',', help_heading = "Engine")]
    #[arg(action = ArgAction::Set)]
    device: Vec<Device>,
    /// Each device's share of the layers, as in 3,2,1 [default: in proportion to their memory]
    #[arg(long, value_name = "SHARES", value_parser = number, value_delimiter = ',', help_heading = "Engine")]
    #[arg(action = ArgAction::Set, allow_hyphen_values = true)]
    split: Vec<f64>,
    /// Write statistics to FILE at exit, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Engine")]
    pub stats: Option<PathBuf>,
    /// Memory for everything on a GPU, such as 8GiB, or a size for each, as in 20GiB,7GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size, value_delimiter = ',', help_heading = "GPU")]
    #[arg(action = ArgAction::Set)]
    vram: Vec<u64>,
    /// Keep at most N experts on each GPU
    #[arg(long, value_name = "N", value_parser = count, help_heading = "GPU")]
    vram_slots: Option<NonZeroUsize>,
    /// Page-lock at most this much RAM, staging included [default: the whole cache]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "GPU")]
    pinned: Option<u64>,
    /// Replay decode steps as CUDA graphs or Vulkan command buffers [default: on]
    #[arg(long, help_heading = "GPU")]
    graphs: Option<Switch>,
    /// Compute this share of the GPU's misses on the CPU, from 0 to 1 [default: by measured speeds]
    #[arg(long, value_name = "F", value_parser = share, allow_negative_numbers = true, help_heading = "GPU")]
    cpu_share: Option<f64>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub common: Common,
    /// The prompt. Without it or --prompt-file, piped input is the prompt
    pub prompt: Option<String>,
    /// Read the prompt from a UTF-8 file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompt_file: Option<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Continue the prompt as it is, without the model's chat format
    #[arg(long, conflicts_with_all = ["system", "think", "no_think"])]
    pub raw: bool,
    /// Let the model reason before it answers. Reasoning goes to stderr
    #[arg(long, overrides_with = "no_think")]
    pub think: bool,
    /// Ask for the answer without reasoning
    #[arg(long)]
    pub no_think: bool,
    /// The most tokens in a reply [default: until the context is full]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: the model's, or 0.7]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Keep the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Drop tokens less likely than this fraction of the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub min_p: Option<f32>,
    /// Fix the random draws
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub common: Common,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: String,
    /// The port. 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 8080)]
    pub port: u16,
    /// Clients must send this as a Bearer token or as x-api-key
    #[arg(
        long,
        value_name = "KEY",
        env = "FOREBAY_API_KEY",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    pub api_key: Option<String>,
    /// Replies that are computed together [default: 8, or fewer if their state is large]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub parallel: Option<u16>,
    /// Replies that may wait, before requests get 429
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub queue: u16,
    /// RAM for the state of earlier prompts, a part of --ram [default: up to a sixteenth of it]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub prefix_cache: Option<u64>,
    /// Keep the state of earlier prompts in this folder too, and across restarts
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// The most to keep in that folder
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = size, requires = "state_dir")]
    pub state_dir_size: u64,
    /// A worker that a prompt's state may be fetched from, as the router names it. Repeat it for each
    #[arg(long, value_name = "URL")]
    pub peer: Vec<forebay_server::Peer>,
    /// How long another worker may keep a hand-off waiting
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    pub peer_timeout: u16,
    /// How long a prompt's state waits to be fetched, and the most that fetching it may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..))]
    pub hold_time: u16,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub common: Common,
    /// The length of the text that each check runs, unless the context is shorter
    #[arg(long, value_name = "N", default_value_t = DEFAULT_TOKENS)]
    #[arg(value_parser = clap::value_parser!(u16).range(i64::from(LEAST_TOKENS)..))]
    pub tokens: u16,
    /// Also plant facts in a conversation of N tokens, and ask for them
    #[arg(long, value_name = "N", value_parser = count)]
    pub long: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Logits {
    #[command(flatten)]
    pub common: Common,
    /// A JSON array of token ids
    #[arg(long, value_name = "IDS.json")]
    pub tokens: PathBuf,
    /// Where to write f32 [tokens, vocab]
    #[arg(long, value_name = "FILE.npy")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub common: Common,
    /// Tokens to prefill in each sequence
    #[arg(long, value_name = "P")]
    pub prompt_tokens: u32,
    /// Tokens to decode in each sequence
    #[arg(long, value_name = "G")]
    pub gen_tokens: u32,
    /// Sequences that run together
    #[arg(long, value_name = "B", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub batch: u16,
    /// Runs, each with new tokens and the expert cache of the one before
    #[arg(long, value_name = "R", default_value = "1", value_parser = count)]
    pub repeat: NonZeroUsize,
    /// Chooses the tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn size(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).map_err(|_| "give a size such as 5GiB or 800MiB")
}

fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "give a whole number from 1")
}

fn number(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().map_err(|_| "give a number for each device, as in 3,2,1")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("give a number from 0 to 1")
}

fn device(text: &str) -> Result<Device, &'static str> {
    let text = text.trim();
    let (driver, ordinal) = text.split_once(':').unwrap_or((text, "0"));
    match (driver, ordinal.parse()) {
        _ if text == "auto" => Ok(Device::Auto),
        _ if text == "cpu" => Ok(Device::Cpu),
        ("cuda", Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        ("vulkan", Ok(ordinal)) => Ok(Device::Vulkan(ordinal)),
        _ => Err("give auto, cpu, or a GPU such as cuda:0 or vulkan:0"),
    }
}

impl Common {
    pub fn options(&self) -> Options {
        let precision = match self.precision {
            PrecisionName::Fast => Precision::Fast,
            PrecisionName::Exact => Precision::Exact,
        };
        let split = Split {
            devices: if self.device.len() > 1 { self.device.clone() } else { Vec::new() },
            shares: self.split.clone(),
            vram: if self.vram.len() > 1 { self.vram.clone() } else { Vec::new() },
        };
        Options {
            ram: self.ram,
            ram_slots: self.ram_slots,
            threads: self.threads,
            context: self.context,
            chunk: self.chunk,
            precision,
            index_topk: self.index_topk,
            device: if let [device] = self.device[..] { device } else { Device::Auto },
            split,
            vram: if let [vram] = self.vram[..] { Some(vram) } else { None },
            vram_slots: self.vram_slots,
            pinned: self.pinned,
            graphs: self.graphs.map(|graphs| matches!(graphs, Switch::On)),
            cpu_share: self.cpu_share,
        }
    }
}
