//! The decisions of the bootstrap root, rank 0, while a job forms: who may join, and at which address.

use super::{
    message::{Applicant, Peer, Refusal},
    neighbours::{cores_per_rank, fit_shared_memory},
};
use crate::{error::listed, limits::OUT_OF_FILES, topology::Rank};
use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

impl Applicant {
    /// What this rank is told by an elastic job that holds its port.
    pub fn refusal_of_started_job(&self, port: u16) -> Refusal {
        Refusal::Stranger(format!(
            "port {port} is busy with an elastic job that has already started: to join it, start {} with \
             TIERCE_JOIN, or with `tierce run --join`",
            self.rank
        ))
    }

    pub fn out_of_files(&self) -> Refusal {
        // It may have no port, and may not know its address yet.
        let text = match self.address.ip() {
            ip if ip.is_unspecified() => format!("{} cannot join: {OUT_OF_FILES}", self.rank),
            ip => format!("{} ({ip}) cannot join: {OUT_OF_FILES}", self.rank),
        };
        Refusal::Unable(self.rank, text)
    }

    /// Whether `other` means the same job as this rank.
    pub fn check(&self, other: &Self) -> Result<(), Refusal> {
        let we = self.rank;
        let they = format!("{} ({})", other.rank, other.address);
        if other.identity != self.identity {
            return Err(Refusal::Stranger(format!(
                "port {} is in use by another job, or another try at it: {we} there belongs to \
                 {:?}, and {they} to {:?}",
                self.address.port(),
                self.identity,
                other.identity
            )));
        }
        let mut entries = self.endpoints.iter().zip(&other.endpoints).enumerate();
        let conflict = if other.world_size != self.world_size || other.rank.0 >= self.world_size {
            let size = if self.endpoints.is_empty() { "WORLD_SIZE" } else { "the list's length" };
            let ours = self.world_size;
            let theirs = other.world_size;
            format!("the world's size ({size}): it is {ours} on {we}, and {theirs} on {they}")
        } else if let Some((place, (ours, theirs))) = entries.find(|(_, (a, b))| !a.agrees_with(b))
        {
            format!(
                "the list of endpoints: entry {place} is {ours} on {we}, and {theirs} on {they}"
            )
        } else {
            return Ok(());
        };
        Err(Refusal::Conflict(other.rank, format!("the ranks disagree on {conflict}")))
    }
}

pub(crate) struct Root {
    own: Applicant,
    /// By rank, each with the address of rank 0 that it reached. Rank 0's own stays empty.
    clients: Vec<Option<(Applicant, IpAddr)>>,
    /// The ranks that have joined and then left.
    departed: HashSet<Rank>,
}

impl Root {
    pub fn new(own: Applicant) -> Self {
        Self { clients: vec![None; own.world_size], departed: HashSet::new(), own }
    }

    pub fn own(&self) -> &Applicant {
        &self.own
    }

    pub fn applicant(&self, rank: Rank) -> Option<&Applicant> {
        if rank.0 == 0 {
            Some(&self.own)
        } else {
            self.clients[rank.0].as_ref().map(|client| &client.0)
        }
    }

    pub fn admit(&mut self, applicant: Applicant, reached: IpAddr) -> Result<(), Refusal> {
        self.own.check(&applicant)?;
        if applicant.is_out_of_files {
            return Err(applicant.out_of_files());
        }
        let rank = applicant.rank;
        // The same application comes again if its connection has broken.
        let is_other = |first: &&Applicant| rank.0 == 0 || first.unix_name != applicant.unix_name;
        if let Some(first) = self.applicant(rank).filter(is_other) {
            return Err(Refusal::Conflict(
                rank,
                format!(
                    "{rank} joined twice, from {} and from {}: two processes were given that rank, two \
                 jobs use port {}, or a rank is left from an earlier try",
                    first.address,
                    applicant.address,
                    self.own.address.port()
                ),
            ));
        }
        self.clients[rank.0] = Some((applicant, reached));
        Ok(())
    }

    pub fn vacate(&mut self, rank: Rank) {
        self.clients[rank.0] = None;
        self.departed.insert(rank);
    }

    pub fn missing(&self) -> impl Iterator<Item = Rank> {
        (1..self.clients.len()).filter(|&rank| self.clients[rank].is_none()).map(Rank)
    }

    /// `impatient` is the rank whose time ran out, after it had `waited` here.
    pub fn give_up(&self, impatient: Rank, waited: Duration) -> Refusal {
        let name = |rank: Rank| match self.own.endpoints.get(rank.0) {
            Some(endpoint) => format!("{rank} ({endpoint})"),
            None => rank.to_string(),
        };
        let (left, absent): (Vec<_>, Vec<_>) =
            self.missing().partition(|rank| self.departed.contains(rank));
        let groups = [(absent, "never joined"), (left, "joined and then left")].into_iter();
        let groups = groups.filter(|(ranks, _)| !ranks.is_empty()).map(|(ranks, story)| {
            format!("{}, which {story}", listed(ranks.into_iter().map(name)))
        });
        let limit = match impatient {
            Rank(0) => "TIERCE_TIMEOUT".into(),
            client => format!("what was left of TIERCE_TIMEOUT on {client}"),
        };
        let text = format!(
            "timed out after {:.1}s ({limit}): missing {}",
            waited.as_secs_f64(),
            groups.collect::<Vec<_>>().join(", and ")
        );
        Refusal::Missing(self.missing().collect(), text)
    }

    /// Everyone's place, once nobody is missing. Sites have yet to be found.
    pub fn peers(&self) -> Vec<Peer> {
        let everyone = || (0..self.clients.len()).filter_map(|rank| self.applicant(Rank(rank)));
        let machines: Vec<_> = everyone().map(|applicant| &applicant.machine).collect();
        let root_ip = self.root_ip();
        let peer = |(applicant, cores_per_rank): (&Applicant, f32)| {
            let Applicant { mut address, more_cards, machine, unix_name, .. } = applicant.clone();
            if applicant.provisional && (!root_ip.is_loopback() || address.ip().is_unspecified()) {
                address.set_ip(root_ip);
            }
            Peer {
                address,
                more_cards,
                inner_address: applicant.inner_address,
                is_hidden: false,
                blocked_callers: Vec::new(),
                forwarded_from: if applicant.rank.0 == 0 {
                    self.forwarding_address()
                } else {
                    None
                },
                site: 0,
                memory_domain: machine.memory_domain,
                cores_per_rank,
                unix_name,
            }
        };
        let mut peers: Vec<_> = everyone().zip(cores_per_rank(&machines)).map(peer).collect();
        fit_shared_memory(&mut peers, &machines);
        peers
    }

    /// An address that some rank has called, and that NAT has turned into one of rank 0's own.
    fn forwarding_address(&self) -> Option<SocketAddr> {
        let mut clients = self.clients.iter().flatten().filter(|_| self.own.provisional);
        clients.find_map(|(client, reached)| client.called.filter(|called| called.ip() != *reached))
    }

    /// The address at which other machines reach rank 0, or a loopback one if there are none.
    fn root_ip(&self) -> IpAddr {
        let clients = || self.clients.iter().flatten();
        let given = (!self.own.provisional).then(|| self.own.address.ip());
        let outside = clients().map(|client| client.1).find(|reached| !reached.is_loopback());
        let neighbour =
            clients().find(|client| client.0.provisional).map(|client| client.0.address.ip());
        let reached = clients().map(|client| client.1).next();
        given.or(outside).or(neighbour).or(reached).unwrap_or(self.own.address.ip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's own address, then the one that it reached. Loopback and wildcard are guesses.
    fn addresses(ranks: &[(&str, &str)]) -> Vec<String> {
        let applicant = |rank: usize| {
            let ip: IpAddr = ranks[rank].0.parse().unwrap();
            Applicant {
                identity: String::new(),
                rank: Rank(rank),
                world_size: ranks.len(),
                endpoints: Vec::new(),
                address: (ip, 1).into(),
                provisional: ip.is_loopback() || ip.is_unspecified(),
                more_cards: Vec::new(),
                site: None,
                round_trip: Duration::ZERO,
                called: None,
                inner_address: None,
                machine: Default::default(),
                unix_name: 0,
                patience: Duration::ZERO,
                is_out_of_files: false,
            }
        };
        let mut root = Root::new(applicant(0));
        (1..ranks.len())
            .for_each(|r| root.admit(applicant(r), ranks[r].1.parse().unwrap()).unwrap());
        root.peers().iter().map(|peer| peer.address.ip().to_string()).collect()
    }

    #[test]
    fn ranks_that_came_over_loopback_advertise_the_address_that_the_others_reached() {
        let ranks = [("0.0.0.0", ""), ("127.0.0.1", "127.0.1.1"), ("10.0.0.2", "10.0.0.1")];
        assert_eq!(addresses(&ranks), ["10.0.0.1", "10.0.0.1", "10.0.0.2"]);
    }

    #[test]
    fn a_job_on_one_machine_is_one_node_whatever_its_name_resolves_to() {
        assert_eq!(addresses(&[("0.0.0.0", ""), ("127.0.0.1", "127.0.1.1")]), ["127.0.0.1"; 2]);
    }
}
