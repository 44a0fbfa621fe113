//! What passes from the `links` stage, through the queue, to the sessions.

use std::cell::RefCell;
use std::rc::Rc;

use super::ids::{Party, SessionKey, Side, Ticket};
use super::link::Link;
use crate::evidence::{Gap, Message, Record, Time};
use crate::protocol::http::Head;
use crate::protocol::{Access, Id, Pair};

/// One thing on one link, however many ends saw it.
pub struct Item {
    /// Of its earliest and its latest sighting.
    pub time: Time,
    pub latest: Time,
    pub link: Link,
    /// The traced processes that read and wrote it.
    pub seen_by: Pair<Access, Option<Party>>,
    /// Whether it is its link's first message, or came before that, so that little is known of the link.
    pub opens: bool,
    /// Whether it was written to a standard error.
    pub is_logged: bool,
    pub origin: Origin,
    /// The item that its reader made of it by passing it on.
    pub passed_on: Option<Ticket>,
    pub exchange: Option<SharedExchange>,
    pub body: Body,
}

/// Where a message's writer got it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    Unexamined,
    Own,
    /// Its writer read these very bytes on another link.
    Copy,
    /// A copy that came after the record of its original had been written, so that one stands for both.
    LateCopy,
    /// A filter, such as `sed`, made it of a message that it read.
    Rewritten,
}

pub enum Body {
    /// A message, noise, a fragment or a gap.
    Record(Box<Record>),
    /// One side missed some bytes. It becomes a gap unless the other side turns out to have them.
    Loss,
    /// The link's reader or writer has gone. `certain`: the other end saw that happen. If one of the `heirs`, which
    /// hold the same end, lives on, it becomes a handover.
    Close { by: Access, certain: bool, unread: Option<u64>, heirs: Vec<Party> },
    /// A relative has taken the place of the link's reader or writer.
    Handover { from: Party, to: Party },
    /// The exchange's response began.
    Response,
    /// The exchange's event stream named this URL for messages.
    Endpoint(Box<str>),
    /// The link's writer ended the exchange.
    End,
    /// Its record has gone on its way.
    Taken,
}

impl<R: Into<Record>> From<R> for Body {
    fn from(record: R) -> Self {
        Self::Record(Box::new(record.into()))
    }
}

impl Item {
    pub fn new(link: &Link, time: Time, body: impl Into<Body>) -> Self {
        Self {
            time,
            latest: time,
            link: link.clone(),
            seen_by: Pair::default(),
            opens: false,
            is_logged: false,
            origin: Origin::default(),
            passed_on: None,
            exchange: None,
            body: body.into(),
        }
    }

    /// Its reader or writer: the process that was seen, or else the link's.
    pub fn party(&self, access: Access) -> Option<Party> {
        self.seen_by[access].or_else(|| self.link.party(access))
    }

    pub fn record(&self) -> Option<&Record> {
        if let Body::Record(record) = &self.body { Some(record) } else { None }
    }

    pub fn record_mut(&mut self) -> Option<&mut Record> {
        if let Body::Record(record) = &mut self.body { Some(record) } else { None }
    }

    pub fn take_record(&mut self) -> Option<Box<Record>> {
        match std::mem::replace(&mut self.body, Body::Taken) {
            Body::Record(record) => Some(record),
            other => {
                self.body = other;
                None
            }
        }
    }

    pub fn message(&self) -> Option<&Message> {
        if let Some(Record::Message(message)) = self.record() { Some(message) } else { None }
    }

    /// Whether it is a piece of a message that only one side has seen.
    pub fn is_lone_fragment(&self) -> bool {
        matches!(self.record(), Some(Record::Fragment(_)))
            && self.seen_by.values().any(Option::is_none)
    }

    /// Whether it says that something broke off, which a loss that is not known yet may explain.
    pub fn is_abrupt(&self) -> bool {
        match self.body {
            Body::Close { .. } => self.link.has_messages(),
            Body::End => self.seen_by.values().all(Option::is_none),
            _ => self.is_lone_fragment(),
        }
    }

    /// The captured bytes that it holds.
    pub fn length(&self) -> usize {
        self.record().map_or(0, |record| record.captured_bytes().len())
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + size_of::<Record>() + self.length()
    }
}

/// An HTTP exchange. Where both ends are traced, they share one.
#[derive(Default)]
pub struct Exchange {
    pub request: Option<Box<Head>>,
    pub response: Option<Box<Head>>,
    /// The side of the connection that sent the request.
    pub client: Option<Side>,
    /// The JSON-RPC requests in the HTTP request.
    pub ids: Vec<Id>,
    /// The URL that its event stream named for messages.
    pub endpoint: Option<Box<str>>,
    pub resumable: bool,
    pub ended: bool,
    /// Whether a gap says that some of it cannot be decoded.
    pub missed: bool,
    /// What the sessions stage has made of it.
    pub filing: Filing,
}

#[derive(Default)]
pub struct Filing {
    pub session: Option<SessionKey>,
    /// Its number in the evidence.
    pub number: Option<u64>,
    /// Whether its response has had its turn to be written.
    pub responded: bool,
    /// A gap from before it was known to belong to a session.
    pub unreported: Option<Box<Gap>>,
    /// The text of the response, while it may be a step of authorisation. It is never written.
    pub text: Vec<u8>,
}

impl Exchange {
    pub fn status(&self) -> Option<u16> {
        self.response.as_ref()?.status
    }

    pub fn method(&self) -> Option<&str> {
        self.request.as_ref()?.method.as_deref()
    }
}

pub type SharedExchange = Rc<RefCell<Exchange>>;
