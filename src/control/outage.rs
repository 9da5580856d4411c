//! How long a link has not worked, and what that calls for.

use super::message::Loss;
use crate::{bootstrap::Ailment, topology::ProcessId};

/// Silence is counted from up to a beat before it began. The second lets the leader find a silent
/// process first, which is the better diagnosis.
const SPARE_BEATS: u32 = 2;

/// It begins anew whenever the link is seen to work.
#[derive(Default)]
pub(super) struct Outage {
    beats: u32,
    /// How many of the link's connections have fallen silent.
    silences: u32,
    /// Whether a connection has been made after that.
    has_reconnected: bool,
}

impl Outage {
    pub fn count_beat(&mut self) {
        self.beats += 1;
    }

    /// Returns false if it is no new event, but a link that has reconnected and still moves nothing.
    pub fn note(&mut self, ailment: Ailment) -> bool {
        let is_silence = matches!(ailment, Ailment::Silence { .. });
        self.silences += u32::from(is_silence && (self.silences == 0 || self.has_reconnected));
        !is_silence || self.silences == 1
    }

    pub fn note_connection(&mut self) {
        self.has_reconnected = self.silences > 0;
    }

    /// Whether a new connection has just fallen silent for the first time.
    pub fn has_become_blocked(&self) -> bool {
        self.silences == 2
    }

    /// What process `me` should accuse its peer of, once the peer timeout of so many beats has passed.
    pub fn verdict(&self, me: ProcessId, timeout_beats: u32) -> Option<Loss> {
        let limit = if self.silences > 1 {
            timeout_beats - 1
        } else {
            timeout_beats.saturating_add(SPARE_BEATS)
        };
        let loss = if self.has_reconnected { Loss::Blocked(me) } else { Loss::CutOff(me) };
        (self.beats >= limit).then_some(loss)
    }
}
