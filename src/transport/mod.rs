//! Frames over TCP, shared memory and plain memory, and the loop that polls them.

#[cfg(test)]
pub(crate) mod memory;
mod shm;
mod tcp;
mod traffic;
mod wait;

pub(crate) use shm::{ActiveBoard, SharedBoard, can_share_memory};
pub(crate) use traffic::{Peers, Traffic};
pub(crate) use wait::Waiter;
