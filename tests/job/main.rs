//! Real processes on several loopback nodes.

mod command;
mod faults;
mod gpu;
mod harness;
mod reference;
mod resources;
mod results;
mod started;
mod starting;
mod table;
