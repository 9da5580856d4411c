//! Checks each collective's arguments, and turns them into a signature and a task.

use super::{Buffers, Collective, Kind, Shape, Shares, Signature, Task};
use crate::{
    element::{DType, Encodings, ReduceOp, Reducer, Reduction, Wire, Wires},
    topology::Rank,
};

/// A value, or what the call has that is wrong.
type Checked<T> = Result<T, String>;

/// Where each rank's share starts, in the input and in the output of a call with counts.
#[derive(Default)]
pub(crate) struct Bounds([Vec<usize>; 2]);

/// What the checks need to know of a context.
#[derive(Clone, Copy)]
pub(crate) struct Checker {
    pub me: Rank,
    pub ranks: usize,
    /// The formats of reductions that name none. Ranks must agree on them, even where a buffer is too
    /// small to use them.
    pub wires: Wires,
    pub has_sites: bool,
}

/// The size of one buffer, which is zero if the call lacks it.
#[derive(Clone, Copy)]
struct Extent {
    name: &'static str,
    dtype: DType,
    bytes: usize,
}

impl Extent {
    fn len(self) -> usize {
        self.bytes / self.dtype.size()
    }

    #[inline]
    fn expect(self, bytes: usize) -> Checked<()> {
        if self.bytes == bytes { Ok(()) } else { Err(self.differs_from(bytes / self.dtype.size())) }
    }

    #[cold]
    fn differs_from(self, len: usize) -> String {
        format!("an {} of {} elements: expected {len}", self.name, self.len())
    }

    #[inline]
    fn whole(self) -> Shares<'static> {
        Shares::Whole(self.bytes)
    }
}

impl Checker {
    /// The signature is that of the arguments as given, so it also describes a call that is refused.
    pub(crate) fn check<'a>(
        &self,
        kind: &Kind,
        buffers: &Buffers,
        Bounds([input_bounds, output_bounds]): &'a mut Bounds,
    ) -> (Signature, Checked<Task<'a>>) {
        let dtype = buffers.dtype();
        let given = buffers.input.map(|input| input.bytes);
        let wanted = buffers.output.as_ref().map(|output| output.bytes);
        let bytes = given.or(wanted).unwrap_or(0);
        let input = Extent { name: "input", dtype, bytes: given.unwrap_or(0) };
        let output = Extent { name: "output", dtype, bytes: wanted.unwrap_or(0) };
        let sign = |collective, bytes| Signature::new(collective).data(dtype, bytes);
        let sign_reduction =
            |collective, reduction| self.sign_reduction(collective, dtype, bytes, reduction);

        match *kind {
            Kind::Barrier => (Signature::new(Collective::Barrier), Ok(Task::barrier())),
            Kind::Join => (Signature::new(Collective::Join), Ok(Task::barrier())),
            Kind::AllReduce(reduction) => {
                let task = Task::moving(Shape::AllReduce, input.whole(), output.whole());
                let task =
                    output.expect(bytes).and_then(|()| self.reducing(task, dtype, reduction));
                (sign_reduction(Collective::AllReduce, reduction), task)
            }
            Kind::Average => self.average(buffers),
            Kind::Broadcast { root } => {
                let task =
                    |root| Task::moving(Shape::Broadcast(root), input.whole(), output.whole());
                (sign(Collective::Broadcast, bytes).root(root), self.root(root).map(task))
            }
            Kind::Reduce { reduction, root } => {
                let task = |root| Task::moving(Shape::Reduce(root), input.whole(), output.whole());
                let task =
                    self.root(root).and_then(|root| self.reducing(task(root), dtype, reduction));
                (sign_reduction(Collective::Reduce, reduction).root(root), task)
            }
            Kind::AllGather => {
                let (each, shares) = match given {
                    Some(_) => (bytes, self.one_for_each_rank(output, bytes)),
                    None => (bytes / self.ranks, self.equal(Extent { name: "buffer", ..output })),
                };
                let task =
                    shares.map(|shares| Task::moving(Shape::AllGather, input.whole(), shares));
                (sign(Collective::AllGather, each), task)
            }
            Kind::AllGatherVarying { ref counts } => {
                let task = self.bounded(output, counts, output_bounds).and_then(|shares| {
                    input.expect(shares.of(self.me).len())?;
                    Ok(Task::moving(Shape::AllGather, input.whole(), shares))
                });
                let signature = sign(Collective::AllGatherVarying, output.bytes);
                (signature.lengths(counts.iter().copied()), task)
            }
            Kind::ReduceScatter(reduction) => {
                let task = self.equal(input).and_then(|shares| {
                    output.expect(shares.longest())?;
                    let task = Task::moving(Shape::ReduceScatter, shares, output.whole());
                    self.reducing(task, dtype, reduction)
                });
                (sign_reduction(Collective::ReduceScatter, reduction), task)
            }
            Kind::AllToAll => {
                let task = self.equal(input).and_then(|shares| {
                    output.expect(bytes)?;
                    Ok(Task::moving(Shape::Exchange, shares, shares))
                });
                (sign(Collective::AllToAll, bytes), task)
            }
            Kind::AllToAllVarying { ref sent, ref expected } => {
                let task = self.bounded(input, sent, input_bounds).and_then(|sent| {
                    let expected = self.bounded(output, expected, output_bounds)?;
                    Ok(Task::moving(Shape::Exchange, sent, expected))
                });
                (sign(Collective::AllToAllVarying, 0), task)
            }
            Kind::Gather { root } => {
                let shares = self.rooted(root, input, output);
                let task = shares.map(|(one, all)| Task::moving(Shape::Exchange, one, all));
                (sign(Collective::Gather, input.bytes).root(root), task)
            }
            Kind::Scatter { root } => {
                let shares = self.rooted(root, output, input);
                let task = shares.map(|(one, all)| Task::moving(Shape::Exchange, all, one));
                (sign(Collective::Scatter, output.bytes).root(root), task)
            }
            Kind::Refused(collective) => {
                (Signature::new(collective), Err("arguments that were refused".into()))
            }
            Kind::Send { .. } | Kind::Recv { .. } | Kind::SendRecv { .. } => {
                unreachable!("a message is no collective")
            }
        }
    }

    #[inline]
    pub(crate) fn sign_reduction(
        &self,
        collective: Collective,
        dtype: DType,
        bytes: usize,
        reduction: Reduction,
    ) -> Signature {
        Signature::new(collective)
            .data(dtype, bytes)
            .op(reduction.op)
            .wires(self.wires.of_call(dtype, reduction))
    }

    /// The task covers the tensors laid end to end, with halves widened.
    fn average(&self, buffers: &Buffers) -> (Signature, Checked<Task<'static>>) {
        let dtype = buffers.list.as_ref().map_or(DType::F32, |list| list.dtype());
        let wide = dtype.widened();
        let mean = ReduceOp::Avg.into();
        let lens = buffers.each().map(|tensor| tensor.len());
        let total: usize = lens.clone().sum();
        let signature = Signature::new(Collective::Average).data(dtype, total * dtype.size());
        let task = Task::moving(Shape::AllReduce, Shares::NONE, Shares::Whole(total * wide.size()));
        (
            signature.lengths(lens).wires(self.wires.of_call(wide, mean)),
            self.reducing(task, wide, mean),
        )
    }

    /// Gives `task` its arithmetic.
    fn reducing<'a>(
        &self,
        task: Task<'a>,
        dtype: DType,
        reduction: Reduction,
    ) -> Checked<Task<'a>> {
        let Some(reducer) = Reducer::new(dtype, reduction.op, self.ranks) else {
            return Err(unsupported(reduction.op, dtype));
        };
        if task.bytes() < Wire::MIN_BYTES {
            return Ok(Task { reducer, ..task });
        }
        let mut wires = self.wires.of_call(dtype, reduction);
        if !self.has_sites {
            wires.between = wires.inside;
        }
        Ok(Task { reducer, encodings: Encodings::new(wires, dtype), ..task })
    }

    #[inline]
    fn root(&self, root: usize) -> Checked<Rank> {
        if root < self.ranks {
            Ok(Rank(root))
        } else {
            Err(format!("root {root}: expected a rank from 0 to {}", self.ranks - 1))
        }
    }

    /// The shares of the buffer that every rank has, and of the one that only the root uses.
    fn rooted(
        &self,
        root: usize,
        one: Extent,
        all: Extent,
    ) -> Checked<(Shares<'static>, Shares<'static>)> {
        let root = self.root(root)?;
        let own = Shares::Only(root, one.bytes);
        if root == self.me {
            Ok((own, self.one_for_each_rank(all, one.bytes)?))
        } else {
            Ok((own, Shares::NONE))
        }
    }

    #[inline]
    fn one_for_each_rank(&self, buffer: Extent, each: usize) -> Checked<Shares<'static>> {
        buffer.expect(each * self.ranks)?;
        Ok(Shares::Equal { each, ranks: self.ranks })
    }

    #[inline]
    fn equal(&self, buffer: Extent) -> Checked<Shares<'static>> {
        let ranks = self.ranks;
        if buffer.bytes.is_multiple_of(ranks * buffer.dtype.size()) {
            return Ok(Shares::Equal { each: buffer.bytes / ranks, ranks });
        }
        let len = buffer.len();
        let name = buffer.name;
        Err(format!("{len} elements in its {name}: expected a multiple of the {ranks} ranks"))
    }

    fn bounded<'a>(
        &self,
        buffer: Extent,
        counts: &[usize],
        bounds: &'a mut Vec<usize>,
    ) -> Checked<Shares<'a>> {
        if counts.len() != self.ranks {
            return Err(format!(
                "{} counts for its {}: expected one for each of the {} ranks",
                counts.len(),
                buffer.name,
                self.ranks
            ));
        }
        let sum = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        if sum != buffer.len() {
            return Err(buffer.differs_from(sum) + ", the sum of its counts");
        }
        bounds.clear();
        bounds.push(0);
        for count in counts {
            bounds.push(bounds[bounds.len() - 1] + count * buffer.dtype.size());
        }
        Ok(Shares::Bounded(bounds))
    }
}

#[cold]
fn unsupported(op: ReduceOp, dtype: DType) -> String {
    let expected =
        if op == ReduceOp::Avg { "a floating-point type" } else { "an integer type or bool" };
    format!("{op:?} on {dtype}: expected {expected}")
}
