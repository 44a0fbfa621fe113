//! The lines of what was found in memory. They have no arrows: bytes in memory do not show that anything was sent.

use std::collections::BTreeSet;

use super::Renderer;
use super::messages::EXCERPT;
use super::pen::{Lead, Tone};
use crate::analysis::calls::{Call, Outcome};
use crate::analysis::show::gist;
use crate::evidence::memory::{Location, Region};
use crate::evidence::{Fragment, Header, Message};
use crate::output::text;

/// Pieces wait for the end, to stand apart from whole messages. Past this many they are shown in between.
const MAX_HELD: usize = 20_000;

/// The `seq` and the line of each piece that is yet to be shown.
#[derive(Default)]
pub struct Pieces {
    fragments: Vec<(u64, String)>,
    reconstructions: Vec<(u64, String)>,
}

impl Renderer {
    pub(super) fn images(&mut self, header: &Header) {
        self.totals.source = Some(header.source.clone());
        for image in &header.inputs {
            let size = image.size.map(|size| format!(", {}", text::size(size))).unwrap_or_default();
            self.pen
                .plain(Tone::Heading, format_args!("{}  {}{size}", image.path, image.container));
        }
    }

    pub(super) fn found_in_memory(&mut self, seq: u64, message: &Message, call: &Call) {
        let (tone, mut body) = match message.kind.is_reply() {
            true => self.reply(message, call),
            false => (Tone::Request, self.request(message, call)),
        };
        if let Some(gist) = gist(message).filter(|_| call.outcome == Some(Outcome::Ok)) {
            body.extend([" ", &self.masker.excerpt(gist, EXCERPT)]);
        }
        let id = message
            .id
            .as_ref()
            .map(|id| format!("#{:<2} ", self.name(id.token())))
            .unwrap_or_default();
        let line = self.placed(&message.locations, &(id + &body));
        self.pen.line(Lead { seq: Some(seq), ..Lead::default() }, "", tone, format_args!("{line}"));
    }

    pub(super) fn piece_in_memory(&mut self, seq: u64, fragment: &Fragment) {
        self.totals.fragments += 1;
        if let Some(whole) = &fragment.reconstruction {
            self.totals.reconstructions += 1;
            let line =
                self.placed(&fragment.locations, &self.masker.excerpt(whole.as_bytes(), EXCERPT));
            self.pieces.reconstructions.push((seq, line));
        } else {
            self.pieces
                .fragments
                .push((seq, self.placed(&fragment.locations, &self.piece(fragment))));
        }
        if self.pieces.fragments.len() + self.pieces.reconstructions.len() >= MAX_HELD {
            self.show_pieces();
            self.pen.plain(Tone::Heading, format_args!("Whole messages:"));
        }
    }

    pub(super) fn show_pieces(&mut self) {
        let Pieces { fragments, reconstructions } = std::mem::take(&mut self.pieces);
        for (heading, lines) in [
            ("Fragments, which are not whole messages:", fragments),
            (
                "Fragments with a lost head supplied; each may be a splice that was never sent:",
                reconstructions,
            ),
        ] {
            if !lines.is_empty() {
                self.pen.plain(Tone::Heading, format_args!("{heading}"));
            }
            for (seq, line) in lines {
                self.pen.line(
                    Lead { seq: Some(seq), ..Lead::default() },
                    "",
                    Tone::Quiet,
                    format_args!("{line}"),
                );
            }
        }
    }

    /// Puts the owner and the address of the first copy before a text, and the rest of what is known after it.
    fn placed(&self, copies: &[Location], body: &str) -> String {
        let Some(first) = copies.iter().find(|copy| copy.pid.is_some()).or(copies.first()) else {
            return body.into();
        };
        let owner = first.pid.map_or("no owner".into(), |pid| self.process(Some(pid)));
        let address =
            first.virtual_address.map(|address| format!(" {address}")).unwrap_or_default();
        let encodings: BTreeSet<_> = copies.iter().map(|copy| copy.encoding.as_str()).collect();
        let mut facts = vec![encodings.into_iter().collect::<Vec<_>>().join("+")];
        facts.extend(
            first
                .region
                .as_ref()
                .filter(|region| !matches!(region, Region::Process | Region::Unknown))
                .map(|region| format!("{region} memory")),
        );
        let is_doubtful = copies.iter().all(|copy| copy.maybe_spliced == Some(true));
        facts.extend(is_doubtful.then(|| "may be a splice of two pages".into()));
        facts.extend(first.physical_address.map(|address| format!("physical {address}")));
        facts.extend(first.file_offset.map(|offset| format!("offset {offset}")));
        facts.extend((copies.len() > 1).then(|| format!("{} copies", copies.len())));
        let others: BTreeSet<_> = copies
            .iter()
            .filter_map(|copy| copy.pid)
            .filter(|&pid| Some(pid) != first.pid)
            .collect();
        facts.extend(
            others.into_iter().take(4).map(|pid| format!("also in {}", self.process(Some(pid)))),
        );
        format!("{owner}{address}  {body}  [{}]", facts.join(", "))
    }
}
