//! The rules on framing, and on requests and their replies.

use std::time::Duration;

use super::handshake::Agreed;
use super::ledger::{Claim, Ledger};
use super::{Level, Rule, Seen, named, quote};
use crate::analysis::calls::{Call, Outcome, Role};
use crate::analysis::diagnosis::freeze::blocked_on_stderr;
use crate::analysis::faults::explain;
use crate::analysis::provenance::Provenance;
use crate::analysis::recent::Recent;
use crate::analysis::secrets::Masker;
use crate::evidence::{Entry, Missing, ProcessEvent, Record};

/// A call that had waited less than this when the capture ended may simply have been in flight.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Protocol {
    /// The finding about a process's unfinished message, which its exit confirms.
    unfinished: Recent<u32, Option<usize>, 4096>,
}

impl Protocol {
    pub fn event(&mut self, input: &Provenance, entry: &Entry, ledger: &mut Ledger) {
        let writer = |pid: Option<u32>| {
            pid.map_or("An unknown process".into(), |pid| format!("Process {pid}"))
        };
        match &entry.record {
            Record::Noise(noise) => {
                ledger.add(
                    Claim::new(Rule::Noise, &noise.session, input, [entry.seq]),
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
                let claim = Claim::new(Rule::StderrBlocked, &None, input, [entry.seq]);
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
                let claim = Claim::new(Rule::Fragment, &piece.session, input, [entry.seq]);
                let place = ledger.add(
                    claim.confidence(Level::Medium).by_absence(),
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
                    let finding = ledger.amend(place);
                    finding.summary +=
                        &format!(" Then it {}.", crate::analysis::faults::exit(process));
                    finding.confidence = Level::High;
                    finding.evidence.push(input.cite(entry.seq));
                }
            }
            _ => {}
        }
    }
}

pub fn message(seen: Seen, agreed: Agreed, ledger: &mut Ledger) {
    let Seen { input, message, .. } = seen;
    let says = |what: &'static str| move |masker| format!("{} {what}.", seen.describe(masker));
    for fault in &message.faults {
        ledger.add(seen.claim(fault.into()), &message.direction, says(explain(fault)));
    }
    let (claim, what) = match seen.role {
        Role::Reply { retyped: true } => (
            seen.claim(Rule::IdTypeChanged),
            "has the id in another type, as \"1\" for 1; some clients will drop it",
        ),
        Role::Duplicate { first } => (
            seen.claim(Rule::DuplicateResponse).after(&input.cite(first)),
            "answers a call that was answered already",
        ),
        Role::Orphan if agreed.from_start => {
            (seen.claim(Rule::OrphanResponse).by_absence(), "answers no open request")
        }
        Role::Orphan => (
            seen.claim(Rule::OrphanResponse).severity(Level::Low).confidence(Level::Low),
            "answers no request that was seen; it may have been sent before the capture began",
        ),
        Role::Request { clash: Some(other), .. } => (
            seen.claim(Rule::IdReused).after(&input.cite(other)).by_absence(),
            "has the id of a call that is still open",
        ),
        Role::Request { answered: Some(reply), .. }
            if agreed.unique_ids_since.is_some_and(|since| reply > since) =>
        {
            (
                seen.claim(Rule::IdReused).severity(Level::Low).after(&input.cite(reply)),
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

pub fn claim(rule: Rule, input: &Provenance, call: &Call) -> Claim {
    Claim::new(
        rule,
        &call.session,
        input,
        [call.seq].into_iter().chain(call.ending.map(|ending| ending.seq)),
    )
}

/// The error's text, to end a sentence.
pub fn detail(call: &Call, masker: Masker) -> String {
    call.detail.as_ref().map(|text| format!(": \"{}\"", quote(text, masker))).unwrap_or_default()
}

pub fn ended(input: &Provenance, call: &Call, ledger: &mut Ledger) {
    let claim = |rule| claim(rule, input, call);
    let waited = || format!("{:.1} s", call.waited.unwrap_or_default().as_secs_f64());
    let timed_out = |reason: &String| {
        ["timeout", "timed out"].iter().any(|word| reason.to_lowercase().contains(word))
    };
    let (claim, what) = match call.outcome {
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
                claim(Rule::HttpError).severity(severity),
                format!("failed with HTTP status {}", call.error_code.unwrap_or_default()),
            )
        }
        _ => return,
    };
    ledger.add(claim, (&call.method, &call.name, call.error_code), |masker| {
        format!("The call {} {what}{}.", named(call, masker), detail(call, masker))
    });
}
