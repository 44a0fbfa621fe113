//! Decides what each connection is worth to the kernel: room in the ring, a look at each call's start, or nothing.

use foldhash::{HashMap, HashSet};

use crate::live::engine::ids::ConnectionId;
use crate::live::engine::link::{Link, Output};
use crate::live::event::Policy;
use crate::protocol::{Access, Envelope, Fault, mcp};

/// A process that holds a link and is not traced has no exit event, so these sets are emptied at this size.
const MAX_PROCESSES: usize = 32768;

#[derive(Default)]
pub struct Triage {
    /// Every connection whose policy is not `Unknown`.
    policies: HashMap<ConnectionId, Policy>,
    changes: Vec<(ConnectionId, Policy)>,
    /// The processes that have been sent a request of MCP, and of another protocol, on a line transport.
    servers: HashSet<u32>,
    foreign_servers: HashSet<u32>,
    /// By process, its standard output if that is skimmed.
    skimmed_outputs: HashMap<u32, ConnectionId>,
    /// The connections that have ever been muted or skimmed, and how many of them there have been.
    dismissed: HashSet<ConnectionId>,
    dismissed_count: u64,
}

impl Triage {
    pub fn policy(&self, connection: ConnectionId) -> Policy {
        self.policies.get(&connection).copied().unwrap_or_default()
    }

    pub fn set(&mut self, connection: ConnectionId, policy: Policy) {
        let before = match policy {
            Policy::Unknown => self.policies.remove(&connection),
            _ => self.policies.insert(connection, policy),
        };
        if before.unwrap_or_default() != policy {
            log::debug!("connection {} is now {policy:?}", connection.0);
            self.changes.push((connection, policy));
        }
        if matches!(policy, Policy::Skim | Policy::Mute) {
            self.dismissed_count += u64::from(self.dismissed.insert(connection));
        }
    }

    pub fn take_changes(&mut self) -> Vec<(ConnectionId, Policy)> {
        std::mem::take(&mut self.changes)
    }

    pub fn dismissed_count(&self) -> u64 {
        self.dismissed_count
    }

    pub fn is_server(&self, pid: u32) -> bool {
        self.servers.contains(&pid)
    }

    /// Judges a connection by a message, unless it is known to carry MCP. Gives its policy.
    pub fn message(
        &mut self,
        link: &Link,
        access: Access,
        envelope: &Envelope,
        bytes: &[u8],
        faults: &[Fault],
    ) -> Policy {
        let (id, is_early) = (link.connection_id(), link.facts().messages[access] <= 2);
        let policy = self.policy(id);
        if policy == Policy::Mcp && !is_early || faults.contains(&Fault::NoiseBefore) {
            return policy;
        }
        let method = envelope.method.as_deref();
        let [reader, writer] =
            [Access::Read, Access::Write].map(|access| link.party(access).map(|party| party.pid));
        let is_foreign = match method {
            Some(method) => mcp::is_foreign(method, bytes),
            None => {
                let is_foreign_server =
                    |pid| self.foreign_servers.contains(&pid) && !self.is_server(pid);
                link.facts().output == Output::Standard && writer.is_some_and(is_foreign_server)
            }
        };
        if is_foreign && is_early && policy != Policy::Mcp && !link.is_http() {
            remember(&mut self.foreign_servers, reader.filter(|_| method.is_some()));
            self.set(id, Policy::Mute);
        } else if !is_foreign && method.is_none_or(|method| mcp::proves_mcp(method, bytes)) {
            self.set(id, Policy::Mcp);
            if link.is_stdio()
                && method.and_then(mcp::direction_of) == Some(mcp::Direction::ToServer)
            {
                self.found_server(reader);
            }
        }
        self.policy(id)
    }

    fn found_server(&mut self, pid: Option<u32>) {
        remember(&mut self.servers, pid);
        if let Some(output) = pid.and_then(|pid| self.skimmed_outputs.remove(&pid))
            && self.policy(output) == Policy::Skim
        {
            self.set(output, Policy::Mcp);
        }
    }

    /// Judges a connection that has carried much data and no message. What a server prints is always kept.
    pub fn bulk(&mut self, link: &Link) -> Policy {
        let id = link.connection_id();
        let printer = link.party(Access::Write).filter(|_| link.facts().output == Output::Standard);
        if self.policy(id) != Policy::Unknown {
        } else if printer.is_some_and(|party| self.is_server(party.pid)) {
            self.set(id, Policy::Mcp);
        } else {
            self.skimmed_outputs.extend(printer.map(|party| (party.pid, id)));
            self.set(id, Policy::Skim);
        }
        self.policy(id)
    }

    pub fn forget_process(&mut self, pid: u32) {
        self.servers.remove(&pid);
        self.foreign_servers.remove(&pid);
        self.skimmed_outputs.remove(&pid);
    }

    pub fn forget_connection(&mut self, connection: ConnectionId) {
        self.set(connection, Policy::Unknown);
        if self.dismissed.remove(&connection) {
            self.skimmed_outputs.retain(|_, output| *output != connection);
        }
    }
}

fn remember(processes: &mut HashSet<u32>, pid: Option<u32>) {
    if processes.len() >= MAX_PROCESSES {
        processes.clear();
    }
    processes.extend(pid);
}
