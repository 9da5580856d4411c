//! The speed and the memory of parameter servers. Start it on every rank of a job, with one of
//! `dense SERVERS`, `straggler SERVERS` and `rows SERVERS`.

mod common;

use common::{median, peak_kib};
use std::{
    thread::sleep,
    time::{Duration, Instant},
};
use tierce::{
    Gradient, HeterParallelContext, Optimizer, Parameter, ReduceOp, Result, ServerSetup, Synchrony,
    Trainer,
};

const ADAM: Optimizer = Optimizer::Adam { betas: (0.9, 0.999), epsilon: 1e-8 };

struct Bench {
    ctx: HeterParallelContext,
    servers: usize,
}

impl Bench {
    /// Prints the line that `work` gives on the first trainer, and the first server's memory.
    fn run(
        &self,
        (parameter, synchrony): (Parameter, Synchrony),
        work: impl FnOnce(&Trainer, &HeterParallelContext) -> Result<String>,
    ) -> Result<()> {
        let mut setup = ServerSetup::new(self.servers, [parameter], ADAM);
        setup.synchrony = synchrony;
        let mut line = String::new();
        if let Some(trainer) = setup.train_or_serve(&self.ctx)? {
            line = work(&trainer, &self.ctx.group(&(0..trainer.count()).collect::<Vec<_>>())?)?;
            trainer.close()?;
        }
        let mut peak = [peak_kib() >> 10];
        self.ctx.broadcast(&mut peak, self.ctx.world_size() - self.servers)?;
        if self.ctx.rank() == 0 {
            println!("{synchrony:?}: {line}; a server's peak so far is {} MiB", peak[0]);
        }
        Ok(())
    }

    fn dense(&self, synchrony: Synchrony) -> Result<()> {
        let mut values = vec![0.5f32; 8 << 20];
        self.run((Parameter::dense("w", &[values.len()]), synchrony), |trainer, trainers| {
            let push = median(trainers, 5, || {
                trainer.push(0.1, &[Gradient::dense("w", &values)]).and(trainer.flush())
            })?;
            let pull = median(trainers, 5, || trainer.pull("w", &mut values))?;
            let megabytes =
                (size_of_val(&values[..]) * trainer.count() / self.servers) as f64 / 1e6;
            let [up, down] = [push, pull].map(|seconds| megabytes / seconds);
            Ok(format!("push {push:.3} s, pull {pull:.3} s: {up:.1} and {down:.1} MB/s a server"))
        })
    }

    fn straggler(&self, synchrony: Synchrony) -> Result<()> {
        let mut values = vec![0.5f32; 64 << 10];
        self.run((Parameter::dense("w", &[values.len()]), synchrony), |trainer, trainers| {
            let is_last = trainer.index() + 1 == trainer.count();
            let mut rates = [0.0; 2];
            for (rate, slowness) in rates.iter_mut().zip([1, 10]) {
                trainers.barrier()?;
                let start = Instant::now();
                let steps = if is_last { 100 / slowness } else { 100 };
                // In sync mode, all must make the same number of steps.
                let steps = if synchrony == Synchrony::Sync { 20 } else { steps };
                for _ in 0..steps {
                    trainer.pull("w", &mut values)?;
                    sleep(Duration::from_millis(20) * if is_last { slowness } else { 1 });
                    trainer.push(0.1, &[Gradient::dense("w", &values)])?;
                }
                trainer.flush()?;
                *rate =
                    if is_last { 0.0 } else { f64::from(steps) / start.elapsed().as_secs_f64() };
            }
            trainers.all_reduce(&mut rates, ReduceOp::Sum)?;
            let [even, slowed] = rates;
            let kept = 100.0 * rates[1] / rates[0];
            Ok(format!("the others make {even:.1} steps a second, then {slowed:.1}: {kept:.0}%"))
        })
    }

    fn rows(&self, table_rows: usize) -> Result<()> {
        let mut values = vec![0.5f32; 1000 * 16];
        self.run((Parameter::table("t", table_rows, 16), Synchrony::Sync), |trainer, trainers| {
            let step = median(trainers, 301, || {
                let rows: Vec<_> = (0..1000).map(|_| fastrand::usize(..table_rows)).collect();
                trainer.pull_rows("t", &rows, &mut values)?;
                trainer.push(0.1, &[Gradient::rows("t", &rows, &values)])
            })?;
            Ok(format!("a step on 1,000 of {table_rows} rows takes {:.2} ms", step * 1e3))
        })
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let servers = arguments.get(1).and_then(|count| count.parse().ok()).unwrap_or(1);
    let bench = Bench { ctx: HeterParallelContext::from_env()?, servers };
    let modes = [Synchrony::Sync, Synchrony::Async];
    match arguments.first().map(String::as_str) {
        Some("dense") => modes.into_iter().try_for_each(|mode| bench.dense(mode)),
        Some("straggler") => modes.into_iter().try_for_each(|mode| bench.straggler(mode)),
        Some("rows") => [100_000, 10_000_000].into_iter().try_for_each(|rows| bench.rows(rows)),
        _ => {
            eprintln!("usage: servers dense|straggler|rows SERVERS");
            Ok(())
        }
    }
}
