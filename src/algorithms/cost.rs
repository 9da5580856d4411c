//! How long each route would take on one level: its hops, its bytes and its frames.

use super::routes::{Route, height};
use crate::{
    op::Shape,
    topology::{COALESCED_BYTES, Speed},
};

/// The seconds of a core that one write to a socket takes, and again the read at its other end.
const PACKET_TIME: f64 = 5e-6;
/// A frame that joins others in a write adds this share of that.
const FRAME_SHARE: f64 = 0.05;
/// A packet takes this many times as long where ranks must take turns on a core.
const SWITCHING: f64 = 3.0;
/// Flows that meet at a node share its link less well than one flow fills it. Each further peer adds
/// this share to the time, up to this factor.
const CONTENTION: f64 = 0.05;
const MOST_CONTENTION: f64 = 2.0;
/// Among no more members than this, flows to all the others share a link well.
pub(super) const FEW_MEMBERS: usize = 8;
/// A large call on a tree of several steps takes this much longer, as it keeps changing its flows.
const UNEVENNESS: f64 = 2.0;
/// A socket keeps about this much in flight. Where a link holds more, a node with one peer at a time
/// must split each chunk among flows, and waits for the slowest of them. Early measurements are low,
/// so few members assume at least a gigabit here.
const SOCKET_BYTES: f64 = (2 << 20) as f64;
const GIGABIT: f64 = 125e6;
const SPLITTING: f64 = 1.25;
/// Until its bandwidth is known, a link is taken to hold this much in its latency. Too low a guess
/// costs a few hops, and too high a one could multiply the bytes.
const ASSUMED_BYTES_IN_FLIGHT: f64 = (16 << 10) as f64;
/// Where all the routes send the same bytes, the guess is at least this many bytes a second. It is low,
/// since flows that have had to share a link are slow to take all of it afterwards.
pub(super) const ASSUMED_BANDWIDTH: f64 = GIGABIT / 4.0;

/// A route, with the number of homes that share its chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub route: Route,
    pub homes: usize,
}

/// One round of a call, on one level.
#[derive(Clone, Copy)]
pub(super) struct Model {
    pub shape: Shape,
    pub members: usize,
    pub bytes: usize,
    pub chunk_bytes: usize,
    /// Whether it is too large to be summed in tree order.
    pub is_large: bool,
    pub speed: Speed,
    pub ranks_per_core: f64,
}

/// How many times as long sending takes, when it is to so many peers at once.
pub(crate) fn contention(peers: f64) -> f64 {
    (1.0 + CONTENTION * (peers - 1.0)).min(MOST_CONTENTION)
}

impl Model {
    /// The routes that add in ring order.
    pub fn in_ring_order(&self) -> impl Iterator<Item = Candidate> + use<> {
        let homes = self.members;
        [Route::Ring, Route::Star].into_iter().map(move |route| Candidate { route, homes })
    }

    /// The trees, with each number of homes from `fewest` to `most`, by doubling.
    pub fn trees(&self, fewest: usize, most: usize) -> impl Iterator<Item = Candidate> + use<> {
        let doubled = move |&homes: &usize| (homes < most).then(|| most.min(2 * homes));
        (1..=height(self.members).max(1)).flat_map(move |steps| {
            let homes = std::iter::successors(Some(fewest), doubled);
            homes.map(move |homes| Candidate { route: Route::Tree { steps }, homes })
        })
    }

    pub fn doublings(&self) -> impl Iterator<Item = Candidate> + use<> {
        (1..=height(self.members))
            .map(|steps| Candidate { route: Route::Doubling { steps }, homes: 1 })
    }

    /// Of equals, it gives the first.
    pub fn cheapest(&self, candidates: impl Iterator<Item = Candidate>) -> Candidate {
        let timed = candidates.map(|candidate| (self.seconds(candidate), candidate));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("every call has some route").1
    }

    fn seconds(&self, Candidate { route, homes }: Candidate) -> f64 {
        let has_root = self.shape.root().is_some();
        // A root that deals its chunks is home to none of them.
        let homes = homes.min(self.members - usize::from(has_root)) as f64;
        let steps = route.steps(self.members);
        let hops = steps as f64;
        let whole = self.whole();
        let chunk = self.chunk_bytes(homes) / self.bandwidth();
        let halves = if self.shape == Shape::AllReduce { 2.0 } else { 1.0 };
        match route {
            // A barrier comes first.
            Route::Ring if has_root => {
                whole * self.splitting() + (hops + 2.0) * (self.latency() + chunk)
            }
            Route::Ring => {
                let sending = whole / self.members as f64 * self.splitting();
                halves * hops * self.step(sending.max(self.handling(1.0, 1.0)), homes)
            }
            Route::Doubling { .. } => {
                let packets = self.radixes(steps).map(|(radix, _)| radix - 1.0).sum::<f64>();
                let sending = packets * whole * contention(packets / hops);
                hops * self.latency() + sending.max(self.handling(packets, packets))
            }
            Route::Star | Route::Tree { .. } if !has_root => halves * self.climb(steps, homes),
            Route::Star | Route::Tree { .. } => {
                let at_root = if steps > 1 { whole * self.splitting() } else { whole };
                let relay = if homes > 1.0 { self.latency() + chunk * homes } else { 0.0 };
                // The first chunk also goes the other way.
                self.climb(steps, homes).max(at_root) + relay.max(hops * self.latency())
            }
        }
    }

    /// One half of a tree.
    fn climb(&self, steps: usize, homes: f64) -> f64 {
        let is_coalesced = self.chunk_bytes(homes) <= COALESCED_BYTES as f64;
        let further_frame = if is_coalesced { FRAME_SHARE } else { 1.0 };
        let step = |(radix, block): (f64, f64)| {
            // A member sums this many homes' chunks. If that is under one, most members sum none.
            let held = homes / block;
            let packets = (radix - 1.0) * (1.0 + (held - 1.0).max(0.0) * further_frame);
            let mean_packets = packets * held.min(1.0);
            let contention = if radix > 2.0 { contention(radix - 1.0) } else { self.splitting() };
            let sending = (radix - 1.0) * held.max(1.0) * self.whole() / homes * contention;
            self.step(sending.max(self.handling(packets / 2.0, mean_packets)), homes)
        };
        let unevenness = if self.is_large && steps > 1 { UNEVENNESS } else { 1.0 };
        self.radixes(steps).map(step).sum::<f64>() * unevenness
    }

    /// A step that keeps its members busy for so long. Its first chunks arrive while its later ones
    /// leave, which hides its latency.
    fn step(&self, busy: f64, homes: f64) -> f64 {
        let first_share = (self.chunk_bytes as f64 * homes / self.bytes.max(1) as f64).min(1.0);
        busy.max(self.latency() + busy * first_share)
    }

    /// The busiest member handles its packets in turn, and so does a core that members share.
    fn handling(&self, busiest: f64, mean: f64) -> f64 {
        let sharing = if self.ranks_per_core > 1.0 { SWITCHING * self.ranks_per_core } else { 1.0 };
        2.0 * PACKET_TIME * busiest.max(mean * sharing)
    }

    fn latency(&self) -> f64 {
        self.speed.latency + 2.0 * PACKET_TIME
    }

    fn bandwidth(&self) -> f64 {
        let least = if self.is_large { ASSUMED_BANDWIDTH } else { 0.0 };
        self.speed.bandwidth.unwrap_or(least.max(ASSUMED_BYTES_IN_FLIGHT / self.latency()))
    }

    /// The seconds that one link takes for all the bytes.
    fn whole(&self) -> f64 {
        self.bytes as f64 / self.bandwidth()
    }

    fn chunk_bytes(&self, homes: f64) -> f64 {
        (self.chunk_bytes as f64).min(self.bytes as f64 / homes)
    }

    fn splitting(&self) -> f64 {
        let least = if self.members <= FEW_MEMBERS { GIGABIT } else { 0.0 };
        let in_flight = 2.0 * self.latency() * self.bandwidth().max(least);
        if in_flight > SOCKET_BYTES && self.members > 2 { SPLITTING } else { 1.0 }
    }

    /// For each step of a tree, how many blocks it joins, and how many members they then have.
    fn radixes(&self, steps: usize) -> impl Iterator<Item = (f64, f64)> {
        let members = self.members as f64;
        let height = height(self.members);
        let block = move |step: usize| {
            (members / f64::from(1 << (height * (steps - step) / steps))).max(1.0)
        };
        (0..steps).map(move |step| (block(step + 1) / block(step), block(step + 1)))
    }
}
