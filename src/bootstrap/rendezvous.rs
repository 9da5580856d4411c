//! Forms a job: every rank listens, then applies to rank 0, which answers all with the address table.

use super::{
    application::GRACE,
    invitation::{Invitation, Progress, RootAddress},
    listening::Listener,
    machine::Machine,
    message::{AddressTable, Applicant, Hello, Refusal, Reply},
    notes::Charge,
    probing::{measure_sites, patience_for},
    reach::check_reach,
    root::Root,
    sites::{Claim, Finder, LONGEST_ROUND_TRIP},
};
use crate::{
    error::{ErrorKind, Result},
    limits::free_descriptors,
    net::{Socket, admit, encode, random, unix_address},
    observe::log_aside,
    topology::{Endpoint, Rank},
    transport::can_share_memory,
};
use std::{
    collections::{HashMap, HashSet},
    net::Ipv4Addr,
    time::Duration,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

/// How long rank 0 stays to tell latecomers why the job failed.
const LINGER: Duration = Duration::from_secs(2);
/// The descriptors that a rank needs for its listeners, its sleep and its first links. Rank 0 also needs
/// one for each other rank.
const LEAST_FILES: usize = 12;

pub(crate) type Arrivals = mpsc::Receiver<(Socket, Hello)>;

/// A formed job, as one rank sees it.
pub(crate) struct Formed {
    pub me: Applicant,
    pub table: AddressTable,
    /// Known to rank 0 alone.
    pub processes: HashMap<Rank, u64>,
    pub arrivals: Arrivals,
    /// Calls from ranks that had the address table first.
    pub early: Vec<(Socket, Hello)>,
}

struct Client {
    socket: Socket,
    process: u64,
    /// What was left of its timeout when it came.
    patience: Duration,
    deadline: Instant,
}

impl Invitation {
    pub(crate) async fn join(&self, tell: impl Fn(Progress)) -> Result<Formed> {
        let formed = self.form(tell).await;
        if let (Err(error), Some(agent)) = (&formed, &self.agent)
            && agent.has_given(self.rank, self.world_size)
            && !self.is_growth
        {
            let is_late = error.kind() == ErrorKind::Timeout;
            let charge = if is_late { Charge::Absent } else { Charge::Failed };
            agent.accuse(charge, None, error.ranks().iter().copied());
        }
        formed
    }

    async fn form(&self, tell: impl Fn(Progress)) -> Result<Formed> {
        let deadline = Instant::now() + self.timeout;
        let (sender, mut arrivals) = mpsc::channel(64);
        let me = self.open(&sender)?;
        tell(Progress::Listening(me.address.port()));
        let mut early = Vec::new();
        let (table, processes) = if self.rank.0 == 0 {
            self.serve_as_root(Root::new(me.clone()), &mut arrivals, deadline).await?
        } else if me.is_out_of_files {
            // If rank 0 is there, the others hear the cause too.
            let _ = self.apply(&me, deadline.min(Instant::now() + LINGER), tell).await;
            return Err(me.out_of_files().into());
        } else {
            tokio::select! {
                table = self.apply(&me, deadline, tell) => (table?, HashMap::new()),
                conflict = hold_calls(&me, &mut arrivals, &mut early) => return Err(conflict.into()),
            }
        };
        Ok(Formed { me, table, processes, arrivals, early })
    }

    /// Starts this rank's listeners, and describes it. One that is short of descriptors opens only what
    /// it takes to say so.
    fn open(&self, arrivals: &mpsc::Sender<(Socket, Hello)>) -> Result<Applicant> {
        let is_root = self.rank.0 == 0;
        let needed = LEAST_FILES + if is_root { self.world_size } else { 0 };
        let endpoints = match &self.root_address {
            RootAddress::Listed(list) => list.clone(),
            _ => Vec::new(),
        };
        let mut me = Applicant {
            identity: self.identity.clone(),
            rank: self.rank,
            world_size: self.world_size,
            endpoints,
            address: (self.interface.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0).into(),
            provisional: self.interface.is_none(),
            inner_address: None,
            more_cards: Vec::new(),
            site: self.site.clone(),
            round_trip: Duration::ZERO,
            called: None,
            machine: Machine::default(),
            unix_name: random(),
            patience: self.timeout,
            is_out_of_files: free_descriptors() < needed as u64,
        };
        if me.is_out_of_files && !is_root {
            return Ok(me);
        }

        let serve =
            |socket| drop(tokio::spawn(admit(self.token.clone(), socket, arrivals.clone())));
        let Listener { socket, address, is_provisional, inner_address } = self.listen()?;
        serve(socket);
        me.address = address;
        me.provisional = is_provisional;
        me.inner_address = inner_address;
        if me.is_out_of_files {
            return Ok(me);
        }
        for &card in &self.more_cards {
            let listener = self.listen_on_card(card)?;
            me.more_cards.push(listener.address);
            serve(listener.socket);
        }
        let unix = unix_address(me.unix_name).and_then(|address| Socket::listen(&address));
        me.machine = Machine::here(unix.is_ok() && can_share_memory());
        if let Ok(socket) = unix {
            serve(socket);
        }
        Ok(me)
    }

    async fn serve_as_root(
        &self,
        mut root: Root,
        arrivals: &mut Arrivals,
        deadline: Instant,
    ) -> Result<(AddressTable, HashMap<Rank, u64>)> {
        let mut clients = HashMap::<Rank, Client>::new();
        let table = match self.fill(&mut root, &mut clients, arrivals, deadline).await {
            Ok(()) => self.make_table(&root, &clients, deadline).await,
            Err(refusal) => Err(refusal),
        };
        let mut reply = Vec::new();
        encode(&table.clone().map_or_else(Reply::Refused, Reply::AddressTable), &mut reply);
        for client in clients.values() {
            // A client that has died since will be missed as any member would.
            let _ = timeout_at(Instant::now() + GRACE, client.socket.write_all(&reply)).await;
        }
        let processes = clients.iter().map(|(&rank, client)| (rank, client.process));
        let refusal = match table {
            Ok(table) => return Ok((table, processes.collect())),
            Err(refusal) => refusal,
        };
        let mut told: HashSet<_> = clients.into_keys().chain([self.rank]).collect();
        let has_latecomers = |told: &HashSet<Rank>| match refusal {
            // Then nobody knows how many ranks there are.
            Refusal::Conflict(..) => true,
            Refusal::Unable(rank, _) => {
                told.len() + usize::from(!told.contains(&rank)) < self.world_size
            }
            _ => false,
        };
        let leave = Instant::now() + LINGER;
        while has_latecomers(&told)
            && let Ok(Some((socket, hello))) = timeout_at(leave, arrivals.recv()).await
        {
            let _ = socket.write_now(&reply);
            if let Hello::Join(applicant) = hello {
                told.insert(applicant.rank);
            }
        }
        Err(refusal.into())
    }

    async fn make_table(
        &self,
        root: &Root,
        clients: &HashMap<Rank, Client>,
        deadline: Instant,
    ) -> Result<AddressTable, Refusal> {
        let mut peers = root.peers();
        if let Some(zone) = clients.values().find_map(|client| client.socket.zone()) {
            peers.iter_mut().for_each(|peer| peer.set_zone(zone));
        }
        let claim = |rank| {
            let applicant = root.applicant(rank).expect("nobody is missing");
            Claim {
                site: applicant.site.as_deref(),
                round_trip: applicant.round_trip.min(LONGEST_ROUND_TRIP),
            }
        };
        let mut finder = Finder::new(&peers, claim)?;
        let socket_of = |rank| &clients[&rank].socket;
        let deadline = clients.values().map(|client| client.deadline).fold(deadline, Instant::min);
        let deadline = deadline.min(Instant::now() + self.peer_timeout);
        let patience = patience_for(finder.longest_round_trip());
        check_reach(&mut peers, socket_of, patience, deadline).await?;
        measure_sites(&mut finder, &peers, socket_of).await;
        let round_trips = finder.assign(&mut peers);
        log_aside!(DEBUG, "{}", finder.explain(&peers));
        Ok(AddressTable { job: random(), peers, peer_timeout: self.peer_timeout, round_trips })
    }

    /// Admits applicants until none is missing, or until the first of them runs out of patience.
    async fn fill(
        &self,
        root: &mut Root,
        clients: &mut HashMap<Rank, Client>,
        arrivals: &mut Arrivals,
        own_deadline: Instant,
    ) -> Result<(), Refusal> {
        if root.own().is_out_of_files {
            return Err(root.own().out_of_files());
        }
        let mut visits = JoinSet::new();
        let mut round = Instant::now() + Duration::from_secs(1);
        let mut deadline = own_deadline;
        loop {
            if clients.len() + 1 == self.world_size || Instant::now() >= deadline {
                clients
                    .extract_if(|_, client| client.socket.is_closed())
                    .for_each(|(rank, _)| root.vacate(rank));
                deadline =
                    clients.values().map(|client| client.deadline).fold(own_deadline, Instant::min);
                if root.missing().next().is_none() {
                    return Ok(());
                } else if Instant::now() >= deadline {
                    let first = clients.iter().find(|(_, client)| client.deadline == deadline);
                    return Err(match first {
                        Some((&rank, client)) => root.give_up(rank, client.patience),
                        None => root.give_up(self.rank, self.timeout),
                    });
                }
            }
            tokio::select! {
                Some((socket, hello)) = arrivals.recv() => {
                    deadline = admit_client(root, clients, socket, hello).await?.map_or(deadline, |d| d.min(deadline));
                }
                Some(Ok(Some(conflict))) = visits.join_next() => return Err(conflict),
                () = sleep_until(round.min(deadline)) => {
                    round = Instant::now() + Duration::from_secs(2);
                    visits = self.visit_missing(root);
                }
            }
        }
    }

    /// Ranks whose lists start differently would never call, so rank 0 shows them its own.
    fn visit_missing(&self, root: &Root) -> JoinSet<Option<Refusal>> {
        let missing = root.missing().filter_map(|rank| root.own().endpoints.get(rank.0));
        let visit = |endpoint: &Endpoint| {
            let token = self.token.clone();
            let address = endpoint.address.into();
            let hello = Hello::Join(Box::new(root.own().clone()));
            async move {
                match token.ask(&address, &hello).await {
                    Ok((_, Reply::Refused(conflict @ Refusal::Conflict(..)))) => Some(conflict),
                    _ => None,
                }
            }
        };
        missing.take(16).map(visit).collect()
    }
}

/// Gives the new client's deadline, if there is one. Fails if nobody can go on.
async fn admit_client(
    root: &mut Root,
    clients: &mut HashMap<Rank, Client>,
    socket: Socket,
    hello: Hello,
) -> Result<Option<Instant>, Refusal> {
    let (Hello::Join(applicant), Some(reached)) = (hello, socket.local_address()) else {
        let _ = socket.send(&Reply::Later).await;
        return Ok(None);
    };
    let rank = applicant.rank;
    let process = applicant.machine.process;
    let patience = applicant.patience.min(root.own().patience);
    let deadline = Instant::now() + patience;
    if clients.get(&rank).is_some_and(|client| client.socket.is_closed()) {
        clients.remove(&rank);
        root.vacate(rank);
    }
    let Err(refusal) = root.admit(*applicant, reached.ip()) else {
        log_aside!(DEBUG, "{rank} joined");
        clients.insert(rank, Client { socket, process, patience, deadline });
        return Ok(Some(deadline));
    };
    let _ = socket.send(&Reply::Refused(refusal.clone())).await;
    let Refusal::Stranger(reason) = refusal else { return Err(refusal) };
    log_aside!(WARN, "refused a rank: {reason}");
    Ok(None)
}

/// Keeps calls for when the job has formed. Ends only if a visit shows that it never will.
async fn hold_calls(
    me: &Applicant,
    arrivals: &mut Arrivals,
    early: &mut Vec<(Socket, Hello)>,
) -> Refusal {
    while let Some((socket, hello)) = arrivals.recv().await {
        let Hello::Join(visitor) = &hello else {
            early.push((socket, hello));
            continue;
        };
        match visitor.check(me) {
            Err(conflict @ Refusal::Conflict(..))
                if visitor.rank.0 == 0 || !me.endpoints.is_empty() =>
            {
                let _ = socket.send(&Reply::Refused(conflict.clone())).await;
                return conflict;
            }
            // Another rank is searching for rank 0, and has found this one.
            _ => socket.send_now(&Reply::Later),
        }
    }
    std::future::pending().await
}
