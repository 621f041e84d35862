//! Writes a test model, tiny or at its published width.

use std::path::PathBuf;

use clap::Parser;
use forebay_testbed::{Case, RealWidth};

/// Writes a test model into FOLDER/NAME and prints the path to open. With no arguments, lists the names.
#[derive(Parser)]
struct Arguments {
    #[arg(value_parser = find, requires = "folder")]
    name: Option<Case>,
    folder: Option<PathBuf>,
    /// Write other weights, and print what the reference script needs
    seed: Option<u64>,
    /// Use the published sizes, for timing. At full depth this can take hundreds of gigabytes
    #[arg(long, requires = "name", conflicts_with = "seed")]
    real_width: bool,
    /// The depth [default: as published]
    #[arg(long, requires = "real_width")]
    layers: Option<usize>,
    /// The routed experts of a layer [default: as published]
    #[arg(long, requires = "real_width")]
    experts: Option<usize>,
    /// The spread of the experts' popularity; 0 routes uniformly
    #[arg(long, requires = "real_width", default_value_t = 0.0)]
    skew: f32,
}

fn find(name: &str) -> Result<Case, &'static str> {
    Case::ALL.into_iter().find(|case| case.name() == name).ok_or("run with no arguments for the names")
}

fn main() {
    let Arguments { name, folder, seed, real_width, layers, experts, skew } = Arguments::parse();
    let (Some(case), Some(folder)) = (name, folder) else {
        return Case::ALL.iter().for_each(|case| println!("{}", case.name()));
    };
    if let Some(seed) = seed {
        println!("{}", case.write_draft(&folder, seed));
    } else if real_width {
        println!("{}", case.write_real_width(&folder, RealWidth { layers, experts, skew }).display());
    } else {
        println!("{}", case.write(&folder).display());
    }
}
