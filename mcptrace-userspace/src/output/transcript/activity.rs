//! The lines of what a process did besides talking MCP.

use super::folds::{Fold, Folded};
use super::pen::{Lead, Tone};
use super::renderer::Renderer;
use crate::analysis::calls::{Call, Outcome};
use crate::analysis::masked::{Masked, masked};
use crate::evidence::activity::{Activity, WaitKind};
use crate::output::activity;

/// The overlapping calls that one line names.
const MAX_NAMED: usize = 8;

impl Renderer {
    /// Shows activity under the call that was open, or names the candidates: it never picks one of several.
    pub(super) fn activity(&mut self, seq: u64, record: &Activity, calls: &[&Call]) {
        let Some(line) = activity::describe(record, !calls.is_empty(), self.masker) else { return };
        let (lead, mut body) = match calls {
            [] => {
                (Lead::default(), masked!("{process}: ", process = self.process(Some(record.pid))))
            }
            [call] => (Lead::of(call), masked!("{title} → ", title = call.title(self.masker))),
            several => (Lead::default(), self.overlapping(several)),
        };
        body.push(line.text);
        let (time, latest) = (record.time, calls.last().copied());
        // A wait may be the last that is heard of a call that hangs.
        let is_wait = record.wait.as_ref().is_some_and(|wait| wait.kind != WaitKind::Busy);
        let is_shown = line.stands_out
            && (is_wait
                || record.denial.is_some()
                || latest.is_none_or(|call| self.folds.has_room(call)));
        if !is_shown {
            return self.folds.add(
                latest,
                record.pid,
                Folded { seq, time, text: body },
                line.failed,
            );
        }
        let tone = if line.failed { Tone::Warning } else { Tone::Quiet };
        self.pen.line(Lead { seq: Some(seq), time: Some(time), ..lead }, "  ", tone, &body);
    }

    /// Shows the failures that were folded under a call, if the call has gone wrong.
    pub(super) fn unfold_call(&mut self, call: &Call) {
        let has_gone_wrong = call.has_failed() || call.outcome == Some(Outcome::Unanswered);
        if let Some(fold) = self.folds.take_call(call).filter(|_| has_gone_wrong) {
            self.unfold(Lead::of(call), fold);
        }
    }

    /// Shows the last failures of a process that has exited, if it is one that failed and matters.
    pub(super) fn unfold_process(&mut self, pid: u32, has_failed: bool) {
        if let Some(fold) = self.folds.take_process(pid).filter(|_| has_failed) {
            self.unfold(Lead::default(), fold);
        }
    }

    fn unfold(&mut self, lead: Lead, fold: Fold) {
        for Folded { seq, time, text } in fold.failures {
            self.folds.total = self.folds.total.saturating_sub(1);
            let lead = Lead { seq: Some(seq), time: Some(time), ..lead };
            self.pen.line(lead, "  ", Tone::Warning, &text);
        }
    }

    fn overlapping(&self, calls: &[&Call]) -> Masked {
        let name = |call: &&Call| Some(self.reference(call.session.as_ref()?, call.id.as_ref()?));
        let names = Masked::join(calls.iter().take(MAX_NAMED).filter_map(name), ", ");
        let more = if calls.len() > MAX_NAMED { ", …" } else { "" };
        masked!(
            "one of {count} overlapping calls ({names}{more}) → ",
            count = calls.len(),
            names,
            more
        )
    }
}
