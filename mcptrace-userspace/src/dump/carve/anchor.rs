//! Anchors: the keys that lead the carver to a message.
//!
//! `"jsonrpc"` alone would find every whole message. The other keys find those that lost it with their head, and
//! find a message that has it last before any message that is quoted inside.

use std::sync::LazyLock;

use aho_corasick::packed;

use super::text::{Reader, Width};

const VERSION: &str = r#""jsonrpc""#;
const OTHERS: [&str; 4] = [r#""method""#, r#""params""#, r#""result""#, r#""error""#];
/// The longest anchor, in bytes.
pub const LONGEST: u64 = 4 * VERSION.len() as u64;

#[derive(Clone, Copy)]
pub struct Anchor {
    /// The address of its opening quote.
    pub address: u64,
    pub width: Width,
    /// Whether it is `"jsonrpc"`.
    pub is_version: bool,
    key: &'static str,
}

/// A vectorised search for several needles at once, where the processor allows one.
pub fn searcher(needles: &[Vec<u8>]) -> packed::Searcher {
    let build =
        |plain| packed::Config::new().only_rabin_karp(plain).builder().extend(needles).build();
    build(false).or_else(|| build(true)).expect("a few needles, none of them empty")
}

/// The few needles that the sweep can afford, one of which is in any message and in any that lost only its head.
pub fn sweep_needles() -> impl Iterator<Item = Vec<u8>> {
    // In wide text a quote is a common small number, so the needle starts after it.
    let wide = [Width::Two, Width::Four].map(|width| width.encode(&VERSION[1..]));
    let others = OTHERS.map(|key| format!("{key}:").into_bytes());
    [VERSION.into()].into_iter().chain(wide).chain(others)
}

/// Every anchor that may be in `bytes`, which lie at `base`.
pub fn find(bytes: &[u8], base: u64) -> impl Iterator<Item = Anchor> {
    static KEYS: LazyLock<(Vec<(&str, Width)>, packed::Searcher)> = LazyLock::new(|| {
        let keys = [VERSION].into_iter().chain(OTHERS);
        let keys: Vec<_> = keys.flat_map(|key| Width::ALL.map(|width| (key, width))).collect();
        let needles: Vec<_> = keys.iter().map(|(key, width)| width.encode(&key[1..])).collect();
        (keys, searcher(&needles))
    });
    KEYS.1.find_iter(bytes).filter_map(move |hit| {
        let (key, width) = KEYS.0[hit.pattern()];
        let address = (base + hit.start() as u64).checked_sub(width.bytes())?;
        Some(Anchor { address, width, is_version: key == VERSION, key })
    })
}

impl Anchor {
    /// Whether it stands as a key does, and `"jsonrpc"` with a version: not so in most source code and schemas.
    pub fn is_key(&self, reader: &mut Reader) -> bool {
        let (width, step) = (self.width, self.width.bytes());
        let before = self.address.checked_sub(step).and_then(|at| reader.ascii(at, width));
        if reader.ascii(self.address, width) != Some(b'"') || before == Some(b'\\') {
            return false;
        }
        let after = (self.address + self.key.len() as u64 * step..).step_by(step as usize);
        let text = after.map_while(|at| reader.ascii(at, width));
        continues(text, if self.is_version { b":\"2" } else { b":" })
    }
}

fn continues(text: impl Iterator<Item = u8>, expected: &[u8]) -> bool {
    let tokens = text.filter(|byte| !byte.is_ascii_whitespace());
    tokens.take(expected.len()).eq(expected.iter().copied())
}

/// Whether text holds `"jsonrpc"` with a version.
pub fn has_version(text: &[u8]) -> bool {
    static FINDER: LazyLock<memchr::memmem::Finder> =
        LazyLock::new(|| memchr::memmem::Finder::new(VERSION));
    FINDER.find_iter(text).any(|at| continues(text[at + VERSION.len()..].iter().copied(), b":\"2"))
}

/// Finds a `"jsonrpc"` that lies across two pages, which need not be neighbours in the image, by its longer half.
pub struct SplitAnchors {
    /// What a page may end with, and start with.
    ends: Vec<Vec<u8>>,
    starts: Vec<Vec<u8>>,
}

impl Default for SplitAnchors {
    fn default() -> Self {
        let half = VERSION.len().div_ceil(2);
        let encode = |text| Width::ALL.map(|width| width.encode(text));
        Self {
            ends: (half..VERSION.len()).flat_map(|cut| encode(&VERSION[..cut])).collect(),
            starts: (1..half).flat_map(|cut| encode(&VERSION[cut..])).collect(),
        }
    }
}

impl SplitAnchors {
    pub fn at_edge(&self, page: &[u8]) -> bool {
        // Nearly every page is ruled out by a glance at each end.
        let is_letter = |byte: &u8| matches!(byte, b'c' | b'j' | b'n'..=b's');
        let may_start = page.first().is_some_and(is_letter);
        let may_end = page.iter().rev().take(4).any(is_letter);
        (may_start && self.starts.iter().any(|half| page.starts_with(half)))
            || (may_end && self.ends.iter().any(|half| page.ends_with(half)))
    }
}
