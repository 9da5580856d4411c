//! Calls another process of a running job.

use super::shared::Shared;
use crate::{
    bootstrap::{Hello, Peer, Purpose, Reply},
    limits::is_out_of_files,
    net::{Failure, Socket, Token, unix_address},
    observe::log_aside,
    topology::ProcessId,
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

/// TCP would wait ever longer to try again, so each try is a new connection. They start this far apart.
const RETRY: Duration = Duration::from_millis(150);
/// One try in so many lasts this long, for a path whose queues are full.
const PATIENT_TRIES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) enum Dialled {
    /// It was welcome for this purpose.
    Connected(Socket, Purpose),
    /// Every process listens before it joins, so it has ended, unless a firewall has answered for it.
    Refused(String),
    /// It has given this process up.
    GivenUp,
    /// This process is out of descriptors.
    Exhausted,
    /// The called process is.
    PeerExhausted,
    /// The caller has changed its mind.
    Unneeded,
}

/// One way to a peer.
#[derive(Clone, Copy)]
struct Route {
    card: usize,
    source: Option<IpAddr>,
    target: SocketAddr,
    /// Whether the address is known to lead to the peer, so that a refusal there means something.
    is_sure: bool,
}

#[derive(Clone)]
pub(super) struct Dialler {
    pub shared: Arc<Shared>,
    pub token: Token,
}

impl Dialler {
    /// The longest in the job, as measured when it joined.
    pub fn round_trip(&self) -> Duration {
        let trips = self.shared.table.round_trips;
        trips.inside.max(trips.between)
    }

    /// The cards of two processes are paired in the order of their lists.
    pub fn card_pairs(&self, peer: ProcessId) -> usize {
        self.own().card_count().max(self.entry(peer).card_count())
    }

    /// Whether `peer` can be called from here, as far as joining has shown.
    pub fn reaches(&self, peer: ProcessId) -> bool {
        self.entry(peer).is_reached_from(self.own())
    }

    pub fn is_reached_by(&self, peer: ProcessId) -> bool {
        self.own().is_reached_from(self.entry(peer))
    }

    /// Whether a call is worth trying. Two hidden processes may be behind the same NAT.
    pub fn may_reach(&self, peer: ProcessId) -> bool {
        self.reaches(peer) || self.own().is_hidden
    }

    /// Tries these pairs of cards in turn, for as long as it takes. `purpose` is asked at the last
    /// moment, with the pair that has connected, and can call it off.
    pub async fn call(
        &self,
        peer: ProcessId,
        cards: Vec<usize>,
        mut purpose: impl FnMut(usize) -> Option<Purpose>,
    ) -> Dialled {
        let routes: Vec<_> = cards.into_iter().flat_map(|card| self.routes(peer, card)).collect();
        let mut pause = Duration::from_millis(1);
        let mut patience = PATIENCE + 4 * self.round_trip();
        loop {
            let (socket, route) = match self.connect(&routes).await {
                Ok(connected) => connected,
                Err(end) => return end,
            };
            let handshake = async {
                let greeted = self.token.greet(socket).await?;
                let Some(purpose) = purpose(route.card) else { return Ok(Some(Dialled::Unneeded)) };
                Ok::<_, Failure>(outcome(greeted.ask(&self.hello(purpose)).await?, purpose))
            };
            // Any failure of a handshake could be the network's doing.
            match timeout(patience, handshake).await {
                Ok(Ok(Some(dialled))) => return dialled,
                Ok(Err(failure)) if pause < RETRY => {
                    log_aside!(DEBUG, "calling {} again, after: {failure}", route.target);
                }
                // A peer with a long queue would otherwise answer only calls that have been given up.
                Err(_) => patience *= 2,
                _ => {}
            }
            sleep(pause).await;
            pause = RETRY.min(2 * pause);
        }
    }

    /// The same over any cards, for a purpose that stands.
    pub async fn call_for(&self, peer: ProcessId, purpose: Purpose) -> Dialled {
        self.call(peer, (0..self.card_pairs(peer)).collect(), |_| Some(purpose)).await
    }

    /// Calls the process that makes this node's memory.
    pub async fn call_for_memory(&self, maker: ProcessId) -> Dialled {
        let ask = || async {
            let address = unix_address(self.entry(maker).unix_name)?;
            self.token.ask(&address, &self.hello(Purpose::Memory)).await
        };
        loop {
            let end = match ask().await {
                Ok(answer) => outcome(answer, Purpose::Memory),
                Err(Failure::Io(cause)) => end_for(&cause, true),
                Err(failure) => Some(Dialled::Refused(failure.to_string())),
            };
            if let Some(end) = end {
                return end;
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// What `peer` is waiting for, if it answers soon and is waiting at all.
    pub async fn inquire(&self, peer: ProcessId) -> Option<String> {
        match self.ask_once(peer, Purpose::Inquiry, Duration::from_secs(1)).await? {
            Reply::Waiting(waits) => waits,
            _ => None,
        }
    }

    /// Calls `peer` once, and returns its reply if that comes within `limit`.
    pub async fn ask_once(
        &self,
        peer: ProcessId,
        purpose: Purpose,
        limit: Duration,
    ) -> Option<Reply> {
        let hello = self.hello(purpose);
        let address =
            Some(self.entry(peer).card_for(self.own(), 0)).filter(|_| self.may_reach(peer))?.into();
        let (_, reply) = timeout(limit, self.token.ask(&address, &hello)).await.ok()?.ok()?;
        Some(reply)
    }

    async fn connect(&self, routes: &[Route]) -> Result<(Socket, Route), Dialled> {
        let period = RETRY + self.round_trip();
        let mut tries = JoinSet::new();
        for (count, &route) in routes.iter().cycle().enumerate() {
            let limit = if count % PATIENT_TRIES == 0 { PATIENCE + period } else { 2 * period };
            tries.spawn(async move {
                let target = route.target.into();
                (timeout(limit, Socket::connect_from(route.source, &target)).await, route)
            });
            let next = Instant::now() + period;
            while let Ok(Some(Ok((tried, route)))) = timeout_at(next, tries.join_next()).await {
                match tried {
                    Ok(Ok(socket)) => return Ok((socket, route)),
                    Ok(Err(cause)) => end_for(&cause, route.is_sure).map_or(Ok(()), Err)?,
                    Err(_) => {}
                }
            }
            tokio::time::sleep_until(next).await;
        }
        Err(Dialled::Unneeded)
    }

    fn routes(&self, peer: ProcessId, card: usize) -> impl Iterator<Item = Route> {
        let own = self.own();
        let entry = self.entry(peer);
        let source = (!card.is_multiple_of(own.card_count())).then(|| own.card(card).ip());
        let is_sure = card == 0 && self.reaches(peer);
        let is_local = entry.address.ip() == own.address.ip();
        let forwarded = entry.forwarded_from.filter(|_| card == 0 && !is_local);
        let listed = Route {
            card,
            source,
            target: entry.card_for(own, card),
            is_sure: is_sure && forwarded.is_none(),
        };
        [listed].into_iter().chain(forwarded.map(|target| Route { target, is_sure, ..listed }))
    }

    fn hello(&self, purpose: Purpose) -> Hello {
        Hello::Member { job: self.shared.table.job, process: self.shared.links.me, purpose }
    }

    fn own(&self) -> &Peer {
        self.entry(self.shared.links.me)
    }

    fn entry(&self, process: ProcessId) -> &Peer {
        &self.shared.table.peers[process.0]
    }
}

/// Returns `None` if the call should be made again.
fn outcome((socket, reply): (Socket, Reply), purpose: Purpose) -> Option<Dialled> {
    match reply {
        Reply::Welcome => Some(Dialled::Connected(socket, purpose)),
        Reply::Busy => None,
        Reply::OutOfFiles => Some(Dialled::PeerExhausted),
        Reply::GivenUp => Some(Dialled::GivenUp),
        _ => Some(Dialled::Refused("another job holds its port".into())),
    }
}

/// The same. A process that is out of descriptors must not take that for another's silence.
fn end_for(cause: &io::Error, is_sure: bool) -> Option<Dialled> {
    if is_out_of_files(cause) {
        return Some(Dialled::Exhausted);
    }
    let is_refused = is_sure && cause.kind() == io::ErrorKind::ConnectionRefused;
    is_refused.then(|| Dialled::Refused(cause.to_string()))
}
