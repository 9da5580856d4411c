//! Checkpoints whose tensors are split over ranks, and rewriting them for another number of ranks.
#![forbid(unsafe_code)]

mod errors;
mod formats;
mod hugging_face;
mod listing;
mod meta;
mod model;
mod options;
mod output;
mod paddle;
mod paddle_tensor;
mod patterns;
mod resharding;
mod shard;
mod shard_folder;
mod shard_header;
mod split;
mod stale;
mod target;
mod text;

pub use options::{CheckpointFormat, ReshardOptions};
#[cfg(any(test, fuzzing))]
pub use paddle_tensor::fuzz as tensor_header;
pub use resharding::Resharding;
pub use shard::Shard;
