//! The part of every rank but rank 0 in forming a job: it finds rank 0, and applies for its place.

use super::{
    candidates::{Candidate, Likelihood},
    invitation::{Invitation, Progress, RootAddress},
    message::{AddressTable, Applicant, Hello, Probe, Refusal, Reply},
    probing::find_nearest,
    reach::find_unreachable,
    search::{Outcome, SILENCE, Search},
};
use crate::{
    error::{Error, Result},
    limits::is_out_of_files,
    net::{Failure, Socket, set_zone},
    observe::log_aside,
    topology::Rank,
};
use std::{cell::RefCell, io, time::Duration};
use tokio::time::{Instant, sleep, timeout_at};

/// How long past its timeout a rank waits for rank 0 to say who is missing.
pub(super) const GRACE: Duration = Duration::from_millis(1500);
/// Where the refusal may be another job's, rank 0 has this long to answer elsewhere.
const DOUBT: Duration = Duration::from_secs(5);
const FIRST_WARNING: Duration = Duration::from_secs(10);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// Why rank 0 has not been found so far.
struct Problem {
    text: String,
    /// Whether someone has answered, which says more than an address that refuses.
    is_telling: bool,
}

struct Application<'a> {
    invitation: &'a Invitation,
    me: &'a Applicant,
    deadline: Instant,
    /// `None` while rank 0 has this application.
    problem: &'a RefCell<Option<Problem>>,
    /// When a refusal was first heard that may be another job's.
    first_refusal: Option<Instant>,
}

impl Invitation {
    pub(super) async fn apply(
        &self,
        me: &Applicant,
        deadline: Instant,
        tell: impl Fn(Progress),
    ) -> Result<AddressTable> {
        let problem = &RefCell::new(None);
        let application =
            Application { invitation: self, me, deadline, problem, first_refusal: None };
        let root = self.describe_root();
        let warn = async {
            sleep(FIRST_WARNING).await;
            loop {
                if let Some(Problem { text, .. }) = &*problem.borrow() {
                    log_aside!(WARN, "{} is waiting for rank 0 ({root}): {text}", self.rank);
                }
                sleep(WARNING_PERIOD).await;
            }
        };
        let outcome = tokio::select! {
            outcome = application.run(tell) => outcome?,
            never = warn => never,
        };
        outcome.ok_or_else(|| {
            let problem = problem.take().map_or("it did not answer".into(), |problem| problem.text);
            let waited = self.timeout;
            let text = format!(
                "timed out after {waited:.1?} (TIERCE_TIMEOUT): missing rank 0 ({root}): {problem}"
            );
            Refusal::Missing(vec![Rank(0)], text).into()
        })
    }

    fn describe_root(&self) -> String {
        match &self.root_address {
            RootAddress::Listed(list) => list[0].to_string(),
            RootAddress::Master { hosts, ports } if hosts.len() == 1 => {
                format!("{}:{}", hosts[0], ports[0])
            }
            RootAddress::Master { hosts, ports } => {
                format!("{}:{}, or on another of the step's nodes", hosts[0], ports[0])
            }
            RootAddress::Published { addresses, port, .. } => {
                let outside = addresses.iter().find(|ip| !ip.is_loopback()).or(addresses.first());
                let host = outside.map(ToString::to_string).unwrap_or_default();
                format!("{host}:{port}, as the store has it")
            }
        }
    }
}

impl Application<'_> {
    /// Returns `None` once the time has run out.
    async fn run(mut self, tell: impl Fn(Progress)) -> Result<Option<AddressTable>> {
        let Invitation { root_address, token, .. } = self.invitation;
        let mut search = Search::new(root_address, token);
        self.note(SILENCE, false);
        tell(Progress::Searching);
        while Instant::now() < self.deadline
            && let Ok(outcome) = timeout_at(self.deadline, search.next()).await
        {
            let (candidate, socket) = match outcome {
                Outcome::Found(candidate, socket) => (candidate, socket),
                Outcome::Failed(candidate, failure) => {
                    self.judge_failure(candidate, &failure)?;
                    continue;
                }
                Outcome::Unresolved(cause) if is_out_of_files(&cause) => {
                    return Err(self.me.out_of_files().into());
                }
                Outcome::Unresolved(cause) => {
                    self.note(format!("its name does not resolve: {cause}"), false);
                    continue;
                }
            };
            log_aside!(DEBUG, "applying to rank 0 at {}", candidate.address);
            search.hang_up();
            self.problem.take();
            tell(Progress::Connected);
            match timeout_at(self.deadline + GRACE, self.converse(socket)).await {
                Ok(Ok(Reply::AddressTable(table))) if table.peers.len() == self.me.world_size => {
                    return Ok(Some(table));
                }
                Ok(Ok(reply)) => self.judge_reply(candidate, reply, &mut search)?,
                Ok(Err(cause)) => self.note(cause.to_string(), false),
                Err(_) => {}
            }
            tell(Progress::Searching);
        }
        Ok(None)
    }

    fn note(&self, text: impl Into<String>, is_telling: bool) {
        let mut problem = self.problem.borrow_mut();
        if is_telling || problem.as_ref().is_none_or(|known| !known.is_telling) {
            *problem = Some(Problem { text: text.into(), is_telling });
        }
    }

    /// Fails unless rank 0 may yet answer, there or elsewhere.
    fn judge_failure(&mut self, candidate: Candidate, failure: &Failure) -> Result<()> {
        let is_final = match (failure, candidate.likelihood) {
            (Failure::Io(cause), _) if is_out_of_files(cause) => {
                return Err(self.me.out_of_files().into());
            }
            (Failure::Io(_), _) | (_, Likelihood::Possible) => false,
            (_, Likelihood::Certain) => true,
            (Failure::NotTierce, _) => false,
            // Then the whole token came from the store, and only an old value there can be wrong.
            (Failure::Token, _) if self.is_published() && !self.invitation.token.encrypts() => {
                false
            }
            (Failure::Token, _) => self.is_beyond_doubt(),
            _ => true,
        };
        if is_final {
            let Candidate { address, .. } = candidate;
            let rank = self.me.rank;
            return Err(Error::join(format!(
                "{rank} was refused by rank 0 ({address}): {failure}"
            )));
        }
        if candidate.likelihood != Likelihood::Possible {
            self.note(failure.to_string(), !matches!(failure, Failure::Io(_)));
        }
        Ok(())
    }

    /// The same, for a process that has proved the token but given no place.
    fn judge_reply(&mut self, at: Candidate, reply: Reply, search: &mut Search) -> Result<()> {
        // Rank 0 may then listen beside whoever has answered.
        let has_other_ports = match &self.invitation.root_address {
            RootAddress::Listed(_) => false,
            RootAddress::Master { ports, .. } => ports.len() > 1,
            RootAddress::Published { .. } => true,
        };
        if has_other_ports || matches!(reply, Reply::Refused(_)) {
            search.set_aside(at.address);
        }
        match reply {
            Reply::Refused(Refusal::Stranger(reason)) => {
                let is_final = match at.likelihood {
                    Likelihood::Certain => true,
                    Likelihood::Likely => !has_other_ports && self.is_beyond_doubt(),
                    Likelihood::Possible => false,
                };
                if is_final {
                    return Err(Refusal::Stranger(reason).into());
                }
                self.note(reason, true);
            }
            Reply::Refused(refusal) => return Err(refusal.into()),
            _ => self.note(
                "an earlier job, or another live context in this process, holds its port",
                false,
            ),
        }
        Ok(())
    }

    fn is_published(&self) -> bool {
        matches!(self.invitation.root_address, RootAddress::Published { .. })
    }

    fn is_beyond_doubt(&mut self) -> bool {
        self.first_refusal.get_or_insert_with(Instant::now).elapsed() >= DOUBT
    }

    /// Applies, makes the measurements that rank 0 asks for, and returns its answer.
    async fn converse(&self, socket: Socket) -> io::Result<Reply> {
        socket.keep_alive();
        let mut me = self.me.clone();
        me.called = socket.peer_address();
        me.round_trip = socket.least_round_trip().unwrap_or_default();
        me.patience = self.deadline.saturating_duration_since(Instant::now());
        if let Some(route) = socket.local_address().map(|local| local.ip())
            && me.provisional
        {
            me.provisional = route.is_loopback();
            if !route.is_loopback() || me.address.ip().is_unspecified() {
                me.address.set_ip(route);
            }
        }
        let zone = socket.zone().unwrap_or(0);
        let zoned = |mut probe: Probe| {
            probe.targets.iter_mut().for_each(|target| set_zone(target, zone));
            probe
        };
        socket.send(&Hello::Join(Box::new(me))).await?;
        loop {
            match socket.receive(&mut Vec::new()).await? {
                Reply::Measure(probe) => socket.send(&find_nearest(zoned(probe)).await).await?,
                Reply::Reach(probe) => socket.send(&find_unreachable(zoned(probe)).await).await?,
                Reply::AddressTable(mut table) => {
                    table.peers.iter_mut().for_each(|peer| peer.set_zone(zone));
                    return Ok(Reply::AddressTable(table));
                }
                reply => return Ok(reply),
            }
        }
    }
}
