//! Slow and blocked calls, told apart from the waits of a process that has nothing to do.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::Serialize;
use serde_with::skip_serializing_none;

use super::network;
use super::rows::{Family, Origin, Rows, Seen};
use crate::analysis::masked::Masked;
use crate::evidence::Time;
use crate::evidence::activity::{Op, Wait, WaitKind, Way, from_milliseconds, milliseconds};

/// The processor time past which a stretch of running that ended, outside any call, is more than a start-up.
pub(super) const LONG_RUN: Duration = Duration::from_secs(5);
const LONGEST: usize = 10;

#[derive(Debug, Serialize)]
pub struct Freeze {
    /// Those still going on first, then the longest. The waits of idle threads come last.
    pub slow: Vec<Slow>,
    /// The longest calls that were not idle, slow or not.
    pub longest: Vec<Longest>,
    /// Milliseconds by kind, summed over the threads, without `idle_ms`.
    pub blocked_ms: BTreeMap<WaitKind, f64>,
    pub idle_ms: f64,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Slow {
    pub pid: u32,
    pub comm: Masked,
    pub call: Option<Masked>,
    pub duration_ms: f64,
    pub path: Option<Masked>,
    pub peer: Option<Masked>,
    #[serde(flatten)]
    pub wait: Wait,
    /// Whether the thread only waited for work.
    pub idle: bool,
    #[serde(flatten)]
    pub origin: Origin,
}

#[derive(Debug, Serialize)]
pub struct Longest {
    pub pid: u32,
    pub call: Masked,
    pub kind: WaitKind,
    pub duration_ms: f64,
}

#[derive(Default)]
struct Short {
    total_ms: f64,
    longest_ms: f64,
}

pub(super) struct Table {
    threshold: Duration,
    /// By process, thread and start.
    slow: Rows<(u32, Option<u32>, Option<Time>), Option<Slow>>,
    /// By process, call, kind, and whether the thread was idle.
    short: Rows<(u32, Masked, WaitKind, bool), Short>,
}

/// Whether a thread waits as threads do that have no work, as far as its own record shows.
pub fn is_parked(pid: u32, wait: &Wait, in_call: bool) -> bool {
    let is_worker = wait.thread != Some(pid);
    match wait.kind {
        WaitKind::Input | WaitKind::Events => true,
        WaitKind::Lock => is_worker && wait.fd.is_none(),
        WaitKind::Sleep | WaitKind::Child => is_worker && !in_call,
        WaitKind::Pipe if is_worker && wait.way != Some(Way::Write) && wait.fd.is_some() => {
            !in_call || wait.holder.as_ref().is_none_or(|holder| holder.pid == pid)
        }
        _ => false,
    }
}

impl Table {
    pub fn new(threshold: Duration) -> Self {
        Self { threshold, slow: Rows::default(), short: Rows::default() }
    }

    pub fn add(&mut self, seen: &Seen, network: &network::Table) {
        let record = seen.record;
        let Some(wait) = record.wait.as_deref() else { return };
        if record.op == Some(Op::Slow) && record.duration() >= self.threshold {
            return self.add_slow(seen, wait.clone(), network);
        }
        let key = (
            record.pid,
            seen.call().unwrap_or_default(),
            wait.kind.clone(),
            is_parked(record.pid, wait, false),
        );
        let counts = !wait.ongoing && !matches!(wait.kind, WaitKind::Busy | WaitKind::Unknown);
        if let Some(short) = counts.then(|| self.short.row(key)).flatten() {
            short.total_ms += record.duration_ms.unwrap_or(0.0);
            short.longest_ms =
                short.longest_ms.max(wait.longest_ms.or(record.duration_ms).unwrap_or(0.0));
        }
    }

    fn add_slow(&mut self, seen: &Seen, mut wait: Wait, network: &network::Table) {
        let record = seen.record;
        let Some(row) = self.slow.row((record.pid, wait.thread, wait.began)) else { return };
        // A wait that a request has just ended did not hold that request up, and a server's start-up is no fault.
        let held_up = seen.calls.iter().copied().filter(|call| {
            let needed = match wait.kind {
                WaitKind::Busy if call.is_start_up() => return false,
                // Work that was under way already is, as a rule, the rest of the start-up.
                WaitKind::Busy if wait.began < call.time => self.threshold.max(LONG_RUN),
                _ => self.threshold,
            };
            call.time.is_some_and(|asked| record.time.since(asked) >= needed)
        });
        let calls: Vec<_> = held_up.collect();
        let earlier = row.take();
        let mut origin = earlier.as_ref().map(|slow| slow.origin.clone()).unwrap_or_default();
        origin.add(&Seen { calls: &calls, ..*seen });
        let mut peer = seen.peer.clone();
        let is_loop = wait.kind == WaitKind::Events && wait.thread == Some(record.pid);
        if let Some(awaited) = network.awaited(record.pid).filter(|_| is_loop) {
            (wait.kind, wait.way, peer) =
                (WaitKind::Network, Some(Way::Read), Some(awaited.clone()));
        }
        let (pid, call, path) = (record.pid, seen.call(), seen.path.clone());
        let duration_ms = milliseconds(record.duration());
        *row = Some(Slow {
            pid,
            comm: Masked::default(),
            call,
            duration_ms,
            path,
            peer,
            wait,
            idle: false,
            origin,
        });
    }

    pub fn overflow(&self) -> u64 {
        self.slow.overflow + self.short.overflow
    }

    pub fn finish(self, family: &Family) -> Freeze {
        let mut slow: Vec<_> = self.slow.rows.into_values().flatten().collect();
        judge(&mut slow, family);
        slow.sort_by(|a, b| {
            (a.idle, !a.wait.ongoing)
                .cmp(&(b.idle, !b.wait.ongoing))
                .then(b.duration_ms.total_cmp(&a.duration_ms))
        });
        let mut freeze = Freeze {
            slow: Vec::new(),
            longest: Vec::new(),
            blocked_ms: BTreeMap::new(),
            idle_ms: 0.0,
        };
        for row in &slow {
            if let Some(call) = row.call.clone() {
                let longest = Longest {
                    pid: row.pid,
                    call,
                    kind: row.wait.kind.clone(),
                    duration_ms: row.duration_ms,
                };
                freeze.count(longest, row.duration_ms, row.idle);
            }
        }
        for ((pid, call, kind, idle), short) in self.short.rows {
            freeze.count(
                Longest { pid, call, kind, duration_ms: short.longest_ms },
                short.total_ms,
                idle,
            );
        }
        freeze.longest.sort_by(|a, b| b.duration_ms.total_cmp(&a.duration_ms));
        freeze.longest.truncate(LONGEST);
        Freeze { slow, ..freeze }
    }
}

impl Freeze {
    fn count(&mut self, longest: Longest, total_ms: f64, idle: bool) {
        let sum = if idle {
            &mut self.idle_ms
        } else {
            self.blocked_ms.entry(longest.kind.clone()).or_default()
        };
        *sum = milliseconds(from_milliseconds(*sum + total_ms));
        self.longest.extend((!idle).then_some(longest));
    }
}

/// Decides which waits are idle, which takes the other threads and processes into account.
fn judge(rows: &mut [Slow], family: &Family) {
    let awaits_requests = |row: &&Slow| {
        row.wait.kind == WaitKind::Input
            || row.wait.kind == WaitKind::Events && row.wait.way == Some(Way::Read)
    };
    let listening: HashSet<_> = rows.iter().filter(awaits_requests).map(|row| row.pid).collect();
    let servers = rows
        .iter()
        .map(|row| row.pid)
        .filter(|pid| listening.contains(pid) || family.is_server(*pid));
    let wrappers: HashSet<_> = servers.flat_map(|pid| family.line(pid).skip(1)).collect();
    for row in rows.iter_mut() {
        let (wait, in_call) = (&row.wait, row.origin.has_call());
        let on_server =
            |pid| listening.contains(&pid) || wrappers.contains(&pid) || family.is_server(pid);
        row.comm = family.comm(row.pid);
        row.idle = is_parked(row.pid, wait, in_call)
            || match wait.kind {
                WaitKind::Lock => wait.fd.is_none() && listening.contains(&row.pid),
                WaitKind::Child => !in_call && wrappers.contains(&row.pid),
                WaitKind::Pipe if wait.way == Some(Way::Read) => {
                    !in_call && wait.holder.as_ref().is_some_and(|holder| on_server(holder.pid))
                }
                WaitKind::Busy => {
                    !in_call
                        && !wait.ongoing
                        && from_milliseconds(wait.cpu_ms.unwrap_or(0.0)) < LONG_RUN
                }
                _ => false,
            };
    }
    // Where nothing else explains a slow call, that its server's main thread sat waiting is the answer.
    let mut explained: HashSet<_> = rows
        .iter()
        .filter(|row| !row.idle)
        .flat_map(|row| row.origin.all_calls().cloned())
        .collect();
    for row in rows.iter_mut().rev().filter(|row| row.idle && row.wait.thread == Some(row.pid)) {
        if matches!(row.wait.kind, WaitKind::Events | WaitKind::Lock | WaitKind::Input) {
            let unexplained =
                row.origin.all_calls().filter(|call| explained.insert((*call).clone())).count();
            row.idle = unexplained == 0;
        }
    }
}
