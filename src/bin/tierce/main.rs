//! The `tierce` command: flags and printing.

mod bench;
mod bytes;
mod doctor;
mod flags;
mod launch;
mod reshard;

use clap::{CommandFactory, Parser, Subcommand};
use flags::PlacementFlags;
use launch::{Elastic, Launch, Options};
use std::{error::Error, ffi::OsString, fmt::Display, io::Write, path::PathBuf, process::ExitCode};

/// Hierarchical collective communication for distributed training.
#[derive(Parser)]
#[command(name = "tierce", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program once for each rank
    ///
    /// Each line of output starts with its rank. When a rank fails, the rest are stopped, and it
    /// gives the exit code. Without a placement, the hosts are those of Slurm or PBS, or else this one, with a
    /// rank for each GPU.
    Run {
        #[command(flatten)]
        placement: PlacementFlags,
        /// Let ranks come and go: a lost one stops nobody, and others can join
        #[arg(long)]
        elastic: bool,
        /// Add these ranks to a running elastic job, through any of these nodes of it
        #[arg(long, value_name = "HOST[:PORT],...", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        join: Option<String>,
        /// Start the whole job again after a failure, or in an elastic job each lost rank, up to K times
        #[arg(long, value_name = "K", default_value_t = 0)]
        max_restarts: u32,
        /// Let the others go on when a rank fails, for programs that shrink
        #[arg(long)]
        keep_going: bool,
        /// Add each rank's output to a file rank-N.log in this folder, in place of printing it
        #[arg(long, value_name = "FOLDER")]
        output_dir: Option<PathBuf>,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// Time a collective over a range of sizes, and check its results
    ///
    /// Without a placement there are two ranks, unless a launcher has started this command as one
    /// rank of its job.
    Bench {
        #[command(flatten)]
        placement: PlacementFlags,
        #[command(flatten)]
        sweep: bench::Sweep,
    },
    /// Check each host, show the nodes and the ring, and measure each link
    Doctor {
        #[command(flatten)]
        placement: PlacementFlags,
    },
    /// Split a checkpoint over ranks, rewrite it for another number of them, or join it
    ///
    /// The source is a Hugging Face model, a folder of safetensors shards, or a folder of Paddle's.
    /// Everything is checked first. The source is only read, and the target appears whole or not at
    /// all. Other files, such as config.json, are copied.
    Reshard(reshard::Flags),
    /// Print a shell's script for completing this command
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(name = launch::AGENT_ARGUMENT, hide = true)]
    Agent {
        #[arg(long)]
        count_gpus: bool,
    },
    #[command(name = launch::REAPER_ARGUMENT, hide = true)]
    Reap,
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run {
            placement,
            elastic,
            join,
            max_restarts,
            keep_going,
            output_dir,
            mut program,
        } => {
            let arguments = program.split_off(1);
            let join =
                join.or(std::env::var("TIERCE_JOIN").ok().filter(|nodes| !nodes.trim().is_empty()));
            let is_elastic = elastic || join.is_some();
            let more = |options: Options| {
                let elastic =
                    is_elastic.then(|| Elastic::new(join, &options.variables)).transpose()?;
                let keep_going = keep_going || is_elastic;
                Ok(Options { max_restarts, keep_going, elastic, output_dir, ..options })
            };
            launch(placement, None, program.pop(), arguments, more)
        }
        Command::Bench { placement, sweep } => match sweep.check() {
            Err(problem) => fail(problem, 2),
            Ok(()) if is_a_rank(&placement) => finish(sweep.run()),
            Ok(()) => launch(placement, Some(2), None, sweep.arguments(), Ok),
        },
        Command::Doctor { placement } if is_a_rank(&placement) => finish(doctor::examine()),
        Command::Doctor { placement } => launch(placement, None, None, vec!["doctor".into()], Ok),
        Command::Reshard(flags) => finish(flags.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tierce", &mut script);
            finish(std::io::stdout().write_all(&script))
        }
        Command::Agent { count_gpus } => finish(launch::serve(count_gpus)),
        Command::Reap => finish(launch::reap()),
    }
}

/// Whether a launcher has started this process as one rank of a job.
fn is_a_rank(placement: &PlacementFlags) -> bool {
    placement.given().is_none() && tierce::diagnosis::is_rank()
}

fn launch(
    flags: PlacementFlags,
    ranks_here: Option<usize>,
    program: Option<OsString>,
    arguments: Vec<OsString>,
    more: impl FnOnce(Options) -> std::io::Result<Options>,
) -> ExitCode {
    let dry_run = flags.dry_run;
    let (mut placement, options) = match flags.resolve(ranks_here) {
        Ok(resolved) => resolved,
        Err(problem) => return fail(problem, 2),
    };
    let options = match more(options) {
        Ok(options) => options,
        Err(cause) => return fail(cause, 1),
    };
    if options.elastic.is_some() {
        placement.open_to_other_machines();
    }
    let launch = Launch { placement, program, arguments, options };
    if dry_run {
        return finish(
            launch.describe().and_then(|plan| std::io::stdout().write_all(plan.as_bytes())),
        );
    }
    match launch.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) if failure.is_closed_pipe() => failure.exit_code().into(),
        Err(failure) => fail(&failure, failure.exit_code()),
    }
}

fn finish(outcome: Result<(), impl Into<Box<dyn Error>>>) -> ExitCode {
    outcome.map_or_else(|problem| fail(problem.into(), 1), |()| ExitCode::SUCCESS)
}

fn fail(problem: impl Display, code: u8) -> ExitCode {
    say(problem);
    ExitCode::from(code)
}

fn say(text: impl Display) {
    // With standard error closed, the exit code is all that can be said.
    let _ = writeln!(std::io::stderr(), "tierce: {text}");
}
