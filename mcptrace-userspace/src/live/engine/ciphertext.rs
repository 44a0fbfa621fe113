//! Ties TLS plaintext to its socket, and says so where a connection's plaintext cannot be seen.
//!
//! Neither Python nor Node tells OpenSSL the socket: they carry the ciphertext themselves. So a connection is tied
//! to the socket that its thread used during the call, or else next to it, with a record of the fitting size.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;

use super::Engine;
use super::connections::{Class, Place};
use crate::evidence::{Gap, GapReason, Time};
use crate::live::event::{Call, Chunk, Content, READ, Stream, WRITE};

const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const MAX_PLAINTEXT: u64 = 16384;
/// What an AEAD cipher adds to a record in TLS 1.2 or 1.3.
const OVERHEADS: [u64; 3] = [16, 17, 24];
/// Go fits a connection's first record in one packet, and gives the next ones a multiple of that plaintext.
const GO_FIRST_RECORD: u64 = 1203;
/// A record longer than this is neither an alert nor the end of a handshake.
const BULK: u16 = 100;
/// How long plaintext waits for its socket, and ciphertext for its plaintext.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_WAITING_BYTES: u64 = 128 << 20;

/// An end that carries TLS. The arrays are by `READ` and `WRITE`.
#[derive(Default)]
pub struct Cipher {
    pub plaintext: Option<Stream>,
    pub hung_up: bool,
    pid: u32,
    /// The calls that carried application data, and when the first did.
    bulk: [u32; 2],
    first_bulk: [Option<Time>; 2],
    last_bulk: Time,
    /// Whether the capture saw it open. If not, its first call may have been blocked since before the probes.
    handshake: bool,
    reported: bool,
}

impl Cipher {
    fn first_use(&self) -> Option<Time> {
        self.first_bulk.into_iter().flatten().min()
    }
}

/// A call on a socket that has no plaintext yet.
struct Transfer {
    call: Call,
    place: Place,
    /// The lengths of its records of application data.
    records: Vec<u16>,
    length: u64,
}

/// Plaintext that has no socket yet.
struct Unbound {
    stream: Stream,
    chunks: Vec<Chunk<'static>>,
}

#[derive(Default)]
pub struct Binder {
    /// By process, the latest transfers.
    transfers: HashMap<u32, VecDeque<Transfer>>,
    descriptors: HashMap<u32, HashMap<i32, Place>>,
    ready: HashMap<u32, Time>,
    waiting: Vec<Unbound>,
    waiting_bytes: u64,
    /// The ends that have carried application data with no plaintext.
    suspects: BTreeSet<Place>,
}

impl Binder {
    pub fn descriptor(&mut self, call: &Call, place: Place) {
        self.descriptors.entry(call.pid).or_default().insert(call.fd, place);
    }

    pub fn probes(&mut self, pid: u32, ready: Time) {
        self.ready.insert(pid, ready);
    }

    pub fn forget(&mut self, pid: u32) {
        self.transfers.remove(&pid);
        self.descriptors.remove(&pid);
        self.ready.remove(&pid);
    }

    fn ready(&self, pid: u32) -> Option<Time> {
        self.ready.get(&pid).copied()
    }
}

/// The type and length of each TLS record that begins in these bytes.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (u8, u16)> {
    std::iter::from_fn(move || {
        let (&[kind @ 20..=23, 3, 0..=4, high, low], rest) = bytes.split_first_chunk()? else {
            return None;
        };
        let length = u16::from_be_bytes([high, low]);
        bytes = rest.get(length.into()..).unwrap_or_default();
        (length <= 18432).then_some((kind, length))
    })
}

impl Transfer {
    /// Whether one of its records has the size of the plaintext, or of the first part that Go would cut from it.
    fn fits(&self, plaintext: &Chunk<'_>) -> bool {
        let length = plaintext.length().min(MAX_PLAINTEXT);
        let carries = |record: u16, overhead: u64| {
            let carried = u64::from(record).saturating_sub(overhead);
            let part = (1..length).contains(&carried) && plaintext.call.way == WRITE;
            carried == length || part && carried.is_multiple_of(GO_FIRST_RECORD - overhead)
        };
        self.records.iter().any(|record| OVERHEADS.iter().any(|added| carries(*record, *added)))
    }
}

impl Engine {
    /// Takes a socket's chunk if it is ciphertext.
    pub(super) fn ciphertext(&mut self, place: Place, chunk: &Chunk<'_>) -> bool {
        let Some(connection) = self.connections.get_mut(place.connection) else { return false };
        let (end, call) = (&mut connection.ends[place.side], chunk.call);
        let bytes = match &chunk.content {
            Content::Bytes(bytes) if chunk.first => bytes.as_ref(),
            _ => &[],
        };
        if end.cipher.is_none() {
            // After a proxy's CONNECT, a handshake can follow on a connection that has settled as HTTP.
            let settled = end.view.as_ref().is_some_and(|view| view.wire.is_settled());
            let opens = records(bytes).next().is_some_and(|(kind, _)| {
                !settled || kind == HANDSHAKE && bytes.get(5).is_some_and(|b| *b <= 2)
            });
            if connection.class == Class::Pipe
                || !opens
                || settled && connection.exchanges.session.is_some()
            {
                return false;
            }
            self.held -= end.view.take().map_or(0, |view| view.held);
            connection.tls = true;
        }
        let cipher = end.cipher.get_or_insert_default();
        if cipher.plaintext.is_some() || !chunk.first {
            return true;
        }
        cipher.handshake |= records(bytes).any(|record| record.0 == HANDSHAKE);
        let records: Vec<_> = records(bytes)
            .filter(|record| record.0 == APPLICATION_DATA)
            .map(|record| record.1)
            .collect();
        cipher.pid = call.pid;
        // A handshake's own encrypted records follow others in the same call.
        if records.iter().any(|length| *length > BULK)
            && (bytes[0] == APPLICATION_DATA
                || call.way == WRITE && bytes[0] == 20 && records.len() > 1)
        {
            cipher.bulk[call.way] += 1;
            cipher.first_bulk[call.way].get_or_insert(call.time);
            if self.binder.suspects.insert(place) {
                cipher.last_bulk = call.time;
            }
        }
        let transfer = Transfer { call, place, records, length: chunk.length() };
        if let Some(stream) = self.awaited_by(&transfer) {
            self.bind(stream, place, call.pid, WRITE);
            return true;
        }
        let transfers = self.binder.transfers.entry(call.pid).or_default();
        transfers.drain(..transfers.len().saturating_sub(255));
        transfers.push_back(transfer);
        true
    }

    /// The waiting plaintext that a socket write carries.
    fn awaited_by(&self, transfer: &Transfer) -> Option<Stream> {
        let mine = |unbound: &&Unbound| {
            let call = unbound.chunks[0].call;
            (call.pid, call.way, transfer.call.way) == (transfer.call.pid, WRITE, WRITE)
        };
        let waiting = || self.binder.waiting.iter().filter(mine);
        // Ciphers with padding give no exact size; then the thread's next write of application data is the one.
        let next = |unbound: &&Unbound| {
            let first = &unbound.chunks[0];
            let least = first.length().min(MAX_PLAINTEXT);
            let padded = |record: &u16| (least + 16..least + 96).contains(&u64::from(*record));
            first.call.thread == transfer.call.thread
                && transfer.length > least
                && transfer.records.iter().any(padded)
        };
        waiting()
            .filter(|unbound| transfer.fits(&unbound.chunks[0]))
            .min_by_key(|unbound| unbound.chunks[0].call.fd != transfer.call.fd)
            .or_else(|| waiting().find(next))
            .map(|unbound| unbound.stream)
    }

    pub(super) fn plaintext(&mut self, mut chunk: Chunk<'_>) {
        let (stream, call) = (chunk.stream, chunk.call);
        let place = self.connections.find(stream, call.way).or_else(|| {
            let place = self.socket_of(&chunk)?;
            self.bind(stream, place, call.pid, call.way);
            Some(place)
        });
        // The bytes of a write were there before any of them reached the socket.
        if call.way == WRITE {
            chunk.call.time = chunk.entered;
        }
        if let Some(place) = place {
            return self.admit(place, chunk);
        }
        self.binder.waiting_bytes += chunk.length();
        match self.binder.waiting.iter_mut().find(|unbound| unbound.stream == stream) {
            Some(unbound) => unbound.chunks.push(chunk.into_owned()),
            None => self.binder.waiting.push(Unbound { stream, chunks: vec![chunk.into_owned()] }),
        }
        self.expire_tls(self.binder.waiting_bytes > MAX_WAITING_BYTES);
    }

    fn socket_of(&self, chunk: &Chunk<'_>) -> Option<Place> {
        let call = chunk.call;
        let unbound = |place: &Place| {
            let cipher = self
                .connections
                .get(place.connection)
                .and_then(|c| c.ends[place.side].cipher.as_ref());
            cipher.is_some_and(|cipher| cipher.plaintext.is_none())
        };
        let named = self.binder.descriptors.get(&call.pid).and_then(|places| places.get(&call.fd));
        // Before a new socket's first call, its descriptor still names the last one that had the number.
        let open = |place: &Place| {
            self.running.get(&call.pid).is_some_and(|running| running.places.contains(place))
        };
        if let Some(place) = named.copied().filter(unbound).filter(open) {
            return Some(place);
        }
        let transfers = self.binder.transfers.get(&call.pid)?;
        let latest =
            || transfers.iter().rev().filter(|t| t.call.thread == call.thread && unbound(&t.place));
        let reads = || latest().filter(|t| t.call.way == READ && call.way == READ);
        let during = latest().next().filter(|transfer| transfer.call.time >= chunk.entered);
        during
            .or_else(|| reads().find(|t| t.fits(chunk)))
            .or_else(|| reads().next())
            .map(|transfer| transfer.place)
    }

    /// `way` is that of the first plaintext.
    fn bind(&mut self, stream: Stream, place: Place, pid: u32, way: usize) {
        self.connections.bind(stream, place);
        self.binder.suspects.remove(&place);
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        connection.tls = true;
        let end = &mut connection.ends[place.side];
        if let Some(Stream::Socket(socket)) = end.stream {
            self.mutes.push((socket, true));
        }
        let cipher = end.cipher.get_or_insert_default();
        (cipher.plaintext, cipher.pid) = (Some(stream), pid);
        // While probes are being attached, one direction may have them and the other not.
        let since = cipher.first_use().unwrap_or(self.now);
        let early = self.binder.ready(pid).is_some_and(|ready| since < ready);
        let unread = !cipher.handshake && cipher.bulk[READ] > u32::from(way == READ);
        if !cipher.reported && (early || unread) {
            self.report_cipher(place);
        }
        if let Some(at) = self.binder.waiting.iter().position(|unbound| unbound.stream == stream) {
            for chunk in self.binder.waiting.remove(at).chunks {
                self.binder.waiting_bytes -= chunk.length();
                self.admit(place, chunk);
            }
        }
    }

    /// The process has freed a TLS connection, whose address it may use again.
    pub(super) fn free_tls(&mut self, stream: Stream) {
        if self.binder.waiting.iter().any(|unbound| unbound.stream == stream) {
            self.bind_alone(stream);
        }
        if let (Some(place), Stream::Tls { pid, .. }) =
            (self.connections.find(stream, READ), stream)
        {
            self.connections.unbind(stream);
            if self.connections.end_mut(place).is_some_and(|end| end.stream == Some(stream)) {
                self.let_go(place, pid, self.now);
            }
        }
    }

    /// Decodes plaintext whose socket was not found as a connection of its own, with no known peer.
    fn bind_alone(&mut self, stream: Stream) {
        let Stream::Tls { pid, .. } = stream else { return };
        let place = self.connections.place(stream, WRITE);
        self.used(place, pid);
        self.bind(stream, place, pid, WRITE);
    }

    /// Stops waiting for sockets and plaintext that have not come; with `all`, however new the wait is.
    pub(super) fn expire_tls(&mut self, all: bool) {
        while let Some(oldest) = self.binder.waiting.first()
            && (all || self.now.since(oldest.chunks[0].call.time) > PATIENCE)
        {
            self.bind_alone(oldest.stream);
        }
        for place in self.binder.suspects.clone() {
            self.judge_cipher(place, false);
        }
    }

    /// Reports an end whose application data has had no plaintext. `ended`: none can come any more.
    pub(super) fn judge_cipher(&mut self, place: Place, ended: bool) {
        let Some(connection) = self.connections.get(place.connection) else { return };
        let Some(cipher) = connection.ends[place.side].cipher.as_ref() else { return };
        if !ended && self.now.since(cipher.last_bulk) < PATIENCE {
            return;
        }
        self.binder.suspects.remove(&place);
        // The rest of a handshake and session tickets look like application data, so one direction shows little.
        let [read, written] = cipher.bulk;
        let doubtful = cipher.handshake && self.binder.ready(cipher.pid).is_some();
        let used = read > 0 && written > 0 || read + written > if doubtful { 4 } else { 0 };
        // Either end's plaintext, or gap, serves the whole connection.
        let mut ciphers = connection.ends.iter().filter_map(|end| end.cipher.as_ref());
        if used && !ciphers.any(|cipher| cipher.plaintext.is_some() || cipher.reported) {
            self.report_cipher(place);
        }
    }

    fn report_cipher(&mut self, place: Place) {
        let peer = self.connections.end_mut(place.opposite()).and_then(|end| end.address);
        let Some(cipher) = self.connections.end_mut(place).and_then(|end| end.cipher.as_mut())
        else {
            return;
        };
        cipher.reported = true;
        let first = cipher.first_use();
        let gap = if self
            .binder
            .ready(cipher.pid)
            .is_some_and(|ready| Some(ready) > first || !cipher.handshake)
        {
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
        let pid = Some(cipher.pid);
        self.record(Gap {
            time: first.or(Some(self.now)),
            pid,
            peer: peer.map(|peer| peer.to_string()),
            ..gap
        });
    }
}
