//! The flags that say where ranks go, and how to reach them.

use crate::launch::{Options, Placement, Variable};
use clap::Args;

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
    /// Read the hosts from a file, with lines such as "a slots=4", "a:4" or "a"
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

impl PlacementFlags {
    pub fn given(&self) -> Option<Placement> {
        let Where { ranks, layout, hosts, hostfile } = &self.place;
        [ranks, layout, hosts, hostfile].into_iter().find_map(Clone::clone)
    }

    /// What was given, or else Slurm's allocation, or else so many ranks on this machine.
    pub fn resolve(self, ranks_here: Option<usize>) -> Result<(Placement, Options), String> {
        let placement = self.given().map(Ok).or_else(Placement::from_slurm);
        let Self { rsh, variables, master_addr, .. } = self;
        let options = Options { rsh, master_addr, variables, ..Options::default() };
        Ok((placement.unwrap_or(Ok(Placement::one_node(ranks_here)))?, options))
    }
}
