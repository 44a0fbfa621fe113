//! The MCP calls and processes that failed, were slow or hung, each with what its processes were doing just then.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::anomalies::Subject;
use super::permissions::is_ordinary;
use super::rows::{Family, Seen, named};
use crate::analysis::calls::{Call, Outcome};
use crate::analysis::faults;
use crate::analysis::logs::{self, Logs};
use crate::analysis::masked::{Masked, masked};
use crate::analysis::recent::Recent;
use crate::analysis::roster::{Roster, is_abnormal};
use crate::analysis::secrets::Masker;
use crate::evidence::{Basis, Entry, Process, ProcessEvent, Record, Session, SessionId, Time};

const MAX_TROUBLES: usize = 2000;
const MAX_SESSIONS: usize = 20_000;
/// The latest failures, and as many waits, that are kept of each process together with its descendants.
const MAX_SUSPECTS: usize = 48;
/// How many ancestors a failure or a wait is kept for.
const MAX_ANCESTORS: usize = 6;
/// Starting takes healthy servers seconds. Clients give up on it after about this long.
const SLOW_START: Duration = Duration::from_secs(10);
/// What a process did this shortly before it failed may be why.
const LAST_MOMENTS: Duration = Duration::from_secs(2);

/// A failure or a wait, as its latest record has it.
#[derive(Clone)]
struct Suspect {
    subject: Subject,
    time: Time,
    /// For a wait: when it began, and whether it has yet to end.
    began: Option<Time>,
    is_ongoing: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Symptom {
    /// It gave an error or exited.
    Failed,
    /// It took long, or never ended.
    Stalled,
}

pub struct Trouble {
    pub symptom: Symptom,
    /// `None` for the command that the tracer started.
    pub session: Option<SessionId>,
    /// What went wrong, as a clause.
    pub effect: Masked,
    /// What the error and the server's standard error said.
    pub words: Masked,
    /// Whether it spans the start of a process, when programs look for many files that they do not need.
    pub is_at_start: bool,
    /// The earliest first.
    pub suspects: Vec<Subject>,
}

/// A session's server.
pub struct Server {
    pub name: Masked,
    /// Its command line or address, which stays the same when its client starts it again.
    pub place: Masked,
}

#[derive(Default)]
pub struct Troubles {
    slow: Duration,
    masker: Masker,
    pub list: Vec<Trouble>,
    pub servers: HashMap<SessionId, Server>,
    /// Whether any MCP server was seen or was surely meant to start.
    pub has_mcp: bool,
    /// The processes that ended abnormally.
    pub failed: Recent<u32, (), 4096>,
    pub overflow: u64,
    /// By pid, and by whether they are waits.
    suspects: Recent<(u32, bool), VecDeque<Suspect>, 2048>,
    roster: Roster,
    logs: Logs<Masked>,
    /// The tracer, and the command that it started.
    tracer: Option<u32>,
    command: Option<u32>,
}

impl Troubles {
    pub fn new(slow: Duration, masker: Masker) -> Self {
        Self { slow, masker, roster: Roster::new(masker), ..Self::default() }
    }

    pub fn observe(&mut self, entry: &Entry, family: &Family) {
        let crashed = self.roster.observe(&entry.record);
        match &entry.record {
            Record::Header(header) => self.tracer = header.tracer_pid,
            Record::Session(session) => self.session(session, family),
            Record::StartFailure(failure) => {
                self.has_mcp |= failure.basis.as_ref().is_some_and(|basis| *basis <= Basis::Command)
            }
            Record::Log(log) => self.logs.add(entry.seq, log, || logs::text(log, self.masker, 500)),
            Record::Process(process) if process.event == Some(ProcessEvent::Exit) => {
                self.exit(process, crashed.into_iter().next())
            }
            Record::Process(process) if process.ppid.is_some() && process.ppid == self.tracer => {
                self.command = Some(process.pid)
            }
            _ => {}
        }
    }

    pub fn add_activity(&mut self, seen: &Seen, family: &Family) {
        let record = seen.record;
        let Some(subject) = Subject::of(seen).filter(|_| !is_ordinary(record)) else { return };
        let wait = record.wait.as_deref();
        let (began, is_ongoing) = wait.map_or((None, false), |wait| (wait.began, wait.ongoing));
        let suspect = Suspect { subject, time: record.time, began, is_ongoing };
        for pid in family.line(record.pid).take(1 + MAX_ANCESTORS) {
            let latest = self.suspects.or_default(&(pid, wait.is_some()));
            latest.retain(|known| known.subject != suspect.subject);
            if latest.len() == MAX_SUSPECTS {
                let oldest_ended = latest.iter().position(|known| !known.is_ongoing);
                latest.remove(oldest_ended.unwrap_or(0));
            }
            latest.push_back(suspect.clone());
        }
    }

    pub fn add_call(&mut self, call: &Call) {
        self.roster.count(call);
        let Some((asked, lasted)) = call.time.zip(call.latency().or(call.waited)) else { return };
        let slow = if call.is_start_up() { self.slow.max(SLOW_START) } else { self.slow };
        let seconds = lasted.as_secs_f64();
        let (symptom, what) = match call.outcome {
            Some(outcome) if outcome.is_failure() => (Symptom::Failed, self.failure(call)),
            // A client that leaves early leaves calls open on healthy servers, and a crash is a trouble of its own.
            Some(Outcome::Unanswered | Outcome::Cancelled) if lasted >= self.slow => {
                (Symptom::Stalled, masked!("had no answer in {seconds:.1} s", seconds))
            }
            Some(Outcome::Ok) if lasted >= slow && call.task.is_none() => {
                (Symptom::Stalled, masked!("took {seconds:.1} s", seconds))
            }
            _ => return,
        };
        let server = call.server_pid.or(call.ends.as_ref().and_then(|ends| ends.server.pid));
        let since = if call.is("initialize") { Time(i64::MIN) } else { asked };
        let until = asked.shifted(lasted.as_nanos() as i64);
        let detail = call.detail.as_ref().map(|detail| self.masker.whole(detail));
        self.add(Trouble {
            symptom,
            session: call.session.clone(),
            effect: masked!("{call} {what}", call = named(call, self.masker), what),
            words: Masked::join(detail.iter().chain(self.logs.of(call)), "\n"),
            is_at_start: call.is_start_up(),
            suspects: server.map(|pid| self.between(pid, since, asked, until)).unwrap_or_default(),
        });
    }

    fn failure(&self, call: &Call) -> Masked {
        match &call.detail {
            Some(detail) => {
                masked!("failed: \"{detail}\"", detail = self.masker.start(detail, 160))
            }
            None => "failed".into(),
        }
    }

    fn session(&mut self, session: &Session, family: &Family) {
        self.has_mcp = true;
        let (end, masker) = (&session.server, self.masker);
        let command = end.pid.map(|pid| family.command(pid)).unwrap_or_default();
        let words: Vec<String> = command.iter().map(ToString::to_string).collect();
        let program = crate::evidence::names::program(&words);
        let name = end.name.as_deref().or(program.as_deref()).or(end.label()).unwrap_or("unknown");
        let place = end.address.as_ref().map_or(Masked::join(command, " "), |at| masker.name(at));
        if self.servers.len() < MAX_SESSIONS || self.servers.contains_key(&session.session) {
            self.servers.insert(session.session.clone(), Server { name: masker.name(name), place });
        }
    }

    fn exit(&mut self, exit: &Process, crashed: Option<SessionId>) {
        if !is_abnormal(exit) {
            return;
        }
        self.failed.put(exit.pid, ());
        if crashed.is_none() && self.command != Some(exit.pid) {
            return;
        }
        let time = exit.time.unwrap_or_default();
        let since = time.shifted(-(LAST_MOMENTS.as_nanos() as i64));
        let words = Masked::join(self.logs.take(crashed.as_ref(), Some(exit.pid), 0), "\n");
        let how = self.masker.whole(faults::exit(exit));
        self.add(Trouble {
            symptom: Symptom::Failed,
            session: crashed,
            effect: masked!("process {pid} {how}", pid = exit.pid, how),
            words,
            is_at_start: true,
            suspects: self.between(exit.pid, since, time, time),
        });
    }

    /// The failures of a process and its descendants from `since` on, and their waits that took a slow call's worth
    /// of the time from `asked` to `until`.
    fn between(&self, pid: u32, since: Time, asked: Time, until: Time) -> Vec<Subject> {
        let of = |waits| self.suspects.get(&(pid, waits)).into_iter().flatten();
        let failures = of(false).filter(|failure| failure.time >= since);
        let waits = of(true).filter(|wait| {
            let ended = if wait.is_ongoing { until } else { wait.time.min(until) };
            ended.since(wait.began.unwrap_or(asked).max(asked)) >= self.slow
        });
        failures.chain(waits).map(|suspect| suspect.subject.clone()).collect()
    }

    fn add(&mut self, trouble: Trouble) {
        let is_same = |known: &Trouble| {
            (&known.session, known.symptom) == (&trouble.session, trouble.symptom)
                && known.suspects == trouble.suspects
        };
        if self.list.iter().rev().take(32).any(is_same) {
            return;
        }
        if self.list.len() < MAX_TROUBLES { self.list.push(trouble) } else { self.overflow += 1 }
    }
}
