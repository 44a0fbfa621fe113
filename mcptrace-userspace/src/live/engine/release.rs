//! How long an item waits in the queue. Nothing waits unless something more is likely to be learnt of it.

use std::time::Duration;

use super::ids::Ticket;
use super::item::{Body, Item};
use super::links::Links;
use super::queue::Queue;
use super::relays::{Prospect, Relays};
use super::running::Running;
use crate::evidence::Time;
use crate::protocol::{Access, Kind, Two};

/// For the other end, a relay, an heir, a loss or an overtaken request to show itself.
const SETTLE: Duration = Duration::from_millis(300);
/// For a sighting that is sure to come, from a process that may not be running just now.
const EXPECTED: Duration = Duration::from_secs(1);
/// For a link's other side to make up for a loss, or for the link to show that it carries bulk data.
const HEALING: Duration = Duration::from_secs(2);
/// For a server that is still starting to read its first message.
const STARTING: Duration = Duration::from_secs(3);
/// How many items a reply can overtake its request by.
const LOOK_AHEAD: usize = 64;

/// What the earlier stages know by now.
pub struct Outlook<'a> {
    pub now: Time,
    pub queue: &'a Queue,
    pub running: &'a Running,
    pub links: &'a Links,
    pub relays: &'a Relays,
}

impl Outlook<'_> {
    pub fn is_ready(&self, item: &Item) -> bool {
        // What is still to be learnt of a relayed message is at the far end of its chain.
        let mut last = (item, Prospect::Nothing);
        for copy in self.relays.copies(item, self.queue) {
            last = (copy, self.relays.prospect(copy));
            if last.1 == Prospect::Probation {
                return false;
            }
        }
        self.now.since(last.0.latest) >= self.wait(last.0, last.1)
    }

    /// Whether an item can be written after those that must come `earlier`. A reply that is `unasked` so far waits
    /// a moment for its request.
    pub fn may_follow(&self, item: &Item, unasked: bool, earlier: &[Ticket]) -> bool {
        let mut losses = earlier
            .iter()
            .filter_map(|ticket| self.queue.item(*ticket))
            .filter(|item| matches!(item.body, Body::Loss));
        losses.all(|loss| self.is_ready(loss))
            && (!unasked || !earlier.is_empty() || self.now.since(item.time) >= SETTLE)
    }

    fn wait(&self, item: &Item, prospect: Prospect) -> Duration {
        let (link, facts) = (&item.link, item.link.facts());
        match &item.body {
            Body::Loss if self.links.is_settled(link) => Duration::ZERO,
            Body::Loss if !link.has_messages() && !link.is_http() => HEALING,
            Body::Loss if self.links.can_settle(link) => Duration::ZERO,
            Body::Loss if link.is_two_sided() => HEALING,
            Body::Loss if item.opens => SETTLE,
            Body::Close { heirs, .. } if heirs.iter().any(|heir| self.running.is_running(heir)) => {
                EXPECTED
            }
            _ if item.is_abrupt() => SETTLE,
            Body::Record(_) if item.length() > 0 => {
                let is_unseen = |access| item.seen_by[access].is_none();
                let is_reply = item.message().is_some_and(|message| message.kind.is_reply());
                let is_request = item.message().is_some_and(|it| it.kind == Kind::Request);
                let is_first = item.opens && item.message().is_some();
                if is_first && is_unseen(Access::Read) && facts.awaited[Access::Read] {
                    STARTING
                } else if is_unseen(Access::Write) && (facts.traced[Access::Write] || is_first && facts.awaited[Access::Write])
                    || prospect == Prospect::Forwarding
                    // Only a relay reads a reply before it has written anything.
                    || prospect == Prospect::Unknown && is_reply && facts.is_input
                {
                    EXPECTED
                } else if prospect == Prospect::Unknown
                    || item.opens && (is_unseen(Access::Read) || is_unseen(Access::Write))
                    // A child that shares the server's input may read it in the server's place.
                    || is_request && facts.is_input && facts.traced[Access::Read] && is_unseen(Access::Read)
                {
                    SETTLE
                } else {
                    Duration::ZERO
                }
            }
            _ => Duration::ZERO,
        }
    }
}

/// What must be written before a reply that has no request so far: the request, after what came before it on its
/// link, or else a loss that may hide it.
///
/// A threaded client can finish reading a reply before its write of the request returns, and a loss shows only later.
pub fn overtaken(reply: &Item, queue: &Queue) -> Vec<Ticket> {
    let Some(id) = reply.message().map(|message| &message.id) else { return Vec::new() };
    let is_between = |item: &Item| {
        let same = |own: Access, theirs: Access| {
            item.party(own).zip(reply.party(theirs)).is_some_and(|(a, b)| a.is(&b))
        };
        item.link.id != reply.link.id
            && (same(Access::Write, Access::Read) || same(Access::Read, Access::Write))
    };
    let asks = |item: &Item| {
        item.message().is_some_and(|message| message.kind == Kind::Request && message.id == *id)
    };
    let near = || queue.items().take(LOOK_AHEAD);
    match near()
        .find(|(_, item)| asks(item) && item.seen_by[Access::Read].is_none() && is_between(item))
    {
        Some((last, request)) => {
            let before = near().take_while(|(ticket, _)| *ticket <= last);
            before
                .filter(|(_, item)| item.link.is(&request.link))
                .map(|(ticket, _)| ticket)
                .collect()
        }
        None => losses_near(reply, queue),
    }
}

/// The losses that wait behind an item and may explain it: those of its own processes.
pub fn losses_near(item: &Item, queue: &Queue) -> Vec<Ticket> {
    let parties = |item: &Item| Access::BOTH.map(|access| item.party(access)).into_iter().flatten();
    let is_near = |loss: &Item| parties(loss).any(|a| parties(item).any(|b| a.is(&b)));
    let losses = queue
        .items()
        .take(LOOK_AHEAD)
        .filter(|(_, loss)| matches!(loss.body, Body::Loss) && is_near(loss));
    losses.map(|(ticket, _)| ticket).collect()
}
