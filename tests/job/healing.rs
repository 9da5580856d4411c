//! Connections that are reset, and links and cards that fall silent for a while.

use crate::{
    harness::{Job, clean_command, eventually, given},
    networks::on_cluster,
    reference::{check_sum, input},
    relay::{self, Harm, Relay},
    table::{self, Host},
};
use std::time::Duration;
use tierce::{ErrorKind, HeterParallelContext, ReduceOp, Result};

/// Runs a line of the shell, in which the cluster's commands work.
pub fn shell(line: &str) -> String {
    let output = clean_command("bash").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Every collective and every kind of message, on buffers of about this many elements.
pub fn check_every_call(ctx: &HeterParallelContext, len: usize) -> Result<()> {
    let me = ctx.rank();
    let ranks = ctx.world_size();
    let previous = (me + ranks - 1) % ranks;
    let sum = ctx.start_all_reduce(vec![me as u64; len], ReduceOp::Sum);
    let message =
        ctx.start_send_recv(input::<i64>(me, len), (me + 1) % ranks, vec![0; len], previous);
    table::check::<i32>(ctx, &Host, len, &[ReduceOp::Sum])?;
    assert!(sum.wait()? == vec![(0..ranks as u64).sum::<u64>(); len]);
    assert!(message.wait()?.1 == input::<i64>(previous, len));
    let mut received = vec![0; len];
    ctx.send_recv(&input::<i16>(me, len), (me + 1) % ranks, &mut received, previous)?;
    assert!(received == input::<i16>(previous, len));
    Ok(())
}

/// The heals that all ranks have counted.
pub fn heals(ctx: &HeterParallelContext) -> Result<u64> {
    let mut heals = [ctx.counters().iter().map(|counters| counters.healed).sum()];
    ctx.all_reduce(&mut heals, ReduceOp::Sum)?;
    Ok(heals[0])
}

/// Works in the job and in a group of it, until their links have healed so often.
pub fn work_until_healed(ctx: &HeterParallelContext, times: u64) -> Result<()> {
    let group = ctx.group(&Vec::from_iter((0..ctx.world_size()).rev()))?;
    while heals(ctx)? < times {
        for len in [1, 3000, 100_000] {
            check_every_call(ctx, len)?;
            check_every_call(&group, len)?;
        }
    }
    Ok(())
}

/// It resets every connection of one node after another, twice a second.
const RESETTER: &str = "while sleep 0.5; do vreset node$((turn++ % 3)) >/dev/null; done &";

#[test]
fn every_call_is_right_while_connections_are_reset_twice_a_second() {
    let job = Job::of(|ctx| work_until_healed(&ctx, 100));
    for (options, settings) in [
        ("-n 3", ""),
        ("-n 3 -i 2 -d 1", "export TIERCE_IFACE=eth0,eth1 TIERCE_ENCRYPT=1 TIERCE_TOKEN=secret"),
    ] {
        let before = format!("{settings}\n{RESETTER}");
        let Some(text) = on_cluster(&job, options, &[0, 0, 1, 2, 2], [&before, ""]) else { return };
        assert!(text.contains("was reset, and has healed"), "{text}");
    }
}

#[test]
fn connections_may_end_at_any_byte_from_the_first_to_the_last() {
    let job = Job::of_process(|| work_until_healed(&relay::join()?, 300));
    Relay::new(&job, 3, &[Harm::Cut]).job.succeeds();
}

#[test]
fn a_rank_that_answers_every_call_late_is_still_reached() {
    // A caller's first try lasts three seconds.
    const LATE: Harm = Harm::Queue(Duration::from_secs(4));
    let job = Job::of_process(|| check_sum(&relay::join()?));
    Relay::new(&job, 2, &[LATE]).job.succeeds();
}

#[test]
fn one_reset_is_one_warning_at_each_end() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        if ctx.rank() == 1 {
            shell("vreset node1");
        }
        check_sum(&ctx)?;
        assert_eq!(ctx.counters()[1 - ctx.rank()].healed, 1);
        assert_eq!(heals(&ctx.group(&[0, 1])?)?, 0);
        Ok(())
    });
    let Some(text) = on_cluster(&job, "-n 2", &[0, 1], ["", ""]) else { return };
    assert_eq!(text.matches("WARN").count(), 2, "{text}");
    assert!(text.contains("link from rank 1 (10.77.0.2) to rank 0 (10.77.0.1:29500)"), "{text}");
}

#[test]
fn a_cut_shorter_than_the_peer_timeout_costs_no_rank() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        if ctx.rank() == 0 {
            let node = given("NODE");
            shell(&format!("(sleep 0.1; vcut {node}; sleep 5; vmend {node}) &>/dev/null &"));
        }
        work_until_healed(&ctx, 1)
    });
    for node in ["node0", "node2"] {
        let before = format!("export TIERCE_PEER_TIMEOUT=8 NODE={node}");
        on_cluster(&job, "-n 3", &[0, 1, 1, 2], [&before, ""]);
    }
}

#[test]
fn a_silent_card_is_dropped_and_is_used_again_when_it_comes_back() {
    let job = Job::of(|ctx| {
        let card = given("CARD");
        let switch = |master: &str| {
            if ctx.rank() == 0 {
                shell(&format!("nsenter -t 1 --net ip link set node1.{card} {master}"));
            }
        };
        let has_carried = |bytes: u64| {
            let sent = || shell(&format!("vsent node0 {card}")).trim().parse::<u64>().unwrap();
            let before = sent();
            check_every_call(&ctx, 300_000).unwrap();
            let mut has_carried = [sent() - before > bytes];
            ctx.broadcast(&mut has_carried, 0).unwrap();
            has_carried[0].then_some(())
        };
        eventually("the card to be used", || has_carried(1 << 20));
        switch("nomaster");
        work_until_healed(&ctx, 2)?;
        // This is long enough for the link to have tried the card again, and to have given up.
        std::thread::sleep(Duration::from_secs(6));
        check_every_call(&ctx, 300_000)?;
        switch(&format!("master switch{card}"));
        eventually("the card to be used again", || has_carried(1 << 20));
        assert_eq!(heals(&ctx)?, 2);
        Ok(())
    });
    for card in [0, 1] {
        let before = format!("export TIERCE_IFACE=eth0,eth1 CARD={card}");
        let Some(text) = on_cluster(&job, "-n 2 -i 2", &[0, 1], [&before, ""]) else { return };
        let warnings: Vec<_> = text.lines().filter(|line| line.contains("WARN")).collect();
        let link = format!("(10.77.{card}.1) to rank 1 (10.77.{card}.2:");
        assert!(warnings.len() == 2 && text.contains(&link), "{text}");
        assert!(warnings.iter().all(|line| line.contains("fell silent, and has healed through")));
    }
}

#[test]
fn a_rank_may_end_without_a_word_while_a_slow_link_holds_its_last_frames() {
    let job = Job::of(|ctx| {
        let mut data = input::<i32>(ctx.rank(), 2 << 20);
        ctx.broadcast(&mut data, 0)?;
        if ctx.rank() == 0 {
            clean_command("kill").args(["-9", &std::process::id().to_string()]).status().unwrap();
        }
        assert!(data == input::<i32>(0, 2 << 20));
        Ok(())
    });
    let job = job.after_shell("{ [ $RANK = 1 ] || { \"$@\"; exit 0; }; }");
    on_cluster(&job, "-n 2 -r 100mbit", &[0, 1], ["", ""]);
}

#[test]
fn a_rank_that_was_cut_off_never_goes_on_even_after_the_others_have_exited() {
    let job = Job::of(|ctx| {
        let victim: usize = given("VICTIM").parse().unwrap();
        check_sum(&ctx)?;
        if ctx.rank() == victim {
            shell(&format!("vcut node{victim}"));
            // It is stopped too, so it has counted no silence by the time that it can hear again.
            shell(&format!(
                "kill -STOP {0}; until [ -e /run/done ]; do sleep 0.1; done; sleep 2
                 vreset node{victim}; vmend node{victim}; kill -CONT {0}",
                std::process::id()
            ));
        }
        let error = std::iter::repeat_with(|| check_sum(&ctx)).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::RankLost);
        if ctx.rank() == victim {
            let error = ctx.shrink().unwrap_err();
            assert!(error.to_string().contains("shrink is refused"), "{error}");
        } else {
            check_sum(&ctx.shrink()?)?;
            shell("touch /run/done");
        }
        Ok(())
    });
    for victim in [0, 2] {
        let before = format!("export TIERCE_PEER_TIMEOUT=3 VICTIM={victim}");
        on_cluster(&job, "-n 3", &[0, 1, 2], [&before, ""]);
    }
}
