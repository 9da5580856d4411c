//! One rank of `tierce doctor`. Rank 0 prints what all have found.

mod cards;
mod host;
mod links;

use host::Host;
use std::{
    error::Error,
    io::{self, Write},
    time::Duration,
};
use tierce::{ErrorKind, HeterParallelContext, Options, ReduceOp, diagnosis};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The sizes for which the plan is shown.
const PLANNED_KIB: [usize; 3] = [1, 256, 25 << 10];
/// So many allreduces let the context measure its network. Each should take this many seconds.
const TRIAL_CALLS: usize = 4;
const TRIAL_SECONDS: f64 = 0.3;

type Problems = Vec<(String, &'static str)>;

struct Node {
    host: Host,
    ranks: Vec<usize>,
    site: usize,
}

pub fn examine() -> Result<()> {
    let mut options = Options::default();
    let unless_set =
        |name, seconds| std::env::var_os(name).is_none().then_some(Duration::from_secs(seconds));
    (options.timeout, options.peer_timeout) =
        (unless_set("TIERCE_TIMEOUT", 20), unless_set("TIERCE_PEER_TIMEOUT", 5));
    let outcome = HeterParallelContext::from_env_with(options)
        .map_err(Into::into)
        .and_then(|ctx| report(&ctx));
    outcome.map_err(|error| match error.downcast_ref().map(tierce::Error::kind) {
        Some(ErrorKind::RankLost) if error.to_string().contains("MTU") => format!(
            "{error}\n  remedy: lower the MTU of both hosts' interfaces, let ICMP through, or set \
             net.ipv4.tcp_mtu_probing=1"
        )
        .into(),
        Some(ErrorKind::Timeout | ErrorKind::RankLost) => format!(
            "{error}\n  remedy: let every host reach every other on any TCP port or on those of \
             TIERCE_PORTS, or choose an interface on which they can with TIERCE_IFACE and --master-addr"
        )
        .into(),
        _ => error,
    })
}

fn print(ctx: &HeterParallelContext, text: &str) -> io::Result<()> {
    if ctx.rank() == 0 { writeln!(io::stdout(), "{text}") } else { Ok(()) }
}

fn report(ctx: &HeterParallelContext) -> Result<()> {
    let nodes = find_nodes(ctx)?;
    let sites: Vec<_> = nodes.chunk_by(|a, b| a.site == b.site).collect();
    let at_sites =
        if sites.len() > 1 { format!(", at {} sites", sites.len()) } else { String::new() };
    print(ctx, &format!("{} ranks on {} nodes{at_sites}", ctx.world_size(), nodes.len()))?;
    let mut problems = Problems::new();
    for Node { host, ranks, site } in &nodes {
        let at_site = if sites.len() > 1 { format!(", at site {site}") } else { String::new() };
        print(ctx, &format!("\n{host}: ranks {ranks:?}{at_site}\n{}", host.details()))?;
        problems.extend(host.problems(ranks.len(), ctx.world_size()));
    }

    let mut slowest = f64::INFINITY;
    for site in &sites {
        let title = if sites.len() > 1 {
            format!("inside site {}", site[0].site)
        } else {
            "between nodes".into()
        };
        let ring: Vec<_> = site.iter().collect();
        slowest = slowest.min(measure_ring(ctx, &title, &ring, &mut problems)?);
    }
    let ring: Vec<_> = sites.iter().map(|site| &site[0]).collect();
    slowest = slowest.min(measure_ring(ctx, "between sites", &ring, &mut problems)?);
    if nodes.len() > 1 {
        show_plan(ctx, slowest)?;
    }

    print(ctx, "")?;
    let cards: Vec<_> = nodes.iter().map(|node| &node.host.cards).collect();
    if let Some(list) = cards::better_list(&cards) {
        print(
            ctx,
            &format!(
                "suggestion: every node has a card that is not in use: try TIERCE_IFACE={list}"
            ),
        )?;
    }
    for (problem, remedy) in &problems {
        print(ctx, &format!("problem: {problem}\n  remedy: {remedy}"))?;
    }
    match problems.len() {
        0 => Ok(print(ctx, "no problems found")?),
        count if ctx.rank() == 0 => Err(format!("problems found: {count}").into()),
        _ => Ok(()),
    }
}

/// In the order of their sites.
fn find_nodes(ctx: &HeterParallelContext) -> Result<Vec<Node>> {
    let endpoints = ctx.endpoints();
    let sites = ctx.sites();
    let own = (ctx.local_rank() == 0).then(|| Host::here(&diagnosis::cards(ctx)));
    let mut nodes = Vec::new();
    for (leader, host) in gather(ctx, &own)?.into_iter().enumerate() {
        let Some(host) = host else { continue };
        let is_there = |&rank: &usize| endpoints[rank].ip() == endpoints[leader].ip();
        let ranks = (0..ctx.world_size()).filter(is_there).collect();
        nodes.push(Node { host, ranks, site: sites[leader] });
    }
    nodes.sort_by_key(|node| node.site);
    Ok(nodes)
}

/// Measures the link from each node to the next. Returns the lowest rate, in bits a second.
fn measure_ring(
    ctx: &HeterParallelContext,
    title: &str,
    ring: &[&Node],
    problems: &mut Problems,
) -> Result<f64> {
    let mut rates = Vec::new();
    if ring.len() > 1 {
        print(ctx, &format!("\nlinks {title}"))?;
        for (from, to) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            let found = links::measure(ctx, from.ranks[0], to.ranks[0])?;
            let name = format!("{} -> {}", from.host, to.host);
            print(ctx, &format!("  {name}: {found}"))?;
            rates.push((name, found.rate));
        }
    }
    problems.extend(links::problems(&rates));
    Ok(rates.iter().map(|link| link.1).fold(f64::INFINITY, f64::min))
}

/// Shows what a job would settle on after its first few calls, where the slowest link has this rate.
fn show_plan(ctx: &HeterParallelContext, rate: f64) -> Result<()> {
    let bytes = ((rate / 8.0 * TRIAL_SECONDS) as usize).clamp(5 << 20, 32 << 20);
    let mut buffer = vec![0u8; bytes];
    for _ in 0..TRIAL_CALLS {
        ctx.all_reduce(&mut buffer, ReduceOp::Max)?;
    }
    print(ctx, &format!("\ncalls are planned for {}", diagnosis::estimates(ctx)))?;
    for kib in PLANNED_KIB {
        print(
            ctx,
            &format!("  an allreduce of {kib} KiB takes {}", diagnosis::algorithm(ctx, kib << 10)),
        )?;
    }
    Ok(())
}

fn gather<T: serde::Serialize + serde::de::DeserializeOwned>(
    ctx: &HeterParallelContext,
    own: &T,
) -> Result<Vec<T>> {
    let own = serde_json::to_vec(own)?;
    let mut lens = vec![0u64; ctx.world_size()];
    ctx.all_gather(&[own.len() as u64], &mut lens)?;
    let lens: Vec<_> = lens.into_iter().map(|len| len as usize).collect();
    let mut all = vec![0; lens.iter().sum()];
    ctx.all_gather_varying(&own, &mut all, &lens)?;
    let mut rest = &all[..];
    lens.iter()
        .map(|&len| Ok(serde_json::from_slice(rest.split_off(..len).unwrap_or_default())?))
        .collect()
}
