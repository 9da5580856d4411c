//! What each collective is given, and what it must make of that.

use clap::ValueEnum;
use tierce::{BufferMut, HeterParallelContext, ReduceOp::Sum, Result};

/// The inputs repeat after this many elements. It is prime, so a misplaced chunk shows.
const PERIOD: usize = 251;
const LARGEST: f32 = (PERIOD / 2) as f32;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    #[default]
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

/// One rank's part in one collective, whose root is rank 0.
pub struct Workload {
    collective: Collective,
    rank: usize,
    ranks: usize,
    /// The elements in the larger buffer.
    pub count: usize,
    sums: Vec<f32>,
    /// How far a sum may be off, which a lossy wire format makes more than 0.
    slack: f32,
}

fn input(rank: usize, position: usize) -> f32 {
    ((position + rank * rank) % PERIOD) as f32 - LARGEST
}

impl Workload {
    pub fn new(collective: Collective, ctx: &HeterParallelContext, bytes: usize) -> Self {
        use Collective::*;
        let ranks = ctx.world_size();
        let count = bytes / size_of::<f32>();
        let is_dealt = !matches!(collective, AllReduce | Broadcast | Reduce);
        let count = if is_dealt { (count / ranks).max(1) * ranks } else { count };
        let sums = (0..PERIOD).map(|i| (0..ranks).map(|rank| input(rank, i)).sum()).collect();
        let is_exact = |name| {
            let wire = std::env::var(name).unwrap_or_default();
            matches!(&*wire.trim().to_lowercase(), "" | "exact")
        };
        let is_lossy = !(is_exact("TIERCE_WIRE") && is_exact("TIERCE_SITE_WIRE"))
            && matches!(collective, AllReduce | Reduce | ReduceScatter);
        let slack =
            if is_lossy { LARGEST * (ranks * ctx.node_count()) as f32 / 250.0 } else { 0.0 };
        Self { collective, rank: ctx.rank(), ranks, count, sums, slack }
    }

    /// The lengths of the input and the output. A call in place has only an output.
    pub fn lens(&self) -> (usize, usize) {
        let all = self.count;
        let each = self.count / self.ranks;
        match self.collective {
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce => (0, all),
            Collective::AllGather | Collective::Gather => (each, all),
            Collective::ReduceScatter | Collective::Scatter => (all, each),
            Collective::AllToAll => (all, all),
        }
    }

    /// What both buffers hold before a call.
    pub fn fill(&self, values: &mut [f32]) {
        let period: [f32; PERIOD] = std::array::from_fn(|i| input(self.rank, i));
        values.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    #[inline]
    pub fn call<B: BufferMut<f32>>(
        &self,
        ctx: &HeterParallelContext,
        input: &B,
        output: &mut B,
    ) -> Result<()> {
        match self.collective {
            Collective::AllReduce => ctx.all_reduce(output, Sum),
            Collective::Broadcast => ctx.broadcast(output, 0),
            Collective::Reduce => ctx.reduce(output, Sum, 0),
            Collective::AllGather => ctx.all_gather(input, output),
            Collective::ReduceScatter => ctx.reduce_scatter(input, output, Sum),
            Collective::AllToAll => ctx.all_to_all(input, output),
            Collective::Gather => ctx.gather(input, output, 0),
            Collective::Scatter => ctx.scatter(input, output, 0),
        }
    }

    pub fn count_wrong(&self, output: &[f32]) -> u64 {
        let me = self.rank;
        let each = self.count / self.ranks;
        let expected = |i: usize| match self.collective {
            Collective::Reduce | Collective::Gather if me != 0 => input(me, i),
            Collective::AllReduce | Collective::Reduce => self.sums[i % PERIOD],
            Collective::Broadcast => input(0, i),
            Collective::AllGather | Collective::Gather => input(i / each, i % each),
            Collective::ReduceScatter => self.sums[(me * each + i) % PERIOD],
            Collective::AllToAll => input(i / each, me * each + i % each),
            Collective::Scatter => input(0, me * each + i),
        };
        let right =
            output.iter().enumerate().filter(|&(i, x)| (x - expected(i)).abs() <= self.slack);
        (output.len() - right.count()) as u64
    }

    /// From algorithm to bus bandwidth, as in nccl-tests: what each rank of a flat ring would send.
    pub fn bus_factor(&self) -> f64 {
        let others = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * others,
            Collective::Broadcast | Collective::Reduce => 1.0,
            _ => others,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_elements_are_counted() {
        let workload =
            Workload::new(Collective::AllReduce, &HeterParallelContext::from_env().unwrap(), 4000);
        let mut output = [0.0; 1000];
        workload.fill(&mut output);
        (output[3], output[700]) = (f32::NAN, 1e6);
        assert_eq!(workload.count_wrong(&output), 2);
    }
}
