//! The collectives that a context offers.

use super::context::HeterParallelContext;
use crate::{
    element::{Element, Reduction},
    error::Result,
    op::{Buffer, BufferMut, Buffers, Kind, Typed},
};

/// Every rank must make these calls in the same order, with the same types, lengths, operations
/// and roots. Each returns once its result is complete, on a device too.
///
/// # Errors
/// If the ranks disagree about a call, one is lost, or one has not entered it within the timeout.
/// If a length does not fit, a root is no rank, or the type lacks the operation, the call is
/// refused: where every rank's is, the context stays usable, and otherwise they have disagreed.
impl HeterParallelContext {
    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run(Kind::Barrier, Buffers::default()).map(drop)
    }

    /// Replaces `data` with its element-wise reduction over all ranks.
    ///
    /// Every rank gets the same bits. On the host, so does every run with the same inputs and layout.
    pub fn all_reduce<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(Kind::AllReduce(op.into()), Buffers::output(data.output())).map(drop)
    }

    /// As [`all_reduce`](Self::all_reduce), but leaves `input` as it was.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(Kind::AllReduce(op.into()), Buffers::both(input.input(), output.output()))
            .map(drop)
    }

    /// Replaces each of `tensors` with its mean over all ranks, in one bucket rather than one call
    /// each. `f16` and `bf16` travel as `f32`, which doubles their bytes, and are rounded back at
    /// the end.
    pub fn average<T: Element>(&self, tensors: &mut [impl BufferMut<T>]) -> Result<()> {
        self.run(Kind::Average, Buffers::list(Typed::of(&mut &mut *tensors))).map(drop)
    }

    /// Replaces `data` with that of rank `root`, whose own is only read.
    pub fn broadcast<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Kind::Broadcast { root }, Buffers::in_place(data, root != self.rank())).map(drop)
    }

    /// Replaces the `data` of rank `root` with the reduction over all ranks. The others' stay.
    pub fn reduce<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: impl Into<Reduction>,
        root: usize,
    ) -> Result<()> {
        self.run(
            Kind::Reduce { reduction: op.into(), root },
            Buffers::in_place(data, root == self.rank()),
        )
        .map(drop)
    }

    /// Fills `output` with every rank's `input`, in rank order.
    pub fn all_gather<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.run(Kind::AllGather, Buffers::both(input.input(), output.output())).map(drop)
    }

    /// As [`all_gather`](Self::all_gather), with this rank's input already in its share of `data`.
    pub fn all_gather_in_place<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.run(Kind::AllGather, Buffers::output(data.output())).map(drop)
    }

    /// As [`all_gather`](Self::all_gather), where rank `r` has `counts[r]` elements.
    pub fn all_gather_varying<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        self.run(
            Kind::AllGatherVarying { counts: counts.into() },
            Buffers::both(input.input(), output.output()),
        )
        .map(drop)
    }

    /// Fills `output` with this rank's equal share of the reduction of every rank's `input`.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: impl Into<Reduction>,
    ) -> Result<()> {
        self.run(Kind::ReduceScatter(op.into()), Buffers::both(input.input(), output.output()))
            .map(drop)
    }

    /// Sends equal share `r` of `input` to rank `r`, and fills share `r` of `output` from rank `r`.
    pub fn all_to_all<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.run(Kind::AllToAll, Buffers::both(input.input(), output.output())).map(drop)
    }

    /// As [`all_to_all`](Self::all_to_all), with `sent[r]` elements to rank `r` and `expected[r]`
    /// from it.
    pub fn all_to_all_varying<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        sent: &[usize],
        expected: &[usize],
    ) -> Result<()> {
        self.run(
            Kind::AllToAllVarying { sent: sent.into(), expected: expected.into() },
            Buffers::both(input.input(), output.output()),
        )
        .map(drop)
    }

    /// Fills the `output` of rank `root` with every rank's `input`. The others' may be empty.
    pub fn gather<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Kind::Gather { root }, Buffers::both(input.input(), output.output())).map(drop)
    }

    /// Fills `output` with this rank's share of the `input` of rank `root`. The others' may be empty.
    pub fn scatter<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(Kind::Scatter { root }, Buffers::both(input.input(), output.output())).map(drop)
    }
}
