//! One link's sightings on their way to becoming items.

use super::account::Account;
use super::matching::{Mark, Matcher};
use super::parties::Parties;
use super::records::{loss_gap, record_of};
use crate::evidence::{Gap, Noise, Record};
use crate::live::engine::decode::Caller;
use crate::live::engine::ids::Ticket;
use crate::live::engine::item::{Body, Item, SharedExchange};
use crate::live::engine::link::Link;
use crate::live::engine::queue::Queue;
use crate::live::event::Unseen;
use crate::protocol::framing::Frame;
use crate::protocol::{Access, Fault, Kind, Two};

pub struct Channel {
    pub link: Link,
    pub parties: Parties,
    pub account: Account,
    matcher: Matcher,
}

/// A frame as one side saw it.
pub struct Seen<'a> {
    pub access: Access,
    pub by: &'a Caller,
    /// The bytes of the stream that it accounts for, on a line transport.
    pub wire: u64,
    pub exchange: Option<&'a SharedExchange>,
}

impl Seen<'_> {
    fn is_logged(&self) -> bool {
        self.access == Access::Write && self.by.fd == 2
    }
}

impl Channel {
    pub fn new(link: Link) -> Self {
        let (parties, account, matcher) = Default::default();
        Self { link, parties, account, matcher }
    }

    pub fn item(&self, seen: &Seen, body: impl Into<Body>) -> Item {
        let mut item =
            Item { exchange: seen.exchange.cloned(), ..Item::new(&self.link, seen.by.time, body) };
        item.seen_by[seen.access] = Some(seen.by.party);
        item.is_logged = seen.is_logged();
        item.opens = self.link.facts().messages[seen.access] <= 1;
        item
    }

    /// Takes in a frame that is not noise, and gives its item's ticket.
    pub fn frame(
        &mut self,
        seen: &Seen,
        frame: Frame,
        hash: u64,
        sse_event: Option<Box<str>>,
        queue: &mut Queue,
    ) -> Option<Ticket> {
        let (access, positions) = (seen.access, self.account.framed(seen.access, seen.wire));
        let mark = Mark { hash, position: positions.end };
        if let Frame::Message { envelope, .. } = &frame {
            self.account.recovered(access);
            if let Some(mut exchange) = seen.exchange.map(|exchange| exchange.borrow_mut())
                && let Some(id) = envelope.id.as_ref().filter(|_| envelope.kind == Kind::Request)
                && exchange.client == Some(self.link.id.side)
                && !exchange.ids.iter().rev().take(64).any(|known| known == id)
            {
                exchange.ids.push(id.clone());
            }
        } else if self.account.is_damaged(access) && self.link.is_two_sided() {
            // The other side may have this message whole. If it does not, these bytes count as lost.
            self.matcher.miss(access, positions);
            if seen.exchange.is_none() {
                self.defer(seen, 0, queue);
            }
            return None;
        }
        if self.link.is_http() {
            // HTTP's frames have no positions: their exchanges keep them apart.
            self.matcher.forget_holes();
        }
        if let Some(ticket) = self.matcher.partner(access, mark) {
            queue.item_mut(ticket).into_iter().for_each(|item| add_sighting(item, seen));
            return Some(ticket);
        }
        self.account.captured(seen.wire);
        let mut record = record_of(frame, seen.by.party.pid);
        if let Record::Message(message) = &mut record {
            message.faults.extend(sse_event.as_ref().map(|_| Fault::EventType));
            message.sse_event = sse_event;
        }
        let ticket = queue.push_item(self.item(seen, record));
        self.matcher.await_partner(access, mark, ticket, self.link.is_two_sided());
        Some(ticket)
    }

    pub fn noise(&mut self, seen: &Seen, mut bytes: Vec<u8>, queue: &mut Queue) {
        self.account.framed(seen.access, seen.wire);
        let (length, fresh) = (bytes.len(), self.matcher.fresh_noise(seen.access, bytes.len()));
        if fresh < length && seen.access == Access::Write {
            // The reader saw it first, and could not tell who wrote it.
            let is_unsigned = |item: &Item| {
                item.link.is(&self.link)
                    && item.seen_by[Access::Write].is_none()
                    && matches!(item.record(), Some(Record::Noise(_)))
            };
            let oldest = queue.items().rev().take(64).filter(|(_, item)| is_unsigned(item)).last();
            if let Some(item) =
                oldest.map(|(ticket, _)| ticket).and_then(|ticket| queue.item_mut(ticket))
            {
                item.seen_by[Access::Write] = Some(seen.by.party);
            }
        }
        if fresh > 0 {
            self.account.captured(seen.wire.saturating_sub((length - fresh) as u64));
            bytes.drain(..length - fresh);
            queue.push_item(self.item(seen, Noise::default().with_bytes(bytes)));
        }
    }

    pub fn loss(&mut self, seen: &Seen, why: Unseen, length: u64, queue: &mut Queue) {
        self.link.facts_mut().lossy = true;
        self.matcher.miss(seen.access, self.account.lost(seen.access, why, length));
        self.defer(seen, length, queue);
    }

    fn defer(&mut self, seen: &Seen, lost: u64, queue: &mut Queue) {
        if self.account.defer(seen.access, lost, self.link.is_http()) {
            queue.push_item(self.item(seen, Body::Loss));
        }
    }

    pub fn withdraw(&mut self, fragment: &Item, queue: &mut Queue) {
        let access =
            if fragment.seen_by[Access::Write].is_some() { Access::Write } else { Access::Read };
        if !self.link.is_http() {
            self.account.uncaptured(fragment.length() as u64);
            if self.account.defer(access, 0, false) {
                queue.push_item(Item::new(&self.link, fragment.time, Body::Loss));
            }
        }
    }

    /// The gap for what neither side has, if there is any.
    pub fn settle(&mut self) -> Option<Gap> {
        let shortfall = self.account.settle(self.link.is_http())?;
        Some(Gap {
            pid: self.link.party(shortfall.access).map(|party| party.pid),
            peer: self.link.address(shortfall.access.opposite()).map(|peer| peer.to_string()),
            ..loss_gap(shortfall.why, shortfall.bytes)
        })
    }
}

fn add_sighting(item: &mut Item, seen: &Seen) {
    item.seen_by[seen.access] = Some(seen.by.party);
    item.is_logged |= seen.is_logged();
    (item.time, item.latest) = (item.time.min(seen.by.time), item.latest.max(seen.by.time));
    // The first side may have missed the exchange's head.
    if item.exchange.as_ref().is_none_or(|exchange| exchange.borrow().request.is_none()) {
        item.exchange = seen.exchange.cloned().or(item.exchange.take());
    }
}
