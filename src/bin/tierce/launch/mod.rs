//! Starts a job's processes, relays their output, and sees that none outlives it.
//!
//! The launcher starts one agent on each host, through ssh unless the host is its own, and talks to
//! it over that process's standard input and output.

mod agent;
mod attempt;
mod blame;
mod connection;
mod environment;
mod facts;
mod failure;
mod host;
mod hostfile;
#[path = "../../../topology/hostlist.rs"]
mod hostlist;
mod login;
#[path = "../../../bootstrap/notes.rs"]
#[expect(dead_code, reason = "only the library writes notes")]
mod notes;
mod output;
mod placement;
mod plan;
mod process_tree;
mod protocol;
mod ranks;
mod reaper;
mod restarts;
mod signals;
mod supervisor;
mod witness;

pub use agent::{AGENT_ARGUMENT, serve};
pub use failure::Failure;
pub use placement::Placement;
pub use plan::{Elastic, Launch, Options, Variable};
pub use reaper::{REAPER_ARGUMENT, reap};
