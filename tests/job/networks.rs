//! Jobs with several cards and sites, and on networks with delay, caps and slow nodes.

use crate::{
    harness::{IS_RANK, Job, Process, all_succeed, clean_command, given},
    namespaces::has_namespaces,
    reference::check_sum,
};
use tierce::{HeterParallelContext, ReduceOp, Result, bf16, f16};

const MIB: usize = 1 << 20;

/// Has `scripts/vcluster` make a network with these options, runs `before` there, and starts a rank
/// on each node given. Returns what they and then `after` printed.
pub fn on_cluster(
    job: &Job,
    options: &str,
    nodes: &[usize],
    [before, after]: [&str; 2],
) -> Option<String> {
    if !has_namespaces() {
        return None;
    }
    let shared = format!("WORLD_SIZE={} MASTER_ADDR=10.77.0.1 MASTER_PORT=29500", nodes.len());
    let start =
        |(rank, node)| format!("vsh node{node} RANK={rank} {shared} ${{@@Q}} & ranks+=($!)\n");
    let starts: String = nodes.iter().enumerate().map(start).collect();
    let script = format!(
        "set -e; {before}\n{starts}for rank in ${{ranks[@]}}; do wait $rank; done\n{after}"
    );
    let mut cluster = clean_command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/vcluster"));
    cluster.args(options.split(' ')).args(["--", "bash", "-c", &script, "bash"]).args(&job.program);
    cluster.env(IS_RANK, "1").env("PATH", given("PATH") + ":/usr/sbin:/sbin");
    Some(all_succeed([Process::start(&mut cluster)]).concat())
}

/// Their sum depends on its order.
fn uneven_values(rank: usize, bytes: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..bytes / 4).map(|_| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-2..2))).collect()
}

/// Checks the sum against one in `f64`, to within this relative error. Returns it.
fn sum_within(ctx: &HeterParallelContext, bytes: usize, limit: f64) -> Result<Vec<f32>> {
    let mut sums = uneven_values(ctx.rank(), bytes);
    ctx.all_reduce(&mut sums, ReduceOp::Sum)?;
    let error = relative_error(ctx, sums.iter().map(|&sum| sum.into()), bytes.min(MIB), f64::from);
    assert!(error < limit, "{error}");
    Ok(sums)
}

/// Of the sums over the first `bytes` of each rank's values, which have first been rounded.
fn relative_error(
    ctx: &HeterParallelContext,
    sums: impl Iterator<Item = f64>,
    bytes: usize,
    rounded: impl Fn(f32) -> f64,
) -> f64 {
    let mut exact = vec![0.0; bytes / 4];
    for rank in 0..ctx.world_size() {
        for (sum, value) in exact.iter_mut().zip(uneven_values(rank, bytes)) {
            *sum += rounded(value);
        }
    }
    let squared_errors: f64 = sums.zip(&exact).map(|(sum, exact)| (sum - exact).powi(2)).sum();
    (squared_errors / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

fn assert_same_on_all_ranks(ctx: &HeterParallelContext, values: &[f32]) -> Result<()> {
    let mut first = values.to_vec();
    ctx.broadcast(&mut first, 0)?;
    assert!(first == values);
    Ok(())
}

/// What all the ranks of this site have sent to the others.
fn bytes_from_site(ctx: &HeterParallelContext) -> Result<usize> {
    let sites = ctx.sites();
    let own = sites[ctx.rank()];
    let mut totals = vec![0u64; sites.len()];
    for (counters, _) in ctx.counters().iter().zip(&sites).filter(|(_, site)| **site != own) {
        totals[own] += counters.sent;
    }
    ctx.all_reduce(&mut totals, ReduceOp::Sum)?;
    Ok(totals[own] as usize)
}

fn at_sites(job: &Job, names: &[&str]) -> Job {
    let name = |job: Job, (rank, name)| job.with_on(rank, "TIERCE_SITE", name);
    names.iter().enumerate().fold(job.clone(), name)
}

#[test]
fn a_sum_crosses_once_between_named_sites_whatever_the_order_of_ranks() {
    let job = Job::of(|ctx| {
        assert_eq!(ctx.sites(), [0, 1, 0, 1, 1, 0]);
        let sums = sum_within(&ctx, 3 * MIB, 1e-6)?;
        assert_eq!(bytes_from_site(&ctx)? / 1024, 3 * 1024);
        assert_same_on_all_ranks(&ctx, &sums)?;
        let site = ctx.group(if ctx.sites()[ctx.rank()] == 0 { &[0, 2, 5] } else { &[1, 3, 4] })?;
        assert_eq!(site.sites(), [0; 3]);
        check_sum(&site)
    });
    let names = ["Paris", "oslo", "paris", "oslo", "oslo ", "paris"];
    at_sites(&job.dealt(&[0, 1, 2, 3, 4, 0]), &names).succeeds();
}

#[test]
fn ranks_of_one_node_that_name_different_sites_are_refused() {
    let job = Job::of(|_| Ok(())).on(&[1, 2]);
    at_sites(&job, &["a", "b", "c"])
        .fails_with(&["TIERCE_SITE is \"b\" on rank 1, and \"c\" on rank 2"]);
}

#[test]
fn a_site_wire_compresses_only_what_crosses_between_sites() {
    let job = Job::of(|ctx| {
        let sums = sum_within(&ctx, 4 * MIB, 0.02)?;
        let neighbour = (ctx.rank() + 2) % 4;
        assert_eq!(ctx.counters()[neighbour].sent as usize / 1024, 4 * 1024);
        let crossed = bytes_from_site(&ctx)?;
        assert!((MIB..MIB * 11 / 10).contains(&crossed), "{crossed}");
        assert_same_on_all_ranks(&ctx, &sums)
    });
    at_sites(&job.on(&[1; 4]), &["a", "b", "a", "b"]).with("TIERCE_SITE_WIRE", "int8").succeeds();
}

#[test]
fn only_the_newest_wire_format_shrinks_sums_of_halves() {
    let job = Job::of(|ctx| {
        let values = uneven_values(ctx.rank(), MIB);
        let mut brains: Vec<_> = values.iter().copied().map(bf16::from_f32).collect();
        let mut halves: Vec<_> = values.iter().copied().map(f16::from_f32).collect();
        ctx.all_reduce(&mut brains, ReduceOp::Sum)?;
        ctx.all_reduce(&mut halves, ReduceOp::Sum)?;
        let sent: u64 = ctx.counters().iter().map(|counters| counters.sent).sum();
        let share = sent as f64 / (MIB as f64 * 4.0 / 3.0);
        assert!((share - given("SHARE").parse::<f64>().unwrap()).abs() < 0.01, "{share}");

        let errors = [
            relative_error(&ctx, brains.iter().map(|x| x.to_f64()), MIB, |x| {
                bf16::from_f32(x).into()
            }),
            relative_error(&ctx, halves.iter().map(|x| x.to_f64()), MIB, |x| {
                f16::from_f32(x).into()
            }),
        ];
        println!("relative errors: {errors:?}");
        assert!(errors.iter().all(|&error| error < 0.02), "{errors:?}");
        let widened = brains.iter().map(|x| x.to_f32()).chain(halves.iter().map(|x| x.to_f32()));
        assert_same_on_all_ranks(&ctx, &widened.collect::<Vec<_>>())
    });
    for (wire, share) in [("int8", 1.0), ("bf16", 1.0), ("int8-all", 68.0 / 128.0)] {
        job.on(&[1; 3]).with("TIERCE_WIRE", wire).with("SHARE", share).succeeds();
    }
}

#[test]
fn a_bad_list_of_cards_is_refused_by_name() {
    let job = Job::of(|_| Ok(())).on(&[1]);
    for (list, words) in [
        ("lo,nosuch0", "expected \"nosuch0\" to be an interface"),
        ("lo, 127.0.0.1", "\"lo\" and \"127.0.0.1\" are both 127.0.0.1"),
    ] {
        job.with("TIERCE_IFACE", list).fails_with(&[&format!("TIERCE_IFACE is {list:?}"), words]);
    }
}

#[test]
fn each_card_carries_a_share_that_follows_its_speed() {
    let job = Job::of(|ctx| {
        for _ in 0..4 {
            sum_within(&ctx, 4 * MIB, 1e-6)?;
        }
        let sent = uneven_values(ctx.rank(), MIB);
        let mut received = vec![0.0; sent.len()];
        ctx.send_recv(&sent, 1 - ctx.rank(), &mut received, 1 - ctx.rank())?;
        assert!(received == uneven_values(1 - ctx.rank(), MIB));
        Ok(())
    });
    let before = "export TIERCE_IFACE=eth0,eth1
        vsh node0 tc qdisc replace dev eth0 root tbf rate 15mbit burst 32kb latency 10ms";
    let after = "echo cards $(vsent node0 0) $(vsent node0 1)";
    let Some(text) = on_cluster(&job, "-n 2 -i 2 -r 60mbit", &[0, 1], [before, after]) else {
        return;
    };
    let counts = text.split("cards ").nth(1).unwrap().split_whitespace();
    let counts: Vec<usize> = counts.map(|count| count.parse().unwrap()).collect();
    assert!(counts[0] > MIB && counts[1] > 2 * counts[0], "{counts:?}");
}

#[test]
fn sites_are_found_by_measuring_and_no_survey_changes_a_bit() {
    let job = Job::of(|ctx| {
        assert_eq!(ctx.sites(), [0, 1, 2, 1, 0, 0]);
        for bytes in [40 << 10, 2 * MIB] {
            let first = sum_within(&ctx, bytes, 1e-6)?;
            for _ in 0..4 {
                assert!(sum_within(&ctx, bytes, 1e-6)? == first);
            }
        }
        Ok(())
    });
    on_cluster(&job, "-w 3,2,1 -D 40", &[0, 3, 5, 4, 1, 2], ["", ""]);
}

#[test]
fn a_slow_node_is_relieved_without_a_change_in_the_sum() {
    let job = Job::of(|ctx| {
        let sent = || ctx.counters().iter().map(|counters| counters.sent).sum::<u64>();
        let first = sum_within(&ctx, 2 * MIB, 1e-6)?;
        let mut least = u64::MAX;
        for _ in 0..4 {
            let before = sent();
            assert!(sum_within(&ctx, 2 * MIB, 1e-6)? == first);
            least = least.min(sent() - before);
        }
        assert!(ctx.rank() != 2 || least == 2 * MIB as u64, "{least}");
        Ok(())
    });
    on_cluster(&job, "-n 4", &[0, 1, 2, 3], ["vslow node2 20mbit", ""]);
}

#[test]
fn capped_flows_are_joined_by_more() {
    let job = Job::of(|ctx| {
        let mut flows = [0u64];
        // On a busy machine, the trial may come late.
        for _ in 0..100 {
            sum_within(&ctx, 2 * MIB, 1e-6)?;
            flows[0] = tierce::diagnosis::flows(&ctx, 1 - ctx.rank()) as u64;
            ctx.all_reduce(&mut flows, ReduceOp::Min)?;
            if flows[0] > 4 {
                break;
            }
        }
        assert!(flows[0] > 4);
        Ok(())
    });
    on_cluster(&job, "-n 2 -f 20mbit", &[0, 1], ["", ""]);
}

#[test]
fn the_doctor_shows_sites_and_the_plan_and_suggests_an_idle_card() {
    let mut job = Job::of(|_| Ok(()));
    job.program =
        ["sh", "-c", "\"$0\" doctor || true", env!("CARGO_BIN_EXE_tierce")].map(Into::into).into();
    // The far links take longer to measure than a call waits without a warning.
    let options = "-w 2,1 -i 2 -r 200mbit -D 30";
    let Some(text) = on_cluster(&job, options, &[0, 2, 1], ["", ""]) else { return };
    for words in [
        "3 ranks on 3 nodes, at 2 sites",
        "(10.77.0.3): ranks [1], at site 1",
        "not in use: eth1 at 10.77.1.3/24",
        "links inside site 0\n  node0 (10.77.0.1) -> node1",
        "links between sites\n  node0 (10.77.0.1) -> node2",
        "Gbit/s between them",
        "inside sites and one exchange between them",
        "try TIERCE_IFACE=eth0,eth1",
    ] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
    assert!(!text.contains("has waited"), "{text}");
}
