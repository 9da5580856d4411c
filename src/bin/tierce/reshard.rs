//! `tierce reshard`.

use crate::bytes;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use signal_hook::consts::{
    SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
};
use std::{
    error::Error,
    io::{self, ErrorKind, Write},
    ops::ControlFlow,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};
use tierce::{CheckpointFormat, ReshardOptions, Resharding};

/// It is also shown when an argument is missing, so it names `--split`.
const USAGE: &str =
    "tierce reshard <SOURCE> <TARGET> --ranks <N> [--split <PATTERN=AXIS>]... [OPTIONS]";
const EXAMPLES: &str = "Examples:
  tierce reshard distilgpt2 for-4 --ranks 4 --split '*.wte.weight=0' --split '*.mlp.c_fc.*=-1'
  tierce reshard for-4 for-3 --ranks 3
  tierce reshard for-3 joined --ranks 1";

#[derive(clap::Args)]
#[command(override_usage = USAGE, after_help = EXAMPLES)]
pub struct Flags {
    /// A Hugging Face model's folder or .safetensors file, a folder of rank-NNNNN.safetensors, or a
    /// folder of Paddle's with meta.json
    source: PathBuf,
    /// A new or empty folder
    target: PathBuf,
    /// How many ranks the target is for; 1 joins the shards
    #[arg(long, value_name = "N")]
    ranks: usize,
    /// Split the tensors of a Hugging Face model that match PATTERN along AXIS; may be repeated
    ///
    /// In a pattern, * stands for any text, as in '*.mlp.up_proj.weight=0'. An axis of -1 is the
    /// last. Every rank gets the other tensors whole.
    #[arg(long, value_name = "PATTERN=AXIS", value_parser = parse_split)]
    split: Vec<(String, i64)>,
    /// What the target holds [default: shards, or hugging-face when the shards of such a model are
    /// joined]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// The most that one file of a Hugging Face target holds [default: 5G]
    #[arg(long, value_name = "SIZE", value_parser = bytes::parse)]
    max_file_size: Option<usize>,
    /// Check the source, print what it holds and what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A file rank-NNNNN.safetensors for each rank
    Shards,
    /// Whole tensors, in a folder that from_pretrained loads; needs --ranks 1
    #[value(aliases = ["huggingface", "hf"])]
    HuggingFace,
}

fn parse_split(text: &str) -> Result<(String, i64), &'static str> {
    let expected =
        "expected a pattern, \"=\" and the number of an axis, such as '*.mlp.up_proj.weight=0'";
    let (pattern, axis) = text.rsplit_once('=').ok_or(expected)?;
    Ok((pattern.trim().into(), axis.trim().parse().map_err(|_| expected)?))
}

/// Catches the signals that would end the process and leave the part that it has written. Returns a
/// flag that any of them sets.
fn catch_signals() -> io::Result<Arc<AtomicBool>> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    // One that is ignored, as a hangup is under `nohup`, stays so. The two that ask for a stop are
    // always caught, because a script's background jobs start with SIGINT ignored.
    let others = [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
    let others = others.into_iter().filter(|signal| ignored & (1 << (signal - 1)) == 0);
    let is_stopped = Arc::new(AtomicBool::new(false));
    for signal in others.chain([SIGINT, SIGTERM]) {
        signal_hook::flag::register(signal, is_stopped.clone())?;
    }
    Ok(is_stopped)
}

impl Flags {
    pub fn run(self) -> Result<(), Box<dyn Error>> {
        let Self { source, target, ranks, split, format, max_file_size, dry_run } = self;
        // Standard output may be a file that passes `ulimit -f`. With this caught, the write fails.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let mut options = ReshardOptions::default();
        options.splits = split;
        options.format = format.map(|format| match format {
            Format::Shards => CheckpointFormat::Shards,
            Format::HuggingFace => CheckpointFormat::HuggingFace,
        });
        options.max_file_size = max_file_size.map(|bytes| bytes as u64);
        let plan = Resharding::with_options(source, &target, ranks, &options)?;
        if dry_run {
            return match write!(io::stdout(), "{plan}") {
                Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(cause.into()),
                _ => Ok(()),
            };
        }
        let is_stopped = catch_signals()?;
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
        // The target is whole, whether or not anyone reads these lines.
        for (path, reason) in plan.left_out() {
            let _ = writeln!(io::stdout(), "left out {path:?}: {reason}");
        }
        let _ = writeln!(io::stdout(), "wrote {} to {target:?}", HumanBytes(plan.bytes()));
        Ok(())
    }
}
