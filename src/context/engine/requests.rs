//! Checks each collective's arguments, and turns them into a signature and a task.

use super::Engine;
use crate::{
    collectives::{Collective, Shape, Shares, Signature, Task},
    context::buffer::{Input, Output},
    element::{DType, ReduceOp, Reducer, Reduction, Wire},
    error::Result,
    topology::Rank,
};

/// A task, or what the call has that is wrong.
type Checked<'a> = Result<Task<'a, Reducer>, String>;

fn moving<'a>(shape: Shape, input: Shares<'a>, output: Shares<'a>) -> Checked<'a> {
    Ok(Task { shape, input, output, reducer: Reducer::overlay(), wire: Wire::Exact })
}

fn expect_len(name: &str, len: usize, expected: usize) -> Result<(), String> {
    if len == expected {
        Ok(())
    } else {
        Err(format!("an {name} of {len} elements: expected {expected}"))
    }
}

impl Engine {
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Signature::new(Collective::Barrier), false, async |call| call.barrier().await)
    }

    #[inline]
    pub fn all_reduce(&mut self, data: Output, reduction: Reduction) -> Result<()> {
        let Output { dtype, bytes, .. } = data;
        // Only latency counts here, so it skips the machinery of rounds.
        if data.device.is_none()
            && bytes <= self.workspace.sizes.short
            && let Some(reducer) = Reducer::new(dtype, reduction.op, self.layout.world_size())
        {
            let signature = self.sign(Collective::AllReduce, dtype, bytes, reduction);
            return self.run(signature, false, async |call| {
                call.short_all_reduce(data.host.0, &reducer).await
            });
        }
        self.all_reduce_into(None, data, reduction)
    }

    pub fn all_reduce_into(
        &mut self,
        input: Option<Input>,
        output: Output,
        reduction: Reduction,
    ) -> Result<()> {
        let (dtype, bytes) =
            (output.dtype, input.as_ref().map_or(output.bytes, |input| input.bytes));
        let (signature, input) = (
            self.sign(Collective::AllReduce, dtype, bytes, reduction),
            input.unwrap_or(Input::NONE),
        );
        let task = expect_len("output", output.len(), bytes / dtype.size()).and_then(|()| {
            self.reducing(
                Shape::AllReduce,
                dtype,
                [Shares::Whole(input.bytes), Shares::Whole(bytes)],
                reduction,
            )
        });
        self.submit(signature, task, input, output)
    }

    pub fn broadcast(&mut self, data: Output, root: usize) -> Result<()> {
        let signature =
            Signature::new(Collective::Broadcast).data(data.dtype, data.bytes).root(root);
        let task = self.root(root).and_then(|root| {
            moving(Shape::Broadcast(root), Shares::NONE, Shares::Whole(data.bytes))
        });
        self.submit(signature, task, Input::NONE, data)
    }

    pub fn reduce(&mut self, data: Output, reduction: Reduction, root: usize) -> Result<()> {
        let Output { dtype, bytes, .. } = data;
        let signature = self.sign(Collective::Reduce, dtype, bytes, reduction).root(root);
        let task = |shares| {
            self.root(root)
                .and_then(|root| self.reducing(Shape::Reduce(root), dtype, shares, reduction))
        };
        if root == self.me.0 {
            let task = task([Shares::NONE, Shares::Whole(bytes)]);
            self.submit(signature, task, Input::NONE, data)
        } else {
            let task = task([Shares::Whole(bytes), Shares::NONE]);
            self.submit(signature, task, data.as_input(), Output::none())
        }
    }

    /// In place without an input.
    pub fn all_gather(&mut self, input: Option<Input>, output: Output) -> Result<()> {
        let ranks = self.layout.world_size();
        let (each, shares) = match &input {
            Some(input) => (input.bytes, expect_len("output", output.len(), input.len() * ranks)),
            None => (output.bytes / ranks, self.equal("buffer", &output.as_input()).map(drop)),
        };
        let signature = Signature::new(Collective::AllGather).data(output.dtype, each);
        let input = input.unwrap_or(Input::NONE);
        let task = shares.and_then(|()| {
            moving(Shape::AllGather, Shares::Whole(input.bytes), Shares::Equal { each, ranks })
        });
        self.submit(signature, task, input, output)
    }

    pub fn all_gather_varying(
        &mut self,
        input: Input,
        output: Output,
        counts: &[usize],
    ) -> Result<()> {
        let signature =
            Signature::new(Collective::AllGatherVarying).data(output.dtype, output.bytes);
        let mut bounds = std::mem::take(&mut self.lists[0]);
        let task =
            self.bounded("output", &output.as_input(), counts, &mut bounds).and_then(|shares| {
                expect_len("input", input.len(), counts[self.me.0])?;
                moving(Shape::AllGather, Shares::Whole(input.bytes), shares)
            });
        let outcome = self.submit(signature.lengths(counts.iter().copied()), task, input, output);
        self.lists[0] = bounds;
        outcome
    }

    pub fn reduce_scatter(
        &mut self,
        input: Input,
        output: Output,
        reduction: Reduction,
    ) -> Result<()> {
        let signature = self.sign(Collective::ReduceScatter, input.dtype, input.bytes, reduction);
        let task = self.equal("input", &input).and_then(|shares| {
            expect_len("output", output.len(), input.len() / self.layout.world_size())?;
            self.reducing(
                Shape::ReduceScatter,
                input.dtype,
                [shares, Shares::Whole(output.bytes)],
                reduction,
            )
        });
        self.submit(signature, task, input, output)
    }

    pub fn all_to_all(&mut self, input: Input, output: Output) -> Result<()> {
        let signature = Signature::new(Collective::AllToAll).data(input.dtype, input.bytes);
        let task = self.equal("input", &input).and_then(|shares| {
            expect_len("output", output.len(), input.len())?;
            moving(Shape::Exchange, shares, shares)
        });
        self.submit(signature, task, input, output)
    }

    /// No signature can hold every pair's count, so a call of its own compares them first.
    pub fn all_to_all_varying(
        &mut self,
        (input, sent): (Input, &[usize]),
        (output, expected): (Output, &[usize]),
    ) -> Result<()> {
        let signature = Signature::new(Collective::AllToAllVarying).data(input.dtype, 0);
        let mut lists = std::mem::take(&mut self.lists);
        let [input_bounds, output_bounds, heard] = &mut lists;
        let task = self.bounded("input", &input, sent, input_bounds).and_then(|shares| {
            moving(
                Shape::Exchange,
                shares,
                self.bounded("output", &output.as_input(), expected, output_bounds)?,
            )
        });
        heard.resize(self.layout.world_size(), 0);
        if task.is_ok() {
            self.run(signature, false, async |call| {
                call.compare_counts(sent, expected, heard).await
            })?;
        }
        let outcome = self.submit(signature, task, input, output);
        self.lists = lists;
        outcome
    }

    pub fn gather(&mut self, input: Input, output: Output, root: usize) -> Result<()> {
        let signature =
            Signature::new(Collective::Gather).data(input.dtype, input.bytes).root(root);
        let output = if root == self.me.0 { output } else { Output::none() };
        let task = self
            .rooted(root, &input, ("output", output.len()))
            .and_then(|(one, all)| moving(Shape::Exchange, one, all));
        self.submit(signature, task, input, output)
    }

    pub fn scatter(&mut self, input: Input, output: Output, root: usize) -> Result<()> {
        let signature =
            Signature::new(Collective::Scatter).data(output.dtype, output.bytes).root(root);
        let input = if root == self.me.0 { input } else { Input::NONE };
        let task = self
            .rooted(root, &output.as_input(), ("input", input.len()))
            .and_then(|(one, all)| moving(Shape::Exchange, all, one));
        self.submit(signature, task, input, output)
    }

    fn submit(
        &mut self,
        signature: Signature,
        task: Checked,
        input: Input,
        output: Output,
    ) -> Result<()> {
        match task {
            Ok(task) => self.perform(signature, &task, input, output),
            Err(reason) => self.refuse(signature, &reason),
        }
    }

    /// The format that the ranks must agree on, even where the buffer is too small to use it.
    #[inline]
    pub(super) fn wire(&self, dtype: DType, Reduction { op, wire }: Reduction) -> Wire {
        match (dtype, op) {
            (DType::F32, ReduceOp::Sum | ReduceOp::Avg) => wire.unwrap_or(self.fittings.wire),
            _ => Wire::Exact,
        }
    }

    #[inline]
    fn sign(
        &self,
        collective: Collective,
        dtype: DType,
        bytes: usize,
        reduction: Reduction,
    ) -> Signature {
        Signature::new(collective)
            .data(dtype, bytes)
            .op(reduction.op)
            .wire(self.wire(dtype, reduction))
    }

    pub(super) fn reducing<'a>(
        &self,
        shape: Shape,
        dtype: DType,
        [input, output]: [Shares<'a>; 2],
        reduction: Reduction,
    ) -> Checked<'a> {
        let op = reduction.op;
        let Some(reducer) = Reducer::new(dtype, op, self.layout.world_size()) else {
            let expected = if op == ReduceOp::Avg {
                "a floating-point type"
            } else {
                "an integer type or bool"
            };
            return Err(format!("{op:?} on {dtype}: expected {expected}"));
        };
        let is_large = input.total().max(output.total()) >= Wire::MIN_BYTES;
        let wire = if is_large { self.wire(dtype, reduction) } else { Wire::Exact };
        Ok(Task { shape, input, output, reducer, wire })
    }

    fn root(&self, root: usize) -> Result<Rank, String> {
        let last = self.layout.world_size() - 1;
        if root <= last {
            Ok(Rank(root))
        } else {
            Err(format!("root {root}: expected a rank from 0 to {last}"))
        }
    }

    /// The shares of every rank's buffer, and of the root's, which holds one like it for each rank.
    fn rooted(
        &self,
        root: usize,
        one: &Input,
        (name, len): (&str, usize),
    ) -> Result<(Shares<'static>, Shares<'static>), String> {
        let (root, ranks) = (self.root(root)?, self.layout.world_size());
        let own = Shares::Only(root, one.bytes);
        if root != self.me {
            return Ok((own, Shares::NONE));
        }
        expect_len(name, len, one.len() * ranks)?;
        Ok((own, Shares::Equal { each: one.bytes, ranks }))
    }

    fn equal(&self, name: &str, buffer: &Input) -> Result<Shares<'static>, String> {
        let (len, ranks) = (buffer.len(), self.layout.world_size());
        match len % ranks {
            0 => Ok(Shares::Equal { each: buffer.bytes / ranks, ranks }),
            _ => Err(format!(
                "{len} elements in its {name}: expected a multiple of the {ranks} ranks"
            )),
        }
    }

    fn bounded<'a>(
        &self,
        name: &str,
        buffer: &Input,
        counts: &[usize],
        bounds: &'a mut Vec<usize>,
    ) -> Result<Shares<'a>, String> {
        let (given, ranks) = (counts.len(), self.layout.world_size());
        if given != ranks {
            return Err(format!(
                "{given} counts for its {name}: expected one for each of the {ranks} ranks"
            ));
        }
        let sum = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
        expect_len(name, buffer.len(), sum).map_err(|reason| reason + ", the sum of its counts")?;
        bounds.clear();
        bounds.push(0);
        counts
            .iter()
            .for_each(|count| bounds.push(bounds[bounds.len() - 1] + count * buffer.dtype.size()));
        Ok(Shares::Bounded(bounds))
    }
}
