//! Streams the records that pass a filter. A call passes whole: its records wait until that is decided.

use foldhash::HashMap;

use super::filter::{Filter, Matcher};
use crate::analysis::calls::{Call, Role, Step};
use crate::analysis::envelope::{Context, Page};
use crate::analysis::feed::{Analyser, walk};
use crate::analysis::inputs::Input;
use crate::analysis::provenance::Provenance;
use crate::analysis::recent::Recent;
use crate::analysis::secrets::Masker;
use crate::evidence::{Entry, GapReason, Process, Record, SessionId};

/// The progress notifications that wait with one undecided call. Later ones are left out, with a warning.
const MAX_HELD: usize = 1000;

pub struct Row {
    pub entry: Entry,
    /// The record as it stands in its file.
    pub text: Vec<u8>,
    pub role: Role,
    /// For a message, its call as it stood then.
    pub call: Option<Call>,
}

pub enum Item<'a> {
    Row(&'a Row),
    /// Not selected, but it names a pid.
    Process(&'a Process),
    /// A call that passed has ended.
    Ended(&'a Call),
}

#[derive(Default)]
struct Held {
    rows: Vec<Row>,
    has_text: bool,
}

struct Selection<'a, F> {
    filter: &'a Filter,
    masker: Masker,
    matcher: Matcher,
    page: Page,
    take: F,
    /// By the `seq` of their call.
    held: HashMap<u64, Held>,
    /// The latest record of each session, until something of that session is selected.
    sessions: Recent<SessionId, Option<Row>, 16384>,
    /// The latest record that is no message, in case it ends a call that passes; or the summary.
    last: Option<Row>,
    total: usize,
    left_out: u64,
}

/// Hands on what passes, with the header, gaps, summary and sessions that it needs to be understood.
/// Only messages, noise and fragments count as rows of the page. Returns how many there are in all.
pub fn select(
    inputs: &mut [Input],
    filter: &Filter,
    page: Page,
    masker: Masker,
    take: impl FnMut(&Provenance, Item) -> anyhow::Result<()>,
) -> anyhow::Result<(usize, Context)> {
    let (matcher, held, sessions) = Default::default();
    let mut selection = Selection {
        filter,
        masker,
        matcher,
        page,
        take,
        held,
        sessions,
        last: None,
        total: 0,
        left_out: 0,
    };
    let mut context = walk(inputs, &mut selection)?;
    if selection.left_out > 0 {
        let warning =
            format!("{} progress notifications of long calls were left out", selection.left_out);
        context.partial(GapReason::ProgressLimit, warning);
    }
    Ok((selection.total, context))
}

impl<F: FnMut(&Provenance, Item) -> anyhow::Result<()>> Selection<'_, F> {
    fn emit(&mut self, from: &Provenance, row: &Row) -> anyhow::Result<()> {
        let session = match &row.entry.record {
            Record::Message(message) => &message.session,
            Record::Noise(noise) => &noise.session,
            Record::Fragment(fragment) => &fragment.session,
            Record::Header(_) | Record::Gap(_) | Record::Summary(_) => {
                return (self.take)(from, Item::Row(row));
            }
            _ => return self.aside(from, Item::Row(row)),
        };
        self.total += 1;
        if !self.page.holds(self.total - 1) {
            return Ok(());
        }
        if let Some(about) = session.as_ref().and_then(|id| self.sessions.get_mut(id)?.take()) {
            (self.take)(from, Item::Row(&about))?;
        }
        (self.take)(from, Item::Row(row))
    }

    /// Hands on what is no row itself, on the page of the row before it.
    fn aside(&mut self, from: &Provenance, item: Item) -> anyhow::Result<()> {
        if self.page.holds(self.total.saturating_sub(1)) { (self.take)(from, item) } else { Ok(()) }
    }

    fn message(
        &mut self,
        from: &Provenance,
        bytes: &[u8],
        call: &Call,
        row: impl Fn() -> Row,
    ) -> anyhow::Result<()> {
        // Which request a reply in memory belongs to is known only at the end.
        if !call.from_memory
            && !self.held.contains_key(&call.seq)
            && !self.matcher.admits(from, call)
        {
            return Ok(());
        }
        let held = self.held.entry(call.seq).or_default();
        held.has_text = held.has_text || self.matcher.finds(bytes);
        if held.rows.len() < MAX_HELD || call.outcome.is_some() {
            held.rows.push(row());
        } else {
            self.left_out += 1;
        }
        if !call.from_memory && held.has_text && self.matcher.accepts(call) {
            std::mem::take(&mut held.rows).iter().try_for_each(|row| self.emit(from, row))?;
        }
        Ok(())
    }
}

impl<F: FnMut(&Provenance, Item) -> anyhow::Result<()>> Analyser for Selection<'_, F> {
    const KEEPS_TEXT: bool = true;

    fn begin(&mut self, from: &Provenance) -> anyhow::Result<()> {
        self.matcher = self.filter.compile(from, self.masker)?;
        self.sessions = Recent::default();
        Ok(())
    }

    fn record(&mut self, from: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        let row = || Row {
            entry: entry.clone(),
            text: step.text.to_vec(),
            role: step.role,
            call: step.call.cloned(),
        };
        match (&entry.record, step.call) {
            (Record::Message(message), Some(call)) => {
                self.message(from, message.bytes(), call, row)?
            }
            (Record::Session(session), _) => {
                self.sessions.put(session.session.clone(), Some(row()))
            }
            (Record::Header(_) | Record::Gap(_), _) => self.emit(from, &row())?,
            _ if self.matcher.passes(from, entry) => self.emit(from, &row())?,
            (Record::Process(process), _) => (self.take)(from, Item::Process(process))?,
            (Record::Http(_) | Record::Close(_) | Record::Summary(_), _) => self.last = Some(row()),
            _ => {}
        }
        Ok(())
    }

    fn call(&mut self, from: &Provenance, call: Call) -> anyhow::Result<()> {
        let Some(mut held) = self.held.remove(&call.seq) else { return Ok(()) };
        let ending = call.ending.map(|ending| ending.seq);
        if let Some(reply) =
            ending.filter(|_| call.from_memory).and_then(|seq| self.held.remove(&seq))
        {
            held.rows.extend(reply.rows);
            held.has_text |= reply.has_text;
        }
        if !held.has_text
            || !self.matcher.accepts(&call)
            || call.from_memory && !self.matcher.admits(from, &call)
        {
            return Ok(());
        }
        held.rows.extend(self.last.take_if(|last| Some(last.entry.seq) == ending));
        held.rows.iter().try_for_each(|row| self.emit(from, row))?;
        self.aside(from, Item::Ended(&call))
    }

    fn end(&mut self, from: &Provenance) -> anyhow::Result<()> {
        let summary =
            self.last.take().filter(|last| matches!(last.entry.record, Record::Summary(_)));
        summary.map_or(Ok(()), |summary| self.emit(from, &summary))
    }
}
