//! NCCL, through bindings that `scripts/generate` makes from its header.

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, nonstandard_style)]
mod bindings;
mod communicator;
mod group;
mod library;

pub(super) use communicator::Communicator;
pub(super) use group::{Group, Math};
pub(super) use library::{Nccl, UniqueId};
