//! One client talking to one server: what is known of them, and their records.

use std::hash::BuildHasher;
use std::io;

use foldhash::HashSet;
use foldhash::fast::FixedState;

use super::Context;
use super::web::Identity;
use crate::evidence::{self, Direction, End, Gap, GapReason, Message, Missing, Record, Transport};
use crate::live::engine::connections::{Connections, Place};
use crate::live::engine::held::Held;
use crate::live::engine::outbox::{Body, Item};
use crate::live::engine::processes::Processes;
use crate::live::event::{READ, WRITE};
use crate::protocol::{Fault, Id, Kind, json, mcp};

/// Past this many unanswered requests, they are forgotten here; that only makes their replies wait a moment.
const MAX_OPEN: usize = 1 << 16;
const MAX_NAME: usize = 256;

/// A session has two *ways*, 0 and 1, because which of them leads to the server may be learnt late.
#[derive(Default)]
pub struct Session {
    /// Its name is empty until it is known to be MCP.
    pub record: evidence::Session,
    /// Whether `record` has changed since it was written.
    changed: bool,
    /// The link of each way, on the line transports.
    pub links: [Option<Place>; 2],
    /// The process that sends each way.
    pub pids: [Option<u32>; 2],
    /// What tells that process from a later one with its pid.
    serials: [Option<u64>; 2],
    pub addresses: [Option<String>; 2],
    /// The way to the server.
    pub upward: Option<usize>,
    open: HashSet<u64>,
    /// Whether a request has had a result.
    pub established: bool,
    /// Whether a gap already says that it was joined in the middle of something.
    joined_late: bool,
    pub held: Held,
    pub web: Option<Identity>,
}

pub fn fingerprint(way: usize, id: &Id) -> u64 {
    FixedState::default().hash_one((way, id.is_string(), id))
}

impl Session {
    pub fn new(transport: Transport, tls: bool) -> Self {
        let record = evidence::Session { transport: Some(transport), tls, ..Default::default() };
        Self { record, changed: true, ..Self::default() }
    }

    pub fn is_proven(&self) -> bool {
        !self.record.session.is_empty()
    }

    /// Whether a request that went this way is unanswered.
    pub fn awaits(&self, way: usize, id: &Id) -> bool {
        self.open.contains(&fingerprint(way, id))
    }

    pub fn settle(&mut self, way: usize, id: &Id) {
        self.open.remove(&fingerprint(way, id));
    }

    /// The way that an item went. Over HTTP, way 0 is the requests'.
    pub fn way(&self, item: &Item, connections: &Connections) -> usize {
        if self.web.is_none() {
            return usize::from(self.links[0] != Some(connections.source(item.link)));
        }
        let client = item.exchange.as_ref().and_then(|exchange| exchange.borrow().client);
        usize::from(client != Some(item.link.side))
    }

    pub fn direction(&self, way: usize) -> Option<Direction> {
        self.upward
            .map(|upward| if upward == way { Direction::ToServer } else { Direction::ToClient })
    }

    pub fn set_pid(&mut self, way: usize, pid: Option<u32>, processes: &Processes) {
        if let Some(new) = pid.filter(|_| self.pids[way] != pid) {
            (self.pids[way], self.serials[way], self.changed) = (pid, processes.serial(new), true);
        }
    }

    /// Whether the pid of a way's sender has passed to another process.
    pub fn is_replaced(&self, way: usize, processes: &Processes) -> bool {
        let now = self.pids[way].and_then(|pid| processes.serial(pid));
        now.zip(self.serials[way]).is_some_and(|(now, then)| now != then)
    }

    /// Has its record written again before its next one.
    pub fn restate(&mut self) {
        self.changed = true;
    }

    /// Takes in what a message says of the session.
    pub fn learn(&mut self, way: usize, message: &Message) {
        let (bytes, method) = (message.bytes(), message.method.as_deref());
        if self.upward.is_none()
            && let Some(direction) = method.and_then(mcp::direction_of)
        {
            self.upward = Some(if direction == Direction::ToServer { way } else { 1 - way });
            self.changed = true;
        }
        match (&message.kind, &message.id) {
            (Kind::Request, Some(id)) => {
                if self.open.len() >= MAX_OPEN {
                    self.open.clear();
                }
                self.open.insert(fingerprint(way, id));
            }
            (_, Some(id)) => self.settle(1 - way, id),
            _ => {}
        }
        // Names come with the first messages. Looking in every one would cost a second scan of each.
        let opens = opens(message);
        if opens || !self.established {
            let before = self.record.clone();
            self.read_names(method, bytes);
            self.changed |= self.record != before;
        }
        self.established = !opens && (self.established || message.kind == Kind::Response);
    }

    fn read_names(&mut self, method: Option<&str>, bytes: &[u8]) {
        let (member, name, end) = match method {
            Some(_) => ("params", "clientInfo", &mut self.record.client),
            None => ("result", "serverInfo", &mut self.record.server),
        };
        let Some(object) = json::get(bytes, &[member]) else { return };
        let handshake = method.is_none_or(|method| method == "initialize");
        let find = |name| {
            json::get(object, &[name])
                .filter(|_| handshake)
                .or_else(|| mcp::reserved_meta(object, name))
        };
        let text =
            |token| json::string(token).map(|text| text.chars().take(MAX_NAME).collect::<String>());
        if let Some(info) = find(name) {
            [end.name, end.version] =
                ["name", "version"].map(|key| json::get(info, &[key]).and_then(text));
        }
        if let Some(revision) = find("protocolVersion").and_then(text) {
            self.record.revision = Some(revision);
        }
    }

    /// Writes a record of the session, after the session's own if that has changed.
    pub fn put(
        &mut self,
        record: Record,
        time: evidence::Time,
        context: &mut Context,
    ) -> io::Result<()> {
        if std::mem::take(&mut self.changed) {
            for pid in self.pids.iter().flatten() {
                context.processes.mention(*pid, context.sink)?;
            }
            let ends = self.upward.map(|upward| {
                [(upward, &mut self.record.client), (1 - upward, &mut self.record.server)]
            });
            for (way, end) in ends.into_iter().flatten() {
                let (pid, address) = (self.pids[way], self.addresses[way].clone());
                let comm =
                    pid.and_then(|pid| context.processes.comm(pid).cloned()).or(end.comm.take());
                *end = End { pid, comm, address, ..std::mem::take(end) };
            }
            self.record.time = Some(time);
            context.sink.put(self.record.clone().into())?;
        }
        context.sink.put(record)
    }

    pub fn write(&mut self, item: Item, context: &mut Context) -> io::Result<()> {
        let way = self.way(&item, context.connections);
        let known = |link, way: usize| context.connections.link(link)?.pids[way];
        let sender = item.pids[WRITE].or_else(|| known(item.link, WRITE)).or(self.pids[way]);
        let receiver = item.pids[READ].or_else(|| known(item.reached, READ)).or(self.pids[1 - way]);
        let (time, session, direction) =
            (Some(item.time), Some(self.record.session.clone()), self.direction(way));
        let Body::Record(mut record) = item.body else { return Ok(()) };
        match &mut *record {
            Record::Message(message) => {
                (message.time, message.session, message.direction) = (time, session, direction);
                (message.sender, message.receiver) = (sender, receiver);
                (message.transport, message.tls) =
                    (self.record.transport.clone(), Some(self.record.tls));
                message.exchange = item.exchange.and_then(|exchange| exchange.borrow().number);
                // With no revision known, a batch cannot be called a fault.
                if self
                    .record
                    .revision
                    .as_deref()
                    .is_none_or(|revision| revision == mcp::BATCH_REVISION)
                {
                    message.faults.retain(|fault| *fault != Fault::Batch);
                }
                for pid in &message.hops {
                    context.processes.mention(*pid, context.sink)?;
                }
            }
            Record::Noise(noise) => {
                (noise.time, noise.session, noise.sender, noise.direction) =
                    (time, session, sender, direction)
            }
            Record::Fragment(fragment) => {
                let lossy = context
                    .connections
                    .link(item.link)
                    .is_some_and(|link| link.reported > 0 || link.loss.is_some());
                if fragment.missing == Some(Missing::Head)
                    && !lossy
                    && !std::mem::replace(&mut self.joined_late, true)
                {
                    let gap = Gap::new(
                        GapReason::MidMessage,
                        "the capture began, or resumed, in the middle of a message",
                    );
                    self.put(
                        Gap { time, session: session.clone(), pid: sender, ..gap }.into(),
                        item.time,
                        context,
                    )?;
                }
                (fragment.time, fragment.session, fragment.sender, fragment.direction) =
                    (time, session, sender, direction);
            }
            Record::Gap(gap)
                if gap.reason == GapReason::HpackUnknown
                    && std::mem::replace(&mut self.joined_late, true) =>
            {
                return Ok(());
            }
            // The last program of a pipeline reads replies, and owes none.
            Record::Gap(gap)
                if gap.reason == GapReason::OutputNotPiped
                    && direction == Some(Direction::ToClient) =>
            {
                return Ok(());
            }
            Record::Gap(gap) => (gap.time, gap.session) = (time, session),
            Record::Http(http) => (http.time, http.session) = (time, session),
            Record::Close(close) => (close.time, close.session) = (time, session),
            _ => {}
        }
        self.put(*record, item.time, context)
    }
}

/// Whether a message shows that its session is MCP. One in the middle of a line may be a log's quotation.
pub fn proves(item: &Item) -> bool {
    item.message().is_some_and(|message| {
        let method =
            message.method.as_deref().filter(|_| !message.faults.contains(&Fault::NoiseBefore));
        method.is_some_and(|method| mcp::proves_mcp(method, message.bytes()))
    })
}

/// Whether a client sends this message first.
pub fn opens(message: &Message) -> bool {
    matches!(message.method.as_deref(), Some("initialize" | "server/discover"))
}
