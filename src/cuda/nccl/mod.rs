//! NCCL, through bindings that `scripts/generate` makes from its header.

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, nonstandard_style)]
mod bindings;
mod communicator;
mod group;
mod library;

pub(crate) use communicator::Communicator;
pub(crate) use group::{Group, Math};
pub(crate) use library::{Nccl, UniqueId};
