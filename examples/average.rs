//! Averages every rank's gradients.

use tierce::{HeterParallelContext, ReduceOp};

fn main() -> tierce::Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let mut gradients = vec![ctx.rank() as f32; 1_000_000];
    ctx.all_reduce(&mut gradients, ReduceOp::Avg)?;
    println!("the mean over {} ranks is {}", ctx.world_size(), gradients[0]);
    Ok(())
}
