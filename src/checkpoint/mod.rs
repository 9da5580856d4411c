//! Checkpoints whose tensors are split over ranks, and rewriting them for another number of ranks.
#![forbid(unsafe_code)]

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

use crate::Error;
use std::{fmt::Display, path::Path};

/// What is wrong with a file, or with a folder.
fn bad(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{path:?}: {problem}"))
}

fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| bad(path, format_args!("it cannot be read: {cause}"))
}
