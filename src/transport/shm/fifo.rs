//! A link through shared memory: one FIFO in each direction.
#![allow(unsafe_code)]

use super::{
    protocol::{self, Cursor},
    segment::{INLINE_BYTES, Receipts, SLOTS, Segment, Slot},
};
use crate::{
    element::copy,
    net::LinkError,
    topology::GRAIN,
    transport::{Header, link::Link},
};
use std::{ptr::NonNull, sync::Arc};

/// Which of a writer's rings holds a payload that is not inline.
#[derive(Clone, Copy)]
pub(super) enum Ring {
    Own,
    Multicast,
}

/// Where a payload lies in a ring.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub ring: Ring,
    pub start: u64,
}

/// The addresses of one FIFO's parts, which are worked out once.
struct Parts {
    slots: NonNull<[Slot; SLOTS]>,
    receipts: NonNull<Receipts>,
    /// By [`Ring`].
    rings: [NonNull<u8>; 2],
}

impl Parts {
    fn of(segment: &Segment, writer: usize, reader: usize) -> Self {
        Self {
            slots: segment.slots(writer, reader).into(),
            receipts: segment.receipts(writer, reader).into(),
            rings: [segment.ring(writer, reader), segment.ring(writer, writer)],
        }
    }

    #[inline]
    fn slot(&self, position: u64) -> &Slot {
        // SAFETY: the link that holds these parts keeps their segment.
        unsafe { &self.slots.as_ref()[position as usize % SLOTS] }
    }

    #[inline]
    fn receipts(&self) -> &Receipts {
        // SAFETY: as above.
        unsafe { self.receipts.as_ref() }
    }
}

/// The frame that the reader is at, once its header has been checked.
#[derive(Clone, Copy)]
struct Head {
    header: Header,
    payload: NonNull<u8>,
    stretch: Option<Stretch>,
}

pub(crate) struct Fifo {
    segment: Arc<Segment>,
    ring_bytes: u64,
    outgoing: Parts,
    incoming: Parts,
    slots: Cursor,
    ring: Cursor,
    /// The end of the last payload that this reader was sent in the multicast ring.
    multicast_end: u64,
    /// The position of the next slot to read.
    next: u64,
    head: Option<Head>,
}

// SAFETY: the pointers lead into the segment, which any thread may use.
unsafe impl Send for Fifo {}

/// What a payload takes of a ring.
#[inline]
pub(super) fn ring_len(payload_len: usize) -> u64 {
    payload_len.next_multiple_of(GRAIN) as u64
}

impl Fifo {
    pub(super) fn new(segment: &Arc<Segment>, me: usize, peer: usize) -> Self {
        Self {
            segment: segment.clone(),
            ring_bytes: segment.shape.fifo_bytes as u64,
            outgoing: Parts::of(segment, me, peer),
            incoming: Parts::of(segment, peer, me),
            slots: Cursor::default(),
            ring: Cursor::default(),
            multicast_end: 0,
            next: 0,
            head: None,
        }
    }

    #[inline]
    pub(super) fn has_slot(&mut self) -> bool {
        let receipt = &self.outgoing.receipts().slots;
        self.slots.reserve(1, SLOTS as u64, || protocol::released(receipt)).is_some()
    }

    /// Finds room for a payload in this link's own ring.
    #[inline]
    pub(super) fn reserve(&mut self, len: usize) -> Option<Stretch> {
        let receipt = &self.outgoing.receipts().rings[Ring::Own as usize];
        let start =
            self.ring.reserve(ring_len(len), self.ring_bytes, || protocol::released(receipt))?;
        Some(Stretch { ring: Ring::Own, start })
    }

    /// How far the reader has freed the multicast ring, if it has yet to read some of that.
    pub(super) fn multicast_receipt(&self) -> Option<u64> {
        let receipt = protocol::released(&self.outgoing.receipts().rings[Ring::Multicast as usize]);
        (receipt < self.multicast_end).then_some(receipt)
    }

    /// # Safety
    /// The stretch must be reserved for a payload of this length.
    #[inline]
    pub(super) unsafe fn fill(&mut self, stretch: Stretch, payload: &[u8]) {
        let offset = (stretch.start & (self.ring_bytes - 1)) as usize;
        if stretch.start == 0 {
            self.segment.populate(self.outgoing.rings[stretch.ring as usize]);
        }
        // SAFETY: a reserved stretch lies inside its ring, and no reader looks at it.
        unsafe {
            let start = self.outgoing.rings[stretch.ring as usize].add(offset);
            copy(std::slice::from_raw_parts_mut(start.as_ptr(), payload.len()), payload);
        }
    }

    /// Sends a frame whose payload has been put in `stretch`.
    ///
    /// # Safety
    /// [`has_slot`](Self::has_slot) must have returned true since the last frame.
    #[inline]
    pub(super) unsafe fn publish_stretch(&mut self, header: &Header, stretch: Stretch) {
        let end = stretch.start + ring_len(header.payload_len());
        match stretch.ring {
            Ring::Own => self.ring.end = end,
            Ring::Multicast => self.multicast_end = end,
        }
        // The start is a multiple of the grain, so its lowest bit is free to name the ring.
        let word = stretch.start | stretch.ring as u64;
        // SAFETY: the caller's promise.
        unsafe { self.publish(header, &word.to_ne_bytes()) }
    }

    /// # Safety
    /// As above.
    #[inline]
    unsafe fn publish(&mut self, header: &Header, inline: &[u8]) {
        let slot = self.outgoing.slot(self.slots.end);
        // SAFETY: the slot is reserved, so the reader does not look past its stamp.
        unsafe {
            (&mut *slot.inline.get())[..inline.len()].copy_from_slice(inline);
            slot.header.get().write(*header);
        }
        protocol::publish(&slot.stamp, self.slots.end);
        self.slots.end += 1;
    }

    /// The payload of the frame that `peek` has shown.
    #[inline]
    pub(super) fn payload(&self) -> &[u8] {
        let head = self.head.as_ref().expect("a frame is read only once it has come");
        // SAFETY: `peek` has checked the range, and the writer leaves it alone until `pop`.
        unsafe { std::slice::from_raw_parts(head.payload.as_ptr(), head.header.payload_len()) }
    }
}

impl Link for Fifo {
    #[inline]
    fn max_payload(&self) -> usize {
        self.ring_bytes as usize / 4
    }

    #[inline(always)]
    fn send(&mut self, header: &Header, payload: &[u8], _: bool) -> Result<bool, LinkError> {
        assert!(payload.len() <= self.max_payload(), "a frame outgrew its FIFO");
        if !self.has_slot() {
            return Ok(false);
        }
        if payload.len() <= INLINE_BYTES {
            // SAFETY: there is a slot.
            unsafe { self.publish(header, payload) };
            return Ok(true);
        }
        let Some(stretch) = self.reserve(payload.len()) else { return Ok(false) };
        // SAFETY: there is a slot, and the stretch was just reserved.
        unsafe {
            self.fill(stretch, payload);
            self.publish_stretch(header, stretch);
        }
        Ok(true)
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        let slot = self.incoming.slot(self.next);
        if !protocol::is_published(&slot.stamp, self.next) {
            return Ok(None);
        }
        // SAFETY: the writer leaves a published slot alone, and any bits are a header.
        let (header, inline) = unsafe { (slot.header.get().read(), &*slot.inline.get()) };
        let mut head = Head { header, payload: NonNull::from(inline).cast(), stretch: None };
        if header.payload_len() > INLINE_BYTES {
            let word: u64 = bytemuck::pod_read_unaligned(&inline[..8]);
            let ring = if word & 1 == 0 { Ring::Own } else { Ring::Multicast };
            let start = word & !1;
            let offset = start & (self.ring_bytes - 1);
            if header.payload_len() > self.max_payload()
                || offset + u64::from(header.len) > self.ring_bytes
            {
                return Err(LinkError::Closed);
            }
            // SAFETY: the offset lies inside the ring.
            head.payload = unsafe { self.incoming.rings[ring as usize].add(offset as usize) };
            head.stretch = Some(Stretch { ring, start });
        }
        self.head = Some(head);
        Ok(Some(header))
    }

    #[inline(always)]
    fn read(&mut self, offset: usize, rest: &mut [u8]) -> Result<usize, LinkError> {
        copy(rest, &self.payload()[offset..]);
        Ok(rest.len())
    }

    #[inline(always)]
    fn pop(&mut self) {
        let receipts = self.incoming.receipts();
        if let Some(Head { header, stretch: Some(Stretch { ring, start }), .. }) = self.head.take()
        {
            let end = start.wrapping_add(ring_len(header.payload_len()));
            protocol::release(&receipts.rings[ring as usize], end);
        }
        self.next += 1;
        protocol::release(&receipts.slots, self.next);
    }
}
