//! What is done to a process's TCP links besides moving frames: giving them connections, keeping
//! them alive, and measuring them.

use super::{
    Links, Multiplexer,
    link::Link,
    tcp::{POOL_BYTES, Path, Pool, TcpLink},
};
use crate::{
    net::{ByteStream, DataStream, LinkError},
    observe::Traffic,
    topology::ProcessId,
};
use std::{
    io,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

impl Links {
    /// Prepares a connection to be a flow.
    pub(crate) fn adopt(&self, stream: DataStream) -> io::Result<Arc<DataStream>> {
        self.sleepers.watch(&stream)?;
        if stream.is_remote() {
            stream.suit_path();
            self.has_remote_link.store(true, Relaxed);
        }
        Ok(Arc::new(stream))
    }

    /// Makes the link to `peer`, or begins a later generation of it.
    pub(crate) fn connect(&self, peer: ProcessId, stream: Arc<DataStream>, path: Path) {
        let entry = &self.peers[peer.0];
        entry.is_dialled.store(true, Relaxed);
        if entry.tcp.get().is_some() {
            self.with_tcp(peer, |link| link.link.reconnect(stream, path));
        } else {
            let pool = self.pool.get_or_init(|| Arc::new(Pool::new(POOL_BYTES)));
            let link = TcpLink::new(stream, path, self.crew.clone(), pool.clone());
            entry.tcp.get_or_init(|| {
                Ok(Box::new(Mutex::new(Multiplexer::new(link, self.open.clone()))))
            });
        }
        self.wake();
    }

    /// No connection to `peer` will come any more. Calls get this error once they have read what has.
    pub(crate) fn end(&self, peer: ProcessId, error: LinkError) {
        self.peers[peer.0].tcp.get_or_init(|| Err(error.clone()));
        self.tend(peer, |link| link.end(error));
        self.wake();
    }

    /// Takes a further flow on which `peer` will send. Only then may the peer hear so.
    pub(crate) fn add_incoming_flow(&self, peer: ProcessId, stream: Arc<DataStream>, card: usize) {
        self.tend(peer, |link| link.add_incoming(stream, card));
    }

    /// Answers a link's wish for a further flow to send on, with `None` if there is none to be had.
    pub(crate) fn add_outgoing_flow(
        &self,
        peer: ProcessId,
        stream: Option<Arc<DataStream>>,
        card: usize,
    ) {
        self.tend(peer, |link| link.add_outgoing(stream, card));
    }

    /// Lends `work` the TCP link to `peer`, if there is one.
    pub(crate) fn tend<T>(
        &self,
        peer: ProcessId,
        work: impl FnOnce(&mut TcpLink) -> T,
    ) -> Option<T> {
        let outcome = self.with_tcp(peer, |link| work(&mut link.link));
        // It may have taken from a socket what a sleeper is waiting for.
        self.wake();
        outcome
    }

    /// Takes all that has come from `peer` out of the sockets, whether or not a call wants it yet.
    pub(crate) fn drain(&self, peer: ProcessId) {
        self.with_tcp(peer, Multiplexer::drain);
        self.wake();
    }

    /// As [`Link::repay`].
    pub(crate) fn repay(&self, peer: ProcessId, memory: &[u8], part: &[u8]) {
        self.tend(peer, |link| link.repay(memory, part));
    }

    pub(crate) fn count_heal(&self, peer: ProcessId) {
        self.peers[peer.0].heals.fetch_add(1, Relaxed);
    }

    /// How often the link to `peer` has healed.
    pub(crate) fn heals(&self, peer: ProcessId) -> u64 {
        self.peers[peer.0].heals.load(Relaxed)
    }

    /// If some link has lacked room to keep a frame, has the others give back what they no longer need.
    pub(super) fn reclaim_journals(&self) {
        if self.pool.get().is_some_and(|pool| pool.take_is_short())
            && self.count_links(TcpLink::reclaim) > 0
        {
            self.wake();
        }
    }

    /// As [`ByteStream::nudge`], for every link.
    pub(super) fn nudge(&self) -> bool {
        self.count_links(|link| link.sender.writer.nudge()) > 0
    }

    /// The bytes that TCP has delivered to `peer` since the rate was last taken.
    pub(crate) fn recent_bytes(&self, peer: ProcessId) -> u64 {
        self.with_tcp(peer, |link| link.link.sender.writer.recent_bytes()).unwrap_or(0)
    }

    /// The bytes a second at which it carried those, if they are enough.
    pub(crate) fn take_rate(&self, peer: ProcessId, least_bytes: u64) -> Option<f64> {
        self.with_tcp(peer, |link| link.link.sender.writer.take_rate(least_bytes))?
    }

    /// Each process to which there is a TCP link, and what that link has delivered to it.
    pub(crate) fn traffic(&self) -> Vec<(usize, Traffic)> {
        let total = |peer| self.with_tcp(peer, |link| link.link.sender.writer.total_traffic());
        (0..self.peers.len()).filter_map(|peer| Some((peer, total(ProcessId(peer))?))).collect()
    }

    /// How many TCP connections carry data to `peer`.
    pub(crate) fn flow_count(&self, peer: ProcessId) -> usize {
        self.with_tcp(peer, |link| link.link.sender.writer.flow_count()).unwrap_or(0)
    }

    /// Whether any link crosses a network.
    pub(super) fn has_remote_link(&self) -> bool {
        self.has_remote_link.load(Relaxed)
    }

    /// Gives every TCP link to `work`, and counts those for which it returns true.
    fn count_links(&self, work: impl Fn(&mut TcpLink) -> bool) -> usize {
        let peers = (0..self.peers.len()).map(ProcessId);
        peers.filter(|&peer| self.with_tcp(peer, |link| work(&mut link.link)) == Some(true)).count()
    }
}
