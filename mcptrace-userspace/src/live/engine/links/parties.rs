//! Who reads and who writes a link, and what becomes of it when that process goes.

use crate::evidence::{Process, Time};
use crate::live::engine::connections::Connection;
use crate::live::engine::decode::Caller;
use crate::live::engine::host::Host;
use crate::live::engine::ids::{Party, Ticket};
use crate::live::engine::item::{Body, Item};
use crate::live::engine::link::{Link, Output};
use crate::live::engine::queue::{Entry, Queue};
use crate::live::engine::running::Running;
use crate::protocol::{Access, Pair, Two};

/// What is known of the machine.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub host: &'a dyn Host,
    pub running: &'a Running,
    /// Whether the whole host is traced.
    pub all: bool,
}

#[derive(Default)]
pub struct Parties {
    surveyed: bool,
    /// The reader or writer that has gone, and the item that says so.
    departed: Pair<Access, Option<(Party, Ticket)>>,
}

impl Parties {
    /// Notes a read or write.
    pub fn used(link: &Link, access: Access, caller: &Caller) {
        let mut facts = link.facts_mut();
        let is_new = !facts.traced[access]
            || facts.parties[access].is_none_or(|party| !party.is(&caller.party));
        // A child that prints to its parent's output does not become the link's writer.
        if !facts.traced[access] || facts.messages[access] == 0 || facts.parties[access].is_none() {
            facts.parties[access] = Some(caller.party);
        }
        match (access, caller.fd) {
            (Access::Read, 0) => facts.is_input = true,
            (Access::Read, _) => {}
            (Access::Write, 1) => facts.output = Output::Standard,
            // One process's output can be another's standard error, as after `2>&1`.
            (Access::Write, 2) if is_new && facts.messages[access] == 0 => {
                facts.output = Output::Error
            }
            _ => {}
        }
        (facts.traced[access], facts.awaited[access]) = (true, false);
    }

    /// Asks the machine, once, who is at a link's far end, and which of its writer's streams it is.
    pub fn survey(
        &mut self,
        link: &Link,
        access: Access,
        connection: &Connection,
        machine: Machine,
        queue: &mut Queue,
    ) {
        let Some(near) = link.party(access).filter(|_| link.is_stdio()) else { return };
        if std::mem::replace(&mut self.surveyed, true) {
            return;
        }
        let (far, stream) =
            (access.opposite(), |access| connection.stream(link.id.writing_side(access)));
        let mut facts = link.facts_mut();
        if facts.traced[far] {
        } else if machine.all {
            facts.awaited[far] = true;
        } else if let Some((pid, comm)) = stream(far).and_then(|stream| {
            machine.host.holder(near.pid, stream, far, &|pid| machine.running.contains(pid))
        }) {
            let party = machine.running.party(pid);
            (facts.parties[far], facts.awaited[far]) = (Some(party), party.is_traced());
            if !party.is_traced() {
                let process = machine.host.process(pid).unwrap_or_default();
                queue.push(Entry::Untraced(Box::new(Process { pid, comm, ..process })));
            }
        }
        let is_descriptor = |access, fd| {
            let found = machine.host.descriptor(facts.parties[access]?.pid, fd)?;
            Some(Some(found) == stream(access))
        };
        let is_input = is_descriptor(Access::Read, 0) == Some(true);
        facts.output = match [1, 2].map(|fd| is_descriptor(Access::Write, fd)) {
            [Some(true), _] => Output::Standard,
            [_, Some(true)] => Output::Error,
            _ => facts.output,
        };
        facts.is_input |= is_input;
    }

    pub fn is_surveyed(&self) -> bool {
        self.surveyed
    }

    /// The link's own reader or writer has closed it or exited. `heirs` hold the same end.
    pub fn depart(&mut self, link: &Link, access: Access, close: Item, queue: &mut Queue) {
        if let Some(party) = link.party(access) {
            self.departed[access] = Some((party, queue.push_item(close)));
        }
    }

    /// A process begins to use the link. False if it takes the place of one that it has nothing to do with.
    pub fn arrive(
        &mut self,
        link: &Link,
        access: Access,
        caller: &Caller,
        running: &Running,
        queue: &mut Queue,
    ) -> bool {
        let Some((departed, ticket)) = self.departed[access].take() else {
            // An heir that never used the link has gone unnoticed.
            let is_gone = |party: Party| {
                party.is_traced() && !running.is_running(&party) && !caller.party.is_related(&party)
            };
            return !link.party(access).is_some_and(is_gone);
        };
        // Each command of a shell script inherits the script's standard streams.
        let is_far_end =
            |pid: &u32| link.party(access.opposite()).is_some_and(|far| far.pid == *pid);
        let script = departed.common_parent(&caller.party).filter(|pid| {
            (0..=1).contains(&caller.fd) && running.contains(*pid) && !is_far_end(pid)
        });
        let is_heir = caller.party.is(&departed) || caller.party.is_related(&departed);
        let heir = if is_heir { Some(caller.party) } else { script.map(|pid| running.party(pid)) };
        let Some(to) = heir else { return false };
        link.facts_mut().parties[access] = heir;
        let handover = Body::Handover { from: departed, to };
        match queue.item_mut(ticket) {
            Some(item) => item.body = handover,
            None => drop(queue.push_item(Item::new(link, caller.time, handover))),
        }
        true
    }

    /// An heir that has not used the link yet has outlived its reader or writer.
    pub fn inherit(&mut self, link: &Link, access: Access, heir: Party) -> bool {
        self.departed[access]
            .take()
            .map(|_| link.facts_mut().parties[access] = Some(heir))
            .is_some()
    }
}

/// The item for the end of a link.
pub fn close(
    link: &Link,
    time: Time,
    by: Access,
    certain: bool,
    unread: u64,
    heirs: Vec<Party>,
) -> Item {
    let is_counted = by == Access::Read && link.facts().traced.values().all(|traced| *traced);
    let mut item = Item::new(
        link,
        time,
        Body::Close { by, certain, unread: is_counted.then_some(unread), heirs },
    );
    item.seen_by[by] = link.party(by);
    item
}
