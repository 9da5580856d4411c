//! One collective on a device: the choice of its route, and both its halves.

use super::{
    context::DeviceContext,
    data::Placement,
    launch::{Launch, NodeReduction},
    one_node,
    proxy::Proxy,
    split_plan::SplitPlan,
    staged::Staged,
};
use crate::{
    algorithms::{fixed_chunks, has_fixed_chunks, takes_one_frame},
    cuda::{Communicator, Flight, Region, Span, Stream},
    element::DType,
    engine::{average::Buckets, call::Call},
    error::Result,
    op::{Buffers, Fault, OwnedTask, Shape, Task},
    topology::Topology,
    transport::Votes,
};
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

/// Whether a node that has NCCL gives it a part of this task. All its ranks find the same.
pub(super) fn wants_nccl(topology: &Topology, task: &Task) -> bool {
    let is_worth_it = match task.shape {
        _ if task.is_varying_exchange() => true,
        _ if topology.is_one_node() => task.bytes() > 0,
        Shape::Exchange => task.longest() > topology.sizes.short,
        _ => has_fixed_chunks(topology, task),
    };
    topology.ranks_here().len() > 1
        && is_worth_it
        && (!task.shape.reduces() || NodeReduction::of(task.reducer, topology).is_some())
}

pub(super) enum Route {
    OneNode,
    Split(SplitPlan),
    Staged(Staged),
}

impl Route {
    fn choose(topology: &Topology, task: &Task, has_nccl: bool, is_plain: bool) -> Self {
        if !has_nccl && topology.ranks_here().len() > 1 {
            Self::Staged(Staged { skips_node: false })
        } else if topology.is_one_node() {
            Self::OneNode
        } else if let Some(rounds) = fixed_chunks(topology, task) {
            Self::Split(SplitPlan::new(rounds, task, topology, is_plain))
        } else {
            let skips_node = task.shape == Shape::Exchange && !takes_one_frame(topology, task);
            Self::Staged(Staged { skips_node })
        }
    }

    /// What it is, and why it is chosen.
    pub fn describe(&self, topology: &Topology, task: &Task) -> &'static str {
        match self {
            Self::OneNode => "NCCL alone, since all ranks are on one node",
            Self::Split(_) => "a share of its chunks between nodes, since it is large",
            Self::Staged(Staged { skips_node: true }) => {
                "pinned memory for other nodes' shares, since it is an exchange"
            }
            Self::Staged(_) if wants_nccl(topology, task) => {
                "pinned memory alone, since its node does not use NCCL for it"
            }
            Self::Staged(_) => "pinned memory alone, since it is small or NCCL lacks the operation",
        }
    }
}

/// What a collective does with its buffers, apart from where they lie.
pub(super) struct Workload {
    task: OwnedTask,
    has_input: bool,
    /// For a list of tensors, their own type and their number.
    list: Option<(DType, usize)>,
}

impl Workload {
    /// Only buffers on a device count.
    pub fn new(task: &Task, buffers: &Buffers) -> Self {
        Self {
            task: OwnedTask::new(task),
            has_input: buffers.input.is_some_and(|input| input.device.is_some()),
            list: buffers.list.as_ref().map(|list| (list.dtype(), list.count())),
        }
    }

    /// For the same buffers, each of which has been copied to a device.
    pub fn of_copies(task: &Task, buffers: &Buffers) -> Self {
        Self { has_input: buffers.input.is_some(), ..Self::new(task, buffers) }
    }

    pub fn task(&self) -> Task<'_> {
        self.task.get()
    }

    /// Its tasks, each with its start in the buffers. A list has one for each bucket.
    fn parts(&self, topology: &Topology) -> Vec<(Task<'_>, usize)> {
        let task = self.task();
        let Some((dtype, _)) = self.list else { return vec![(task, 0)] };
        let size = dtype.widened().size();
        let buckets = Buckets { task, dtype, world_size: topology.world_size() };
        buckets.each().map(|(task, elements)| (task, elements.start * size)).collect()
    }

    /// Whether the task's bytes lie in one piece, as they are.
    fn is_plain(&self) -> bool {
        self.list.is_none_or(|(dtype, count)| count == 1 && !dtype.is_half())
    }

    fn scratch_bytes(&self, topology: &Topology, routes: &[Route]) -> usize {
        let bytes = |(route, (task, _)): (&Route, &(Task, usize))| match route {
            Route::OneNode => one_node::scratch_bytes(task, topology, self.is_plain()),
            Route::Split(plan) => plan.scratch_bytes(task, topology),
            Route::Staged(_) => 0,
        };
        routes.iter().zip(&self.parts(topology)).map(bytes).max().unwrap_or(0)
    }

    fn pinned_bytes(&self, topology: &Topology, routes: &[Route]) -> usize {
        let bytes = |(route, (task, _)): (&Route, &(Task, usize))| match route {
            Route::OneNode => 0,
            Route::Split(plan) => plan.pinned_bytes,
            Route::Staged(_) => Staged::pinned_bytes(task),
        };
        routes.iter().zip(&self.parts(topology)).map(bytes).max().unwrap_or(0)
    }

    /// Has `queue` queue each task. `buffers` are the input, if there is one, and then the others.
    pub fn launch_each(
        &self,
        context: &DeviceContext,
        memory: LaunchMemory,
        mut queue: impl FnMut(usize, &Launch) -> Result<()>,
    ) -> Result<()> {
        let LaunchMemory { stream, track, nccl, buffers, scratch, pinned } = memory;
        let topology = &context.topology;
        let (input, output) = buffers.split_at(self.has_input.into());
        let input = Placement::plain(input);
        let output = match self.list {
            None => Placement::plain(output),
            Some((dtype, _)) => {
                let buckets =
                    Buckets { task: self.task(), dtype, world_size: topology.world_size() };
                Placement::widened(output, dtype, buckets.divisor())
            }
        };
        let kernels = &context.gpu.kernels;
        for (number, (task, start)) in self.parts(topology).iter().enumerate() {
            let input = input.from(0);
            let output = output.from(*start);
            queue(
                number,
                &Launch {
                    kernels,
                    stream,
                    track,
                    topology,
                    nccl,
                    task,
                    input,
                    output,
                    scratch,
                    pinned,
                },
            )?;
        }
        Ok(())
    }
}

/// What the tasks of one workload share.
pub(super) struct LaunchMemory<'a> {
    pub stream: &'a Stream,
    pub track: usize,
    pub nccl: Option<&'a Communicator>,
    pub buffers: &'a [Span<'a>],
    pub scratch: Span<'a>,
    pub pinned: Span<'a>,
}

pub(crate) struct DeviceCall {
    pub(super) context: Arc<DeviceContext>,
    pub(super) flight: Arc<Flight>,
    pub(super) workload: Workload,
    /// Whether its node is to give NCCL a part. One that mixes device and host buffers may take that back.
    pub(super) wants_nccl: AtomicBool,
    /// Whether it follows a call on the host that may yet have to launch NCCL too.
    pub(super) waits_for_turn: AtomicBool,
    /// It decides on which of NCCL's tracks the call goes.
    pub(super) number: AtomicU64,
    /// For each task. The thread that queues the call chooses them first.
    pub(super) routes: OnceLock<Vec<Route>>,
}

impl DeviceCall {
    /// The call must then be concluded. `number` is the one that it will probably get. With `is_in_line`
    /// it runs on the communication stream, among the program's own work there.
    pub(super) fn admit(
        context: &Arc<DeviceContext>,
        workload: Workload,
        buffers: Vec<Region>,
        number: u64,
        is_in_line: bool,
    ) -> Result<Arc<Self>> {
        let track = if is_in_line { 0 } else { context.tracks.of(number) };
        let flight = Flight::new(&context.gpu, &context.tracks.streams[track]);
        context.admit(&flight, buffers)?;
        Ok(Arc::new(Self {
            wants_nccl: wants_nccl(&context.topology, &workload.task()).into(),
            context: context.clone(),
            flight,
            workload,
            waits_for_turn: AtomicBool::new(false),
            number: number.into(),
            routes: OnceLock::new(),
        }))
    }

    /// Whether it has to wait until the node's ranks have settled on NCCL, or against it.
    pub(super) fn needs_settling(&self) -> bool {
        self.wants_nccl.load(SeqCst) && self.context.nccl.get().is_none()
    }

    pub(super) fn may_be_queued(&self) -> bool {
        !self.waits_for_turn.load(SeqCst) && !self.needs_settling()
    }

    pub(super) fn nccl(&self) -> Option<&Communicator> {
        self.context.communicator().filter(|_| self.wants_nccl.load(SeqCst))
    }

    /// The device's half. A failure is left in the flight, for the proxy to tell the other ranks.
    pub(super) fn queue(&self) {
        let Self { context, flight, workload, .. } = self;
        let topology = &context.topology;
        flight.queue(|buffers| {
            let nccl = self.nccl();
            let choose = |(task, _): &(Task, usize)| {
                Route::choose(topology, task, nccl.is_some(), workload.is_plain())
            };
            let routes =
                self.routes.get_or_init(|| workload.parts(topology).iter().map(choose).collect());
            context.tracks.enter(flight, buffers)?;
            let scratch =
                flight.take_scratch(&context.stream, workload.scratch_bytes(topology, routes))?;
            let pinned =
                flight.take_pinned(&context.stream, workload.pinned_bytes(topology, routes))?;
            // This gate opens once the node's ranks have compared their signatures.
            if nccl.is_some() {
                flight.wait()?;
            }
            let track = context.tracks.of(self.number.load(SeqCst));
            let memory =
                LaunchMemory { stream: &flight.stream, track, nccl, buffers, scratch, pinned };
            workload.launch_each(context, memory, |number, launch| match &routes[number] {
                Route::OneNode => launch.on_one_node(),
                Route::Split(plan) => plan.queue(launch, flight),
                Route::Staged(staged) => staged.queue(launch, flight),
            })
        });
    }

    /// The host's half, once the routes are chosen and the node's ranks have agreed.
    pub(super) async fn serve(
        &self,
        call: &mut Call<'_, impl Votes>,
        routes: &[Route],
        on_arrival: &dyn Fn(),
    ) -> Result<(), Fault> {
        let mut proxy = Proxy::new(&self.flight, call.channel, self.nccl(), on_arrival);
        if self.nccl().is_some() {
            proxy.release();
        }
        for (route, (task, _)) in routes.iter().zip(self.workload.parts(call.topology)) {
            match route {
                Route::OneNode => {}
                Route::Split(plan) => plan.serve(call, &task, &mut proxy).await?,
                Route::Staged(staged) => staged.serve(call, &task, &mut proxy).await?,
            }
        }
        proxy.finish().await
    }
}
