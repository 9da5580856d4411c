//! The `tierce` command: flags and printing.

mod bench;
mod bytes;
// Only the command launches, so the library's public API does not carry this layer.
#[path = "../../launch/mod.rs"]
mod launch;

use clap::{Args, Parser, Subcommand};
use launch::{Failure, Launch, Placement};
use std::{ffi::OsString, fmt::Display, io::Write, process::ExitCode};

/// Hierarchical collective communication for distributed training.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program once for each rank
    ///
    /// Each line of output starts with its rank. The first rank to fail stops the rest, and the
    /// likeliest cause gives the exit code. Without -n or --layout there is one rank.
    Run {
        #[command(flatten)]
        placement: PlacementFlags,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// Time a collective over a range of sizes, and check its results
    ///
    /// Without -n or --layout there are two ranks, unless a launcher has started this command as
    /// one rank of its job.
    Bench {
        #[command(flatten)]
        placement: PlacementFlags,
        #[command(flatten)]
        sweep: bench::Sweep,
    },
    #[command(name = launch::KEEPER_ARGUMENT, hide = true)]
    Keep,
}

#[derive(Args)]
#[group(multiple = false)]
struct PlacementFlags {
    /// Start N ranks, as one node
    #[arg(short = 'n', value_name = "N", value_parser = Placement::from_count, allow_negative_numbers = true)]
    ranks: Option<Placement>,
    /// Make nodes of these sizes on this machine, which talk through TCP
    #[arg(long, value_name = "4,2,1", value_parser = Placement::from_layout, allow_hyphen_values = true)]
    layout: Option<Placement>,
}

impl PlacementFlags {
    fn given(self) -> Option<Placement> {
        self.ranks.or(self.layout)
    }
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run { placement, mut program } => {
            let placement = placement.given().unwrap_or(Placement::one_node(1));
            let arguments = program.split_off(1);
            launched(
                Launch { placement, program: program.remove(0), arguments, prefix_stdout: true }
                    .run(),
            )
        }
        Command::Bench { placement, sweep } => match (sweep.check(), placement.given()) {
            (Err(problem), _) => fail(problem, 2),
            (Ok(()), None)
                if std::env::var_os("WORLD_SIZE").is_some_and(|size| !size.is_empty()) =>
            {
                sweep.run().map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
            }
            (Ok(()), placement) => {
                launched(launch_bench(placement.unwrap_or(Placement::one_node(2)), &sweep))
            }
        },
        Command::Keep => {
            launch::keep().map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
        }
    }
}

fn launch_bench(placement: Placement, sweep: &bench::Sweep) -> Result<(), Failure> {
    let (program, arguments) = (std::env::current_exe()?.into(), sweep.arguments());
    Launch { placement, program, arguments, prefix_stdout: false }.run()
}

fn launched(outcome: Result<(), Failure>) -> ExitCode {
    outcome.map_or_else(|failure| fail(&failure, failure.exit_code()), |()| ExitCode::SUCCESS)
}

fn fail(problem: impl Display, code: u8) -> ExitCode {
    // With standard error closed, the code is all that can be said.
    let _ = writeln!(std::io::stderr(), "tierce: {problem}");
    ExitCode::from(code)
}
