//! Finds the fragments that are pieces of a message, in one pass over the message.

use aho_corasick::AhoCorasick;

/// A shorter piece, such as `{"jsonrpc":"2.0","id":1`, says nothing of its message.
const SHORTEST: usize = 24;
/// How much of each fragment the automaton holds. The rest is compared where that matches.
const INDEXED: usize = 96;
const MOST_FRAGMENTS: usize = 50_000;
/// Bounds the work on a message that repeats one pattern all through.
const MOST_CANDIDATES: usize = 4096;

pub struct Fragments<T> {
    pieces: Vec<(Vec<u8>, T)>,
    automaton: AhoCorasick,
    overflowed: bool,
}

impl<T> Fragments<T> {
    pub fn new(mut pieces: Vec<(Vec<u8>, T)>) -> anyhow::Result<Self> {
        pieces.retain(|(bytes, _)| bytes.len() >= SHORTEST);
        let overflowed = pieces.len() > MOST_FRAGMENTS;
        pieces.truncate(MOST_FRAGMENTS);
        let starts = pieces.iter().map(|(bytes, _)| &bytes[..bytes.len().min(INDEXED)]);
        Ok(Self { automaton: AhoCorasick::new(starts)?, pieces, overflowed })
    }

    /// The indexes of the fragments that occur in these bytes.
    pub fn within(&self, message: &[u8]) -> Vec<usize> {
        if self.pieces.is_empty() {
            return Vec::new();
        }
        let mut found: Vec<_> =
            (self.automaton.find_overlapping_iter(message).take(MOST_CANDIDATES))
                .filter(|hit| message[hit.start()..].starts_with(&self.pieces[hit.pattern()].0))
                .map(|hit| hit.pattern().as_usize())
                .collect();
        found.sort_unstable();
        found.dedup();
        found
    }

    pub fn get(&self, index: usize) -> &T {
        &self.pieces[index].1
    }

    pub fn overflowed(&self) -> bool {
        self.overflowed
    }
}
