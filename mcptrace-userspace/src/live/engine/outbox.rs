//! Records wait here a moment, in order, while later sightings add their receiver and their relays.

use std::collections::VecDeque;

use super::connections::Place;
use super::exchanges::Shared;
use crate::evidence::{Message, Process, Record, Time};

/// An entry's number, which outlives the entry.
pub type Ticket = u64;

pub enum Entry {
    /// Something seen on a link. Whether it is written depends on its session.
    Item(Item),
    Process(Box<Process>),
    /// The name that a process has given itself.
    Renamed(u32, String),
    /// A record that belongs to no session.
    Record(Box<Record>),
    /// A connection has ended, and nothing before this refers to it any more.
    Retire(u64),
}

pub struct Item {
    pub time: Time,
    pub link: Place,
    /// The link that relays have carried it to so far.
    pub reached: Place,
    /// The traced processes that read and wrote it.
    pub pids: [Option<u32>; 2],
    /// Whether it is its link's first message, so that little is known of the link.
    pub opens: bool,
    pub exchange: Option<Shared>,
    pub body: Body,
}

pub enum Body {
    /// A message, noise, a fragment or a gap.
    Record(Box<Record>),
    /// The link's writer or reader (`WRITE`, `READ`) let go of it. `certain`: the other end saw that happen.
    Close { by: usize, certain: bool, unread: Option<u64> },
    /// The exchange's response began.
    Response,
    /// The exchange's event stream named the URL for messages, which has this hash.
    Endpoint([u8; 32]),
    /// The link's writer ended the exchange.
    End,
}

impl Item {
    pub fn new(link: Place, time: Time, body: impl Into<Body>) -> Self {
        Self {
            time,
            link,
            reached: link,
            pids: [None; 2],
            opens: false,
            exchange: None,
            body: body.into(),
        }
    }

    pub fn record(&self) -> Option<&Record> {
        if let Body::Record(record) = &self.body { Some(record) } else { None }
    }

    pub fn record_mut(&mut self) -> Option<&mut Record> {
        if let Body::Record(record) = &mut self.body { Some(record) } else { None }
    }

    pub fn message(&self) -> Option<&Message> {
        if let Some(Record::Message(message)) = self.record() { Some(message) } else { None }
    }

    /// The captured bytes that it holds.
    pub fn length(&self) -> usize {
        match self.record() {
            Some(Record::Message(message)) => message.bytes().len(),
            Some(Record::Noise(noise)) => noise.bytes().len(),
            Some(Record::Fragment(fragment)) => fragment.bytes().len(),
            _ => 0,
        }
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + size_of::<Record>() + self.length()
    }
}

impl<R: Into<Record>> From<R> for Body {
    fn from(record: R) -> Self {
        Self::Record(Box::new(record.into()))
    }
}

#[derive(Default)]
pub struct Outbox {
    entries: VecDeque<Option<Entry>>,
    /// The ticket of the first entry.
    first: Ticket,
    pub weight: usize,
}

impl Outbox {
    pub fn push(&mut self, entry: Entry) -> Ticket {
        if let Entry::Item(item) = &entry {
            self.weight += item.weight();
        }
        self.entries.push_back(Some(entry));
        self.first + self.entries.len() as u64 - 1
    }

    pub fn record(&mut self, record: impl Into<Record>) {
        self.push(Entry::Record(Box::new(record.into())));
    }

    pub fn item_mut(&mut self, ticket: Ticket) -> Option<&mut Item> {
        match self.entries.get_mut(ticket.checked_sub(self.first)? as usize)? {
            Some(Entry::Item(item)) => Some(item),
            _ => None,
        }
    }

    /// Drops the places at the front whose entries have been taken.
    pub fn tidy(&mut self) {
        while self.entries.pop_front_if(|entry| entry.is_none()).is_some() {
            self.first += 1;
        }
    }

    pub fn front(&self) -> Option<(Ticket, &Entry)> {
        Some((self.first, self.entries.front()?.as_ref()?))
    }

    /// The items that wait, oldest first.
    pub fn items(&self) -> impl DoubleEndedIterator<Item = (Ticket, &Item)> {
        self.entries.iter().enumerate().filter_map(|(at, entry)| match entry {
            Some(Entry::Item(item)) => Some((self.first + at as u64, item)),
            _ => None,
        })
    }

    pub fn take(&mut self, ticket: Ticket) -> Option<Entry> {
        let entry = self.entries.get_mut(ticket.checked_sub(self.first)? as usize)?.take()?;
        if let Entry::Item(item) = &entry {
            self.weight -= item.weight();
        }
        Some(entry)
    }
}
