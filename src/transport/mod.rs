//! Frames between the processes of a job, over shared memory and TCP.
//!
//! A process has one `Link` to each peer, whatever its contexts. A [`Multiplexer`] shares that among
//! channels: one for each collective call, and one for all messages. A call sees a [`Channel`].

mod channel;
mod frame;
mod group;
mod job_channel;
mod link;
mod links;
mod loans;
mod loopback;
mod multiplexer;
#[cfg(test)]
mod multiplexer_tests;
mod node_round;
mod pace;
mod pair_round;
mod round;
mod shm;
#[cfg(test)]
pub(crate) mod simulated;
mod sleep;
mod tcp;
mod upkeep;
mod waiter;

pub(crate) use channel::{Channel, Votes};
pub(crate) use frame::{ChannelId, FIRST_MESSAGE_KIND, Header, LOAN_BYTES};
pub(crate) use group::Group;
pub(crate) use job_channel::{JobChannel, Stall};
pub(crate) use links::{Dial, Links, SharedLink};
pub(crate) use multiplexer::Multiplexer;
pub(crate) use node_round::NodeRound;
pub(crate) use pace::Pace;
pub(crate) use pair_round::PairRound;
pub(crate) use round::DirectRound;
pub(crate) use shm::{can_share_memory, shared_memory_bytes};
pub(crate) use tcp::{FlowNews, Health, Path, SILENT_BEATS};
#[cfg(any(test, fuzzing))]
pub(crate) use tcp::{Segment, fuzz};
pub(crate) use waiter::{LONGEST_SLEEP, Waiter};
