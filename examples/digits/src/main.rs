//! Trains a small classifier of handwritten digits with candle, on any number of ranks.

mod data;
mod data_parallel;
mod model;
mod parameter_server;
mod pipeline;
mod stage;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use data::Rows;
use model::Model;
use std::path::PathBuf;

const REPORT_EVERY: u64 = 30;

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
        /// Go on with the survivors when a rank is lost, and admit newcomers
        #[arg(long)]
        survive: bool,
    },
    /// The last ranks hold the model and run the optimizer, and the others push gradients to them
    ParameterServer(parameter_server::Flags),
    /// The layers are shared among stages, and their columns among shards
    Pipeline(pipeline::Flags),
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

impl Run {
    /// Only that of rank 0 counts.
    fn first_model(&self, rank: usize) -> Result<Model> {
        self.init.as_deref().filter(|_| rank == 0).map_or_else(Model::random, Model::load)
    }

    /// One rank calls this.
    fn conclude(&self, model: &Model) -> Result<()> {
        println!("test accuracy: {:.1}%", model.accuracy(&Rows::all()?.test()?)?);
        self.save.iter().try_for_each(|path| model.save(path))
    }
}

fn main() -> Result<()> {
    let Cli { mode, run } = Cli::parse();
    match mode {
        Mode::DataParallel { survive } => data_parallel::train(&run, survive),
        Mode::ParameterServer(flags) => parameter_server::train(&run, &flags),
        Mode::Pipeline(flags) => pipeline::train(&run, &flags),
    }
}
