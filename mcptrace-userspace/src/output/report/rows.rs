//! The calls and sessions of the page, within a size that a browser opens quickly.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::analysis::calls::{Call, Outcome, time_of};
use crate::analysis::faults::explain;
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::analysis::show::{captured, gist};
use crate::evidence::activity::Activity;
use crate::evidence::memory::Location;
use crate::evidence::{End, Entry, Record, Session, SessionId, Time};
use crate::output::activity::Lines;
use crate::output::text::count;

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
#[derive(Default, Serialize)]
struct Part {
    seq: u64,
    label: String,
    text: String,
    /// For the part that opens a row: what its one line shows.
    gist: Option<String>,
    /// The bytes of the whole, where `text` is only its start.
    cut_from: Option<usize>,
    note: Option<String>,
}

/// A call, or a record that belongs to none.
#[skip_serializing_none]
#[derive(Default, Serialize)]
struct Row {
    /// An index into the inputs.
    input: usize,
    seq: u64,
    /// The record that ended it, which need not be a message.
    end: Option<u64>,
    /// Milliseconds since the epoch, and how many it took or waited.
    time: Option<f64>,
    took: Option<f64>,
    session: Option<SessionId>,
    id: Option<String>,
    title: String,
    outcome: &'static str,
    parts: Vec<Part>,
}

#[derive(Default, Serialize)]
struct SessionRow {
    input: usize,
    session: SessionId,
    transport: String,
    client: String,
    server: String,
    revision: String,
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
    activity: Lines,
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
        self.activity = Lines::default();
    }

    fn input(&self) -> usize {
        self.kept.inputs.len() - 1
    }

    fn word(&self, text: &str) -> String {
        self.masker.excerpt(text.as_bytes(), 64)
    }

    pub fn record(&mut self, entry: &Entry, call: Option<&Call>) {
        let (session, title, part) = match (&entry.record, call) {
            (Record::Message(message), Some(call)) => {
                self.kept.messages += 1;
                let faults = message.faults.iter().map(|fault| format!("It {}.", explain(fault)));
                let notes: Vec<_> = faults.chain(copies(&message.locations)).collect();
                let note = Some(notes.join(" ")).filter(|note| !note.is_empty());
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
                Part { note: copies(&piece.locations), ..self.part(entry, "fragment") },
            ),
            (Record::Gap(gap), _) => {
                self.kept.gaps += 1;
                self.kept.lost_bytes = self.kept.lost_bytes.saturating_add(gap.bytes.unwrap_or(0));
                let text = self.masker.excerpt(gap.detail.as_bytes(), LONG);
                (
                    &gap.session,
                    gap.reason.as_str(),
                    Part { gist: Some(text.clone()), text, ..self.part(entry, "gap") },
                )
            }
            _ => return,
        };
        let row = Row {
            seq: entry.seq,
            time: time_of(&entry.record).map(milliseconds),
            session: session.clone(),
            title: self.word(title),
            outcome: entry.record.tag(),
            parts: vec![part],
            ..Row::default()
        };
        self.keep(row, true);
    }

    fn part(&self, entry: &Entry, label: &str) -> Part {
        let bytes = captured(&entry.record).unwrap_or_default();
        let text = self.masker.excerpt(bytes, if self.text < TEXT_BUDGET { LONG } else { SHORT });
        let gist = match &entry.record {
            Record::Message(message) if message.kind.is_reply() && message.locations.is_empty() => {
                None
            }
            Record::Message(message) => gist(message),
            _ => Some(bytes),
        };
        let gist = gist.map(|gist| self.masker.excerpt(gist, 100));
        let cut_from =
            Some(bytes.len()).filter(|_| text.ends_with('…') && !bytes.ends_with("…".as_bytes()));
        Part { seq: entry.seq, label: label.into(), text, gist, cut_from, note: None }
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
        let Some(line) = self.activity.describe(activity, !calls.is_empty(), self.masker) else {
            return;
        };
        let part = |note| Part {
            seq,
            label: "activity".into(),
            text: line.text.clone(),
            note,
            ..Part::default()
        };
        let note = (calls.len() > 1).then(|| {
            format!("{} calls were open, and any of them may have caused this.", calls.len())
        });
        calls.iter().take(16).for_each(|call| self.attach(call.seq, part(note.clone())));
        if calls.is_empty() {
            let (time, title) = (
                Some(milliseconds(activity.time)),
                format!("process {}, outside any call", activity.pid),
            );
            self.keep(
                Row {
                    seq,
                    time,
                    title,
                    outcome: "activity",
                    parts: vec![Part { gist: Some(line.text.clone()), ..part(None) }],
                    ..Row::default()
                },
                line.failed,
            );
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
        let (failed, unanswered) = (
            call.outcome.is_some_and(Outcome::is_failure),
            call.outcome == Some(Outcome::Unanswered),
        );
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
        let stray = call.method.is_none() && !call.from_memory;
        let row = Row {
            seq: call.seq,
            end,
            time: call.time.map(milliseconds),
            took: call.latency().or(call.waited).map(|took| took.as_micros() as f64 / 1e3),
            session: call.session.clone(),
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
                session: key.1.clone(),
                ..SessionRow::default()
            });
        }
        let (client, server) = (self.end(&session.client), self.end(&session.server));
        let revision = self.word(session.revision.as_deref().unwrap_or_default());
        let transport = session.transport.as_ref().map_or("", |transport| transport.as_str());
        let row = &mut self.kept.sessions[self.sessions[&key]];
        (row.client, row.server, row.revision) = (client, server, revision);
        row.transport = format!("{transport}{}", if session.tls { "+tls" } else { "" });
    }

    fn end(&self, end: &End) -> String {
        let process = end.pid.map(|pid| {
            format!("{}[{pid}]", end.program.as_deref().or(end.comm.as_deref()).unwrap_or("pid"))
        });
        let words = [&end.name, &end.version, &process, &end.address].into_iter().flatten();
        words.map(|word| self.word(word)).collect::<Vec<_>>().join(" ")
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

fn milliseconds(time: Time) -> f64 {
    (time.0 / 1000) as f64 / 1e3
}

/// Where the first copy in memory is.
fn copies(locations: &[Location]) -> Option<String> {
    let first = locations.first()?;
    let facts = [
        first.pid.map(|pid| format!("pid {pid}")),
        first.virtual_address.map(|address| format!("address {address}")),
        first.file_offset.map(|offset| format!("file offset {offset}")),
        Some(first.encoding.to_string()),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    Some(format!("In memory at {}, first: {facts}.", count(locations.len() as u64, "place")))
}
