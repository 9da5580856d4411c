//! Learns which baskets of items lead to a purchase, with a table of two million embeddings on
//! parameter servers. A step touches only the rows of its batch.
//!
//! Usage: `embedding [CHECKPOINT]`, on a job whose last two ranks are servers. With a file, it saves
//! there every 500 steps, and resumes from it if it exists.

use std::path::PathBuf;
use tierce::{
    Fill, Gradient, HeterParallelContext, Optimizer, Parameter, Result, ServerSetup, Synchrony,
};

const ITEMS: usize = 2_000_000;
const WIDTH: usize = 16;
const BASKET: usize = 4;
const BATCH: usize = 256;
const STEPS: u64 = 2000;

/// Made-up data: a few items are common and most are rare, and each has a hidden appeal.
fn basket(random: &mut fastrand::Rng) -> ([usize; BASKET], bool) {
    let items = [(); BASKET].map(|()| (ITEMS as f64).powf(random.f64().powi(2)) as usize - 1);
    let appeal = |&item: &usize| fastrand::Rng::with_seed(item as u64).f32() - 0.5;
    (items, items.iter().map(appeal).sum::<f32>() > 0.0)
}

fn main() -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let checkpoint = std::env::args_os().nth(1).map(PathBuf::from);
    let parameters = [
        Parameter::table("items", ITEMS, WIDTH).filled(Fill::Uniform {
            low: -0.01,
            high: 0.01,
            seed: 1,
        }),
        Parameter::dense("head", &[WIDTH]).filled(Fill::Constant(0.25)),
    ];
    let servers = ctx.server_count().unwrap_or(2);
    let mut setup = ServerSetup::new(servers, parameters, Optimizer::Adagrad { epsilon: 1e-6 });
    setup.synchrony = Synchrony::Async;
    // The file is on the first server's machine, so that rank says whether it is there.
    let mut exists = [checkpoint.as_ref().is_some_and(|path| path.exists())];
    ctx.broadcast(&mut exists, ctx.world_size().saturating_sub(servers))?;
    setup.resume = checkpoint.clone().filter(|_| exists[0]);
    let Some(trainer) = setup.train_or_serve(&ctx)? else { return Ok(()) };

    let mut head = [0.0; WIDTH];
    let mut rows = vec![0.0; BATCH * BASKET * WIDTH];
    let mut right = 0;
    for step in trainer.first_step() + 1..=STEPS {
        let mut random = fastrand::Rng::with_seed(step << 16 | trainer.index() as u64);
        let (baskets, labels): (Vec<_>, Vec<_>) = (0..BATCH).map(|_| basket(&mut random)).unzip();
        let items = baskets.as_flattened();
        trainer.pull("head", &mut head)?;
        trainer.pull_rows("items", items, &mut rows)?;

        // Logistic regression on the sum of a basket's rows. Each row makes way for its gradient.
        let mut head_gradient = [0.0; WIDTH];
        for (rows, bought) in rows.chunks_mut(BASKET * WIDTH).zip(labels) {
            let score: f32 = rows.iter().zip(head.iter().cycle()).map(|(x, w)| x * w).sum();
            let error = (1.0 / (1.0 + (-score).exp()) - f32::from(bought)) / BATCH as f32;
            right += usize::from((score > 0.0) == bought);
            for (place, value) in rows.iter_mut().enumerate() {
                head_gradient[place % WIDTH] += error * *value;
                *value = error * head[place % WIDTH];
            }
        }
        let gradients =
            [Gradient::rows("items", items, &rows), Gradient::dense("head", &head_gradient)];
        trainer.push(0.03, &gradients)?;

        if trainer.index() == 0 && step.is_multiple_of(500) {
            let accuracy = 100.0 * std::mem::take(&mut right) as f32 / (500 * BATCH) as f32;
            println!("step {step}/{STEPS}: accuracy {accuracy:.1}% on new baskets");
            checkpoint.iter().try_for_each(|path| trainer.save(path, step))?;
        }
    }
    trainer.close()
}
