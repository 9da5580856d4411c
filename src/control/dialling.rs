//! Calls another process of a running job.

use super::protocol::TICK;
use crate::{
    bootstrap::{AddressTable, Hello, Purpose, Reply},
    net::{Failure, Socket, Token, unix_address},
    observe::log_aside,
    topology::ProcessId,
};
use std::{io, net::SocketAddr, time::Duration};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

pub(super) enum Dialled {
    Connected(Socket),
    /// The peer is calling this process, and that connection is the one to use.
    Crossed,
    /// Every process listens before it joins, so this is final.
    Refused(String),
    /// This process is out of descriptors.
    Exhausted,
    /// Nothing came back for longer than the peer timeout.
    Silent,
}

pub(super) async fn dial(
    token: &Token,
    table: &AddressTable,
    me: ProcessId,
    peer: ProcessId,
    purpose: Purpose,
) -> Dialled {
    dial_on_card(token, table, me, peer, purpose, 0).await
}

/// For a further flow of a link, between the cards with this number.
pub(super) async fn dial_flow(
    token: &Token,
    table: &AddressTable,
    me: ProcessId,
    peer: ProcessId,
    card: usize,
) -> Dialled {
    dial_on_card(token, table, me, peer, Purpose::Flow, card).await
}

async fn dial_on_card(
    token: &Token,
    table: &AddressTable,
    me: ProcessId,
    peer: ProcessId,
    purpose: Purpose,
    card: usize,
) -> Dialled {
    let entry = &table.peers[peer.0];
    let own = &table.peers[me.0];
    let source = (!card.is_multiple_of(own.card_count())).then(|| own.card(card).ip());
    let hello = Hello::Member { job: table.job, process: me, purpose };
    let attempts = async {
        let address = match purpose {
            Purpose::Memory => unix_address(entry.unix_name)?,
            _ => entry.card(card).into(),
        };
        let mut attempts = 0u32;
        loop {
            attempts += 1;
            match token.ask_from(source, &address, &hello).await {
                Ok((socket, Reply::Welcome)) => return Ok(Dialled::Connected(socket)),
                Ok((_, Reply::Crossed)) => return Ok(Dialled::Crossed),
                Ok(_) => return Err(io::Error::other("another job holds its port").into()),
                Err(Failure::Io(cause)) if !is_final(&cause) => {
                    if attempts.is_power_of_two() {
                        log_aside!(DEBUG, "calling {} again, after: {cause}", entry.card(card));
                    }
                    sleep(Duration::from_millis(10)).await;
                }
                Err(failure) => return Err::<_, Failure>(failure),
            }
        }
    };
    // A little longer than a silent rank takes to be noticed, which is the better diagnosis.
    let patience = table.peer_timeout.saturating_add(4 * TICK);
    tokio::select! {
        outcome = attempts => match outcome {
            Ok(dialled) => dialled,
            Err(Failure::Io(cause)) if cause.raw_os_error() == Some(libc::EMFILE) => Dialled::Exhausted,
            Err(failure) => Dialled::Refused(failure.to_string()),
        },
        () = awake_for(patience) => Dialled::Silent,
    }
}

/// What `peer` is waiting for, if it answers soon and is waiting at all.
pub(super) async fn inquire(
    token: &Token,
    table: &AddressTable,
    me: ProcessId,
    peer: ProcessId,
) -> Option<String> {
    let hello = Hello::Member { job: table.job, process: me, purpose: Purpose::Inquiry };
    let address = table.peers[peer.0].address.into();
    match timeout(Duration::from_secs(1), token.ask(&address, &hello)).await {
        Ok(Ok((_, Reply::Waiting(waits)))) => waits,
        _ => None,
    }
}

/// A process that is out of descriptors must not take that for another's silence.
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
