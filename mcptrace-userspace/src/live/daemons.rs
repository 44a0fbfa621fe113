//! Notices an untraced process that runs MCP servers on a target's behalf.
//!
//! Some agents are only a screen, and leave their servers to a daemon that outlives them. A capture of the screen alone
//! would have no call and seem complete. Only a process whose Unix socket a target has connected to is looked at.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mcptrace_common::{Object, kind};

use super::discover;
use super::event::split;
use crate::evidence::{Gap, GapReason, Process};

/// The most listeners that are kept.
const MAX_LISTENERS: usize = 256;
/// A daemon may start its servers at any time after the connection, so it is looked at again, less and less often.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Daemons(HashMap<u32, Listener>);

struct Listener {
    /// The first target that connected.
    client: Process,
    pause: Duration,
    /// When to look next; `None` once it has been reported.
    due: Option<Instant>,
}

impl Daemons {
    /// Takes an event of the probes.
    pub fn observe(&mut self, event: &[u8], is_target: impl Fn(u32) -> bool) {
        if !event.starts_with(&kind::OBJECT.to_ne_bytes()) {
            return;
        }
        let Some((object, _)) = split::<Object>(event) else { return };
        let (listener, pid) = (object.listener as u32, object.head.pid);
        let is_new = listener != 0 && !self.0.contains_key(&listener);
        if is_new && self.0.len() < MAX_LISTENERS && !is_target(listener) {
            let client = Process::running(pid).unwrap_or(Process { pid, ..Process::default() });
            self.0.insert(
                listener,
                Listener { client, pause: FIRST_PAUSE, due: Some(Instant::now()) },
            );
        }
    }

    /// Gives a gap for each daemon that has been found since the last call. The last call looks at every listener.
    pub fn look(&mut self, is_last: bool, is_target: impl Fn(u32) -> bool) -> Vec<Gap> {
        let (now, mut gaps) = (Instant::now(), Vec::new());
        self.0.retain(|pid, listener| {
            if !listener.due.is_some_and(|due| is_last || due <= now) {
                return true;
            }
            let Some(daemon) = Process::running(*pid).filter(|_| !is_target(*pid)) else {
                return false;
            };
            let mut servers = discover::servers_of(&daemon, &listener.client);
            servers.retain(|server| !is_target(server.pid));
            listener.due = servers.is_empty().then_some(now + listener.pause);
            listener.pause = LONGEST_PAUSE.min(listener.pause * 2);
            gaps.extend(listener.due.is_none().then(|| gap(&listener.client, &daemon, &servers)));
            true
        });
        gaps
    }
}

fn gap(client: &Process, daemon: &Process, servers: &[Process]) -> Gap {
    let mut names: Vec<_> = servers.iter().map(Process::label).collect();
    names.sort();
    names.dedup();
    names.truncate(4);
    let (name, pid) = (daemon.label(), daemon.pid);
    let by_name =
        if name.contains([' ', '/']) { String::new() } else { format!(" or --name {name}") };
    let client = Some(client.label()).filter(|label| !label.is_empty());
    let detail = format!(
        "{} talks to {name}[{pid}], which is not traced and runs MCP servers ({}); add --pid {pid}{by_name} to see \
         their messages",
        client.as_deref().unwrap_or("a target"),
        names.join(", ")
    );
    Gap { pid: Some(pid), ..Gap::new(GapReason::UntracedDaemon, detail) }
}
