//! The links to which one call has lent payloads.

use super::{Links, tcp::TcpLink};
use crate::topology::ProcessId;
use smallvec::SmallVec;
use std::cell::RefCell;

/// Each is asked before every write to the call's output. So a call lends to only a few, and others copy.
#[derive(Default)]
pub(super) struct Borrowers(RefCell<SmallVec<[ProcessId; 8]>>);

impl Borrowers {
    /// Returns false if there are too many.
    pub fn admit(&self, peer: ProcessId) -> bool {
        let mut peers = self.0.borrow_mut();
        if !peers.contains(&peer) && peers.len() < peers.inline_size() {
            peers.push(peer);
        }
        peers.contains(&peer)
    }

    #[inline]
    pub fn any(&self, links: &Links, holds: impl Fn(&mut TcpLink) -> bool) -> bool {
        let peers = self.0.borrow();
        peers.iter().any(|&peer| links.with_tcp(peer, |link| holds(&mut link.link)) == Some(true))
    }

    #[inline]
    pub fn repay(&self, links: &Links, memory: &[u8], part: &[u8]) {
        for &peer in &*self.0.borrow() {
            links.repay(peer, memory, part);
        }
    }
}
