//! A [`Channel`] over simulated links, for running a whole job in one thread and in virtual time.

use super::Channel;
use crate::{
    op::Attempt,
    topology::{Layout, LocalRank, Rank},
};
use rustc_hash::FxHashMap;
use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    task::{Poll, ready},
};

/// The link between a node and the network. Frames inside a node take no time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    /// In seconds, one way.
    pub latency: f64,
    /// In bytes a second, in each direction.
    pub bandwidth: f64,
    /// Between two nodes, a rank may send another a frame while less than this waits unread.
    pub window: usize,
}

impl Model {
    /// Each pair's link holds a single frame, which is the least that the algorithms may count on.
    pub(crate) const ONE_FRAME: Self = Self { latency: 0.0, bandwidth: f64::INFINITY, window: 0 };
}

struct Frame {
    bytes: Vec<u8>,
    arrival: f64,
}

#[derive(Clone, Copy, Default)]
struct Card {
    sent: usize,
    /// When it will have finished with the frames so far.
    sends_until: f64,
    receives_until: f64,
}

pub(crate) struct Network<'a> {
    layout: &'a Layout,
    model: Model,
    now: Cell<f64>,
    /// By sender and receiver. None is empty.
    frames: RefCell<FxHashMap<(Rank, Rank), VecDeque<Frame>>>,
    cards: RefCell<Vec<Card>>,
    pub moved: Cell<bool>,
}

impl<'a> Network<'a> {
    pub(crate) fn new(layout: &'a Layout, model: Model) -> Self {
        Self {
            layout,
            model,
            now: Cell::new(0.0),
            frames: RefCell::default(),
            cards: RefCell::new(vec![Card::default(); layout.node_count()]),
            moved: Cell::new(false),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.frames.borrow().is_empty()
    }

    /// In seconds.
    pub(crate) fn now(&self) -> f64 {
        self.now.get()
    }

    /// The bytes that each node has sent to the others.
    pub(crate) fn sent(&self) -> Vec<usize> {
        self.cards.borrow().iter().map(|card| card.sent).collect()
    }

    /// Moves the clock on to the next arrival. Returns false if no frame is on its way.
    pub(crate) fn advance(&self) -> bool {
        let frames = self.frames.borrow();
        let arrivals = frames.values().map(|link| link[0].arrival);
        let next = arrivals.filter(|&arrival| arrival > self.now()).reduce(f64::min);
        next.inspect(|&next| self.now.set(next)).is_some()
    }

    fn has_room(&self, from: Rank, to: Rank) -> bool {
        let is_far = self.layout.node_of(from) != self.layout.node_of(to);
        self.frames.borrow().get(&(from, to)).is_none_or(|link| {
            is_far && link.iter().map(|frame| frame.bytes.len()).sum::<usize>() < self.model.window
        })
    }

    fn put(&self, from: Rank, to: Rank, bytes: &[u8]) {
        let [source, target] = [from, to].map(|rank| self.layout.node_of(rank).0);
        let mut arrival = self.now();
        if source != target {
            let cards = &mut *self.cards.borrow_mut();
            let duration = bytes.len() as f64 / self.model.bandwidth;
            let departure = cards[source].sends_until.max(self.now());
            cards[source].sent += bytes.len();
            cards[source].sends_until = departure + duration;
            arrival = cards[target].receives_until.max(departure + self.model.latency) + duration;
            cards[target].receives_until = arrival;
        }
        let frame = Frame { bytes: bytes.to_vec(), arrival };
        self.frames.borrow_mut().entry((from, to)).or_default().push_back(frame);
        self.moved.set(true);
    }

    fn has_come(&self, from: Rank, to: Rank) -> bool {
        self.frames.borrow().get(&(from, to)).is_some_and(|link| link[0].arrival <= self.now())
    }

    fn take(&self, from: Rank, to: Rank) -> Vec<u8> {
        let mut frames = self.frames.borrow_mut();
        let link = frames.get_mut(&(from, to)).unwrap();
        let frame = link.pop_front().unwrap();
        if link.is_empty() {
            frames.remove(&(from, to));
        }
        self.moved.set(true);
        frame.bytes
    }
}

/// One rank's access to the network.
pub(crate) struct SimulatedChannel<'a> {
    pub network: &'a Network<'a>,
    pub me: Rank,
}

fn when(is_ready: bool) -> Poll<()> {
    if is_ready { Poll::Ready(()) } else { Poll::Pending }
}

impl SimulatedChannel<'_> {
    fn ranks_here(&self) -> &[Rank] {
        self.network.layout.ranks_on(self.network.layout.node_of(self.me))
    }

    fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.ranks_here().iter().copied().filter(|&rank| rank != self.me)
    }
}

impl Channel for SimulatedChannel<'_> {
    fn send(&self, to: Rank, frame: &[u8]) -> Attempt {
        ready!(when(self.network.has_room(self.me, to)));
        self.network.put(self.me, to, frame);
        Poll::Ready(Ok(()))
    }

    fn multicast(&self, frame: &[u8]) -> Attempt {
        ready!(when(self.neighbours().all(|to| self.network.has_room(self.me, to))));
        self.neighbours().for_each(|to| self.network.put(self.me, to, frame));
        Poll::Ready(Ok(()))
    }

    fn receive(&self, from: Rank, frame: &mut [u8]) -> Attempt {
        ready!(when(self.network.has_come(from, self.me)));
        frame.copy_from_slice(&self.network.take(from, self.me));
        Poll::Ready(Ok(()))
    }

    fn read_each(
        &self,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Attempt {
        ready!(when(self.neighbours().all(|from| self.network.has_come(from, self.me))));
        let frames: FxHashMap<_, _> =
            self.neighbours().map(|from| (from, self.network.take(from, self.me))).collect();
        assert!(frames.values().all(|frame| frame.len() == len));
        read(&|from| &frames[&self.ranks_here()[from.0]]);
        Poll::Ready(Ok(()))
    }

    fn note_progress(&self) {
        self.network.moved.set(true);
    }
}
