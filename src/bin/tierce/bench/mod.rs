//! One rank of `tierce bench`: its flags, and what it prints.

mod measure;
mod workload;

use crate::bytes;
use clap::{Args, ValueEnum};
use measure::{Host, Row, measure};
use std::{
    error::Error,
    ffi::OsString,
    io::{self, Write},
};
use tierce::{HeterParallelContext, Stream};
use workload::{Collective, Workload};

#[derive(Args)]
pub struct Sweep {
    /// The collective to time
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    collective: Collective,
    /// The first size, which is that of the larger buffer
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = bytes::parse)]
    min_bytes: usize,
    /// The last size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "64M", value_parser = bytes::parse)]
    max_bytes: usize,
    /// The ratio of each size to the one before
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..))]
    factor: u32,
    /// Timed turns at each size; the median counts
    #[arg(short, long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iters: u32,
    /// Keep the buffers on each rank's GPU
    #[arg(long)]
    device: bool,
    /// Print one JSON object for each size, a line each
    #[arg(long)]
    json: bool,
}

impl Sweep {
    pub fn check(&self) -> Result<(), String> {
        let Self { min_bytes, max_bytes, .. } = self;
        if min_bytes > max_bytes {
            return Err(format!(
                "--min-bytes is {min_bytes}: expected at most --max-bytes, which is {max_bytes}"
            ));
        }
        Ok(())
    }

    fn name(&self) -> String {
        self.collective.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// The command line that makes a rank run this sweep.
    pub fn arguments(&self) -> Vec<OsString> {
        let Self { min_bytes, max_bytes, factor, iters, device, json, .. } = self;
        let name = self.name();
        let line = format!("bench -c {name} -b {min_bytes} -e {max_bytes} -f {factor} -i {iters}");
        let switches = [device.then_some("--device"), json.then_some("--json")];
        line.split(' ').chain(switches.into_iter().flatten()).map(OsString::from).collect()
    }

    pub fn run(&self) -> Result<(), Box<dyn Error>> {
        let ctx = HeterParallelContext::from_env()?;
        let stream = self.device.then(|| Stream::new(&ctx.device()?)).transpose()?;
        let print = |text: String| match ctx.rank() {
            0 => writeln!(io::stdout(), "{text}"),
            _ => Ok(()),
        };
        if !self.json {
            print(self.heading(&ctx))?;
        }
        let next = |&bytes: &usize| {
            (bytes < self.max_bytes)
                .then(|| bytes.saturating_mul(self.factor as usize).min(self.max_bytes))
        };
        let sizes = std::iter::successors(Some(self.min_bytes), next);
        let mut workloads: Vec<_> =
            sizes.map(|bytes| Workload::new(self.collective, &ctx, bytes)).collect();
        workloads.dedup_by_key(|workload| workload.count);
        let mut all_wrong = 0;
        for workload in workloads {
            let row = match &stream {
                Some(stream) => measure(&ctx, stream, &workload, self.iters as usize)?,
                None => measure(&ctx, &Host, &workload, self.iters as usize)?,
            };
            let Row { bytes, count, time_us, algbw_gbps, busbw_gbps, wrong } = row;
            print(if self.json {
                serde_json::to_string(&row)?
            } else {
                format!(
                    "{bytes:>12}{count:>12}{time_us:>12.2}{algbw_gbps:>9.2}{busbw_gbps:>9.2}{wrong:>8}"
                )
            })?;
            all_wrong += wrong;
        }
        if all_wrong == 0 { Ok(()) } else { Err(format!("{all_wrong} elements were wrong").into()) }
    }

    fn heading(&self, ctx: &HeterParallelContext) -> String {
        let memory = if self.device { "GPUs" } else { "the host" };
        let name = self.name();
        let ranks = ctx.world_size();
        let nodes = ctx.node_count();
        format!(
            "# {name}, f32 on {memory}; ranks: {ranks}, nodes: {nodes}\n\
             #       size       count        time    algbw    busbw   wrong\n\
             #        (B)  (elements)        (us)   (GB/s)   (GB/s)"
        )
    }
}
