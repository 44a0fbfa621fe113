//! Groups items into sessions, decides which sessions are MCP, and writes their records.

mod pipes;
mod session;
mod web;

use std::collections::BTreeSet;
use std::io;

use foldhash::HashMap;

use self::session::Session;
use super::connections::{Connections, Place};
use super::link::Link;
use super::outbox::Item;
use super::processes::Processes;
use crate::evidence::{Gap, GapReason, Record, Sink};

pub type Key = u64;

/// How many of the latest sessions a stream or a request with no name is compared with.
const CANDIDATES: usize = 256;

pub struct Context<'a> {
    pub connections: &'a mut Connections,
    pub processes: &'a mut Processes,
    pub sink: &'a mut dyn Sink,
}

#[derive(Default)]
pub struct Sessions {
    all: HashMap<Key, Session>,
    last_key: Key,
    /// How many sessions have been shown to be MCP, which numbers them.
    named: u64,
    /// The stdio sessions that have only one of their two links.
    halves: BTreeSet<Key>,
    /// The standard outputs that have carried only noise, and have no session yet.
    noisy: BTreeSet<Place>,
    web: web::Web,
    /// The weight of all that waits to be shown to be MCP, and its bound.
    held: usize,
    budget: usize,
    /// JSON-RPC messages of sessions that never showed themselves to be MCP.
    undecided: u64,
}

impl Sessions {
    pub fn new(budget: usize) -> Self {
        Self { budget, ..Self::default() }
    }

    pub fn is_proven(&self, key: Option<Key>) -> bool {
        key.and_then(|key| self.all.get(&key)).is_some_and(Session::is_proven)
    }

    /// Whether an item is a reply whose request has not been seen.
    pub fn is_unasked_reply(&self, item: &Item, connections: &Connections) -> bool {
        let Some(id) = item
            .message()
            .filter(|message| message.kind.is_reply())
            .and_then(|reply| reply.id.as_ref())
        else {
            return false;
        };
        let key = match &item.exchange {
            Some(exchange) => exchange.borrow().session,
            None => connections.link(connections.source(item.link)).and_then(|link| link.session),
        };
        let session = key.and_then(|key| self.all.get(&key));
        !session.is_some_and(|session| session.awaits(0, id) || session.awaits(1, id))
    }

    pub fn take(&mut self, item: Item, context: &mut Context) -> io::Result<()> {
        if context.connections.get(item.link.connection).is_some_and(|connection| connection.http) {
            self.take_http(item, context)
        } else {
            self.take_line(item, context)
        }
    }

    /// Has each session's record written again before its next one, for a new file.
    pub fn restate(&mut self) {
        self.all.values_mut().for_each(Session::restate);
    }

    fn create(&mut self, session: Session) -> Key {
        self.last_key += 1;
        self.all.insert(self.last_key, session);
        self.last_key
    }

    /// Writes an item of a session, or holds it until the session is known to be MCP.
    fn deliver(
        &mut self,
        key: Key,
        item: Item,
        proves: bool,
        context: &mut Context,
    ) -> io::Result<()> {
        let Some(session) = self.all.get_mut(&key) else { return Ok(()) };
        if let Some(message) = item.message() {
            session.learn(session.way(&item, context.connections), message);
        }
        if session.is_proven() {
            return session.write(item, context);
        }
        if !proves {
            if let Some(item) = pass_gap(item, context.sink)? {
                session.held.push(item, &mut self.held, self.budget);
            }
            return Ok(());
        }
        self.named += 1;
        session.record.session = format!("s{}", self.named).into();
        if session.held.dropped > 0 {
            session.write(
                Item::new(item.link, item.time, dropped_gap(session.held.dropped)),
                context,
            )?;
        }
        while let Some(earlier) = session.held.pop(&mut self.held) {
            session.write(earlier, context)?;
        }
        session.write(item, context)
    }

    /// Lets go of what belonged to a connection that has been forgotten.
    pub fn retire(&mut self, connection: u64, links: [Link; 2], connections: &Connections) {
        for (side, link) in links.into_iter().enumerate() {
            self.noisy.remove(&Place { connection, side });
            link.held.discard(&mut self.held);
            let gone = |session: &Session| {
                session.links.iter().flatten().all(|link| connections.link(*link).is_none())
            };
            if let Some(key) = link.session.filter(|key| self.all.get(key).is_some_and(gone)) {
                self.remove(key);
            }
        }
    }

    fn remove(&mut self, key: Key) {
        self.halves.remove(&key);
        if let Some(session) = self.all.remove(&key) {
            self.web.forget(&session);
            self.undecided += session.held.discard(&mut self.held);
        }
    }

    /// Counts the messages that were left out because nothing showed them to be MCP.
    pub fn finish(mut self) -> u64 {
        let keys: Vec<_> = self.all.keys().copied().collect();
        keys.into_iter().for_each(|key| self.remove(key));
        self.undecided
    }
}

/// Writes a gap that may hide the very bytes that would have shown MCP. Gives any other item back.
fn pass_gap(mut item: Item, sink: &mut dyn Sink) -> io::Result<Option<Item>> {
    let time = Some(item.time);
    match item.record_mut() {
        Some(Record::Gap(gap))
            if !matches!(
                gap.reason,
                GapReason::Splice
                    | GapReason::OutputNotPiped
                    | GapReason::HpackUnknown
                    | GapReason::UnknownEncoding
            ) =>
        {
            sink.put(Gap { time, ..std::mem::take(gap) }.into()).map(|()| None)
        }
        _ => Ok(Some(item)),
    }
}

fn dropped_gap(bytes: u64) -> Gap {
    let detail = "a stream said more before its first MCP message than is held for one that may be something else";
    Gap { bytes: Some(bytes), ..Gap::new(GapReason::HeldLimit, detail) }
}
