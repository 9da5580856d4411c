//! Carries out one action of a plan, on a rank's memory and its channel.

use super::workspace::{StepBuffers, room};
use crate::{
    algorithms::{Action, Area, Place},
    element::{Encoding, Encodings, Reduce, copy},
    op::Attempt,
    topology::{LocalRank, Rank, Topology},
    transport::Channel,
};
use std::task::{Poll, ready};

/// The buffers of a round, or as much of them as may be used now.
pub(super) struct Memory<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    /// The chunks from this one on are not there yet.
    pub ready_chunks: usize,
    /// Whether a [`Lender`] answers for it, so that links need not copy what is sent from it.
    pub is_lent: bool,
}

/// Lends a call's buffers to its links, and has the loans repaid however the call ends.
pub(super) struct Lender<'a, C: Channel> {
    pub channel: &'a C,
    pub input: &'a [u8],
    pub output: &'a mut [u8],
}

impl<C: Channel> Lender<'_, C> {
    /// For one poll.
    #[inline]
    pub fn memory(&mut self) -> Memory<'_> {
        if self.channel.is_recalling() {
            self.repay();
        }
        let Self { input, output, .. } = self;
        Memory { input, output, ready_chunks: usize::MAX, is_lent: true }
    }

    #[inline]
    fn repay(&self) {
        self.channel.repay(self.input, self.input);
        self.channel.repay(self.output, self.output);
    }
}

impl<C: Channel> Drop for Lender<'_, C> {
    #[inline]
    fn drop(&mut self) {
        self.repay();
    }
}

struct Areas<'a, 'b> {
    memory: &'a mut Memory<'b>,
    scratch: &'a mut [u8],
    stack: &'a mut [u8],
}

impl Areas<'_, '_> {
    #[inline]
    fn read(&self, place: Place) -> &[u8] {
        match place.area {
            Area::Input => &self.memory.input[place.range()],
            Area::Output => &self.memory.output[place.range()],
            Area::Scratch => &self.scratch[place.range()],
            Area::Stack => &self.stack[place.range()],
        }
    }

    #[inline]
    fn write(&mut self, place: Place) -> &mut [u8] {
        match place.area {
            Area::Output => &mut self.memory.output[place.range()],
            Area::Scratch => &mut self.scratch[place.range()],
            Area::Stack => &mut self.stack[place.range()],
            Area::Input => unreachable!("an input is only read"),
        }
    }

    /// For places that do not overlap.
    #[inline]
    fn both(&mut self, from: Place, into: Place) -> (&[u8], &mut [u8]) {
        let [source, target] = [from.range(), into.range()];
        let Memory { input, output, .. } = self.memory;
        match (from.area, into.area) {
            (Area::Input, Area::Output) => (&input[source], &mut output[target]),
            (Area::Input, Area::Scratch) => (&input[source], &mut self.scratch[target]),
            (Area::Scratch, Area::Output) => (&self.scratch[source], &mut output[target]),
            (Area::Stack, Area::Output) => (&self.stack[source], &mut output[target]),
            (Area::Stack, Area::Scratch) => (&self.stack[source], &mut self.scratch[target]),
            (Area::Stack, Area::Stack) => {
                let (below, above) = self.stack.split_at_mut(source.start);
                (&above[..source.len()], &mut below[target])
            }
            _ => unreachable!("no plan moves {from:?} to {into:?}"),
        }
    }

    #[inline]
    fn copy(&mut self, from: Place, into: Place) {
        if from != into && into.len > 0 {
            let (from, into) = self.both(from, into);
            copy(into, from);
        }
    }
}

pub(super) struct Performer<'a, C, R> {
    pub topology: &'a Topology,
    pub channel: &'a C,
    pub reducer: &'a R,
    /// Of frames between nodes.
    pub encodings: Encodings,
}

impl<C: Channel, R: Reduce> Performer<'_, C, R> {
    #[inline]
    pub fn perform(
        &self,
        action: Action,
        memory: &mut Memory,
        buffers: &mut StepBuffers,
    ) -> Attempt {
        let Self { topology, channel, reducer, encodings } = *self;
        let StepBuffers { scratch, stack, partial, outgoing, incoming, is_encoded } = buffers;
        let mut areas = Areas { memory, scratch, stack };
        if let Some(place) = action.target().filter(|place| place.area == Area::Output)
            && channel.is_lent(areas.read(place))
        {
            // By the time that a sum comes back, its parts have usually been acknowledged.
            if let Action::Receive { from, .. } | Action::Merge { from, .. } = action {
                ready!(channel.await_frame(from, self.encoding_with(from).encoded_len(place.len)))?;
            }
            channel.repay(areas.memory.output, areas.read(place));
        }
        match action {
            Action::Send { to, from } if self.encoding_with(to) == Encoding::Exact => {
                let is_lent =
                    areas.memory.is_lent && matches!(from.area, Area::Input | Area::Output);
                let frame = areas.read(from);
                return if is_lent { channel.lend(to, frame) } else { channel.send(to, frame) };
            }
            Action::Send { to, from } => {
                let encoding = self.encoding_with(to);
                let frame = room(outgoing, encoding.encoded_len(from.len));
                if !*is_encoded {
                    encoding.encode(frame, areas.read(from));
                }
                let attempt = channel.send(to, frame);
                *is_encoded = attempt.is_pending();
                return attempt;
            }
            Action::Multicast { from } => return channel.multicast(areas.read(from)),
            Action::Receive { from, into } => {
                return self.receive(from, areas.write(into), incoming);
            }
            Action::Fold { own, into } => {
                return channel.read_each(into.len, |part| {
                    let place = topology.local_rank().0;
                    let ranks = topology.ranks_here().len();
                    areas.copy(own, into);
                    reducer.fold(areas.write(into), place, ranks, |i| part(LocalRank(i)));
                });
            }
            Action::Merge { from, own, into, own_ranks, their_ranks }
                if own == into || into.len == 0 =>
            {
                let theirs = room(partial, into.len);
                ready!(self.receive(from, theirs, incoming))?;
                reducer.merge(areas.write(into), own_ranks, theirs, their_ranks);
            }
            Action::Merge { from, own, into, own_ranks, their_ranks } => {
                let (own, theirs) = areas.both(own, into);
                ready!(self.receive(from, theirs, incoming))?;
                reducer.merge(theirs, their_ranks, own, own_ranks);
            }
            Action::Combine { into, .. } if into.len == 0 => {}
            Action::Combine { from, own, into, own_ranks, their_ranks } => {
                areas.copy(own, into);
                let (theirs, sum) = areas.both(from, into);
                reducer.merge(sum, own_ranks, theirs, their_ranks);
            }
            Action::Copy { from, into } => areas.copy(from, into),
            Action::Clear(place) => areas.write(place).fill(0),
            Action::Quantize { place, for_other_sites } => {
                let encoding = if for_other_sites { encodings.between } else { encodings.inside };
                if encoding != Encoding::Exact {
                    quantize(encoding, areas.write(place));
                }
            }
        }
        channel.note_progress();
        Poll::Ready(Ok(()))
    }

    /// Has the link that an action needs made now, so that links are not made one after another.
    #[inline]
    pub fn prepare(&self, action: Action) {
        if let Action::Send { to: peer, .. }
        | Action::Receive { from: peer, .. }
        | Action::Merge { from: peer, .. } = action
        {
            self.channel.connect(peer);
        }
    }

    /// For an action that has to wait for its turn.
    pub fn anticipate(&self, action: Action) {
        match action {
            Action::Receive { from, .. } | Action::Merge { from, .. } => self.channel.expect(from),
            Action::Fold { .. } => self.channel.expect_each(),
            _ => {}
        }
    }

    #[inline]
    fn encoding_with(&self, peer: Rank) -> Encoding {
        if self.encodings == Encodings::EXACT || self.topology.is_near(peer) {
            Encoding::Exact
        } else if self.topology.is_at_site(peer) {
            self.encodings.inside
        } else {
            self.encodings.between
        }
    }

    #[inline]
    fn receive(&self, from: Rank, values: &mut [u8], incoming: &mut Vec<u8>) -> Attempt {
        let encoding = self.encoding_with(from);
        if encoding == Encoding::Exact {
            return self.channel.receive(from, values);
        }
        let frame = room(incoming, encoding.encoded_len(values.len()));
        ready!(self.channel.receive(from, frame))?;
        encoding.decode(values, frame);
        Poll::Ready(Ok(()))
    }
}

/// It has a buffer of its own, since one frame may be arriving and another waiting to leave.
fn quantize(encoding: Encoding, values: &mut [u8]) {
    /// It is a whole number of blocks in every wire format.
    const STRETCH_BYTES: usize = 2048;
    let mut frame = [0; STRETCH_BYTES];
    for values in values.chunks_mut(STRETCH_BYTES) {
        let frame = &mut frame[..encoding.encoded_len(values.len())];
        encoding.encode(frame, values);
        encoding.decode(values, frame);
    }
}
