//! The rules on framing, and on requests and their replies.

use std::time::Duration;

use super::claim::{Claim, NO_REPLY};
use super::ledger::Ledger;
use super::rules::{Level, Rule};
use super::seen::{Rules, Seen};
use super::wording::{detail, named, quote};
use crate::analysis::calls::{Call, Outcome, Role};
use crate::analysis::diagnosis::freeze::blocked_on_stderr;
use crate::analysis::faults::{explain, loses_message};
use crate::analysis::recent::Recent;
use crate::evidence::{Entry, Missing, ProcessEvent, Record};

/// A call that had waited less than this when the capture ended may simply have been in flight.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Protocol {
    /// The finding about a process's unfinished message, which its exit confirms.
    unfinished: Recent<u32, Option<usize>, 4096>,
}

impl Rules for Protocol {
    fn message(&mut self, seen: Seen, ledger: &mut Ledger) {
        message(seen, ledger);
    }

    fn ended(&mut self, call: &Call, ledger: &mut Ledger) {
        ended(call, ledger);
    }

    fn event(&mut self, entry: &Entry, ledger: &mut Ledger) {
        let writer = |pid: Option<u32>| {
            pid.map_or("An unknown process".into(), |pid| format!("Process {pid}"))
        };
        match &entry.record {
            Record::Noise(noise) => {
                ledger.add(
                    Claim::new(Rule::Noise, &noise.session, [entry.seq]),
                    noise.sender,
                    |masker| {
                        format!(
                            "{} wrote text that is no message to the MCP stream: \"{}\".",
                            writer(noise.sender),
                            quote(noise.bytes(), masker)
                        )
                    },
                );
            }
            Record::Activity(activity) if blocked_on_stderr(activity) => {
                let claim = Claim::new(Rule::StderrBlocked, &None, [entry.seq]);
                ledger.add(claim, activity.pid, |_| {
                    format!(
                        "{} was blocked writing to standard error, which nobody read.",
                        writer(Some(activity.pid))
                    )
                });
            }
            // A piece with no head comes of a late attach or a gap, and is no fault of the target's.
            Record::Fragment(piece)
                if piece.locations.is_empty() && piece.missing == Some(Missing::Tail) =>
            {
                let claim = Claim::new(Rule::Fragment, &piece.session, [entry.seq]);
                let place = ledger.add(
                    claim.confidence(Level::Medium).by_absence().explains_open_calls(NO_REPLY),
                    piece.sender,
                    |masker| {
                        format!(
                            "{} wrote only the start of a message: {}.",
                            writer(piece.sender),
                            quote(piece.bytes(), masker)
                        )
                    },
                );
                piece.sender.into_iter().for_each(|pid| self.unfinished.put(pid, place));
            }
            Record::Process(process) if process.event == Some(ProcessEvent::Exit) => {
                if let Some(place) = self.unfinished.get_mut(&process.pid).and_then(Option::take) {
                    let exit = ledger.cite(entry.seq);
                    let finding = ledger.amend(place);
                    finding.headline +=
                        &format!(" Then it {}.", crate::analysis::faults::exit(process));
                    finding.confidence = Level::High;
                    finding.evidence.push(exit);
                }
            }
            _ => {}
        }
    }
}

fn message(seen: Seen, ledger: &mut Ledger) {
    let Seen { agreed, message, .. } = seen;
    let says = |what: &'static str| move |masker| format!("{} {what}.", seen.describe(masker));
    for fault in &message.faults {
        let symptoms = if loses_message(fault) { NO_REPLY } else { &[] };
        let claim = seen.claim(fault.into()).explains_call(symptoms);
        ledger.add(claim, &message.direction, says(explain(fault)));
    }
    let (claim, what) = match seen.role {
        Role::Reply { retyped: true } => (
            seen.claim(Rule::IdTypeChanged),
            "has the id in another type, as \"1\" for 1; some clients will drop it",
        ),
        Role::Duplicate { first } => (
            seen.claim(Rule::DuplicateResponse).after(first),
            "answers a call that was answered already",
        ),
        Role::Orphan if agreed.from_start => (
            seen.claim(Rule::OrphanResponse).by_absence().explains_open_calls(NO_REPLY),
            "answers no open request",
        ),
        Role::Orphan => (
            seen.claim(Rule::OrphanResponse).severity(Level::Low).confidence(Level::Low),
            "answers no request that was seen; it may have been sent before the capture began",
        ),
        Role::Request { clash: Some(other), .. } => (
            seen.claim(Rule::IdReused).after(other).by_absence(),
            "has the id of a call that is still open",
        ),
        Role::Request { answered: Some(reply), .. }
            if agreed.unique_ids_since.is_some_and(|since| reply > since) =>
        {
            (
                seen.claim(Rule::IdReused).severity(Level::Low).after(reply),
                "has an id that was used before, which this session's revision forbids",
            )
        }
        _ => return,
    };
    ledger.add(claim, &message.direction, says(what));
}

/// Whether a call with no answer can be said to have hung.
pub fn is_hung(call: &Call) -> bool {
    let silence = call
        .waited
        .zip(call.heard.zip(call.time))
        .map(|(waited, (heard, time))| waited.saturating_sub(heard.since(time)));
    call.outcome == Some(Outcome::Unanswered)
        && (call.ending.is_some() || silence >= Some(PATIENCE))
}

fn ended(call: &Call, ledger: &mut Ledger) {
    let claim = |rule| Claim::of_call(rule, call);
    let waited = || format!("{:.1} s", call.waited.unwrap_or_default().as_secs_f64());
    let timed_out = |reason: &String| {
        ["timeout", "timed out"].iter().any(|word| reason.to_lowercase().contains(word))
    };
    let (claim, what) = match call.outcome {
        // The reply may be in the capture's next file.
        Some(Outcome::Unknown) if ledger.at.input.is_continued() => return,
        Some(Outcome::Unanswered) if is_hung(call) => {
            let end = if call.ending.is_some() { "its stream closed" } else { "the capture ended" };
            (
                claim(Rule::Unanswered).by_absence(),
                format!("had no reply seen for {} when {end}", waited()),
            )
        }
        Some(Outcome::Unanswered | Outcome::Unknown) => (
            claim(Rule::Unanswered).severity(Level::Low).confidence(Level::Low).by_absence(),
            format!("had no reply seen for {}, and may have been answered after all", waited()),
        ),
        Some(Outcome::Cancelled) if call.detail.as_ref().is_some_and(timed_out) => {
            (claim(Rule::TimedOut), format!("was given up after {}", waited()))
        }
        Some(Outcome::ToolError) => (claim(Rule::ToolError), "failed with isError".into()),
        Some(Outcome::HttpError) => {
            // A 401 is also how authorisation begins.
            let severity = if call.error_code == Some(401) { Level::Low } else { Level::Medium };
            (
                claim(Rule::HttpError).severity(severity).explains_call(&[Rule::HandshakeFailed]),
                format!("failed with HTTP status {}", call.error_code.unwrap_or_default()),
            )
        }
        _ => return,
    };
    ledger.add(claim, (&call.method, &call.name, call.error_code), |masker| {
        format!("The call {} {what}{}.", named(call, masker), detail(call, masker))
    });
}
