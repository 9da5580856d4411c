//! Collectives that are captured in a CUDA graph, and the watch over their replays.
//!
//! Ranks compare signatures when they capture. A replay then needs no proxy, so only NCCL's own
//! collectives on one node can be captured. It signals before and after, and between the two it passes
//! a gate that is open until the context fails.

use super::{
    collective::{LaunchMemory, Workload, wants_nccl},
    context::{DeviceContext, Graphs},
    node::{Arrival, agree_on_launch},
};
use crate::{
    control::{Membership, Settlement},
    cuda::{Allocation, Flight, Region, Span, Stream},
    engine::{
        collective::{Terms, Turn},
        communicator::Communicator,
    },
    error::Result,
    op::{Bounds, Buffers, Kind, Op, Task, Trouble},
};
use std::{
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

/// A graph keeps its addresses, so a context's graphs have scratch memory of their own.
const SCRATCH_BYTES: usize = 16 << 20;
const TICK: Duration = Duration::from_millis(20);
/// By then, every rank that is alive has heard of a failure and closed its gate. And a rank that has
/// left after its last replay is no longer needed by this one's.
pub(super) const SETTLING_TIME: Duration = Duration::from_secs(1);
const REPLAY: &str = "a replay of a CUDA graph";

impl Communicator {
    /// Puts a collective into the graph that its buffers' stream is capturing, on this thread.
    pub async fn capture(self: &Arc<Self>, op: Op<'_, '_>, turn: Turn<'_>) -> Result<()> {
        let Op { kind, mut buffers, timeout } = op;
        let mut bounds = Bounds::default();
        let (signature, task) = self.checker.check(kind, &buffers, &mut bounds);
        let mut stream = None;
        let task = task.and_then(|task| {
            stream = self.place(&task, &mut buffers).transpose()?;
            self.check_capture(&task, &buffers).map(|()| task)
        });
        let terms = Terms { signature, on_device: true, timeout, turn };
        let mut workspace = self.resources.workspaces.take();
        let outcome = self.conduct(terms, task, &mut workspace.course, async |call, task| {
            if let Kind::AllToAllVarying { sent, expected } = kind {
                call.compare_counts(sent, expected, &mut Vec::new()).await?;
            }
            if self.topology.world_size() > 1 {
                agree_on_launch(&self.topology, call.channel, Arrival::Capturing).await?;
            }
            let Some(stream) = stream else { return Ok(()) };
            Ok(self.queue_captured(self.device_context(stream?)?, task, &buffers)?)
        });
        let outcome = outcome.await;
        self.resources.workspaces.put_back(workspace);
        outcome
    }

    fn check_capture(&self, task: &Task, buffers: &Buffers) -> Result<(), String> {
        let topology = &self.topology;
        let is_trivial =
            topology.world_size() == 1 || task.bytes() == 0 && !task.is_varying_exchange();
        let mut streams = buffers.regions().map(|region| region.stream.as_raw());
        let first = streams.next();
        let obstacle = if !topology.is_one_node() {
            "no call between nodes: make the call before or after the capture"
        } else if streams.any(|stream| Some(stream) != first) {
            "a call only if all its buffers have that stream"
        } else if is_trivial {
            return Ok(());
        } else if !wants_nccl(topology, task) {
            "no operation that NCCL lacks: make the call before or after the capture"
        } else if self.nccl_context().is_none() {
            "a call only once the node uses NCCL: make one call before the capture"
        } else {
            return Ok(());
        };
        Err(format!("a stream that is capturing a CUDA graph, which can hold {obstacle}"))
    }

    fn queue_captured(
        self: &Arc<Self>,
        context: &Arc<DeviceContext>,
        task: &Task,
        buffers: &Buffers,
    ) -> Result<()> {
        let graphs = context.graphs.get_or_init(|| self.begin_graphs(context));
        let Graphs { flight, scratch } = graphs.as_ref().map_err(Clone::clone)?;
        let stream: &Stream = &buffers.regions().next().expect("it is on a device").stream;
        let spans: Vec<_> = buffers.regions().map(Region::span).collect();
        let memory = LaunchMemory {
            stream,
            track: 0,
            nccl: context.communicator(),
            buffers: &spans,
            scratch: scratch.span(),
            pinned: Span::default(),
        };
        flight.meet_on(stream, 1, 0)?;
        Workload::new(task, buffers)
            .launch_each(context, memory, |_, launch| launch.on_one_node())?;
        flight.meet_on(stream, 0, 1)?;
        flight.meet_on(stream, 1, 0)
    }

    fn begin_graphs(self: &Arc<Self>, context: &Arc<DeviceContext>) -> Result<Graphs> {
        let scratch = Allocation::new(context.stream.device(), SCRATCH_BYTES)?;
        let flight = Flight::new(&context.gpu, &context.stream);
        flight.release(1);
        let watch = Watch {
            context: context.clone(),
            flight: flight.clone(),
            signals: 0,
            since: Instant::now(),
        };
        let communicator = Arc::downgrade(self);
        context.spawn(move || watch.run(&communicator))?;
        Ok(Graphs { flight, scratch })
    }
}

struct Watch {
    context: Arc<DeviceContext>,
    flight: Arc<Flight>,
    /// They are odd during a replay.
    signals: u64,
    /// When they last changed.
    since: Instant,
}

impl Watch {
    fn run(mut self, communicator: &Weak<Communicator>) {
        while let Some(communicator) = communicator.upgrade() {
            let membership = &communicator.membership;
            let is_closing = self.context.is_closing.load(SeqCst);
            let failure = membership.check_usable(REPLAY).err();
            if failure.is_some() {
                self.flight.hold();
            }
            let signals = self.flight.signals();
            let is_in_replay = signals % 2 == 1;
            if std::mem::replace(&mut self.signals, signals) != signals {
                self.since = Instant::now();
            }
            if !is_in_replay && is_closing {
                return;
            }
            if is_in_replay {
                if let Some(error) = failure {
                    return self.context.conclude(&self.flight, Some(&error));
                }
                if let Some(trouble) = self.trouble(membership) {
                    Settlement::of_other(membership, REPLAY, trouble).wait(membership);
                }
            }
            drop(communicator);
            std::thread::sleep(TICK);
        }
    }

    /// Why the replay in progress waits in vain, if it does.
    fn trouble(&self, membership: &Membership) -> Option<Trouble> {
        let waited = Some(self.since.elapsed()).filter(|&waited| waited > SETTLING_TIME)?;
        if let Some(gone) =
            membership.group.neighbours().find(|&rank| membership.has_departed(rank))
        {
            return Some(Trouble::Closed(gone));
        }
        if let Some(Err(error)) = self.context.communicator().map(|nccl| nccl.check()) {
            return Some(Trouble::Local(error.to_string()));
        }
        let timeout = membership.timeout();
        (waited > timeout)
            .then(|| Trouble::Aborted(format!("it waited {timeout:?} for the other ranks")))
    }
}
