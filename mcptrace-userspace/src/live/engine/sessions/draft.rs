//! A record on its way into a session.

use crate::evidence::{Message, Record, Time};
use crate::live::engine::ids::Party;
use crate::live::engine::item::Item;
use crate::live::engine::link::Link;
use crate::protocol::{Access, Fault, Pair, mcp, two};

two! {
    /// One of a session's two directions. On the line transports, which of them leads to the server may be learnt late.
    Lane {
        /// The direction that was seen first. Over HTTP, that of the requests.
        Opening,
        Answering,
    }
}

pub struct Draft {
    pub time: Time,
    pub lane: Lane,
    /// Who read it, at the far end of any relays, and who wrote it.
    pub parties: Pair<Access, Option<Party>>,
    /// Whether bytes of its link were lost, so that a gap explains a fragment already.
    pub lossy: bool,
    pub record: Box<Record>,
}

impl Draft {
    /// `reached` is the link that relays have carried the item to.
    pub fn new(item: &Item, reached: &Link, lane: Lane, record: impl Into<Box<Record>>) -> Self {
        let parties = Pair::from_fn(|access| match access {
            Access::Read => item.seen_by[access].or_else(|| reached.party(access)),
            Access::Write => item.party(access),
        });
        Self {
            time: item.time,
            lane,
            parties,
            lossy: item.link.facts().lossy,
            record: record.into(),
        }
    }

    /// Another record, at the same time and in the same direction.
    pub fn beside(&self, record: impl Into<Record>) -> Self {
        Self { record: Box::new(record.into()), ..*self }
    }

    pub fn message(&self) -> Option<&Message> {
        if let Record::Message(message) = &*self.record { Some(message) } else { None }
    }

    /// Whether it is a message, and not one that a line of a log only quotes.
    pub fn is_clean_message(&self) -> bool {
        self.message().is_some_and(|message| !message.faults.contains(&Fault::NoiseBefore))
    }

    /// Whether it shows that its session is MCP.
    pub fn proves(&self) -> bool {
        let (method, bytes) = match &*self.record {
            Record::Message(message) if self.is_clean_message() => {
                (&message.method, message.bytes())
            }
            Record::Noise(noise) => (&noise.method, noise.bytes()),
            record => return matches!(record, Record::Endpoint(_)),
        };
        method.as_ref().is_some_and(|method| mcp::proves_mcp(method, bytes))
    }

    /// The captured bytes that it holds.
    pub fn length(&self) -> usize {
        self.record.captured_bytes().len()
    }
}
