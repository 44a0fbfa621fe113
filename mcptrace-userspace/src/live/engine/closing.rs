//! The ends of streams, and forgetting the connections that have ended.

use std::time::Duration;

use super::Engine;
use super::connections::{Class, Place};
use super::outbox::{Body, Entry, Item};
use crate::evidence::Time;
use crate::live::event::{Call, READ, Stream, WRITE};

const LINGER: Duration = Duration::from_secs(10);
const MAX_LINGERING: usize = 4096;
/// As many as the kernel's table has streams. Past it, closes must have been lost.
const MAX_CONNECTIONS: usize = 65536;

impl Engine {
    pub(super) fn closed(&mut self, call: &Call, stream: Stream) {
        if let Stream::Tls { .. } = stream {
            return self.free_tls(stream);
        }
        for way in [READ, WRITE] {
            if let Some(place) = self.connections.find(stream, way) {
                self.let_go(place, call.pid, call.time);
            }
        }
    }

    /// A process has closed an end, or exited.
    pub(super) fn let_go(&mut self, place: Place, pid: u32, time: Time) {
        let Some(end) = self.connections.end_mut(place).filter(|end| end.users.contains(&pid))
        else {
            return;
        };
        end.users.retain(|user| *user != pid);
        // Another process may take up a shared end, as each command of a shell script does: wait until it is quiet.
        if end.shared {
            self.active.insert(place, time);
        } else {
            self.now = self.now.max(time);
            self.end_if_unused(place);
        }
        if let Some(running) = self.running.get_mut(&pid) {
            running.places.remove(&place);
        }
    }

    pub(super) fn end_if_unused(&mut self, place: Place) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        if !connection.ends[place.side].users.is_empty() {
            return;
        }
        let pipe = connection.class == Class::Pipe;
        if !connection.is_open() {
            // A named pipe, or its inode's number, may carry something else next.
            if connection.muted {
                connection.set_muted(false, &mut self.mutes);
            }
            self.connections.lingering.push_back((self.now, place.connection));
        }
        self.judge_cipher(place, true);
        for way in [WRITE, READ] {
            if !pipe || place.link(way).side == 0 {
                self.end_direction(place, way, way, false);
            }
        }
        self.end_exchanges(place, place);
    }

    /// A read found the end of the stream, or a write found no reader.
    pub(super) fn hung_up(&mut self, call: &Call, stream: Stream) {
        let Some(place) = self.connections.find(stream, call.way) else { return };
        self.now = self.now.max(call.time);
        // Plaintext may still follow the end of its ciphertext; the close of this end will do.
        if let Some(cipher) = self.connections.end_mut(place).and_then(|end| end.cipher.as_mut()) {
            cipher.hung_up = true;
            return;
        }
        self.end_direction(place, call.way, 1 - call.way, true);
        self.end_exchanges(place, place.opposite());
    }

    /// Ends what an end reads or writes. `by` says whether the link's reader or its writer ended it.
    fn end_direction(&mut self, place: Place, way: usize, by: usize, certain: bool) {
        self.admit_waiting(place, way, true);
        if way == READ && by == READ {
            // The reader left in the middle, which is no fault of the writer's.
            self.drive(place, |wire, out| wire.lose(way, u64::MAX, out));
        } else {
            self.drive(place, |wire, out| wire.end(way, out));
        }
        let link = place.link(way);
        let Some(connection) =
            self.connections.get(place.connection).filter(|connection| !connection.http)
        else {
            return;
        };
        let passed =
            |side: usize, way: usize| Some(connection.ends[side].view.as_ref()?.orders[way].passed);
        let unread =
            passed(link.side, WRITE).zip(passed(1 - link.side, READ)).filter(|_| by == READ);
        let unread = unread.map(|(written, read)| written.saturating_sub(read));
        if connection.links[link.side].traced != [false; 2] {
            self.outbox.push(Entry::Item(Item::new(
                link,
                self.now,
                Body::Close { by, certain, unread },
            )));
        }
    }

    /// Ends the HTTP exchanges that an end has open. `closer` is the end that went first.
    fn end_exchanges(&mut self, place: Place, closer: Place) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let hung_up =
            connection.ends[place.side].cipher.as_ref().is_some_and(|cipher| cipher.hung_up);
        let closer = if hung_up { place.opposite() } else { closer };
        for exchange in connection.exchanges.drain(place.side) {
            if !std::mem::replace(&mut exchange.borrow_mut().ended, true) {
                let item =
                    Item { exchange: Some(exchange), ..Item::new(closer, self.now, Body::End) };
                self.outbox.push(Entry::Item(item));
            }
        }
    }

    pub(super) fn retire_lingering(&mut self) {
        while let Some(&(since, id)) = self.connections.lingering.front() {
            if self.now.since(since) < LINGER && self.connections.lingering.len() <= MAX_LINGERING {
                break;
            }
            self.connections.lingering.pop_front();
            if self.connections.get(id).is_some_and(|connection| !connection.is_open()) {
                self.cut(id);
            }
        }
        if self.connections.len() > MAX_CONNECTIONS {
            let idle = |id: &u64| {
                let sessions = |c: &super::connections::Connection| {
                    [c.links[0].session, c.links[1].session, c.exchanges.session]
                };
                self.connections.get(*id).is_some_and(|c| {
                    !sessions(c).into_iter().any(|key| self.sessions.is_proven(key))
                })
            };
            let oldest: Vec<_> =
                self.connections.ids().into_iter().filter(idle).take(MAX_CONNECTIONS / 8).collect();
            oldest.into_iter().for_each(|id| self.cut(id));
        }
    }

    /// Brings out all that a connection still holds, and forgets it once that has been written.
    pub(super) fn cut(&mut self, connection: u64) {
        for place in [0, 1].map(|side| Place { connection, side }) {
            self.judge_cipher(place, true);
            for way in [READ, WRITE] {
                self.admit_waiting(place, way, true);
                self.drive(place, |wire, out| wire.lose(way, u64::MAX, out));
            }
        }
        (0..2).for_each(|side| self.settle_loss(Place { connection, side }));
        self.outbox.push(Entry::Retire(connection));
    }

    pub(super) fn retire(&mut self, id: u64) {
        let Some(mut connection) = self.connections.remove(id) else { return };
        if connection.muted {
            connection.set_muted(false, &mut self.mutes);
        }
        for (side, end) in connection.ends.iter().enumerate() {
            self.held -= end.view.as_ref().map_or(0, |view| view.held);
            // Its ciphertext was muted, and an inode's number comes round again.
            if let Some(Stream::Socket(socket)) = end.stream.filter(|_| connection.tls) {
                self.mutes.push((socket, false));
            }
            for pid in &end.users {
                self.running
                    .get_mut(pid)
                    .map(|running| running.places.remove(&Place { connection: id, side }));
            }
        }
        self.sessions.retire(id, connection.links, &self.connections);
    }
}
