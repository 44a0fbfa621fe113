//! Puts the chunks of one stream in order, and finds the holes between them.

use std::collections::BTreeMap;

use crate::live::engine::ids::Party;
use crate::live::event::Chunk;

/// Chunks of concurrent calls can overtake each other by about one call; past this, waiting is given up.
const MAX_EARLY: u64 = 8 << 20;

#[derive(Default)]
pub struct Order {
    /// The position after the last chunk that was passed on.
    next: Option<u64>,
    /// The part of the kernel's count of lost bytes that holes have explained.
    explained: u64,
    early: BTreeMap<u64, (Party, Chunk<'static>)>,
    early_bytes: u64,
}

impl Order {
    /// The hole before a run that may be passed on now, or `None` if an earlier run is still to come.
    fn hole(&mut self, position: u64, lost: u64) -> Option<u64> {
        let hole = position.saturating_sub(*self.next.get_or_insert(position.saturating_sub(lost)));
        (hole <= lost.saturating_sub(self.explained)).then_some(hole)
    }

    fn pass(&mut self, position: u64, length: u64, hole: u64) {
        // Position 0 again means that the kernel's table dropped the stream's entry, and made a new one.
        let end = position + length;
        self.next = self.next.map(|next| if position == 0 { end } else { next.max(end) });
        self.explained += hole;
    }

    /// Gives the chunk back with the size of the hole before it, unless it must wait.
    pub fn admit<'a>(&mut self, party: Party, chunk: Chunk<'a>) -> Option<(u64, Chunk<'a>)> {
        let Some(hole) = self.hole(chunk.position, chunk.lost) else {
            self.early_bytes += chunk.length();
            self.early.insert(chunk.position, (party, chunk.into_owned()));
            return None;
        };
        self.pass(chunk.position, chunk.length(), hole);
        Some((hole, chunk))
    }

    pub fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// A waiting chunk whose turn has come. `impatient` takes what is missing before it as lost.
    pub fn due(&mut self, impatient: bool) -> Option<(u64, Party, Chunk<'static>)> {
        let (position, lost) =
            self.early.first_key_value().map(|(position, (_, chunk))| (*position, chunk.lost))?;
        let hole = self.hole(
            position,
            if impatient || self.early_bytes > MAX_EARLY { u64::MAX } else { lost },
        )?;
        let (party, chunk) = self.early.remove(&position)?;
        self.early_bytes -= chunk.length();
        self.pass(position, chunk.length(), hole);
        Some((hole, party, chunk))
    }

    /// The stream had reached `position`: gives the bytes at its end that were lost.
    pub fn trailing_loss(&mut self, position: u64, lost: u64) -> u64 {
        let hole = self.hole(position, lost).unwrap_or(0);
        if hole > 0 {
            self.pass(position, 0, hole);
        }
        hole
    }
}
