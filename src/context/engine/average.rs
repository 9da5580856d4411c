//! Averages a list of tensors as one: each round gathers a bucketful, reduces it and scatters it.

use super::Engine;
use crate::{
    collectives::{Collective, Shape, Shares, Signature, Task},
    context::BufferMut,
    cuda::Span,
    element::{Element, ReduceOp, scale},
    error::Result,
    topology::ROUND_BYTES,
};
use std::ops::Range;

/// A tensor's elements that lie in `window` of them all, and where those start in the window.
/// `passed` counts the elements of the tensors before it.
fn part(len: usize, passed: &mut usize, window: &Range<usize>) -> Option<(Range<usize>, usize)> {
    let start = std::mem::replace(passed, *passed + len);
    let (from, to) = (start.max(window.start), window.end.min(start + len));
    (from < to).then(|| (from - start..to - start, from - window.start))
}

fn times(elements: Range<usize>, size: usize) -> Range<usize> {
    elements.start * size..elements.end * size
}

impl Engine {
    pub fn average<T: Element>(&mut self, tensors: &mut [impl BufferMut<T>]) -> Result<()> {
        let (dtype, wide, mean) = (T::DTYPE, T::DTYPE.widened(), ReduceOp::Avg.into());
        let lens = || tensors.iter().map(|tensor| tensor.input().len());
        let total: usize = lens().sum();
        let mut signature = Signature::new(Collective::Average).data(dtype, total * dtype.size());
        signature = signature.lengths(lens()).wire(self.wire(wide, mean));
        let whole = [Shares::NONE, Shares::Whole(total * wide.size())];
        let task = match self.reducing(Shape::AllReduce, wide, whole, mean) {
            Ok(task) => task,
            Err(reason) => return self.refuse(signature, &reason),
        };
        let capacity = ROUND_BYTES / wide.size();
        let rounds = (0..total.max(1)).step_by(capacity).map(|start| {
            let window = start..total.min(start + capacity);
            (Task { output: Shares::Whole(window.len() * wide.size()), ..task }, window)
        });
        // Scaling by a power of two loses nothing, and keeps a sum of `bf16` within `f32`.
        let divisor =
            if dtype.is_half() { self.layout.world_size().next_power_of_two() as f32 } else { 1.0 };

        if tensors.first().is_some_and(|first| first.input().device.is_some()) {
            let regions = tensors.iter().filter_map(|tensor| tensor.input().device);
            return self.run_on_device(signature, regions.clone(), async |gpu, call| {
                for (task, window) in rounds {
                    let spans =
                        regions.clone().scan(0, |passed, region| {
                            let part = part(region.span.bytes / dtype.size(), passed, &window);
                            Some(part.map(|(elements, _)| {
                                region.span.slice(times(elements, dtype.size()))
                            }))
                        });
                    let bucket = gpu.concat(dtype, spans.clone().flatten(), divisor)?;
                    gpu.run(call, &task, Span::default(), bucket.slice(0..task.output.total()))
                        .await?;
                    gpu.split(dtype, spans.flatten(), divisor.recip())?;
                }
                Ok(())
            });
        }

        let mut bucket = std::mem::take(&mut self.bucket);
        bucket.resize(bucket.len().max(total.min(capacity) * wide.size()), 0);
        let outcome = self.run(signature, false, async |call| {
            for (task, window) in rounds {
                let bucket = &mut bucket[..task.output.total()];
                let mut for_each_part =
                    |bucket: &mut [u8], visit: &dyn Fn(&mut [u8], &mut [u8])| {
                        let mut passed = 0;
                        for tensor in tensors.iter_mut().map(|tensor| tensor.output()) {
                            if let Some((elements, start)) =
                                part(tensor.len(), &mut passed, &window)
                            {
                                let there = times(start..start + elements.len(), wide.size());
                                visit(
                                    &mut tensor.host.0[times(elements, dtype.size())],
                                    &mut bucket[there],
                                );
                            }
                        }
                    };
                for_each_part(bucket, &|tensor, there| {
                    scale((wide, there), (dtype, tensor), divisor)
                });
                call.run(&task, &[], bucket).await?;
                for_each_part(bucket, &|tensor, there| {
                    scale((dtype, tensor), (wide, there), divisor.recip())
                });
            }
            Ok(())
        });
        self.bucket = bucket;
        outcome
    }
}
