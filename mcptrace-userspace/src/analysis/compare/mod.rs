//! Sets a live capture beside what was found in memory. `docs/compare.md` gives the rules.
//!
//! Memory is read first, because it is the small side. The capture then streams past it, and only
//! a few facts are kept of each distinct message or conversation item. A row is made when it is asked for.

mod capture;
mod content;
mod fragments;
mod memory;
mod reason;
mod rows;
mod rules;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use anyhow::{Context as _, bail};

use self::capture::Capture;
use self::memory::Memory;
pub use self::reason::Verdict;
pub use self::rows::{Counts, Row, Rows};
use super::envelope::Context;
use super::inputs::{self, Input};
use super::joiner::Joiner;
use super::provenance::Provenance;
use super::room::Room;
use super::scans::MEANING_OF_COMPLETE;
use super::secrets::Masker;
use crate::evidence::Store;
use crate::evidence::{Entry, GapReason, Process, Record, Source};

/// About what is kept of one process, apart from its name.
const PROCESS_SIZE: usize = 256;

pub struct Comparison {
    pub rows: Rows,
    pub context: Context,
}

impl Comparison {
    /// Whether a row is a `conflict` or `unexplained`.
    pub fn found_something(&self) -> bool {
        let Rows { messages, items, .. } = &self.rows;
        messages.findings() + items.findings() > 0
    }
}

/// Reads every input to its end, within the default limit on memory.
pub fn compare(live: Input, dumps: Vec<Input>, masker: Masker) -> anyhow::Result<Comparison> {
    compare_within(Room::default(), live, dumps, masker)
}

pub fn compare_within(
    mut room: Room,
    mut live: Input,
    mut dumps: Vec<Input>,
    masker: Masker,
) -> anyhow::Result<Comparison> {
    check_sides(&live, &dumps)?;
    let memory = Memory::read(&mut dumps, live.header(), masker, &mut room)?;
    let capture = Capture::read(&mut live, &memory, &mut room)?;
    let mut context = inputs::context([&live].into_iter().chain(&dumps));
    for image in dumps.iter().filter_map(Input::header).flat_map(|header| &header.inputs) {
        context.warnings.extend(image.notes.iter().map(|note| format!("{}: {note}", image.path)));
    }
    if live.store() != Store::Full {
        let limit = "a message whose exact text was not stored is confirmed only by its hash: a copy that was serialised differently cannot be distinguished from an altered one, and a fragment may not be matched";
        context.warnings.push(limit.into());
    }
    if memory.fragments.overflowed() {
        context.partial(GapReason::FragmentLimit, "there are too many fragments to match them all");
    }
    context = context.with("meaning_of_complete", MEANING_OF_COMPLETE);
    let same_boot = memory.images.iter().all(|image| image.same_boot).then_some(true);
    let tracer_copies = memory.tracer_copies;
    let rows = Rows::new(capture, memory);
    let context = context
        .with("counts", &rows.messages)
        .with("item_counts", &rows.items)
        .with("same_boot", same_boot)
        .with("tracer_copies", tracer_copies);
    Ok(Comparison { rows, context })
}

fn check_sides(live: &Input, dumps: &[Input]) -> anyhow::Result<()> {
    if live.source() == Some(&Source::Dump) {
        bail!(
            "{} is evidence from memory; give the live evidence as the first argument",
            live.name()
        );
    }
    if let Some(other) = dumps.iter().find(|dump| dump.source() == Some(&Source::Live)) {
        bail!(
            "{} is live evidence too; give a memory image, or a file written by \"mcptrace dump -o\"",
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

/// Its package, script or program.
fn name_of(process: &Process) -> Option<String> {
    Some(process.label()).filter(|name| !name.is_empty())
}

/// What a file lacks. One that was only reformatted fails its hash and lacks nothing.
#[derive(Default)]
struct Lacks {
    /// A filter or damage took records out.
    records: bool,
    summary: bool,
}

/// Passes each record of an input to `take`, with the `seq` by which the provenance cites it.
fn read_through(
    input: &mut Input,
    mut take: impl FnMut(u64, &Record) -> anyhow::Result<()>,
) -> anyhow::Result<(Provenance, Lacks)> {
    let (mut next, mut skips, mut sealed) = (0, false, false);
    let mut joiner = Joiner::new(input.name().clone());
    let mut put = |from: &Provenance, mut entry: Cow<Entry>, _: &[u8]| {
        let seq = entry.seq;
        skips |= seq != next;
        next = seq.saturating_add(1);
        sealed = matches!(entry.record, Record::Summary(_));
        // An image's time is by the system's clock, so the capture's times must be too.
        if from.clock_offset(seq) != 0 {
            entry.to_mut().record.shift_times(from.clock_offset(seq));
        }
        take(seq, &entry.record).with_context(|| format!("cannot compare past {}", from.cite(seq)))
    };
    while input.join_next(&mut joiner, &mut put)? {}
    joiner.finish(&mut put)?;
    // Numbers also skip where the reader passed over a later release's records.
    let lacks = Lacks { records: skips && !input.coverage().is_complete(), summary: !sealed };
    Ok((joiner.provenance().clone(), lacks))
}
