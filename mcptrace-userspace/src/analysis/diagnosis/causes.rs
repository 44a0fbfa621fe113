//! What stands out in a diagnosis, each as one sentence.

use std::collections::BTreeMap;

use serde::Serialize;

use super::files::name;
use super::permissions::Failure;
use super::{Diagnosis, Focus, Origin};
use crate::analysis::masked::Masked;
use crate::analysis::secrets::Masker;
use crate::evidence::activity::{Denial, NO_REPLY, Op, Wait, WaitKind, Way, from_milliseconds};

#[derive(Debug, Serialize)]
pub struct Cause {
    pub focus: Focus,
    pub summary: Masked,
    #[serde(flatten)]
    pub origin: Origin,
}

/// What happened during an MCP call comes first.
pub fn of(diagnosis: &Diagnosis, masker: Masker) -> Vec<Cause> {
    let mut causes = Vec::new();
    let mut add = |focus, summary: String, origin: &Origin| {
        causes.push(Cause { focus, summary: masker.whole(summary), origin: origin.clone() })
    };
    for slow in diagnosis.freeze.iter().flat_map(|freeze| &freeze.slow).filter(|slow| !slow.idle) {
        let subject = slow.peer.as_deref().or(slow.path.as_deref());
        let what = waiting(&slow.wait, slow.call.as_deref(), subject, slow.duration_ms);
        add(Focus::Freeze, format!("{}[{}] {what}", slow.comm, slow.pid), &slow.origin);
    }
    let mut searches = BTreeMap::<_, Vec<&Failure>>::new();
    for failure in diagnosis.permissions.iter().flatten().filter(|failure| !failure.ordinary) {
        // Programs ask whether a file exists all the time, and it is news only if a call depended on it.
        let only_asked = failure.op == Some(Op::Probe)
            && failure.error == "ENOENT"
            && !failure.origin.has_call();
        if let Some(path) = failure.path.as_deref().filter(|_| failure.is_search()) {
            searches.entry(name(path)).or_default().push(failure);
        } else if !only_asked {
            add(Focus::Permissions, failed(failure), &failure.origin);
        }
    }
    for (name, misses) in searches {
        let summary = match misses.as_slice() {
            [only] => failed(only),
            _ => format!("{name} is in none of the {} folders searched: ENOENT", misses.len()),
        };
        add(Focus::Permissions, summary, &misses[0].origin);
    }
    if let Some(network) = &diagnosis.network {
        for peer in network.peers.iter().filter(|peer| peer.has_failed()) {
            let unanswered =
                (peer.unanswered > 0).then(|| "timed out, with no answer from the peer".into());
            let what: Vec<_> =
                peer.errors.keys().map(|error| explained(error)).chain(unanswered).collect();
            let known_as = peer.names.first().map(|name| format!(" ({name})")).unwrap_or_default();
            add(
                Focus::Network,
                format!("connection to {}{known_as}: {}", peer.peer, what.join(", ")),
                &peer.origin,
            );
        }
        // A resolver tries a name under each search domain, and all but one try may fail.
        let answered = network.dns.iter().filter(|row| !row.answers.is_empty());
        let first_label = |name: &str| name.split('.').next().map(String::from);
        let resolved: std::collections::HashSet<_> =
            answered.map(|row| first_label(&row.name)).collect();
        for row in network.dns.iter().filter(|row| !row.errors.is_empty()) {
            if row.errors.keys().any(|error| *error != "NXDOMAIN")
                || !resolved.contains(&first_label(&row.name))
            {
                let what: Vec<_> = row.errors.keys().map(|error| explained(error)).collect();
                let summary = format!(
                    "DNS for {} at {}: {}",
                    row.name,
                    Masked::join(&row.servers, ", "),
                    what.join(", ")
                );
                add(Focus::Network, summary, &row.origin);
            }
        }
    }
    causes.sort_by_key(|cause| !cause.origin.has_call());
    causes
}

fn failed(failure: &Failure) -> String {
    let path = failure.path.as_ref().map(|path| format!(" {path}")).unwrap_or_default();
    let why =
        failure.denial.as_ref().map(|denial| format!("; {}", refusal(denial))).unwrap_or_default();
    format!("{}{path}: {}{why}", verb(failure.op.as_ref(), &failure.call), failure.error)
}

/// The word for what a call did.
pub fn verb<'a>(op: Option<&'a Op>, call: &'a str) -> &'a str {
    match op {
        None | Some(Op::Probe | Op::Change) => call,
        Some(op) => op.as_str(),
    }
}

/// Such as `user nobody may not search /srv (owner root:root, mode 0700)`.
pub fn refusal(denial: &Denial) -> String {
    let user = format!("user {}", denial.user.clone().unwrap_or_else(|| denial.uid.to_string()));
    let Denial {
        component: Some(component),
        owner: Some(owner),
        group: Some(group),
        mode: Some(mode),
        ..
    } = denial
    else {
        return format!("as {user}");
    };
    let facts = format!("(owner {owner}:{group}, mode {mode})");
    match &denial.lacks {
        Some(right) => format!("{user} may not {right} {component} {facts}"),
        None => format!("as {user}, and not for the mode of {component} {facts}"),
    }
}

/// An error's name, with its meaning where that is about the network.
fn explained(error: &str) -> String {
    let meaning = match error {
        "ECONNREFUSED" => "refused",
        "ETIMEDOUT" => "timed out",
        "ECONNRESET" | "EPIPE" => "reset by the peer",
        "ENETUNREACH" | "EHOSTUNREACH" => "unreachable",
        "NXDOMAIN" => "no such name",
        "SERVFAIL" => "the server failed",
        NO_REPLY => return "no reply".into(),
        _ => return error.into(),
    };
    format!("{error} ({meaning})")
}

/// Such as `blocked 12 s writing to standard error, a pipe that pid 4242 holds and does not read`.
pub fn waiting(wait: &Wait, call: Option<&str>, subject: Option<&str>, duration_ms: f64) -> String {
    let least = if wait.before_attach { "at least " } else { "" };
    let seconds = |milliseconds| format!("{:.1} s", from_milliseconds(milliseconds).as_secs_f64());
    let time = format!("{least}{}", seconds(duration_ms));
    let holder = wait.holder.as_ref().map(|holder| format!("pid {} ({})", holder.pid, holder.comm));
    let other = holder.as_deref().unwrap_or("another process");
    let subject = match (wait.fd, subject) {
        (_, Some(subject)) => subject.into(),
        (Some(0), _) => "standard input".into(),
        (Some(1), _) => "standard output".into(),
        (Some(2), _) => "standard error".into(),
        (Some(fd), _) => format!("descriptor {fd}"),
        (None, None) => String::new(),
    };
    let call = call.unwrap_or("a call");
    let what = match (&wait.kind, &wait.way) {
        (WaitKind::Busy, _) => {
            let (cpu, state) =
                (seconds(wait.cpu_ms.unwrap_or(0.0)), if wait.ongoing { "is" } else { "was" });
            return format!(
                "{state} in a busy loop: it ran for {time} without waiting, and used {cpu} of processor time"
            );
        }
        (WaitKind::Stopped, _) => "by a stop signal or a debugger".into(),
        (WaitKind::Pipe, Some(Way::Write)) => {
            format!("writing to {subject}, a pipe that {other} holds and does not read")
        }
        (WaitKind::Pipe, Some(Way::Read)) => {
            format!("reading from {subject}, a pipe that {other} holds and does not write")
        }
        (WaitKind::Pipe, _) => {
            format!("in {call} on {subject}, a pipe whose other end is not open")
        }
        (WaitKind::Lock, _) if wait.fd.is_some() => {
            format!("waiting for a lock on {subject}, which {other} holds")
        }
        (WaitKind::Lock, _) => "waiting for a lock or a condition in its own memory".into(),
        (WaitKind::Child, _) => holder.map_or("waiting for a child".into(), |child| {
            format!("waiting for its child, {child}")
        }),
        (WaitKind::Sleep, _) => "sleeping".into(),
        (WaitKind::Events, _) => "in its event loop, waiting for a timer or an event".into(),
        (WaitKind::Input, _) => "waiting for input".into(),
        (_, Some(Way::Connect)) => format!("connecting to {subject}"),
        (WaitKind::Network, Some(Way::Read)) => format!("waiting for {subject} to answer"),
        (_, Some(Way::Read)) => format!("reading from {subject}"),
        (_, Some(Way::Write)) => format!("writing to {subject}"),
        _ if subject.is_empty() => format!("in {call}"),
        _ => format!("in {call} on {subject}"),
    };
    format!("{} blocked {time} {what}", if wait.ongoing { "is" } else { "was" })
}
