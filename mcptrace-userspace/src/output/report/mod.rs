//! One HTML file that needs no network.
//!
//! Captured text reaches the page only as JSON, which its script turns into text nodes. Its policy lets no other
//! script run and nothing load.

mod rows;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::ensure;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

use super::findings::NOTHING_FOUND;
use super::text::safe;
use crate::analysis::calls::{Call, Step};
use crate::analysis::compare::{Comparison, Verdict, compare};
use crate::analysis::envelope::Context;
use crate::analysis::feed::{Analyser, walk};
use crate::analysis::findings::{Checker, Finding};
use crate::analysis::inputs::Input;
use crate::analysis::provenance::Provenance;
use crate::analysis::secrets::Masker;
use crate::analysis::stats::{self, Group, Sort, Stats};
use crate::evidence::activity::Activity;
use crate::evidence::{Digest, Entry, Source};
use rows::Rows;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

/// The findings, tools or rows of the comparison that the page lists.
const MAX_LISTED: usize = 500;

#[derive(Serialize)]
struct Data<'a> {
    version: &'static str,
    masked: bool,
    #[serde(flatten)]
    context: &'a Context,
    shortened: Vec<String>,
    findings: Vec<Finding>,
    nothing_found: &'static str,
    tools: Vec<Group>,
    comparison: Option<Value>,
    #[serde(flatten)]
    rows: rows::Kept,
}

/// Compares the inputs if they are of both kinds. That takes a reading of its own, from what `reopen` gives.
pub fn comparison(
    inputs: &[Input],
    reopen: impl FnOnce() -> anyhow::Result<Vec<Input>>,
    masker: Masker,
) -> Option<anyhow::Result<Comparison>> {
    let has = |source| inputs.iter().any(|input| input.source() == Some(&source));
    (has(Source::Live) && has(Source::Dump)).then(|| {
        let (dumps, mut live): (Vec<_>, Vec<_>) =
            reopen()?.into_iter().partition(|input| input.source() == Some(&Source::Dump));
        ensure!(live.len() == 1, "it takes one live capture; name only one");
        compare(live.remove(0), dumps, masker)
    })
}

pub fn write(
    inputs: &mut [Input],
    comparison: Option<anyhow::Result<Comparison>>,
    masker: Masker,
    out: &mut dyn Write,
) -> anyhow::Result<Context> {
    crate::analysis::inputs::sort_by_time(inputs);
    let query = stats::Query { sort: Sort::Latency, ..stats::Query::default() };
    let mut report = Report {
        rows: Rows::new(masker),
        checker: Checker::new(masker, &[]),
        stats: Stats::new(&query, masker, inputs.len())?,
        has_live: inputs.iter().any(|input| input.source() == Some(&Source::Live)),
    };
    let mut context = walk(inputs, &mut report)?;
    let (rows, mut shortened) = report.rows.finish();
    let findings = listed(report.checker.finish(&mut context), "findings", &mut shortened);
    let tools = listed(report.stats.finish(&mut context), "tools", &mut shortened);
    let comparison = comparison.and_then(|comparison| {
        let comparison = comparison.map_err(|error| {
            context.warnings.push(format!("the comparison is left out: {error:#}"))
        });
        Some(compared(comparison.ok()?, &mut context, &mut shortened))
    });
    let (version, masked) = (env!("CARGO_PKG_VERSION"), !masker.reveal);
    page(
        &Data {
            version,
            masked,
            context: &context,
            shortened,
            findings,
            nothing_found: NOTHING_FOUND,
            tools,
            comparison,
            rows,
        },
        out,
    )?;
    Ok(context)
}

fn listed<T>(mut items: Vec<T>, noun: &str, shortened: &mut Vec<String>) -> Vec<T> {
    if items.len() > MAX_LISTED {
        shortened
            .push(format!("Only the first {MAX_LISTED} of {} {noun} are listed.", items.len()));
    }
    items.truncate(MAX_LISTED);
    items
}

fn compared(comparison: Comparison, context: &mut Context, shortened: &mut Vec<String>) -> Value {
    context.coverage.merge(&comparison.context.coverage);
    let mut counts = BTreeMap::<_, u64>::new();
    comparison
        .rows
        .iter()
        .for_each(|row| *counts.entry((row.verdict.clone(), row.reason.clone())).or_default() += 1);
    let counts = counts.iter().map(|((verdict, reason), count)| json!({"verdict": verdict, "reason": reason, "meaning": reason.meaning(), "count": count}));
    let notable = comparison
        .rows
        .iter()
        .filter(|row| matches!(row.verdict, Verdict::Conflict | Verdict::MemoryOnly));
    let notable =
        listed(notable.collect(), "messages that are only in memory or in conflict", shortened);
    // An id goes as text, because a browser rounds large numbers.
    let notable = notable.iter().map(|row| {
        let mut shown = json!(row);
        shown["id"] = json!(row.id.as_ref().map(|id| id.token()));
        shown
    });
    json!({"counts": counts.collect::<Vec<_>>(), "rows": notable.collect::<Vec<_>>()})
}

fn page(data: &Data, out: &mut dyn Write) -> anyhow::Result<()> {
    // A browser hashes the text after it has made every line ending a newline; a checkout may have others.
    let [style, script] = [STYLE, SCRIPT].map(|text| text.replace('\r', ""));
    let hash = |text: &str| BASE64_STANDARD.encode(Digest::of(text.as_bytes()).0);
    let policy = format!(
        "default-src 'none'; base-uri 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'",
        hash(&style),
        hash(&script)
    );
    let page = PAGE
        .replace("{{policy}}", &policy)
        .replace("{{style}}", &style)
        .replace("{{script}}", &script);
    let (before, after) = page.split_once("{{data}}").expect("the page has a place for its data");
    let data = safe(&serde_json::to_string(data)?).replace('<', "\\u003c");
    [before, &data, after].iter().try_for_each(|part| out.write_all(part.as_bytes()))?;
    Ok(out.flush()?)
}

/// Feeds one reading of the inputs to each section.
struct Report<'a> {
    rows: Rows,
    checker: Checker,
    stats: Stats<'a>,
    has_live: bool,
}

impl Analyser for Report<'_> {
    const KEEPS_TEXT: bool = true;

    fn begin(&mut self, from: &Provenance) -> anyhow::Result<()> {
        self.rows.begin(from);
        self.stats.begin(from)?;
        self.checker.begin(from)
    }

    fn record(&mut self, from: &Provenance, entry: &Entry, step: Step) -> anyhow::Result<()> {
        self.rows.record(from, entry, step.call);
        self.checker.record(from, entry, step)
    }

    fn activity(
        &mut self,
        from: &Provenance,
        seq: u64,
        activity: &Activity,
        calls: &[&Call],
    ) -> anyhow::Result<()> {
        self.rows.activity(seq, activity, calls);
        self.checker.activity(from, seq, activity, calls)
    }

    fn call(&mut self, from: &Provenance, call: Call) -> anyhow::Result<()> {
        self.rows.call(&call);
        // Beside a capture, memory holds the same calls again.
        if !(call.from_memory && self.has_live) {
            self.stats.call(from, call.clone())?;
        }
        self.checker.call(from, call)
    }

    fn end(&mut self, from: &Provenance) -> anyhow::Result<()> {
        self.checker.end(from)
    }
}
