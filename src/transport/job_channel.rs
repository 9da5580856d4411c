//! One collective call's [`Channel`] on the real links.

use super::{
    Channel, ChannelId, Dial, Group, Header, Multiplexer, Pace, Votes,
    frame::{BULK_BYTES, LOAN_BYTES},
    group::Neighbour,
    link::Link,
    loans::Borrowers,
    shm::{NodeLinks, Vote},
    tcp::TcpLink,
};
use crate::{
    net::LinkError,
    observe::Trace,
    op::{Attempt, Fault, Signature, Trouble},
    sync::lock,
    topology::{COALESCED_BYTES, LocalRank, Rank},
};
use smallvec::SmallVec;
use std::{
    cell::{Cell, RefCell},
    sync::MutexGuard,
    task::{Poll, ready},
    time::Instant,
};

/// Why a call could not go on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stall {
    On(Rank),
    /// It takes every rank of the node to help.
    Node,
}

pub(crate) struct JobChannel<'a> {
    group: &'a Group,
    pace: &'a Pace,
    trace: Option<&'a Trace>,
    pub signature: Signature,
    /// Whether this call has made progress since that was last taken.
    pub moved: Cell<bool>,
    /// The first few things that have held it up since they were last cleared.
    pub stalls: RefCell<SmallVec<[Stall; 8]>>,
    /// The ranks to which it has frames in a link's backlog.
    unflushed: RefCell<SmallVec<[Rank; 8]>>,
    /// Once it has sent a large frame over TCP, the first rank whose link may still hold such a frame.
    undispatched: Cell<Option<usize>>,
    borrowers: Borrowers,
    /// How many of its first sends and multicasts a [`DirectRound`](super::DirectRound) has done.
    pub sends_done: Cell<usize>,
    /// Whether its frames are the program's data, which the counters show.
    pub is_metered: Cell<bool>,
    /// Whether it has many frames ready at once. Small ones then wait for the flush that ends a poll.
    is_pipelined: Cell<bool>,
    round_start: Cell<Option<Instant>>,
    has_announced_vote: Cell<bool>,
}

impl LinkError {
    /// The same, for a call in which the link's peer has this rank.
    pub(crate) fn trouble(self, peer: Rank) -> Trouble {
        match self {
            Self::Closed => Trouble::Closed(peer),
            Self::Unreachable(reason) => Trouble::Unreachable(peer, reason.into()),
            Self::Local(reason) => Trouble::Local(reason.into()),
            Self::Remote(reason) => Trouble::Remote(peer, reason.into()),
        }
    }
}

impl<'a> JobChannel<'a> {
    #[inline]
    pub(crate) fn new(
        group: &'a Group,
        signature: Signature,
        pace: &'a Pace,
        trace: Option<&'a Trace>,
    ) -> Self {
        Self {
            group,
            pace,
            trace,
            signature,
            moved: Cell::new(false),
            stalls: RefCell::default(),
            unflushed: RefCell::default(),
            undispatched: Cell::new(None),
            borrowers: Borrowers::default(),
            sends_done: Cell::new(0),
            is_metered: Cell::new(true),
            is_pipelined: Cell::new(false),
            round_start: Cell::new(None),
            has_announced_vote: Cell::new(false),
        }
    }

    /// Ready once every frame sent so far will arrive without this call's help. It must be tried at
    /// each poll, and the call must not end before it is ready.
    #[inline]
    pub(crate) fn flush(&self) -> Attempt {
        if self.unflushed.borrow().is_empty() { Poll::Ready(Ok(())) } else { self.flush_backlogs() }
    }

    /// Whether its large frames have also left this machine. The call must not end before they have.
    #[inline]
    pub(crate) fn has_dispatched(&self) -> bool {
        let Some(first) = self.undispatched.get() else { return true };
        let Group { links, members, .. } = self.group;
        let holds_frames = |&rank: &usize| {
            links.with_tcp(members[rank], |link| link.has_dispatched(self.id())) == Some(false)
        };
        self.undispatched.set((first..members.len()).find(holds_frames));
        self.undispatched
            .get()
            .is_none_or(|rank| self.stall::<()>(Stall::On(Rank(rank))).is_ready())
    }

    fn flush_backlogs(&self) -> Attempt {
        let mut unflushed = self.unflushed.borrow_mut();
        let mut index = 0;
        while let Some(&peer) = unflushed.get(index) {
            if self.attempt(peer, |link| Ok(link.flush()?))?.is_ready() {
                unflushed.remove(index);
            } else {
                index += 1;
            }
        }
        if unflushed.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    fn id(&self) -> ChannelId {
        ChannelId { context: self.group.id, call: self.signature.number }
    }

    #[inline]
    fn header(&self, frame: &[u8]) -> Header {
        Header::collective(self.group.id, self.signature, frame.len())
    }

    #[inline]
    fn stall<T>(&self, stall: Stall) -> Poll<T> {
        let mut stalls = self.stalls.borrow_mut();
        if stalls.len() < stalls.inline_size() && !stalls.contains(&stall) {
            stalls.push(stall);
        }
        Poll::Pending
    }

    /// Turns the outcome of some work on the link to `peer` into that of an attempt.
    #[inline]
    fn outcome(&self, peer: Rank, is_done: Result<bool, Failure>) -> Attempt {
        match is_done {
            Ok(true) => {
                self.note_progress();
                Poll::Ready(Ok(()))
            }
            Ok(false) => self.stall(Stall::On(peer)),
            Err(failure) => Poll::Ready(Err(failure.blame(peer))),
        }
    }

    /// Tries some work on the TCP link to `peer`.
    fn attempt(
        &self,
        peer: Rank,
        work: impl FnOnce(&mut Multiplexer<TcpLink>) -> Result<bool, Failure>,
    ) -> Attempt {
        let is_done = match self.group.links.tcp(self.group.members[peer.0], Dial::IfLater) {
            Ok(Some(link)) => work(&mut lock(link)),
            Ok(None) => Ok(false),
            Err(error) => Err(error.into()),
        };
        self.outcome(peer, is_done)
    }

    /// The place of `peer` in the node's memory, if it has one.
    #[inline]
    fn place(&self, peer: Rank) -> Option<usize> {
        self.group.links.place(self.group.members[peer.0])
    }

    #[inline]
    fn node(&self) -> Poll<MutexGuard<'a, NodeLinks>> {
        match self.group.links.memory() {
            Some(memory) => Poll::Ready(memory.lock()),
            None => self.stall(Stall::Node),
        }
    }

    /// Whether the call's next frame has come on this link. It then has the expected length.
    #[inline]
    fn has_come<L: Link + ?Sized>(
        &self,
        link: &mut Multiplexer<L>,
        len: usize,
    ) -> Result<bool, Failure> {
        let Some(header) = link.peek(self.id(), self.pace)? else { return Ok(false) };
        if header.signature() != self.signature {
            return Err(Failure::Mismatch(Box::new(header.signature())));
        }
        if header.payload_len() != len {
            return Err(LinkError::Closed.into());
        }
        Ok(true)
    }

    #[inline]
    fn read<L: Link + ?Sized>(
        &self,
        link: &mut Multiplexer<L>,
        frame: &mut [u8],
    ) -> Result<bool, Failure> {
        Ok(self.has_come(link, frame.len())? && link.read(self.id(), frame, self.pace)?)
    }

    #[inline]
    fn count_sent(&self, to: Rank, bytes: usize) {
        if self.is_metered.get() {
            self.group.meters[to.0].sent.add(bytes);
        }
    }

    #[inline]
    fn count_received(&self, from: Rank, bytes: usize) {
        if self.is_metered.get() {
            self.group.meters[from.0].received.add(bytes);
        }
    }

    #[inline]
    fn skips_send(&self) -> bool {
        self.sends_done.replace(self.sends_done.get().saturating_sub(1)) > 0
    }

    fn send_far(&self, to: Rank, frame: &[u8], is_lent: bool) -> Attempt {
        self.attempt(to, |link| {
            let is_held = self.is_pipelined.get() && frame.len() <= COALESCED_BYTES;
            let send = if is_lent { Multiplexer::lend } else { Multiplexer::send };
            let is_taken = send(link, &self.header(frame), frame, is_held, self.pace)?;
            if frame.len() >= BULK_BYTES {
                self.undispatched.set(Some(0));
            }
            let mut unflushed = self.unflushed.borrow_mut();
            if is_taken && !unflushed.contains(&to) && (is_held || !link.flush()?) {
                if unflushed.len() == unflushed.inline_size() && !unflushed.spilled() {
                    let mut list = std::mem::take(&mut *lock(&self.group.links.spare_list));
                    list.extend_from_slice(&unflushed);
                    *unflushed = SmallVec::from_vec(list);
                }
                unflushed.push(to);
            }
            Ok(is_taken)
        })
    }

    fn vote_of(&self, neighbour: &Neighbour) -> Option<Vote> {
        let votes = self.group.links.memory()?.votes();
        votes.find(neighbour.place, self.group.id, &neighbour.vote_entry)
    }
}

impl Drop for JobChannel<'_> {
    #[inline]
    fn drop(&mut self) {
        let unflushed = self.unflushed.get_mut();
        if unflushed.spilled() {
            let mut list = std::mem::take(unflushed).into_vec();
            list.clear();
            list.reserve(self.group.links.process_count());
            *lock(&self.group.links.spare_list) = list;
        }
    }
}

enum Failure {
    Link(LinkError),
    Mismatch(Box<Signature>),
}

impl Failure {
    #[cold]
    fn blame(self, peer: Rank) -> Fault {
        Box::new(match self {
            Self::Link(error) => error.trouble(peer),
            Self::Mismatch(theirs) => Trouble::Mismatch(peer, *theirs),
        })
    }
}

impl From<LinkError> for Failure {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl Channel for JobChannel<'_> {
    #[inline]
    fn send(&self, to: Rank, frame: &[u8]) -> Attempt {
        if self.skips_send() {
            if self.place(to).is_none() {
                self.unflushed.borrow_mut().push(to);
            }
            return Poll::Ready(Ok(()));
        }
        if let Some(place) = self.place(to) {
            let sent =
                ready!(self.node()).links[place].send(&self.header(frame), frame, false, self.pace);
            self.pace.touch(place);
            ready!(self.outcome(to, sent.map_err(Failure::from)))?;
        } else {
            ready!(self.send_far(to, frame, false))?;
        }
        self.count_sent(to, frame.len());
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn lend(&self, to: Rank, frame: &[u8]) -> Attempt {
        let is_worth_it = frame.len() >= LOAN_BYTES && self.place(to).is_none();
        if !is_worth_it || !self.borrowers.admit(self.group.members[to.0]) {
            return self.send(to, frame);
        }
        ready!(self.send_far(to, frame, true))?;
        self.count_sent(to, frame.len());
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn is_lent(&self, part: &[u8]) -> bool {
        self.borrowers.any(&self.group.links, |link| link.is_lent(part))
    }

    #[inline]
    fn is_recalling(&self) -> bool {
        self.borrowers.any(&self.group.links, |link| link.is_recalling())
    }

    #[inline]
    fn repay(&self, memory: &[u8], part: &[u8]) {
        self.borrowers.repay(&self.group.links, memory, part);
    }

    fn await_frame(&self, from: Rank, len: usize) -> Attempt {
        if self.place(from).is_some() {
            return Poll::Ready(Ok(()));
        }
        self.attempt(from, |link| self.has_come(link, len))
    }

    #[inline]
    fn multicast(&self, frame: &[u8]) -> Attempt {
        if self.skips_send() {
            return Poll::Ready(Ok(()));
        }
        let neighbours = &*self.group.neighbours;
        if let [only] = neighbours {
            return self.send(only.rank, frame);
        }
        let places = neighbours.iter().map(|neighbour| neighbour.place);
        let sent = ready!(self.node()).multicast(places, &self.header(frame), frame, self.pace);
        if let Err((reader, error)) = sent {
            let is_done = error.map_or(Ok(false), |error| Err(error.into()));
            return self.outcome(neighbours[reader].rank, is_done);
        }
        for neighbour in neighbours {
            self.pace.touch(neighbour.place);
            self.count_sent(neighbour.rank, frame.len());
        }
        self.note_progress();
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn receive(&self, from: Rank, frame: &mut [u8]) -> Attempt {
        if let Some(place) = self.place(from) {
            let is_done = self.read(&mut ready!(self.node()).links[place], frame);
            self.pace.touch(place);
            ready!(self.outcome(from, is_done))?;
        } else {
            ready!(self.attempt(from, |link| {
                // On a slow link, the first bytes of a frame are progress too.
                let taken = link.taken();
                let is_done = link.anticipate(&self.header(frame), frame, self.pace)?
                    && self.read(link, frame)?;
                self.moved.set(self.moved.get() || link.taken() > taken);
                Ok(is_done)
            }))?;
        }
        self.count_received(from, frame.len());
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn read_each(
        &self,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Attempt {
        let Group { neighbours, local_rank, .. } = self.group;
        let mut node = ready!(self.node());
        for Neighbour { rank, place, .. } in neighbours {
            self.pace.touch(*place);
            match self.has_come(&mut node.links[*place], len) {
                Ok(true) => {}
                otherwise => return self.outcome(*rank, otherwise),
            }
        }
        read(&|from| {
            let neighbour = &neighbours[from.0 - usize::from(from.0 > *local_rank)];
            node.payload(neighbour.place, self.id())
        });
        for Neighbour { rank, place, .. } in neighbours {
            node.links[*place].pop(self.id(), self.pace);
            self.count_received(*rank, len);
        }
        self.note_progress();
        Poll::Ready(Ok(()))
    }

    /// Any error is met again later.
    #[inline]
    fn connect(&self, peer: Rank) {
        if self.place(peer).is_none() {
            let _ = self.group.links.tcp(self.group.members[peer.0], Dial::IfLater);
        }
    }

    /// Looking for the frame moves other channels' out of its way. Any error is met again later.
    fn expect(&self, from: Rank) {
        if !self.pace.is_brief() {
            let peek = |link: &mut Multiplexer| link.peek(self.id(), self.pace);
            let _ = self.group.links.with_link(
                self.group.members[from.0],
                Dial::IfLater,
                self.pace,
                peek,
            );
        }
    }

    fn expect_each(&self) {
        self.group.neighbours().for_each(|from| self.expect(from));
    }

    #[inline]
    fn note_progress(&self) {
        self.moved.set(true);
        self.pace.note_activity();
    }

    fn begin_round(&self) {
        self.is_pipelined.set(true);
        self.round_start.set(self.trace.map(|_| Instant::now()));
    }

    fn end_stage(&self, name: &'static str) {
        if let (Some(trace), Some(start)) = (self.trace, self.round_start.get()) {
            trace.span(self.group.id.0, name, name, "", start);
        }
    }
}

impl Votes for JobChannel<'_> {
    /// No rank can finish a call without the others, so a vote on a device stands until all have seen it.
    fn all_on_device(&self) -> Attempt<bool> {
        let call = self.signature.number;
        // Ranks that have voted before this one may be asleep.
        if !self.has_announced_vote.replace(true) {
            self.group.neighbours.iter().for_each(|neighbour| self.pace.touch(neighbour.place));
            self.note_progress();
        }
        for neighbour in &self.group.neighbours {
            match self.vote_of(neighbour).filter(|vote| vote.call >= call) {
                Some(vote) if vote.call == call && vote.on_device => {}
                Some(_) => return Poll::Ready(Ok(false)),
                None => {
                    self.pace.retry_soon();
                    return self.stall(Stall::On(neighbour.rank));
                }
            }
        }
        Poll::Ready(Ok(true))
    }

    fn check_no_abort(&self) -> Result<(), Fault> {
        let has_failed =
            |other: &&Neighbour| self.vote_of(other).is_none_or(|vote| vote.is_aborting);
        match self.group.neighbours.iter().find(has_failed) {
            Some(neighbour) => Err(Trouble::Closed(neighbour.rank).into()),
            None => Ok(()),
        }
    }

    fn await_device<T>(&self, shared: bool) -> Poll<T> {
        self.pace.retry_soon();
        if shared { self.stall(Stall::Node) } else { Poll::Pending }
    }
}
