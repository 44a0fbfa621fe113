//! The first stage: the pipes and sockets that targets use, with the two ends of each joined.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;

use super::ids::{ConnectionId, EndId, Side};
use crate::evidence::Time;
use crate::live::event::{Call, Peer, Stream};
use crate::protocol::{Access, Pair};

/// A closed connection is kept this long, for an end that has not yet read what was written to it.
const LINGER: Duration = Duration::from_secs(10);
const MAX_LINGERING: usize = 4096;
/// As many as the kernel's table has streams. Past it, closes must have been lost.
const MAX_CONNECTIONS: usize = 65536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Pipe,
    SocketPair,
    Socket,
}

pub struct Connection {
    pub id: ConnectionId,
    pub class: Class,
    ends: Pair<Side, End>,
    tuple: Option<Tuple>,
    /// When its last user went.
    idle_since: Option<Time>,
}

#[derive(Default)]
struct End {
    stream: Option<Stream>,
    address: Option<SocketAddr>,
    /// The traced processes that have used it and not closed it.
    users: Vec<u32>,
}

impl Connection {
    /// The kernel's object at one side. A pipe is one object for both.
    pub fn stream(&self, side: Side) -> Option<Stream> {
        self.ends[if self.class == Class::Pipe { Side::First } else { side }].stream
    }

    pub fn address(&self, side: Side) -> Option<SocketAddr> {
        self.ends[side].address
    }

    pub fn users(&self, side: Side) -> &[u32] {
        &self.ends[side].users
    }

    pub fn is_open(&self) -> bool {
        self.ends.values().any(|end| !end.users.is_empty())
    }

    /// What can be done at one side.
    pub fn accesses(&self, side: Side) -> &'static [Access] {
        match (self.class, side) {
            (Class::Pipe, Side::First) => &[Access::Write],
            (Class::Pipe, Side::Second) => &[Access::Read],
            _ => &[Access::Write, Access::Read],
        }
    }
}

/// The two addresses in order, and for loopback the network namespace, where the same pair can recur.
type Tuple = (SocketAddr, SocketAddr, u64);

#[derive(Default)]
pub struct Connections {
    all: HashMap<ConnectionId, Connection>,
    by_stream: HashMap<Stream, EndId>,
    by_tuple: HashMap<Tuple, ConnectionId>,
    lingering: VecDeque<(Time, ConnectionId)>,
    last: u64,
}

impl Connections {
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.all.get(&id)
    }

    /// Oldest first.
    pub fn ids(&self) -> Vec<ConnectionId> {
        let mut ids: Vec<_> = self.all.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// The end that a call on a stream is at.
    pub fn find(&self, stream: Stream, access: Access) -> Option<EndId> {
        let end = *self.by_stream.get(&stream)?;
        Some(if matches!((stream, access), (Stream::Pipe(_), Access::Read)) {
            end.opposite()
        } else {
            end
        })
    }

    /// As [`Self::find`], but a stream that is not known becomes a connection with no known peer.
    pub fn find_or_add(&mut self, stream: Stream, Call { access, fd, .. }: Call) -> EndId {
        self.find(stream, access).unwrap_or_else(|| {
            let pipe = matches!(stream, Stream::Pipe(_));
            let end = self.create(match stream {
                Stream::Pipe(_) => Class::Pipe,
                // It was announced once, and has been forgotten while nothing used it.
                Stream::Socket(_) if (0..=1).contains(&fd) => Class::SocketPair,
                _ => Class::Socket,
            });
            self.name(end, stream);
            if pipe && access == Access::Read { end.opposite() } else { end }
        })
    }

    /// Registers a socket, as the other end of its peer's connection if that is known.
    pub fn socket(&mut self, socket: u64, peer: Peer) -> EndId {
        let stream = Stream::Socket(socket);
        let known = self.by_stream.get(&stream).copied();
        let end = match peer {
            Peer::Unix { socket: peer, pair } => {
                let peer = peer.map(Stream::Socket);
                let joined = known.or_else(|| Some(self.by_stream.get(&peer?)?.opposite()));
                let end = joined.unwrap_or_else(|| {
                    self.create(if pair { Class::SocketPair } else { Class::Socket })
                });
                if let Some(peer) = peer.filter(|peer| !self.by_stream.contains_key(peer)) {
                    self.name(end.opposite(), peer);
                }
                end
            }
            Peer::Tcp { local, remote, network } => {
                known.unwrap_or_else(|| self.tcp(local, remote, network))
            }
        };
        self.name(end, stream);
        end
    }

    fn tcp(&mut self, local: SocketAddr, remote: SocketAddr, network: u64) -> EndId {
        let tuple = (
            local.min(remote),
            local.max(remote),
            if local.ip() == remote.ip() || local.ip().is_loopback() { network } else { 0 },
        );
        let side = if local > remote { Side::Second } else { Side::First };
        // A side that is taken belongs to an earlier connection between the same ports.
        let is_free =
            |id: &&ConnectionId| self.get(**id).is_some_and(|c| c.ends[side].stream.is_none());
        if let Some(&connection) = self.by_tuple.get(&tuple).filter(is_free) {
            return EndId { connection, side };
        }
        let id = self.create(Class::Socket).connection;
        self.by_tuple.insert(tuple, id);
        if let Some(connection) = self.all.get_mut(&id) {
            connection.tuple = Some(tuple);
            connection.ends[Side::First].address = Some(tuple.0);
            connection.ends[Side::Second].address = Some(tuple.1);
        }
        EndId { connection: id, side }
    }

    fn create(&mut self, class: Class) -> EndId {
        self.last += 1;
        let id = ConnectionId(self.last);
        let connection =
            Connection { id, class, ends: Pair::default(), tuple: None, idle_since: None };
        self.all.insert(id, connection);
        EndId { connection: id, side: Side::First }
    }

    fn name(&mut self, end: EndId, stream: Stream) {
        self.by_stream.insert(stream, end);
        if let Some(connection) = self.all.get_mut(&end.connection) {
            connection.ends[end.side].stream = Some(stream);
        }
    }

    /// Lets the same name stand for another stream from now on, as the address of a freed TLS connection may.
    pub fn forget_name(&mut self, stream: Stream) {
        self.by_stream.remove(&stream);
    }

    /// `None` if the process was a user already; else whether the connection had none at all.
    pub fn add_user(&mut self, end: EndId, pid: u32) -> Option<bool> {
        let connection = self.all.get_mut(&end.connection)?;
        if connection.ends[end.side].users.contains(&pid) {
            return None;
        }
        connection.ends[end.side].users.push(pid);
        Some(connection.idle_since.take().is_some())
    }

    /// False if the process was no user.
    pub fn remove_user(&mut self, end: EndId, pid: u32, now: Time) -> bool {
        let Some(connection) = self.all.get_mut(&end.connection) else { return false };
        let users = &mut connection.ends[end.side].users;
        let Some(at) = users.iter().position(|user| *user == pid) else { return false };
        users.remove(at);
        if !connection.is_open() {
            connection.idle_since = Some(now);
            self.lingering.push_back((now, end.connection));
        }
        true
    }

    /// The connections that should be forgotten now. Of those still open, only ones that `is_expendable` accepts.
    pub fn expired(
        &mut self,
        now: Time,
        is_expendable: impl Fn(ConnectionId) -> bool,
    ) -> Vec<ConnectionId> {
        let mut expired = Vec::new();
        while let Some(&(since, id)) = self.lingering.front()
            && (now.since(since) >= LINGER || self.lingering.len() > MAX_LINGERING)
        {
            self.lingering.pop_front();
            expired.extend(self.get(id).filter(|c| c.idle_since == Some(since)).map(|c| c.id));
        }
        if self.all.len() > MAX_CONNECTIONS {
            let ids = self.ids().into_iter().filter(|id| is_expendable(*id));
            expired.extend(ids.take(MAX_CONNECTIONS / 8));
        }
        expired
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        let connection = self.all.remove(&id)?;
        for stream in connection.ends.values().filter_map(|end| end.stream) {
            if self.by_stream.get(&stream).is_some_and(|end| end.connection == id) {
                self.by_stream.remove(&stream);
            }
        }
        if let Some(tuple) = connection.tuple.filter(|tuple| self.by_tuple.get(tuple) == Some(&id))
        {
            self.by_tuple.remove(&tuple);
        }
        Some(connection)
    }
}
