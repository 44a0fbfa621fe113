//! Failures wait here until it is clear whether they kept an MCP session from starting.
//!
//! A client may try again, or try another address or program, so nothing is written at once. A failure that nothing
//! ties to MCP waits until the capture ends, and is written only if the capture has nothing better to show.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::evidence::{Basis, Record, StartFailure, StartStep, Time, TlsFailure};

/// How long after its latest attempt a failure is written. A client waits longer between connections than launches.
const AFTER_LAUNCH: Duration = Duration::from_secs(1);
const AFTER_CONNECTION: Duration = Duration::from_secs(5);
/// A client that never stops trying is reported after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Beyond this many failures, further ones of the same standing are counted and dropped.
const MAX_FAILURES: usize = 256;
const MAX_CLIENTS: usize = 4096;

pub struct Failure {
    pub record: StartFailure,
    pub peer: Option<SocketAddr>,
    pub tls: Option<TlsFailure>,
    latest: Time,
    is_written: bool,
}

impl Failure {
    pub fn new(record: StartFailure, peer: Option<SocketAddr>, tls: Option<TlsFailure>) -> Self {
        let latest = record.time.unwrap_or_default();
        Self {
            record: StartFailure { attempts: 1, ..record },
            peer,
            tls,
            latest,
            is_written: false,
        }
    }

    /// Whether it has to wait for the end of the capture.
    fn is_unproven(&self) -> bool {
        self.record.basis.is_none()
    }

    fn repeats(&self, other: &Self) -> bool {
        let (a, b) = (&self.record, &other.record);
        let same_peer = match (self.peer, other.peer) {
            (Some(a), Some(b)) => is_same_service(a, b),
            (a, b) => a == b,
        };
        same_peer && (&a.step, &a.command, &a.path) == (&b.step, &b.command, &b.path)
    }

    fn write(&mut self, out: &mut Vec<Record>) {
        self.is_written = true;
        out.extend(self.tls.clone().map(Record::from));
        out.push(self.record.clone().into());
    }
}

/// `localhost` has an address in each family, and clients try both.
pub fn is_same_service(a: SocketAddr, b: SocketAddr) -> bool {
    a == b || a.port() == b.port() && a.ip().is_loopback() && b.ip().is_loopback()
}

#[derive(Default)]
pub struct Pending {
    failures: Vec<Failure>,
    /// Whether any server has answered a request.
    has_answer: bool,
    /// For each client: how many of its stdio servers have not answered yet.
    unanswered: HashMap<u32, u32>,
    /// The failures that were tied to MCP, and for which there was no room.
    pub dropped: u64,
}

impl Pending {
    pub fn add(&mut self, failure: Failure) {
        if let Some(known) = self.failures.iter_mut().find(|known| known.repeats(&failure)) {
            let attempts = known.record.attempts + 1;
            // Of two addresses, the one that refused says more than the one that has no route.
            let says_more = known.record.error.as_deref() != Some("ECONNREFUSED")
                && failure.record.error.as_deref() == Some("ECONNREFUSED");
            known.latest = failure.latest;
            if !known.is_written && (known.is_unproven() && !failure.is_unproven() || says_more) {
                *known = failure;
            }
            known.record.attempts = attempts;
            return;
        }
        let is_like = |known: &Failure| known.is_unproven() == failure.is_unproven();
        if self.failures.iter().filter(|known| is_like(known)).count() >= MAX_FAILURES {
            let spare =
                |known: &Failure| is_like(known) && (known.is_written || known.is_unproven());
            match self.failures.iter().position(spare) {
                Some(oldest) => drop(self.failures.remove(oldest)),
                None => return self.dropped += 1,
            }
        }
        self.failures.push(failure);
    }

    /// Forgets failures that were made good.
    pub fn cancel(&mut self, is_made_good: impl Fn(&Failure) -> bool) {
        self.failures.retain(|failure| !is_made_good(failure));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Failure> {
        self.failures.iter()
    }

    /// A client has sent its first request to a stdio server.
    pub fn asked(&mut self, client: u32) {
        if self.unanswered.len() < MAX_CLIENTS {
            *self.unanswered.entry(client).or_default() += 1;
        }
    }

    /// A server has given its first answer. `client` is set where [`Self::asked`] was called.
    pub fn answered(&mut self, client: Option<u32>) {
        self.has_answer = true;
        if let Some(client) = client
            && let Some(count) = self.unanswered.remove(&client).filter(|count| *count > 1)
        {
            self.unanswered.insert(client, count - 1);
        }
    }

    pub fn release(&mut self, now: Time, out: &mut Vec<Record>) {
        for failure in self.failures.iter_mut().filter(|it| !it.is_written && !it.is_unproven()) {
            let wait = if failure.peer.is_some() { AFTER_CONNECTION } else { AFTER_LAUNCH };
            let first = failure.record.time.unwrap_or_default();
            if now.since(failure.latest) >= wait || now.since(first) >= LONGEST_WAIT {
                failure.write(out);
            }
        }
    }

    /// Writes what is left. On a whole host, where most processes have nothing to do with MCP, only what is tied to it.
    pub fn finish(&mut self, is_whole_host: bool, out: &mut Vec<Record>) {
        let proven = self.failures.iter().filter(|failure| !failure.is_unproven());
        let troubled: HashSet<u32> = proven
            .map(|failure| failure.record.pid)
            .chain(self.unanswered.keys().copied())
            .collect();
        for failure in self.failures.iter_mut().filter(|failure| !failure.is_written) {
            let is_local = failure.peer.is_none_or(|peer| peer.ip().is_loopback());
            let is_troubled = troubled.contains(&failure.record.pid);
            if failure.is_unproven() && !is_whole_host {
                let is_tls = failure.record.step == Some(StartStep::Tls);
                failure.record.basis = match (self.has_answer, is_troubled) {
                    (_, true) => (is_local || is_tls).then_some(Basis::OtherFailures),
                    (false, false) => Some(Basis::NoSession),
                    (true, false) => None,
                };
            }
            if !failure.is_unproven() {
                failure.write(out);
            }
        }
    }
}
