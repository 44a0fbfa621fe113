//! Sessions on the line transports: the two directions of a socket, or two opposite pipes.
//!
//! A session belongs to its links, and not to the processes that use them. Behind relays, it belongs to the first
//! link of each chain.

use std::collections::BTreeSet;
use std::io;

use foldhash::HashMap;

use super::draft::{Draft, Lane};
use super::held::Held;
use super::pairing;
use super::session::{Basis, Pen, Session, opens};
use super::table::{Table, pass_gap};
use crate::evidence::{Close, GapReason, Message, Record, Sink, Time, Transport};
use crate::live::engine::ids::{ConnectionId, EndId, SessionKey};
use crate::live::engine::item::{Body, Item};
use crate::live::engine::link::{Link, Output};
use crate::live::engine::relays::{Relays, Split};
use crate::protocol::{Access, Kind, Pair, Two};

/// How many of the latest sessions that lack a link a new link is compared with.
const CANDIDATES: usize = 256;

#[derive(Default)]
pub struct Lines {
    links: HashMap<EndId, LinkState>,
    /// The links of each session.
    lanes: HashMap<SessionKey, Pair<Lane, Option<Link>>>,
    /// The sessions that have only one link with messages. One with noise alone gives way to a better one.
    halves: BTreeSet<SessionKey>,
    /// The standard outputs that have carried only noise, and have no session yet.
    noisy: BTreeSet<EndId>,
}

struct LinkState {
    link: Link,
    seat: Option<(SessionKey, Lane)>,
    /// The session of the messages that a filter rewrote on their way to this link.
    rewritten: Option<SessionKey>,
    /// What came before its first message.
    held: Held,
    closed: bool,
    /// Whether other processes have opened it since its last message.
    reopened: bool,
    /// Bytes of noise that reached the evidence, which a relay may yet repeat.
    noise_to_forward: u64,
}

/// The other state that an item is filed by.
pub struct Desk<'a, 'b> {
    pub table: &'a mut Table,
    pub relays: &'a Relays,
    pub pen: &'a mut Pen<'b>,
}

impl Lines {
    fn state(&mut self, link: &Link) -> &mut LinkState {
        let state = self.links.entry(link.id).or_insert_with(|| LinkState {
            link: link.clone(),
            seat: None,
            rewritten: None,
            held: Held::default(),
            closed: false,
            reopened: false,
            noise_to_forward: 0,
        });
        if !state.link.is(link) {
            (state.link, state.reopened) = (link.clone(), true);
            if let Some((lanes, lane)) =
                state.seat.and_then(|(key, lane)| Some((self.lanes.get_mut(&key)?, lane)))
            {
                lanes[lane] = Some(link.clone());
            }
        }
        state
    }

    fn session_of(&self, link: &Link) -> Option<SessionKey> {
        Some(self.links.get(&link.id)?.seat?.0)
    }

    /// The sessions that a reply on this link may belong to.
    pub fn sessions_for(&self, link: &Link) -> impl Iterator<Item = SessionKey> {
        let seated = self
            .links
            .get(&link.id)
            .filter(|state| state.link.is(link))
            .and_then(|state| Some(state.seat?.0));
        let candidates = if seated.is_some() { 0 } else { CANDIDATES };
        self.session_of(link).into_iter().chain(self.halves.iter().rev().take(candidates).copied())
    }

    pub fn take(&mut self, mut item: Item, reached: &Link, desk: &mut Desk) -> io::Result<()> {
        let first = desk.relays.first(&item.link);
        self.end_if_renewed(&item, &first, desk)?;
        let seat = match self.state(&first).seat {
            None => self.find_seat(&item, &first, desk)?,
            seat => seat,
        };
        let Some((key, lane)) = seat else { return self.hold(item, reached, desk) };
        if item.opens && self.halves.contains(&key) {
            self.seat(key, lane, &first);
        }
        let Some(session) = desk.table.get_mut(key) else { return Ok(()) };
        let record = match item.body {
            // A session that has both its links has its replies, whatever a child that reads its input prints to.
            Body::Record(ref record) if is_output_gap(record) && !self.halves.contains(&key) => {
                None
            }
            Body::Record(_) => {
                note_parties(session, lane, &item, reached, desk.relays);
                item.take_record()
            }
            Body::Handover { from, to } => {
                for lane in Lane::BOTH
                    .into_iter()
                    .filter(|lane| session.party(*lane).is_some_and(|party| party.is(&from)))
                    .collect::<Vec<_>>()
                {
                    session.appoint(lane, to, Basis::Writes);
                }
                // The record must name the heir before the exit of the process that it replaces.
                return session.state(item.time, desk.pen);
            }
            Body::Close { .. } => {
                self.close(session, lane, &item, desk.relays).map(|close| Box::new(close.into()))
            }
            _ => None,
        };
        let Some(record) = record else { return Ok(()) };
        let (draft, was_proven) = (Draft::new(&item, reached, lane, record), session.is_proven());
        if draft.message().is_some() && !item.link.is(&first) {
            return self.deliver_rewritten(key, &item.link, draft, desk);
        }
        self.deliver(key, &item.link, draft, desk)?;
        if !was_proven && desk.table.is_proven(key) { self.adopt_noisy(key, desk) } else { Ok(()) }
    }

    /// Ends a link's session if the item begins another on it, as when named pipes are used again.
    fn end_if_renewed(&mut self, item: &Item, first: &Link, desk: &mut Desk) -> io::Result<()> {
        let Some(message) = item.message().filter(|_| item.link.is(first)) else { return Ok(()) };
        let state = self.state(first);
        let (reopened, closed) = (std::mem::take(&mut state.reopened), state.closed);
        if message.kind != Kind::Request || !reopened && !closed && !opens(message) {
            return Ok(());
        }
        let Some((key, lane, session)) =
            state.seat.and_then(|(key, lane)| Some((key, lane, desk.table.get(key)?)))
        else {
            return Ok(());
        };
        let differs = |access, lane| {
            item.seen_by[access]
                .zip(session.party(lane))
                .is_some_and(|(a, b)| !a.is(&b) && !a.descends_from(&b))
        };
        let (sender, receiver) =
            (differs(Access::Write, lane), differs(Access::Read, lane.opposite()));
        // A shell script sends each message from a new process, and may open the pipe anew for each.
        let renewed = match opens(message) {
            true => session.established && (closed || sender || receiver) || reopened,
            false => receiver && desk.relays.beyond(first, Access::Read).is_none(),
        };
        if renewed { self.end(key, item.time, desk.table, desk.pen.sink) } else { Ok(()) }
    }

    fn end(
        &mut self,
        key: SessionKey,
        now: Time,
        table: &mut Table,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        self.halves.remove(&key);
        for link in self.lanes.remove(&key).iter().flat_map(Pair::values).flatten() {
            self.links
                .entry(link.id)
                .and_modify(|state| (state.seat, state.closed) = (None, false));
        }
        table.remove(key, now, sink)
    }

    /// Gives a link that has no session its place in one, unless nothing shows that it belongs to any.
    fn find_seat(
        &mut self,
        item: &Item,
        first: &Link,
        desk: &mut Desk,
    ) -> io::Result<Option<(SessionKey, Lane)>> {
        if item.is_logged || first.facts().output == Output::Error {
            return Ok(None);
        }
        let speaks = match item.record() {
            Some(Record::Noise(noise)) => noise.invalid_json.is_some(),
            record => matches!(record, Some(Record::Message(_) | Record::Fragment(_))),
        };
        // A link may have had a session before it was known to be a relay's.
        let mut chain = desk.relays.chain(first, Access::Read);
        let inherited = chain.find_map(|link| self.links.get_mut(&link.id)?.seat.take());
        let partner = || {
            self.partner(first, item.message(), speaks, desk).map(|key| (key, self.free_lane(key)))
        };
        let Some((key, lane)) = inherited
            .or_else(partner)
            .or_else(|| speaks.then(|| (open(first, desk.table), Lane::Opening)))
        else {
            return Ok(None);
        };
        self.join(key, lane, first, desk)?;
        Ok(Some((key, lane)))
    }

    fn free_lane(&self, key: SessionKey) -> Lane {
        let is_taken =
            self.lanes.get(&key).and_then(|lanes| lanes[Lane::Opening].as_ref()).is_some();
        if is_taken { Lane::Answering } else { Lane::Opening }
    }

    /// The session whose missing direction a link is.
    fn partner(
        &self,
        link: &Link,
        message: Option<&Message>,
        speaks: bool,
        desk: &Desk,
    ) -> Option<SessionKey> {
        let mut reverses =
            desk.relays.chain(link, Access::Read).map(|link| desk.relays.first(&link.reverse()));
        if let Some(key) = reverses
            .find_map(|reverse| self.session_of(&reverse).filter(|key| self.halves.contains(key)))
        {
            return Some(key);
        }
        if !link.is_stdio() || !speaks && link.facts().output != Output::Standard {
            return None;
        }
        let score = |key: &SessionKey| {
            let lane = self.free_lane(*key).opposite();
            let lanes =
                self.lanes.get(key).filter(|lanes| speaks || lanes[lane.opposite()].is_none())?;
            let known = lanes[lane].as_ref()?;
            let is_stdio = desk.relays.chain(known, Access::Read).any(Link::is_stdio);
            pairing::score(
                desk.table.get(*key).filter(|_| is_stdio)?,
                (known, lane),
                link,
                message,
                desk.relays,
            )
        };
        let scored =
            self.halves.iter().rev().take(CANDIDATES).filter_map(|key| Some((score(key)?, *key)));
        Some(scored.max()?.1)
    }

    fn seat(&mut self, key: SessionKey, lane: Lane, link: &Link) {
        log::debug!("{:?} is the {lane:?} link of {key:?}", link.id);
        self.state(link).seat = Some((key, lane));
        let lanes = self.lanes.entry(key).or_default();
        let replaced = lanes[lane].replace(link.clone()).filter(|replaced| replaced.id != link.id);
        if lanes.values().all(|link| link.as_ref().is_some_and(Link::has_messages)) {
            self.halves.remove(&key);
        } else {
            self.halves.insert(key);
        }
        if let Some(state) = replaced.and_then(|replaced| self.links.get_mut(&replaced.id)) {
            state.seat.take_if(|seat| *seat == (key, lane));
        }
    }

    /// Makes a link a direction of a session, and passes on what the link has held.
    fn join(
        &mut self,
        key: SessionKey,
        lane: Lane,
        first: &Link,
        desk: &mut Desk,
    ) -> io::Result<()> {
        self.seat(key, lane, first);
        // Before its first message, a relay's link was not known to be one, and held its noise itself.
        for link in desk.relays.chain(first, Access::Read) {
            self.noisy.remove(&link.id);
            let (dropped, drafts) = self.state(link).held.take(&mut desk.table.budget);
            let gap = dropped.zip(drafts.front()).map(|(gap, first)| first.beside(gap));
            for draft in gap.into_iter().chain(drafts) {
                self.deliver(key, link, Draft { lane, ..draft }, desk)?;
            }
        }
        Ok(())
    }

    /// A server that prints and never replies has a session's second link all the same.
    fn adopt_noisy(&mut self, key: SessionKey, desk: &mut Desk) -> io::Result<()> {
        let noisy =
            self.noisy.iter().rev().take(CANDIDATES).filter_map(|link| self.links.get(link));
        let mut fitting = noisy.filter(|state| {
            self.halves.contains(&key) && self.partner(&state.link, None, false, desk) == Some(key)
        });
        match fitting.next().map(|state| state.link.clone()) {
            Some(link) => self.join(key, self.free_lane(key), &link, desk),
            None => Ok(()),
        }
    }

    /// Keeps an item of a link that has no session, in case the link gets one.
    fn hold(&mut self, mut item: Item, reached: &Link, desk: &mut Desk) -> io::Result<()> {
        let Some(record) = item.take_record() else { return Ok(()) };
        let held = pass_gap(Draft::new(&item, reached, Lane::Opening, record), desk.pen.sink)?;
        if let Some(draft) = held.filter(|_| item.link.facts().output != Output::Error) {
            self.state(&item.link).held.push(draft, &mut desk.table.budget);
            self.noisy
                .extend((item.link.facts().output == Output::Standard).then_some(item.link.id));
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        key: SessionKey,
        link: &Link,
        draft: Draft,
        desk: &mut Desk,
    ) -> io::Result<()> {
        if let Record::Noise(_) = *draft.record {
            // A relay repeats the noise that it reads; only what it adds is its own.
            let length = draft.length() as u64;
            self.state(link).noise_to_forward += length;
            if let Some(upstream) =
                desk.relays.beyond(link, Access::Write).map(|link| self.state(link))
                && let Some(left) = upstream.noise_to_forward.checked_sub(length)
            {
                upstream.noise_to_forward = left;
                return Ok(());
            }
        }
        desk.table.deliver(key, draft, false, desk.pen)
    }

    /// What a filter changed or added has a session of its own, so that the session which it filters has each message once.
    fn deliver_rewritten(
        &mut self,
        filtered: SessionKey,
        link: &Link,
        draft: Draft,
        desk: &mut Desk,
    ) -> io::Result<()> {
        let Some(origin) = desk.table.get(filtered) else { return Ok(()) };
        let (name, upward, proven) =
            (origin.record.session.clone(), origin.upward, origin.is_proven());
        let key = *self.state(link).rewritten.get_or_insert_with(|| open(link, desk.table));
        if let Some(session) = desk.table.get_mut(key) {
            (session.record.split_from, session.record.one_way, session.upward) =
                (proven.then_some(name), true, upward);
            session.propose(draft.lane, draft.parties[Access::Write], Basis::Writes);
            session.propose(draft.lane.opposite(), draft.parties[Access::Read], Basis::Reads);
        }
        desk.table.deliver(key, draft, proven, desk.pen)
    }

    /// The record for the end of a link, unless it has one, or the close was only a relay's or one process's.
    fn close(
        &mut self,
        session: &mut Session,
        lane: Lane,
        item: &Item,
        relays: &Relays,
    ) -> Option<Close> {
        let Body::Close { by, certain, unread, .. } = item.body else { return None };
        let closer = if by == Access::Write { lane } else { lane.opposite() };
        let party = session.party(closer);
        let is_own = item.seen_by[by].zip(party).is_some_and(|(a, b)| a.is(&b));
        if relays.beyond(&item.link, by).is_some() || !certain && !is_own {
            return None;
        }
        party.into_iter().for_each(|party| session.appoint(closer, party, Basis::Departed));
        let (direction, by, pid) =
            (session.direction(lane), session.role(closer), party.map(|party| party.pid));
        let is_new = !std::mem::replace(&mut self.state(&relays.first(&item.link)).closed, true);
        is_new.then(|| Close { direction, by, pid, unread, ..Close::default() })
    }

    /// Parts the sessions that ran through a relay which has become an end. The client's side keeps its name.
    pub fn split(&mut self, Split(routes): &Split, table: &mut Table) {
        let mut inner_sessions = HashMap::<SessionKey, SessionKey>::default();
        for (first, written) in routes {
            let Some((key, lane)) = self.links.get(&first.id).and_then(|state| state.seat) else {
                continue;
            };
            let Some(outer) = table.get_mut(key) else { continue };
            let (upward, record) = (outer.upward.unwrap_or_default(), outer.record.clone());
            outer.forget_party(upward.opposite());
            let inner = *inner_sessions.entry(key).or_insert_with(|| {
                let mut inner = session_on(if lane == upward { written } else { first });
                (inner.upward, inner.established) =
                    (table.get(key).and_then(|outer| outer.upward), true);
                inner.record.split_from = Some(record.session).filter(|name| !name.is_empty());
                (inner.record.revision, inner.record.server) = (record.revision, record.server);
                table.add(inner)
            });
            if lane == upward {
                self.seat(inner, lane, written);
            } else {
                self.seat(key, lane, written);
                self.seat(inner, lane, first);
            }
        }
    }

    /// Forgets the links of a connection, and the sessions that have no other.
    pub fn retire(
        &mut self,
        connection: ConnectionId,
        now: Time,
        table: &mut Table,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        for id in EndId::both(connection) {
            self.noisy.remove(&id);
            let Some(mut state) = self.links.remove(&id) else { continue };
            state.held.take(&mut table.budget);
            state.rewritten.into_iter().try_for_each(|key| table.remove(key, now, sink))?;
            let Some((key, lane)) = state.seat else { continue };
            let Some(lanes) = self.lanes.get_mut(&key) else { continue };
            lanes[lane] = None;
            // The session's processes may still hold a pipe that none of them has used for a while.
            if lanes[lane.opposite()].is_some() {
                self.halves.insert(key);
            } else {
                self.end(key, now, table, sink)?;
            }
        }
        Ok(())
    }
}

fn is_output_gap(record: &Record) -> bool {
    matches!(record, Record::Gap(gap) if gap.reason == GapReason::OutputNotPiped)
}

fn session_on(link: &Link) -> Session {
    let transport = if link.is_stdio() { Transport::Stdio } else { Transport::Socket };
    let mut session = Session::new(transport, link.connection().tls);
    session.addresses = Pair::from_fn(|lane| {
        link.address(if lane == Lane::Opening { Access::Write } else { Access::Read })
    });
    session
}

fn open(link: &Link, table: &mut Table) -> SessionKey {
    table.add(session_on(link))
}

/// Learns from an item who is at a session's ends.
fn note_parties(session: &mut Session, lane: Lane, item: &Item, reached: &Link, relays: &Relays) {
    for (access, link, lane, basis) in [
        (Access::Read, reached, lane.opposite(), Basis::Reads),
        (Access::Write, &item.link, lane, Basis::Writes),
    ] {
        let is_relayed = relays.beyond(link, access).is_some();
        let seen = item.seen_by[access].filter(|_| !is_relayed && item.message().is_some());
        // A relay was taken for an end until it passed its first message on.
        let mut chain = relays.chain(&item.link, access);
        let is_relay = |link: &Link| {
            link.party(access).zip(session.party(lane)).is_some_and(|(a, b)| a.is(&b))
        };
        if chain.any(|link| relays.beyond(link, access).is_some() && is_relay(link)) {
            session.forget_party(lane);
        }
        match seen {
            Some(_) => session.propose(lane, seen, basis),
            None => session.propose(lane, relays.party(link, access), Basis::Holds),
        }
    }
}
