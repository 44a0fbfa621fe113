//! The verdicts and their reasons. Each function tries its rules in the documented order.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::capture::{Capture, Seen};
use super::content::Content;
use super::memory::{Copy, Held, Image, Memory};
use super::{Identity, Reason, Row};
use crate::analysis::secrets::Masker;
use crate::evidence::Digest;

/// One row for each distinct content of either side. A conflict stands for both of its messages.
pub fn rows(capture: &Capture, memory: &Memory) -> Vec<Row> {
    let rules = Rules { capture, memory };
    let by_hash = group(&memory.messages, |held| Some(held.content.as_scanned));
    let by_value = group(&memory.messages, |held| held.content.value);
    let matches = |content: &Content| {
        let same_value = content.value.and_then(|value| by_value.get(&value));
        same_value.or(by_hash.get(&content.as_scanned)).map_or(&[][..], Vec::as_slice)
    };
    let matched: HashSet<Digest> = capture
        .messages
        .iter()
        .flat_map(|seen| matches(&seen.content))
        .map(|held| held.content.sha256)
        .collect();

    let by_id = group(&capture.messages, |seen| seen.content.id.as_ref());
    let (mut rows, mut contradicted) = (Vec::new(), HashSet::new());
    for held in memory.messages.iter().filter(|held| !matched.contains(&held.content.sha256)) {
        let same_id = held.content.id.as_ref().and_then(|id| by_id.get(id));
        match same_id.and_then(|same_id| rules.conflict(held, same_id)) {
            Some((seen, copies)) => {
                contradicted.insert(seen.content.sha256);
                rows.push(memory_row(memory.masker, Reason::Differs, held, Some(seen), &copies));
            }
            None => {
                let reason = held.copies.iter().map(|copy| rules.why_not_live(copy)).max();
                let copies: Vec<_> = held.copies.iter().collect();
                rows.extend(
                    reason.map(|reason| memory_row(memory.masker, reason, held, None, &copies)),
                );
            }
        }
    }
    for seen in &capture.messages {
        let matches = matches(&seen.content);
        let outcome = rules.confirmation(seen, matches).or_else(|| {
            (!contradicted.contains(&seen.content.sha256))
                .then(|| rules.why_not_in_memory(seen, matches))
        });
        rows.extend(outcome.map(|(reason, copies)| {
            row(memory.masker, reason, &seen.content, Some(seen), &copies)
        }));
    }
    rows
}

fn group<'a, T, K: Hash + Eq>(
    items: &'a [T],
    key: impl Fn(&'a T) -> Option<K>,
) -> HashMap<K, Vec<&'a T>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for item in items {
        if let Some(key) = key(item) {
            groups.entry(key).or_default().push(item);
        }
    }
    groups
}

fn row(
    masker: Masker,
    reason: Reason,
    content: &Content,
    seen: Option<&Seen>,
    copies: &[&Copy],
) -> Row {
    let mut pids: Vec<_> = copies.iter().filter_map(|copy| Some(copy.owner?.pid)).collect();
    pids.sort_unstable();
    pids.dedup();
    let live = seen.into_iter().flat_map(|seen| &seen.records);
    let mut evidence: Vec<_> =
        live.chain(copies.iter().map(|copy| &copy.record)).cloned().collect();
    evidence.dedup();
    Row {
        verdict: reason.verdict(),
        reason,
        sha256: content.sha256,
        kind: content.kind.clone(),
        id: content.id.as_ref().and_then(|id| masker.id(id)),
        method: content.method.as_ref().map(|method| masker.whole(method)),
        live_count: seen.map_or(0, |seen| seen.count),
        time: seen.and_then(|seen| seen.time),
        pids,
        excerpt: None,
        evidence,
    }
}

fn memory_row(
    masker: Masker,
    reason: Reason,
    held: &Held,
    seen: Option<&Seen>,
    copies: &[&Copy],
) -> Row {
    Row { excerpt: Some(held.excerpt.clone()), ..row(masker, reason, &held.content, seen, copies) }
}

/// A reason, and the copies that it rests on.
type Outcome<'a> = (Reason, Vec<&'a Copy>);

struct Rules<'a> {
    capture: &'a Capture,
    memory: &'a Memory,
}

impl<'a> Rules<'a> {
    fn confirmation(&self, seen: &Seen, matches: &[&'a Held]) -> Option<Outcome<'a>> {
        let copies = |same_bytes: bool| {
            (matches.iter().filter(move |held| {
                (held.content.as_scanned == seen.content.as_scanned) == same_bytes
            }))
            .flat_map(|held| &held.copies)
            .filter(|copy| !self.may_be_tracers(copy))
        };
        let at_an_end = |copy: &&Copy| {
            self.local_owner(copy).is_some_and(|owner| {
                self.capture.is_end(owner, seen)
                    || (copy.in_pipe && self.capture.is_wrapper(owner, seen))
            })
        };
        supported(Reason::Exact, copies(true).filter(at_an_end))
            .or_else(|| supported(Reason::Reserialized, copies(false)))
            .or_else(|| supported(Reason::ContentOnly, copies(true)))
    }

    /// The live message that `held` contradicts, and the copies that do so.
    fn conflict(&self, held: &'a Held, same_id: &[&'a Seen]) -> Option<(&'a Seen, Vec<&'a Copy>)> {
        // A text that cannot be read as a value cannot be said to have other values.
        held.content.value?;
        let witnesses = held.copies.iter().filter_map(|copy| {
            let end = self.capture.find(self.local_owner(copy)?)?;
            (end.from_start && end.sessions.len() == 1 && !self.capture.has_gap(end))
                .then_some((copy, end.identity))
        });
        let witnesses: Vec<_> = witnesses.collect();
        witnesses.first()?;
        same_id.iter().filter(|seen| seen.content.has_role_of(&held.content)).find_map(|&seen| {
            let ends = witnesses.iter().filter(|(_, end)| self.capture.is_end(*end, seen));
            supported(Reason::Differs, ends.map(|(copy, _)| *copy))
                .map(|(_, copies)| (seen, copies))
        })
    }

    /// Why one copy's message may not have been seen. The copy with the least excuse decides its row.
    fn why_not_live(&self, copy: &Copy) -> Reason {
        if copy.owner.is_none() {
            return Reason::Unattributed;
        }
        let Some(owner) = self.local_owner(copy) else { return Reason::ProcessNotTraced };
        match self.capture.find(owner).filter(|process| process.traced) {
            None if self.capture.header.targets.all => Reason::OutsideWindow,
            None => Reason::ProcessNotTraced,
            Some(process) if !process.from_start => Reason::OutsideWindow,
            Some(process) if !process.exited && !self.taken_by_the_end(self.image(copy)) => {
                Reason::OutsideWindow
            }
            Some(process) if self.capture.has_gap(process) => Reason::CaptureGap,
            Some(_) => Reason::Unexplained,
        }
    }

    fn why_not_in_memory(&self, seen: &Seen, matches: &[&'a Held]) -> Outcome<'a> {
        // Any copy that could confirm it has done so.
        if let Some(outcome) =
            supported(Reason::PossiblyTracer, matches.iter().flat_map(|held| &held.copies))
        {
            return outcome;
        }
        let pieces: Vec<_> =
            (seen.pieces.iter().filter(|piece| self.capture.piece_uses[piece] == 1))
                .flat_map(|&piece| self.memory.fragments.get(piece))
                .filter(|copy| !self.may_be_tracers(copy))
                .collect();
        let ends = || seen.ends.iter().map(|&end| self.capture.processes[end].identity);
        let too_early = |image: &Image| {
            image.latest_time.zip(seen.time).is_some_and(|(image, seen)| image < seen)
        };
        let lacks_the_ends = |image: &Image| {
            !image.is_windows
                && !image.processes.is_empty()
                && !seen.ends.is_empty()
                && !ends().any(|end| image.holds(end))
        };
        let partial = |image: &Image| {
            image.partial || ends().any(|end| image.partial_pids.contains(&end.pid))
        };

        let late_enough = || self.memory.images.iter().filter(|image| !too_early(image));
        let relevant = || late_enough().filter(|image| !lacks_the_ends(image));
        let reason = if late_enough().next().is_none() {
            Reason::AfterImage
        } else if relevant().next().is_none() {
            Reason::ProcessNotInImage
        } else if relevant().any(partial) {
            Reason::ScanPartial
        } else if !pieces.is_empty() {
            Reason::FragmentOnly
        } else {
            Reason::NotRecovered
        };
        (reason, pieces)
    }

    /// The tracer held every message, and its pages were freed when it ended.
    fn may_be_tracers(&self, copy: &Copy) -> bool {
        let image = self.image(copy);
        copy.owner.is_none() && image.same_boot && !self.taken_by_the_end(image)
    }

    /// Whether the image is known to have been taken before the capture ended.
    fn taken_by_the_end(&self, image: &Image) -> bool {
        image.tracer.is_some()
            || image.latest_time.zip(self.capture.end).is_some_and(|(image, end)| image <= end)
    }

    /// The owner of a copy, where it could be a process of the capture.
    fn local_owner(&self, copy: &Copy) -> Option<Identity> {
        copy.owner.filter(|_| !self.image(copy).is_windows)
    }

    fn image(&self, copy: &Copy) -> &'a Image {
        &self.memory.images[copy.image]
    }
}

fn supported<'a>(reason: Reason, copies: impl Iterator<Item = &'a Copy>) -> Option<Outcome<'a>> {
    let copies: Vec<_> = copies.collect();
    (!copies.is_empty()).then_some((reason, copies))
}
