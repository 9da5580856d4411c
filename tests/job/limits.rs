//! Ranks that meet the limits of `ulimit`.

use crate::{
    harness::{Job, Process, given},
    reference::check_sum,
    starting::{assert_places, sum_and_tell},
};
use std::fs::File;
use tierce::{HeterParallelContext, ReduceOp};

/// In the rank that has `SPARE`, this takes all descriptors but so many.
fn use_up_descriptors() -> Vec<File> {
    let Ok(spare) = given("SPARE").parse::<usize>() else { return Vec::new() };
    let mut held: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    held.truncate(held.len() - spare);
    held
}

fn says_out_of_files(text: &str) -> bool {
    text.to_lowercase().contains("too many open files")
}

#[test]
fn a_rank_that_is_short_of_descriptors_while_joining_says_so_itself() {
    let job = Job::of_process(|| {
        let _held = use_up_descriptors();
        let ctx = HeterParallelContext::from_env()?;
        check_sum(&ctx).and_then(|()| ctx.barrier())
    });
    let job = job.after_shell("ulimit -n 128");
    for victim in [0, 2, 3] {
        let mut successes = 0;
        for spare in 0..32 {
            let mut others = job.again().with_on(victim, "SPARE", spare).start();
            let (status, text) = others.remove(victim).end();
            successes += usize::from(status.success());
            assert!(status.success() || says_out_of_files(&text), "{victim} with {spare}: {text}");
            // With fewer it cannot tell anyone. Nor can it tell those that start over two seconds later.
            if spare >= 10 && victim > 0 {
                let (other, text) = others.remove(0).end();
                let is_blamed = text.contains(&format!("[{victim}]: "));
                assert!(other.success() || is_blamed, "{victim} with {spare}: {text}");
            }
        }
        assert!(successes > 0);
    }
}

#[test]
fn a_rank_that_is_short_of_descriptors_in_a_group_is_named_by_all() {
    let job = Job::of(|ctx| {
        ctx.barrier()?;
        let _held = use_up_descriptors();
        ctx.barrier()?;
        // The world's calls have linked each rank to only a few others.
        let group = ctx.group(&(0..24).map(|rank| rank * 7 % 24).collect::<Vec<_>>())?;
        group.all_to_all(&vec![0u8; 24 << 16], &mut vec![0; 24 << 16])?;
        group.all_reduce(&mut [1], ReduceOp::Sum)
    });
    for victim in [1, 23] {
        let job = job.on(&[1; 24]).after_shell("ulimit -n 128").with_on(victim, "SPARE", 0);
        for (_, text) in job.start().into_iter().map(Process::end) {
            let address = format!("(127.0.0.{}:", victim + 1);
            assert!(says_out_of_files(&text) && text.contains(&address), "{text}");
        }
    }
}

#[test]
fn ranks_that_may_not_share_memory_use_tcp() {
    // Shared memory counts as a file. This limit leaves no room for any, and the next too little for eight.
    let job = Job::of(sum_and_tell);
    let printed = job.after_shell("[ $RANK != 1 ] || ulimit -f 1").succeeds();
    assert!(printed[0].contains("cannot share memory"), "{}", printed[0]);
    assert_places(printed, &[0, 1, 0, 1], 2);
    let printed = job.on(&[8]).after_shell("ulimit -f 10000").succeeds();
    assert!(printed[0].contains("`ulimit -f`"), "{}", printed[0]);
}

#[test]
fn a_timeline_that_outgrows_the_limit_does_not_kill_its_rank() {
    let job = Job::of(|ctx| (0..2000).try_for_each(|_| ctx.barrier()));
    let folder = tempfile::tempdir().unwrap();
    let job = job.with("TIERCE_TRACE", folder.path().display()).after_shell("ulimit -f 16");
    assert!(job.succeeds().concat().contains("the file size limit (`ulimit -f`)"));
}

#[test]
#[cfg(feature = "cli")]
fn a_log_that_outgrows_the_limit_ends_the_launcher_in_words() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["--output-dir logs -- yes", "-- yes > output"] {
        let line = format!("ulimit -f 16; exec {} run -n 1 {flags}", env!("CARGO_BIN_EXE_tierce"));
        let mut shell = crate::harness::clean_command("sh");
        let launcher = Process::start(shell.args(["-c", &line]).current_dir(folder.path()));
        crate::harness::all_fail_with(
            [launcher],
            &["cannot write the ranks' output: File too large"],
        );
    }
}
