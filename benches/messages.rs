//! What a small message costs, blocking and started, alone and beside 4,000 open receives. Start it
//! on two ranks.

#[expect(dead_code)]
mod common;

use common::median;
use tierce::{HeterParallelContext, Result};

const OTHERS: u64 = 4000;
const BATCH: usize = 1000;

fn report(ctx: &HeterParallelContext, company: &str) -> Result<()> {
    let peer = ctx.rank() ^ 1;
    let blocking = median(ctx, 51, || {
        (0..BATCH).try_for_each(|_| ctx.send_recv(&[1u8; 64], peer, &mut [0; 64], peer))
    })?;
    let started = median(ctx, 51, || {
        for _ in 0..BATCH {
            let receive = ctx.start_recv([0u8; 64], peer);
            ctx.start_send([1u8; 64], peer).wait()?;
            receive.wait()?;
        }
        Ok(())
    })?;
    if ctx.rank() == 0 {
        let [blocking, started] = [blocking, started].map(|seconds| seconds * 1e6 / BATCH as f64);
        println!(
            "{company}, an exchange takes {blocking:.2} µs, or {started:.2} µs if it is started"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let peer = ctx.rank() ^ 1;
    report(&ctx, "alone")?;
    let others: Vec<_> = (1..=OTHERS).map(|tag| ctx.start_recv_tagged([0u8], peer, tag)).collect();
    report(&ctx, "beside open receives")?;
    (1..=OTHERS).try_for_each(|tag| ctx.send_tagged(&[0u8], peer, tag))?;
    Ok(others.into_iter().try_for_each(|receive| receive.wait().map(drop))?)
}
