//! The second stage: puts TLS plaintext in the place of its socket's ciphertext, and says so where there is none.

mod binding;
mod handshake;
mod records;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;

use self::binding::{Binding, Transfer};
use self::handshake::Handshake;
use self::records::{APPLICATION_DATA, CHANGE_CIPHER_SPEC, HANDSHAKE, HEADER, records};
use super::connections::Connections;
use super::ids::{ConnectionId, EndId};
use super::running::Running;
use crate::evidence::{Gap, GapReason, Record, Time, TlsFailure};
use crate::live::event::{Call, Chunk, Content, Stream};
use crate::protocol::{Access, Pair};

/// A record longer than this is neither an alert nor the end of a handshake.
const BULK: u16 = 100;
/// How long plaintext waits for its socket, and ciphertext for its plaintext.
const PATIENCE: Duration = Duration::from_secs(2);
/// More handshakes than a proxy has read and not yet passed on.
const MAX_HELLOS: usize = 256;

/// What this stage gives the others, apart from the plaintext of a connection that has its socket.
pub enum Outcome {
    /// An end carries TLS from here on.
    Began(EndId),
    /// Plaintext that has waited for this end.
    Plaintext(EndId, Chunk<'static>),
    /// The ciphertext of this socket is of no more use.
    Mute(Stream),
    /// A connection whose socket was never found has been freed by this process.
    Freed(EndId, u32),
    Record(Box<Record>),
}

#[derive(Default)]
pub struct Tls {
    ciphers: HashMap<EndId, Cipher>,
    /// The end that each TLS connection has been tied to.
    bound: HashMap<Stream, EndId>,
    binding: Binding,
    /// By process, when its probes were all in place.
    ready: HashMap<u32, Time>,
    /// The ends that have carried application data with no plaintext.
    suspects: BTreeSet<EndId>,
    /// The random numbers of the latest handshakes that traced processes have read, with those processes.
    hellos: VecDeque<(u32, [u8; 32])>,
    outcomes: Vec<Outcome>,
}

/// An end that carries TLS.
#[derive(Default)]
struct Cipher {
    plaintext: Option<Stream>,
    hung_up: bool,
    pid: u32,
    /// The calls that carried application data, and when the first did.
    bulk: Pair<Access, u32>,
    first_use: Option<Time>,
    /// When it last became a suspect.
    suspected: Time,
    /// Whether the capture saw it open. If not, its first call may have been blocked since before the probes.
    saw_handshake: bool,
    handshake: Option<Box<Handshake>>,
    /// Whether its process only passes the ciphertext on from another connection, which is judged in its place.
    is_tunnel: bool,
    reported: bool,
}

/// What is known of an end's earlier bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum History {
    Unknown,
    /// It has spoken HTTP or lines that were not MCP. After a proxy's `CONNECT`, a handshake can still follow.
    Plain,
    Mcp,
}

impl Tls {
    pub fn take_outcomes(&mut self) -> Vec<Outcome> {
        std::mem::take(&mut self.outcomes)
    }

    pub fn descriptor(&mut self, call: &Call, end: EndId) {
        self.binding.descriptor(call, end);
    }

    pub fn probes(&mut self, pid: u32, ready: Time) {
        self.ready.insert(pid, ready);
    }

    pub fn forget_process(&mut self, pid: u32) {
        self.binding.forget_process(pid);
        self.ready.remove(&pid);
    }

    pub fn is_encrypted(&self, end: EndId) -> bool {
        self.ciphers.contains_key(&end)
    }

    /// The end that a TLS connection has been tied to.
    pub fn end_of(&self, plaintext: Stream) -> Option<EndId> {
        self.bound.get(&plaintext).copied()
    }

    /// The TLS connection that an end has been tied to, while that lasts.
    pub fn plaintext_of(&self, end: EndId) -> Option<Stream> {
        self.ciphers.get(&end)?.plaintext.filter(|stream| self.end_of(*stream) == Some(end))
    }

    /// Takes a socket's chunk if it is ciphertext.
    pub fn ciphertext(
        &mut self,
        end: EndId,
        chunk: &Chunk<'_>,
        connections: &Connections,
        history: impl FnOnce() -> History,
    ) -> bool {
        let (call, seen) = (chunk.call, chunk.bytes());
        let bytes = seen.filter(|_| chunk.first).unwrap_or_default();
        if !self.is_encrypted(end) {
            let Some((kind, _)) = records::header(bytes) else { return false };
            let is_hello = kind == HANDSHAKE && bytes.get(HEADER).is_none_or(|kind| *kind <= 2);
            let history = history();
            if history == History::Mcp || history == History::Plain && !is_hello {
                return false;
            }
            let handshake = Handshake::begin(call.access, bytes).map(Box::new);
            self.ciphers.insert(end, Cipher { handshake, ..Cipher::default() });
            self.outcomes.push(Outcome::Began(end));
        }
        let Some(cipher) = self.ciphers.get_mut(&end).filter(|cipher| cipher.plaintext.is_none())
        else {
            return true;
        };
        cipher.pid = call.pid;
        self.follow_handshake(end, chunk, connections);
        let Some(cipher) = self.ciphers.get_mut(&end).filter(|_| chunk.first) else { return true };
        cipher.saw_handshake |= records(bytes).any(|record| record.0 == HANDSHAKE);
        let records: Vec<_> = records(bytes)
            .filter(|record| record.0 == APPLICATION_DATA)
            .map(|record| record.1)
            .collect();
        // A handshake's own encrypted records follow others in the same call.
        if records.iter().any(|length| *length > BULK)
            && (bytes[0] == APPLICATION_DATA
                || call.access == Access::Write
                    && bytes[0] == CHANGE_CIPHER_SPEC
                    && records.len() > 1)
        {
            cipher.bulk[call.access] += 1;
            cipher.first_use.get_or_insert(call.time);
            if self.suspects.insert(end) {
                cipher.suspected = call.time;
            }
        }
        if let Some(stream) =
            self.binding.transfer(Transfer { call, end, records, length: chunk.length() })
        {
            self.bind(stream, end, call, connections);
        }
        true
    }

    fn follow_handshake(&mut self, end: EndId, chunk: &Chunk<'_>, connections: &Connections) {
        let Some(cipher) = self.ciphers.get_mut(&end) else { return };
        let Some(handshake) = &mut cipher.handshake else { return };
        let had_hello = handshake.random.is_some();
        match &chunk.content {
            Content::Bytes(bytes) | Content::Undelivered(bytes) if chunk.lost == 0 => {
                handshake.push(chunk.call.access, bytes)
            }
            _ => handshake.stop(),
        }
        if let Some(hello) =
            handshake.random.filter(|_| !had_hello).map(|random| (cipher.pid, random))
        {
            cipher.is_tunnel = handshake.is_client() && self.hellos.contains(&hello);
            self.hellos.drain(..(self.hellos.len() + 1).saturating_sub(MAX_HELLOS));
            self.hellos.push_back(hello);
        }
        self.report_handshake(end, false, chunk.call.time, connections);
    }

    fn report_handshake(&mut self, end: EndId, ended: bool, time: Time, connections: &Connections) {
        // Where both ends are traced, the client's record serves.
        let is_alone = !self.is_encrypted(end.opposite());
        let Some(Cipher { handshake: Some(handshake), hung_up, pid, is_tunnel, .. }) =
            self.ciphers.get_mut(&end)
        else {
            return;
        };
        if let Some(failure) = handshake
            .failure(ended, *hung_up)
            .filter(|_| !*is_tunnel && (is_alone || handshake.is_client()))
        {
            let failure =
                TlsFailure { time: Some(time), pid: *pid, peer: peer(end, connections), ..failure };
            self.outcomes.push(Outcome::Record(Box::new(failure.into())));
        }
    }

    /// Gives a chunk of plaintext back with its end, unless it must wait for its socket.
    pub fn plaintext<'a>(
        &mut self,
        mut chunk: Chunk<'a>,
        connections: &mut Connections,
        running: &Running,
    ) -> Option<(EndId, Chunk<'a>)> {
        let end = self.end_of(chunk.stream).or_else(|| {
            let is_free =
                |end| self.ciphers.get(&end).is_some_and(|cipher| cipher.plaintext.is_none());
            let end = self.binding.socket_of(&chunk, running, is_free)?;
            self.bind(chunk.stream, end, chunk.call, connections);
            Some(end)
        });
        // The bytes of a write were there before any of them reached the socket.
        if chunk.call.access == Access::Write {
            chunk.call.time = chunk.entered;
        }
        if let Some(end) = end {
            return Some((end, chunk));
        }
        let time = chunk.call.time;
        self.binding.wait(chunk.into_owned());
        self.bind_overdue(Time(i64::MIN), time, connections);
        None
    }

    /// `call` is that of the first plaintext, or of the write that carries it.
    fn bind(&mut self, stream: Stream, end: EndId, call: Call, connections: &Connections) {
        log::debug!("{stream:?} is the plaintext of {end:?}");
        self.bound.insert(stream, end);
        self.suspects.remove(&end);
        let socket =
            connections.get(end.connection).and_then(|connection| connection.stream(end.side));
        self.outcomes.extend(socket.filter(|socket| *socket != stream).map(Outcome::Mute));
        let cipher = self.ciphers.entry(end).or_default();
        (cipher.plaintext, cipher.pid, cipher.handshake) = (Some(stream), call.pid, None);
        // While probes are being attached, one direction may have them and the other not.
        let since = cipher.first_use.unwrap_or(call.time);
        let early = self.ready.get(&call.pid).is_some_and(|ready| since < *ready);
        let unread = !cipher.saw_handshake
            && cipher.bulk[Access::Read] > u32::from(call.access == Access::Read);
        if !cipher.reported && (early || unread) {
            self.report(end, call.time, connections);
        }
        self.outcomes.extend(
            self.binding.take(stream).into_iter().map(|chunk| Outcome::Plaintext(end, chunk)),
        );
    }

    /// Decodes plaintext whose socket was not found as a connection of its own, with no known peer.
    fn bind_alone(&mut self, stream: Stream, now: Time, connections: &mut Connections) {
        let Stream::Tls { pid, .. } = stream else { return };
        let end = connections.find_or_add(stream, Call::default());
        self.outcomes.push(Outcome::Began(end));
        self.bind(
            stream,
            end,
            Call { time: now, pid, access: Access::Write, ..Call::default() },
            connections,
        );
    }

    fn bind_overdue(&mut self, before: Time, now: Time, connections: &mut Connections) {
        while let Some(stream) = self.binding.overdue(before) {
            self.bind_alone(stream, now, connections);
        }
    }

    /// The process has freed a TLS connection, whose address it may use again.
    pub fn freed(&mut self, stream: Stream, call: &Call, connections: &mut Connections) {
        if self.binding.is_waiting(stream) {
            self.bind_alone(stream, call.time, connections);
        }
        if let Some(end) =
            self.bound.remove(&stream).filter(|_| connections.find(stream, Access::Write).is_some())
        {
            connections.forget_name(stream);
            self.outcomes.push(Outcome::Freed(end, call.pid));
        }
    }

    /// Notes that an end found its peer gone. False if it is not encrypted. Its plaintext may still follow.
    pub fn hung_up(&mut self, end: EndId) -> bool {
        self.ciphers.get_mut(&end).map(|cipher| cipher.hung_up = true).is_some()
    }

    pub fn has_hung_up(&self, end: EndId) -> bool {
        self.ciphers.get(&end).is_some_and(|cipher| cipher.hung_up)
    }

    /// Stops waiting for sockets and plaintext that have not come; with `all`, however new the wait is.
    pub fn tick(&mut self, now: Time, all: bool, connections: &mut Connections) {
        let before = if all { Time(i64::MAX) } else { Time(now.0 - PATIENCE.as_nanos() as i64) };
        self.bind_overdue(before, now, connections);
        let is_due =
            |end: &EndId| self.ciphers.get(end).is_none_or(|cipher| cipher.suspected <= before);
        let due: Vec<_> = self.suspects.iter().copied().filter(is_due).collect();
        due.into_iter().for_each(|end| self.judge(end, now, connections));
    }

    /// An end has been closed by all its users.
    pub fn closed(&mut self, end: EndId, now: Time, connections: &Connections) {
        self.report_handshake(end, true, now, connections);
        self.judge(end, now, connections);
    }

    /// Reports an end whose application data has had no plaintext.
    pub fn judge(&mut self, end: EndId, now: Time, connections: &Connections) {
        self.suspects.remove(&end);
        let Some(cipher) = self.ciphers.get(&end).filter(|cipher| !cipher.is_tunnel) else {
            return;
        };
        // The rest of a handshake and session tickets look like application data, so one direction shows little.
        let (read, written) = (cipher.bulk[Access::Read], cipher.bulk[Access::Write]);
        let doubtful = cipher.saw_handshake && self.ready.contains_key(&cipher.pid);
        let used = read > 0 && written > 0 || read + written > if doubtful { 4 } else { 0 };
        // Either end's plaintext, or gap, serves the whole connection.
        let is_served = |end| {
            self.ciphers.get(end).is_some_and(|c: &Cipher| c.plaintext.is_some() || c.reported)
        };
        if used && !EndId::both(end.connection).iter().any(is_served) {
            self.report(end, now, connections);
        }
    }

    fn report(&mut self, end: EndId, now: Time, connections: &Connections) {
        let Some(cipher) = self.ciphers.get_mut(&end) else { return };
        cipher.reported = true;
        let is_late = |ready: &Time| Some(*ready) > cipher.first_use || !cipher.saw_handshake;
        let gap = if self.ready.get(&cipher.pid).is_some_and(is_late) {
            Gap::new(
                GapReason::TlsAttachedLate,
                "a TLS connection was used before the probes were on its library",
            )
        } else {
            Gap::new(
                GapReason::TlsUnreadable,
                "a TLS connection cannot be read: only OpenSSL and Go can; trace the other end",
            )
        };
        let gap = Gap {
            time: cipher.first_use.or(Some(now)),
            pid: Some(cipher.pid),
            peer: peer(end, connections),
            ..gap
        };
        self.outcomes.push(Outcome::Record(Box::new(gap.into())));
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        for end in EndId::both(connection) {
            self.plaintext_of(end).map(|stream| self.bound.remove(&stream));
            self.ciphers.remove(&end);
            self.suspects.remove(&end);
        }
    }
}

fn peer(end: EndId, connections: &Connections) -> Option<String> {
    Some(connections.get(end.connection)?.address(end.opposite().side)?.to_string())
}
