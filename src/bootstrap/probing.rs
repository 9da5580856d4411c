//! Measures round trips while a job forms. Only the kernel of a target takes part, so a busy
//! process lengthens none of them.

use super::{
    message::{Peer, Probe, Reply},
    sites::Finder,
};
use crate::{net::Socket, topology::Rank};
use std::{net::SocketAddr, time::Duration};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

/// The first connection to a neighbour also waits for its hardware address, and any may meet a queue.
/// So a round trip counts once another agrees with it, within this factor and this margin.
const AGREEMENT: f64 = 1.1;
const AGREEMENT_MARGIN: Duration = Duration::from_micros(100);
const MAX_TRIES: u32 = 8;
/// A target is given up after this many failures.
const MAX_FAILURES: u32 = 2;
/// Between two tries, so that one queue does not delay both.
const PAUSE: Duration = Duration::from_millis(3);
/// A connection has this many of the job's longest round trips, and this much more.
const PATIENCE_TRIPS: u32 = 4;
const PATIENCE_MARGIN: Duration = Duration::from_millis(100);
/// How much longer than that rank 0 waits for an answer from a process that is held up.
pub(super) const ANSWER_MARGIN: Duration = Duration::from_secs(5);

/// The place of the nearest target in the list, and the round trip to it.
pub(super) type Nearest = Option<(usize, Duration)>;

pub(super) async fn find_nearest(Probe { targets, patience }: Probe) -> Nearest {
    let measure =
        |(index, target)| async move { Some((index, round_trip(target, patience).await?)) };
    let measuring: JoinSet<_> = targets.into_iter().enumerate().map(measure).collect();
    measuring.join_all().await.into_iter().flatten().min_by_key(|&(_, round_trip)| round_trip)
}

async fn round_trip(target: SocketAddr, patience: Duration) -> Option<Duration> {
    let mut trips = Vec::new();
    let mut failures = 0;
    for _ in 0..MAX_TRIES {
        match timeout(patience, Socket::connect(&target.into())).await {
            Ok(Ok(socket)) => trips.extend(socket.least_round_trip()),
            _ => failures += 1,
        }
        trips.sort();
        let is_confirmed = matches!(trips[..], [least, next, ..] if next <= least.mul_f64(AGREEMENT) + AGREEMENT_MARGIN);
        if is_confirmed || failures == MAX_FAILURES {
            break;
        }
        sleep(PAUSE).await;
    }
    trips.first().copied()
}

/// How long a connection may take, in a job with this longest round trip.
pub(super) fn patience_for(round_trip: Duration) -> Duration {
    round_trip.saturating_mul(PATIENCE_TRIPS).min(ANSWER_MARGIN) + PATIENCE_MARGIN
}

/// Rank 0's part. A rank that does not answer keeps the round trip that it came with.
pub(super) async fn measure_sites<'a>(
    finder: &mut Finder,
    peers: &[Peer],
    socket_of: impl Fn(Rank) -> &'a Socket,
) {
    let patience = patience_for(finder.longest_round_trip());
    while let requests @ [_, ..] = &finder.requests()[..] {
        let deadline = Instant::now() + MAX_TRIES * patience + ANSWER_MARGIN;
        for (rank, targets) in requests {
            let targets = targets.iter().map(|target| peers[target.0].address).collect();
            let request = Reply::Measure(Probe { targets, patience });
            let _ = timeout_at(deadline, socket_of(*rank).send(&request)).await;
        }
        for (rank, targets) in requests {
            match timeout_at(deadline, socket_of(*rank).receive::<Nearest>(&mut Vec::new())).await {
                Ok(Ok(Some((index, round_trip)))) if index < targets.len() => {
                    finder.note(*rank, targets[index], round_trip);
                }
                Ok(_) => {}
                // Its late answer would be taken for the next one.
                Err(_) => return,
            }
        }
    }
}
