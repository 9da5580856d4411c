//! Real processes on several loopback nodes.

mod buckets;
mod command;
mod faults;
mod gpu;
mod groups;
mod harness;
mod hosts;
mod launchers;
mod messages;
mod namespaces;
mod networks;
mod observing;
mod parameter_server;
mod pipeline;
mod recovery;
mod reference;
mod reshard;
mod resources;
mod results;
mod running;
mod sharing;
mod soak;
mod started;
mod starting;
mod table;
