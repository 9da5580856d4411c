//! The public front. Each call here builds an `Op` for the engine, and does nothing else.

#[doc(hidden)]
pub mod binding;
mod collective_calls;
mod context;
mod derived;
#[doc(hidden)]
pub mod diagnosis;
mod exclusion;
mod faults;
mod growth;
mod joining;
mod lineage;
mod message_calls;
mod newcomer;
mod on_stream;
mod owned;
mod pending;
mod raw;
mod scope;
mod started_calls;
mod stats;
mod store;
mod streams;

pub use context::HeterParallelContext;
pub use message_calls::Envelope;
pub use on_stream::{OnStream, Queued};
pub use pending::{Failed, Pending};
pub use scope::Scope;
pub use store::Store;
