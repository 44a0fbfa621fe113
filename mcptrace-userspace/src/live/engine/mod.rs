//! From the probes' events to evidence, with no I/O of its own.
//!
//! ```text
//! event ─▶ streams ─▶ wire ─▶ sightings ─▶ outbox ─▶ sessions ─▶ records
//!          order,     frames  two ends and  waits a   is it MCP, and
//!          loss, TLS          relays as one moment    whose is it
//! ```

mod ciphertext;
mod closing;
mod connections;
mod exchanges;
mod held;
mod link;
mod order;
mod outbox;
mod processes;
mod release;
mod sessions;
mod sightings;
mod streams;
#[cfg(test)]
mod tests;

use std::io;

use foldhash::HashMap;

use self::connections::{Connections, Place};
use self::outbox::{Entry, Outbox};
use self::processes::{Processes, Running};
use self::sessions::Sessions;
use super::Output;
use super::event::{Event, Stream};
use crate::evidence::{Count, Gap, GapReason, Process, ProcessEvent, Record, Time};
use crate::protocol::Limits;

/// What the engine asks of the machine.
pub trait Host {
    /// A relative of `pid` that holds a stream open for reading or writing, and its name.
    fn holder(
        &self,
        pid: u32,
        stream: Stream,
        way: usize,
        traced: &dyn Fn(u32) -> bool,
    ) -> Option<(u32, String)>;
    /// What a process's descriptor refers to.
    fn descriptor(&self, pid: u32, fd: i32) -> Option<Stream>;
    /// A process that was there before the capture.
    fn process(&self, pid: u32) -> Option<Process>;
    fn comm(&self, pid: u32) -> Option<String>;
    /// Adds what the probes do not report: the user's name and the container.
    fn complete(&self, process: &mut Process);
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub limits: Limits,
    /// The bytes held for unfinished messages, all streams together.
    pub max_held: usize,
    /// Whether the whole host is traced.
    pub all: bool,
}

pub struct Engine {
    config: Config,
    host: Box<dyn Host>,
    hasher: foldhash::quality::RandomState,
    connections: Connections,
    running: HashMap<u32, Running>,
    /// The ends that have had traffic since they were last quiet, and when they last had.
    active: HashMap<Place, Time>,
    binder: ciphertext::Binder,
    outbox: Outbox,
    sessions: Sessions,
    processes: Processes,
    /// The latest time that an event or a tick has shown.
    now: Time,
    /// The bytes in all framers.
    held: usize,
    /// The part of the kernel's count of lost bytes that known streams have explained.
    explained: u64,
    /// Streams for the kernel to stop copying (true), or to copy again.
    mutes: Vec<(u64, bool)>,
    muted: u64,
}

impl Engine {
    pub fn new(config: Config, host: Box<dyn Host>) -> Self {
        Self {
            config,
            host,
            hasher: Default::default(),
            connections: Connections::default(),
            running: HashMap::default(),
            active: HashMap::default(),
            binder: ciphertext::Binder::default(),
            outbox: Outbox::default(),
            sessions: Sessions::new(config.max_held / 2),
            processes: Processes::new(config.all),
            now: Time::default(),
            held: 0,
            explained: 0,
            mutes: Vec::new(),
            muted: 0,
        }
    }

    pub fn event(&mut self, event: Event<'_>) {
        match event {
            Event::Socket { call, socket, peer } => {
                let place = self.connections.socket(socket, peer);
                self.binder.descriptor(&call, place);
                self.used(place, call.pid);
            }
            Event::Chunk(chunk) => {
                self.now = self.now.max(chunk.call.time);
                self.chunk(chunk);
            }
            Event::Progress { stream, way, position, lost } => {
                self.progress(stream, way, position, lost)
            }
            Event::Closed(call, stream) => self.closed(&call, stream),
            Event::HungUp(call, stream) => self.hung_up(&call, stream),
            Event::Process(process) => self.process(process),
            Event::Compat(call) if !self.config.all || self.running.contains_key(&call.pid) => {
                let gap = Gap::new(
                    GapReason::CompatProcess,
                    "a 32-bit process cannot be traced; trace the other end",
                );
                self.record(Gap { time: Some(call.time), pid: Some(call.pid), ..gap });
            }
            Event::TlsProbes { pid, ready } => self.binder.probes(pid, ready),
            Event::Compat(_) | Event::Mapped(_) | Event::Activity(_) => {}
        }
    }

    /// Queues a record that belongs to no session, in its turn.
    pub fn record(&mut self, record: impl Into<Record>) {
        self.outbox.record(record);
    }

    /// How far the events have got.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Says that every event before `now` has been given.
    pub fn tick(&mut self, now: Time) {
        self.now = self.now.max(now);
        self.expire_tls(false);
        self.wake_quiet();
        self.retire_lingering();
    }

    /// The streams that have been found to be something else since the last call (true), or may no longer be.
    pub fn take_mutes(&mut self) -> Vec<(u64, bool)> {
        std::mem::take(&mut self.mutes)
    }

    /// Writes all that is left. `lost` is the kernel's count of lost bytes. Gives the counts for the summary.
    pub fn finish(mut self, lost: u64, sink: &mut dyn Output) -> io::Result<Vec<(Count, u64)>> {
        self.expire_tls(true);
        for id in self.connections.ids() {
            self.cut(id);
        }
        if lost > self.explained {
            let gap = streams::loss_gap(super::event::Unseen::RingFull, lost - self.explained);
            self.record(Gap { time: Some(self.now), ..gap });
        }
        self.release_until(None, sink)?;
        Ok(vec![
            (Count::MutedStreams, self.muted),
            (Count::UndecidedMessages, self.sessions.finish()),
        ])
    }

    fn process(&mut self, mut process: Box<Process>) {
        let (pid, time) = (process.pid, process.time.unwrap_or(self.now));
        match process.event {
            Some(ProcessEvent::Start) => {
                drop(self.running.insert(pid, Running { born: true, ..Running::default() }))
            }
            Some(ProcessEvent::Exit) => {
                // Two threads that end together may both report it.
                let Some(running) = self.running.remove(&pid) else { return };
                let mut places: Vec<_> = running.places.into_iter().collect();
                places.sort_unstable();
                places.into_iter().for_each(|place| self.let_go(place, pid, time));
                self.binder.forget(pid);
            }
            _ => {
                let running = self.running.entry(pid).or_default();
                running.named = false;
                let unseen_output = self.host.descriptor(pid, 1).is_none();
                running.lone_input = self.host.descriptor(pid, 0).filter(|_| unseen_output);
            }
        }
        self.host.complete(&mut process);
        self.outbox.push(Entry::Process(process));
    }

    /// Notes that a process uses an end.
    fn used(&mut self, place: Place, pid: u32) {
        let Some(connection) = self.connections.get_mut(place.connection) else { return };
        if connection.ends[place.side].users.contains(&pid) {
            return;
        }
        if connection.would_reopen(place.side) {
            connection.links[0].reopen();
        }
        let end = &mut connection.ends[place.side];
        end.shared |= !end.users.is_empty() || end.view.is_some();
        end.users.push(pid);
        if !self.running.contains_key(&pid)
            && let Some(process) = self.host.process(pid)
        {
            self.process(Box::new(Process { time: Some(self.now), ..process }));
        }
        let running = self.running.entry(pid).or_default();
        running.places.insert(place);
        // A program that names itself has done so by its first I/O.
        if !std::mem::replace(&mut running.named, true)
            && let Some(comm) = self.host.comm(pid)
        {
            self.outbox.push(Entry::Renamed(pid, comm));
        }
    }
}
