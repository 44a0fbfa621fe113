//! Records as lines that are read at a glance.

mod closing;
mod events;
mod memory;
mod messages;
mod pen;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::time::Duration;

use crate::analysis::calls::{Call, Calls, time_of};
use crate::analysis::recent::Recent;
use crate::analysis::secrets::Masker;
use crate::analysis::show::Item;
use crate::evidence::{Entry, Record, Summary, Time};
use closing::Totals;
use pen::{Lead, Pen, Tone};

use super::{activity, text};

/// The silences, in seconds, after which an open call is pointed out.
const REMINDERS: [u64; 4] = [10, 60, 600, 3600];
/// Open calls are looked through no more often than this.
const SWEEP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub color: bool,
    pub reveal: bool,
}

/// The transcript of every record of one input.
pub struct Transcript {
    calls: Calls,
    renderer: Renderer,
    /// When open calls were last looked through, and how many records have come since.
    swept: Time,
    records: usize,
}

impl Transcript {
    pub fn new(options: Options) -> Self {
        Self::with(Renderer::new(options, false))
    }

    pub fn with(renderer: Renderer) -> Self {
        Self { calls: Calls::default(), renderer, swept: Time(0), records: 0 }
    }

    /// Renders one record. The summary brings the closing lines.
    pub fn record(&mut self, entry: &Entry, out: &mut dyn Write) -> io::Result<()> {
        self.records += 1;
        // A file's times are not to be trusted, so its records must also pay for each sweep.
        if let Some(time) =
            time_of(&entry.record).filter(|_| self.records * 64 > self.calls.open().len())
        {
            self.remind(time);
        }
        let step = self.calls.add(entry);
        match (&entry.record, step.call) {
            (Record::Message(message), Some(call)) => {
                self.renderer.message(entry.seq, message, step.role, call)
            }
            (Record::Activity(record), _) => {
                let calls = self.calls.served_by(record.pid);
                self.renderer.activity(entry.seq, record, &calls);
            }
            (Record::Summary(summary), _) => return self.finish(Some(summary), out),
            _ => self.renderer.event(entry),
        }
        self.calls.ended().for_each(|call| self.renderer.ended(&call));
        self.renderer.pen.flush(out)
    }

    /// Tells the time of a running capture, so that a call that stays unanswered is shown while it hangs.
    pub fn tick(&mut self, now: Time, out: &mut dyn Write) -> io::Result<()> {
        self.remind(now);
        self.renderer.pen.flush(out)
    }

    /// Writes the closing lines. Only evidence that has no summary needs this called.
    pub fn finish(&mut self, summary: Option<&Summary>, out: &mut dyn Write) -> io::Result<()> {
        self.calls.finish();
        self.calls.ended().for_each(|call| self.renderer.ended(&call));
        self.renderer.close(summary);
        self.renderer.pen.flush(out)
    }

    /// Points out each call whose silence has passed a reminder since the last sweep.
    fn remind(&mut self, now: Time) {
        if now.since(self.swept) < SWEEP {
            return;
        }
        let since = std::mem::replace(&mut self.swept, now);
        self.records = 0;
        let due = |call: &Call| {
            let times = REMINDERS.map(|seconds| {
                Some(Time(call.heard?.0.saturating_add(seconds as i64 * 1_000_000_000)))
            });
            times.into_iter().flatten().rfind(|time| since < *time && *time <= now)
        };
        let waiting = self.calls.open().filter(|call| call.expects_reply());
        let mut due: Vec<_> = waiting.filter_map(|call| Some((due(call)?, call))).collect();
        due.sort_by_key(|(time, call)| (*time, call.seq));
        for (time, call) in due {
            let waited = text::duration(time.since(call.time.unwrap_or(time)));
            let lead = Lead { time: Some(time), ..Lead::of(call) };
            let title = self.renderer.title(call);
            self.renderer.pen.line(
                lead,
                "..",
                Tone::Warning,
                format_args!("unanswered for {waited}: {title}"),
            );
        }
    }
}

/// Turns records and calls into lines. It pairs nothing, so it also serves for a selection of them.
pub struct Renderer {
    pen: Pen,
    masker: Masker,
    processes: Recent<u32, events::Known, 16384>,
    /// The line last shown for each session.
    sessions: Recent<crate::evidence::SessionId, String, 16384>,
    activity: activity::Lines,
    pieces: memory::Pieces,
    totals: Totals,
}

impl Renderer {
    /// `numbered` puts each record's `seq` before its line.
    pub fn new(options: Options, numbered: bool) -> Self {
        let masker = Masker { reveal: options.reveal };
        Self {
            pen: Pen::new(options.color, numbered, masker),
            masker,
            processes: Recent::default(),
            sessions: Recent::default(),
            activity: activity::Lines::default(),
            pieces: memory::Pieces::default(),
            totals: Totals::default(),
        }
    }

    /// Renders one item of a selection.
    pub fn item(&mut self, item: &Item, out: &mut dyn Write) -> io::Result<()> {
        match item {
            Item::Row(row) => match (&row.entry.record, &row.call) {
                (Record::Message(message), Some(call)) => {
                    self.message(row.entry.seq, message, row.role, call)
                }
                (Record::Activity(record), _) => self.activity(row.entry.seq, record, &[]),
                (Record::Summary(summary), _) => self.close(Some(summary)),
                _ => self.event(&row.entry),
            },
            Item::Process(process) => self.learn(process),
            Item::Ended(call) => self.ended(call),
        }
        self.pen.flush(out)
    }

    /// Shows what still waits, where no summary came to close the selection.
    pub fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.show_pieces();
        self.pen.flush(out)
    }

    /// Shows activity under the call that was open, or names the candidates: it never picks one of several.
    fn activity(
        &mut self,
        seq: u64,
        record: &crate::evidence::activity::Activity,
        calls: &[&Call],
    ) {
        let Some(line) = self.activity.describe(record, !calls.is_empty(), self.masker) else {
            return;
        };
        let (lead, owner) = match calls {
            [] => (Lead::default(), format!("{}:", self.process(Some(record.pid)))),
            [call] => (Lead::of(call), format!("{} →", self.title(call))),
            several => {
                let name = |call: &&Call| {
                    Some(format!(
                        "{} #{}",
                        call.session.as_ref()?,
                        self.name(call.id.as_ref()?.token())
                    ))
                };
                let names: Vec<_> = several.iter().take(8).filter_map(name).collect();
                let more = if several.len() > names.len() { ", …" } else { "" };
                let owner = format!(
                    "one of {} overlapping calls ({}{more}) →",
                    several.len(),
                    names.join(", ")
                );
                (Lead::default(), owner)
            }
        };
        let tone = if line.failed { Tone::Warning } else { Tone::Quiet };
        let lead = Lead { seq: Some(seq), time: Some(record.time), ..lead };
        self.pen.line(lead, "  ", tone, format_args!("{owner} {}", line.text));
    }
}
