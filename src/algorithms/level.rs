//! Turns the hops of one chunk's routes into a rank's actions.

use super::{
    routes::{Hop, Position, Route},
    step::{Action, Place, When},
};
use crate::topology::Rank;
use std::ops::Range;

/// More than the height of the tree over any number of nodes.
const MAX_ENTRIES: usize = 16;

/// The nodes of this rank's site, or the sites, as they concern one chunk.
pub(super) struct Level<'a> {
    pub route: Route,
    pub position: Position,
    /// The rank that works on the chunk for a member.
    pub owner: &'a dyn Fn(usize) -> Rank,
    /// How many ranks some members hold.
    pub ranks: &'a dyn Fn(Range<usize>) -> usize,
    /// How far apart the numbers of its steps are.
    pub spacing: usize,
}

impl Level<'_> {
    pub fn is_home(&self) -> bool {
        self.position.here == self.position.home
    }

    fn ranks_in(&self, covers: Range<usize>) -> usize {
        let wrapped = covers.end.saturating_sub(self.position.members);
        (self.ranks)(covers.start..covers.end - wrapped) + (self.ranks)(0..wrapped)
    }

    fn when(&self, first: usize, When { number, turn }: When) -> When {
        When { number: first + number * self.spacing, turn }
    }
}

/// One chunk at its owner.
pub(super) struct Progress {
    /// Where the chunk's latest value lies. Any new one goes into `work`.
    pub latest: Place,
    pub work: Place,
    /// Where entry 1 of the stack starts, and the others follow it.
    stack: Place,
    /// How many ranks each entry covers.
    ranks: [usize; MAX_ENTRIES],
}

impl Progress {
    pub fn new(latest: Place, work: Place, stack: Place, ranks: usize) -> Self {
        Self { latest, work, stack, ranks: [ranks; _] }
    }

    /// Says that the next action leaves a new value in `work`, and returns where the old one lies.
    pub fn renew(&mut self) -> Place {
        std::mem::replace(&mut self.latest, self.work)
    }

    /// Where an entry lies, and where its next value goes.
    fn update(&mut self, entry: usize) -> (Place, Place) {
        if entry == 0 {
            return (self.renew(), self.work);
        }
        let start = self.stack.start + (entry - 1) * self.stack.len;
        let place = Place { start, len: self.work.len, ..self.stack };
        (place, place)
    }

    /// Takes the chunk towards the level's home, in steps from number `first` on.
    pub fn reduce(&mut self, level: &Level, first: usize, step: &mut impl FnMut(When, Action)) {
        level.route.reduce(level.position, &mut |when, hop| {
            let action = match hop {
                Hop::Send { to } => Action::Send { to: (level.owner)(to), from: self.latest },
                Hop::Receive { from, covers, entry } => {
                    self.ranks[entry] = level.ranks_in(covers);
                    Action::Receive { from: (level.owner)(from), into: self.update(entry).1 }
                }
                Hop::Merge { from, covers, entry } => {
                    let own_ranks = self.ranks[entry];
                    let their_ranks = level.ranks_in(covers);
                    let (own, into) = self.update(entry);
                    self.ranks[entry] += their_ranks;
                    Action::Merge { from: (level.owner)(from), own, into, own_ranks, their_ranks }
                }
                Hop::Collapse { entry } => {
                    let own_ranks = self.ranks[entry - 1];
                    let their_ranks = self.ranks[entry];
                    let (from, _) = self.update(entry);
                    let (own, into) = self.update(entry - 1);
                    self.ranks[entry - 1] += their_ranks;
                    Action::Combine { from, own, into, own_ranks, their_ranks }
                }
            };
            step(level.when(first, when), action);
        });
    }

    /// Takes it outwards from there. The `source` has it already, and gets an empty frame.
    pub fn spread(
        &mut self,
        level: &Level,
        first: usize,
        source: Option<Rank>,
        step: &mut impl FnMut(When, Action),
    ) {
        let has_it = |member| source == Some((level.owner)(member));
        level.route.spread(level.position, &mut |when, hop| {
            let action = match hop {
                Hop::Send { to } => {
                    let from = if has_it(to) { Place::EMPTY } else { self.latest };
                    Action::Send { to: (level.owner)(to), from }
                }
                Hop::Receive { from, .. } if has_it(level.position.here) => {
                    Action::Receive { from: (level.owner)(from), into: Place::EMPTY }
                }
                Hop::Receive { from, .. } => {
                    Action::Receive { from: (level.owner)(from), into: self.update(0).1 }
                }
                Hop::Merge { .. } | Hop::Collapse { .. } => unreachable!("spreading adds nothing"),
            };
            step(level.when(first, when), action);
        });
    }
}
