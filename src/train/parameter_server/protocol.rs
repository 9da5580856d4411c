//! What trainers and servers say to each other. Values travel apart from these messages.

use super::BlockPlan;
use crate::{Error, HeterParallelContext, Result};
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, time::Duration};

/// When servers apply a push, and when trainers wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Synchrony {
    /// A step is the mean of a push from each trainer, summed in rank order, and they wait for it.
    #[default]
    Sync,
    /// Each push is applied as it comes. Trainers queue theirs, and a background sender adds up
    /// those that queued meanwhile.
    Async,
    /// A round has one update from each trainer, which is the mean of a push from each of its
    /// [`Replicas`](crate::Replicas). Trainers wait for the round.
    HalfAsync,
}

/// How often a rank that waits looks for one that has left.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// A trainer has at most one request open on each of the first three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Channel {
    Push,
    Pull,
    /// Saving and closing.
    Command,
    /// Every [`Message`].
    Control,
    /// Whole blocks, to fill or save them.
    Blocks,
}

impl Channel {
    pub fn tag(self) -> u64 {
        self as u64
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// From a trainer to each server.
    Request(Request),
    /// From a trainer to the first server: every server has the request.
    Commit(Channel),
    /// From the first server to the others: these trainers' requests come next.
    Order(Channel, Vec<usize>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The values follow: a message for each block, or for each table with rows on that server.
    Push {
        rate: f32,
        in_round: bool,
        parts: Vec<Part>,
    },
    /// The reply is the values, cut as for a push.
    Pull(Vec<Part>),
    /// The reply is what went wrong, if anything.
    Save {
        path: OsString,
        step: u64,
    },
    Close,
}

impl Request {
    pub fn channel(&self) -> Channel {
        match self {
            Self::Push { .. } => Channel::Push,
            Self::Pull(_) => Channel::Pull,
            Self::Save { .. } | Self::Close => Channel::Command,
        }
    }
}

/// A parameter: all of it, or those of its rows that the receiving server holds. Every server
/// hears of every parameter in a push, so that all count its steps alike.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub parameter: usize,
    pub rows: Option<Vec<usize>>,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("nothing in a message can fail to encode")
    }
}

/// The ranks and their roles.
pub(super) struct Cluster {
    pub ctx: HeterParallelContext,
    pub plan: BlockPlan,
    pub synchrony: Synchrony,
    /// Also the rank of the first server.
    pub trainers: usize,
}

impl Cluster {
    pub fn new(ctx: HeterParallelContext, plan: BlockPlan, synchrony: Synchrony) -> Self {
        Self { trainers: ctx.world_size() - plan.servers, ctx, plan, synchrony }
    }

    pub fn rank_of(&self, server: usize) -> usize {
        self.trainers + server
    }

    pub fn own_server(&self) -> Option<usize> {
        self.ctx.rank().checked_sub(self.trainers)
    }

    /// Waits up to `limit` for bytes of any length, and gives them with their sender.
    pub fn receive(
        &self,
        from: Option<usize>,
        channel: Channel,
        limit: Duration,
    ) -> Result<Option<(usize, Vec<u8>)>> {
        let Some(envelope) = self.ctx.probe(from, channel.tag(), limit)? else { return Ok(None) };
        let mut bytes = vec![0; envelope.len];
        self.ctx.recv_tagged(&mut bytes, envelope.from, envelope.tag)?;
        Ok(Some((envelope.from, bytes)))
    }

    /// Fails if `rank` has left, or the job has failed.
    pub fn check_on(&self, rank: usize) -> Result<()> {
        // Nothing has this tag, so no message that waits can hide the answer.
        self.ctx.probe(rank, u64::MAX, Duration::ZERO).map(drop)
    }

    /// Ends the job on every rank.
    pub fn fail(&self, reason: &str) -> Error {
        self.ctx.abort(reason);
        self.ctx.check("training").err().unwrap_or_else(|| Error::invalid(reason))
    }
}
