//! The fifth stage: finds the few processes that only pass bytes on, and folds their copies into one item with `hops`.
//!
//! It examines each message as it enters the queue, and folds only as it leaves. In between a process can still show
//! itself to be an end, and then nothing has been lost by taking it for a relay.

mod forwarder;

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use self::forwarder::{Forwarder, Standing};
use super::ids::{ConnectionId, EndId, Party};
use super::item::{Item, Origin};
use super::link::{Link, Output};
use super::links::MessageSighting;
use super::queue::{Entry, Queue};
use super::running::Running;
use crate::evidence::{Record, Time};
use crate::protocol::{Access, Pair, Two};

const MAX_HOPS: usize = 16;
const MAX_UNCLAIMED: usize = 16;

type Shared = Rc<RefCell<Forwarder>>;

#[derive(Default)]
pub struct Relays {
    processes: HashMap<u32, Shared>,
    /// By each link that a forwarder reads, and by each that it writes.
    hops: Pair<Access, HashMap<EndId, Hop>>,
    on_probation: Vec<Shared>,
    /// First messages whose readers are not known yet.
    unclaimed: Vec<MessageSighting>,
    splits: Vec<Split>,
}

#[derive(Clone)]
struct Hop {
    forwarder: Shared,
    /// The link that the forwarder reads, and the one that it writes.
    links: Pair<Access, Link>,
    is_tap: bool,
}

/// A relay has become an end. For each of its routes: the first link of the chain, and the one that it writes.
pub struct Split(pub Vec<(Link, Link)>);

/// What an item's reader may yet do with it.
#[derive(Clone, Copy, PartialEq)]
pub enum Prospect {
    Nothing,
    /// It has not written anything yet, so it may be a relay.
    Unknown,
    /// It is a relay, and has not passed the item on yet.
    Forwarding,
    /// Whether its reader or writer is a relay is about to be decided.
    Probation,
}

impl Relays {
    pub fn examine(&mut self, sighting: &MessageSighting, running: &Running, queue: &mut Queue) {
        let link = &sighting.link;
        if link.facts().output == Output::Error
            || sighting.access == Access::Write && sighting.by.fd == 2
        {
            return;
        }
        for earlier in std::mem::take(&mut self.unclaimed) {
            match earlier.link.party(Access::Read) {
                Some(reader) => self
                    .forwarder(reader, running)
                    .iter()
                    .for_each(|shared| shared.borrow_mut().read(&earlier)),
                None => self.unclaimed.extend(queue.item(earlier.ticket).map(|_| earlier)),
            }
        }
        if link.party(Access::Read).is_none()
            && link.facts().messages[Access::Write] == 1
            && !link.is_http()
            && self.unclaimed.len() < MAX_UNCLAIMED
        {
            self.unclaimed.push(sighting.clone());
        }
        // A sighting by either side tells what both did, so the loss of one does no harm.
        for access in [Access::Write, Access::Read] {
            let party = if access == sighting.access {
                Some(sighting.by.party)
            } else {
                link.party(access)
            };
            let Some(shared) = party.and_then(|party| self.forwarder(party, running)) else {
                continue;
            };
            match access {
                // Bridges and HTTP proxies are always ends.
                _ if link.is_http() => shared.borrow_mut().become_end(),
                Access::Read => shared.borrow_mut().read(sighting),
                Access::Write => self.wrote(&shared, sighting, queue),
            }
            self.note_end(&shared);
        }
    }

    /// `None` for a process that is not traced, or is known to be an end.
    fn forwarder(&mut self, party: Party, running: &Running) -> Option<Shared> {
        match self.processes.get(&party.pid) {
            Some(known) => {
                let forwarder = known.borrow();
                (forwarder.standing != Standing::End && forwarder.party.is(&party))
                    .then(|| known.clone())
            }
            None if party.is_traced() && running.is_running(&party) => {
                let forwarder = Forwarder::new(party, running.was_born_traced(party.pid));
                Some(
                    self.processes
                        .entry(party.pid)
                        .or_insert(Rc::new(RefCell::new(forwarder)))
                        .clone(),
                )
            }
            None => None,
        }
    }

    fn wrote(&mut self, shared: &Shared, sighting: &MessageSighting, queue: &mut Queue) {
        let Some(item) =
            queue.item_mut(sighting.ticket).filter(|item| item.origin == Origin::Unexamined)
        else {
            return;
        };
        let mut forwarder = shared.borrow_mut();
        let routes = forwarder.routes.len();
        let source;
        (item.origin, source) = forwarder.wrote(sighting);
        let is_folded_copy = item.origin == Origin::Copy && forwarder.folds();
        let source = source.and_then(|ticket| queue.item_mut(ticket));
        if let Some(source) = source.filter(|source| source.origin != Origin::LateCopy) {
            source.passed_on = Some(sighting.ticket);
        } else if let Some(copy) = queue.item_mut(sighting.ticket).filter(|_| is_folded_copy) {
            copy.origin = Origin::LateCopy;
        }
        let Some(route) = forwarder.routes.get(routes) else { return };
        log::debug!(
            "{} passes {:?} on to {:?}: {:?}",
            forwarder.party.pid,
            route.from.id,
            route.to.id,
            forwarder.standing
        );
        let links = Pair::from_fn(|access| {
            if access == Access::Read { &route.from } else { &route.to }.clone()
        });
        let hop = Hop { forwarder: shared.clone(), links, is_tap: route.is_tap };
        if !route.is_tap {
            self.hops[Access::Read].insert(route.from.id, hop.clone());
        }
        self.hops[Access::Write].insert(route.to.id, hop);
        if matches!(forwarder.standing, Standing::Probation(_)) {
            self.on_probation.push(shared.clone());
        }
    }

    /// Undoes the routes of a process that has become an end.
    fn note_end(&mut self, shared: &Shared) {
        let mut forwarder = shared.borrow_mut();
        if forwarder.standing != Standing::End || forwarder.routes.is_empty() {
            return;
        }
        log::debug!("{} is no relay", forwarder.party.pid);
        let (routes, was_folded) = (std::mem::take(&mut forwarder.routes), forwarder.was_folded);
        drop(forwarder);
        for route in &routes {
            self.hops[Access::Read].remove(&route.from.id);
            self.hops[Access::Write].remove(&route.to.id);
        }
        if was_folded {
            let main = routes.into_iter().filter(|route| !route.is_tap);
            self.splits
                .push(Split(main.map(|route| (self.first(&route.from), route.to)).collect()));
        }
    }

    /// Ends the probations that are due at `now`, or all of them with no time. Gives the relays that have become ends.
    pub fn review(&mut self, now: Option<Time>) -> Vec<Split> {
        for shared in std::mem::take(&mut self.on_probation) {
            shared.borrow_mut().review(now);
            self.note_end(&shared);
            if matches!(shared.borrow().standing, Standing::Probation(_)) {
                self.on_probation.push(shared);
            }
        }
        std::mem::take(&mut self.splits)
    }

    /// A process that has exited will show no more of what it is.
    pub fn forget_process(&mut self, pid: u32) {
        if let Some(shared) = self.processes.remove(&pid) {
            shared.borrow_mut().review(None);
            self.note_end(&shared);
        }
    }

    pub fn forget_connection(&mut self, connection: ConnectionId) {
        for hops in self.hops.values_mut() {
            EndId::both(connection).iter().for_each(|link| drop(hops.remove(link)));
        }
    }

    /// The hop whose forwarder reads, or writes, a link.
    fn hop(&self, link: &Link, access: Access) -> Option<&Hop> {
        self.hops[access].get(&link.id).filter(|hop| hop.links[access].is(link))
    }

    /// The link to which a relay passes this one on (`Read`), or from which it does (`Write`).
    pub fn beyond(&self, link: &Link, access: Access) -> Option<&Link> {
        let hop = self.hop(link, access).filter(|hop| hop.forwarder.borrow().folds())?;
        Some(&hop.links[access.opposite()])
    }

    /// A link, and those beyond its reader or its writer.
    pub fn chain<'a>(&'a self, link: &'a Link, access: Access) -> impl Iterator<Item = &'a Link> {
        std::iter::successors(Some(link), move |link| self.beyond(link, access)).take(MAX_HOPS)
    }

    /// The first link of a chain of relays.
    pub fn first(&self, link: &Link) -> Link {
        self.chain(link, Access::Write).last().unwrap_or(link).clone()
    }

    /// The process that writes into a link's chain of relays, or the one that reads from its far end.
    pub fn party(&self, link: &Link, access: Access) -> Option<Party> {
        self.chain(link, access).last()?.party(access)
    }

    /// An item, and the copies that relays have made of it so far.
    pub fn copies<'a>(
        &'a self,
        item: &'a Item,
        queue: &'a Queue,
    ) -> impl Iterator<Item = &'a Item> {
        std::iter::successors(Some(item), move |item| {
            let ticket =
                item.passed_on.filter(|_| self.beyond(&item.link, Access::Read).is_some())?;
            queue.item(ticket).filter(|copy| copy.origin == Origin::Copy)
        })
    }

    /// Whether one relay passes on both of these chains, as the two directions of a session.
    pub fn share_a_relay(&self, a: &Link, b: &Link) -> bool {
        let relays = |link| {
            self.chain(link, Access::Read).skip(1).filter_map(|link| self.hop(link, Access::Write))
        };
        relays(a).any(|a| relays(b).any(|b| Rc::ptr_eq(&a.forwarder, &b.forwarder)))
    }

    pub fn prospect(&self, item: &Item) -> Prospect {
        let is_on_probation = |access| {
            self.hop(&item.link, access).is_some_and(|hop| {
                matches!(hop.forwarder.borrow().standing, Standing::Probation(_))
            })
        };
        if !self.on_probation.is_empty() && Access::BOTH.into_iter().any(is_on_probation) {
            return Prospect::Probation;
        }
        if item.message().is_none() || item.passed_on.is_some() || item.link.is_http() {
            return Prospect::Nothing;
        }
        if self.beyond(&item.link, Access::Read).is_some() {
            return Prospect::Forwarding;
        }
        let reader = item
            .party(Access::Read)
            .filter(|_| item.opens)
            .and_then(|party| self.processes.get(&party.pid));
        match reader.map(|reader| reader.borrow().standing) {
            None | Some(Standing::End) => Prospect::Nothing,
            Some(Standing::Probation(_)) => Prospect::Probation,
            Some(_) => Prospect::Unknown,
        }
    }

    /// Takes an item's copies out of the queue and adds their relays to it. Gives the link that it has reached.
    /// `None` for an item that is itself only a copy.
    pub fn fold(&self, item: &mut Item, queue: &mut Queue) -> Option<Link> {
        if item.origin == Origin::LateCopy {
            return None;
        }
        if let Some(hop) =
            self.hop(&item.link, Access::Write).filter(|hop| hop.forwarder.borrow().folds())
            && (hop.is_tap || item.origin == Origin::Copy)
        {
            return None;
        }
        let mut reached = item.link.clone();
        while let Some(ticket) = item.passed_on.take()
            && let Some(hop) =
                self.hop(&reached, Access::Read).filter(|hop| hop.forwarder.borrow().folds())
            && queue.item(ticket).is_some_and(|copy| copy.origin == Origin::Copy)
            && let Some(Entry::Item(copy)) = queue.take(ticket)
        {
            if let Some(Record::Message(message)) = item.record_mut() {
                message.hops.push(hop.forwarder.borrow().party.pid);
            }
            (item.seen_by[Access::Read], item.passed_on) =
                (copy.seen_by[Access::Read], copy.passed_on);
            reached = copy.link;
        }
        Some(reached)
    }
}
