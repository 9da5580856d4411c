//! Runs one call at a time: checks it, signs it, and polls its algorithm over the transports.

use crate::{
    collectives::{Call, Collective, Fault, Signature, Workspace},
    control::{Membership, Seat},
    element::{DType, ReduceOp, Reducer},
    error::{Error, Result},
    topology::{Layout, MAX_NODE_RANKS, Rank, Sizes},
    transport::{ActiveBoard, SharedBoard, Traffic, Waiter},
};
use std::pin::pin;

type LiveCall<'a> = Call<'a, Traffic<Membership>, ActiveBoard<'a, Membership>>;

pub(super) struct Engine {
    me: Rank,
    /// Ranks on one IP address that cannot share memory count as separate nodes here.
    layout: Layout,
    crowded: bool,
    traffic: Traffic<Membership>,
    board: SharedBoard,
    workspace: Workspace,
    failure: Option<Error>,
}

impl Engine {
    /// Joins the node's shared memory, and waits until every rank has.
    pub fn start(
        membership: Membership,
        me: Rank,
        seats: &[Seat],
        by_address: &Layout,
    ) -> Result<Self> {
        let layout = Layout::by_key(seats.iter().map(Seat::memory_key));
        if layout.largest_node() > MAX_NODE_RANKS {
            let ranks = layout.largest_node();
            return Err(Error::invalid(format!(
                "a node has {ranks} ranks: expected at most {MAX_NODE_RANKS}"
            )));
        }
        if me.0 == 0 && layout.node_count() > by_address.node_count() {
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
            failure: None,
        };
        engine.run(Signature::new(Collective::Join), async |call| {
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

    pub fn barrier(&mut self) -> Result<()> {
        self.run(Signature::new(Collective::Barrier), async |call| call.barrier().await)
    }

    pub fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<()> {
        let signature = Signature::new(Collective::AllReduce).data(dtype, data.len()).op(op);
        let Some(reducer) = Reducer::new(dtype, op, self.layout.world_size()) else {
            let expected = if op == ReduceOp::Avg {
                "a floating-point type"
            } else {
                "an integer type or bool"
            };
            return self.refuse(
                signature,
                format!("all_reduce cannot apply {op:?} to {dtype}: expected {expected}"),
            );
        };
        self.run(signature, async |call| call.all_reduce(data, &reducer).await)
    }

    pub fn broadcast(&mut self, data: &mut [u8], dtype: DType, root: usize) -> Result<()> {
        let signature = Signature::new(Collective::Broadcast).data(dtype, data.len()).root(root);
        let last = self.layout.world_size() - 1;
        if root > last {
            return self.refuse(
                signature,
                format!("broadcast has root {root}: expected a rank from 0 to {last}"),
            );
        }
        self.run(signature, async |call| call.broadcast(data, Rank(root)).await)
    }

    /// The others must still hear of a refused call: if theirs differs, they would wait in vain.
    #[cold]
    fn refuse(&mut self, signature: Signature, reason: String) -> Result<()> {
        self.run(signature, async |call| call.barrier().await)?;
        Err(Error::invalid(reason))
    }

    #[inline]
    fn run(
        &mut self,
        signature: Signature,
        algorithm: impl AsyncFnOnce(&mut LiveCall) -> Result<(), Fault>,
    ) -> Result<()> {
        let Self { me, layout, crowded, traffic, board, workspace, failure } = self;
        if let Some(failure) = failure {
            return Err(failure.clone());
        }
        let number = traffic.peers.enter();
        traffic.call.set(signature.numbered(number));
        let waiter = Waiter { traffic, board, crowded: *crowded };
        let mut call =
            Call { layout, me: *me, link: traffic, board: &board.with(traffic), workspace };
        (traffic.peers.check(number))
            .and_then(|()| waiter.block_on(pin!(algorithm(&mut call))))
            .map_err(|fault| {
                failure.insert(traffic.peers.settle(traffic.call.get(), fault)).clone()
            })
    }
}
