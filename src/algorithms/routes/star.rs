//! The star: the ring's bytes and the ring's sum, in one step a half. Every member sends straight to
//! the chunk's home, which may be any of them.

use super::hop::{Hop, Position};
use crate::algorithms::step::When;

pub(super) fn reduce(position: Position, hop: &mut dyn FnMut(When, Hop)) {
    let Position { members, here, home, last, .. } = position;
    let first = position.after(last, 1);
    let own_turn = position.distance(first, here);
    if here != home {
        return hop(When { number: 0, turn: own_turn }, Hop::Send { to: home });
    }
    for turn in 0..members {
        let from = position.after(first, turn);
        let covers = from..from + 1;
        // The members before this one are summed apart, unless there is only one.
        let is_apart = own_turn > 1 && turn <= own_turn;
        let next = match turn {
            _ if turn == own_turn && is_apart => Hop::Collapse { entry: 1 },
            _ if turn == own_turn => continue,
            0 if is_apart => Hop::Receive { from, covers, entry: 1 },
            _ => Hop::Merge { from, covers, entry: usize::from(is_apart) },
        };
        hop(When { number: 0, turn }, next);
    }
}

pub(super) fn spread(position: Position, hop: &mut dyn FnMut(When, Hop)) {
    let Position { members, here, home, .. } = position;
    if here != home {
        let when = When { number: 0, turn: position.distance(home, here) };
        return hop(when, Hop::Receive { from: home, covers: 0..members, entry: 0 });
    }
    for turn in 1..members {
        hop(When { number: 0, turn }, Hop::Send { to: position.after(home, turn) });
    }
}
