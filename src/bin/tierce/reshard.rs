//! `tierce reshard`.

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use std::{
    error::Error,
    io::{ErrorKind, Write},
    ops::ControlFlow,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};
use tierce::Resharding;

#[derive(clap::Args)]
pub struct Flags {
    /// The checkpoint's folder: Paddle's, with meta.json, or one of rank-NNNNN.safetensors
    source: PathBuf,
    /// A new or empty folder
    target: PathBuf,
    /// How many ranks the target is for; 1 joins the shards
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// Check the source, print what it holds and what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Flags {
    pub fn run(self) -> Result<(), Box<dyn Error>> {
        let Self { source, target, ranks, dry_run } = self;
        let plan = Resharding::new(source, &target, ranks)?;
        if dry_run {
            return match write!(std::io::stdout(), "{plan}") {
                Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause.into()),
                _ => Ok(()),
            };
        }
        // These would otherwise end the process, and leave the part that it has written.
        let is_stopped = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }
        // It shows only on a terminal.
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(plan.bytes()).with_style(style);
        let outcome = plan.run_with(|done| {
            bar.set_position(done);
            if is_stopped.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        bar.finish_and_clear();
        outcome?;
        // The target is whole, whether or not anyone reads this.
        let _ = writeln!(std::io::stdout(), "wrote {} to {target:?}", HumanBytes(plan.bytes()));
        Ok(())
    }
}
