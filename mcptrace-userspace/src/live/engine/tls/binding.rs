//! Finds the socket that carries a TLS connection's plaintext.
//!
//! Neither Python nor Node tells OpenSSL the socket: they carry the ciphertext themselves. So a connection is tied
//! to the socket that its thread used during the call, or else next to it, with a record of the fitting size.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::evidence::Time;
use crate::live::engine::ids::EndId;
use crate::live::engine::running::Running;
use crate::live::event::{Call, Chunk, Stream};
use crate::protocol::Access;

const MAX_PLAINTEXT: u64 = 16384;
/// What an AEAD cipher adds to a record in TLS 1.2 or 1.3.
const OVERHEADS: [u64; 3] = [16, 17, 24];
/// Go fits a connection's first record in one packet, and gives the next ones a multiple of that plaintext.
const GO_FIRST_RECORD: u64 = 1203;
const MAX_TRANSFERS: usize = 256;
const MAX_WAITING_BYTES: u64 = 128 << 20;

/// A call on a socket that has no plaintext yet.
pub struct Transfer {
    pub call: Call,
    pub end: EndId,
    /// The lengths of the records of application data that it is part of.
    pub records: Vec<u16>,
    pub length: u64,
}

/// Plaintext that has no socket yet.
struct Unbound {
    stream: Stream,
    chunks: Vec<Chunk<'static>>,
}

#[derive(Default)]
pub struct Binding {
    /// By process, the latest transfers.
    transfers: HashMap<u32, VecDeque<Transfer>>,
    descriptors: HashMap<u32, HashMap<i32, EndId>>,
    waiting: Vec<Unbound>,
    waiting_bytes: u64,
}

impl Transfer {
    /// Whether one of its records has the size of the plaintext, or of the first part that Go would cut from it.
    fn fits(&self, plaintext: &Chunk<'_>) -> bool {
        let length = plaintext.length().min(MAX_PLAINTEXT);
        let carries = |record: u16, overhead: u64| {
            let carried = u64::from(record).saturating_sub(overhead);
            let part = (1..length).contains(&carried) && plaintext.call.access == Access::Write;
            carried == length || part && carried.is_multiple_of(GO_FIRST_RECORD - overhead)
        };
        self.records.iter().any(|record| OVERHEADS.iter().any(|added| carries(*record, *added)))
    }
}

impl Binding {
    pub fn descriptor(&mut self, call: &Call, end: EndId) {
        self.descriptors.entry(call.pid).or_default().insert(call.fd, end);
    }

    pub fn forget_process(&mut self, pid: u32) {
        self.transfers.remove(&pid);
        self.descriptors.remove(&pid);
    }

    /// Gives the waiting plaintext that a socket's transfer carries, or else remembers the transfer.
    pub fn transfer(&mut self, transfer: Transfer) -> Option<Stream> {
        self.awaited_by(&transfer).or_else(|| {
            let transfers = self.transfers.entry(transfer.call.pid).or_default();
            transfers.drain(..(transfers.len() + 1).saturating_sub(MAX_TRANSFERS));
            transfers.push_back(transfer);
            None
        })
    }

    fn awaited_by(&self, transfer: &Transfer) -> Option<Stream> {
        let is_own = |unbound: &&Unbound| {
            let call = unbound.chunks[0].call;
            (call.pid, call.access, transfer.call.access)
                == (transfer.call.pid, Access::Write, Access::Write)
        };
        let waiting = || self.waiting.iter().filter(is_own);
        // Ciphers with padding give no exact size; then the thread's next write of application data is the one.
        let is_next = |unbound: &&Unbound| {
            let first = &unbound.chunks[0];
            let least = first.length().min(MAX_PLAINTEXT);
            let padded = |record: &u16| (least + 16..least + 96).contains(&u64::from(*record));
            first.call.thread == transfer.call.thread
                && transfer.length > least
                && transfer.records.iter().any(padded)
        };
        // A library may put several writes in one record.
        let has_all = |unbound: &Unbound| {
            let total: u64 = unbound.chunks.iter().map(Chunk::length).sum();
            let sizes = OVERHEADS.map(|added| total.min(MAX_PLAINTEXT) + added);
            transfer.records.iter().any(|record| sizes.contains(&u64::from(*record)))
        };
        waiting()
            .filter(|unbound| transfer.fits(&unbound.chunks[0]) || has_all(unbound))
            .min_by_key(|unbound| {
                let call = unbound.chunks[0].call;
                (call.fd != transfer.call.fd, call.thread != transfer.call.thread)
            })
            .or_else(|| waiting().find(is_next))
            .map(|unbound| unbound.stream)
    }

    /// The socket of a connection's first plaintext, among those that `is_free` accepts.
    pub fn socket_of(
        &self,
        chunk: &Chunk<'_>,
        running: &Running,
        is_free: impl Fn(EndId) -> bool,
    ) -> Option<EndId> {
        let call = chunk.call;
        let named = self.descriptors.get(&call.pid).and_then(|ends| ends.get(&call.fd));
        // Before a new socket's first call, its descriptor still names the last one that had the number.
        if let Some(end) =
            named.copied().filter(|end| is_free(*end) && running.uses(call.pid, *end))
        {
            return Some(end);
        }
        let transfers = self.transfers.get(&call.pid)?;
        let latest =
            || transfers.iter().rev().filter(|t| t.call.thread == call.thread && is_free(t.end));
        let reads =
            || latest().filter(|t| t.call.access == Access::Read && call.access == Access::Read);
        let during = latest().next().filter(|transfer| transfer.call.time >= chunk.entered);
        during
            .or_else(|| reads().find(|t| t.fits(chunk)))
            .or_else(|| reads().next())
            .map(|transfer| transfer.end)
    }

    pub fn wait(&mut self, chunk: Chunk<'static>) {
        self.waiting_bytes += chunk.length();
        match self.waiting.iter_mut().find(|unbound| unbound.stream == chunk.stream) {
            Some(unbound) => unbound.chunks.push(chunk),
            None => self.waiting.push(Unbound { stream: chunk.stream, chunks: vec![chunk] }),
        }
    }

    pub fn is_waiting(&self, stream: Stream) -> bool {
        self.waiting.iter().any(|unbound| unbound.stream == stream)
    }

    /// The connection that has waited longest, if it has waited since before this time or too much waits.
    pub fn overdue(&self, before: Time) -> Option<Stream> {
        let oldest = self.waiting.first()?;
        (oldest.chunks[0].call.time < before || self.waiting_bytes > MAX_WAITING_BYTES)
            .then_some(oldest.stream)
    }

    /// Takes the plaintext of a connection that has found its socket.
    pub fn take(&mut self, stream: Stream) -> Vec<Chunk<'static>> {
        let at = self.waiting.iter().position(|unbound| unbound.stream == stream);
        let chunks = at.map_or(Vec::new(), |at| self.waiting.remove(at).chunks);
        self.waiting_bytes -= chunks.iter().map(Chunk::length).sum::<u64>();
        chunks
    }
}
