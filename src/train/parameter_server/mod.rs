//! Parameter servers: trainers push gradients and pull parameters, and servers run the optimizer.
//!
//! A trainer sends each request to every server, and then commits it to the first. That one puts
//! all requests in one order, which the others follow. So an update is never seen in part, even of
//! a parameter that lies on several servers, and a checkpoint is of one moment.

mod batch;
mod checkpoint;
mod client;
mod fill;
mod optimizer;
mod outbox;
mod parameter;
mod plan;
mod protocol;
mod sequencer;
mod server;
mod setup;
mod store;
mod trainer;
mod upload;

pub use batch::Gradient;
pub use fill::Fill;
pub use optimizer::Optimizer;
pub use parameter::Parameter;
pub use plan::{Block, BlockPlan, Placement};
pub use protocol::Synchrony;
pub use setup::ServerSetup;
pub use trainer::{Parameters, Trainer};
