//! Findings, for people.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::text::{count, safe};
use crate::analysis::envelope::{Citation, Envelope};
use crate::analysis::findings::{Finding, Level};

/// Never "clean": the rules know only some faults, and the evidence may be partial.
pub const NOTHING_FOUND: &str =
    "No rule matched this evidence. That does not show that nothing is wrong.";

pub fn write(result: &Envelope<Vec<Finding>>, color: bool, out: &mut dyn Write) -> io::Result<()> {
    for finding in &result.data {
        let style = match finding.severity {
            _ if !color => Style::new(),
            Level::High => AnsiColor::Red.on_default().bold(),
            Level::Medium => AnsiColor::Yellow.on_default().bold(),
            Level::Low => Style::new().bold(),
        };
        let mut facts = vec![format!("{} confidence", finding.confidence.as_str())];
        facts.extend(finding.session.as_ref().map(|session| format!("session {}", safe(session))));
        facts.extend((finding.count > 1).then(|| count(finding.count, "time")));
        let (severity, rule) = (finding.severity.as_str().to_uppercase(), finding.rule.as_str());
        writeln!(out, "{style}{severity:<6} {rule}{style:#}  ({})", facts.join(", "))?;
        for line in [&*finding.summary, finding.advice, &cited(&finding.evidence)] {
            writeln!(out, "       {}", safe(line))?;
        }
        writeln!(out)?;
    }
    match result.pagination.total {
        0 => writeln!(out, "{NOTHING_FOUND}"),
        total => writeln!(
            out,
            "{}. See a record with \"mcptrace show EVIDENCE --seq N\".",
            count(total as u64, "finding")
        ),
    }
}

/// Such as `live.jsonl seq 4, 7`.
fn cited(evidence: &[Citation]) -> String {
    let of_input = |citations: &[Citation]| {
        let seqs: Vec<_> = citations.iter().map(|citation| citation.seq.to_string()).collect();
        format!("{} seq {}", citations[0].input, seqs.join(", "))
    };
    evidence.chunk_by(|a, b| a.input == b.input).map(of_input).collect::<Vec<_>>().join("; ")
}
