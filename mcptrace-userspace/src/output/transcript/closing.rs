//! The last lines of a transcript: what was seen, and what was not.

use std::collections::BTreeMap;

use super::Renderer;
use super::pen::Tone;
use crate::analysis::calls::{Call, Outcome};
use crate::evidence::{Count, Coverage, GapReason, Source, Summary};
use crate::output::text::{self, count};

#[derive(Default)]
pub struct Totals {
    pub source: Option<Source>,
    pub messages: u64,
    pub noise: u64,
    pub fragments: u64,
    pub reconstructions: u64,
    pub lost: u64,
    pub coverage: Coverage,
    outcomes: BTreeMap<Outcome, u64>,
    pairs_in_memory: u64,
}

impl Totals {
    pub fn count(&mut self, call: &Call) {
        let outcome = match call.outcome.filter(|_| call.is_request()) {
            Some(Outcome::ToolError | Outcome::HttpError) => Outcome::Error,
            Some(outcome) => outcome,
            None => return,
        };
        *self.outcomes.entry(outcome).or_default() += 1;
        self.pairs_in_memory += u64::from(call.from_memory && call.ending.is_some());
    }

    fn of_capture(&self, muted: u64) -> String {
        let word = |outcome: Outcome| match outcome {
            Outcome::Error => "failed",
            Outcome::InputRequired => "awaiting input",
            other => other.as_str(),
        };
        let outcomes: Vec<_> =
            self.outcomes.iter().map(|(outcome, n)| format!("{n} {}", word(*outcome))).collect();
        let colon = if outcomes.is_empty() { "" } else { ": " };
        let mut line = format!(
            "{}{colon}{}. ",
            count(self.outcomes.values().sum(), "call"),
            outcomes.join(", ")
        );
        for (number, noun, rest) in [
            (self.noise, "piece", " of noise"),
            (self.fragments, "fragment", ""),
            (muted, "stream", " muted as not MCP"),
        ] {
            if number > 0 {
                line += &format!("{}{rest}. ", count(number, noun));
            }
        }
        line + &count(self.lost, "byte") + " lost."
    }

    fn of_memory(&self) -> String {
        format!(
            "{}, {} by id; {}, {} of them reconstructed. Bytes in memory do not prove that a message was sent.",
            count(self.messages, "message"),
            count(self.pairs_in_memory, "pair"),
            count(self.fragments, "fragment"),
            self.reconstructions,
        )
    }
}

impl Renderer {
    pub(super) fn close(&mut self, summary: Option<&Summary>) {
        self.show_pieces();
        let mut totals = std::mem::take(&mut self.totals);
        let muted = summary.and_then(|summary| summary.counts.get(&Count::MutedStreams).copied());
        let line = match totals.source {
            Some(Source::Dump) => totals.of_memory(),
            _ => totals.of_capture(muted.unwrap_or(0)),
        };
        self.pen.plain(Tone::Heading, format_args!("{line}"));
        match summary {
            Some(summary) => totals.coverage.merge(&summary.coverage),
            None => totals.coverage.add(GapReason::Unsealed),
        }
        if !totals.coverage.is_complete() {
            self.pen.plain(
                Tone::Warning,
                format_args!("Coverage is {}.", text::coverage(&totals.coverage)),
            );
        }
    }
}
