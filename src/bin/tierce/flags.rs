//! The flags that say where ranks go, and how to reach them.

use crate::launch::{Options, Placement, Variable};
use clap::Args;
use std::time::Duration;

const STARTED_TOO_OFTEN: &str = "another launcher, such as srun, has started this command several \
    times, and each would start every rank of the allocation: run `tierce run PROGRAM` once, without \
    srun, or let srun start the ranks itself with `srun PROGRAM`";
const SEPARATE_JOBS: &str = "warning: another launcher has started this command several times, and each \
    starts a separate job; for one job, let that launcher start the program itself";

#[derive(Args)]
#[group(multiple = false)]
struct Where {
    /// Start N ranks on this machine, as one node
    #[arg(short = 'n', value_name = "N", value_parser = Placement::from_count, allow_negative_numbers = true)]
    ranks: Option<Placement>,
    /// Make nodes of these sizes on this machine, which talk through TCP
    #[arg(long, value_name = "4,2,1", value_parser = Placement::from_layout, allow_hyphen_values = true)]
    layout: Option<Placement>,
    /// Start so many ranks on each host; without a number, one for each GPU
    #[arg(long, value_name = "a:4,b:2", value_parser = Placement::from_hosts, allow_hyphen_values = true)]
    hosts: Option<Placement>,
    /// Read the hosts from a file, with lines such as "a slots=4", "a:4", "a" or "gpu[01-03] port=2222"
    #[arg(long, value_name = "FILE", value_parser = Placement::from_hostfile, value_hint = clap::ValueHint::FilePath)]
    hostfile: Option<Placement>,
}

#[derive(Args)]
pub struct PlacementFlags {
    #[command(flatten)]
    place: Where,
    /// Reach hosts with COMMAND HOST SHELL-LINE, in place of ssh
    #[arg(long, value_name = "COMMAND")]
    rsh: Option<String>,
    /// Give every rank this variable, as it is here or with a value
    #[arg(short = 'x', value_name = "NAME[=VALUE]", value_parser = variable)]
    variables: Vec<Variable>,
    /// The address at which all hosts reach the first, if its name will not do
    #[arg(long, value_name = "ADDRESS")]
    master_addr: Option<String>,
    /// How long ranks have to stop after SIGTERM or Ctrl-C, before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, allow_negative_numbers = true)]
    grace: Duration,
    /// Print what would be started where, and start nothing
    #[arg(long)]
    pub dry_run: bool,
}

fn variable(text: &str) -> Result<Variable, String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), Some(value.into()))),
        None if std::env::var_os(text).is_some() => Ok((text.into(), None)),
        _ => Err("expected NAME=VALUE, or the name of a variable that is set".into()),
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    // No clock overflows on three years.
    let seconds = text.parse::<f64>().ok().filter(|&seconds| seconds >= 0.0);
    Ok(Duration::from_secs_f64(
        seconds.ok_or("expected a number of seconds, from 0 up")?.abs().min(1e8),
    ))
}

impl PlacementFlags {
    pub fn given(&self) -> Option<Placement> {
        let Where { ranks, layout, hosts, hostfile } = &self.place;
        [ranks, layout, hosts, hostfile].into_iter().find_map(Clone::clone)
    }

    /// What was given, or else the scheduler's allocation, or else so many ranks on this machine.
    pub fn resolve(self, ranks_here: Option<usize>) -> Result<(Placement, Options), String> {
        // Of the tasks of `srun --pty`, only the first has a shell to type this in.
        let is_typed = std::env::var_os("SLURM_PTY_PORT").is_some()
            && std::env::var_os("SLURM_PROCID").is_some_and(|task| task == "0");
        let is_one_of_several = tierce::diagnosis::is_one_of_several() && !is_typed;
        let placement = match (self.given(), Placement::from_scheduler()) {
            (Some(given), _) => given,
            (None, Some(_)) if is_one_of_several => return Err(STARTED_TOO_OFTEN.into()),
            (None, allocation) => allocation.unwrap_or(Ok(Placement::one_node(ranks_here)))?,
        };
        if is_one_of_several {
            crate::say(SEPARATE_JOBS);
        }
        let Self { rsh, variables, master_addr, grace, .. } = self;
        Ok((placement, Options { rsh, master_addr, variables, grace, ..Options::default() }))
    }
}
