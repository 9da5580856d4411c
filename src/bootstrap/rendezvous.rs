//! Forms a job: every rank listens, then applies to rank 0, which answers all with the address table.

use super::{
    invitation::{Invitation, RootAddress},
    listening::Listener,
    machine::Machine,
    message::{AddressTable, Applicant, Hello, Refusal, Reply},
    probing::{find_nearest, measure_sites, patience_for},
    reach::{check_reach, find_unreachable},
    root::Root,
    sites::{Claim, Finder, LONGEST_ROUND_TRIP},
};
use crate::{
    error::{Error, Result},
    net::{Failure, Socket, admit, encode, random, unix_address},
    observe::log_aside,
    topology::{Endpoint, Host, Rank},
    transport::can_share_memory,
};
use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout_at},
};

/// How long rank 0 stays to tell latecomers why the job failed.
const LINGER: Duration = Duration::from_secs(2);
/// How long past its timeout a rank waits for rank 0 to say who is missing.
const GRACE: Duration = Duration::from_millis(1500);
/// A rank gives up at so many failed handshakes.
const MAX_REFUSALS: u32 = 3;
const LONGEST_RETRY: Duration = Duration::from_millis(250);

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
    pub(crate) async fn join(&self, listening: impl FnOnce(u16)) -> Result<Formed> {
        let deadline = Instant::now() + self.timeout;
        let (sender, mut arrivals) = mpsc::channel(64);
        let serve =
            |listener| drop(tokio::spawn(admit(self.token.clone(), listener, sender.clone())));
        let Listener { socket, address, is_provisional: provisional, inner_address } =
            self.listen()?;
        serve(socket);
        let mut more_cards = Vec::new();
        for &card in &self.more_cards {
            let listener = self.listen_on_card(card)?;
            more_cards.push(listener.address);
            serve(listener.socket);
        }
        listening(address.port());
        let unix_name = random();
        let unix = unix_address(unix_name).and_then(|address| Socket::listen(&address));
        let machine = Machine::here(unix.is_ok() && can_share_memory());
        unix.map(serve).ok();
        let me = Applicant {
            identity: self.identity.clone(),
            rank: self.rank,
            world_size: self.world_size,
            endpoints: if let RootAddress::Listed(list) = &self.root_address {
                list.clone()
            } else {
                Vec::new()
            },
            address,
            provisional,
            inner_address,
            more_cards,
            site: self.site.clone(),
            round_trip: Duration::ZERO,
            called: None,
            machine,
            unix_name,
            patience: self.timeout,
        };
        let mut early = Vec::new();
        let (table, processes) = if self.rank.0 == 0 {
            self.serve_as_root(Root::new(me.clone()), &mut arrivals, deadline).await?
        } else {
            tokio::select! {
                table = self.apply(&me, deadline) => (table?, HashMap::new()),
                conflict = hold_calls(&me, &mut arrivals, &mut early) => return Err(conflict.into()),
            }
        };
        Ok(Formed { me, table, processes, arrivals, early })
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
        if let Refusal::Conflict(..) = refusal {
            let leave = Instant::now() + LINGER;
            while let Ok(Some((socket, _))) = timeout_at(leave, arrivals.recv()).await {
                let _ = socket.write_now(&reply);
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

    /// Calls rank 0 until it answers, since it may start last.
    async fn apply(&self, me: &Applicant, deadline: Instant) -> Result<AddressTable> {
        let (host, port) = match &self.root_address {
            RootAddress::Listed(list) => (list[0].host.clone(), list[0].address.port()),
            RootAddress::Master(host, port) => (host.clone(), *port),
            RootAddress::Published(addresses, port) => (self.choose(addresses, *port).await, *port),
        };
        let mut problem = String::from("it did not answer");
        let mut pause = Duration::from_millis(2);
        let mut refusals = 1;
        let mut warning = Instant::now() + Duration::from_secs(10);
        while Instant::now() < deadline {
            match timeout_at(deadline + GRACE, self.apply_once(me, &host, port, deadline)).await {
                Ok(Ok(Reply::AddressTable(table))) if table.peers.len() == self.world_size => {
                    return Ok(table);
                }
                Ok(Ok(Reply::Refused(refusal))) => return Err(refusal.into()),
                Ok(Ok(_)) => {
                    problem =
                        "an earlier job, or another live context in this process, holds its port"
                            .into()
                }
                Ok(Err(Failure::Io(cause))) => problem = cause.to_string(),
                // Bytes that are changed on the way look the same, but not time after time.
                Ok(Err(failure)) if refusals < MAX_REFUSALS => {
                    refusals += 1;
                    problem = failure.to_string();
                }
                Ok(Err(failure)) => {
                    return Err(Error::join(format!(
                        "{} was refused by rank 0 ({host}:{port}): {failure}",
                        self.rank
                    )));
                }
                Err(_) => problem = "it did not answer: another program may hold that port".into(),
            }
            if Instant::now() >= warning {
                log_aside!(WARN, "{} is waiting for rank 0 ({host}:{port}): {problem}", self.rank);
                warning += Duration::from_secs(60);
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_RETRY);
        }
        let waited = self.timeout;
        let text = format!(
            "timed out after {waited:.1?} (TIERCE_TIMEOUT): missing rank 0 ({host}:{port}): {problem}"
        );
        Err(Refusal::Missing(vec![Rank(0)], text).into())
    }

    /// The first address that answers with the token. On another machine, a `docker0` does not.
    async fn choose(&self, addresses: &[IpAddr], port: u16) -> Host {
        for patience in [1, 10].map(Duration::from_secs) {
            for &ip in addresses {
                let answer = timeout_at(
                    Instant::now() + patience,
                    self.token.call(&SocketAddr::new(ip, port).into()),
                )
                .await;
                if answer.is_ok_and(|socket| socket.is_ok()) {
                    return ip.into();
                }
            }
        }
        addresses.last().map_or_else(Host::localhost, |&ip| ip.into())
    }

    async fn apply_once(
        &self,
        me: &Applicant,
        host: &Host,
        port: u16,
        deadline: Instant,
    ) -> Result<Reply, Failure> {
        // A scheduler may create the name only when rank 0 starts, so it is looked up each time.
        let ip = host
            .resolve()
            .map_err(|cause| io::Error::other(format!("MASTER_ADDR does not resolve: {cause}")))?;
        let socket = self.token.call(&SocketAddr::new(ip, port).into()).await?;
        socket.keep_alive();
        let mut me = me.clone();
        me.called = socket.peer_address();
        me.round_trip = socket.least_round_trip().unwrap_or_default();
        me.patience = deadline.saturating_duration_since(Instant::now());
        if let Some(route) =
            socket.local_address().map(|local| local.ip()).filter(|_| me.provisional)
        {
            me.provisional = route.is_loopback();
            if !route.is_loopback() || me.address.ip().is_unspecified() {
                me.address.set_ip(route);
            }
        }
        socket.send(&Hello::Join(Box::new(me))).await?;
        loop {
            match socket.receive(&mut Vec::new()).await? {
                Reply::Measure(probe) => socket.send(&find_nearest(probe).await).await?,
                Reply::Reach(probe) => socket.send(&find_unreachable(probe).await).await?,
                reply => return Ok(reply),
            }
        }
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
        if let Err(conflict @ Refusal::Conflict(..)) = visitor.check(me) {
            let _ = socket.send(&Reply::Refused(conflict.clone())).await;
            return conflict;
        }
    }
    std::future::pending().await
}
