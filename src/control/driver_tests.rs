//! Whom a running job lets in.

use super::*;
use crate::{
    control::{Invitation, Job, Venue, message::Roster},
    topology::Host,
};
use socket2::{Domain, Type};
use std::net::{Ipv4Addr, SocketAddr};

/// Two ranks in this process.
fn running_job(token: &Token) -> [Arc<Job>; 2] {
    // While this is bound the kernel lends the port to nobody, yet rank 0 can listen on it.
    let reservation = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    reservation.set_reuse_address(true).unwrap();
    reservation.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = reservation.local_addr().unwrap().as_socket().unwrap().port();
    let join = |rank| {
        let invitation = Invitation {
            identity: String::new(),
            token: token.clone(),
            rank: Rank(rank),
            world_size: 2,
            venue: Venue::Master(Host::localhost(), port),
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
    let token = Token::new("secret");
    let ranks = running_job(&token);
    let Roster { job, seats, .. } = &ranks[0].shared.roster;
    for (job, rank, welcome) in
        [(*job, 1, true), (!job, 1, false), (*job, 0, false), (*job, 2, false)]
    {
        let hello = Hello::Member { job, rank: Rank(rank), purpose: Purpose::Link(ContextId(7)) };
        let (_, reply) = token.ask(&seats[0].address.into(), &hello).await.unwrap();
        assert_eq!(matches!(reply, Reply::Welcome), welcome, "{hello:?} got {reply:?}");
    }
}
