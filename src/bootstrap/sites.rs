//! Groups nodes into sites, by their names or by the round trips between them. It makes no call.
//!
//! Each node knows its round trip to rank 0. If all are short, there is one site, and nothing more is
//! measured. Otherwise a few far nodes at a time serve as landmarks, until the others have found one
//! that is near. So the connections made grow with the nodes, and not with their square.

use super::message::{Peer, Refusal, RoundTrips};
use crate::{error::listed, topology::Rank};
use std::{collections::HashMap, time::Duration};

/// A boundary between sites takes a round trip over this, and this many times the median inside sites.
const LEAST_BOUNDARY: Duration = Duration::from_millis(2);
const GAP: u32 = 10;
/// It is also this many times any inside a site, where a busy machine may have lengthened a few.
const LEAST_GAP: u32 = 4;
/// A peer that reports more is taken to have this.
pub(super) const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(10);
const LANDMARKS_AT_ONCE: usize = 4;
/// Stands in for the round trip inside sites, if none was measured.
const USUAL_INSIDE: Duration = Duration::from_micros(500);

/// What a rank has said of itself.
pub(super) struct Claim<'a> {
    pub site: Option<&'a str>,
    /// To rank 0.
    pub round_trip: Duration,
}

struct Node {
    leader: Rank,
    /// With the first rank that gave it. Letter case does not count.
    name: Option<(String, Rank)>,
    to_root: Duration,
    /// The nearest earlier node so far, and the round trip to it.
    nearest: (usize, Duration),
}

/// A rank is to find the nearest of these ranks.
pub(super) type Request = (Rank, Vec<Rank>);

pub(super) struct Finder {
    nodes: Vec<Node>,
    /// By rank.
    node_of: Vec<usize>,
    /// The nodes that are still looking for a near one. It is `None` before the first requests.
    searching: Option<Vec<usize>>,
}

impl Finder {
    /// Fails if the ranks of one node name different sites.
    pub fn new<'a>(peers: &[Peer], claim: impl Fn(Rank) -> Claim<'a>) -> Result<Self, Refusal> {
        let mut finder = Self { nodes: Vec::new(), node_of: Vec::new(), searching: None };
        let mut numbers = HashMap::new();
        for (rank, peer) in peers.iter().enumerate().map(|(rank, peer)| (Rank(rank), peer)) {
            let Claim { site, round_trip } = claim(rank);
            let number = *numbers.entry(peer.address.ip()).or_insert_with(|| {
                let nearest = (0, round_trip);
                finder.nodes.push(Node { leader: rank, name: None, to_root: round_trip, nearest });
                finder.nodes.len() - 1
            });
            finder.node_of.push(number);
            let node = &mut finder.nodes[number];
            node.to_root = node.to_root.min(round_trip);
            node.nearest.1 = node.to_root;
            let Some(site) = site else { continue };
            let (name, first) = node.name.get_or_insert_with(|| (site.into(), rank));
            if !name.eq_ignore_ascii_case(site) {
                let text = format!(
                    "the ranks of one node ({}) disagree on its site: TIERCE_SITE is {name:?} on \
                     {first}, and {site:?} on {rank}",
                    peer.address.ip()
                );
                return Err(Refusal::Conflict(rank, text));
            }
        }
        Ok(finder)
    }

    pub fn longest_round_trip(&self) -> Duration {
        self.nodes.iter().map(|node| node.to_root).max().unwrap_or_default()
    }

    /// What to measure next. It is empty once there is nothing more to learn.
    pub fn requests(&mut self) -> Vec<Request> {
        let leader = |node: usize| self.nodes[node].leader;
        let Some(searching) = &self.searching else {
            let is_needed = self.longest_round_trip() > LEAST_BOUNDARY
                && self.nodes.len() > 2
                && self.nodes.iter().any(|node| node.name.is_none());
            let others = || (1..self.nodes.len()).filter(|_| is_needed);
            // Ranks that all called at once may have held each other up, so each node looks again.
            let mut requests: Vec<_> =
                others().map(|node| (leader(node), vec![leader(0)])).collect();
            let far: Vec<_> = others().filter(|&node| !self.has_found_site(node)).collect();
            for (node, landmarks) in with_landmarks(&far) {
                requests[node - 1].1.extend(landmarks.iter().copied().map(leader));
            }
            self.searching = Some(far);
            return requests;
        };
        let is_left = |&node: &usize| !self.has_found_site(node);
        let left: Vec<_> =
            searching.iter().copied().skip(LANDMARKS_AT_ONCE).filter(is_left).collect();
        // If no landmark was near anyone, the nodes are all far apart.
        let has_helped = !searching.iter().all(is_left);
        let requests =
            with_landmarks(&left).filter(|(_, landmarks)| has_helped && !landmarks.is_empty());
        let requests = requests.map(|(node, landmarks)| {
            (leader(node), landmarks.iter().copied().map(leader).collect())
        });
        let requests = requests.collect();
        self.searching = Some(left);
        requests
    }

    /// The node of `from` has measured this round trip to that of `to`.
    pub fn note(&mut self, from: Rank, to: Rank, round_trip: Duration) {
        let other = self.node_of[to.0];
        let node = &mut self.nodes[self.node_of[from.0]];
        if round_trip < node.nearest.1 {
            node.nearest = (other, round_trip);
        }
    }

    fn has_found_site(&self, node: usize) -> bool {
        let Node { to_root, nearest: (_, nearest), .. } = self.nodes[node];
        nearest <= LEAST_BOUNDARY.max(to_root / GAP)
    }

    /// The shortest round trip that is a boundary, if any is.
    fn boundary(&self) -> Option<Duration> {
        let mut trips: Vec<_> = self.nodes[1..].iter().map(|node| node.nearest.1).collect();
        trips.sort();
        let is_boundary = |&index: &usize| {
            let usual = trips[(index - 1) / 2].saturating_mul(GAP);
            let longest = trips[index - 1].saturating_mul(LEAST_GAP);
            trips[index] > LEAST_BOUNDARY && trips[index] >= usual.max(longest)
        };
        (1..trips.len()).find(is_boundary).map(|index| trips[index])
    }

    /// For the log, once the peers have their sites.
    pub fn explain(&self, peers: &[Peer]) -> String {
        let reason = match self.boundary() {
            _ if self.nodes.iter().all(|node| node.name.is_some()) => "TIERCE_SITE says so".into(),
            Some(boundary) => {
                format!("a round trip of {boundary:.1?} is {GAP} times the usual one inside a site")
            }
            None => format!(
                "no round trip is both over {LEAST_BOUNDARY:?} and {GAP} times the usual one"
            ),
        };
        let sites = self.nodes.iter().map(|node| peers[node.leader.0].site);
        let trips = self.nodes[1..].iter().map(|node| format!("{:.1?}", node.nearest.1));
        format!(
            "the nodes are at sites {}, since {reason}; from the second on, each is {} from the nearest before it",
            listed(sites),
            listed(trips)
        )
    }

    /// Gives each peer its site. Nodes that have no name form sites among themselves.
    pub fn assign(&self, peers: &mut [Peer]) -> RoundTrips {
        let boundary = self.boundary().unwrap_or(Duration::MAX);
        let mut clusters = Vec::new();
        let mut sites = Vec::new();
        let mut numbers = HashMap::new();
        for (number, Node { name, nearest: (other, round_trip), .. }) in
            self.nodes.iter().enumerate()
        {
            let is_first = number == 0 || *round_trip >= boundary;
            clusters.push(if is_first { number } else { clusters[*other] });
            let key =
                name.as_ref().map(|(name, _)| name.to_ascii_lowercase()).ok_or(clusters[number]);
            let next = numbers.len();
            sites.push(*numbers.entry(key).or_insert(next));
        }
        for (peer, &node) in peers.iter_mut().zip(&self.node_of) {
            peer.site = sites[node];
        }

        let others = || self.nodes.iter().zip(&sites).skip(1);
        let near = others().filter(|&(node, &site)| sites[node.nearest.0] == site);
        let mut inside: Vec<_> = near.map(|(node, _)| node.nearest.1).collect();
        inside.sort();
        let between = others().filter(|&(_, &site)| site != 0).map(|(node, _)| node.to_root).max();
        let between = between.unwrap_or_default();
        let inside = inside.get(inside.len() / 2).copied().unwrap_or(USUAL_INSIDE.min(between));
        RoundTrips { inside, between }
    }
}

/// Each node with the landmarks that it measures. Those are the first few, and come before it.
fn with_landmarks(nodes: &[usize]) -> impl Iterator<Item = (usize, &[usize])> {
    nodes.iter().enumerate().map(|(index, &node)| (node, &nodes[..index.min(LANDMARKS_AT_ONCE)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One rank for each letter of `places`, each on its own node. Nodes with one letter are `inside`
    /// microseconds apart, and others `between`. Returns the sites, and the connections made.
    fn find(
        places: &str,
        inside: u64,
        between: u64,
        names: &[Option<&str>],
    ) -> (Vec<usize>, usize) {
        let places = places.as_bytes();
        let trip = |a: Rank, b: Rank| {
            Duration::from_micros(if places[a.0] == places[b.0] { inside } else { between })
        };
        let mut peers: Vec<_> =
            (0..places.len() as u8).map(|node| Peer::at(([10, 0, 0, node], 1).into())).collect();
        let claim = |rank: Rank| Claim {
            site: names.get(rank.0).copied().flatten(),
            round_trip: trip(rank, Rank(0)),
        };
        let mut finder = Finder::new(&peers, claim).unwrap();
        let mut connections = 0;
        while let requests @ [_, ..] = &finder.requests()[..] {
            for (from, targets) in requests {
                connections += targets.len();
                let to = *targets.iter().min_by_key(|&&to| trip(*from, to)).unwrap();
                finder.note(*from, to, trip(*from, to));
            }
        }
        finder.assign(&mut peers);
        (peers.iter().map(|peer| peer.site).collect(), connections)
    }

    #[test]
    fn sites_of_any_sizes_are_found_in_any_order_of_ranks() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sizes =
                (b'a'..=rng.u8(b'b'..b'l')).map(|site| (site, if site < b'c' { 1 } else { 2 }));
            let mut places: Vec<_> =
                sizes.flat_map(|(site, least)| vec![site; rng.usize(least..7)]).collect();
            places.push(b'a');
            rng.shuffle(&mut places);
            let (sites, _) = find(str::from_utf8(&places).unwrap(), 300, 20_000, &[]);
            for (a, b) in (0..places.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
                assert_eq!(sites[a] == sites[b], places[a] == places[b], "seed {seed}");
            }
        }
    }

    #[test]
    fn a_boundary_that_could_be_mistaken_is_none() {
        assert_eq!(find("abab", 100, 1900, &[]), (vec![0; 4], 0));
        assert_eq!(find("abab", 600, 5000, &[]).0, [0; 4]);
        assert_eq!(find("abab", 4000, 50_000, &[]).0, [0, 1, 0, 1]);
    }

    #[test]
    fn a_few_lengthened_round_trips_hide_no_boundary() {
        let micros = [20_300, 650, 2200, 612, 598, 587, 2400];
        let peers: Vec<_> = (0..8).map(|node| Peer::at(([10, 0, 0, node], 1).into())).collect();
        let trip = |rank: Rank| Duration::from_micros(micros[rank.0.max(1) - 1]);
        let finder = Finder::new(&peers, |rank| Claim { site: None, round_trip: trip(rank) });
        assert_eq!(finder.unwrap().boundary(), Some(trip(Rank(1))));
    }

    #[test]
    fn nodes_that_are_all_far_apart_are_one_site_after_few_connections() {
        let (sites, connections) = find(&"a".repeat(200), 50_000, 0, &[]);
        assert_eq!(sites, [0; 200]);
        assert!(connections <= 5 * 200, "{connections}");
    }

    #[test]
    fn names_override_what_is_measured() {
        let [x, y] = [Some("x"), Some("y")];
        assert_eq!(find("abab", 300, 20_000, &[x, x, y, y]), (vec![0, 0, 1, 1], 0));
        assert_eq!(find("aabab", 300, 20_000, &[None, x]).0, [0, 1, 2, 0, 2]);
    }
}
