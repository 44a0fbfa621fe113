//! A comparison, for people: what needs a look row by row, and the rest as counts.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::table::Table;
use super::text::count;
use crate::analysis::compare::{Row, Verdict};
use crate::analysis::masked::{Masked, masked};

/// How many rows of one harmless reason are listed. A whole machine's memory holds hundreds.
const LISTED: usize = 10;
const EXCERPT_WIDTH: usize = 72;

/// Writes the counts, then the rows that are only in memory; with `all`, every row.
pub fn write(rows: &[Row], all: bool, out: &mut dyn Write) -> io::Result<()> {
    if rows.is_empty() {
        return writeln!(out, "No messages to compare.");
    }
    let mut counts = BTreeMap::<_, usize>::new();
    let mut details = Table::new(["VERDICT", "REASON", "ID", "PID", "RECORDS", "MESSAGE"]);
    let mut listed = 0;
    for row in rows {
        let number = counts.entry((row.verdict.clone(), row.reason.clone())).or_default();
        *number += 1;
        if all
            || row.reason.is_finding()
            || (row.verdict == Verdict::MemoryOnly && *number <= LISTED)
        {
            details.row(cells(row));
            listed += 1;
        }
    }
    let mut totals = Table::new(["VERDICT", "REASON", ">ROWS", "MEANING"]);
    for ((verdict, reason), number) in &counts {
        totals.row([
            Masked::of(verdict),
            Masked::of(reason),
            Masked::of(number),
            reason.meaning().into(),
        ]);
    }
    totals.write(out)?;
    if listed > 0 {
        writeln!(out)?;
        details.write(out)?;
    }
    writeln!(out, "\n{}", conclusion(rows, rows.len() - listed))
}

fn cells(row: &Row) -> [Masked; 6] {
    let or_dash = |text: Masked| if text.is_empty() { "-".into() } else { text };
    // The first record is the live one, if any, and the last the one from memory.
    let mut ends: Vec<_> = row.evidence.first().into_iter().chain(row.evidence.last()).collect();
    ends.dedup();
    let name = row.method.clone().unwrap_or_else(|| Masked::of(&row.kind));
    let what = masked!("{name} {start}", name, start = row.excerpt.clone().unwrap_or_default());
    [
        Masked::of(&row.verdict),
        Masked::of(&row.reason),
        or_dash(row.id.as_ref().map(|id| id.token().shortened(24)).unwrap_or_default()),
        or_dash(Masked::join(&row.pids, ",")),
        Masked::join(ends, " "),
        what.shortened(EXCERPT_WIDTH),
    ]
}

fn conclusion(rows: &[Row], folded: usize) -> String {
    let number =
        |wanted: &dyn Fn(&Row) -> bool| rows.iter().filter(|row| wanted(row)).count() as u64;
    let confirmed = number(&|row| row.verdict == Verdict::Confirmed);
    let mut text =
        format!("{confirmed} of {} confirmed; ", count(rows.len() as u64, "distinct message"));
    match number(&|row| row.reason.is_finding()) {
        0 => text += "no conflict, and nothing unexplained.",
        findings => {
            text += &format!(
                "{findings} to look into. Bytes in memory do not prove that a message was sent."
            )
        }
    }
    if folded > 0 {
        text += &format!("\n{} not listed; compare --all lists them.", count(folded as u64, "row"));
    }
    text
}
