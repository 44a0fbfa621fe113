//! A chunk's way to its decoder, and the exact size of what was lost on the way.

use std::time::Duration;

use super::Engine;
use super::connections::{Class, Place, View};
use super::outbox::{Entry, Item};
use crate::evidence::{Gap, GapReason};
use crate::live::event::{Call, Chunk, Content, READ, Stream, Unseen, WRITE};
use crate::protocol::framing::Start;
use crate::protocol::wire::{Pieces, Wire};

/// After this long with no bytes, a message that lacks its newline is taken to be unterminated.
const QUIET: Duration = Duration::from_millis(500);
/// How long a busy link's other side gets to make up for a loss.
const HEALING: Duration = Duration::from_secs(2);

impl Engine {
    pub(super) fn chunk(&mut self, chunk: Chunk<'_>) {
        if let Stream::Tls { .. } = chunk.stream {
            return self.plaintext(chunk);
        }
        let place = self.connections.place(chunk.stream, chunk.call.way);
        self.used(place, chunk.call.pid);
        let Call { pid, time, way, .. } = chunk.call;
        let is_input = |input: &mut Stream| way == READ && *input == chunk.stream;
        if self
            .running
            .get_mut(&pid)
            .and_then(|running| running.lone_input.take_if(is_input))
            .is_some()
        {
            let detail = "replies cannot be seen: the server's output is a terminal or a file; pipe it, as with | cat";
            let gap = Gap { pid: Some(pid), ..Gap::new(GapReason::OutputNotPiped, detail) };
            self.outbox.push(Entry::Item(Item::new(place.link(READ), time, gap)));
        }
        if !self.ciphertext(place, &chunk) {
            self.admit(place, chunk);
        }
    }

    /// Gives a chunk to the decoder of its end, once those before it have come.
    pub(super) fn admit(&mut self, place: Place, chunk: Chunk<'_>) {
        let way = chunk.call.way;
        self.active.insert(place, chunk.call.time);
        let Some(view) = self.view(place, chunk.call.pid) else { return };
        if let Some((hole, chunk)) = view.orders[way].admit(chunk) {
            self.decode(place, hole, &chunk);
        }
        self.admit_waiting(place, way, false);
    }

    pub(super) fn admit_waiting(&mut self, place: Place, way: usize, impatient: bool) {
        while let Some((hole, chunk)) =
            self.existing_view(place).and_then(|view| view.orders[way].due(impatient))
        {
            self.decode(place, hole, &chunk);
        }
    }

    /// `None` for a muted connection, whose last chunks were in the ring before the kernel knew.
    fn view(&mut self, place: Place, pid: u32) -> Option<&mut View> {
        let connection =
            self.connections.get_mut(place.connection).filter(|connection| !connection.muted)?;
        Some(connection.ends[place.side].view.get_or_insert_with(|| {
            let born = self.running.get(&pid).is_some_and(|running| running.born);
            let start = if born { Start::Clean } else { Start::Unknown };
            let wire = Wire::new(connection.class != Class::Pipe, start, self.config.limits);
            let last =
                [READ, WRITE].map(|way| Call { time: self.now, pid, way, ..Call::default() });
            Box::new(View { wire, orders: Default::default(), last, held: 0 })
        }))
    }

    pub(super) fn existing_view(&mut self, place: Place) -> Option<&mut View> {
        self.connections.end_mut(place)?.view.as_deref_mut()
    }

    fn decode(&mut self, place: Place, hole: u64, chunk: &Chunk<'_>) {
        let (call, way) = (chunk.call, chunk.call.way);
        // What an earlier writer left unfinished is that writer's.
        if way == WRITE
            && self.existing_view(place).is_some_and(|view| view.last[way].pid != call.pid)
        {
            self.drive(place, |wire, out| {
                if wire.pending(way) < 4096
                    && !matches!(&chunk.content, Content::Bytes(b) if b.trim_ascii().is_empty())
                {
                    wire.idle(way, out);
                }
            });
        }
        self.note_call(place, &call);
        if hole > 0 {
            self.explained += hole;
            self.lose(place, way, Unseen::RingFull, hole);
        }
        match &chunk.content {
            Content::Bytes(bytes) => {
                self.drive(place, |wire, out| wire.push(way, bytes, chunk.first, out))
            }
            Content::Unseen(why, length) => self.lose(place, way, *why, *length),
        }
        if self.held > self.config.max_held {
            self.shed();
        }
    }

    /// Acts on an end's decoder, and takes in what that gives.
    pub(super) fn drive(&mut self, place: Place, act: impl FnOnce(&mut Wire, &mut Pieces)) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let Some(view) = connection.ends[place.side].view.as_deref_mut() else { return };
        let mut pieces = Pieces::new();
        act(&mut view.wire, &mut pieces);
        connection.http |= view.wire.is_http();
        let held = view.wire.held();
        self.held = self.held + held - std::mem::replace(&mut view.held, held);
        let last = view.last;
        for (way, piece) in pieces {
            self.sighted(place, &last[way], piece);
        }
    }

    /// Gives up the largest unfinished messages.
    fn shed(&mut self) {
        let ends = self
            .connections
            .ids()
            .into_iter()
            .flat_map(|connection| [0, 1].map(|side| Place { connection, side }));
        let mut ends: Vec<_> =
            ends.filter_map(|place| Some((self.existing_view(place)?.held, place))).collect();
        ends.sort_unstable();
        // Going well under the limit keeps this search from running for every chunk.
        while self.held > self.config.max_held / 4 * 3
            && let Some((_, place)) = ends.pop()
        {
            self.drive(place, |wire, out| {
                [READ, WRITE].into_iter().for_each(|way| wire.shed(way, out))
            });
        }
    }

    pub(super) fn progress(&mut self, stream: Stream, way: usize, position: u64, lost: u64) {
        let Some(place) = self.connections.find(stream, way) else { return };
        let encrypted = self.connections.end_mut(place).is_some_and(|end| end.cipher.is_some());
        if encrypted && !matches!(stream, Stream::Tls { .. }) {
            return;
        }
        let Some(view) = self.existing_view(place) else { return };
        let hole = view.orders[way].trailing_loss(position, lost);
        if hole > 0 {
            self.explained += hole;
            self.active.entry(place).or_insert(self.now);
            self.lose(place, way, Unseen::RingFull, hole);
        }
    }

    fn lose(&mut self, place: Place, way: usize, why: Unseen, bytes: u64) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let link = place.link(way);
        let direct = connection.http || why == Unseen::IoUring;
        if !direct {
            connection.links[link.side].loss.get_or_insert((why, self.now));
        }
        self.drive(place, |wire, out| wire.lose(way, bytes, out));
        if direct {
            self.report_loss(link, way, why, bytes);
        }
    }

    /// Reports the bytes of a link that neither side has accounted for: what was sent, less what was captured.
    pub(super) fn settle_loss(&mut self, place: Place) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let link = &mut connection.links[place.side];
        let Some((why, _)) = link.loss.take() else { return };
        let framed = |side: usize, way: usize| {
            let view = connection.ends[side].view.as_ref();
            view.map_or(0, |view| view.orders[way].passed.saturating_sub(view.wire.pending(way)))
        };
        let sent = framed(place.side, WRITE).max(framed(1 - place.side, READ));
        let lost = sent.saturating_sub(link.captured + link.reported);
        link.reported += lost;
        let way = usize::from(link.traced[WRITE]);
        if lost > 0 {
            self.report_loss(place, way, why, lost);
        }
    }

    fn report_loss(&mut self, link: Place, way: usize, why: Unseen, bytes: u64) {
        let pid = self.connections.link(link).and_then(|link| link.pids[way]);
        let peer = self.connections.end_mut(link.link(1 - way)).and_then(|end| end.address);
        let gap = Gap { pid, peer: peer.map(|peer| peer.to_string()), ..loss_gap(why, bytes) };
        self.outbox.push(Entry::Item(Item::new(link, self.now, gap)));
    }

    /// Brings out what waits in the ends that have gone quiet.
    pub(super) fn wake_quiet(&mut self) {
        let now = self.now;
        let mut quiet: Vec<_> = self
            .active
            .extract_if(|_, last| now.since(*last) >= QUIET)
            .map(|(place, time)| (time, place))
            .collect();
        quiet.sort_unstable();
        for &(_, place) in &quiet {
            for way in [READ, WRITE] {
                self.admit_waiting(place, way, true);
                self.drive(place, |wire, out| wire.idle(way, out));
            }
            self.end_if_unused(place);
        }
        let places = quiet.iter().map(|(_, place)| *place).chain(self.active.keys().copied());
        let due = |id: &Place| {
            let busy = self.active.contains_key(id) || self.active.contains_key(&id.opposite());
            let loss = self.connections.link(*id).and_then(|link| link.loss);
            loss.is_some_and(|(_, since)| !busy || now.since(since) > HEALING)
        };
        let links: Vec<_> =
            places.flat_map(|place| [place, place.opposite()]).filter(due).collect();
        links.into_iter().for_each(|link| self.settle_loss(link));
    }
}

pub(super) fn loss_gap(why: Unseen, bytes: u64) -> Gap {
    let (reason, detail) = match why {
        Unseen::RingFull => {
            (GapReason::RingFull, "the tracer fell behind; try a larger --ring-size, or --quiet")
        }
        Unseen::Unreadable => (
            GapReason::UnreadableBuffer,
            "the process's buffer could not be read when its call returned",
        ),
        Unseen::Spliced => (
            GapReason::Splice,
            "bytes moved by sendfile or splice cannot be seen; trace the other end",
        ),
        Unseen::IoUring => (
            GapReason::IoUring,
            "a stream is used through io_uring, which cannot be seen; trace the other end",
        ),
    };
    Gap { bytes: (why != Unseen::IoUring).then_some(bytes), ..Gap::new(reason, detail) }
}
