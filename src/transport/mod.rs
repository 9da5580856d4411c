//! Frames over TCP, shared memory and plain memory, and the loop that polls them.

mod descriptor;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod mail;
#[cfg(test)]
pub(crate) mod memory;
mod shm;
mod tcp;
mod traffic;
mod wait;

pub(crate) use descriptor::{Descriptor, Origin};
pub(crate) use mail::{Correspondents, Direction, LETTER_BYTES, Label, Offer, Post, check_soon};
pub(crate) use shm::{ActiveBoard, SharedBoard, can_share_memory};
pub(crate) use traffic::{Peers, Traffic};
pub(crate) use wait::{Waiter, nap};
