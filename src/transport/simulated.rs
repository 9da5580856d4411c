//! A [`Channel`] over simulated links, for running a whole job in one thread and in virtual time.

use super::Channel;
use crate::{
    op::Attempt,
    topology::{Layout, LocalRank, Node, Rank},
};
use rustc_hash::FxHashMap;
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Poll, ready},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cable {
    /// In seconds, one way.
    pub latency: f64,
    /// In bytes a second, in each direction.
    pub bandwidth: f64,
}

impl Cable {
    pub(crate) const INSTANT: Self = Self { latency: 0.0, bandwidth: f64::INFINITY };
}

/// Frames inside a node take no time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    /// Between each node and its site's switch.
    pub inside: Cable,
    /// Between each pair of sites.
    pub between: Cable,
    /// A node with another bandwidth.
    pub odd_node: Option<(Node, f64)>,
    /// Between two nodes, a rank may send another a frame while less than this waits unread.
    pub window: usize,
    /// If not, frames have only a length. Buffers are then never touched, and may have any size.
    pub carries_bytes: bool,
}

impl Model {
    /// Each pair's link holds a single frame, which is the least that the algorithms may count on.
    pub(crate) const ONE_FRAME: Self = Self {
        inside: Cable::INSTANT,
        between: Cable::INSTANT,
        odd_node: None,
        window: 0,
        carries_bytes: true,
    };

    fn bandwidth_of(&self, node: Node) -> f64 {
        self.odd_node.filter(|odd| odd.0 == node).map_or(self.inside.bandwidth, |odd| odd.1)
    }
}

struct Frame {
    bytes: Vec<u8>,
    len: usize,
}

#[derive(Default)]
struct Link {
    frames: VecDeque<Frame>,
    /// How many of them have arrived.
    arrived: usize,
    unread_bytes: usize,
}

/// What a frame passes through between nodes. Each passes bytes on as they come, once it is free.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Port {
    Out(Node),
    Trunk { from: usize, to: usize },
    In(Node),
}

#[derive(Clone, Copy, Default)]
struct Traffic {
    bytes: usize,
    busy_until: f64,
}

/// A frame on its way.
struct Transit {
    ends: (Rank, Rank),
    len: usize,
    /// It is `None` once the frame has passed every port.
    next: Option<Port>,
    /// When its last byte gets there.
    end: f64,
}

pub(crate) struct Network<'a> {
    layout: &'a Layout,
    model: Model,
    now: Cell<f64>,
    /// By sender and receiver. None is empty.
    links: RefCell<FxHashMap<(Rank, Rank), Link>>,
    ports: RefCell<FxHashMap<Port, Traffic>>,
    /// By the bits of the time at which each is due, and then by number.
    transits: RefCell<BTreeMap<(u64, usize), Transit>>,
    next_number: Cell<usize>,
    /// The ranks that may be able to go on, since a frame has reached them or has been taken.
    pub woken: RefCell<BTreeSet<Rank>>,
}

impl<'a> Network<'a> {
    pub(crate) fn new(layout: &'a Layout, model: Model) -> Self {
        Self {
            layout,
            model,
            now: Cell::new(0.0),
            links: RefCell::default(),
            ports: RefCell::default(),
            transits: RefCell::default(),
            next_number: Cell::new(0),
            woken: RefCell::default(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.borrow().is_empty()
    }

    /// In seconds.
    pub(crate) fn now(&self) -> f64 {
        self.now.get()
    }

    /// The bytes that each node has sent to the others.
    pub(crate) fn sent(&self) -> Vec<usize> {
        let ports = self.ports.borrow();
        let sent = |node| ports.get(&Port::Out(Node(node))).map_or(0, |traffic| traffic.bytes);
        (0..self.layout.node_count()).map(sent).collect()
    }

    /// The most bytes that have gone from one site to another.
    pub(crate) fn most_between_sites(&self) -> usize {
        let ports = self.ports.borrow();
        let trunks = ports.iter().filter(|(port, _)| matches!(port, Port::Trunk { .. }));
        trunks.map(|(_, traffic)| traffic.bytes).max().unwrap_or(0)
    }

    /// Moves the clock on to the next arrival. Returns false if no frame is on its way.
    pub(crate) fn advance(&self) -> bool {
        loop {
            let Some(((due, _), transit)) = self.transits.borrow_mut().pop_first() else {
                return false;
            };
            self.now.set(f64::from_bits(due));
            match transit.next {
                Some(port) => self.pass(port, transit),
                None => {
                    self.deliver(transit.ends);
                    return true;
                }
            }
        }
    }

    fn wake(&self, rank: Rank) {
        self.woken.borrow_mut().insert(rank);
    }

    fn is_far(&self, from: Rank, to: Rank) -> bool {
        self.layout.node_of(from) != self.layout.node_of(to)
    }

    fn has_room(&self, from: Rank, to: Rank) -> bool {
        let has_room = |link: &Link| self.is_far(from, to) && link.unread_bytes < self.model.window;
        self.links.borrow().get(&(from, to)).is_none_or(has_room)
    }

    fn put(&self, from: Rank, to: Rank, bytes: &[u8]) {
        let ends = (from, to);
        let len = bytes.len();
        let bytes = if self.model.carries_bytes { bytes.to_vec() } else { Vec::new() };
        {
            let mut links = self.links.borrow_mut();
            let link = links.entry(ends).or_default();
            link.frames.push_back(Frame { bytes, len });
            link.unread_bytes += len;
        }
        self.wake(from);
        if self.is_far(from, to) {
            let transit = Transit { ends, len, next: None, end: self.now() };
            self.pass(Port::Out(self.layout.node_of(from)), transit);
        } else {
            self.deliver(ends);
        }
    }

    /// The frame's first byte has just reached the port.
    fn pass(&self, port: Port, transit: Transit) {
        let Self { layout, model, .. } = self;
        let target = layout.node_of(transit.ends.1);
        let (bandwidth, latency, next) = match port {
            Port::Out(node) => {
                let from = layout.site_of(node);
                let to = layout.site_of(target);
                let next = if from == to { Port::In(target) } else { Port::Trunk { from, to } };
                (model.bandwidth_of(node), model.inside.latency, Some(next))
            }
            Port::Trunk { .. } => {
                (model.between.bandwidth, model.between.latency, Some(Port::In(target)))
            }
            Port::In(node) => (model.bandwidth_of(node), 0.0, None),
        };
        let mut ports = self.ports.borrow_mut();
        let traffic = ports.entry(port).or_default();
        let start = traffic.busy_until.max(self.now());
        traffic.bytes += transit.len;
        traffic.busy_until = start + transit.len as f64 / bandwidth;
        let end = transit.end.max(traffic.busy_until) + latency;
        let due = if next.is_some() { start + latency } else { end };
        let number = self.next_number.replace(self.next_number.get() + 1);
        self.transits
            .borrow_mut()
            .insert((due.to_bits(), number), Transit { next, end, ..transit });
    }

    fn deliver(&self, ends: (Rank, Rank)) {
        self.links.borrow_mut().get_mut(&ends).unwrap().arrived += 1;
        self.wake(ends.1);
    }

    fn has_come(&self, from: Rank, to: Rank) -> bool {
        self.links.borrow().get(&(from, to)).is_some_and(|link| link.arrived > 0)
    }

    fn take(&self, from: Rank, to: Rank, len: usize) -> Vec<u8> {
        let mut links = self.links.borrow_mut();
        let link = links.get_mut(&(from, to)).unwrap();
        let frame = link.frames.pop_front().unwrap();
        assert_eq!(frame.len, len);
        link.arrived -= 1;
        link.unread_bytes -= len;
        if link.frames.is_empty() {
            links.remove(&(from, to));
        }
        self.wake(from);
        self.wake(to);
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
        let bytes = self.network.take(from, self.me, frame.len());
        frame[..bytes.len()].copy_from_slice(&bytes);
        Poll::Ready(Ok(()))
    }

    fn read_each(
        &self,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Attempt {
        ready!(when(self.neighbours().all(|from| self.network.has_come(from, self.me))));
        let frames: FxHashMap<_, _> =
            self.neighbours().map(|from| (from, self.network.take(from, self.me, len))).collect();
        read(&|from| &frames[&self.ranks_here()[from.0]]);
        Poll::Ready(Ok(()))
    }

    fn note_progress(&self) {
        self.network.wake(self.me);
    }
}
