//! The conservation of a link's bytes: what was sent, less what either side captured, is a gap.

use std::ops::Range;

use crate::live::event::Unseen;
use crate::protocol::{Access, Pair, Two};

#[derive(Default)]
pub struct Account {
    /// The bytes that each side has had, whether copied or lost.
    moved: Pair<Access, u64>,
    /// On the line transports, those of them that are in frames or lost, and so wait for nothing more.
    framed: Pair<Access, u64>,
    /// The bytes that items account for, and those that gaps do.
    captured: u64,
    reported: u64,
    /// Whether a side has had a loss and no whole message since.
    damaged: Pair<Access, bool>,
    unsettled: Option<Unsettled>,
    /// The cause of the latest loss.
    why: Option<Unseen>,
}

/// Losses that are not yet reported, because the other side may have the same bytes.
#[derive(Default)]
struct Unsettled {
    lost: Pair<Access, Option<u64>>,
    /// How far both sides must get before that is known.
    until: u64,
}

/// What no side has.
pub struct Shortfall {
    pub why: Unseen,
    pub bytes: u64,
    /// A side that lost it.
    pub access: Access,
}

impl Account {
    pub fn moved(&mut self, access: Access, length: u64) {
        self.moved[access] += length;
    }

    /// The bytes that were written and have not been read.
    pub fn unread(&self) -> u64 {
        self.moved[Access::Write].saturating_sub(self.moved[Access::Read])
    }

    /// Counts a frame of this many bytes, and gives its positions.
    pub fn framed(&mut self, access: Access, length: u64) -> Range<u64> {
        self.framed[access] += length;
        self.framed[access] - length..self.framed[access]
    }

    pub fn captured(&mut self, length: u64) {
        self.captured += length;
    }

    pub fn uncaptured(&mut self, length: u64) {
        self.captured = self.captured.saturating_sub(length);
    }

    pub fn is_damaged(&self, access: Access) -> bool {
        self.damaged[access]
    }

    pub fn recovered(&mut self, access: Access) {
        self.damaged[access] = false;
    }

    /// Counts bytes that one side missed, and gives their positions.
    pub fn lost(&mut self, access: Access, why: Unseen, length: u64) -> Range<u64> {
        (self.damaged[access], self.why) = (true, Some(why));
        self.moved(access, length);
        self.framed(access, length)
    }

    /// Leaves a side's latest bytes to be settled. True unless something was unsettled already.
    pub fn defer(&mut self, access: Access, lost: u64, http: bool) -> bool {
        let (is_new, until) = (self.unsettled.is_none(), self.reached(access, http));
        let unsettled = self.unsettled.get_or_insert_default();
        *unsettled.lost[access].get_or_insert(0) += lost;
        unsettled.until = unsettled.until.max(until);
        is_new
    }

    fn reached(&self, access: Access, http: bool) -> u64 {
        if http { self.moved[access] } else { self.framed[access] }
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_none()
    }

    /// Whether both sides have got past all that either has missed.
    pub fn can_settle(&self, http: bool) -> bool {
        let until = self.unsettled.as_ref().map_or(0, |unsettled| unsettled.until);
        Access::BOTH.into_iter().all(|access| self.reached(access, http) >= until)
    }

    pub fn settle(&mut self, http: bool) -> Option<Shortfall> {
        let caught_up = self.can_settle(http);
        let (Unsettled { lost, .. }, why) = (self.unsettled.take()?, self.why?);
        let access = if lost[Access::Write].is_some() { Access::Write } else { Access::Read };
        // HTTP's framing is not counted, so the other side must have had no loss at all.
        if http || matches!(why, Unseen::IoUring | Unseen::Skipped) {
            let healed = http
                && caught_up
                && lost[access].is_some_and(|bytes| bytes > 0)
                && lost[access.opposite()].is_none();
            let bytes = lost.values().flatten().copied().max().unwrap_or(0);
            return (!healed).then_some(Shortfall { why, bytes, access });
        }
        let sent = self.framed[Access::Write].max(self.framed[Access::Read]);
        let bytes = sent.saturating_sub(self.captured + self.reported);
        self.reported += bytes;
        (bytes > 0).then_some(Shortfall { why, bytes, access })
    }

    /// The stream turned out to carry something else, so its losses are no gap.
    pub fn write_off(&mut self) {
        self.unsettled = None;
        self.reported =
            self.framed[Access::Write].max(self.framed[Access::Read]).saturating_sub(self.captured);
    }
}
