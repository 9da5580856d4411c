//! Carries out one action of a plan, on a rank's memory and its channel.

use super::workspace::{StepBuffers, room};
use crate::{
    algorithms::{Action, Area, Place},
    element::{Reduce, Wire, copy},
    op::Attempt,
    topology::{LocalRank, Rank, Topology},
    transport::Channel,
};
use std::task::{Poll, ready};

/// The buffers of a round, or as much of them as may be used now.
pub(super) struct Memory<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    /// Where `output` starts in the whole output.
    pub output_start: usize,
    /// The chunks from this one on are not there yet.
    pub ready_chunks: usize,
}

impl<'a> Memory<'a> {
    #[inline]
    pub fn whole(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { input, output, output_start: 0, ready_chunks: usize::MAX }
    }
}

struct Areas<'a, 'b> {
    memory: &'a mut Memory<'b>,
    scratch: &'a mut [u8],
}

impl Areas<'_, '_> {
    #[inline]
    fn read(&self, place: Place) -> &[u8] {
        match place.area {
            Area::Input => &self.memory.input[place.range()],
            Area::Output => &self.memory.output[self.in_output(place)],
            Area::Scratch => &self.scratch[place.range()],
        }
    }

    #[inline]
    fn write(&mut self, place: Place) -> &mut [u8] {
        let in_output = self.in_output(place);
        match place.area {
            Area::Output => &mut self.memory.output[in_output],
            Area::Scratch => &mut self.scratch[place.range()],
            Area::Input => unreachable!("an input is only read"),
        }
    }

    /// For places in different areas.
    #[inline]
    fn both(&mut self, from: Place, into: Place) -> (&[u8], &mut [u8]) {
        let [source, target] = [from, into].map(|place| match place.area {
            Area::Output => self.in_output(place),
            Area::Input | Area::Scratch => place.range(),
        });
        let Memory { input, output, .. } = self.memory;
        match (from.area, into.area) {
            (Area::Input, Area::Output) => (&input[source], &mut output[target]),
            (Area::Input, Area::Scratch) => (&input[source], &mut self.scratch[target]),
            (Area::Scratch, Area::Output) => (&self.scratch[source], &mut output[target]),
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

    #[inline]
    fn in_output(&self, place: Place) -> std::ops::Range<usize> {
        let start = place.start.saturating_sub(self.memory.output_start);
        start..start + place.len
    }
}

pub(super) struct Performer<'a, C, R> {
    pub topology: &'a Topology,
    pub channel: &'a C,
    pub reducer: &'a R,
    /// The format of frames between nodes.
    pub wire: Wire,
}

impl<C: Channel, R: Reduce> Performer<'_, C, R> {
    #[inline]
    pub fn perform(
        &self,
        action: Action,
        memory: &mut Memory,
        buffers: &mut StepBuffers,
    ) -> Attempt {
        let Self { topology, channel, reducer, wire } = *self;
        let StepBuffers { scratch, partial, outgoing, incoming, is_encoded } = buffers;
        let mut areas = Areas { memory, scratch };
        match action {
            Action::Send { to, from } if self.is_exact_with(to) => {
                return channel.send(to, areas.read(from));
            }
            Action::Send { to, from } => {
                let frame = room(outgoing, wire.encoded_len(from.len));
                if !*is_encoded {
                    wire.encode(frame, areas.read(from));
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
            Action::Copy { from, into } => areas.copy(from, into),
            Action::Clear(place) => areas.write(place).fill(0),
            Action::Quantize(place) if wire != Wire::Exact => {
                // A frame may be arriving in `incoming`, or waiting in `outgoing`.
                let mut frame = [0; QUANTIZED_BYTES];
                for values in areas.write(place).chunks_mut(QUANTIZED_BYTES) {
                    let frame = &mut frame[..wire.encoded_len(values.len())];
                    wire.encode(frame, values);
                    wire.decode(values, frame);
                }
            }
            Action::Quantize(_) => {}
        }
        channel.note_progress();
        Poll::Ready(Ok(()))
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
    fn is_exact_with(&self, peer: Rank) -> bool {
        self.wire == Wire::Exact || self.topology.is_near(peer)
    }

    #[inline]
    fn receive(&self, from: Rank, values: &mut [u8], incoming: &mut Vec<u8>) -> Attempt {
        if self.is_exact_with(from) {
            return self.channel.receive(from, values);
        }
        let frame = room(incoming, self.wire.encoded_len(values.len()));
        ready!(self.channel.receive(from, frame))?;
        self.wire.decode(values, frame);
        Poll::Ready(Ok(()))
    }
}

/// How much is quantized at a time. It is a whole number of blocks in every wire format.
const QUANTIZED_BYTES: usize = 2048;
