//! Runs an [`Op`](crate::op::Op): it orders, matches, runs, cancels and completes every call.
//!
//! A blocking call runs on its caller's thread, and a started one on the process's progress thread.
//! No waker is ever used inside: a `Waiter` polls the futures here until they are done.

mod average;
mod call;
mod callbacks;
mod collective;
mod communicator;
mod completion;
mod context;
mod device;
mod direct;
mod estimator;
mod executor;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod message;
mod messages;
mod performer;
mod poll;
mod request;
mod resources;
mod schedule;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod speed_tests;
mod started;
mod started_messages;
mod summary;
mod supervision;
mod survey;
#[cfg(test)]
mod tests;
mod turns;
mod worker;
mod workspace;

pub use completion::CompletionQueue;
pub(crate) use context::{Context, Engine};
pub(crate) use device::DeviceBinding;
pub(crate) use messages::Label;
pub use request::Request;
pub(crate) use started::{OwnedOp, Started};
