//! Sets a live capture beside what was found in memory. `docs/compare.md` gives the rules.
//!
//! Memory is read first, because it is the small side. The capture then streams past it, and only
//! a few facts are kept of each distinct message.

mod capture;
mod content;
mod fragments;
mod memory;
mod rules;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::bail;
use serde::Serialize;

use self::capture::Capture;
use self::memory::Memory;
use super::envelope::{Citation, Context};
use super::inputs::{self, Input};
use super::joiner::Joiner;
use super::masked::{Masked, MaskedId, Showable};
use super::provenance::Provenance;
use super::secrets::Masker;
use crate::code::code;
use crate::evidence::{Digest, Entry, GapReason, Record, Source, Time};
use crate::protocol::Kind;

code! {
    Verdict {
        Conflict = "conflict",
        MemoryOnly = "memory_only",
        Confirmed = "confirmed",
        LiveOnly = "live_only",
    }
}

code! {
    /// Within each verdict, in the order in which the rules are tried.
    Reason {
        Exact = "exact",
        Reserialized = "reserialized",
        ContentOnly = "content_only",
        Differs = "differs",
        Unattributed = "unattributed",
        ProcessNotTraced = "process_not_traced",
        OutsideWindow = "outside_window",
        CaptureGap = "capture_gap",
        Unexplained = "unexplained",
        PossiblyTracer = "possibly_tracer",
        AfterImage = "after_image",
        ProcessNotInImage = "process_not_in_image",
        ScanPartial = "scan_partial",
        FragmentOnly = "fragment_only",
        NotRecovered = "not_recovered",
    }
}

impl Showable for Verdict {}
impl Showable for Reason {}

impl Reason {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Exact | Self::Reserialized | Self::ContentOnly => Verdict::Confirmed,
            Self::Differs => Verdict::Conflict,
            Self::Unattributed
            | Self::ProcessNotTraced
            | Self::OutsideWindow
            | Self::CaptureGap
            | Self::Unexplained => Verdict::MemoryOnly,
            _ => Verdict::LiveOnly,
        }
    }

    /// Whether nothing in the evidence accounts for a row with this reason.
    pub fn is_finding(&self) -> bool {
        matches!(self, Self::Differs | Self::Unexplained)
    }

    /// What the reason says, in words that claim no more than it does.
    pub fn meaning(&self) -> &'static str {
        match self {
            Self::Exact => "the same bytes, in the memory or pipe of an end",
            Self::Reserialized => "the same JSON value, in other bytes",
            Self::ContentOnly => "the same bytes, with no owner or another",
            Self::Differs => "an end holds a live message's id with other values",
            Self::Unattributed => "no process is known to hold it",
            Self::ProcessNotTraced => "held by a process that was not traced",
            Self::OutsideWindow => "its process also ran before or after the capture",
            Self::CaptureGap => "the capture missed some of its process's traffic",
            Self::Unexplained => "held by a fully traced process, and not seen live",
            Self::PossiblyTracer => "the only copy may be the tracer's own",
            Self::AfterImage => "first seen after the image was taken",
            Self::ProcessNotInImage => "neither end is in the image",
            Self::ScanPartial => "the scan missed part of the image",
            Self::FragmentOnly => "only a piece of it is in memory",
            Self::NotRecovered => "not found; memory is reused, so this proves nothing",
            Self::Other(_) => "",
        }
    }
}

/// One distinct content, and what the two sides say of it.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub verdict: Verdict,
    pub reason: Reason,
    /// Of the live message; for `conflict` and `memory_only`, of the one in memory.
    pub sha256: Digest,
    pub kind: Kind,
    pub id: Option<MaskedId>,
    pub method: Option<Masked>,
    /// How often the live message was seen, and when first.
    pub live_count: u64,
    pub time: Option<Time>,
    /// The processes that hold the copies which the row rests on.
    pub pids: Vec<u32>,
    /// The start of the parameters, result or error of a message that was not seen live.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<Masked>,
    /// The live records, then those from memory.
    pub evidence: Vec<Citation>,
}

pub struct Comparison {
    /// Findings first, then by verdict, then in the order of their records.
    pub rows: Vec<Row>,
    pub context: Context,
}

impl Comparison {
    /// Whether a row is a `conflict` or `unexplained`.
    pub fn found_something(&self) -> bool {
        self.rows.iter().any(|row| row.reason.is_finding())
    }
}

/// Reads every input to its end.
pub fn compare(
    mut live: Input,
    mut dumps: Vec<Input>,
    masker: Masker,
) -> anyhow::Result<Comparison> {
    check_sides(&live, &dumps)?;
    let memory = Memory::read(&mut dumps, live.header(), masker)?;
    let capture = Capture::read(&mut live, &memory)?;
    let mut rows = rules::rows(&capture, &memory);
    rows.sort_by_key(|row| (!row.reason.is_finding(), row.verdict.clone()));

    let mut counts = BTreeMap::<_, BTreeMap<_, u64>>::new();
    for row in &rows {
        *counts.entry(&row.verdict).or_default().entry(&row.reason).or_default() += 1;
    }
    let mut context = inputs::context([&live].into_iter().chain(&dumps))
        .with("counts", counts)
        .with("same_boot", memory.images.iter().all(|image| image.same_boot).then_some(true))
        .with("tracer_copies", memory.tracer_copies);
    for image in dumps.iter().filter_map(Input::header).flat_map(|header| &header.inputs) {
        context.warnings.extend(image.notes.iter().map(|note| format!("{}: {note}", image.path)));
    }
    if memory.fragments.overflowed() {
        context.partial(GapReason::FragmentLimit, "there are too many fragments to match them all");
    }
    Ok(Comparison { rows, context })
}

fn check_sides(live: &Input, dumps: &[Input]) -> anyhow::Result<()> {
    if live.source() == Some(&Source::Dump) {
        bail!("{} is evidence from memory; name the live evidence first", live.name());
    }
    if let Some(other) = dumps.iter().find(|dump| dump.source() == Some(&Source::Live)) {
        bail!(
            "{} is live evidence too; name a memory image, or what \"mcptrace dump -o\" wrote",
            other.name()
        );
    }
    Ok(())
}

/// One process of a boot. Pids are reused, so the start tells two apart where both sides know it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Identity {
    pid: u32,
    start_ticks: Option<u64>,
}

impl Identity {
    fn is(self, other: Self) -> bool {
        self.pid == other.pid && self.start_ticks.zip(other.start_ticks).is_none_or(|(a, b)| a == b)
    }
}

/// What a file lacks. One that was only reformatted fails its hash and lacks nothing.
#[derive(Default)]
struct Lacks {
    /// A filter or damage took records out.
    records: bool,
    summary: bool,
}

/// Passes each record of an input to `take`.
fn read_through(
    input: &mut Input,
    mut take: impl FnMut(Citation, Record),
) -> anyhow::Result<Lacks> {
    let (mut next, mut skips, mut sealed) = (0, false, false);
    let mut joiner = Joiner::new(input.name().clone());
    let mut put = |from: &Provenance, entry: Cow<Entry>, _: &[u8]| {
        let Entry { seq, mut record } = entry.into_owned();
        skips |= seq != next;
        next = seq.saturating_add(1);
        sealed = matches!(record, Record::Summary(_));
        // An image's time is by the system's clock, so the capture's times must be too.
        record.shift_times(from.clock_offset(seq));
        take(from.cite(seq), record);
        Ok(())
    };
    while input.join_next(&mut joiner, &mut put)? {}
    joiner.finish(&mut put)?;
    // Numbers also skip where the reader passed over a later release's records.
    Ok(Lacks { records: skips && !input.coverage().is_complete(), summary: !sealed })
}
