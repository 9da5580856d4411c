//! Starts a job's processes, relays their output, and sees that none outlives it.
//!
//! The launcher starts one agent on each host, through ssh unless the host is its own, and talks to
//! it over that process's standard input and output.

mod agent;
mod blame;
mod hostfile;
#[path = "../../../topology/hostlist.rs"]
mod hostlist;
mod output;
mod placement;
mod plan;
mod process_tree;
mod protocol;
mod reaper;
mod remote;
mod signals;
mod supervisor;

pub use agent::{AGENT_ARGUMENT, serve};
pub use placement::Placement;
pub use plan::{Launch, Options, Variable};
pub use reaper::{REAPER_ARGUMENT, reap};
pub use supervisor::Failure;
