//! A link is one direction of one pipe, socket or TLS connection. This is what is known of it.
//!
//! The `links` stage writes these facts, and the later stages read them through the items that wait in the queue. So
//! an item is judged by all that has been learnt of its link meanwhile, and by nothing of a pipe's next users.

use std::cell::{Ref, RefCell, RefMut};
use std::net::SocketAddr;
use std::rc::Rc;

use super::connections::{Class, Connection};
use super::ids::{ConnectionId, EndId, Party, Side};
use crate::live::event::Stream;
use crate::protocol::{Access, Pair, Two};

#[derive(Clone)]
pub struct Link {
    connection: Rc<RefCell<ConnectionFacts>>,
    /// The end that writes it, which also names it.
    pub id: EndId,
}

pub struct ConnectionFacts {
    pub class: Class,
    pub tls: bool,
    pub http: bool,
    pub addresses: Pair<Side, Option<SocketAddr>>,
    /// The kernel's number of the pipe or of a socket. It numbers them in the order in which they are made.
    pub inode: u64,
    links: Pair<Side, LinkFacts>,
}

#[derive(Default)]
pub struct LinkFacts {
    /// Its reader and its writer: the processes that first used it for a message, or their heirs, or until then
    /// those that `/proc` shows holding it.
    pub parties: Pair<Access, Option<Party>>,
    /// Whether the probes have seen it read, and written.
    pub traced: Pair<Access, bool>,
    /// Whether a traced process holds that end, and has not used it yet.
    pub awaited: Pair<Access, bool>,
    /// The messages that each side has seen.
    pub messages: Pair<Access, u64>,
    /// Whether it is its reader's standard input.
    pub is_input: bool,
    pub output: Output,
    /// Whether either side has missed any of its bytes.
    pub lossy: bool,
}

/// Which of its writer's standard streams a link is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Output {
    #[default]
    Neither,
    Standard,
    /// Where servers log, sometimes whole messages. It is never a session's.
    Error,
}

impl Link {
    /// The two links of a connection, by the side that writes.
    pub fn pair(connection: &Connection) -> Pair<Side, Self> {
        let inode = match Side::BOTH.into_iter().find_map(|side| connection.stream(side)) {
            Some(Stream::Pipe(inode) | Stream::Socket(inode)) => inode,
            _ => 0,
        };
        let facts = Rc::new(RefCell::new(ConnectionFacts {
            class: connection.class,
            tls: false,
            http: false,
            addresses: Pair::from_fn(|side| connection.address(side)),
            inode,
            links: Pair::default(),
        }));
        Pair::from_fn(|side| Self {
            connection: facts.clone(),
            id: EndId { connection: connection.id, side },
        })
    }

    pub fn reverse(&self) -> Self {
        Self { connection: self.connection.clone(), id: self.id.opposite() }
    }

    /// False for the same pipe in the hands of other processes.
    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id && Rc::ptr_eq(&self.connection, &other.connection)
    }

    pub fn connection_id(&self) -> ConnectionId {
        self.id.connection
    }

    pub fn connection(&self) -> Ref<'_, ConnectionFacts> {
        self.connection.borrow()
    }

    pub fn connection_mut(&self) -> RefMut<'_, ConnectionFacts> {
        self.connection.borrow_mut()
    }

    pub fn facts(&self) -> Ref<'_, LinkFacts> {
        Ref::map(self.connection.borrow(), |connection| &connection.links[self.id.side])
    }

    pub fn facts_mut(&self) -> RefMut<'_, LinkFacts> {
        RefMut::map(self.connection.borrow_mut(), |connection| &mut connection.links[self.id.side])
    }

    pub fn party(&self, access: Access) -> Option<Party> {
        self.facts().parties[access]
    }

    /// The address of its reader or its writer.
    pub fn address(&self, access: Access) -> Option<SocketAddr> {
        self.connection().addresses[self.id.writing_side(access)]
    }

    /// Whether it can be half of a stdio session.
    pub fn is_stdio(&self) -> bool {
        let connection = self.connection();
        connection.class != Class::Socket && !connection.http
    }

    pub fn is_http(&self) -> bool {
        self.connection().http
    }

    /// Whether the probes see both its writer and its reader, or soon will.
    pub fn is_two_sided(&self) -> bool {
        let facts = self.facts();
        Access::BOTH.into_iter().all(|access| facts.traced[access] || facts.awaited[access])
    }

    pub fn has_messages(&self) -> bool {
        self.facts().messages.values().any(|count| *count > 0)
    }
}
