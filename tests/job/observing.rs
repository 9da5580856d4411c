//! Counters and the timeline.

use crate::{harness::Job, reference::check_sum};
use std::time::Duration;
use tierce::ReduceOp::Sum;

#[test]
fn counters_give_the_bytes_on_each_link_and_name_a_straggler() {
    let job = Job::of(|ctx| {
        let me = ctx.rank();
        let late = Duration::from_millis(600);
        ctx.all_reduce(&mut vec![0u8; 1 << 20], Sum)?;
        ctx.send_recv(&[0u8; 100], me ^ 2, &mut [0; 100], me ^ 2)?;
        let before = ctx.counters();
        assert_eq!(
            (before[me ^ 1].sent, before[me ^ 2].received, before[me ^ 3].sent),
            (1 << 20, (1 << 19) + 100, 0)
        );
        (me == 3).then(|| std::thread::sleep(late));
        ctx.barrier()?;
        assert!(me != 2 || ctx.counters()[3].waited - before[3].waited > late / 4);
        Ok(())
    });
    job.succeeds();
}

#[test]
fn the_timeline_is_one_json_file_with_every_ranks_calls_and_stages() {
    let job = Job::of(|ctx| {
        ctx.span("a \"b\"\n", "\\", || check_sum(&ctx))?;
        ctx.send_recv(&[0], ctx.rank() ^ 1, &mut [0], ctx.rank() ^ 1)?;
        if ctx.rank() == 1 { std::process::exit(0) } else { Ok(()) }
    });
    let folder = tempfile::tempdir().unwrap();
    job.with("TIERCE_TRACE", folder.path().join("new").display()).succeeds();
    let files: Vec<_> =
        folder.path().join("new").read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(&files[0]).unwrap()).unwrap();
    assert!(files.len() == 1 && events[0]["args"]["version"] == 1);
    for (name, each) in [
        ("all_reduce", 2),
        ("node stage", 1),
        ("ring out", 1),
        ("ring in", 1),
        ("recv", 1),
        ("a \"b\"\n", 1),
    ] {
        let count = |rank| {
            events
                .iter()
                .filter(|e| e["name"] == name && e["ph"] == "X" && e["pid"] == rank)
                .count()
        };
        assert_eq!([0, 1, 2, 3].map(count), [each; 4], "{name}");
    }
    job.on(&[1]).with("TIERCE_TRACE", files[0].display()).fails_with(&["TIERCE_TRACE is"]);
}

#[test]
fn the_debug_log_tells_what_was_decided_and_why() {
    let job = Job::of(|ctx| (0..3).try_for_each(|_| check_sum(&ctx)));
    let log = job.with("TIERCE_LOG", "debug").succeeds().remove(0);
    for expected in [
        "all_reduce on 3 × i32 with Sum takes one exchange between nodes, since that should take",
        "all_reduce on 100003 × i32 with Sum takes a ring between nodes, since that should take",
        "takes chunks of up to 65536 bytes",
        "the nodes are at sites 0 and 0, since no round trip",
        "linked to rank 2 (127.0.0.2:",
        "linked to this node through rank 0's memory",
    ] {
        assert_eq!(log.matches(expected).count(), 1, "{expected}: {log}");
    }
}
