//! Averages a list of tensors as one: each round gathers a bucketful, reduces it and scatters it.

use super::{call::Call, workspace::room};
use crate::{
    element::{DType, scale},
    op::{BufferList, Fault, Shares, Task},
    topology::ROUND_BYTES,
    transport::Channel,
};
use std::ops::Range;

/// How the tensors of one call are cut into buckets.
pub(super) struct Buckets<'a> {
    /// It covers all the tensors, widened.
    pub task: Task<'a>,
    pub dtype: DType,
    pub world_size: usize,
}

/// The part of one tensor that lies in a bucket, in bytes.
struct Part {
    in_tensor: Range<usize>,
    in_bucket: Range<usize>,
}

impl<'a> Buckets<'a> {
    /// What values are divided by on their way in. Scaling by a power of two loses nothing, and
    /// keeps a sum of `bf16` within `f32`.
    pub fn divisor(&self) -> f32 {
        if self.dtype.is_half() { self.world_size.next_power_of_two() as f32 } else { 1.0 }
    }

    /// Each bucket's task, and the elements that it holds of all the tensors laid end to end.
    pub fn each(&self) -> impl Iterator<Item = (Task<'a>, Range<usize>)> + use<'a> {
        let task = self.task;
        let size = self.dtype.widened().size();
        let total = self.task.output.total();
        (0..total.max(1)).step_by(ROUND_BYTES).map(move |start| {
            let bytes = ROUND_BYTES.min(total - start);
            (Task { output: Shares::Whole(bytes), ..task }, start / size..(start + bytes) / size)
        })
    }

    /// The part of a tensor of `len` elements that is in `bucket`. `passed` counts the elements of
    /// the tensors before it, and this adds its own.
    fn part(&self, len: usize, passed: &mut usize, bucket: &Range<usize>) -> Option<Part> {
        let start = std::mem::replace(passed, *passed + len);
        let from = start.max(bucket.start);
        let to = bucket.end.min(start + len);
        let bytes = |origin: usize, dtype: DType| {
            (from - origin) * dtype.size()..(to - origin) * dtype.size()
        };
        (from < to).then(|| Part {
            in_tensor: bytes(start, self.dtype),
            in_bucket: bytes(bucket.start, self.dtype.widened()),
        })
    }

    pub async fn average_on_host(
        &self,
        call: &mut Call<'_, impl Channel>,
        tensors: &mut dyn BufferList,
    ) -> Result<(), Fault> {
        // An allreduce needs no scratch memory, so that holds the bucket.
        let mut memory = std::mem::take(&mut call.steps.buffers.scratch);
        let Self { dtype, .. } = *self;
        let wide = dtype.widened();
        for (task, elements) in self.each() {
            let bucket = room(&mut memory, task.output.total());
            self.for_each_part(tensors, &elements, |tensor, part| {
                scale(
                    (wide, &mut bucket[part.in_bucket]),
                    (dtype, &tensor[part.in_tensor]),
                    self.divisor(),
                );
            });
            call.run(&task, &[], bucket).await?;
            self.for_each_part(tensors, &elements, |tensor, part| {
                let mean = &bucket[part.in_bucket];
                scale((dtype, &mut tensor[part.in_tensor]), (wide, mean), self.divisor().recip());
            });
        }
        call.steps.buffers.scratch = memory;
        Ok(())
    }

    fn for_each_part(
        &self,
        tensors: &mut dyn BufferList,
        bucket: &Range<usize>,
        mut visit: impl FnMut(&mut [u8], Part),
    ) {
        let mut passed = 0;
        for index in 0..tensors.count() {
            let tensor = tensors.output(index);
            if let Some(part) = self.part(tensor.len(), &mut passed, bucket) {
                visit(tensor.host.0, part);
            }
        }
    }
}
