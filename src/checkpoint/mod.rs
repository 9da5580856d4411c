//! Checkpoints whose tensors are split over ranks, and rewriting them for another number of ranks.
#![forbid(unsafe_code)]

mod errors;
mod listing;
mod meta;
mod output;
mod paddle;
mod paddle_tensor;
mod resharding;
mod shard;
mod shard_folder;
mod split;

#[cfg(any(test, fuzzing))]
pub use paddle_tensor::fuzz as tensor_header;
pub use resharding::Resharding;
pub use shard::Shard;
