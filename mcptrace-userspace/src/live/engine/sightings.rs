//! Makes one item of all the sightings of a message: its writer's, its reader's and each relay's.

use std::hash::BuildHasher;

use super::Engine;
use super::connections::{Class, Place};
use super::exchanges::Shared;
use super::link::Standard;
use super::outbox::{Body, Entry, Item, Ticket};
use crate::evidence::{Fragment, Gap, Message, Missing, Noise, Record};
use crate::live::event::{Call, READ, WRITE};
use crate::protocol::framing::Frame;
use crate::protocol::http::{Head, Key, Part};
use crate::protocol::wire::Piece;
use crate::protocol::{Id, Kind, json, mcp};

/// This much binary data, with no message, shows that a stream is something else.
const BINARY: u64 = 1 << 20;

impl Engine {
    /// Notes who uses a link, and through which descriptor.
    pub(super) fn note_call(&mut self, place: Place, call: &Call) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        if let Some(view) = &mut connection.ends[place.side].view {
            view.last[call.way] = *call;
        }
        let link = &mut connection.links[place.link(call.way).side];
        // A child that prints to its parent's output does not become the link's writer.
        if !link.traced[call.way] || link.messages[call.way] == 0 {
            link.pids[call.way] = Some(call.pid);
        }
        if call.way == WRITE && call.fd == 2 && !link.traced[WRITE] {
            link.standard = Standard::Error;
        } else if call.way == WRITE && call.fd != 2 && link.standard == Standard::Error {
            link.standard = Standard::Neither;
        }
        link.traced[call.way] = true;
        link.reader_awaited &= call.way != READ;
    }

    /// Asks the machine, once, who is at a link's far end, and which of its writer's streams it is.
    fn survey(&mut self, place: Place, call: &Call) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let stream = |side: usize| {
            connection.ends[if connection.class == Class::Pipe { 0 } else { side }].stream
        };
        let (link, far) = (place.link(call.way).side, 1 - call.way);
        let (written, far_stream) = (stream(link), stream(1 - place.side));
        let stdio = connection.is_stdio();
        let link = &mut connection.links[link];
        if std::mem::replace(&mut link.surveyed, true) || !stdio {
            return;
        }
        if !link.traced[far] && self.config.all {
            link.reader_awaited = far == READ;
        } else if !link.traced[far] {
            let traced = |pid| self.running.contains_key(&pid);
            if let Some((pid, comm)) =
                far_stream.and_then(|stream| self.host.holder(call.pid, stream, far, &traced))
            {
                link.pids[far] = Some(pid);
                link.reader_awaited = far == READ && traced(pid);
                if self.processes.far_ends.len() >= 4096 {
                    self.processes.far_ends.clear();
                }
                self.processes.far_ends.insert(pid, comm);
            }
        }
        let descriptor = |fd| link.pids[WRITE].and_then(|pid| self.host.descriptor(pid, fd));
        link.standard = match [1, 2].map(|fd| descriptor(fd).map(|found| Some(found) == written)) {
            [Some(true), None | Some(false)] => Standard::Output,
            [Some(false), Some(true)] => Standard::Error,
            // The process has gone already.
            [None, None] if call.way == WRITE && call.fd == 1 => Standard::Output,
            _ => link.standard,
        };
    }

    pub(super) fn sighted(&mut self, place: Place, call: &Call, piece: Piece) {
        self.survey(place, call);
        match piece {
            Piece::Line(frame, wire) => self.frame(place, call, frame, wire, None),
            Piece::Http(key, part) => self.http(place, call, key, part),
        }
    }

    fn http(&mut self, place: Place, call: &Call, key: Key, part: Part) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        let link = place.link(call.way);
        let two_sided = connection.links[link.side].is_two_sided();
        let exchanges = &mut connection.exchanges;
        let shared = match &part {
            Part::Head(head) if head.method.is_some() => {
                let hash = if head.http2 { key.into() } else { self.hasher.hash_one(head) };
                exchanges.request(place.side, key, hash, two_sided)
            }
            _ => exchanges.get(place.side, key),
        };
        let mut exchange = shared.borrow_mut();
        let body = match part {
            Part::Head(head) if head.method.is_some() => {
                exchange.client = Some(link.side);
                exchange.request.get_or_insert(head);
                return;
            }
            Part::Head(head) if head.status.is_some() && exchange.response.is_none() => {
                (exchange.client, exchange.response) = (Some(1 - link.side), Some(head));
                Body::Response
            }
            Part::Frame(frame) => {
                drop(exchange);
                return self.frame(place, call, frame, 0, Some(shared));
            }
            Part::Endpoint(url) => Body::Endpoint(Head::target_of(url.trim())),
            Part::Resumable => return exchange.resumable = true,
            Part::End => {
                exchanges.close(place.side, key);
                if std::mem::replace(&mut exchange.ended, true) {
                    return;
                }
                Body::End
            }
            Part::Missed(reason, detail) if !std::mem::replace(&mut exchange.missed, true) => {
                let peer = connection.ends[1 - place.side].address.map(|peer| peer.to_string());
                Gap { pid: Some(call.pid), peer, ..Gap::new(reason.into(), detail) }.into()
            }
            Part::Head(_) | Part::Missed(..) => return,
        };
        drop(exchange);
        self.queue(link, call, body, Some(shared));
    }

    fn queue(&mut self, link: Place, call: &Call, body: Body, exchange: Option<Shared>) -> Ticket {
        let mut item = Item { exchange, ..Item::new(link, call.time, body) };
        item.pids[call.way] = Some(call.pid);
        item.opens = self.connections.link(link).is_some_and(|link| link.messages[call.way] <= 1);
        self.outbox.push(Entry::Item(item))
    }

    fn frame(
        &mut self,
        place: Place,
        call: &Call,
        frame: Frame,
        wire: u64,
        exchange: Option<Shared>,
    ) {
        let (id, way) = (place.link(call.way), call.way);
        let Some(link) = self.connections.link_mut(id) else { return };
        let hash = match &frame {
            Frame::Noise(_) => return self.noise(id, call, frame, wire, exchange),
            // The other side may have this message whole. If not, its bytes count as lost.
            Frame::Head(_) | Frame::Tail(_) if link.loss.is_some() && link.is_two_sided() => return,
            Frame::Message { bytes, .. } | Frame::Head(bytes) | Frame::Tail(bytes) => {
                self.hasher.hash_one(bytes)
            }
            Frame::Skipped { reason, bytes } => self.hasher.hash_one((reason, bytes)),
        };
        if let Frame::Message { envelope, bytes, .. } = &frame {
            link.messages[way] += 1;
            link.pids[way] = Some(call.pid);
            let foreign =
                || envelope.method.as_ref().is_some_and(|method| mcp::is_foreign(method, bytes));
            if exchange.is_none() && link.messages[way] <= 2 && link.session.is_none() && foreign()
            {
                return self.mute(place);
            }
        }
        let partner = link.partner(way, hash);
        if partner.is_none() {
            link.captured += wire;
        }
        let forwarded = (way == WRITE && exchange.is_none())
            .then(|| self.forwarded(id, call.pid, hash))
            .flatten();
        let ticket = match (forwarded, partner) {
            (Some(origin), partner) => self.hop(origin, id, call.pid, partner),
            (None, Some(ticket)) => {
                if let Some(item) = self.outbox.item_mut(ticket) {
                    item.pids[way] = Some(call.pid);
                    item.time = item.time.min(call.time);
                }
                ticket
            }
            (None, None) => {
                if let (Frame::Message { envelope, .. }, Some(exchange)) = (&frame, &exchange) {
                    let mut exchange = exchange.borrow_mut();
                    if envelope.kind == Kind::Request && exchange.client == Some(id.side) {
                        exchange.ids.extend(envelope.id.clone());
                    }
                }
                self.queue(id, call, record_of(frame, call.pid).into(), exchange)
            }
        };
        let Some(link) = self.connections.link_mut(id) else { return };
        if partner.is_none() {
            link.await_partner(way, hash, ticket);
        }
        if way == READ {
            link.note_read(hash, ticket);
        }
    }

    fn noise(&mut self, id: Place, call: &Call, frame: Frame, wire: u64, exchange: Option<Shared>) {
        let (Frame::Noise(mut bytes), Some(link)) = (frame, self.connections.link_mut(id)) else {
            return;
        };
        let (length, fresh) = (bytes.len(), link.fresh_noise(call.way, bytes.len()));
        if fresh < length && call.way == WRITE {
            // The reader saw it first, and could not tell who wrote it.
            let unsigned = self
                .outbox
                .items()
                .rev()
                .take(64)
                .filter(|(_, item)| item.link == id && item.pids[WRITE].is_none());
            let ticket = unsigned
                .filter(|(_, item)| item.message().is_none())
                .last()
                .map(|(ticket, _)| ticket);
            if let Some(item) = ticket.and_then(|ticket| self.outbox.item_mut(ticket)) {
                item.pids[WRITE] = Some(call.pid);
            }
        }
        if fresh == 0 {
            return;
        }
        link.captured += wire.saturating_sub((length - fresh) as u64);
        if exchange.is_none() && link.messages == [0; 2] && bytes.contains(&0) {
            link.binary += fresh as u64;
            if link.binary > BINARY {
                return self.mute(id);
            }
        }
        bytes.drain(..length - fresh);
        self.queue(id, call, Noise::default().with_bytes(bytes).into(), exchange);
    }

    /// The item that a process read and is now writing unchanged, if it is a relay.
    ///
    /// A link is a relay's only if its first message was forwarded. Otherwise a gateway's own `ping`, which happens
    /// to equal one that it got, would vanish.
    fn forwarded(&mut self, id: Place, pid: u32, hash: u64) -> Option<Ticket> {
        let link = self.connections.link(id)?;
        if let Some(upstream) = link.upstream {
            return self.connections.link_mut(upstream)?.reads.take(hash);
        }
        if link.messages[WRITE] > 1 || link.standard == Standard::Error {
            return None;
        }
        let reader = link.pids[READ];
        for source in self.running.get(&pid)?.places.iter().map(|place| place.link(READ)) {
            let Some(link) = self.connections.link_mut(source) else { continue };
            let echo = source.connection == id.connection
                || reader.is_some() && link.pids[WRITE] == reader;
            if !echo
                && link.downstream.is_none()
                && let Some(ticket) = link.reads.take(hash)
            {
                link.downstream = Some(id);
                self.connections.link_mut(id)?.upstream = Some(source);
                return Some(ticket);
            }
        }
        None
    }

    /// Carries an item over a relay. `early` is the item that the next reader made, if it saw the message first.
    fn hop(&mut self, origin: Ticket, link: Place, relay: u32, early: Option<Ticket>) -> Ticket {
        let (mut reader, mut reached, mut hops) = (None, link, vec![relay]);
        if let Some(ticket) = early.filter(|ticket| *ticket != origin) {
            if let Some(Entry::Item(item)) = self.outbox.take(ticket) {
                (reader, reached) = (item.pids[READ], item.reached);
                hops.extend(item.message().iter().flat_map(|message| &message.hops));
            }
            if let Some(link) = self.connections.link_mut(link) {
                link.reads.replace(ticket, origin);
            }
        }
        if let Some(item) = self.outbox.item_mut(origin) {
            (item.pids[READ], item.reached) = (reader, reached);
            if let Some(Record::Message(message)) = item.record_mut() {
                message.hops.extend(hops);
            }
        }
        origin
    }

    /// Stops copying a connection that is positively something else.
    fn mute(&mut self, place: Place) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        if connection.muted
            || connection.links.iter().any(|link| self.sessions.is_proven(link.session))
        {
            return;
        }
        self.muted += u64::from(!std::mem::replace(&mut connection.ever_muted, true));
        for end in &mut connection.ends {
            self.held -= end.view.take().map_or(0, |view| view.held);
        }
        connection.set_muted(true, &mut self.mutes);
    }
}

fn record_of(frame: Frame, pid: u32) -> Record {
    match frame {
        Frame::Message { envelope, bytes, faults } => {
            Message { faults, ..Message::new(envelope, bytes) }.into()
        }
        Frame::Noise(bytes) => Noise::default().with_bytes(bytes).into(),
        Frame::Head(bytes) => Fragment {
            missing: Some(Missing::Tail),
            id: json::get(&bytes, &["id"]).and_then(Id::from_token),
            method: json::get_string(&bytes, &["method"]).map(String::from),
            ..Fragment::default()
        }
        .with_bytes(bytes)
        .into(),
        Frame::Tail(bytes) => Fragment { missing: Some(Missing::Head), ..Fragment::default() }
            .with_bytes(bytes)
            .into(),
        Frame::Skipped { reason, bytes } => {
            let detail = match reason {
                "message_too_large" => "a message is larger than --max-message",
                "message_too_deep" => "a message nests deeper than --max-depth",
                _ => "an unfinished message was given up, to keep within --max-held",
            };
            Gap { pid: Some(pid), bytes: Some(bytes), ..Gap::new(reason.into(), detail) }.into()
        }
    }
}
