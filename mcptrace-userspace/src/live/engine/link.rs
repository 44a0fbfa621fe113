//! One direction of a connection, where the writer's and the reader's sightings of the same bytes become one.

use std::collections::VecDeque;

use super::connections::Place;
use super::held::Held;
use super::outbox::Ticket;
use super::sessions::Key;
use crate::evidence::Time;
use crate::live::event::Unseen;

/// More messages than a socket's buffers can hold between a writer and its reader.
const MAX_UNMATCHED: usize = 1 << 16;
/// More messages than a relay reads before it writes.
const MAX_READ_AHEAD: usize = 4096;
/// How far concurrent writers can reorder messages.
const REORDERING: usize = 64;

/// The arrays are by `READ` and `WRITE`.
#[derive(Default)]
pub struct Link {
    /// The processes that last used it, or that `/proc` shows holding it.
    pub pids: [Option<u32>; 2],
    pub traced: [bool; 2],
    /// Whether its holders have been sought.
    pub surveyed: bool,
    /// Whether the reader is a target, which has not read yet.
    pub reader_awaited: bool,
    pub standard: Standard,
    /// The messages that each side has seen.
    pub messages: [u64; 2],
    unmatched: [Recent; 2],
    /// What the reader has read, in case it forwards it.
    pub reads: Recent,
    /// The links from which its writer forwards, and to which its reader does.
    pub upstream: Option<Place>,
    pub downstream: Option<Place>,
    /// Noise is matched by its size, because each side cuts it into pieces by its own timing.
    noise: [u64; 2],
    /// Bytes of noise that reached the evidence, which a relay may yet repeat.
    pub noise_to_forward: u64,
    /// The bytes that records account for, and those that gaps do.
    pub captured: u64,
    pub reported: u64,
    /// A loss that is not yet reported: the other side may have seen the same bytes.
    pub loss: Option<(Unseen, Time)>,
    /// Bytes of noise that hold NULs, which no text has.
    pub binary: u64,
    pub closed: bool,
    /// Whether all have let go of it since its last message.
    pub reopened: bool,
    pub session: Option<Key>,
    /// What came before its first message.
    pub held: Held,
}

/// Which of its writer's standard streams a link is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Standard {
    #[default]
    Neither,
    Output,
    /// Where servers log, sometimes whole messages. It is never a session's.
    Error,
}

impl Link {
    /// The other side's earlier sighting of the same bytes, if there was one.
    pub fn partner(&mut self, way: usize, hash: u64) -> Option<Ticket> {
        self.unmatched[1 - way].take(hash)
    }

    pub fn await_partner(&mut self, way: usize, hash: u64, ticket: Ticket) {
        // Where only one side is traced, no partner will come.
        let room = if self.traced[1 - way] || self.messages[way] < MAX_UNMATCHED as u64 {
            MAX_UNMATCHED
        } else {
            1024
        };
        self.unmatched[way].push(hash, ticket, room);
    }

    pub fn note_read(&mut self, hash: u64, ticket: Ticket) {
        self.reads.push(hash, ticket, MAX_READ_AHEAD);
    }

    /// How many of these bytes of noise, at their end, the other side has not already shown.
    pub fn fresh_noise(&mut self, way: usize, length: usize) -> usize {
        self.noise[way] += length as u64;
        self.noise[way].saturating_sub(self.noise[1 - way]).min(length as u64) as usize
    }

    /// Forgets who used a pipe that all have let go of: a named one can be opened again by others.
    pub fn reopen(&mut self) {
        (self.pids, self.messages, self.surveyed) = ([None; 2], [0; 2], false);
        self.reopened = true;
    }

    pub fn is_two_sided(&self) -> bool {
        self.traced == [true; 2]
    }
}

/// Hashes in the order in which they were seen. Equal ones match in that order, so equal messages stay distinct.
#[derive(Default)]
pub struct Recent(VecDeque<(u64, Ticket)>);

impl Recent {
    fn push(&mut self, hash: u64, ticket: Ticket, room: usize) {
        self.0.drain(..(self.0.len() + 1).saturating_sub(room));
        self.0.push_back((hash, ticket));
    }

    /// Takes the oldest entry with this hash. Those far before it were missed by the other side, and go too.
    pub fn take(&mut self, hash: u64) -> Option<Ticket> {
        let at = self.0.iter().position(|entry| entry.0 == hash)?;
        let (_, ticket) = self.0.remove(at)?;
        self.0.drain(..at.saturating_sub(REORDERING));
        Some(ticket)
    }

    pub fn replace(&mut self, old: Ticket, new: Ticket) {
        if let Some(entry) = self.0.iter_mut().rev().take(REORDERING).find(|entry| entry.1 == old) {
            entry.1 = new;
        }
    }
}
