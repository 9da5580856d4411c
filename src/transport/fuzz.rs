//! What a peer's bytes can reach on the data path.

use super::{Correspondents, Descriptor, Direction, Peers, Post, Traffic};
use crate::{
    collectives::{Fault, Link, Signature, Trouble},
    element::Wire,
    observe::Meters,
    topology::Rank,
};
use std::{
    cell::Cell,
    io::Write,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    task::Poll,
    time::Duration,
};

/// A peer that has sent some bytes, and gone.
struct Sender(Cell<Option<Descriptor>>, Meters);

impl Sender {
    fn of(bytes: &[u8]) -> Self {
        let (mut theirs, ours) = UnixStream::pair().unwrap();
        theirs.write_all(&bytes[..bytes.len().min(64 << 10)]).unwrap();
        Self(Cell::new(Descriptor::new(|| Ok(ours.into())).ok()), Meters::default())
    }
}

impl Peers for Sender {
    fn connect(&self, _: Rank) -> Poll<Descriptor> {
        self.0.take().map_or(Poll::Pending, Poll::Ready)
    }

    fn is_gone(&self, _: Rank) -> bool {
        true
    }

    fn meters(&self, _: Rank) -> &Meters {
        &self.1
    }

    fn news(&self) -> BorrowedFd<'_> {
        rustix::fs::CWD
    }

    fn may_sleep(
        &self,
        _: Signature,
        _: Duration,
        _: impl Iterator<Item = Rank>,
    ) -> Result<Duration, Fault> {
        Ok(Duration::ZERO)
    }
}

impl Correspondents for (Sender, Direction) {
    fn dial(&self, _: Rank) {}

    fn collect(&self, mut each: impl FnMut(Rank, Direction, Descriptor)) {
        self.0.0.take().into_iter().for_each(|socket| each(Rank(1), self.1, socket));
    }

    fn mail_news(&self) -> BorrowedFd<'_> {
        self.0.news()
    }
}

/// As frames with their signatures, and as a payload in each wire format.
pub fn frames(bytes: &[u8]) {
    let traffic = Traffic::new(Sender::of(bytes), 2);
    let fault = loop {
        if let Poll::Ready(Err(fault)) = traffic.recv(Rank(1), &mut [0; 40]) {
            break fault;
        }
    };
    if let Trouble::Mismatch(_, theirs) = *fault {
        assert!(theirs.describe(true).starts_with("called"));
    }
    let mut values = vec![0; bytes.len() / 8 * 4];
    Wire::ALL
        .iter()
        .for_each(|wire| wire.decode(&mut values, &bytes[..wire.encoded_len(bytes.len() / 8 * 4)]));
}

/// As a sender's offers and chunks, and as a receiver's answers.
pub fn mail(bytes: &[u8]) {
    for direction in [Direction::Incoming, Direction::Outgoing] {
        let post = Post::new((Sender::of(bytes), direction), false).unwrap();
        post.block_on(|| Poll::Ready(()));
        while let Some(offer) = post.peek(None, None) {
            assert!(post.matched(post.expect(None, offer.label.tag), None, |_, _| ()).is_ready());
            post.answer(offer);
            while let Poll::Ready(Ok(_)) = post.read(offer, &mut [0; 100]) {}
        }
    }
}
