//! Findings as JUnit XML, which CI systems show as tests.

use std::io::{self, Write};

use super::group::group;
use super::text::{NOTHING_FOUND, details};
use crate::analysis::envelope::Envelope;
use crate::analysis::findings::{Finding, Level};
use crate::output::text::{coverage, safe};

/// One test for each entry of the text. It fails if it would fail the command, and is otherwise skipped.
pub fn write(
    result: &Envelope<Vec<Finding>>,
    fail_on: Level,
    out: &mut dyn Write,
) -> io::Result<()> {
    let groups = group(&result.data);
    let failures = groups.iter().filter(|group| group.worst() >= fail_on).count();
    let (tests, skipped) = (groups.len().max(1), groups.len() - failures);
    let totals =
        format!(r#"name="mcptrace check" tests="{tests}" failures="{failures}" errors="0""#);
    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    writeln!(out, "<testsuites {totals}>\n  <testsuite {totals} skipped=\"{skipped}\">")?;
    for group in &groups {
        let first = group.alike[0];
        let (rule, headline) = (first.rule.as_str(), escape(&first.headline));
        let server = escape(first.server.as_deref().unwrap_or("mcptrace"));
        let element = if group.worst() >= fail_on { "failure" } else { "skipped" };
        writeln!(out, r#"    <testcase classname="{server}" name="{rule}: {headline}">"#)?;
        writeln!(
            out,
            r#"      <{element} type="{}" message="{headline}">"#,
            first.severity.as_str()
        )?;
        for (label, text) in details(group) {
            writeln!(out, "{label}: {}", escape(&text))?;
        }
        writeln!(out, "      </{element}>\n    </testcase>")?;
    }
    if groups.is_empty() {
        // Several systems take a report with no test for an error.
        writeln!(out, r#"    <testcase classname="mcptrace" name="{NOTHING_FOUND}"/>"#)?;
    }
    let covered = escape(&coverage(&result.context.coverage));
    writeln!(out, "    <system-out>The coverage is {covered}.</system-out>")?;
    writeln!(out, "  </testsuite>\n</testsuites>")
}

/// XML cannot hold control characters or the two non-characters at all, so they are written as in JSON.
fn escape(text: &str) -> String {
    let references = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\u{fffe}', "\\ufffe"),
        ('\u{ffff}', "\\uffff"),
    ];
    references.iter().fold(safe(text).into_owned(), |text, (c, written)| text.replace(*c, written))
}
