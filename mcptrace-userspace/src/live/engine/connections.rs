//! The pipes and sockets that targets use, with the two ends of each joined.

use std::collections::VecDeque;
use std::net::SocketAddr;

use foldhash::HashMap;

use super::ciphertext::Cipher;
use super::exchanges::Exchanges;
use super::link::Link;
use super::order::Order;
use crate::evidence::Time;
use crate::live::event::{Call, Peer, READ, Stream, WRITE};
use crate::protocol::wire::Wire;

/// One end of a connection. A pipe is written at side 0 and read at side 1.
///
/// It also names the link that this end writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub connection: u64,
    pub side: usize,
}

impl Place {
    pub fn opposite(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }

    /// The link that this end reads or writes.
    pub fn link(self, way: usize) -> Self {
        if way == WRITE { self } else { self.opposite() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Pipe,
    SocketPair,
    Socket,
}

pub struct Connection {
    pub class: Class,
    pub ends: [End; 2],
    /// By the side that writes.
    pub links: [Link; 2],
    pub exchanges: Exchanges,
    pub tls: bool,
    pub http: bool,
    pub muted: bool,
    pub ever_muted: bool,
    tuple: Option<Tuple>,
}

#[derive(Default)]
pub struct End {
    pub stream: Option<Stream>,
    pub address: Option<SocketAddr>,
    /// The traced processes that have used it and not closed it.
    pub users: Vec<u32>,
    /// Whether more than one process has used it.
    pub shared: bool,
    pub view: Option<Box<View>>,
    pub cipher: Option<Box<Cipher>>,
}

/// What one end has seen. The arrays are by [`READ`] and [`WRITE`].
pub struct View {
    pub wire: Wire,
    pub orders: [Order; 2],
    pub last: [Call; 2],
    /// The wire's share of the bytes held, as last counted.
    pub held: usize,
}

impl Connection {
    /// Whether it can be half of a stdio session.
    pub fn is_stdio(&self) -> bool {
        self.class != Class::Socket && !self.http
    }

    /// Adds the change to what the kernel must be told.
    pub fn set_muted(&mut self, muted: bool, changes: &mut Vec<(u64, bool)>) {
        self.muted = muted;
        if !muted {
            self.links.iter_mut().for_each(Link::reopen);
        }
        for end in &self.ends {
            if let Some(Stream::Pipe(id) | Stream::Socket(id)) = end.stream {
                changes.push((id, muted));
            }
        }
    }

    /// Whether a use of this end now would be of a pipe that all had let go of.
    pub fn would_reopen(&self, side: usize) -> bool {
        self.class == Class::Pipe && self.ends[side].view.is_some() && !self.is_open()
    }

    pub fn is_open(&self) -> bool {
        self.ends.iter().any(|end| !end.users.is_empty())
    }
}

/// The two addresses in order, and for loopback the network namespace, where the same pair can recur.
type Tuple = (SocketAddr, SocketAddr, u64);

#[derive(Default)]
pub struct Connections {
    all: HashMap<u64, Box<Connection>>,
    by_stream: HashMap<Stream, Place>,
    by_tuple: HashMap<Tuple, u64>,
    /// Closed connections are kept a while, for an end that has not yet read what was written to it.
    pub lingering: VecDeque<(Time, u64)>,
    last: u64,
}

impl Connections {
    pub fn get(&self, id: u64) -> Option<&Connection> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut Connection> {
        self.all.get_mut(&id).map(Box::as_mut)
    }

    pub fn link(&self, link: Place) -> Option<&Link> {
        Some(&self.get(link.connection)?.links[link.side])
    }

    pub fn link_mut(&mut self, link: Place) -> Option<&mut Link> {
        Some(&mut self.get_mut(link.connection)?.links[link.side])
    }

    pub fn end_mut(&mut self, place: Place) -> Option<&mut End> {
        Some(&mut self.get_mut(place.connection)?.ends[place.side])
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Oldest first.
    pub fn ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.all.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// The end that a call on a stream is at.
    pub fn find(&self, stream: Stream, way: usize) -> Option<Place> {
        let place = *self.by_stream.get(&stream)?;
        Some(if matches!(stream, Stream::Pipe(_)) && way == READ {
            place.opposite()
        } else {
            place
        })
    }

    /// As [`Self::find`], but a stream that is not known becomes a connection with no known peer.
    pub fn place(&mut self, stream: Stream, way: usize) -> Place {
        self.find(stream, way).unwrap_or_else(|| {
            let pipe = matches!(stream, Stream::Pipe(_));
            let place = self.create(if pipe { Class::Pipe } else { Class::Socket });
            self.name(place, stream);
            if pipe && way == READ { place.opposite() } else { place }
        })
    }

    /// Registers a socket, as the other end of its peer's connection if that is known.
    pub fn socket(&mut self, socket: u64, peer: Peer) -> Place {
        let stream = Stream::Socket(socket);
        let known = self.by_stream.get(&stream).copied();
        let place = match peer {
            Peer::Unix { socket: peer, pair } => {
                let peer = peer.map(Stream::Socket);
                let joined = known.or_else(|| Some(self.by_stream.get(&peer?)?.opposite()));
                let place = joined.unwrap_or_else(|| {
                    self.create(if pair { Class::SocketPair } else { Class::Socket })
                });
                if let Some(peer) = peer.filter(|peer| !self.by_stream.contains_key(peer)) {
                    self.name(place.opposite(), peer);
                }
                place
            }
            Peer::Tcp { local, remote, network } => {
                known.unwrap_or_else(|| self.tcp(local, remote, network))
            }
        };
        self.name(place, stream);
        place
    }

    fn tcp(&mut self, local: SocketAddr, remote: SocketAddr, network: u64) -> Place {
        let tuple = (
            local.min(remote),
            local.max(remote),
            if local.ip() == remote.ip() || local.ip().is_loopback() { network } else { 0 },
        );
        let side = usize::from(local > remote);
        // A side that is taken belongs to an earlier connection between the same ports.
        let free = |id: &&u64| {
            self.get(**id).is_some_and(|connection| connection.ends[side].stream.is_none())
        };
        if let Some(&connection) = self.by_tuple.get(&tuple).filter(free) {
            return Place { connection, side };
        }
        let id = self.create(Class::Socket).connection;
        self.by_tuple.insert(tuple, id);
        if let Some(connection) = self.get_mut(id) {
            connection.tuple = Some(tuple);
            (connection.ends[0].address, connection.ends[1].address) =
                (Some(tuple.0), Some(tuple.1));
        }
        Place { connection: id, side }
    }

    fn create(&mut self, class: Class) -> Place {
        self.last += 1;
        let (ends, links, exchanges) = Default::default();
        let connection = Connection {
            class,
            ends,
            links,
            exchanges,
            tls: false,
            http: false,
            muted: false,
            ever_muted: false,
            tuple: None,
        };
        self.all.insert(self.last, Box::new(connection));
        Place { connection: self.last, side: 0 }
    }

    fn name(&mut self, place: Place, stream: Stream) {
        self.by_stream.insert(stream, place);
        if let Some(end) = self.end_mut(place) {
            end.stream = Some(stream);
        }
    }

    /// Sends a TLS connection's plaintext to a socket's end.
    pub fn bind(&mut self, plaintext: Stream, place: Place) {
        self.by_stream.insert(plaintext, place);
    }

    pub fn unbind(&mut self, plaintext: Stream) {
        self.by_stream.remove(&plaintext);
    }

    pub fn remove(&mut self, id: u64) -> Option<Box<Connection>> {
        let connection = self.all.remove(&id)?;
        let names = connection
            .ends
            .iter()
            .flat_map(|end| [end.stream, end.cipher.as_ref().and_then(|c| c.plaintext)]);
        for stream in names.flatten() {
            if self.by_stream.get(&stream).is_some_and(|place| place.connection == id) {
                self.by_stream.remove(&stream);
            }
        }
        if let Some(tuple) = connection.tuple.filter(|tuple| self.by_tuple.get(tuple) == Some(&id))
        {
            self.by_tuple.remove(&tuple);
        }
        Some(connection)
    }

    /// The first link of a chain of relays.
    pub fn source(&self, link: Place) -> Place {
        self.follow(link, |link| link.upstream)
    }

    /// The process that writes into a chain of relays, and the one that reads from its far end.
    pub fn route(&self, link: Place) -> [Option<u32>; 2] {
        let pid = |link, way: usize| self.link(link)?.pids[way];
        [pid(self.source(link), WRITE), pid(self.follow(link, |link| link.downstream), READ)]
    }

    fn follow(&self, link: Place, next: fn(&Link) -> Option<Place>) -> Place {
        const MAX_HOPS: usize = 16;
        let step = |link: &Place| {
            next(self.link(*link)?).filter(|next| self.all.contains_key(&next.connection))
        };
        std::iter::successors(Some(link), step).take(MAX_HOPS).last().unwrap_or(link)
    }
}
