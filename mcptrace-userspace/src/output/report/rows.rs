//! The calls and sessions of the page, within a size that a browser opens quickly.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::analysis::calls::{Call, Outcome};
use crate::analysis::envelope::Citation;
use crate::analysis::faults::explain;
use crate::analysis::logs;
use crate::analysis::masked::{Masked, masked};
use crate::analysis::provenance::Provenance;
use crate::analysis::roster::Server;
use crate::analysis::secrets::Masker;
use crate::analysis::show::{captured, gist};
use crate::evidence::activity::Activity;
use crate::evidence::memory::Location;
use crate::evidence::{End, Entry, Message, Record, Session, SessionId, Time};
use crate::output::activity;
use crate::output::text::{self, Counted, count};

/// The characters kept of a message: many until [`TEXT_BUDGET`] is spent, then few.
const LONG: usize = 8_000;
const SHORT: usize = 200;
const TEXT_BUDGET: usize = 16 << 20;
/// The records on the page. Past the first figure, only what went wrong is added, up to the second.
const MAX_RECORDS: [usize; 2] = [150_000, 180_000];
const MAX_PARTS: usize = 200;
const MAX_SESSIONS: usize = 500;

/// One record under a row.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize)]
struct Part {
    seq: u64,
    /// The file that `seq` counts in, where that is not its capture's first.
    file: Option<Arc<str>>,
    label: Masked,
    text: Masked,
    /// For the part that opens a row: what its one line shows.
    gist: Option<Masked>,
    /// The bytes of the whole, where `text` is only its start.
    cut_from: Option<usize>,
    note: Option<Masked>,
}

/// A call, or a record that belongs to none.
#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Row {
    /// An index into the inputs.
    input: usize,
    #[serde(skip)]
    seq: u64,
    /// The record that ended it, where that is none of its parts.
    end: Option<Citation>,
    /// Milliseconds since the epoch, and how many it took or waited.
    time: Option<f64>,
    took: Option<f64>,
    session: Option<Masked>,
    id: Option<Masked>,
    title: Masked,
    outcome: &'static str,
    parts: Vec<Part>,
}

#[derive(Default, Serialize)]
struct SessionRow {
    input: usize,
    session: Masked,
    transport: Masked,
    client: Masked,
    server: Masked,
    revision: Masked,
    calls: u64,
    failed: u64,
    unanswered: u64,
}

#[derive(Default, Serialize)]
pub struct Kept {
    inputs: Vec<Arc<str>>,
    messages: u64,
    gaps: u64,
    lost_bytes: u64,
    sessions: Vec<SessionRow>,
    rows: Vec<Row>,
}

#[derive(Default)]
pub struct Rows {
    masker: Masker,
    kept: Kept,
    from: Provenance,
    /// The parts of open calls, by the call's `seq`.
    open: HashMap<u64, Vec<Part>>,
    sessions: BTreeMap<(usize, SessionId), usize>,
    text: usize,
    records: usize,
    cut: u64,
    left_out: u64,
    more_sessions: bool,
}

impl Rows {
    pub fn new(masker: Masker) -> Self {
        Self { masker, ..Self::default() }
    }

    pub fn begin(&mut self, from: &Provenance) {
        self.kept.inputs.push(from.name().clone());
        self.from = from.clone();
    }

    fn input(&self) -> usize {
        self.kept.inputs.len() - 1
    }

    fn word(&self, text: &str) -> Masked {
        self.masker.name(text)
    }

    /// Milliseconds since the epoch, by the system's clock.
    fn time(&self, seq: u64, time: Time) -> f64 {
        (self.from.wall_time(seq, time).0 / 1000) as f64 / 1e3
    }

    /// A part that has only its place.
    fn part_at(&self, seq: u64) -> Part {
        let Citation { input, seq } = self.from.cite(seq);
        Part { seq, file: Some(input).filter(|file| file != self.from.name()), ..Part::default() }
    }

    pub fn record(&mut self, from: &Provenance, entry: &Entry, call: Option<&Call>) {
        let (session, title, part) = match (&entry.record, call) {
            (Record::ClockStep(step), _) => {
                self.from = from.clone();
                let text = masked!("by {seconds:+.3} s", seconds = step.step_ns as f64 / 1e9);
                (&None, "the system's clock was set", self.sentence(entry, text))
            }
            (Record::Log(log), _) => {
                let text = logs::text(log, self.masker, LONG);
                (&log.session, "standard error", self.sentence(entry, text))
            }
            (Record::StartFailure(failure), _) => {
                let text = Server::never_started(failure, self.masker).sentence();
                (&None, "a server that did not start", self.sentence(entry, text))
            }
            (Record::HttpError(page), _) => {
                (&page.session, "an HTTP error page", self.part(entry, "error page"))
            }
            (Record::Message(message), Some(call)) => {
                self.kept.messages += 1;
                let faults =
                    message.faults.iter().map(|fault| masked!("It {what}.", what = explain(fault)));
                let notes = faults.chain(copies(&message.locations, self.masker));
                let notes = notes.chain(self.crossing(message, call));
                let note = Some(Masked::join(notes, " ")).filter(|note| !note.is_empty());
                return self
                    .attach(call.seq, Part { note, ..self.part(entry, message.kind.as_str()) });
            }
            (Record::Session(session), _) => return self.session(session),
            (Record::Noise(noise), _) => {
                (&noise.session, "text that is no message", self.part(entry, "noise"))
            }
            (Record::Fragment(piece), _) => (
                &piece.session,
                "a piece of a message",
                Part {
                    note: copies(&piece.locations, self.masker),
                    ..self.part(entry, "fragment")
                },
            ),
            (Record::Gap(gap), _) => {
                self.kept.gaps += 1;
                self.kept.lost_bytes = self.kept.lost_bytes.saturating_add(gap.bytes.unwrap_or(0));
                let text = self.masker.start(&gap.detail, LONG);
                (&gap.session, gap.reason.as_str(), self.sentence(entry, text))
            }
            _ => return,
        };
        let row = Row {
            seq: entry.seq,
            time: entry.record.time().map(|time| self.time(entry.seq, time)),
            session: session.as_deref().map(|session| self.word(session)),
            title: self.word(title),
            outcome: entry.record.tag(),
            parts: vec![part],
            ..Row::default()
        };
        self.keep(row, !matches!(entry.record, Record::Log(_)));
    }

    /// The other side of a call that crossed a bridge or proxy.
    fn crossing(&self, message: &Message, call: &Call) -> Option<Masked> {
        let side = message.forwards.as_deref().or(call.inner.as_ref().map(|inner| &inner.first))?;
        let (session, id) = (self.word(&side.session), self.word(side.id.token()));
        Some(match call.time_between().map(text::duration) {
            Some(between) => {
                masked!(
                    "It was passed on as {session} #{id}, with {between} in between.",
                    session,
                    id,
                    between
                )
            }
            None => message
                .forwards
                .as_ref()
                .map(|_| masked!("It passes on {session} #{id}.", session, id))?,
        })
    }

    /// The part of a record that one line describes.
    fn sentence(&self, entry: &Entry, text: Masked) -> Part {
        let (label, gist) = (entry.record.tag().into(), Some(text.shortened(SHORT)));
        Part { label, gist, text, ..self.part_at(entry.seq) }
    }

    fn part(&self, entry: &Entry, label: &str) -> Part {
        let bytes = captured(&entry.record).unwrap_or_default();
        let text = self.masker.start(bytes, if self.text < TEXT_BUDGET { LONG } else { SHORT });
        let gist = match &entry.record {
            Record::Message(message) if message.kind.is_reply() && message.locations.is_empty() => {
                None
            }
            Record::Message(message) => gist(message),
            _ => Some(bytes),
        };
        let gist = gist.map(|gist| self.masker.start(gist, 100));
        let cut_from =
            Some(bytes.len()).filter(|_| text.ends_with('…') && !bytes.ends_with("…".as_bytes()));
        Part { label: self.word(label), text, gist, cut_from, ..self.part_at(entry.seq) }
    }

    fn attach(&mut self, call: u64, part: Part) {
        let parts = self.open.entry(call).or_default();
        // The last place is kept for the latest, which in the end is the reply.
        if parts.len() >= MAX_PARTS {
            parts.pop();
            self.left_out += 1;
        }
        parts.push(part);
    }

    pub fn activity(&mut self, seq: u64, activity: &Activity, calls: &[&Call]) {
        let Some(line) = activity::describe(activity, !calls.is_empty(), self.masker) else {
            return;
        };
        let part = Part { label: "activity".into(), text: line.text, ..self.part_at(seq) };
        let note = (calls.len() > 1).then(|| {
            masked!(
                "{count} calls were open, and any of them may have caused this.",
                count = calls.len()
            )
        });
        for call in calls.iter().take(16) {
            self.attach(call.seq, Part { note: note.clone(), ..part.clone() });
        }
        if calls.is_empty() && line.stands_out {
            let row = Row {
                seq,
                time: Some(self.time(seq, activity.time)),
                title: masked!("process {pid}, outside any call", pid = activity.pid),
                outcome: "activity",
                parts: vec![Part { gist: Some(part.text.clone()), ..part }],
                ..Row::default()
            };
            self.keep(row, line.failed);
        }
    }

    pub fn call(&mut self, call: &Call) {
        let end = call.ending.map(|ending| ending.seq);
        let mut parts = self.open.remove(&call.seq).unwrap_or_default();
        parts.extend(
            end.filter(|_| call.from_memory)
                .and_then(|reply| self.open.remove(&reply))
                .unwrap_or_default(),
        );
        let (failed, unanswered) = (call.has_failed(), call.outcome == Some(Outcome::Unanswered));
        let place = call
            .session
            .clone()
            .and_then(|session| self.sessions.get(&(self.input(), session)).copied());
        if let Some(place) = place.filter(|_| call.is_request()) {
            let session = &mut self.kept.sessions[place];
            session.calls += 1;
            session.failed += u64::from(failed);
            session.unanswered += u64::from(unanswered);
        }
        let is_own_reply = call.task.is_none() && call.outcome == Some(Outcome::Ok);
        let stray = call.method.is_none() && !call.from_memory;
        let row = Row {
            seq: call.seq,
            end: end.filter(|_| !is_own_reply).map(|end| self.from.cite(end)),
            time: call.time.map(|time| self.time(call.seq, time)),
            took: call.latency().or(call.waited).map(|took| took.as_micros() as f64 / 1e3),
            session: call.session.as_deref().map(|session| self.word(session)),
            id: call.id.as_ref().map(|id| self.word(id.token())),
            title: call.title(self.masker),
            outcome: if stray {
                "stray"
            } else {
                call.outcome.map_or("notification", Outcome::as_str)
            },
            parts,
            ..Row::default()
        };
        self.keep(row, failed || unanswered || stray);
    }

    fn keep(&mut self, row: Row, went_wrong: bool) {
        if self.records >= MAX_RECORDS[usize::from(went_wrong)] {
            return self.left_out += row.parts.len() as u64;
        }
        self.records += row.parts.len();
        self.text += row.parts.iter().map(|part| part.text.len()).sum::<usize>();
        self.cut += row.parts.iter().filter(|part| part.cut_from.is_some()).count() as u64;
        self.kept.rows.push(Row { input: self.input(), ..row });
    }

    fn session(&mut self, session: &Session) {
        let key = (self.input(), session.session.clone());
        if !self.sessions.contains_key(&key) {
            if self.sessions.len() >= MAX_SESSIONS {
                return self.more_sessions = true;
            }
            self.sessions.insert(key.clone(), self.kept.sessions.len());
            self.kept.sessions.push(SessionRow {
                input: key.0,
                session: self.masker.name(&key.1),
                ..SessionRow::default()
            });
        }
        let (client, server) = (self.end(&session.client), self.end(&session.server));
        let revision = self.word(session.revision.as_deref().unwrap_or_default());
        let transport =
            self.word(session.transport.as_ref().map_or("", |transport| transport.as_str()));
        let row = &mut self.kept.sessions[self.sessions[&key]];
        (row.client, row.server, row.revision) = (client, server, revision);
        row.transport =
            masked!("{transport}{tls}", transport, tls = if session.tls { "+tls" } else { "" });
    }

    fn end(&self, end: &End) -> Masked {
        let process = end.pid.map(|pid| {
            format!("{}[{pid}]", end.program.as_deref().or(end.comm.as_deref()).unwrap_or("pid"))
        });
        let words = [&end.name, &end.version, &process, &end.address].into_iter().flatten();
        Masked::join(words.map(|word| self.word(word)), " ")
    }

    /// What the page holds, and sentences on what it does not.
    pub fn finish(mut self) -> (Kept, Vec<String>) {
        self.kept.rows.sort_by_key(|row| (row.input, row.seq));
        let lengths = if self.text < TEXT_BUDGET {
            LONG.to_string()
        } else {
            format!("{LONG}, and later {SHORT},")
        };
        let notes = [
            (self.cut > 0).then(|| format!("{} cut to the first {lengths} characters; search sees only those.", count(self.cut, "message"))),
            (self.left_out > 0).then(|| format!("{} left out of the timeline and the list; the findings and the figures cover them.", count(self.left_out, "record"))),
            self.more_sessions.then(|| format!("Only the first {MAX_SESSIONS} sessions are listed.")),
        ];
        (self.kept, notes.into_iter().flatten().collect())
    }
}

/// Where the first copy in memory is.
fn copies(locations: &[Location], masker: Masker) -> Option<Masked> {
    let first = locations.first()?;
    let facts = [
        first.pid.map(|pid| masked!("pid {pid}", pid)),
        first.virtual_address.map(|address| masked!("address {address}", address)),
        first.file_offset.map(|offset| masked!("file offset {offset}", offset)),
        Some(masker.name(first.encoding.as_str())),
    ];
    let (places, facts) = (Counted(locations.len() as u64, "place"), facts.into_iter().flatten());
    Some(masked!(
        "In memory at {places}, first: {facts}.",
        places,
        facts = Masked::join(facts, ", ")
    ))
}
