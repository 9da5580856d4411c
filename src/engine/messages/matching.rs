//! Pairs each message with the earliest receive that fits it, and each send with its clear-to-send.
//! The cost of that does not depend on how many others are open.

use super::{frame::Label, transfer::TransferId};
use crate::topology::{ContextId, ProcessId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, VecDeque, hash_map::Entry};

/// Messages with one address keep their order. A receive from any process has no peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Address {
    pub context: ContextId,
    pub tag: u64,
    pub peer: Option<ProcessId>,
}

/// A message that has come.
pub(super) struct Arrival {
    pub from: ProcessId,
    pub label: Label,
    pub send: u64,
    /// The bytes of an eager one.
    pub payload: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(super) struct Clearance {
    pub label: Label,
    pub receive: u64,
    pub has_room: bool,
}

#[derive(Clone, Copy)]
struct Waiting {
    id: TransferId,
    order: u64,
    is_cleared: bool,
}

pub(super) enum Match {
    Found(Arrival),
    /// With `may_clear`, the next message from its peer is sure to be this receive's.
    Waiting {
        may_clear: bool,
    },
}

/// A queue for each address. One that holds a single item allocates nothing.
struct Queues<T>(FxHashMap<Address, (T, VecDeque<T>)>);

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Self(FxHashMap::with_capacity_and_hasher(8, Default::default()))
    }
}

impl<T> Queues<T> {
    #[inline]
    fn push(&mut self, address: Address, item: T) {
        match self.0.entry(address) {
            Entry::Occupied(mut queue) => queue.get_mut().1.push_back(item),
            Entry::Vacant(place) => _ = place.insert((item, VecDeque::new())),
        }
    }

    #[inline]
    fn pop(&mut self, address: Address) -> Option<T> {
        if self.0.is_empty() {
            return None;
        }
        let (first, mut rest) = self.0.remove(&address)?;
        if let Some(next) = rest.pop_front() {
            self.0.insert(address, (next, rest));
        }
        Some(first)
    }

    #[inline]
    fn ends(&self, address: Address) -> Option<(&T, &T)> {
        let (first, rest) = if self.0.is_empty() { None } else { self.0.get(&address) }?;
        Some((first, rest.back().unwrap_or(first)))
    }

    fn forget(&mut self, context: ContextId) {
        self.0.retain(|address, _| address.context != context);
    }
}

#[derive(Default)]
pub(super) struct Matching {
    open: FxHashSet<ContextId>,
    /// Counts receives and arrivals.
    order: u64,
    receives: Queues<Waiting>,
    receives_from_any: Queues<Waiting>,
    /// The messages that no receive has taken, by address and order.
    unexpected: BTreeMap<(Address, u64), Arrival>,
    sends: Queues<TransferId>,
    clearances: Queues<Clearance>,
}

impl Matching {
    pub fn open(&mut self, context: ContextId) {
        self.open.insert(context);
    }

    /// Whether the next message from `address` is sure to be that of a receive posted now.
    #[inline]
    pub fn is_next_to_receive(&self, address: Address) -> bool {
        let Address { context, tag, peer } = address;
        self.receives.ends(address).is_none()
            && self.receives_from_any.ends(Address { peer: None, ..address }).is_none()
            && (self.unexpected.is_empty() || self.peek(context, peer, Some(tag)).is_none())
    }

    /// Whether the next clearance from `address` is sure to be that of a send posted now.
    #[inline]
    pub fn is_next_to_send(&self, address: Address) -> bool {
        self.sends.ends(address).is_none() && self.clearances.ends(address).is_none()
    }

    pub fn close(&mut self, context: ContextId) {
        self.open.remove(&context);
        self.receives.forget(context);
        self.receives_from_any.forget(context);
        self.sends.forget(context);
        self.clearances.forget(context);
        self.unexpected.retain(|(address, _), _| address.context != context);
    }

    #[inline]
    pub fn post_receive(&mut self, address: Address, id: TransferId) -> Match {
        if !self.unexpected.is_empty()
            && let Some(key) =
                self.first_unexpected(address.context, address.peer, Some(address.tag))
            && let Some(arrival) = self.unexpected.remove(&key)
        {
            return Match::Found(arrival);
        }
        self.order += 1;
        if address.peer.is_none() {
            self.receives_from_any
                .push(address, Waiting { id, order: self.order, is_cleared: false });
            return Match::Waiting { may_clear: false };
        }
        // Clearances must go out in the order of their messages.
        let may_clear = self.receives_from_any.ends(Address { peer: None, ..address }).is_none()
            && self.receives.ends(address).is_none_or(|(_, last)| last.is_cleared);
        self.receives.push(address, Waiting { id, order: self.order, is_cleared: may_clear });
        Match::Waiting { may_clear }
    }

    /// Takes the receive for a message from `address`, if there is one.
    #[inline]
    pub fn take_receive(&mut self, address: Address) -> Option<TransferId> {
        let from_any = Address { peer: None, ..address };
        let waiting = match self.receives_from_any.ends(from_any) {
            Some((any, _))
                if self.receives.ends(address).is_none_or(|(own, _)| any.order < own.order) =>
            {
                self.receives_from_any.pop(from_any)
            }
            _ => self.receives.pop(address),
        };
        waiting.map(|waiting| waiting.id)
    }

    pub fn keep_unexpected(&mut self, address: Address, arrival: Arrival) {
        if self.open.contains(&address.context) {
            self.order += 1;
            self.unexpected.insert((address, self.order), arrival);
        }
    }

    /// The earliest message that no receive has taken. `None` stands for any peer, or any tag.
    pub fn peek(
        &self,
        context: ContextId,
        peer: Option<ProcessId>,
        tag: Option<u64>,
    ) -> Option<&Arrival> {
        self.unexpected.get(&self.first_unexpected(context, peer, tag)?)
    }

    fn first_unexpected(
        &self,
        context: ContextId,
        peer: Option<ProcessId>,
        tag: Option<u64>,
    ) -> Option<(Address, u64)> {
        let is_exact = tag.is_some() && peer.is_some();
        let first = Address { context, tag: tag.unwrap_or(0), peer: peer.filter(|_| is_exact) };
        let last_peer = first.peer.or(Some(ProcessId(usize::MAX)));
        let last = Address { context, tag: tag.unwrap_or(u64::MAX), peer: last_peer };
        let mut keys = self.unexpected.range((first, 0)..=(last, u64::MAX)).map(|(key, _)| *key);
        if is_exact {
            return keys.next();
        }
        keys.filter(|(address, _)| peer.is_none() || address.peer == peer).min_by_key(|key| key.1)
    }

    /// Returns the send's clearance, if that has come first.
    #[inline]
    pub fn post_send(&mut self, address: Address, id: TransferId) -> Option<Clearance> {
        let clearance = self.clearances.pop(address);
        if clearance.is_none() {
            self.sends.push(address, id);
        }
        clearance
    }

    /// Returns the send that a clearance is for, if that has been posted.
    #[inline]
    pub fn clear(&mut self, address: Address, clearance: Clearance) -> Option<TransferId> {
        let send = self.sends.pop(address);
        if send.is_none() && self.open.contains(&address.context) {
            self.clearances.push(address, clearance);
        }
        send
    }
}
