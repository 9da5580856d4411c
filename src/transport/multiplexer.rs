//! Shares one link among channels, so that none can block another.
//!
//! A reader that finds another channel's frame in its way moves that frame to a stash. When a
//! channel's stash grows large, its sender is asked to pause, on that channel alone. So each channel
//! has its own credit, and the usual case of one call at a time pays nothing for it.

use super::{
    ChannelId, Header, Pace,
    frame::{BULK_BYTES, PAUSE, RESUME},
    link::Link,
};
use crate::{net::LinkError, sync::lock, topology::ContextId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

/// A stash of this size pauses its channel. A sender looks for a pause each time it has sent this much.
const CREDIT_BYTES: usize = 1 << 20;
/// A frame of up to this size is stashed at once, since copying it is quicker than waiting.
const SMALL_BYTES: usize = 4 << 10;
/// A larger frame's own reader has this long to take it.
const GRACE: Duration = Duration::from_micros(30);
/// Room can also come from other links and other threads, and then wakes nobody.
const ROOM_PERIOD: Duration = Duration::from_millis(1);

/// The contexts that this process is in. Frames for any other are dropped, unless they begin it.
pub(super) type OpenContexts = Arc<Mutex<FxHashSet<ContextId>>>;

struct Stashed {
    header: Header,
    payload: Vec<u8>,
    /// The frame's reader already has the bytes before this.
    start: usize,
}

#[derive(Default)]
struct Stash {
    frames: VecDeque<Stashed>,
    bytes: usize,
    is_paused: bool,
}

pub(crate) struct Multiplexer<L: ?Sized = dyn Link> {
    open: OpenContexts,
    /// None of them is empty.
    stashes: FxHashMap<ChannelId, Stash>,
    /// How much of the link's next frame has been read.
    taken: usize,
    /// That frame, if it is on its way to a stash.
    stashing: Option<Stashed>,
    /// When a reader first found a frame in its way, unless a frame's own reader has come since.
    blocked_since: Option<Instant>,
    /// The channels that the peer has paused.
    paused: Vec<ChannelId>,
    notices: VecDeque<Header>,
    /// Whether the link may be holding back a notice.
    has_unflushed_notice: bool,
    /// What has been sent since the last look for a pause.
    unchecked: usize,
    pub(super) link: L,
}

impl<L: Link> Multiplexer<L> {
    pub(super) fn new(link: L, open: OpenContexts) -> Self {
        Self {
            open,
            stashes: FxHashMap::default(),
            taken: 0,
            stashing: None,
            blocked_since: None,
            paused: Vec::new(),
            notices: VecDeque::new(),
            has_unflushed_notice: false,
            unchecked: 0,
            link,
        }
    }
}

impl<L: Link + ?Sized> Multiplexer<L> {
    pub(crate) fn max_payload(&self) -> usize {
        self.link.max_payload()
    }

    #[inline]
    pub(crate) fn crosses_network(&self) -> bool {
        self.link.crosses_network()
    }

    /// How much of the link's next frame has been read.
    pub(super) fn taken(&self) -> usize {
        self.taken
    }

    /// As [`Link::send`]. It also returns false while the frame's channel is paused.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        more: bool,
        pace: &Pace,
    ) -> Result<bool, LinkError> {
        self.send_by(L::send, header, payload, more, pace)
    }

    /// The same for [`Link::lend`].
    pub(crate) fn lend(
        &mut self,
        header: &Header,
        payload: &[u8],
        more: bool,
        pace: &Pace,
    ) -> Result<bool, LinkError> {
        self.send_by(L::lend, header, payload, more, pace)
    }

    /// As [`Link::is_recalling`].
    pub(crate) fn is_recalling(&self) -> bool {
        self.link.is_recalling()
    }

    /// As [`Link::repay`].
    pub(crate) fn repay(&mut self, memory: &[u8], part: &[u8]) {
        self.link.repay(memory, part);
    }

    #[inline(always)]
    fn send_by(
        &mut self,
        send: impl FnOnce(&mut L, &Header, &[u8], bool) -> Result<bool, LinkError>,
        header: &Header,
        payload: &[u8],
        more: bool,
        pace: &Pace,
    ) -> Result<bool, LinkError> {
        if !self.may_send(header.channel(), pace)? {
            return Ok(false);
        }
        if !send(&mut self.link, header, payload, more)? {
            if self.link.awaits_acknowledgement() {
                self.read_acknowledgements(pace)?;
            }
            return Ok(false);
        }
        self.note_sent(payload.len(), pace);
        Ok(true)
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Result<bool, LinkError> {
        self.link.flush()
    }

    /// As [`Link::has_dispatched`].
    #[inline]
    pub(crate) fn has_dispatched(&mut self, channel: ChannelId) -> bool {
        self.link.has_dispatched(channel)
    }

    /// Stashes all that has come, for a link whose connection is ending. Any error is met again later.
    pub(super) fn drain(&mut self) {
        let pace = Pace::default();
        self.blocked_since = Instant::now().checked_sub(GRACE);
        while let Ok(Next::Passed) = self.advance(None, &pace) {}
    }

    #[inline(always)]
    pub(super) fn may_send(&mut self, channel: ChannelId, pace: &Pace) -> Result<bool, LinkError> {
        if self.paused.is_empty() && self.unchecked < CREDIT_BYTES {
            return Ok(true);
        }
        self.read_notices(channel, pace)?;
        Ok(!self.paused.contains(&channel))
    }

    #[inline]
    pub(super) fn note_sent(&mut self, bytes: usize, pace: &Pace) {
        self.unchecked += size_of::<Header>() + bytes;
        self.note_traffic(bytes, bytes, pace);
        pace.note_activity();
    }

    /// Counts `bytes` of a frame that has `frame_bytes`.
    #[inline(always)]
    fn note_traffic(&self, bytes: usize, frame_bytes: usize, pace: &Pace) {
        if frame_bytes >= BULK_BYTES && self.link.crosses_network() {
            pace.note_bulk(bytes);
        }
    }

    /// As [`Link::anticipate`]. Returns false if there is surely nothing for `peek` to show.
    #[inline]
    pub(super) fn anticipate(
        &mut self,
        header: &Header,
        room: &mut [u8],
        pace: &Pace,
    ) -> Result<bool, LinkError> {
        if !self.is_clear() {
            return Ok(true);
        }
        let Some(placed) = self.link.anticipate(header, room)? else { return Ok(false) };
        if placed > 0 {
            self.taken = placed;
            self.note_traffic(placed, room.len(), pace);
            pace.note_activity();
        }
        Ok(true)
    }

    /// As [`Link::is_drained`].
    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.is_clear() && self.link.is_drained()
    }

    /// Whether the link holds all that there is to read, and no notice has to go.
    #[inline(always)]
    fn is_clear(&self) -> bool {
        self.stashes.is_empty() && self.stashing.is_none() && !self.has_unflushed_notice
    }

    /// The header of the channel's next frame, once that has come.
    #[inline(always)]
    pub(crate) fn peek(
        &mut self,
        channel: ChannelId,
        pace: &Pace,
    ) -> Result<Option<Header>, LinkError> {
        if self.is_clear() {
            match self.link.peek()? {
                Some(header) if is_notice(&header) || header.channel() != channel => {}
                next => return Ok(next),
            }
        }
        self.peek_past_others(channel, pace)
    }

    /// Fills `payload` from the frame that `peek` has just shown, and returns true once it is whole.
    /// Until then, the caller must come back with the same memory.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        channel: ChannelId,
        payload: &mut [u8],
        pace: &Pace,
    ) -> Result<bool, LinkError> {
        if let Some(Stashed { payload: stashed, start, .. }) = self.stashed(channel) {
            payload[*start..].copy_from_slice(&stashed[*start..]);
        } else if !self.read_link(payload, pace)? {
            return Ok(false);
        }
        self.pop(channel, pace);
        Ok(true)
    }

    /// Drops the frame that `peek` has just shown. Returns false if some of it has yet to come.
    pub(crate) fn discard(&mut self, header: &Header, pace: &Pace) -> Result<bool, LinkError> {
        self.read(header.channel(), &mut vec![0; header.payload_len()], pace)
    }

    /// Moves on from the frame that `peek` has just shown.
    #[inline(always)]
    pub(super) fn pop(&mut self, channel: ChannelId, pace: &Pace) {
        pace.note_activity();
        if !self.stashes.is_empty() && self.pop_stashed(channel) {
            return;
        }
        self.blocked_since = None;
        self.pop_link();
    }

    /// The payload of the channel's next frame, if that is in its stash.
    #[inline]
    pub(super) fn stashed_payload(&self, channel: ChannelId) -> Option<&[u8]> {
        self.stashed(channel).map(|frame| &frame.payload[..])
    }

    /// Drops what is kept for a context that has closed.
    pub(super) fn forget(&mut self, context: ContextId) {
        let is_kept =
            |channel: &ChannelId| *channel == ChannelId::MESSAGES || channel.context != context;
        self.stashes.retain(|channel, _| is_kept(channel));
        self.paused.retain(is_kept);
    }

    #[inline]
    fn stashed(&self, channel: ChannelId) -> Option<&Stashed> {
        if self.stashes.is_empty() { None } else { self.stashes.get(&channel)?.frames.front() }
    }

    #[inline(always)]
    fn read_link(&mut self, payload: &mut [u8], pace: &Pace) -> Result<bool, LinkError> {
        let read = self.link.read(self.taken, &mut payload[self.taken..])?;
        if read > 0 {
            self.taken += read;
            self.note_traffic(read, payload.len(), pace);
            pace.note_activity();
        }
        Ok(self.taken == payload.len())
    }

    #[inline]
    fn pop_link(&mut self) {
        self.taken = 0;
        self.link.pop();
    }

    #[cold]
    fn pop_stashed(&mut self, channel: ChannelId) -> bool {
        let Some(stash) = self.stashes.get_mut(&channel) else { return false };
        stash.bytes -= stash.frames.pop_front().map_or(0, |frame| weight(&frame));
        if stash.frames.is_empty() && self.stashes.remove(&channel).is_some_and(|s| s.is_paused) {
            self.notify(Header::notice(RESUME, channel));
        }
        true
    }

    #[cold]
    fn peek_past_others(
        &mut self,
        channel: ChannelId,
        pace: &Pace,
    ) -> Result<Option<Header>, LinkError> {
        self.send_notices();
        loop {
            if let Some(frame) = self.stashed(channel) {
                return Ok(Some(frame.header));
            }
            match self.advance(Some(channel), pace)? {
                Next::Own(header) => return Ok(Some(header)),
                Next::Nothing => return Ok(None),
                Next::Passed => {}
            }
        }
    }

    /// Reads on for as long as that takes nothing from `channel`'s own reader. While that channel is
    /// paused, its reader may be waiting for this very send, so then its frames are stashed too.
    #[cold]
    fn read_notices(&mut self, channel: ChannelId, pace: &Pace) -> Result<(), LinkError> {
        self.send_notices();
        self.unchecked = 0;
        loop {
            let own = Some(channel).filter(|channel| !self.paused.contains(channel));
            if !matches!(self.advance(own, pace)?, Next::Passed) {
                return Ok(());
            }
        }
    }

    /// Reads on, past any channel's frames, until the link has room again.
    #[cold]
    fn read_acknowledgements(&mut self, pace: &Pace) -> Result<(), LinkError> {
        loop {
            let next = self.advance(None, pace)?;
            if !self.link.awaits_acknowledgement() {
                pace.note_activity();
                return Ok(());
            }
            if !matches!(next, Next::Passed) {
                pace.retry_within(ROOM_PERIOD);
                return Ok(());
            }
        }
    }

    /// Deals with the link's next frame, unless it is on the `own` channel.
    fn advance(&mut self, own: Option<ChannelId>, pace: &Pace) -> Result<Next, LinkError> {
        if let Some(mut frame) = self.stashing.take() {
            if !self.read_link(&mut frame.payload, pace)? {
                self.stashing = Some(frame);
                return Ok(Next::Nothing);
            }
            self.pop_link();
            self.keep(frame);
            pace.note_activity();
            return Ok(Next::Passed);
        }
        let Some(header) = self.link.peek()? else { return Ok(Next::Nothing) };
        if !is_notice(&header) && Some(header.channel()) == own {
            return Ok(Next::Own(header));
        }
        if header.payload_len() > SMALL_BYTES
            && self.blocked_since.get_or_insert_with(Instant::now).elapsed() < GRACE
        {
            // The look for a pause has not got past this frame.
            self.unchecked = self.unchecked.max(CREDIT_BYTES);
            pace.retry_within(GRACE);
            return Ok(Next::Nothing);
        }
        let payload = vec![0; header.payload_len()];
        self.stashing = Some(Stashed { header, payload, start: self.taken });
        Ok(Next::Passed)
    }

    fn keep(&mut self, frame: Stashed) {
        let channel = frame.header.channel();
        let is_wanted = channel == ChannelId::MESSAGES
            || channel.call == 0
            || lock(&self.open).contains(&channel.context);
        match frame.header.kind {
            _ if !is_wanted => {}
            PAUSE => self.paused.push(channel),
            RESUME => self.paused.retain(|&paused| paused != channel),
            _ => {
                let stash = self.stashes.entry(channel).or_default();
                stash.bytes += weight(&frame);
                stash.frames.push_back(frame);
                if stash.bytes >= CREDIT_BYTES && !std::mem::replace(&mut stash.is_paused, true) {
                    self.notify(Header::notice(PAUSE, channel));
                }
            }
        }
    }

    fn notify(&mut self, notice: Header) {
        self.notices.push_back(notice);
        self.has_unflushed_notice = true;
        self.send_notices();
    }

    /// A peer that has gone needs no notice, and what it sent before must still be read.
    fn send_notices(&mut self) {
        while let Some(notice) = self.notices.front() {
            if !self.link.send(notice, &[], false).unwrap_or(true) {
                return;
            }
            self.notices.pop_front();
        }
        self.has_unflushed_notice = self.has_unflushed_notice && !self.link.flush().unwrap_or(true);
    }
}

enum Next {
    Own(Header),
    /// Another frame is out of the way, or on its way out.
    Passed,
    Nothing,
}

#[inline]
fn is_notice(header: &Header) -> bool {
    matches!(header.kind, PAUSE | RESUME)
}

fn weight(frame: &Stashed) -> usize {
    size_of::<Stashed>() + frame.payload.len()
}
