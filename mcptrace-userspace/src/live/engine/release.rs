//! When an item has waited long enough in the outbox.

use std::io;
use std::time::Duration;

use super::Engine;
use super::connections::Place;
use super::outbox::{Entry, Item, Ticket};
use super::sessions::Context;
use crate::evidence::{Sink, Time};
use crate::live::Output;
use crate::live::event::{Chunk, Event, READ, Stream, WRITE};
use crate::protocol::Kind;

/// For the other end, a relay or an overtaken request to show itself.
const SETTLE: Duration = Duration::from_millis(300);
/// For a sighting that is sure to come, from a process that may not be running just now.
const EXPECTED: Duration = Duration::from_secs(1);
/// For a server that is still starting to read its first message.
const STARTING: Duration = Duration::from_secs(3);
/// Past this much in the outbox, nothing waits.
const MAX_WEIGHT: usize = 160 << 20;
/// How many items a response can overtake its request by.
const LOOK_AHEAD: usize = 64;

impl Engine {
    /// Writes the records that are ready.
    pub fn release(&mut self, sink: &mut dyn Output) -> io::Result<()> {
        self.release_until(Some(self.now), sink)
    }

    /// Comes before each event. What a pipe's last users said is written before its next users replace them.
    pub fn release_before(&mut self, event: &Event, sink: &mut dyn Output) -> io::Result<()> {
        let Event::Chunk(Chunk { stream: stream @ Stream::Pipe(_), call, .. }) = event else {
            return Ok(());
        };
        let replaces = |place: Place| {
            self.connections.get(place.connection).is_some_and(|connection| {
                connection.would_reopen(place.side) && connection.links[0].messages != [0; 2]
            })
        };
        match self.connections.find(*stream, call.way).is_some_and(replaces) {
            true => self.release_until(None, sink),
            false => Ok(()),
        }
    }

    /// Whether so much waits that it should be written before more events are taken in.
    pub fn is_heavy(&self) -> bool {
        self.outbox.weight > 1 << 20
    }

    /// With no time, nothing waits.
    pub(super) fn release_until(
        &mut self,
        now: Option<Time>,
        sink: &mut dyn Output,
    ) -> io::Result<()> {
        self.outbox.tidy();
        while let Some((ticket, entry)) = self.outbox.front() {
            if sink.should_rotate(is_reply(entry)) {
                let time = if let Entry::Item(item) = entry { item.time } else { self.now };
                sink.rotate(time, self.processes.present(time))?;
                self.sessions.restate();
            }
            if let Entry::Item(item) = entry {
                let unasked = self.sessions.is_unasked_reply(item, &self.connections);
                let request = unasked.then(|| self.overtaken_request(item)).flatten();
                let wait = self.wait_for(item).max(if unasked && request.is_none() {
                    SETTLE
                } else {
                    Duration::ZERO
                });
                if self.outbox.weight < MAX_WEIGHT
                    && now.is_some_and(|now| now.since(item.time) < wait)
                {
                    break;
                }
                for earlier in request.into_iter().flatten() {
                    self.write(earlier, sink)?;
                }
            }
            self.write(ticket, sink)?;
            self.outbox.tidy();
        }
        Ok(())
    }

    fn wait_for(&self, item: &Item) -> Duration {
        let (Some(first), Some(last)) =
            (self.connections.link(item.link), self.connections.link(item.reached))
        else {
            return Duration::ZERO;
        };
        let message = item.message().is_some();
        if message && last.reader_awaited && item.opens {
            STARTING
        } else if item.length() > 0 && item.pids[WRITE].is_none() && first.traced[WRITE]
            || message && last.downstream.is_some()
        {
            EXPECTED
        } else if item.opens {
            SETTLE
        } else {
            Duration::ZERO
        }
    }

    /// A threaded client can finish reading a response before its write of the request returns. Gives that request,
    /// after what came before it on its link.
    fn overtaken_request(&self, reply: &Item) -> Option<Vec<Ticket>> {
        let id = &reply.message()?.id;
        let asks = |item: &Item| {
            let request = item
                .message()
                .is_some_and(|message| message.kind == Kind::Request && message.id == *id);
            request && item.link != reply.link && item.pids == [None, reply.pids[READ]]
        };
        let (last, request) = self.outbox.items().take(LOOK_AHEAD).find(|(_, item)| asks(item))?;
        let before = self.outbox.items().take_while(|(ticket, _)| *ticket <= last);
        Some(
            before
                .filter(|(_, item)| item.link == request.link)
                .map(|(ticket, _)| ticket)
                .collect(),
        )
    }

    fn write(&mut self, ticket: Ticket, sink: &mut dyn Sink) -> io::Result<()> {
        match self.outbox.take(ticket) {
            Some(Entry::Item(item)) => {
                let (connections, processes) = (&mut self.connections, &mut self.processes);
                self.sessions.take(item, &mut Context { connections, processes, sink })
            }
            Some(Entry::Process(process)) => self.processes.update(*process, sink),
            Some(Entry::Renamed(pid, comm)) => {
                self.processes.rename(pid, comm);
                Ok(())
            }
            Some(Entry::Record(record)) => sink.put(*record),
            Some(Entry::Retire(id)) => {
                self.retire(id);
                Ok(())
            }
            None => Ok(()),
        }
    }
}

fn is_reply(entry: &Entry) -> bool {
    matches!(entry, Entry::Item(item) if item.message().is_some_and(|message| message.kind.is_reply()))
}
