//! Calls another rank of a running job.

use super::{
    handshake::{Failure, Token},
    message::{Hello, Purpose, Reply, Roster},
    protocol::TICK,
    socket::{Socket, unix_address},
};
use crate::topology::Rank;
use std::{io, net::SocketAddr, time::Duration};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

pub(super) enum Dialled {
    Connected(Socket),
    /// Every rank listens before it joins, so this is final.
    Refused(String),
    /// This rank is out of descriptors.
    Exhausted,
    /// Nothing came back for longer than the peer timeout.
    Silent,
}

pub(super) async fn dial(
    token: &Token,
    roster: &Roster,
    me: Rank,
    peer: Rank,
    purpose: Purpose,
) -> Dialled {
    let (seat, hello) =
        (&roster.seats[peer.0], Hello::Member { job: roster.job, rank: me, purpose });
    let carries_data = matches!(purpose, Purpose::Link(_) | Purpose::Mail(_));
    let is_near = carries_data && seat.memory_key() == roster.seats[me.0].memory_key();
    let attempts = async {
        let address = if is_near { unix_address(seat.unix_name)? } else { seat.address.into() };
        loop {
            match token.ask(&address, &hello).await {
                Ok((socket, Reply::Welcome)) => return Ok(socket),
                Ok(_) => return Err(io::Error::other("another job holds its port").into()),
                Err(Failure::Io(cause)) if !is_final(&cause) => {
                    sleep(Duration::from_millis(10)).await
                }
                Err(failure) => return Err::<_, Failure>(failure),
            }
        }
    };
    // A little longer than a silent rank takes to be noticed, which is the better diagnosis.
    let patience = roster.peer_timeout.saturating_add(4 * TICK);
    tokio::select! {
        outcome = attempts => match outcome {
            Ok(socket) => Dialled::Connected(socket),
            Err(Failure::Io(cause)) if cause.raw_os_error() == Some(libc::EMFILE) => Dialled::Exhausted,
            Err(failure) => Dialled::Refused(failure.to_string()),
        },
        () = awake_for(patience) => Dialled::Silent,
    }
}

/// A rank that is out of descriptors must not take that for another's silence.
fn is_final(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::ConnectionRefused || cause.raw_os_error() == Some(libc::EMFILE)
}

/// Counts ticks, so that time for which this process was suspended is held against nobody.
async fn awake_for(duration: Duration) {
    let mut clock = interval(TICK);
    clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for _ in 0..=duration.div_duration_f64(TICK) as u64 {
        clock.tick().await;
    }
}

pub(super) async fn has_exited(address: SocketAddr) -> bool {
    let answer = timeout(Duration::from_secs(1), Socket::connect(&address.into())).await;
    matches!(answer, Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused)
}

/// A dying process closes its connections a moment before its listener.
pub(super) async fn exits_soon(address: SocketAddr) -> bool {
    let attempts = async {
        while !has_exited(address).await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(1), attempts).await.is_ok()
}
