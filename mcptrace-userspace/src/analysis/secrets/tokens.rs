//! Secrets that their form gives away: providers' keys, signed tokens, passwords in URLs.
//!
//! The rules are those of the `redact-secret` crate. A call into it takes longer than all the rest of a message's
//! way through the transcript, so text with nothing like a token in it is never sent there.

use std::sync::LazyLock;

use redact_secret::{BuiltInRegistry, DefaultPolicy};
use regex::Regex;

use super::Secret;

/// Keeps each call under the crate's limits on input and on findings.
const WINDOW: usize = 256 << 10;

static RULES: LazyLock<BuiltInRegistry> =
    LazyLock::new(|| BuiltInRegistry::with_built_in().expect("the built-in rules load"));

/// What the rules know that holds no long word.
static SIGNS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)PRIVATE KEY|[Bb]earer |curl |://[!-.0-~]*@").expect("the pattern is valid")
});

/// Also one whose end was cut off, which the rules pass over.
static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.{16,}?)(?:-----END|\z)")
        .expect("the pattern is valid")
});

/// Whether a text has a word long and mixed enough to be a token, or another sign of one.
pub fn is_possible(text: &str) -> bool {
    let is_token = |word: &[u8]| {
        let has = |class: fn(&u8) -> bool| word.iter().any(class);
        word.len() >= 16
            && (has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic)
                || word.len() >= 20
                    && has(|byte| !byte.is_ascii_lowercase())
                    && word.iter().any(|byte| *byte != word[0]))
    };
    let apart = |byte: &u8| !byte.is_ascii_alphanumeric() && !matches!(byte, b'_' | b'-' | b'+');
    text.as_bytes().split(apart).any(is_token) || SIGNS.is_match(text)
}

pub fn find(text: &str) -> Vec<Secret> {
    if !is_possible(text) {
        return Vec::new();
    }
    let keys = PRIVATE_KEY.captures_iter(text).filter_map(|key| key.get(1));
    let mut found: Vec<_> =
        keys.map(|key| Secret::new(text, key.range(), "private_key", true)).collect();
    for start in (0..text.len()).step_by(WINDOW) {
        let end = text.floor_char_boundary(start + WINDOW + super::LOOKAHEAD);
        let start = text.floor_char_boundary(start);
        match RULES.scan(&text[start..end], &DefaultPolicy) {
            // The rule for any key and value is left to `keyed`, which knows MCP's own tokens.
            Ok(findings) => found.extend(
                findings.iter().filter(|finding| finding.detector() != "generic-token").map(
                    |finding| {
                        let range = start + finding.range().start()..start + finding.range().end();
                        Secret::new(text, range, finding.type_name(), true)
                    },
                ),
            ),
            // What could not be searched is not shown.
            Err(_) => found.push(Secret::new(text, start..end, "unsearchable_text", false)),
        }
    }
    found
}
