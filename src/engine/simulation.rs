//! Whole jobs in one thread and in virtual time, on symbols that record who has contributed to them.

use super::{call::Call, poll::poll, workspace::StepMemory};
use crate::{
    element::{Encodings, Reduce},
    op::{Fault, Shape, Shares, Task},
    topology::{Estimates, Layout, Rank, Sizes, Topology},
    transport::simulated::{Network, SimulatedChannel},
};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};
use fastrand::Rng;

/// Stands for an element, and records which contributions went into it.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Symbol {
    /// The sum of a hash of each contributing rank, so that none can be missed or counted twice.
    contributors: u64,
    ranks: u32,
    position: u32,
    /// A hash of the tree in which they were added. Like a sum of floats, it is the same for `a + b`
    /// as for `b + a`, and differs with the brackets.
    order: [u64; 2],
}

pub(super) const SYMBOL: usize = size_of::<Symbol>();

fn symbols(ranks: std::ops::Range<usize>, len: usize) -> Vec<Symbol> {
    let hashes = ranks.clone().map(|rank| Rng::with_seed(rank as u64).u64(..));
    let contributors = hashes.fold(0, u64::wrapping_add);
    let ranks = ranks.len() as u32;
    let order = [contributors; 2];
    (0..len as u32).map(|position| Symbol { contributors, ranks, position, order }).collect()
}

/// Also checks the weights that a mean would be given.
struct Symbolic;

impl Reduce for Symbolic {
    fn fold<'a>(
        &self,
        own: &mut [u8],
        place: usize,
        ranks: usize,
        part: impl Fn(usize) -> &'a [u8],
    ) {
        let operand = |rank| if rank == place { &*own } else { part(rank) };
        let mut sum = operand(0).to_vec();
        for rank in 1..ranks {
            self.merge(&mut sum, rank, operand(rank), 1);
        }
        own.copy_from_slice(&sum);
    }

    fn merge(&self, own: &mut [u8], own_ranks: usize, other: &[u8], other_ranks: usize) {
        for (own, other) in own.chunks_mut(SYMBOL).zip(other.chunks(SYMBOL)) {
            let (mut a, b): (Symbol, Symbol) = (pod_read_unaligned(own), pod_read_unaligned(other));
            assert_eq!(
                (a.position, a.ranks as usize, b.ranks as usize),
                (b.position, own_ranks, other_ranks)
            );
            a.contributors = a.contributors.wrapping_add(b.contributors);
            a.ranks += b.ranks;
            a.order = [Rng::with_seed(a.order[0].wrapping_add(b.order[0])).u64(..); 2];
            own.copy_from_slice(cast_slice(&[a]));
        }
    }
}

pub(super) type SimulatedCall<'a> = Call<'a, SimulatedChannel<'a>>;

/// One rank's whole part in a simulation. The program may replace the call's estimates.
pub(super) async fn run_rank(
    network: &Network<'_>,
    topology: Topology,
    program: &impl AsyncFn(&mut SimulatedCall) -> Result<(), Fault>,
) {
    let channel = &SimulatedChannel { network, me: topology.me };
    let steps = &mut StepMemory::default();
    let estimates = Estimates::NOMINAL;
    program(&mut Call { topology: &topology, estimates, channel, steps }).await.unwrap();
}

/// Runs `program` on every rank, in an order that `rng` picks.
pub(super) fn simulate(
    network: &Network,
    layout: &Layout,
    sizes: Sizes,
    rng: &mut Rng,
    program: impl AsyncFn(&mut SimulatedCall) -> Result<(), Fault>,
) {
    let topology = |me| Topology { layout: layout.clone(), sizes, me: Rank(me) };
    let ranks =
        (0..layout.world_size()).map(|me| Box::pin(run_rank(network, topology(me), &program)));
    let mut ranks: Vec<_> = ranks.map(Some).collect();
    network.woken.borrow_mut().extend((0..layout.world_size()).map(Rank));
    while !network.woken.borrow().is_empty() || network.advance() {
        let mut woken: Vec<_> = network.woken.take().into_iter().collect();
        rng.shuffle(&mut woken);
        for rank in woken {
            // A rank is often left out, so that the others run ahead.
            if rng.u8(..3) == 0 {
                network.woken.borrow_mut().insert(rank);
            } else {
                ranks[rank.0].take_if(|running| poll(running.as_mut()).is_ready());
            }
        }
    }
    assert!(ranks.iter().all(Option::is_none), "deadlock with {sizes:?} on {layout:?}");
    assert!(network.is_empty(), "a frame was never taken");
}

/// Every third rank takes its rounds one by one, as a rank with a device does.
async fn run(
    call: &mut SimulatedCall<'_>,
    task: &Task<'_, impl Reduce>,
    input: &[Symbol],
    output: &mut [Symbol],
) -> Result<(), Fault> {
    let input = cast_slice(input);
    let output = cast_slice_mut(output);
    if call.topology.me.0 % 3 != 1 {
        return call.run(task, input, output).await;
    }
    let algorithm = call.agree(task).await?;
    for round in task.each_round(call.topology) {
        call.rounds(task, &algorithm, round, input, output).await?;
    }
    Ok(())
}

/// Does one collective with `len` symbols in a share, and checks its result. Where the collective has
/// two forms, `is_in_place` picks one. Returns the order in which each symbol of the result was added.
pub(super) async fn perform(
    call: &mut SimulatedCall<'_>,
    shape: Shape,
    len: usize,
    is_in_place: bool,
) -> Result<Vec<u64>, Fault> {
    let me = call.topology.me.0;
    let ranks = call.topology.world_size();
    let of = |rank, len| symbols(rank..rank + 1, len);
    let all = |len| symbols(0..ranks, len);
    let mine = |symbols: Vec<Symbol>| symbols[me * len..][..len].to_vec();
    let junk = |len| vec![Symbol { contributors: 1, ranks: 2, position: 3, order: [4; 2] }; len];
    let whole = Shares::Whole(len * SYMBOL);
    let equal = Shares::Equal { each: len * SYMBOL, ranks };
    let none = || (Shares::NONE, Vec::new());
    let ((input, source), (output, mut target), expected) = match shape {
        Shape::AllReduce if is_in_place => (none(), (whole, of(me, len)), all(len)),
        Shape::AllReduce => ((whole, of(me, len)), (whole, junk(len)), all(len)),
        Shape::Reduce(root) if root.0 == me => (none(), (whole, of(me, len)), all(len)),
        Shape::Reduce(_) => ((whole, of(me, len)), none(), Vec::new()),
        Shape::Broadcast(root) if root.0 == me => ((whole, of(me, len)), none(), Vec::new()),
        Shape::Broadcast(root) => (none(), (whole, junk(len)), of(root.0, len)),
        Shape::AllGather => {
            let gathered = (0..ranks).flat_map(|rank| of(rank, len)).collect();
            let seeded = [junk(me * len), of(me, len), junk((ranks - me - 1) * len)].concat();
            if is_in_place {
                (none(), (equal, seeded), gathered)
            } else {
                ((whole, of(me, len)), (equal, junk(ranks * len)), gathered)
            }
        }
        Shape::ReduceScatter => {
            ((equal, of(me, ranks * len)), (whole, junk(len)), mine(all(ranks * len)))
        }
        Shape::Exchange => {
            let dealt = (0..ranks).flat_map(|rank| mine(of(rank, ranks * len))).collect();
            ((equal, of(me, ranks * len)), (equal, junk(ranks * len)), dealt)
        }
    };
    if shape.reduces() {
        let task = Task { shape, input, output, reducer: Symbolic, encodings: Encodings::EXACT };
        run(call, &task, &source, &mut target).await?;
    } else {
        run(call, &Task::moving(shape, input, output), &source, &mut target).await?;
    }
    let content = |symbol: &Symbol| (symbol.contributors, symbol.ranks, symbol.position);
    let is_right = target.iter().map(content).eq(expected.iter().map(content));
    assert!(is_right, "{shape:?} of {len} is wrong on rank {me}");
    Ok(target.iter().map(|symbol| symbol.order[0]).collect())
}
