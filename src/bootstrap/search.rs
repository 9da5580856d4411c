//! Finds rank 0 among its candidate addresses. They are called side by side, so one that leads nowhere
//! holds up no other.

use super::{
    candidates::{Candidate, Candidates},
    invitation::RootAddress,
};
use crate::{
    net::{Failure, Socket, Token},
    observe::log_aside,
};
use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    net::SocketAddr,
    time::Duration,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until, timeout, timeout_at},
};

/// For this long in each round, an address is called only once the better ones have failed. That
/// spares rank 0 a call on each of its addresses from every rank.
pub(super) const HEAD_START: Duration = Duration::from_millis(30);
/// The pause between rounds grows to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// TCP would wait ever longer between its own tries, so a call is made anew after this long.
pub(super) const CONNECT_PATIENCE: Duration = Duration::from_secs(4);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(20);
/// Once rank 0 has answered, a better address still gets this long if it is on the wanted network or
/// has connected. That outlasts one lost packet.
const GRACE: Duration = Duration::from_millis(1500);
/// Bytes that are changed on the way look like a refusal, but not time after time.
const HANDSHAKE_TRIES: u32 = 3;

pub(super) const SILENCE: &str =
    "it did not answer: a firewall may be in the way, or another program may hold that port";

pub(super) enum Outcome {
    /// Whoever is there has proved the token.
    Found(Candidate, Socket),
    Failed(Candidate, Failure),
    Unresolved(io::Error),
}

pub(super) struct Search<'a> {
    candidates: Candidates<'a>,
    token: &'a Token,
    /// This round's candidates, and those of them that have yet to be called.
    round: Vec<Candidate>,
    uncalled: VecDeque<Candidate>,
    round_start: Instant,
    pause: Duration,
    calls: JoinSet<(Candidate, Result<Socket, Failure>)>,
    ringing: HashSet<SocketAddr>,
    /// Where another process has answered, and when. These come last, in that order.
    set_aside: HashMap<SocketAddr, Instant>,
}

impl<'a> Search<'a> {
    pub fn new(root: &'a RootAddress, token: &'a Token) -> Self {
        Self {
            candidates: Candidates::new(root),
            token,
            round: Vec::new(),
            uncalled: VecDeque::new(),
            round_start: Instant::now(),
            pause: Duration::ZERO,
            calls: JoinSet::new(),
            ringing: HashSet::new(),
            set_aside: HashMap::new(),
        }
    }

    pub fn set_aside(&mut self, address: SocketAddr) {
        self.set_aside.insert(address, Instant::now());
    }

    /// Calls the candidates round after round, since rank 0 may start last, and returns as each call ends.
    pub async fn next(&mut self) -> Outcome {
        loop {
            if let Some(candidate) = self.uncalled.pop_front() {
                self.start_call(candidate);
            }
            let until =
                self.round_start + if self.uncalled.is_empty() { self.pause } else { HEAD_START };
            match timeout_at(until, self.calls.join_next()).await {
                Ok(Some(Ok((candidate, called)))) => {
                    self.ringing.remove(&candidate.address);
                    return match called {
                        Ok(socket) => self.improve_on(candidate, socket).await,
                        Err(failure) => Outcome::Failed(candidate, failure),
                    };
                }
                _ if !self.uncalled.is_empty() => {}
                _ => {
                    if let Err(cause) = self.start_round().await {
                        return Outcome::Unresolved(cause);
                    }
                }
            }
        }
    }

    async fn start_round(&mut self) -> io::Result<()> {
        sleep_until(self.round_start + self.pause).await;
        self.pause = (self.pause * 3 / 2).clamp(Duration::from_millis(2), LONGEST_PAUSE);
        let round = self.candidates.next_round().await;
        self.round_start = Instant::now();
        self.round = round?;
        self.round.sort_by_key(|candidate| self.set_aside.get(&candidate.address).copied());
        let is_idle = |candidate: &&Candidate| !self.ringing.contains(&candidate.address);
        self.uncalled = self.round.iter().filter(is_idle).copied().collect();
        Ok(())
    }

    fn start_call(&mut self, candidate: Candidate) {
        self.ringing.insert(candidate.address);
        let call = call(self.token.clone(), candidate.address, CONNECT_PATIENCE);
        self.calls.spawn(async move {
            (candidate, timeout(HANDSHAKE_PATIENCE, call).await.unwrap_or_else(|_| Err(silence())))
        });
    }

    /// Rank 0 is listening now, though it may not have been when the better addresses were called. They
    /// get another call, so that all ranks take the same network.
    async fn improve_on(&mut self, found: Candidate, socket: Socket) -> Outcome {
        let round_trip = socket.least_round_trip().unwrap_or_default();
        let better: Vec<_> = self.round.iter().take_while(|c| c.address != found.address).collect();
        let mut calls = JoinSet::new();
        for (place, candidate) in better.iter().enumerate() {
            let is_worth_waiting =
                candidate.is_wanted || self.set_aside.contains_key(&found.address);
            let patience = if is_worth_waiting { GRACE } else { HEAD_START } + 2 * round_trip;
            let call = call(self.token.clone(), candidate.address, patience);
            calls.spawn(async move { (place, timeout(GRACE + 8 * round_trip, call).await) });
        }
        let mut open: HashSet<_> = (0..better.len()).collect();
        let mut best = (better.len(), socket);
        while open.iter().any(|&place| place < best.0)
            && let Some(Ok((place, called))) = calls.join_next().await
        {
            open.remove(&place);
            if let Ok(Ok(socket)) = called
                && place < best.0
            {
                best = (place, socket);
            }
        }
        let (place, socket) = best;
        let chosen = better.get(place).map_or(found, |&&candidate| candidate);
        if let Some(wanted) = better[..place].iter().find(|c| c.is_wanted && !chosen.is_wanted) {
            log_aside!(
                WARN,
                "rank 0 does not answer at {}, so data will take the network of {}",
                wanted.address,
                chosen.address
            );
        }
        Outcome::Found(chosen, socket)
    }

    /// Ends the calls to other addresses, which would only hold descriptors here and at rank 0.
    pub fn hang_up(&mut self) {
        self.calls = JoinSet::new();
        self.ringing.clear();
        self.uncalled.clear();
    }
}

/// `patience` is for each connection.
pub(super) async fn call(
    token: Token,
    address: SocketAddr,
    patience: Duration,
) -> Result<Socket, Failure> {
    let mut tries = 1;
    loop {
        let connected = timeout(patience, Socket::connect(&address.into())).await;
        let socket = connected.map_err(|_| silence())??;
        match token.shake_hands(socket).await {
            Err(_) if tries < HANDSHAKE_TRIES => tries += 1,
            outcome => return outcome,
        }
    }
}

fn silence() -> Failure {
    io::Error::other(SILENCE).into()
}
