//! Pairs offers with receives: each with the earliest of the other that fits it.

use crate::{element::DType, topology::Rank};
use std::collections::{HashMap, VecDeque};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub tag: u64,
    pub dtype: DType,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub from: Rank,
    pub(super) id: u64,
    pub label: Label,
}

impl Offer {
    fn fits(&self, from: Option<Rank>, tag: Option<u64>) -> bool {
        from.is_none_or(|from| from == self.from) && tag.is_none_or(|tag| tag == self.label.tag)
    }
}

type Arrival = (Offer, Option<Vec<u8>>);

#[derive(Default)]
pub(super) struct Matching {
    unclaimed: VecDeque<Arrival>,
    /// Each with its ticket, sender and tag.
    receives: VecDeque<(u64, Option<Rank>, u64)>,
    matched: HashMap<u64, Arrival>,
    /// So that a warm call allocates nothing.
    spare_letters: Vec<Vec<u8>>,
}

const MAX_SPARE_LETTERS: usize = 16;

impl Matching {
    pub fn arrive(&mut self, offer: Offer, letter: Option<&[u8]>) {
        let letter = letter.map(|bytes| {
            let mut letter = self.spare_letters.pop().unwrap_or_default();
            bytes.clone_into(&mut letter);
            letter
        });
        let waiting = self.receives.iter().position(|&(_, from, tag)| offer.fits(from, Some(tag)));
        match waiting.and_then(|place| self.receives.remove(place)) {
            Some((ticket, ..)) => drop(self.matched.insert(ticket, (offer, letter))),
            None => self.unclaimed.push_back((offer, letter)),
        }
    }

    pub fn expect(&mut self, ticket: u64, from: Option<Rank>, tag: u64) {
        // Either may be the first, so both queues get their room now.
        self.unclaimed.reserve(1);
        self.receives.reserve(1);
        let waiting = self.unclaimed.iter().position(|(offer, _)| offer.fits(from, Some(tag)));
        match waiting.and_then(|place| self.unclaimed.remove(place)) {
            Some(arrival) => drop(self.matched.insert(ticket, arrival)),
            None => self.receives.push_back((ticket, from, tag)),
        }
    }

    pub fn take<T>(
        &mut self,
        ticket: u64,
        open: impl FnOnce(Offer, Option<&[u8]>) -> T,
    ) -> Option<T> {
        let (offer, letter) = self.matched.remove(&ticket)?;
        let opened = open(offer, letter.as_deref());
        if self.spare_letters.len() < MAX_SPARE_LETTERS {
            self.spare_letters.extend(letter);
        }
        Some(opened)
    }

    pub fn peek(&self, from: Option<Rank>, tag: Option<u64>) -> Option<Offer> {
        self.unclaimed.iter().map(|arrival| arrival.0).find(|offer| offer.fits(from, tag))
    }
}
