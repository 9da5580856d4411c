//! Whom a running job lets in.

use super::Job;
use crate::{
    bootstrap::{AddressTable, Hello, Invitation, Purpose, Reply, RootAddress, WaitList},
    net::Token,
    topology::{Host, ProcessId, Rank},
};
use socket2::{Domain, Type};
use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

/// Two ranks in this process.
fn running_job(token: &Token) -> [Arc<Job>; 2] {
    // While this is bound the kernel lends the port to nobody, yet rank 0 can listen on it.
    let reservation = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    reservation.set_reuse_address(true).unwrap();
    reservation.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = reservation.local_addr().unwrap().as_socket().unwrap().port();
    let join = |rank| {
        let invitation = Invitation {
            more_cards: Vec::new(),
            public_address: None,
            ports: None,
            site: None,
            identity: String::new(),
            token: token.clone(),
            rank: Rank(rank),
            world_size: 2,
            root_address: RootAddress::Master { hosts: vec![Host::localhost()], ports: vec![port] },
            agent: None,
            is_growth: false,
            wait_list: WaitList::new(port),
            interface: Some(Ipv4Addr::LOCALHOST.into()),
            timeout: Duration::from_secs(60),
            peer_timeout: Duration::from_secs(60),
        };
        std::thread::spawn(|| Job::join(invitation, tracing::Dispatch::none(), |_| Ok(())).unwrap())
    };
    [0, 1].map(join).map(|thread| thread.join().unwrap())
}

#[tokio::test]
async fn only_another_rank_of_this_job_is_welcome() {
    let token = Token::new("secret", false);
    let ranks = running_job(&token);
    let AddressTable { job, peers, .. } = &ranks[0].shared.table;
    for (job, rank, welcome) in
        [(*job, 1, true), (!job, 1, false), (*job, 0, false), (*job, 2, false)]
    {
        let hello = Hello::Member { job, process: ProcessId(rank), purpose: Purpose::Ping };
        let (_, reply) = token.ask(&peers[0].address.into(), &hello).await.unwrap();
        assert_eq!(matches!(reply, Reply::Welcome), welcome, "{hello:?} got {reply:?}");
    }
}
