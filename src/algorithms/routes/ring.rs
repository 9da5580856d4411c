//! The ring: `N − 1` steps in each half. A member only ever sends to the next, so no link has two
//! senders, and large buffers move at the links' rate.

use super::hop::{Hop, Position};
use crate::algorithms::step::When;

pub(super) fn reduce(position: Position, hop: &mut dyn FnMut(When, Hop)) {
    let Position { members, here, home, .. } = position;
    let first = position.after(home, 1);
    let place = position.distance(first, here);
    if place > 0 {
        let from = position.after(here, members - 1);
        hop(When::step(place - 1), Hop::Merge { from, covers: first..first + place, entry: 0 });
    }
    if here != home {
        hop(When::step(place), Hop::Send { to: position.after(here, 1) });
    }
}

pub(super) fn spread(position: Position, hop: &mut dyn FnMut(When, Hop)) {
    let Position { members, here, home, .. } = position;
    let place = position.distance(home, here);
    if place > 0 {
        let from = position.after(here, members - 1);
        hop(When::step(place - 1), Hop::Receive { from, covers: 0..members, entry: 0 });
    }
    if place + 1 < members {
        hop(When::step(place), Hop::Send { to: position.after(here, 1) });
    }
}
