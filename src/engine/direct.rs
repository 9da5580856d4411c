//! The direct path for the most common small blocking collectives, in one node or between two ranks.
//!
//! A call of a tenth of a microsecond does not survive a planner and a future. So this sends and
//! takes the frames of the [`Direct`](crate::algorithms::Algorithm::Direct) algorithm by itself. If
//! they do not all come at once, the usual path carries on, and skips the sends that have gone.

use super::communicator::Communicator;
use crate::{
    algorithms::takes_one_frame,
    element::{Reduce, Reducer, Wire, copy},
    op::{Bounds, Collective, Kind, Op, Signature},
    topology::Rank,
    transport::{DirectRound, LOAN_BYTES, NodeRound, Pace, PairRound, Waiter},
};

/// A larger frame is better read straight to its place.
const MAX_TCP_FRAME_BYTES: usize = 4 << 10;
const _: () = assert!(2 * MAX_TCP_FRAME_BYTES < Wire::MIN_BYTES, "this path encodes nothing");
const _: () = assert!(MAX_TCP_FRAME_BYTES < LOAN_BYTES, "a send that is lent is never skipped");

/// How far the direct path has come with a call.
pub(super) enum Reached {
    End,
    /// So many of its sends have gone.
    Sends(usize),
}

impl Communicator {
    #[inline(always)]
    pub fn run_directly(&self, op: &mut Op, number: u64) -> Reached {
        let is_observed = self.logged.is_some() || self.membership.job.trace().is_some();
        let may_use_device = op.buffers.is_on_device() || self.nccl_context().is_some();
        if is_observed || may_use_device || self.membership.is_doomed(number) {
            return Reached::Sends(0);
        }
        let Some(signature) = self.direct_signature(op) else { return Reached::Sends(0) };
        debug_assert!(self.usual_path_agrees(op, signature));

        let pace = Pace::default();
        let group = &self.membership.group;
        let signature = signature.numbered(number);
        let reached = if self.topology.is_one_node() {
            self.run_round(op, number, NodeRound::begin(group, signature, &pace))
        } else {
            let peer = self.topology.after(1);
            self.run_round(op, number, PairRound::begin(group, peer, signature, &pace))
        };
        Waiter::new(&group.links, &pace).publish();
        reached
    }

    #[inline(always)]
    fn run_round(&self, op: &mut Op, number: u64, round: Option<impl DirectRound>) -> Reached {
        let Some(mut round) = round else { return Reached::Sends(0) };
        self.membership.enter(number);
        self.membership.group.vote(number, false);
        self.exchange(op, &mut round).map_or(Reached::Sends(round.sent()), |()| Reached::End)
    }

    /// The signature of a call that is valid, and that takes the direct algorithm.
    #[inline(always)]
    fn direct_signature(&self, op: &Op) -> Option<Signature> {
        let ranks = self.topology.world_size();
        let sizes = &self.topology.sizes;
        let largest = match (ranks, self.topology.is_one_node()) {
            (2.., true) => sizes.chunk,
            (2, false) => MAX_TCP_FRAME_BYTES,
            _ => return None,
        };
        let input = op.buffers.input.map(|input| input.bytes);
        let output = op.buffers.output.as_ref().map(|output| output.bytes);
        let dtype = op.buffers.dtype();
        let sign = |collective, bytes| Signature::new(collective).data(dtype, bytes);
        match (op.kind, input, output) {
            (Kind::Barrier, ..) => Some(Signature::new(Collective::Barrier)),
            (&Kind::AllReduce(reduction), None, Some(bytes))
                if bytes <= sizes.short.min(largest) =>
            {
                Reducer::new(dtype, reduction.op, ranks)?;
                Some(self.checker.sign_reduction(Collective::AllReduce, dtype, bytes, reduction))
            }
            (&Kind::Broadcast { root }, Some(bytes), None)
            | (&Kind::Broadcast { root }, None, Some(bytes))
                if bytes <= largest
                    && root < ranks
                    && input.is_some() == (root == self.topology.me.0) =>
            {
                Some(sign(Collective::Broadcast, bytes).root(root))
            }
            (Kind::AllGather, Some(each), Some(all)) if each <= largest && all == each * ranks => {
                Some(sign(Collective::AllGather, each))
            }
            (&Kind::ReduceScatter(reduction), Some(all), Some(each))
                if each <= largest && all == each * ranks =>
            {
                Reducer::new(dtype, reduction.op, ranks)?;
                Some(self.checker.sign_reduction(Collective::ReduceScatter, dtype, all, reduction))
            }
            (Kind::AllToAll, Some(all), Some(same))
                if all == same
                    && all <= largest * ranks
                    && all.is_multiple_of(ranks * dtype.size()) =>
            {
                Some(sign(Collective::AllToAll, all))
            }
            _ => None,
        }
    }

    fn usual_path_agrees(&self, op: &Op, signature: Signature) -> bool {
        let mut bounds = Bounds::default();
        let (usual, task) = self.checker.check(op.kind, &op.buffers, &mut bounds);
        usual == signature && task.is_ok_and(|task| takes_one_frame(&self.topology, &task))
    }

    #[inline(always)]
    fn exchange(&self, op: &mut Op, round: &mut impl DirectRound) -> Option<()> {
        let topology = &self.topology;
        let me = topology.me;
        let ranks = topology.world_size();
        let others = (1..ranks).map(|distance| topology.after(distance));
        let dtype = op.buffers.dtype();
        let (input, output) = op.buffers.on_host();
        let share = |rank: Rank, each: usize| rank.0 * each..(rank.0 + 1) * each;
        let (each, reduction) = match *op.kind {
            Kind::AllReduce(reduction) => {
                round.multicast(output)?;
                (output.len(), Some(reduction))
            }
            Kind::Broadcast { root } => {
                round.multicast(input)?;
                let bytes = output.len();
                let len = |from: Rank| if from.0 == root { bytes } else { 0 };
                round.await_frames(len)?;
                if root != me.0 {
                    copy(output, round.frame(Rank(root)));
                }
                round.take_frames(len);
                return Some(());
            }
            Kind::ReduceScatter(reduction) => {
                let each = output.len();
                others.clone().try_for_each(|to| round.send(to, &input[share(to, each)]))?;
                copy(output, &input[share(me, each)]);
                (each, Some(reduction))
            }
            Kind::AllToAll => {
                let each = input.len() / ranks;
                others.clone().try_for_each(|to| round.send(to, &input[share(to, each)]))?;
                copy(&mut output[share(me, each)], &input[share(me, each)]);
                (each, None)
            }
            // A barrier is an all-gather of nothing.
            _ => {
                round.multicast(input)?;
                copy(&mut output[share(me, input.len())], input);
                (input.len(), None)
            }
        };
        round.await_frames(|_| each)?;
        if let Some(reducer) = reduction.and_then(|how| Reducer::new(dtype, how.op, ranks)) {
            reducer.fold(output, me.0, ranks, |rank| round.frame(Rank(rank)));
        } else {
            for from in others {
                copy(&mut output[share(from, each)], round.frame(from));
            }
        }
        round.take_frames(|_| each);
        Some(())
    }
}
