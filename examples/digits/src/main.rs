//! Trains a small classifier of handwritten digits with candle, on any number of ranks.

mod data;
mod data_parallel;
mod model;

use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;

/// Trains a classifier of handwritten digits. Start it with `tierce run`.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    mode: Mode,
    #[command(flatten)]
    run: Run,
}

#[derive(Subcommand)]
enum Mode {
    /// Every rank has the whole model, and a share of each batch
    DataParallel {
        /// Go on with the survivors when a rank is lost
        #[arg(long)]
        survive: bool,
    },
}

#[derive(Args)]
struct Run {
    /// Start from the weights in this safetensors file, rather than from random ones
    #[arg(long, global = true, value_name = "FILE")]
    init: Option<PathBuf>,
    /// How many batches to train on
    #[arg(long, global = true, default_value_t = 300)]
    steps: u64,
    /// Write the weights to this safetensors file
    #[arg(long, global = true, value_name = "FILE")]
    save: Option<PathBuf>,
}

fn main() -> anyhow::Result<()> {
    let Cli { mode: Mode::DataParallel { survive }, run } = Cli::parse();
    data_parallel::train(&run, survive)
}
