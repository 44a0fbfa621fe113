//! The transports between simulated processes, and the truth of what went over them.

use std::time::Duration;

use fastrand::Rng;

use super::kernel::{Handle, Kernel};
use crate::live::event::{Event, Stream};
use crate::protocol::Access;

/// Just past each of the engine's timers.
const PAUSES_MS: [u64; 6] = [50, 350, 550, 1050, 2050, 3050];

/// A message on a link with a traced end.
pub struct Sent {
    pub text: String,
    /// A relay passed it on so late that its first record may have been written without that hop.
    pub late_copy: bool,
}

#[derive(Default)]
pub struct Truth {
    pub sent: Vec<Sent>,
    /// The pids that have belonged to a process which only passed bytes on, at least for a while.
    pub relays: Vec<u32>,
    /// The least and the most sessions that the evidence may have.
    pub sessions: [usize; 2],
    /// Whether the ring lost anything.
    pub lossy: bool,
    /// Whether events could overtake each other.
    pub reordered: bool,
    /// The arrangement in words, for a failure's message.
    pub story: Vec<String>,
}

/// One direction of a pipe or connection.
#[derive(Clone, Copy)]
pub struct Conduit {
    pub writer: Handle,
    pub reader: Handle,
}

pub struct Network {
    pub kernel: Kernel,
    pub random: Rng,
    pub truth: Truth,
    /// The time that the current call may still spend in pauses. A longer call would be a finding.
    pub patience: Duration,
    /// Whether there was a pause since the last message was first sent.
    delayed: bool,
    /// The events of a write that has been read and has not yet returned.
    overtaken: Vec<Event<'static>>,
}

impl Network {
    pub fn new(kernel: Kernel, random: Rng) -> Self {
        let (truth, patience, delayed, overtaken) = Default::default();
        Self { kernel, random, truth, patience, delayed, overtaken }
    }

    pub fn maybe_pause(&mut self) {
        let pause = Duration::from_millis(PAUSES_MS[self.random.usize(..PAUSES_MS.len())]);
        if self.kernel.weather.pauses && self.random.u8(..6) == 0 && pause <= self.patience {
            self.settle();
            self.patience -= pause;
            self.delayed = true;
            self.kernel.pause(pause);
        }
    }

    /// Lets every write return.
    pub fn settle(&mut self) {
        self.kernel.deliver(std::mem::take(&mut self.overtaken));
    }

    /// Joins a writer to a reader by a pipe or a socket pair. A descriptor that is given is a standard stream.
    pub fn conduit(
        &mut self,
        [from, to]: [(u32, Option<i32>); 2],
        streams: [Stream; 2],
    ) -> Conduit {
        Conduit {
            writer: self.kernel.open(from.0, from.1, streams[0], Access::Write),
            reader: self.kernel.open(to.0, to.1, streams[1], Access::Read),
        }
    }

    /// Sends `bytes`, which carry `message` if there is one. `copy`: the sender is passing it on unchanged.
    pub fn send(
        &mut self,
        [from, to]: [u32; 2],
        conduit: Conduit,
        bytes: &str,
        message: Option<&str>,
        copy: bool,
    ) {
        self.delayed &= copy;
        if let Some(text) =
            message.filter(|_| self.kernel.is_traced(from) || self.kernel.is_traced(to))
        {
            self.truth.sent.push(Sent { text: text.into(), late_copy: self.delayed });
        }
        let earlier = std::mem::take(&mut self.overtaken);
        let written = self.kernel.transfer(from, conduit.writer, Access::Write, bytes.as_bytes());
        let reader_is_first = self.kernel.weather.reorders && self.random.u8(..3) == 0;
        // A process's own calls stay in order; those of two processes need not.
        let is_own = |event: &Event| matches!(event, Event::Chunk(chunk) if [from, to].contains(&chunk.call.pid));
        let earlier = if earlier.iter().any(is_own) {
            self.kernel.deliver(earlier);
            Vec::new()
        } else {
            earlier
        };
        if reader_is_first {
            self.overtaken = written;
        } else {
            self.kernel.deliver(written);
        }
        self.kernel.deliver(earlier);
        if !reader_is_first {
            self.maybe_pause();
        }
        let read = self.kernel.transfer(to, conduit.reader, Access::Read, bytes.as_bytes());
        self.kernel.deliver(read);
        self.maybe_pause();
    }
}

pub fn http_request(session: Option<&str>, body: &str) -> String {
    http("POST /mcp HTTP/1.1\r\nHost: mcp.test", session, body)
}

pub fn http_response(session: Option<&str>, body: Option<&str>, events: bool) -> String {
    match body {
        None => http("HTTP/1.1 202 Accepted", None, ""),
        Some(body) if events => {
            let event = format!("event: message\ndata: {body}\n\n");
            let head =
                "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked";
            format!(
                "{head}\r\n{}\r\n{:x}\r\n{event}\r\n0\r\n\r\n",
                session_header(session),
                event.len()
            )
        }
        Some(body) => http("HTTP/1.1 200 OK", session, body),
    }
}

fn session_header(session: Option<&str>) -> String {
    session.map_or(String::new(), |id| format!("Mcp-Session-Id: {id}\r\n"))
}

fn http(start: &str, session: Option<&str>, body: &str) -> String {
    let (session, length) = (session_header(session), body.len());
    format!(
        "{start}\r\n{session}Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}
