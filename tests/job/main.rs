//! Real processes on several loopback nodes.

mod command;
mod faults;
mod harness;
mod reference;
mod resources;
mod results;
mod starting;
