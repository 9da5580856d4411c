//! Every collective against the serial reference, on any kind of memory.

use crate::{
    for_each_type,
    reference::{OPS, Sample, assert_reduced, input, reduced},
};
use tierce::{BufferMut, ErrorKind, HeterParallelContext, ReduceOp, Result};

pub trait Memory {
    type Of<T: Sample>: BufferMut<T> + Send + 'static;

    fn hold<T: Sample>(&self, values: Vec<T>) -> Result<Self::Of<T>>;
    fn read<T: Sample>(&self, buffer: &Self::Of<T>) -> Result<Vec<T>>;
}

pub struct Host;

impl Memory for Host {
    type Of<T: Sample> = Vec<T>;

    fn hold<T: Sample>(&self, values: Vec<T>) -> Result<Vec<T>> {
        Ok(values)
    }

    fn read<T: Sample>(&self, buffer: &Vec<T>) -> Result<Vec<T>> {
        Ok(buffer.clone())
    }
}

/// With a share of each of these sizes, in bytes.
pub fn check_every_type(
    ctx: &HeterParallelContext,
    memory: &impl Memory,
    sizes: &[usize],
) -> Result<()> {
    fn of_type<T: Sample>(
        ctx: &HeterParallelContext,
        memory: &impl Memory,
        bytes: usize,
    ) -> Result<()> {
        check::<T>(ctx, memory, bytes / size_of::<T>(), &OPS)
    }
    for &bytes in sizes {
        for_each_type!(of_type(ctx, memory, bytes));
    }
    Ok(())
}

/// With `each` elements in a rank's share.
pub fn check<T: Sample>(
    ctx: &HeterParallelContext,
    memory: &impl Memory,
    each: usize,
    ops: &[ReduceOp],
) -> Result<()> {
    let case =
        Case::<T, _> { ctx, memory, me: ctx.rank(), ranks: ctx.world_size(), each, element: [] };
    ops.iter().try_for_each(|&op| case.reductions(op))?;
    case.moves()?;
    case.moves_with_counts()
}

struct Case<'a, T, M> {
    ctx: &'a HeterParallelContext,
    memory: &'a M,
    me: usize,
    ranks: usize,
    each: usize,
    element: [T; 0],
}

impl<T: Sample, M: Memory> Case<'_, T, M> {
    fn own(&self, len: usize) -> Result<M::Of<T>> {
        self.memory.hold(input(self.me, len))
    }

    /// An output that holds nothing right.
    fn stale(&self, len: usize) -> Result<M::Of<T>> {
        self.memory.hold(input(self.ranks, len))
    }

    fn share(&self, all: &[T], rank: usize) -> Vec<T> {
        all[rank * self.each..][..self.each].to_vec()
    }

    #[track_caller]
    fn expect(&self, buffer: &M::Of<T>, expected: &[T], op: ReduceOp) -> Result<()> {
        assert_reduced(&self.memory.read(buffer)?, expected, op);
        Ok(())
    }

    fn reductions(&self, op: ReduceOp) -> Result<()> {
        let Self { ctx, me, ranks, each, .. } = *self;
        let len = each * ranks;
        let root = (each + op as usize) % ranks;
        let Some(all) = reduced::<T>(op, ranks, len) else {
            assert_eq!(
                ctx.all_reduce(&mut self.own(len)?, op).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            return Ok(());
        };
        let mut data = self.own(len)?;
        ctx.all_reduce(&mut data, op)?;
        self.expect(&data, &all, op)?;

        let source = self.own(len)?;
        let mut whole = self.stale(len)?;
        let mut share = self.stale(each)?;
        ctx.all_reduce_into(&source, &mut whole, op)?;
        self.expect(&whole, &all, op)?;
        ctx.reduce_scatter(&source, &mut share, op)?;
        self.expect(&share, &self.share(&all, me), op)?;
        self.expect(&source, &input(me, len), op)?;

        let mut data = source;
        ctx.reduce(&mut data, op, root)?;
        self.expect(&data, &if me == root { all.clone() } else { input(me, len) }, op)?;

        if op == ReduceOp::Avg {
            let lens = [each, 0, len, each / 3];
            let mut tensors = lens.iter().map(|&len| self.own(len)).collect::<Result<Vec<_>>>()?;
            ctx.average(&mut tensors)?;
            tensors
                .iter()
                .zip(lens)
                .try_for_each(|(tensor, len)| self.expect(tensor, &all[..len], op))?;
        }
        Ok(())
    }

    #[track_caller]
    fn expect_exactly(&self, buffer: &M::Of<T>, expected: &[T]) -> Result<()> {
        self.expect(buffer, expected, ReduceOp::Sum)
    }

    fn moves(&self) -> Result<()> {
        let Self { ctx, me, ranks, each, element, .. } = *self;
        let len = each * ranks;
        let root = (each + 1) % ranks;
        let of_each =
            |part: &dyn Fn(usize) -> Vec<T>| (0..ranks).flat_map(part).collect::<Vec<_>>();
        let gathered = of_each(&|rank| input(rank, each));

        let mut data = self.own(len)?;
        ctx.broadcast(&mut data, root)?;
        self.expect_exactly(&data, &input(root, len))?;

        let mut output = self.stale(len)?;
        ctx.all_gather(&self.own(each)?, &mut output)?;
        self.expect_exactly(&output, &gathered)?;

        let mut data = self.memory.hold(input::<T>(me, each).repeat(ranks))?;
        ctx.all_gather_in_place(&mut data)?;
        self.expect_exactly(&data, &gathered)?;

        ctx.all_to_all(&self.own(len)?, &mut output)?;
        self.expect_exactly(&output, &of_each(&|rank| self.share(&input(rank, len), me)))?;

        let at_root = if me == root { len } else { 0 };
        let mut output = self.stale(at_root)?;
        let mut share = self.stale(each)?;
        ctx.gather(&self.own(each)?, &mut output, root)?;
        self.expect_exactly(&output, if me == root { &gathered } else { &element })?;
        ctx.scatter(&self.own(at_root)?, &mut share, root)?;
        self.expect_exactly(&share, &self.share(&input(root, len), me))
    }

    fn moves_with_counts(&self) -> Result<()> {
        let Self { ctx, me, ranks, each, .. } = *self;
        let count = |from: usize, to: usize| [each, 0, 2 * each, each / 2][(from + 2 * to) % 4];
        let list = |count: &dyn Fn(usize) -> usize| (0..ranks).map(count).collect::<Vec<_>>();

        let counts = list(&|rank| count(rank, 0));
        let mut output = self.stale(counts.iter().sum())?;
        ctx.all_gather_varying(&self.own(counts[me])?, &mut output, &counts)?;
        let gathered: Vec<T> = (0..ranks).flat_map(|rank| input(rank, counts[rank])).collect();
        self.expect_exactly(&output, &gathered)?;

        let sent = list(&|to| count(me, to));
        let expected = list(&|from| count(from, me));
        let mut output = self.stale(expected.iter().sum())?;
        ctx.all_to_all_varying(&self.own(sent.iter().sum())?, &mut output, &sent, &expected)?;
        let from = |rank| {
            let before: usize = (0..me).map(|to| count(rank, to)).sum();
            input(rank, before + count(rank, me)).split_off(before)
        };
        self.expect_exactly(&output, &(0..ranks).flat_map(from).collect::<Vec<T>>())
    }
}
