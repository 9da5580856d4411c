//! Runs one call at a time: checks it, signs it, and polls its algorithm over the transports.

mod average;
mod requests;

use super::{
    attachment::Attachment,
    buffer::{Input, Output},
    queue::Tally,
};
use crate::{
    collectives::{Call, Collective, Fault, Signature, Task, Workspace},
    control::{ContextId, Membership, Seat},
    cuda::{CAPTURING, Device, Gate, Gpu, LiveCall, Region},
    element::{Reducer, Wire},
    error::{Error, ErrorKind, Result},
    topology::{Layout, MAX_NODE_RANKS, Rank, Sizes},
    transport::{SharedBoard, Traffic, Waiter},
};
use std::{pin::pin, sync::Arc};

/// What an engine shares with its context.
#[derive(Clone)]
pub(super) struct Fittings {
    pub attachment: Arc<Attachment>,
    pub tally: Arc<Tally>,
    pub gate: Arc<Gate>,
    pub wire: Wire,
}

impl Fittings {
    pub fn new(attachment: Attachment, wire: Wire) -> Self {
        Self { attachment: Arc::new(attachment), tally: Arc::default(), gate: Arc::default(), wire }
    }
}

pub(super) struct Engine {
    me: Rank,
    /// Ranks on one IP address that cannot share memory count as separate nodes here.
    layout: Layout,
    crowded: bool,
    traffic: Traffic<Arc<Membership>>,
    board: SharedBoard,
    workspace: Workspace,
    fittings: Fittings,
    gpu: Option<Gpu>,
    /// For `average` on the host. It grows to one round.
    bucket: Vec<u8>,
    /// For calls with a count for each rank.
    lists: [Vec<usize>; 3],
    failure: Option<Error>,
}

impl Engine {
    /// Joins the node's shared memory, and waits until every rank has.
    pub fn start(
        membership: Arc<Membership>,
        me: Rank,
        seats: &[Seat],
        by_address: &Layout,
        fittings: Fittings,
    ) -> Result<Self> {
        let layout = Layout::by_key(seats.iter().map(Seat::memory_key));
        if layout.largest_node() > MAX_NODE_RANKS {
            let ranks = layout.largest_node();
            return Err(Error::invalid(format!(
                "a node has {ranks} ranks: expected at most {MAX_NODE_RANKS}"
            )));
        }
        if me.0 == 0
            && membership.id() == ContextId::WORLD
            && layout.node_count() > by_address.node_count()
        {
            tracing::warn!(
                "some ranks with one address cannot share memory, and will use TCP: they need one user, kernel and network namespace"
            );
        }
        let (sizes, neighbours) =
            (Sizes::of(&layout), layout.ranks_on(layout.node_of(me)).to_vec());
        let mut engine = Self {
            me,
            crowded: seats[me.0].crowded,
            traffic: Traffic::new(membership, layout.world_size()),
            board: SharedBoard::new(&neighbours, layout.local_rank(me), sizes.lane),
            workspace: Workspace::new(&layout, sizes),
            layout,
            fittings,
            gpu: None,
            bucket: Vec::new(),
            lists: Default::default(),
            failure: None,
        };
        engine.run(Signature::new(Collective::Join), false, async |call| {
            call.board.attach().await?;
            call.barrier().await
        })?;
        neighbours.into_iter().for_each(|rank| engine.traffic.hang_up(rank));
        tracing::info!(
            "{me} ({}) joined {} ranks on {} nodes",
            seats[me.0].address,
            seats.len(),
            by_address.node_count()
        );
        Ok(engine)
    }

    /// The error that every further call will give.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Does a task on the host or on a device, wherever its buffers are.
    fn perform(
        &mut self,
        signature: Signature,
        task: &Task<Reducer>,
        input: Input,
        output: Output,
    ) -> Result<()> {
        if input.device.is_none() && output.device.is_none() {
            return self.run(signature, false, async |call| {
                call.run(task, input.host, output.host.0).await
            });
        }
        if input.host.len() + output.host.0.len() > 0 {
            let reason = "one buffer on the host and one on a device: expected both in one place";
            return self.refuse(signature, reason);
        }
        let buffers = input.device.into_iter().chain(output.device);
        self.run_on_device(signature, buffers, async |gpu, call| {
            gpu.run(call, task, input.span(), output.span()).await
        })
    }

    fn run_on_device<'a>(
        &mut self,
        signature: Signature,
        buffers: impl Iterator<Item = &'a Region> + Clone,
        work: impl AsyncFnOnce(&mut Gpu, &mut LiveCall<Arc<Membership>>) -> Result<(), Fault>,
    ) -> Result<()> {
        let Fittings { attachment, tally, gate, .. } = self.fittings.clone();
        let job = self.traffic.peers.job.clone();
        let stream = attachment.stream(buffers.clone().next().map(|first| first.stream.device()));
        if let Some(reason) =
            stream.as_ref().ok().and_then(|own| stray(buffers.clone(), own.device()))
        {
            return self.refuse(signature, &reason);
        }
        let readiness: Result<Vec<_>> = buffers.clone().map(Region::readiness).collect();
        if readiness.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            return self.refuse(signature, CAPTURING);
        }
        gate.begin();
        let mut kept = self.gpu.take();
        let outcome = job.log(|| {
            self.run(signature, true, async |call| {
                let gpu = match &mut kept {
                    Some(gpu) => gpu,
                    none => none.insert(Gpu::new(stream?)?),
                };
                gpu.begin(readiness?)?;
                work(gpu, call).await?;
                let completion = gpu.queue_completion()?;
                if tally.is_running() {
                    gate.expect(completion.clone());
                    tally.launched();
                }
                gpu.finish(call.board, completion.as_ref()).await?;
                gate.open();
                Ok(())
            })
        });
        if let (Some(gpu), Err(error)) = (&mut kept, &outcome) {
            self.board.announce_abort();
            gpu.abandon(&gate, error, buffers);
        }
        self.gpu = kept;
        // This waits for the abort, which `run` could not, since it had not begun.
        outcome.inspect_err(|error| self.acknowledge_if_blocking(error))
    }

    /// A blocking call's error goes straight to the program.
    #[cold]
    fn acknowledge_if_blocking(&self, error: &Error) {
        if !self.fittings.tally.is_running() {
            self.fittings.gate.acknowledge(error);
        }
    }

    /// The others must still hear of a refused call: if theirs differs, they would wait in vain.
    #[cold]
    fn refuse(&mut self, signature: Signature, reason: &str) -> Result<()> {
        let (reason, was_usable) =
            (format!("{} has {reason}", signature.name()), self.failure.is_none());
        match self.run(signature.refused(), false, async |call| call.barrier().await) {
            Ok(()) => Err(Error::invalid(reason)),
            Err(error) if was_usable => {
                let both = Error::new(
                    error.kind(),
                    error.ranks().into(),
                    format!("{error}; here, {reason}"),
                );
                Err(self.failure.insert(both).clone())
            }
            Err(error) => Err(error),
        }
    }

    #[inline]
    fn run(
        &mut self,
        signature: Signature,
        on_device: bool,
        algorithm: impl AsyncFnOnce(&mut LiveCall<Arc<Membership>>) -> Result<(), Fault>,
    ) -> Result<()> {
        let Self { me, layout, crowded, traffic, board, workspace, failure, .. } = self;
        if let Some(failure) = failure {
            return Err(failure.clone());
        }
        traffic.peers.job.check_origin()?;
        let number = traffic.peers.enter();
        traffic.call.set(signature.numbered(number));
        board.vote(number, on_device);
        let waiter = Waiter { traffic, board, crowded: *crowded };
        let mut call =
            Call { layout, me: *me, link: traffic, board: &board.with(traffic), workspace };
        let start = traffic.peers.span_start();
        let outcome = (traffic.peers.check(number))
            .and_then(|()| waiter.block_on(pin!(algorithm(&mut call))))
            .map(|()| traffic.peers.finish(number))
            .map_err(|fault| {
                failure.insert(traffic.peers.settle(traffic.call.get(), *fault)).clone()
            });
        if let Some(start) = start {
            let call = traffic.call.get();
            traffic.peers.span("calls", call.name(), &call.describe(true), start);
        }
        outcome.inspect_err(|error| self.acknowledge_if_blocking(error))
    }
}

/// Why a buffer cannot be used by a context on `own`, if one cannot.
fn stray<'a>(buffers: impl Iterator<Item = &'a Region>, own: &Device) -> Option<String> {
    let mut devices = buffers.map(|buffer| buffer.stream.device());
    let other = devices.find(|device| device.ordinal() != own.ordinal())?;
    Some(format!("a buffer on {other:?}: expected the context's {own:?}"))
}
