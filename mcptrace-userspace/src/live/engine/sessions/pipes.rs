//! Sessions on the line transports: the two directions of a socket, or opposite pipes between the same processes.

use std::io;

use super::session::{Session, opens, proves};
use super::{CANDIDATES, Context, Key, Sessions, dropped_gap, pass_gap};
use crate::evidence::{Close, Record, Role, Transport};
use crate::live::engine::connections::Place;
use crate::live::engine::link::Standard;
use crate::live::engine::outbox::{Body, Item};
use crate::live::event::{READ, WRITE};
use crate::protocol::Kind;

/// How well the processes at two ends of links agree.
const SAME: u8 = 4;
const RELATED: u8 = 2;
const UNKNOWN: u8 = 0;

impl Sessions {
    pub(super) fn take_line(&mut self, mut item: Item, context: &mut Context) -> io::Result<()> {
        let source = context.connections.source(item.link);
        self.end_if_renewed(&item, source, context);
        let Some(link) = context.connections.link(source) else { return Ok(()) };
        let speaks = matches!(item.record(), Some(Record::Message(_) | Record::Fragment(_)));
        let (known, standard) = (link.session, link.standard);
        let key = match known {
            None if standard == Standard::Error => None,
            None if speaks => Some(
                self.partner(source, Some(&item), context)
                    .unwrap_or_else(|| self.open(source, context)),
            ),
            None => self.partner(source, None, context),
            known => known,
        };
        let Some(key) = key else { return self.hold(item, source, context) };
        if known.is_none() {
            self.join(key, source, context)?;
        }
        if item.opens || self.all.get(&key).is_some_and(|session| session.pids.contains(&None)) {
            self.update_ends(key, context);
        }
        if let Body::Close { by, certain, unread } = item.body {
            let Some(close) = self.close(key, item.link, by, certain, context) else {
                return Ok(());
            };
            item.body = Close { unread, ..close }.into();
        }
        let proves = !self.is_proven(Some(key)) && proves(&item);
        self.deliver_line(key, item, proves, context)?;
        if proves {
            self.adopt_noisy(key, context)?;
        }
        Ok(())
    }

    /// Ends a link's session if the item begins another on it, as when named pipes are used again.
    fn end_if_renewed(&mut self, item: &Item, source: Place, context: &mut Context) {
        let Some((request, link)) = item.message().zip(context.connections.link_mut(source)) else {
            return;
        };
        let closed = std::mem::take(&mut link.reopened) || link.closed;
        if request.kind != Kind::Request || !closed && !opens(request) {
            return;
        }
        let Some((key, session)) = link.session.and_then(|key| Some((key, self.all.get(&key)?)))
        else {
            return;
        };
        let way = session.way(item, context.connections);
        let differs = |seen: Option<u32>, way: usize| {
            seen.zip(session.pids[way]).is_some_and(|(a, b)| a != b)
                || session.is_replaced(way, context.processes)
        };
        let (sender, receiver) =
            (differs(item.pids[WRITE], way), differs(item.pids[READ], 1 - way));
        // A shell script sends each message from a new process, and may open the pipe anew for each.
        let renewed = match opens(request) {
            true => session.established && (closed || sender || receiver),
            false => receiver,
        };
        if renewed {
            for id in session.links.into_iter().flatten() {
                if let Some(link) = context.connections.link_mut(id) {
                    (link.session, link.closed) = (None, false);
                }
            }
            self.remove(key);
        }
    }

    fn deliver_line(
        &mut self,
        key: Key,
        item: Item,
        proves: bool,
        context: &mut Context,
    ) -> io::Result<()> {
        if let Some(Record::Noise(_)) = item.record() {
            // A relay repeats the noise that it reads; only what it adds is its own.
            let (source, length) = (context.connections.source(item.link), item.length() as u64);
            let Some(link) = context.connections.link_mut(item.link) else { return Ok(()) };
            link.noise_to_forward += length;
            let upstream = link.upstream.filter(|_| source != item.link);
            if let Some(upstream) = upstream.and_then(|link| context.connections.link_mut(link))
                && let Some(left) = upstream.noise_to_forward.checked_sub(length)
            {
                upstream.noise_to_forward = left;
                return Ok(());
            }
        }
        self.deliver(key, item, proves, context)
    }

    /// Keeps an item of a link that has no session, in case the link gets one.
    fn hold(&mut self, item: Item, source: Place, context: &mut Context) -> io::Result<()> {
        let Some(item) = pass_gap(item, context.sink)?.filter(|item| item.record().is_some())
        else {
            return Ok(());
        };
        if let Some(link) = context.connections.link_mut(source) {
            link.held.push(item, &mut self.held, self.budget);
            if link.standard == Standard::Output {
                self.noisy.insert(source);
            }
        }
        Ok(())
    }

    fn open(&mut self, link: Place, context: &Context) -> Key {
        let connection = context.connections.get(link.connection);
        let stdio = connection.is_some_and(|connection| connection.is_stdio());
        let transport = if stdio { Transport::Stdio } else { Transport::Socket };
        let mut session =
            Session::new(transport, connection.is_some_and(|connection| connection.tls));
        session.addresses = [link.side, 1 - link.side]
            .map(|side| Some(connection?.ends[side].address?.to_string()));
        let key = self.create(session);
        if stdio {
            self.halves.insert(key);
        }
        key
    }

    /// The session whose missing direction a link is. With no item, the link has carried only noise.
    fn partner(&self, link: Place, item: Option<&Item>, context: &Context) -> Option<Key> {
        let connection = context.connections.get(link.connection)?;
        let lacks = |key: &Key| self.all.get(key).is_some_and(|session| session.links[1].is_none());
        let reverse = context.connections.link(context.connections.source(link.opposite()));
        if let Some(key) = reverse.and_then(|link| link.session).filter(lacks) {
            return Some(key);
        }
        if !connection.is_stdio()
            || item.is_none() && connection.links[link.side].standard != Standard::Output
        {
            return None;
        }
        let [sender, receiver] = context.connections.route(link);
        let reply = item.and_then(Item::message).filter(|message| message.kind.is_reply());
        let score = |key: &Key| {
            let session = self.all.get(key)?;
            if (0..2).any(|way| session.is_replaced(way, context.processes)) {
                return None;
            }
            let [from, to] = context.connections.route(session.links[0]?);
            let fit = |a: Option<u32>, b: Option<u32>| match (a, b) {
                (Some(a), Some(b)) if a == b => Some(SAME),
                (Some(a), Some(b)) => context.processes.related(a, b).then_some(RELATED),
                _ => Some(UNKNOWN),
            };
            let id = reply.and_then(|reply| reply.id.as_ref());
            let asked = id.is_some_and(|id| session.awaits(0, id));
            match (fit(sender, to)?, fit(receiver, from)) {
                (SAME, Some(SAME)) => Some(2 * SAME + u8::from(asked)),
                // In a shell's pipeline, the replies go to another process than the requests came from.
                (near @ (SAME | RELATED), far) if asked => Some(near + far.unwrap_or(0) + 1),
                // A gateway's request to its own server is no answer to its client, and nor is a client's printing.
                (SAME, Some(RELATED)) | (RELATED, Some(SAME)) if reply.is_some() => {
                    Some(SAME + RELATED)
                }
                (SAME, Some(UNKNOWN)) | (UNKNOWN, Some(SAME)) if sender != from => {
                    Some(SAME + u8::from(asked))
                }
                _ => None,
            }
        };
        self.halves
            .iter()
            .rev()
            .take(CANDIDATES)
            .filter_map(|key| Some((score(key)?, *key)))
            .max_by_key(|found| found.0)
            .map(|found| found.1)
    }

    /// Makes a link a direction of a session, and passes on what the link has held.
    fn join(&mut self, key: Key, id: Place, context: &mut Context) -> io::Result<()> {
        let (Some(session), Some(link)) =
            (self.all.get_mut(&key), context.connections.link_mut(id))
        else {
            return Ok(());
        };
        let way = usize::from(session.links[0].is_some());
        (session.links[way], link.session) = (Some(id), Some(key));
        if way == 1 {
            self.halves.remove(&key);
        }
        self.update_ends(key, context);
        // Before its first message, a relay's link was not known to be one, and held its noise itself.
        let chain =
            std::iter::successors(Some(id), |link| context.connections.link(*link)?.downstream);
        for id in chain.take(16).collect::<Vec<_>>() {
            self.noisy.remove(&id);
            let mut held = context
                .connections
                .link_mut(id)
                .map(|link| std::mem::take(&mut link.held))
                .unwrap_or_default();
            while let Some(item) = held.pop(&mut self.held) {
                if held.dropped > 0 {
                    self.deliver(
                        key,
                        Item::new(id, item.time, dropped_gap(std::mem::take(&mut held.dropped))),
                        false,
                        context,
                    )?;
                }
                self.deliver_line(key, item, false, context)?;
            }
        }
        Ok(())
    }

    /// A server that prints and never replies has a session's second link all the same.
    fn adopt_noisy(&mut self, key: Key, context: &mut Context) -> io::Result<()> {
        if !self.halves.contains(&key) {
            return Ok(());
        }
        match self
            .noisy
            .iter()
            .copied()
            .find(|link| self.partner(*link, None, context) == Some(key))
        {
            Some(link) => self.join(key, link, context),
            None => Ok(()),
        }
    }

    fn update_ends(&mut self, key: Key, context: &Context) {
        let Some(session) = self.all.get_mut(&key) else { return };
        let routes = session
            .links
            .map(|link| link.map_or([None; 2], |link| context.connections.route(link)));
        // The reader comes first: a shell script reads for itself, and has other programs write.
        for way in [0, 1] {
            session.set_pid(way, routes[1 - way][1].or(routes[way][0]), context.processes);
        }
    }

    /// The record for the end of a link, unless it has one, or the close was only one process's.
    fn close(
        &self,
        key: Key,
        id: Place,
        by: usize,
        certain: bool,
        context: &mut Context,
    ) -> Option<Close> {
        let session = self.all.get(&key)?;
        let source = context.connections.source(id);
        let way = usize::from(session.links[0] != Some(source));
        let link = context.connections.link(id)?;
        let at_end = if by == WRITE { link.upstream.is_none() } else { link.downstream.is_none() };
        let closer = if by == WRITE { way } else { 1 - way };
        let pid = session.pids[closer];
        if !at_end
            || !certain && link.pids[by] != pid
            || by == READ && !certain && link.pids[READ].is_none()
        {
            return None;
        }
        if std::mem::replace(&mut context.connections.link_mut(source)?.closed, true) {
            return None;
        }
        let role =
            session.upward.map(|upward| if upward == closer { Role::Client } else { Role::Server });
        Some(Close { direction: session.direction(way), by: role, pid, ..Close::default() })
    }
}
