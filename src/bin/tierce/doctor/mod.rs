//! One rank of `tierce doctor`. Rank 0 prints what all have found.

mod host;
mod links;

use host::Host;
use std::{
    error::Error,
    io::{self, Write},
    time::Duration,
};
use tierce::{ErrorKind, HeterParallelContext, Options};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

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
        Some(ErrorKind::Timeout | ErrorKind::RankLost) => format!(
            "{error}\n  remedy: let every host reach every other on any TCP port, or choose an \
             interface on which they can with TIERCE_IFACE and --master-addr"
        )
        .into(),
        _ => error,
    })
}

fn report(ctx: &HeterParallelContext) -> Result<()> {
    let print =
        |text: String| if ctx.rank() == 0 { writeln!(io::stdout(), "{text}") } else { Ok(()) };
    let endpoints = ctx.endpoints();
    let mut nodes = Vec::<Vec<usize>>::new();
    for (rank, endpoint) in endpoints.iter().enumerate() {
        match nodes.iter_mut().find(|node| endpoints[node[0]].ip() == endpoint.ip()) {
            Some(node) => node.push(rank),
            None => nodes.push(vec![rank]),
        }
    }
    let leaders: Vec<_> = nodes.iter().map(|node| node[0]).collect();
    let own = (ctx.local_rank() == 0).then(|| Host::here(endpoints[ctx.rank()].ip()));
    let hosts: Vec<Host> = gather(ctx, &own)?.into_iter().flatten().collect();

    let mut problems = Vec::new();
    print(format!("{} ranks on {} nodes", ctx.world_size(), nodes.len()))?;
    for (host, ranks) in hosts.iter().zip(&nodes) {
        print(format!("\n{host}: ranks {ranks:?}\n{}", host.details()))?;
        problems.extend(host.problems(ranks.len(), ctx.world_size()));
    }
    if nodes.len() > 1 {
        print("\nthe ring".into())?;
        let mut rates = Vec::new();
        for (from, to) in (0..nodes.len()).map(|from| (from, (from + 1) % nodes.len())) {
            let [latency, rate] = links::measure(ctx, leaders[from], leaders[to])?;
            let name = format!("{} -> {}", hosts[from], hosts[to]);
            print(format!(
                "  {name}: {:.2} Gbit/s, round trip {:.0} us",
                rate / 1e9,
                latency * 1e6
            ))?;
            rates.push((name, rate));
        }
        problems.extend(links::problems(&rates));
    }
    print(String::new())?;
    problems.iter().try_for_each(|(problem, remedy)| {
        print(format!("problem: {problem}\n  remedy: {remedy}"))
    })?;
    match problems.len() {
        0 => Ok(print("no problems found".into())?),
        count if ctx.rank() == 0 => Err(format!("problems found: {count}").into()),
        _ => Ok(()),
    }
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
