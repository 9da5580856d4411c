//! Finds out, while a job forms, which nodes can be called, and whether any two cannot connect at all.

use super::{
    message::{Peer, Probe, Refusal, Reply},
    probing::ANSWER_MARGIN,
};
use crate::{limits::is_out_of_files, net::Socket, observe::log_aside, topology::Rank};
use std::{
    collections::{BTreeMap, HashSet},
    io,
    time::Duration,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

/// Every pair is tested among so many nodes. More would take long, and fill the kernels' tables of
/// neighbours. In a larger job they are the hidden ones, and other pairs are tested by their first call.
const MAX_TESTED_NODES: usize = 24;
/// A target is unreachable after so many tries, since a packet may be lost.
const TRIES: u32 = 5;
/// How many targets a process calls at once.
const MAX_CALLS: usize = 128;
const ROUND_PAUSE: Duration = Duration::from_millis(250);

/// The places in the list of the targets that do not accept a connection.
pub(super) async fn find_unreachable(Probe { targets, patience }: Probe) -> Vec<usize> {
    let mut calls = JoinSet::new();
    let mut unreachable = Vec::new();
    for (index, target) in targets.into_iter().enumerate() {
        if calls.len() == MAX_CALLS {
            unreachable.extend(calls.join_next().await.and_then(Result::ok).flatten());
        }
        calls.spawn(async move {
            for _ in 0..TRIES {
                match timeout(patience, Socket::connect(&target.into())).await {
                    Ok(Ok(_)) => return None,
                    Ok(Err(cause)) if is_own_fault(&cause) => return None,
                    _ => {}
                }
            }
            Some(index)
        });
    }
    unreachable.extend(calls.join_all().await.into_iter().flatten());
    unreachable
}

fn is_own_fault(cause: &io::Error) -> bool {
    is_out_of_files(cause) || cause.raw_os_error() == Some(libc::ENOBUFS)
}

/// Rank 0's part. It marks the nodes that it cannot call as hidden, and notes the pairs that connect
/// only one way. It fails if two nodes have not connected either way by the deadline. Each node's first
/// rank stands for it.
pub(super) async fn check_reach<'a>(
    peers: &mut [Peer],
    socket_of: impl Fn(Rank) -> &'a Socket,
    patience: Duration,
    deadline: Instant,
) -> Result<(), Refusal> {
    let mut seen = HashSet::new();
    let mut nodes: Vec<_> =
        (0..peers.len()).filter(|&rank| seen.insert(peers[rank].address.ip())).skip(1).collect();
    mark_hidden(peers, &nodes, patience).await;
    if nodes.len() >= MAX_TESTED_NODES {
        nodes.retain(|&rank| peers[rank].is_hidden);
        nodes.truncate(MAX_TESTED_NODES);
    }

    let hidden = nodes.iter().filter(|&&rank| peers[rank].is_hidden);
    let mut calls: Vec<_> = hidden.map(|&rank| (rank, 0)).collect();
    for &from in &nodes {
        let is_callable =
            |&&to: &&usize| to != from && (peers[from].is_hidden || !peers[to].is_hidden);
        calls.extend(nodes.iter().filter(is_callable).map(|&to| (from, to)));
    }
    for round in 0.. {
        let failed = try_calls(&calls, peers, &socket_of, patience).await;
        let is_tried_back = round > 0;
        calls.clear();
        for &(from, to) in &failed {
            if is_tried_back && !failed.contains(&(to, from)) {
                mark_blocked(peers, from, to);
            } else {
                calls.extend([(from, to), (to, from)]);
            }
        }
        calls.sort_unstable();
        calls.dedup();
        let Some(&(first, second)) = calls.first() else { break };
        let [first, second] = [first, second].map(|rank| (Rank(rank), peers[rank].address));
        let problem = format!(
            "{} ({}) and {} ({}) cannot reach each other: one of them must \
             accept connections from the other, so check the firewalls, TIERCE_PORTS and TIERCE_ADDRESS",
            first.0, first.1, second.0, second.1
        );
        if is_tried_back && Instant::now() + TRIES * patience >= deadline {
            return Err(Refusal::Unreachable([first.0, second.0], problem));
        }
        if round == 1 {
            log_aside!(WARN, "{problem}");
        }
        if is_tried_back {
            sleep(ROUND_PAUSE).await;
        }
    }
    Ok(())
}

async fn mark_hidden(peers: &mut [Peer], nodes: &[usize], patience: Duration) {
    let targets = nodes.iter().map(|&rank| peers[rank].address).collect();
    let unreachable = find_unreachable(Probe { targets, patience }).await;
    let hidden: HashSet<_> = unreachable.iter().map(|&i| peers[nodes[i]].address.ip()).collect();
    for (rank, peer) in peers.iter_mut().enumerate() {
        peer.is_hidden = hidden.contains(&peer.address.ip());
        if peer.is_hidden {
            log_aside!(
                INFO,
                "rank {rank} cannot be called at {}, so it will call the others",
                peer.address
            );
        }
    }
}

fn mark_blocked(peers: &mut [Peer], from: usize, to: usize) {
    let [caller, called] = [from, to].map(|rank| peers[rank].address.ip());
    log_aside!(INFO, "{caller} cannot call {called}, so their calls will go the other way");
    for peer in peers.iter_mut().filter(|peer| peer.address.ip() == called) {
        peer.blocked_callers.push(caller);
    }
}

/// Has the first rank of each pair call the second, and returns the pairs that have failed. Nothing is
/// held against a rank that has dropped out, which the job will miss in any case.
async fn try_calls<'a>(
    calls: &[(usize, usize)],
    peers: &[Peer],
    socket_of: impl Fn(Rank) -> &'a Socket,
    patience: Duration,
) -> HashSet<(usize, usize)> {
    let mut by_caller = BTreeMap::<_, Vec<_>>::new();
    for &(from, to) in calls {
        by_caller.entry(from).or_default().push(to);
    }
    // Rank 0 has made its own calls already.
    let own = by_caller.remove(&0).unwrap_or_default();
    let mut failed: HashSet<_> = own.into_iter().map(|to| (0, to)).collect();
    let deadline = Instant::now() + TRIES * patience + ANSWER_MARGIN;
    for (&from, called) in &by_caller {
        let targets = called
            .iter()
            .map(|&to| peers[to].forwarded_from.unwrap_or(peers[to].address))
            .collect();
        let request = Reply::Reach(Probe { targets, patience });
        let _ = timeout_at(deadline, socket_of(Rank(from)).send(&request)).await;
    }
    for (&from, called) in &by_caller {
        let socket = socket_of(Rank(from));
        match timeout_at(deadline, socket.receive::<Vec<usize>>(&mut Vec::new())).await {
            Ok(Ok(places)) => {
                failed.extend(
                    places.into_iter().filter_map(|place| Some((from, *called.get(place)?))),
                );
            }
            Ok(Err(_)) => {}
            // Its late answer would be taken for the next one. It applies again instead.
            Err(_) => socket.close(),
        }
    }
    failed
}
