//! Starts a job's processes on this machine, relays their output, and sees that none outlives it.
#![forbid(unsafe_code)]

mod blame;
mod family;
mod keeper;
mod output;
mod placement;
mod supervisor;

pub use keeper::{KEEPER_ARGUMENT, keep};
pub use placement::Placement;
pub use supervisor::{Failure, Launch};
