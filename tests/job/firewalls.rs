//! Jobs behind firewalls and NAT, and on paths that drop large packets.

use crate::{
    harness::{Job, given, skip},
    healing::{check_every_call, heals, shell, work_until_healed},
    networks::on_cluster,
    recovery::{die, recover},
    reference::check_sum,
};
use std::time::Duration;
use tierce::{ErrorKind, HeterParallelContext, Result};

/// As [`on_cluster`], with nftables.
fn behind_rules(job: &Job, nodes: usize, ranks: &[usize], before: &str) -> Option<String> {
    if shell("PATH=$PATH:/usr/sbin:/sbin command -v nft || true").is_empty() {
        assert!(given("CI").is_empty(), "CI must have nftables");
        skip("it needs `nft`");
        return None;
    }
    on_cluster(job, &format!("-n {nodes}"), ranks, [before, ""])
}

/// Gives a node a chain of rules for the packets that come to it.
fn filter(node: usize, rules: &str) -> String {
    format!(
        "vsh node{node} nft -f - <<< 'table ip wall {{ chain input {{ type filter hook input priority 0; iif lo accept; {rules}; }}; }}'\n"
    )
}

/// Moves node `inner` to 192.168.0.2, behind node `router`, which then hosts no rank. Calls to the
/// router from outside meet the `forwarding` rule.
fn nat(inner: usize, router: usize, forwarding: &str) -> String {
    format!(
        "vsh node{inner} ip link delete eth0
         vsh node{router} \"ip link add inside up type veth peer name eth0 netns $(</run/vcluster/node{inner})
             ip address add 192.168.0.1/24 dev inside; echo 1 >/proc/sys/net/ipv4/ip_forward\"
         vsh node{inner} 'ip address add 192.168.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 192.168.0.1'
         vsh node{router} nft -f - <<< 'table ip nat {{
             chain out {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}
             chain in {{ type nat hook prerouting priority -100; {forwarding}
             }}
         }}'\n"
    )
}

const FORWARDING: &str = "iif eth0 dnat to 192.168.0.2";

/// The others listen to any rank, so they cannot know that they should call the last.
fn check_unannounced_messages(ctx: &HeterParallelContext) -> Result<()> {
    let last = ctx.world_size() - 1;
    if ctx.rank() == last {
        return (0..last).try_for_each(|to| ctx.send_tagged(&[to as u32], to, 7));
    }
    let mut value = [0u32];
    ctx.recv_tagged(&mut value, None, 7)?;
    assert_eq!(value, [ctx.rank() as u32]);
    Ok(())
}

#[test]
fn a_node_behind_nat_needs_no_setting_and_can_take_over_as_the_leader() {
    let job = Job::of(|ctx| {
        check_unannounced_messages(&ctx)?;
        check_every_call(&ctx, 100_000)?;
        ctx.barrier()?;
        (ctx.rank() == 0).then(die);
        assert_eq!(check_sum(&ctx).unwrap_err().ranks(), [0]);
        let survivors = ctx.shrink()?;
        for (rank, node) in [(0, "node1"), (2, "node2")] {
            if survivors.rank() == rank {
                shell(&format!("vreset {node}"));
            }
            work_until_healed(&survivors, heals(&survivors)? + 1)?;
            survivors.barrier()?;
        }
        Ok(())
    });
    let job = job.after_shell("{ [ $RANK != 0 ] || { \"$@\"; exit 0; }; }");
    behind_rules(&job, 5, &[0, 1, 1, 2, 3], &nat(1, 4, ""));
}

/// A socket that is closed with a heartbeat unread ends with a reset. From behind NAT, that cannot be
/// told from a link that will heal, so the loss would show only at the peer timeout.
#[allow(unsafe_code)]
fn die_without_a_reset() {
    for number in 3..256 {
        // SAFETY: the call refuses a number that is no open socket, and the process then ends.
        let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
        let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
    }
    die();
}

#[test]
fn a_killed_rank_behind_nat_is_named_and_left_out() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        ctx.barrier()?;
        (ctx.rank() == 2).then(die_without_a_reset);
        let error = check_sum(&ctx).unwrap_err();
        assert!(error.ranks() == [2] && error.to_string().contains("connection closed"), "{error}");
        assert_eq!(recover(ctx)?, [0, 1]);
        Ok(())
    });
    let job = job.after_shell("{ [ $RANK != 2 ] || { \"$@\"; exit 0; }; }");
    behind_rules(&job, 4, &[0, 1, 2], &nat(2, 3, ""));
}

#[test]
fn rank_0_behind_a_forwarded_port_needs_no_setting() {
    let job = Job::of(|ctx| check_every_call(&ctx, 100_000));
    behind_rules(&job, 4, &[3, 1, 2], &nat(3, 0, FORWARDING));
}

#[test]
fn nodes_behind_different_nats_need_their_public_addresses() {
    let job = Job::of_process(|| match HeterParallelContext::from_env() {
        Ok(ctx) => {
            let addresses = ctx.endpoints().into_iter().map(|endpoint| endpoint.ip().to_string());
            assert!(addresses.eq(["10.77.0.1", "10.77.0.4", "10.77.0.4", "10.77.0.5"]));
            ctx.barrier()?;
            // The node's first rank then leads its neighbour, which cannot call their public address.
            if ctx.rank() == 0 {
                return Ok(());
            }
            let rest = ctx.group(&[1, 2, 3])?;
            std::thread::sleep(Duration::from_secs(5));
            check_every_call(&rest, 100_000)
        }
        Err(error) => {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Join, &[1, 3][..]));
            println!("{error}");
            Ok(())
        }
    });
    let second = nat(2, 4, FORWARDING).replace("192.168.0", "192.168.1");
    let before = format!("export TIERCE_PEER_TIMEOUT=3\n{}{second}", nat(1, 3, FORWARDING));
    let public = "case $RANK in 1 | 2) export TIERCE_ADDRESS=10.77.0.4;; 3) export TIERCE_ADDRESS=10.77.0.5;; esac";
    let Some(text) = behind_rules(&job.after_shell(public), 5, &[0, 1, 1, 2], &before) else {
        return;
    };
    assert!(!text.contains("cannot reach"), "{text}");
    let text = behind_rules(&job, 5, &[0, 1, 1, 2], &before).unwrap();
    assert!(text.matches("cannot reach each other").count() >= 4, "{text}");
}

#[test]
fn joining_names_two_nodes_that_a_firewall_keeps_apart() {
    let job = Job::of_process(|| {
        let error = HeterParallelContext::from_env().unwrap_err();
        assert!(error.ranks() == [1, 3] && error.to_string().contains("cannot reach each other"));
        Ok(())
    });
    let before = format!("export TIERCE_PEER_TIMEOUT=2\n{}", filter(1, "ip saddr 10.77.0.4 drop"));
    behind_rules(&job, 4, &[0, 1, 2, 3], &before);
}

#[test]
fn a_link_heals_from_whichever_end_can_call() {
    let job = Job::of(|ctx| {
        check_every_call(&ctx, 100_000)?;
        // Joining has not met this rule, as it would not in a large job.
        if ctx.rank() == 2 {
            let rule = format!("ip saddr 10.77.0.3 tcp flags == syn {}", given("VERDICT"));
            shell(&(filter(1, &rule) + "vreset node2"));
        }
        work_until_healed(&ctx, 4)
    });
    for verdict in ["drop", "reject with tcp reset"] {
        behind_rules(&job, 3, &[0, 1, 2], &format!("export VERDICT='{verdict}'"));
    }
}

#[test]
fn a_firewall_that_lets_calls_pass_one_way_costs_no_rank_when_the_leader_changes() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        ctx.barrier()?;
        (ctx.rank() == 0).then(die);
        assert_eq!(check_sum(&ctx).unwrap_err().ranks(), [0]);
        assert_eq!(recover(ctx)?, [1, 2]);
        Ok(())
    });
    let job = job.after_shell("{ [ $RANK != 0 ] || { \"$@\"; exit 0; }; }");
    for (node, caller, verdict) in [
        (1, "10.77.0.3", "drop"),
        (1, "10.77.0.3", "reject with tcp reset"),
        (2, "10.77.0.2", "reject with tcp reset"),
    ] {
        let rule = format!("ip saddr {caller} tcp flags == syn {verdict}");
        behind_rules(&job, 3, &[0, 1, 2], &filter(node, &rule));
    }
}

#[test]
fn a_firewall_that_rejects_with_icmp_for_a_while_is_only_a_cut() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        if ctx.rank() == 1 {
            let wall = filter(0, "meta l4proto tcp reject");
            shell(&format!("{wall} vreset node1; sleep 1; vsh node0 nft flush ruleset"));
        }
        work_until_healed(&ctx, 1)
    });
    behind_rules(&job, 2, &[0, 1], "");
}

#[test]
fn a_job_keeps_to_its_range_of_ports() {
    let job = Job::of(|ctx| {
        let mut ports = ctx.endpoints().into_iter().skip(1).map(|endpoint| endpoint.port());
        assert!(ports.all(|port| (40000..=40001).contains(&port)));
        check_every_call(&ctx, 100_000)
    });
    let rule = "tcp dport != { 29500, 40000-40001 } tcp flags == syn drop";
    let walls: String = (0..3).map(|node| filter(node, rule)).collect();
    behind_rules(&job, 3, &[0, 0, 1, 1, 2], &format!("export TIERCE_PORTS=40000-40001\n{walls}"));
}

#[test]
fn a_range_of_ports_that_is_too_small_is_named() {
    let job = Job::of(|_| Ok(())).on(&[1, 1]);
    let port = job.port.0;
    let _holder = std::net::TcpListener::bind(("127.0.0.2", port)).unwrap();
    let (_, text) = job.with("TIERCE_PORTS", port).start_rank(1).end();
    assert!(text.contains(&format!("every port from {port} to {port} (TIERCE_PORTS) is busy")));
}

#[test]
fn an_idle_link_outlives_a_firewalls_memory() {
    let job = Job::of(|ctx| {
        check_every_call(&ctx, 100_000)?;
        std::thread::sleep(Duration::from_secs(5));
        check_every_call(&ctx, 100_000)?;
        assert_eq!(heals(&ctx)?, 0);
        Ok(())
    });
    let forgetful = "vsh node1 'cd /proc/sys/net/netfilter; echo 3 >nf_conntrack_tcp_timeout_established; echo 0 >nf_conntrack_tcp_loose'";
    behind_rules(&job, 2, &[0, 1], &(filter(1, "ct state invalid drop") + forgetful));
}

const BLACK_HOLE: &str = "ip saddr 10.77.0.2 meta length > 1200 drop";

#[test]
fn a_link_that_drops_large_packets_is_named_by_a_call() {
    let job = Job::of(|ctx| {
        let error = check_every_call(&ctx, 100_000).unwrap_err();
        let text = error.to_string();
        let words =
            ["rank 1 (10.77.0.2:", "rank 2 (10.77.0.3:", "connects, but has moved nothing", "MTU"];
        assert!(
            error.kind() == ErrorKind::RankLost && words.iter().all(|w| text.contains(w)),
            "{text}"
        );
        Ok(())
    });
    let before = format!("export TIERCE_PEER_TIMEOUT=6\n{}", filter(2, BLACK_HOLE));
    behind_rules(&job, 3, &[0, 1, 2], &before);
}

#[test]
fn a_link_that_drops_large_packets_is_named_by_the_doctor() {
    let mut job = Job::of(|_| Ok(()));
    job.program =
        ["sh", "-c", "! \"$0\" doctor", env!("CARGO_BIN_EXE_tierce")].map(Into::into).into();
    let Some(text) = behind_rules(&job, 3, &[0, 1, 2], &filter(2, BLACK_HOLE)) else { return };
    for words in ["(10.77.0.2:", "(10.77.0.3:", "has moved nothing", "remedy: lower the MTU"] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
}
