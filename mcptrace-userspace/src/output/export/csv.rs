//! One row a call, for a spreadsheet.

use std::io::{self, Write};

use foldhash::HashMap;

use super::EXCERPT;
use crate::analysis::calls::{Call, Role, Step};
use crate::analysis::feed::Analyser;
use crate::analysis::logs::{self, Logs};
use crate::analysis::masked::{Masked, Showable, masked};
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::evidence::{Entry, Record};
use crate::output::text::safe;

const COLUMNS: [&str; 21] = [
    "input",
    "seq",
    "time",
    "session",
    "server",
    "pids",
    "transport",
    "direction",
    "kind",
    "id",
    "method",
    "tool",
    "outcome",
    "error_code",
    "latency_ms",
    "size",
    "request",
    "reply",
    "forwards",
    "between_ms",
    "log",
];

pub struct Rows<'a> {
    masker: Masker,
    out: &'a mut dyn Write,
    /// The start of each open call's request and reply, by the call's `seq`.
    texts: HashMap<u64, [Masked; 2]>,
    logs: Logs<Masked>,
}

impl<'a> Rows<'a> {
    pub fn new(masker: Masker, out: &'a mut dyn Write) -> io::Result<Self> {
        let mut rows = Self { masker, out, texts: HashMap::default(), logs: Logs::default() };
        rows.write(COLUMNS.map(Masked::from))?;
        Ok(rows)
    }

    fn write(&mut self, cells: [Masked; COLUMNS.len()]) -> io::Result<()> {
        let mut line = Vec::new();
        csv::Writer::from_writer(&mut line).write_record(cells.iter().map(|cell| inert(cell)))?;
        self.out.write_all(&line)
    }
}

/// Puts a quote before what a spreadsheet would run as a formula, also where it splits cells at semicolons.
fn inert(cell: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula && part.parse::<i64>().is_err() { "'" } else { "" })
    };
    safe(cell).split(';').map(guard).collect::<Vec<_>>().join(";")
}

fn cell(value: Option<impl Showable>) -> Masked {
    value.map(Masked::of).unwrap_or_default()
}

impl Analyser for Rows<'_> {
    const KEEPS_TEXT: bool = true;

    fn begin(&mut self, _: &Provenance) -> anyhow::Result<()> {
        self.logs = Logs::default();
        Ok(())
    }

    fn record(&mut self, _: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        if let Record::Log(log) = &entry.record {
            self.logs.add(entry.seq, log, || logs::text(log, self.masker, EXCERPT));
        }
        if let (Record::Message(message), Some(call)) = (&entry.record, step.call)
            && !matches!(step.role, Role::Progress | Role::Cancel)
        {
            let side = usize::from(message.kind.is_reply());
            self.texts.entry(call.seq).or_default()[side] =
                self.masker.start(message.bytes(), EXCERPT);
        }
        Ok(())
    }

    fn call(&mut self, from: &Provenance, call: Call) -> anyhow::Result<()> {
        let [request, mut reply] = self.texts.remove(&call.seq).unwrap_or_default();
        if let Some([_, paired]) =
            call.ending.filter(|_| call.from_memory).and_then(|reply| self.texts.remove(&reply.seq))
        {
            reply = paired;
        }
        if call.is_repeat {
            return Ok(());
        }
        let text = |text: Option<&str>| cell(text.map(|text| self.masker.start(text, EXCERPT)));
        let at = from.cite(call.seq);
        let cells = [
            self.masker.whole(&*at.input),
            Masked::of(at.seq),
            cell(call.time.map(|time| from.wall_time(call.seq, time))),
            text(call.session.as_deref()),
            text(call.server()),
            Masked::join(&call.pids, " "),
            text(call.transport.as_ref().map(|transport| transport.as_str())),
            text(call.direction.as_ref().map(|direction| direction.as_str())),
            cell(call.kind.as_ref()),
            text(call.id.as_ref().map(|id| id.token())),
            text(call.method.as_deref()),
            text(call.tool()),
            cell(call.outcome.map(|outcome| outcome.as_str())),
            cell(call.error_code),
            cell(call.latency_ms()),
            Masked::of(call.size),
            request,
            reply,
            cell(call.outer.as_ref().map(|outer| {
                let (session, id) = (Some(&*outer.request.session), Some(outer.request.id.token()));
                masked!("{session} #{id}", session = text(session), id = text(id))
            })),
            cell(call.between_ms()),
            Masked::join(self.logs.of(&call), "\n"),
        ];
        Ok(self.write(cells)?)
    }
}
